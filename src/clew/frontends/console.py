"""Plain input and output. Nothing that a model, tool or file says can drive the terminal."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import suppress

from clew.schema.asker import Answer, Question
from clew.schema.failures import ClewError
from clew.schema.text import printable


def _write(stream: str, text: str) -> None:
    target = getattr(sys, stream)
    target.buffer.write(text.encode(target.encoding, "replace") + b"\n")
    target.buffer.flush()


def show(text: str) -> None:
    """A result. A pipe or a file gets it exactly as it is."""
    try:
        _write("stdout", printable(text) if sys.stdout.isatty() else text)
    except OSError as error:
        raise output_fault(error) from None


def output_fault(error: OSError) -> Exception:
    """A reader that has left is no news, as with `head`. A full disk is."""
    cause = f"Cannot write the output: {error.strerror}."
    return error if isinstance(error, BrokenPipeError) else ClewError(cause, "Send it somewhere else.")


def tell(text: str) -> None:
    """Progress or a diagnostic. The work goes on if nobody is reading."""
    with suppress(OSError):
        _write("stderr", printable(text))


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


async def ask(question: Question) -> Answer:
    choices = "\n".join(f"  {number}. {option.label}" for number, option in enumerate(question.options, 1))
    tell(f"\n{question.title}\n{question.body}\n{choices}")
    line = await _read_line("Type a number. Anything else declines, with that reason.")
    numbered = {str(number): option.id for number, option in enumerate(question.options, 1)}
    chosen = numbered.get(line) or {"y": "yes", "yes": "yes", "n": "no"}.get(line.lower())
    return Answer(chosen) if chosen else Answer("no", line)


async def _read_line(invitation: str) -> str:
    import termios

    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the question is no answer to it
    tell(invitation)
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return sys.stdin.readline().strip()
