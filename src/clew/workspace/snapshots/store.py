"""File contents, kept as the loose objects of a bare git repository that is Clew's alone."""

import errno
import fcntl
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha1
from pathlib import Path

from isal import isal_zlib

from clew.workspace.snapshots.items import Item
from clew.workspace.snapshots.limits import MB
from clew.workspace.snapshots.stamps import stamp_of

MAX_FILE = 256 * MB  # as much as a file tool can change
_BLOCK = 4096
_FOLDERS = ("objects", "refs", "logs", "bases", "indexes", "restoring", "tmp")


class Unsaved(OSError):
    """The store lacks something that it was asked for."""


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.added = 0  # bytes
        self._counted = 0
        self._prefix = os.path.join(path, "")  # joining Paths would cost as much as writing a small object

    @contextmanager
    def using(self, lock: int = fcntl.LOCK_SH) -> Iterator[None]:
        """Keeps the garbage collector away, until what is being saved has something that refers to it."""
        if not (self.path.is_dir() and {"HEAD", *_FOLDERS}.issubset(os.listdir(self.path))):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._forget()
            for name in ("", *_FOLDERS):
                (self.path / name).mkdir(mode=0o700, exist_ok=True)
            (self.path / "HEAD").write_text("ref: refs/heads/none\n")
        with open(f"{self._prefix}lock", "ab", buffering=0) as file:
            fcntl.flock(file, lock)
            try:
                yield
            finally:
                self._count()

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        """Makes one of the store's files appear whole."""
        temp, target = f"{self._prefix}tmp/{os.urandom(8).hex()}", self._prefix + name
        with open(os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        try:
            os.replace(temp, target)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
            os.replace(temp, target)

    def put(self, data: bytes, *, durable: bool = False) -> str:
        blob = b"blob %d\0%b" % (len(data), data)
        blob_id = sha1(blob, usedforsecurity=False).hexdigest()
        name, small = _name(blob_id), len(blob) < _BLOCK // 2
        # Trying to make a small one is cheaper than asking first, and it takes a block however well it is packed.
        if small and not durable and self._write_small(name, isal_zlib.compress(blob, 0)):
            self.grow(_BLOCK)
        elif durable or not self.packed_size(blob_id):  # a crash can leave one empty
            packed = isal_zlib.compress(blob, 1)  # zlib's format and size, in a quarter of its time
            if durable or len(packed) > _BLOCK or not self._write_small(name, packed):
                self.write(name, packed, durable=durable)
            self.grow(len(packed))
        return blob_id

    def _write_small(self, name: str, data: bytes) -> bool:
        """One block arrives whole or not at all, so it can do without a rename, which doubles the cost."""
        try:
            descriptor = os.open(self._prefix + name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except (FileExistsError, FileNotFoundError):
            return False
        try:
            return os.write(descriptor, data) == len(data)
        finally:
            os.close(descriptor)

    def read(self, blob_id: str) -> bytes:
        with suppress(FileNotFoundError, zlib.error), open(self._prefix + _name(blob_id), "rb") as file:
            blob = zlib.decompress(file.read())
            if sha1(blob, usedforsecurity=False).hexdigest() == blob_id:
                return blob[blob.index(b"\0") + 1 :]
        self._forget(_name(blob_id))
        raise Unsaved(errno.ENOENT, f"A saved copy is missing from {self.path}, or damaged")

    def packed_size(self, blob_id: str) -> int:
        with suppress(FileNotFoundError):
            return os.stat(self._prefix + _name(blob_id)).st_size
        return 0

    def capture(self, path: bytes, status: os.stat_result, limit: float = MAX_FILE) -> Item:
        """Saves what is at a path, or says why not."""
        mode = status.st_mode
        if stat.S_ISDIR(mode):
            return Item(mode)
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            return unsaved(status, "a pipe, socket or device")
        if status.st_size > limit:
            return unsaved(status, "too large")
        try:
            data = os.readlink(path) if stat.S_ISLNK(mode) else _content(path)
        except OSError:
            return unsaved(status, "unreadable")
        return Item(mode, self.put(data), inode=status.st_ino, linked=status.st_nlink > 1)

    def look(self, path: bytes) -> Item | None:
        status = status_at(path)
        return self.capture(path, status) if status else None

    def grow(self, size: int) -> None:
        self.added += on_disk(size)
        if self.added - self._counted > 16 * MB:
            self._count()

    def _forget(self, *damaged: str) -> None:
        """The indexes vouch for blobs. Without them, the next snapshot saves again whatever is missing."""
        for path in (*self.path.glob("indexes/*"), *(self.path / name for name in damaged)):
            path.unlink(missing_ok=True)

    def _count(self) -> None:
        """Each process adds its lines to one tally, so nobody has to measure the store to know that it is full."""
        if self.added > self._counted:
            with open(f"{self._prefix}usage", "ab", buffering=0) as file:
                file.write(b"%d\n" % (self.added - self._counted))
            self._counted = self.added


def status_at(path: bytes) -> os.stat_result | None:
    """What lies beyond a link that has taken a folder's place is not at this path."""
    folder = os.path.dirname(path)
    try:
        return os.lstat(path) if os.path.realpath(folder) == folder else None
    except (FileNotFoundError, NotADirectoryError):
        return None


def unsaved(status: os.stat_result, why: str) -> Item:
    return Item(status.st_mode, str(stamp_of(status)), why)


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _name(blob_id: str) -> str:
    return f"objects/{blob_id[:2]}/{blob_id[2:]}"


def _content(path: bytes) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
        return file.read() or b""
