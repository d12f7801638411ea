"""`/name words`, for every interface that takes typed lines."""

import argparse
import os
import re
import shlex
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NoReturn

from msgspec import Struct

from clew.frontends.options import Parser
from clew.frontends.words import add_arguments, arguments_from
from clew.schema.arguments import schema_of
from clew.schema.commands import Command, SendPrompt
from clew.schema.failures import ClewError, did_you_mean


class _LineParser(Parser):
    def error(self, message: str) -> NoReturn:
        raise ClewError(f"{self.prog}: {message}.", " ".join(self.format_usage().split()))


def parser_for(command: Command) -> argparse.ArgumentParser:
    parser = _LineParser(f"/{command.name}", command.summary, add_help=False)
    add_arguments(parser, command)
    return parser


def usage_of(command: Command) -> str:
    return " ".join(parser_for(command).format_usage().split()[1:])


class Handled(Struct, frozen=True):
    command: str
    result: Any


async def interpret(line: str, commands: Iterable[Command], call: Callable[..., Awaitable[Any]]) -> str | Handled:
    """Runs the command that a line names, if any, through `call`. Text that comes back is a prompt."""
    if not (called := parse_slash(line, commands)):
        return line
    result = await call(called[0], **called[1])
    return result.text if isinstance(result, SendPrompt) else Handled(called[0], result)


def command_in(line: str, commands: Iterable[Command]) -> Command | None:
    """None for a prompt, which may begin with a path or a route. What looks like a slip for a command is refused."""
    if not line.startswith("/"):
        return None
    word, *rest = line.split(maxsplit=1)
    table = {f"/{command.name}": command for command in commands}
    if word in table or not re.fullmatch(r"/[\w:-]{1,100}", word) or os.path.isdir(word):
        return table.get(word)
    if (hint := did_you_mean(word, table)) or not rest:
        remedy = f"{hint} A space before it sends it as a prompt.".lstrip()
        raise ClewError(f"There is no command {word}.", remedy, code="not_found")
    return None


def parse_slash(line: str, commands: Iterable[Command]) -> tuple[str, dict[str, Any]] | None:
    """A command's name and arguments. None for a line that names none, and so is a prompt."""
    if not (command := command_in(line, commands)):
        return None
    name, rest = command.name, line[len(command.name) + 1 :].lstrip()
    fields = schema_of(command.arguments)["properties"]
    flags, first = {f"--{field.replace('_', '-')}" for field in fields}, next(iter(fields), None)
    if first and fields[first].get("type") == "string" and flags.isdisjoint(rest.split()):
        return name, {first: rest.strip()} if rest else {}  # prose, with its quotes and line ends
    parser = parser_for(command)
    try:
        words = shlex.split(rest)
    except ValueError as error:
        parser.error(str(error).lower())
    return name, arguments_from(parser.parse_intermixed_args(words), command)
