"""Takes a snapshot, reading only the files that have changed since an earlier one."""

import os
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice

from msgspec import Struct, msgpack
from msgspec.structs import replace

from clew.workspace.git_index import tracked_paths
from clew.workspace.sandbox.repository import find_repository, git_folders
from clew.workspace.snapshots.ignoring import Rules, rules_in
from clew.workspace.snapshots.items import IGNORED, Item, ancestors, is_folder
from clew.workspace.snapshots.limits import MB, Limits
from clew.workspace.snapshots.snapshot import Files, Folder, Snapshot
from clew.workspace.snapshots.stamps import folder_stamps, stamp_of
from clew.workspace.snapshots.store import Store, status_at, unsaved

SECOND = 10**9
TICK = SECOND // 100  # by which a file's time may lag the clock
_SPENT = "past the snapshot's limit of time or size"


def margin_for(moment: int) -> int:
    """By how much a file's time may be early. Some file systems count in steps of two seconds."""
    return 2 * TICK if moment % SECOND else 2 * SECOND + TICK


class Scope(Struct, frozen=True):
    root: bytes
    limits: Limits = Limits()
    excluded: frozenset[bytes] = frozenset()

    @property
    def holes(self) -> list[bytes]:
        """The topmost of the excluded paths that lie within the root."""
        inner = {path for path in self.excluded if self.root in ancestors(path)}
        return sorted(path for path in inner if inner.isdisjoint(ancestors(path)))


