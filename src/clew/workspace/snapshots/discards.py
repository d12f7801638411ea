"""Plain copies of what an undo takes out of the files, in a folder that is never collected.

Nothing shows for sure that a command made what it left behind. It may have fetched the only copy from another disk,
or the user may have saved meanwhile.
"""

import os
from hashlib import sha1
from pathlib import Path

from clew.workspace.snapshots.items import is_file
from clew.workspace.snapshots.plan import Plan
from clew.workspace.snapshots.store import Store


class Discards:
    """What `force` replaces and, `with_commands`, what commands left, unless the plan puts it elsewhere."""

    def __init__(self, plan: Plan, root: bytes, place: Path, *, with_commands: bool) -> None:
        staying = {step.after.id for step in plan.steps.values() if step.after}
        self.files = {
            path: step.before
            for path, step in sorted(plan.steps.items())
            if step.before and is_file(step.before) and step.before.id not in staying
            if path in plan.forced or (with_commands and step.by_command)
        }
        self._top = os.path.commonpath([root, *map(os.path.dirname, self.files)])
        # Named for what it holds, so that a preview can name it, and the same undo made twice takes no more room.
        key = sha1(ascii([(path, item.id) for path, item in self.files.items()]).encode(), usedforsecurity=False)
        self.folder = place / f"{os.fsdecode(os.path.basename(root))[:40]}-{key.hexdigest()[:12]}"

    def keep(self, store: Store) -> None:
        for path, item in self.files.items():
            copy = self.folder / os.fsdecode(os.path.relpath(path, self._top))
            if not copy.parent.is_dir():
                self.folder.parent.mkdir(0o700, exist_ok=True)
                copy.parent.mkdir(parents=True, exist_ok=True)
            data = store.read(item.id)
            with open(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600 | item.mode & 0o100), "wb") as file:
                file.write(data)
