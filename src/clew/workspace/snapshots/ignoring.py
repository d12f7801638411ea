"""Which folders git ignores. Ignored files outside them are saved all the same, so only folders are ever judged."""

import os
import zlib
from functools import cached_property
from pathlib import Path

from clew.schema.failures import ClewError
from clew.workspace.files import read_bytes
from clew.workspace.gitignore import Pattern, patterns_in, verdict
from clew.workspace.sandbox.repository import find_repository, git_folders
from clew.workspace.snapshots.items import ancestors
from clew.workspace.snapshots.limits import MB

# Ignored unless a rule says otherwise, for the sake of folders that have no rules.
DEPENDENCIES = frozenset(
    b"node_modules bower_components .venv venv __pycache__ .tox .nox .mypy_cache .pytest_cache .ruff_cache "
    b".gradle .terraform".split()
)
_EDITION = 1  # snapshots store verdicts, so it rises when the same rules may give other ones


class Rules:
    """Those of one folder, and through `outer` those that it inherits."""

    def __init__(self, folder: bytes = b"/", text: bytes = b"", outer: "Rules | None" = None) -> None:
        self._prefix, self._text, self._outer = os.path.join(folder, b""), text, outer
        self.key: int = zlib.crc32(self._prefix + text, outer.key if outer else _EDITION)

    @classmethod
    def above(cls, root: bytes) -> "Rules":
        """The rules that a folder inherits within its repository, unless they ignore that very folder."""
        top, found = find_repository(os.fsdecode(root))
        rules = cls()
        for folder in reversed(
            [folder for folder in ancestors(root) if found and len(folder) >= len(os.fsencode(top))]
        ):
            rules = rules.inside(folder, rules_in(folder + b"/.gitignore"), repository=folder == os.fsencode(top))
            if rules.ignores(root):
                return cls()
        return rules

    def inside(self, folder: bytes, gitignore: bytes, *, repository: bool) -> "Rules":
        if repository:
            excludes = [rules_in(os.fsencode(f"{git}/info/exclude")) for git in git_folders(os.fsdecode(folder))[-1:]]
            return Rules(folder, b"\n".join([*excludes, gitignore]))
        return Rules(folder, gitignore, self) if gitignore else self

    def ignores(self, folder: bytes) -> bool:
        rules: Rules | None = self
        while rules:
            if (ignored := verdict(rules._patterns, folder[len(rules._prefix) :], is_folder=True)) is not None:
                return ignored
            rules = rules._outer
        return os.path.basename(folder) in DEPENDENCIES

    @cached_property
    def _patterns(self) -> list[Pattern]:
        """A warm snapshot remembers its verdicts, and never asks."""
        return list(patterns_in(self._text))


def rules_in(path: bytes) -> bytes:
    if path.endswith(b"/.gitignore") and os.path.islink(path):  # git does not follow it
        return b""
    try:
        return read_bytes(Path(os.fsdecode(path)), MB).removeprefix(b"\xef\xbb\xbf")
    except ClewError:
        return b""
