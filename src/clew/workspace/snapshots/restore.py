"""Carries out a plan's steps, and takes back those of one that was cut short. No link is ever followed."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clew.workspace.files import inherit
from clew.workspace.snapshots.items import Change, Item, is_file, is_folder
from clew.workspace.snapshots.log import Log
from clew.workspace.snapshots.plan import Plan
from clew.workspace.snapshots.stamps import FOLDER
from clew.workspace.snapshots.store import Store

_PASSAGE = FOLDER | getattr(os, "O_PATH", 0)  # which needs no leave to list the folder


def apply(log: Log, steps: Iterable[Change]) -> None:
    """Raises OSError at the first step that fails, or whose file has changed since the plan."""
    downwards = sorted(steps, key=lambda step: step.path)
    for step in downwards:
        if step.before and is_folder(step.before) and ~step.before.mode & stat.S_IRWXU:
            _set_mode(step.path, step.before.mode | stat.S_IRWXU)
    for step in reversed(downwards):
        if step.swaps_kind:
            _require(log.store, step.path, step.before)
            with _parent(step.path) as (folder, name):
                (os.rmdir if is_folder(step.before) else os.unlink)(name, dir_fd=folder)
    for step in downwards:
        if step.after and not (is_folder(step.before) and is_folder(step.after)):
            _require(log.store, step.path, None if step.swaps_kind else step.before)
            _create(log, step, step.after)
    for step in reversed(downwards):
        if step.after and is_folder(step.after):
            _set_mode(step.path, step.after.mode)


def roll_back(log: Log) -> None:
    """Takes back whichever of a log's steps were made. What someone has changed since is left alone."""
    for folder in {os.path.dirname(step.path) for step in log.changes}:
        with suppress(OSError), _parent(os.path.join(folder, _temp_name(log))) as (descriptor, name):
            os.unlink(name, dir_fd=descriptor)
    made = []
    for step in log.changes:
        now = log.store.look(step.path)
        half_made = is_folder(now) and (is_folder(step.before) or is_folder(step.after))
        if now == step.after or half_made or (now is None and step.swaps_kind) or _shares(now, step.after):
            made.append(Change(step.path, now, step.before))
    apply(log, Plan(log.store, made).steps.values())


def _require(store: Store, path: bytes, expected: Item | None) -> None:
    now = store.look(path)
    if now != expected and not (is_folder(now) and is_folder(expected)):
        raise OSError(errno.EBUSY, "It changed just now", path)


def _shares(now: Item | None, wanted: Item | None) -> bool:
    """Whether a file had other names then and still has, so that they have to change with it."""
    if not (now and wanted and is_file(now) and is_file(wanted)):
        return False
    return now.linked and wanted.linked and now.inode == wanted.inode


def _create(log: Log, step: Change, item: Item) -> None:
    with _parent(step.path) as (folder, name):
        if is_folder(item):
            os.mkdir(name, 0o700, dir_fd=folder)
            return _give_owner(folder, name, os.fstat(folder))
        data, temp = log.store.read(item.id), _temp_name(log)
        if _shares(step.before, item):
            return _write(folder, name, data, item.mode, 0)
        owner = os.fstat(folder) if step.swaps_kind or not step.before else os.lstat(name, dir_fd=folder)

        def take_over(descriptor: int) -> None:
            if is_file(step.before):
                inherit(descriptor, Path(os.fsdecode(step.path)), owner)
            else:
                _give_owner(folder, temp, owner)

        try:
            if is_file(item):
                _write(folder, temp, data, item.mode, os.O_CREAT | os.O_EXCL, take_over)
            else:
                os.symlink(data, temp, dir_fd=folder)
                _give_owner(folder, temp, owner)
            os.replace(temp, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError as error:
            with suppress(OSError):
                os.unlink(temp, dir_fd=folder)
            # A file that is a mount point, or lies in someone else's folder, can only be written in place.
            if error.errno not in (errno.EBUSY, errno.EACCES) or not (is_file(step.before) and is_file(item)):
                raise
            _write(folder, name, data, item.mode, 0)
        return None


def _write(
    folder: int, name: bytes, data: bytes, mode: int, flags: int, prepare: Callable[[int], object] = bool
) -> None:
    with open(os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o600, dir_fd=folder), "wb") as file:
        file.write(data)
        file.truncate()
        prepare(file.fileno())
        if os.fstat(file.fileno()).st_mode != mode:
            os.fchmod(file.fileno(), stat.S_IMODE(mode))


def _give_owner(folder: int, name: bytes, like: os.stat_result) -> None:
    with suppress(OSError):  # only root can, and only root needs to
        os.chown(name, like.st_uid, like.st_gid, dir_fd=folder, follow_symlinks=False)


def _set_mode(path: bytes, mode: int) -> None:
    with _parent(path) as (folder, name):
        descriptor = os.open(name, FOLDER, dir_fd=folder)
        try:
            os.fchmod(descriptor, stat.S_IMODE(mode))
        finally:
            os.close(descriptor)


@contextmanager
def _parent(path: bytes) -> Iterator[tuple[int, bytes]]:
    """Opens each folder on the way in turn, so that not even a link made meanwhile can lead elsewhere."""
    *names, last = path.split(b"/")[1:]
    folder = os.open(b"/", _PASSAGE)
    try:
        for name in names:
            outer, folder = folder, os.open(name, _PASSAGE, dir_fd=folder)
            os.close(outer)
        yield folder, last
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(folder)


def _temp_name(log: Log) -> bytes:
    return f".clew-{log.name}.tmp".encode()
