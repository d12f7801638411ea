"""Fills a log with what file tools and commands change.

A file tool's path is saved before and after it. Commands are judged by two snapshots, one before the first of a run
of them and one after the last, and each file's change time tells whether one was running when it changed.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import sha1
from itertools import takewhile

from msgspec import msgpack
from msgspec.structs import replace

from clew.workspace.snapshots.arrivals import Arrivals, Move
from clew.workspace.snapshots.git import Head
from clew.workspace.snapshots.items import Change, Item, ancestors
from clew.workspace.snapshots.log import Done, HeadMoved, LeftOut, Line, Log, Running, Writing
from clew.workspace.snapshots.scan import SECOND, TICK, Scan, Scope
from clew.workspace.snapshots.snapshot import Snapshot
from clew.workspace.snapshots.store import status_at

HEARTBEAT = 0.05  # seconds between touches of the log while commands run, which date a death
_GRACE = 3 * SECOND // 10  # for which a process may have outlived its last touch
USERS = "changed while no tool ran"
MOVED_IN = "moved here from a place that is not saved"
_NAMED = 8
_THRIFT = 8  # how many times longer than a snapshot a pause must be to earn one

Window = tuple[int, int]  # from when to when a tool ran, in nanoseconds


class Recorder:
    """Call it within `store.using()`."""

    def __init__(self, log: Log, scope: Scope) -> None:
        self.log, self._store, self._scope = log, log.store, scope
        self.pause = 0.0  # seconds without a tool that are worth a snapshot, to tell the user's edits apart
        self._since = time.time_ns()
        self._taken = 0.0
        self._moves: list[Move] = []
        self._base: Snapshot | None = None
        self._known: dict[bytes, Item | None] = {}  # where file tools have overtaken the base
        self._changes_at_base = 0
        covered = b"\0".join([scope.root, *scope.holes])  # an index made with other holes would bring them back
        self._index = f"indexes/{sha1(covered, usedforsecurity=False).hexdigest()}"

    def prepare(self, called_off: Callable[[], bool] = bool) -> None:
        """Has a fresh snapshot ready."""
        if self._base is None or time.monotonic() - self._taken > self.pause:
            earlier = self._base or Snapshot.load(self._store.path / self._index) or Snapshot(self._scope.root)
            self._keep(self._scan(earlier, closing=False, called_off=called_off), earlier)

    def before_commands(self) -> None:
        self.log.append([Running(time.time_ns(), self._changes_at_base, Head.of(self._scope.root))])

    def before_moves(self, moves: Iterable[tuple[bytes, bytes]]) -> None:
        assert self._base
        self._moves += filter(None, [Move.from_unsaved(*move, self._base, self._since) for move in moves])

    def after_commands(self, windows: list[Window]) -> None:
        base, known, running = self._base, self._known, self.log.unfinished[-1]
        assert base and isinstance(running, Running)
        later = self._scan(base, closing=True)
        found = [change for change in base.changes_to(later) if change.path not in known]
        found += [Change(path, item, self._store.look(path)) for path, item in known.items()]
        lines: list[Line] = [*self._attributed(found, windows), *_left_out(base.gaps())]
        if running.head and (head := Head.of(self._scope.root)) and head != running.head:
            lines.append(HeadMoved(running.head, head))
        self.log.append([*lines, Done()])
        self._keep(later, base)

    def before_write(self, path: bytes, windows: list[Window]) -> None:
        paths = [path, *takewhile(lambda folder: not os.path.lexists(folder), ancestors(path))]
        before = [(each, self._store.look(each)) for each in paths]
        lines: list[Line] = []
        if self._base and self.log.unfinished:  # a command may have been there first
            found = [Change(each, self._known.get(each, self._base.at(each)), item) for each, item in before]
            lines += self._attributed([change for change in found if change.saved], windows)
        self.log.append([*lines, Writing(before)])

    def after_write(self, until: int | None = None) -> None:
        writing = self.log.unfinished[-1]
        assert isinstance(writing, Writing)
        found = [Change(path, item, self._store.look(path)) for path, item in writing.before]
        self._known |= {change.path: change.after for change in found}
        found = [change for change in found if change.before != change.after]
        late = [change for change in found if until and _changed_at(change.path) > until]
        kept = [change for change in found if change not in late]
        self.log.append([*kept, *_left_out((change.path, USERS) for change in late), Done()])

    def recover(self) -> None:
        """Finishes the log of a process that died. What changed after its last sign of life is the user's."""
        times = os.stat(self.log.path)
        until = times.st_mtime_ns + _GRACE
        if isinstance(self.log.unfinished[-1], Writing):
            self.after_write(until + SECOND)
            os.utime(self.log.path, ns=(times.st_atime_ns, times.st_mtime_ns))
        if self.log.unfinished and isinstance(running := self.log.unfinished[-1], Running):
            self._base = Snapshot.load(self.log.base)
            self._known = {change.path: change.after for change in self.log.changes[running.changes :]}
            if self._base and self._base.root == self._scope.root and os.path.isdir(self._scope.root):
                self.after_commands([(running.since, until)])
            else:
                lost = (os.path.join(self._scope.root, b""), "what interrupted commands did there is not known")
                self.log.append([*_left_out([lost]), Done()])
        self.log.base.unlink(missing_ok=True)

    def _scan(self, earlier: Snapshot, *, closing: bool, called_off: Callable[[], bool] = bool) -> Snapshot:
        began = time.monotonic()
        scan = Scan(self._store, self._scope, earlier, closing=closing, called_off=called_off)
        # So far it has only checked the files that it knows, which is what the next one will cost.
        self.pause = HEARTBEAT + _THRIFT * (time.monotonic() - began)
        return scan.run()

    def _keep(self, snapshot: Snapshot, earlier: Snapshot) -> None:
        data = msgpack.encode(snapshot)
        self.log.base.unlink(missing_ok=True)  # ext4 would flush a file that replaces another
        self._store.write(f"bases/{self.log.name}", data)
        if not earlier.folders:
            self._store.grow(len(data))
        (self._store.path / self._index).unlink(missing_ok=True)
        with suppress(OSError):  # without it, the next snapshot is only slower
            os.link(self.log.base, self._store.path / self._index)
        self._base, self._known, self._changes_at_base = snapshot, {}, len(self.log.changes)
        self._taken, self._moves = time.monotonic(), []

    def _attributed(self, found: list[Change], windows: list[Window]) -> Iterator[Line]:
        """The commands' changes, and the names of those that have to stay."""
        assert self._base
        arrivals = Arrivals(self._base, self._since, self.log.changes, self._moves)
        staying: dict[bytes, str] = {}
        for change in sorted((each for each in found if each.before != each.after), key=lambda each: each.path):
            path = change.path
            if change.saved and _is_users(change, self._base, windows, staying):
                staying[path] = USERS
            elif change in arrivals:
                if change.before:  # what it replaced needs its place back, so undo puts it to one side
                    yield Change(path + b".moved", change.after, None, by_command=True)
                else:
                    staying[path] = MOVED_IN
            if path not in staying:
                yield replace(change, by_command=True)
        yield from _left_out(staying.items())


def _is_users(change: Change, base: Snapshot, windows: list[Window], staying: dict[bytes, str]) -> bool:
    """In doubt it is a command's, which the preview shows and redo can reverse."""
    moment = _changed_at(change.path)
    if not moment % SECOND:  # too coarse to tell
        return False
    if moment < base.began:  # it came along with a folder
        return staying.get(os.path.dirname(change.path)) == USERS
    if change.after is None:  # a folder's time tells only of the last thing that happened in it
        return moment < windows[0][0] - TICK
    return not any(start - TICK <= moment <= end for start, end in windows)


def _changed_at(path: bytes) -> int:
    """When a path last changed, or the folder that it has gone from."""
    return next((status.st_ctime_ns for each in (path, *ancestors(path)) if (status := status_at(each))), 0)


def _left_out(gaps: Iterable[tuple[bytes, str]]) -> list[LeftOut]:
    groups: dict[str, list[bytes]] = {}
    for path, why in gaps:
        groups.setdefault(why, []).append(path)
    return [LeftOut(why, paths[:_NAMED], len(paths)) for why, paths in groups.items()]
