"""What a command line visibly moves."""

import os
from collections.abc import Iterator
from contextlib import suppress

from clew.workspace.permissions.operands import Locator
from clew.workspace.permissions.syntax import Command, TooDeepError
from clew.workspace.permissions.words import Word
from clew.workspace.permissions.wrappers import flattened, parse


def moves_in(line: str, cwd: str) -> Iterator[tuple[bytes, bytes]]:
    """The source and the target of each `mv`."""
    locator = Locator(cwd, os.path.expanduser("~"))
    with suppress(TooDeepError):
        for command in flattened(parse(line).commands):
            folder = locator.enter(command)
            if command.name == "mv" and len(words := _operands(command)) > 1:
                *sources, targets = (locator.paths(word, folder) or [] for word in words)
                for target in map(os.fsencode, targets[:1]):
                    yield from ((os.fsencode(source), target) for paths in sources for source in paths)


def _operands(command: Command) -> list[Word]:
    """With the target last."""
    words = command.words[1:]
    for at, word in enumerate(words[:-1]):
        if word.text in ("-t", "--target-directory"):
            words.append(words.pop(at + 1))
    return [word for word in words if not word.text.startswith("-")]