class Scan:
    """With `closing` it covers just what `earlier` did and what is new, whatever has become of the ignore rules."""

    def __init__(
        self, store: Store, scope: Scope, earlier: Snapshot, *, closing: bool, called_off: Callable[[], bool] = bool
    ) -> None:
        self._store, self._scope, self._earlier, self._closing = store, scope, earlier, closing
        self._called_off, self._limits = called_off, scope.limits
        self._began = time.time_ns()
        self._deadline = time.monotonic() + self._limits.max_seconds
        self._full = store.added + self._limits.max_store_mb * MB / 2
        self._count = 0
        listings = [(path, folder.names) for path, folder in earlier.folders.items() if folder.stamp]
        self._stamps = folder_stamps(listings, earlier.count)

    def run(self) -> Snapshot:
        """Breadth first, so that a limit costs the depths of a huge tree and not its neighbours."""
        root = self._scope.root
        folders: dict[bytes, Folder] = {}
        pending = deque([(root, Rules.above(root))])
        while pending:
            path, rules = pending.popleft()
            if folder := self._visit(path, rules):
                folders[path] = folder
                if folder.folders:
                    rules = rules.inside(path, folder.gitignore, repository=folder.repository)
                    prefix = os.path.join(path, b"")
                    pending += [(prefix + name, rules) for name in folder.folders]
        tracked_by, paths = self._tracked(folders)
        tracked = {path: self._tracked_file(path) for path in paths}
        return Snapshot(root, self._began, self._count, folders, tracked, tracked_by)

    def _visit(self, path: bytes, rules: Rules) -> Folder | None:
        old = self._earlier.folders.get(path)
        judged = old is not None and old.rules == rules.key
        ignored = old.ignored if old and judged else path != self._scope.root and rules.ignores(path)
        gap = old.item.gap if old and self._closing else IGNORED * ignored
        if old and not gap and old.stamp == self._stamps.get(path):
            self._count += len(old.folders) + old.names.count(b"/") + bool(old.names)
            return old if judged else replace(old, rules=rules.key, ignored=ignored)
        try:
            status = os.lstat(path)
        except OSError:
            return None
        folder = Folder(Item(status.st_mode), rules.key, ignored)
        if not is_folder(folder.item):
            return None
        if gap or (not old and self._spent()):
            return replace(folder, item=unsaved(status, gap or _SPENT))
        room = None if old and self._closing else max(self._limits.max_files - self._count, 0)
        try:
            with os.scandir(path) as listing:
                entries = list(islice(listing, None if room is None else room + 1))
        except OSError:
            return replace(folder, item=unsaved(status, "unreadable"))
        if room is not None and len(entries) > room:
            return replace(folder, item=unsaved(status, "too many files"))
        self._count += len(entries)
        return self._read(path, folder, status, entries, old.files if old else {})

    def _read(
        self, path: bytes, folder: Folder, status: os.stat_result, entries: list[os.DirEntry[bytes]], old: Files
    ) -> Folder:
        files: Files = {}
        folders = []
        for entry in entries:
            if entry.name == b".git" or entry.path in self._scope.excluded:
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
                continue
            try:
                own = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            except OSError:
                return replace(folder, item=unsaved(status, "unreadable"))
            files[entry.name] = self._file(entry.path, own, old.get(entry.name))
        stamps = (self._stamp(status), *(stamp for stamp, _ in files.values()))
        return replace(
            folder,
            stamp=hash(stamps) if all(stamps) else 0,
            names=b"/".join(files),
            packed=msgpack.encode(files),
            folders=sorted(folders),
            gitignore=rules_in(os.path.join(path, b".gitignore")) if b".gitignore" in files else b"",
            repository=any(entry.name == b".git" for entry in entries),
            has_gaps=any(item.gap for _, item in files.values()),
        )

    def _file(self, path: bytes, status: os.stat_result, old: tuple[int, Item | None] | None) -> tuple[int, Item]:
        stamp, known = old or (0, None)
        if known and stamp == stamp_of(status) and not known.gap:
            return stamp, known
        if self._closing and known and known.gap:
            item = unsaved(status, known.gap)
        elif (known is None or known.gap) and self._spent():
            item = unsaved(status, _SPENT)
        else:
            item = self._store.capture(path, status, self._limits.max_file_mb * MB)
        return 0 if item.gap else self._stamp(status), item

    def _stamp(self, status: os.stat_result) -> int:
        """0 for what changed just now, since it could change again and keep its time."""
        return stamp_of(status) if status.st_ctime_ns < self._began - margin_for(status.st_ctime_ns) else 0

    def _spent(self) -> bool:
        return time.monotonic() > self._deadline or self._store.added > self._full or self._called_off()

    def _tracked(self, folders: dict[bytes, Folder]) -> tuple[int, list[bytes]]:
        known = self._earlier.tracked_by, list(self._earlier.tracked)
        if self._closing:
            return known
        ignored = {path for path, folder in folders.items() if folder.item.gap == IGNORED}
        places = [self._scope.root, *(path for path, folder in folders.items() if folder.repository)]
        indexes: dict[bytes, tuple[list[str], int]] = {}
        for top, git in map(find_repository, map(os.fsdecode, places if ignored else [])):
            with suppress(OSError):
                indexes |= {os.fsencode(top): (git, stamp_of(os.stat(f"{own}/index"))) for own in git[:1]}
        key = zlib.crc32(ascii((indexes, sorted(ignored))).encode())
        if key == known[0]:
            return known
        is_inside = cache(lambda folder: folder in ignored or not ignored.isdisjoint(ancestors(folder)))

        def listed(top: bytes, git: list[str]) -> Iterator[bytes]:
            prefix = os.path.join(top, b"")
            for name, is_submodule in tracked_paths(git[0]) if git else ():
                path = prefix + name
                if is_inside(path if is_submodule else path.rpartition(b"/")[0]) and os.path.normpath(path) == path:
                    if not is_submodule:
                        yield path
                    elif os.path.realpath(path) == path:
                        yield from listed(path, git_folders(os.fsdecode(path)))

        wanted = (path for top, (git, _) in indexes.items() for path in listed(top, git))
        if holes := set(self._scope.holes):
            wanted = (path for path in wanted if holes.isdisjoint((path, *ancestors(path))))
        return key, list(islice(wanted, max(self._limits.max_files - self._count, 0)))

    def _tracked_file(self, path: bytes) -> tuple[int, Item | None]:
        old = self._earlier.tracked.get(path)
        try:
            status = status_at(path)
        except OSError:
            return 0, Item(0, gap="unreadable")
        return self._file(path, status, old) if status else (0, None)
