"""Paths, and Clew's own work in folders that a command controls, where any name may be a link to somewhere else."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def exists(path: str) -> bool:
    """Several times faster than `os.path.lexists` for a missing path, as most of those asked about are."""
    return os.access(path, os.F_OK, follow_symlinks=False)


def parents(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path


@contextmanager
def opened_folder(path: str) -> Iterator[int]:
    """A descriptor of a folder, made if missing, that was reached through no link."""
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open("/", flags)
    try:
        for name in filter(None, path.split("/")):
            with suppress(OSError):
                os.mkdir(name, dir_fd=folder)
            folder, above = os.open(name, flags, dir_fd=folder), folder
            os.close(above)
        unlock(".", folder)
        yield folder
    finally:
        os.close(folder)


def unlock(path: str, folder: int | None = None) -> None:
    """Gives the owner back the right to list and change a folder."""
    with suppress(OSError):
        mode = os.lstat(path, dir_fd=folder).st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(path, mode | stat.S_IRWXU, dir_fd=folder)


def read_file(path: str, limit: int = -1, folder: int | None = None) -> bytes:
    """Neither follows a link nor waits on a pipe."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
        return file.read(limit) or b""


def create_file(name: str, folder: int, mode: int, content: bytes) -> os.stat_result:
    """Never over another. If `mode` says that it is a link, `content` is where it leads."""
    if stat.S_ISLNK(mode):
        os.symlink(content, os.fsencode(name), dir_fd=folder)
        return os.lstat(name, dir_fd=folder)
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
        os.fchmod(file.fileno(), stat.S_IMODE(mode))
        file.write(content)
        file.flush()
        return os.fstat(file.fileno())


def remove_tree(path: str) -> None:
    import shutil

    for parent, folders, _ in os.walk(path):  # Go's cache and an overlay's work folder lock their owner out
        for name in folders:
            unlock(os.path.join(parent, name))
    shutil.rmtree(path, ignore_errors=True)
