"""Tells the files that a command moved here, from a place that no snapshot covers, from those that it made.

Undo cannot put such a file back, and it may be the only copy.
"""

import os
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain

from msgspec import Struct

from clew.workspace.snapshots.ignoring import DEPENDENCIES
from clew.workspace.snapshots.items import Change, ancestors, gap_of, is_folder
from clew.workspace.snapshots.scan import SECOND, TICK, margin_for
from clew.workspace.snapshots.snapshot import Snapshot

_SEARCH = 1  # seconds
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800


class Move(Struct, frozen=True):
    """One that a command spells out. Between two disks, nothing else tells it from a copy."""

    source: bytes
    target: bytes
    into_folder: bool

    @classmethod
    def from_unsaved(cls, source: bytes, target: bytes, base: Snapshot, since: int) -> "Move | None":
        """Before the command runs. None unless the source is older than the turn, and in no snapshot."""
        with suppress(OSError, ValueError):
            source = _located(source)
            if gap_of(base.at(source)) and _is_before(_birth(source) or os.lstat(source).st_mtime_ns, since):
                into_folder = os.path.isdir(target)
                return cls(source, os.path.realpath(target) if into_folder else _located(target), into_folder)
        return None

    @property
    def landing(self) -> bytes:
        inside = os.path.join(self.target, os.path.basename(self.source))
        return inside if self.into_folder or os.path.lexists(inside) else self.target


class Arrivals:
    """`since` is when the turn began, and `earlier` what it has changed so far."""

    def __init__(self, base: Snapshot, since: int, earlier: list[Change], moves: Iterable[Move]) -> None:
        self._base, self._since, self._earlier = base, min(since, base.began), earlier
        self._landings = {move.landing for move in moves if not os.path.lexists(move.source)}

    def __contains__(self, change: Change) -> bool:
        path, before, after = change.path, change.before, change.after
        if not (after and change.saved) or is_folder(after) or after.linked:
            return False
        try:
            modified = os.lstat(path).st_mtime_ns
        except OSError:
            return False
        if (birth := _birth(path)) and _is_before(birth, self._since):
            return not (before and before.inode == after.inode) and after.inode not in self._saved
        # Not every file system dates a birth, and a move between two makes a new file with the old one's time.
        if self._landings and not self._landings.isdisjoint((path, *ancestors(path))):
            return before == self._base.at(path)  # else a file tool has been there since
        return not before and _is_before(modified, self._since) and after.id not in self._saved and self._drained

    @cached_property
    def _saved(self) -> set[int | str]:
        """The inodes and the contents of what undo can put back."""
        items = chain(self._base.items(), (change.before for change in self._earlier))
        return {key for item in items if item and not item.gap for key in (item.inode, item.id)}

    @cached_property
    def _drained(self) -> bool:
        """Whether a folder that is not saved may have lost something. What a build brings back does not count."""
        deadline = time.monotonic() + _SEARCH
        pending = [path for path, folder in self._base.folders.items() if folder.item.gap]
        while pending:
            if os.path.basename(folder := pending.pop()) in DEPENDENCIES:
                continue
            try:
                if os.lstat(folder).st_ctime_ns > self._base.began - TICK or time.monotonic() > deadline:
                    return True
            except OSError:
                return True
            with suppress(OSError), os.scandir(folder) as entries:
                pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        return False


def _located(path: bytes) -> bytes:
    """Without links, but for the last name."""
    folder, name = os.path.split(path.rstrip(b"/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _is_before(moment: int, start: int) -> bool:
    return moment < start - margin_for(moment)


def _birth(path: bytes) -> int:
    """When a file was made, in nanoseconds, or 0. On Linux only `statx` tells, which Python lacks."""
    if hasattr(os.stat_result, "st_birthtime"):
        return int(getattr(os.lstat(path), "st_birthtime", 0) * SECOND)
    import ctypes

    answer = ctypes.create_string_buffer(256)
    statx = getattr(ctypes.pythonapi, "statx", None)
    if not statx or statx(_AT_FDCWD, path, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer):
        return 0
    known, seconds, nanoseconds = struct.unpack_from("=I76xqI", answer)
    return int(seconds * SECOND + nanoseconds) if known & _STATX_BTIME else 0
