"""The paths in a git index, as gitformat-index describes it.

`git ls-files` would obey the repository's settings, which can name programs, and it touches a split index.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from clew.schema.failures import ClewError
from clew.workspace.files import read_bytes

_STATUS = 40  # bytes at the start of an entry, before the object's name
_EXTENDED = 0x40
_SUBMODULE = struct.pack(">I", 0o160000)
_MAX_BYTES = 1 << 30


def tracked_paths(git_folder: str, *, only_submodules: bool = False) -> list[tuple[bytes, bool]]:
    """Each with whether it is a submodule. A split index also gives those removed since it was split."""
    for hash_size in (20, 32):  # the wrong one soon reads nonsense
        with suppress(ClewError, ValueError, IndexError, struct.error):
            paths, shared = _read(Path(git_folder, "index"), hash_size, only_submodules)
            if any(shared):
                paths += _read(Path(git_folder, f"sharedindex.{shared.hex()}"), hash_size, only_submodules)[0]
            return paths
    return []


def _read(index: Path, hash_size: int, only_submodules: bool) -> tuple[list[tuple[bytes, bool]], bytes]:
    """The entries, and the name of the shared index that has the rest."""
    data = read_bytes(index, _MAX_BYTES)
    if only_submodules and _SUBMODULE not in data and b"link\0" not in data:
        return [], b""
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError(index)
    paths, path, at = [], b"", 12
    for _ in range(count):
        entry, flags = at, at + _STATUS + hash_size
        at = flags + (4 if data[flags] & _EXTENDED else 2)
        if version == 4:  # how much to take off the last path, and then what to add
            dropped = data[at] & 0x7F
            while data[at] & 0x80 and dropped < len(path):
                at += 1
                dropped = (dropped + 1) << 7 | data[at] & 0x7F
            end = data.index(0, at + 1)
            path, at = path[: len(path) - dropped] + data[at + 1 : end], end + 1
        else:
            end = data.index(0, at)
            path, at = data[at:end], end + 8 - (end - entry) % 8
        if min(len(path), 0xFFF) != (data[flags] & 0xF) << 8 | data[flags + 1]:
            raise ValueError(index)
        is_submodule = data.startswith(_SUBMODULE, entry + 24)
        # Neither a stand-in for a shared entry, nor a sparse folder.
        if path and not path.endswith(b"/") and is_submodule >= only_submodules:
            paths.append((path, is_submodule))
    return paths, dict(_extensions(data[at:-hash_size])).get(b"link", b"")[:hash_size]


def _extensions(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at < len(data):
        name, size = struct.unpack_from(">4sI", data, at)
        yield name, data[at + 8 : (at := at + 8 + size)]
