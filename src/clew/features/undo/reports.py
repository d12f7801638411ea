"""Changes in words, line counts and patches."""

import os
import stat
import time
from collections.abc import Iterable, Iterator

from clew.features.undo.results import Action, FileChange, first_few
from clew.schema.text import counted
from clew.workspace.diffs import line_counts, unified_diff
from clew.workspace.snapshots.git import Head
from clew.workspace.snapshots.items import Change, Item, by_path, gap_of, is_file, is_folder
from clew.workspace.snapshots.limits import MB
from clew.workspace.snapshots.log import HeadMoved, LeftOut
from clew.workspace.snapshots.store import Store

_NAMED = 5


class Reporter:
    def __init__(self, store: Store, root: bytes) -> None:
        self._store, self._root, self._prefix = store, root, os.path.join(root, b"")

    def name(self, path: bytes) -> str:
        name = (path.removeprefix(self._prefix) or b"./").decode(errors="backslashreplace")
        return name.replace("\n", "\\n")

    def files(
        self, chains: Iterable[list[Change]], *, seconds: float = 2, largest: int = 8 * MB
    ) -> Iterator[FileChange]:
        """One for each path's changes. Lines are counted while the time lasts."""
        deadline = time.monotonic() + seconds
        for chain in chains:
            before, after = chain[0].before, chain[-1].after
            action: Action = "create" if not before else "modify" if after else "delete"
            counts = [self._counts(change, largest) if time.monotonic() < deadline else None for change in chain]
            known = [count for count in counts if count]
            added, removed = map(sum, zip(*known, strict=True)) if len(known) == len(chain) else (None, None)
            name = self.name(chain[0].path) + "/" * is_folder(after or before)
            yield FileChange(name, action, added, removed, any(change.by_command for change in chain))

    def patch(self, change: Change) -> str:
        name, before, after = self.name(change.path), change.before, change.after
        patch = ""
        if before and after and before.mode != after.mode:
            patch = f"Mode of {name}: {stat.filemode(before.mode)} to {stat.filemode(after.mode)}\n"
        if any(item and stat.S_ISLNK(item.mode) for item in (before, after)):
            return f"{patch}Link {name}: {self._target(before)} to {self._target(after)}\n"
        old, new = (self._text(item, 64 * MB) for item in (before, after))
        if old is None or new is None:
            return patch + f"Binary file {name} differs\n" * ((before and before.id) != (after and after.id))
        return patch + unified_diff(name, old, new)

    def news(self, changes: list[Change]) -> list[str]:
        """What to tell the user after a turn."""
        chains = by_path(change for change in changes if change.saved).values()
        files = [chain for chain in chains if not is_folder(chain[-1].after or chain[0].before)]
        if not files:
            return []
        named = [file.path + file.lines for file in self.files(files[:_NAMED], seconds=0.02, largest=MB // 4)]
        return [f"Changed {counted(len(files), 'file')}: {first_few(named, len(files))}. Undo takes it back."]

    def notes(self, title: str, groups: Iterable[LeftOut]) -> list[str]:
        named: dict[str, dict[str, None]] = {}
        totals: dict[str, int] = {}
        for group in groups:
            named.setdefault(group.why, {}).update(dict.fromkeys(map(self.name, group.paths)))
            totals[group.why] = max(totals.get(group.why, 0), group.count, len(named[group.why]))
        return [f"{title} ({why}): {first_few(list(names)[:12], totals[why])}." for why, names in named.items()]

    def head_note(self, moves: list[HeadMoved]) -> list[str]:
        """The last of `moves` ends where HEAD belongs."""
        if not moves or not (now := Head.of(self._root)) or now == moves[-1].after:
            return []
        command = moves[-1].after.command_from(now)
        return [f"A command moved git's HEAD, and Clew leaves it where it is. To take it along, run: {command}"]

    def _counts(self, change: Change, largest: int) -> tuple[int, int] | None:
        if not (is_file(change.before) or is_file(change.after)):
            return None
        old, new = (self._text(item, largest) for item in (change.before, change.after))
        return None if old is None or new is None else line_counts(old, new)

    def _text(self, item: Item | None, largest: int) -> str | None:
        if gap_of(item) or (item and is_file(item) and self._store.packed_size(item.id) > largest):
            return None
        data = self._store.read(item.id) if item and is_file(item) else b""
        return None if len(data) > largest or b"\0" in data else data.decode(errors="backslashreplace")

    def _target(self, item: Item | None) -> str:
        is_link = item and stat.S_ISLNK(item.mode)
        return repr(self._store.read(item.id).decode(errors="replace")) if item and is_link else "none"
