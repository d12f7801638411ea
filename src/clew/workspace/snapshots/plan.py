"""Works out how to bring recorded changes about in the files as they are now. It changes none of them."""

import os
import stat

from msgspec.structs import replace

from clew.workspace.snapshots.items import GIT_DATA, Change, Item, ancestors, by_path, gap_of, is_folder
from clew.workspace.snapshots.merge import merged
from clew.workspace.snapshots.store import Store, status_at, unsaved


class Plan:
    """Raises Unsaved if the store lacks something. With `force`, what is in the way is saved and replaced."""

    def __init__(self, store: Store, changes: list[Change], *, force: bool = False) -> None:
        self.steps: dict[bytes, Change] = {}  # from what is there now
        self.conflicts: dict[bytes, Change] = {}
        self.merged: set[bytes] = set()
        self.forced: set[bytes] = set()
        self.left: dict[bytes, str] = {}  # what stays as it is, and why
        self._store, self._force = store, force
        self._unique: list[Item] = []  # the user's versions, of which the store is about to hold the only copy
        for chain in by_path(changes).values():
            self._resolve(chain)
        for step in list(self.steps.values()):
            if step.after:
                self._make_way(step)
        for path in sorted(self.steps, reverse=True):
            if (step := self.steps[path]).swaps_kind and is_folder(step.before):
                self._empty(step)
        self._unlock_folders()
        for step in self.steps.values():
            for item in (step.before, step.after):
                if item and item.id:
                    store.read(item.id)

    def secure(self) -> None:
        """Makes the copies of the user's versions survive a power cut."""
        for item in self._unique:
            self._store.put(self._store.read(item.id), durable=True)

    def _resolve(self, chain: list[Change]) -> None:
        path, expected = chain[0].path, chain[0].before
        now = self._store.look(path)
        step = Change(path, now, chain[-1].after, any(change.by_command for change in chain))
        if now == step.after:
            return
        # What was too large for a snapshot can be saved now. If it is new, it may be another large file, renamed.
        if expected and expected.gap and step.after and (status := status_at(path)):
            chain = [replace(chain[0], before=now), *chain[1:]] if unsaved(status, expected.gap) == expected else chain
        if why := gap_of(step.after) or gap_of(now) or (gap_of(expected) if not step.after else ""):
            self.left[path] = why
            return
        state = now
        for change in chain:
            if state in (change.before, change.after) and not gap_of(change.after):
                state = change.after
            elif change.saved and (state := merged(self._store, change.before, state, change.after)):
                self.merged.add(path)
            else:
                self.merged.discard(path)
                self._clash(step)
                return
        if state != now:
            self._add(replace(step, after=state), unique=now != expected)

    def _add(self, step: Change, *, unique: bool) -> None:
        self.steps[step.path] = step
        if unique and step.before and step.before.id:
            self._unique.append(step.before)

    def _clash(self, step: Change) -> None:
        if self._force:
            self._add(step, unique=True)
            self.forced.add(step.path)
        else:
            self.steps.pop(step.path, None)
            self.conflicts[step.path] = step

    def _make_way(self, step: Change) -> None:
        """Sees to it that real folders lead to a path."""
        for folder in ancestors(step.path):
            planned = self.steps.get(folder)
            if planned and is_folder(planned.after):
                return
            now = self._store.look(folder)
            if is_folder(now) and not planned:
                return
            if gap_of(now):
                self.left[self.steps.pop(step.path).path] = f"{gap_of(now)} is where its folder was"
                return
            needed = Change(folder, now, now if is_folder(now) else _new_folder(folder), step.by_command)
            if (planned.after if planned else now) is None and folder not in self.conflicts:
                self.steps[folder] = needed
            else:
                self._clash(needed)
                if not self._force:
                    self._clash(step)
                    return

    def _empty(self, step: Change) -> None:
        """A folder that holds more than the plan removes stays, unless something has to take its place."""
        children = [os.path.join(step.path, name) for name in os.listdir(step.path)]
        strays = [path for path in children if path not in self.steps or self.steps[path].after]
        if strays and not step.after:
            self.left[self.steps.pop(step.path).path] = "it holds other files"
        elif strays and not self._force:
            self._clash(step)
        elif strays:
            doomed = []
            while strays:
                item = self._store.look(path := strays.pop())
                if why := GIT_DATA if path.endswith(b"/.git") else gap_of(item):
                    self.left[self.steps.pop(step.path).path] = f"it holds what cannot be saved: {why}"
                    return
                doomed.append(Change(path, item, None))
                strays += [os.path.join(path, name) for name in os.listdir(path)] if is_folder(item) else []
            for change in doomed:
                self._clash(change)

    def _unlock_folders(self) -> None:
        """A read-only folder is opened for a while. As a step, it is closed again even after a crash."""
        for folder in {os.path.dirname(path) for path in self.steps}.difference(self.steps):
            status = status_at(folder)
            if status and status.st_uid == os.geteuid() and ~status.st_mode & stat.S_IRWXU:
                self.steps[folder] = Change(folder, Item(status.st_mode), Item(status.st_mode))


def _new_folder(path: bytes) -> Item:
    """As open as the nearest folder above it, but never to everyone's writes."""
    modes = (status.st_mode for above in ancestors(path) if (status := status_at(above)))
    return Item(stat.S_IFDIR | stat.S_IRWXU | next(filter(stat.S_ISDIR, modes)) & 0o775)
