"""What the commands answer."""

from typing import Literal

from msgspec import Struct

from clew.schema.text import counted

Action = Literal["create", "delete", "modify", "conflict"]

_LISTED = 200


class FileChange(Struct, frozen=True):
    path: str  # a folder's ends in a slash
    action: Action
    added: int | None = None  # lines; None for what is not text, or too much to count
    removed: int | None = None
    by_command: bool = False
    merged: bool = False

    @property
    def lines(self) -> str:
        return f" +{self.added} -{self.removed}" if self.added or self.removed else ""

    def __str__(self) -> str:
        return f"  {self.action:<8} {self.path}{self.lines}{', merged with later edits' * self.merged}"


class Moved(Struct, frozen=True, kw_only=True):
    files: list[FileChange]
    prompt: str = ""  # of the turn that would come next, to edit and send again
    notes: list[str] = []
    dry_run: bool = False

    @property
    def headline(self) -> str:
        return "Would move." if self.dry_run else "Moved."

    def __str__(self) -> str:
        return "\n".join([self.headline, *_listing(self.files), *self.notes])


class Undone(Moved, frozen=True):
    undone: int

    @property
    def headline(self) -> str:
        start = " ".join(self.prompt.split())
        quoted = f', from "{start[:60]}{"..." * (len(start) > 60)}"' if start else ""
        return f"{'Would undo' if self.dry_run else 'Undid'} {counted(self.undone, 'turn')}{quoted}."


class Redone(Moved, frozen=True):
    redone: int

    @property
    def headline(self) -> str:
        turns = counted(self.redone, "turn") if self.redone else "the move"
        return f"{'Would redo' if self.dry_run else 'Redid'} {turns}."


class Diff(Struct, frozen=True):
    files: list[FileChange]
    patch: str
    notes: list[str]

    def __str__(self) -> str:
        lines = [*(_listing(self.files) or ["No file was changed."]), *self.notes]
        return "\n".join([*lines, "", self.patch]).rstrip("\n")


def first_few(names: list[str], total: int) -> str:
    return ", ".join(names) + f" and {total - len(names):,} more" * (total > len(names))


def _listing(files: list[FileChange]) -> list[str]:
    lines = []
    titles = {False: "Changed by file tools:", True: "Changed while a command ran, so a save of yours may be here:"}
    for by_command, title in titles.items():
        if group := [file for file in files if file.by_command == by_command]:
            group.sort(key=lambda file: file.action != "conflict")
            lines += [title, *map(str, group[:_LISTED])]
            lines += [f"  and {len(group) - _LISTED:,} more"] * (len(group) > _LISTED)
    return lines
