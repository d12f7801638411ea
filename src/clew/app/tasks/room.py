"""A machine that runs out of room spoils whatever a task does next, so no result may come of it."""

import errno
import os
from pathlib import Path

from clew.schema.failures import ClewError

# Git and failed turns give only words.
_SHORTAGES = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)))
_LEAST_FREE = 1 << 20  # bytes


class OutOfRoom(ClewError):
    """The task has no result yet, and can go on once there is room."""

    def __init__(self, folder: Path, shortage: str) -> None:
        super().__init__(f"Cannot go on in {folder}: {shortage}.", "Make room or lower --jobs, and run it again.")


def require_room(folder: Path, fault: str = "") -> None:
    """Raises if the folder's disk is full, or if `fault` tells of a shortage, which its clean-up may have ended."""
    if shortage := next((each for each in _SHORTAGES if each in fault), None):
        raise OutOfRoom(folder, shortage)
    disk = os.statvfs(next(filter(os.path.exists, (folder, *folder.parents))))
    if disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE:  # some file systems state no size
        raise OutOfRoom(folder, _SHORTAGES[0])
