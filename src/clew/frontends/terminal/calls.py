"""How tool calls, diffs and todo lists look."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from clew.frontends.progress import subject
from clew.frontends.terminal.cells import Row, clip, width_of, wrap
from clew.frontends.terminal.transcript import Call
from clew.schema.text import counted

_DIFF_LINES, _NEW_FILE_LINES, _OUTPUT_LINES = 40, 8, 4
_LISTINGS = ("read", "grep", "find", "ls")
_TODO_LOOKS = {"done": ("good", "✓ ", "dim"), "in_progress": ("accent", "▸ ", "bold"), "pending": ("dim", "○ ", "")}
_GUTTER: Row = [("dim", "  │ ")]


def duration(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 60 else f"{seconds // 60:.0f}m {int(seconds % 60)}s"


def finished(call: Call, width: int, *, expanded: bool, seen: str = "") -> Iterator[Row]:
    """`seen` is a diff that the user has just been shown."""
    lines, patch = call.output.rstrip().split("\n"), "" if call.failed else _patch(call)
    facts: Row = []
    if patch:
        marks = [line[:1] for line in patch[max(patch.find("@@"), 0) :].split("\n")]
        facts = [("good", f"  +{marks.count('+')}"), ("bad", f" -{marks.count('-')}" * ("-" in marks))]
    elif call.name in _LISTINGS and len(lines) > 1 and not call.failed:
        facts = [("dim", f"  {counted(len(lines), 'line')}")]
    facts += [("dim", f"  {counted(len(call.nested), 'call')}")] * bool(call.nested)
    facts += [("dim", f"  {duration(call.ms / 1000)}")] if call.ms and call.ms >= 2000 else []
    mark = ("bad", "✗ ") if call.failed else ("good", "● ")
    if call.name == "todo" and not call.failed and not expanded:
        yield [*_title(call, mark, width), ("dim", f" {lines[0]}")]
        return
    yield [*_title(call, mark, width - width_of(facts)), *facts]
    if expanded:
        yield from (_nested(each, width) for each in call.nested)
        command = str(call.arguments.get("command") or call.arguments.get("code") or "")
        if "\n" in command or len(command) > width - 20:
            yield from quoted(command.split("\n"), width, "code")
        yield from diff(patch, width, titles=False) if patch else quoted(lines, width, "dim")
    elif patch and not (seen and seen.endswith(patch.rstrip("\n").partition("@@\n")[2] + "\n")):
        limit, rows = _NEW_FILE_LINES if call.name == "write" else _DIFF_LINES, patch.rstrip("\n").split("\n")
        shown = len(rows) if len(rows) < limit + 4 else limit
        yield from diff("\n".join(line[: 4 * width] for line in rows[:shown]), width, titles=False)
        yield from _more(len(rows) - shown, "more")
    elif call.failed or (call.output.strip() and not patch and call.name not in _LISTINGS):
        shown = len(lines) if len(lines) <= _OUTPUT_LINES + 1 else _OUTPUT_LINES
        yield from _more(len(lines) - shown, "earlier")
        if call.failed:
            yield from quoted([line[: 3 * width] for line in lines[-shown:]], width, "")
        else:
            yield from ([*_GUTTER, ("dim", line)] for line in lines[-shown:])


def running(call: Call, width: int, room: int) -> Iterator[Row]:
    yield _title(call, ("accent", "○ "), width)
    yield from (_nested(each, width) for each in call.nested[-room:])
    yield from tail(call.output, room)


def tail(output: str, room: int) -> list[Row]:
    lines = output.rstrip().rsplit("\n", room)[-room:] if output.strip() else []
    return [[*_GUTTER, ("dim", line)] for line in lines]


def quoted(lines: Iterable[str], width: int, style: str) -> Iterator[Row]:
    return (row for line in lines for row in wrap([(style, line)], width, _GUTTER, _GUTTER))


def diff(patch: str, width: int, *, titles: bool = True) -> Iterator[Row]:
    """A unified diff, with line numbers. Every line of it is shown whole."""
    old = new = left = hunks = 0  # `left` counts both sides, and tells a removed "-- a" from a file's title
    for line in patch.removesuffix("\n").split("\n"):
        mark = line[:1]
        if hunk := re.match(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", line):
            old, new, left = int(hunk[1]), int(hunk[3]), int(hunk[2] or 1) + int(hunk[4] or 1)
            yield from [[("dim", "    ⋮")]] * bool(hunks)
            hunks += 1
        elif left > 0 and mark in ("+", "-", " "):
            tint, number = {"+": "added", "-": "removed"}.get(mark, ""), old if mark == "-" else new
            margin = [(tint, ""), (f"{tint} dim", f"{number:5} "), (tint, f"{mark} ")]
            rest = [(tint, ""), (tint, " " * (width_of(margin) - 2) + f"{mark} ")]
            yield from wrap([(tint, line[1:])], width, margin, rest, words=False)
            old, new, left = old + (mark != "+"), new + (mark != "-"), left - 1 - (mark == " ")
        elif line.startswith("+++ "):
            hunks = 0
            yield from wrap([("bold", line[4:])], width, [("", "  ")], words=False) if titles else ()
        elif not line.startswith("--- "):
            yield from wrap([("dim", line)], width, [("", "  ")], words=False)


def todos(items: Sequence[Any]) -> Iterator[Row]:
    for todo in items:
        colour, mark, style = _TODO_LOOKS[todo.status]
        yield [(colour, f"  {mark}"), (style, todo.title)]


def _title(call: Call, mark: tuple[str, str], width: int) -> Row:
    words = (value[:300] for value in call.arguments.values() if isinstance(value, str))
    about = subject(call.arguments) or next(words, "").lstrip("# \n").partition("\n")[0]
    return clip([mark, ("bold", call.name), ("", f" {about}" if about else "")], max(width, 12))


def _nested(call: Call, width: int) -> Row:
    mark = ("accent", "  ○ ") if call.ms is None else ("bad", "  ✗ ") if call.failed else ("dim", "  ● ")
    return _title(call, mark, width)


def _patch(call: Call) -> str:
    for key in ("diff", "patch") if isinstance(call.details, dict) else ():  # the second is Pi's
        if (patch := str(call.details.get(key))).startswith("--- "):
            return patch
    if call.name == "write" and (content := call.arguments.get("content")) and call.output.startswith("Wrote"):
        lines = str(content).removesuffix("\n").split("\n")
        return "\n+".join([f"@@ -0,0 +1,{len(lines)} @@", *lines])
    return ""


def _more(count: int, which: str) -> list[Row]:
    return [[*_GUTTER, ("dim italic", f"{count:,} {which} lines, Ctrl+O shows them")]] * (count > 0)
