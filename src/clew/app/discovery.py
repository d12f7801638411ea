"""Finds third-party extensions, and runs none of their code."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from clew.extension.api import ExtensionAPI

GROUP = "clew.extensions"

Origin = Path | str  # a file, or an entry point's `module` or `module:function`


def discover(api: ExtensionAPI, taken: set[str]) -> dict[str, Origin]:
    """The first of a name counts: the project's, the home's, an installed package's."""
    found: dict[str, Origin] = {}
    files = [each for folder in api.folders("extensions") for each in _in_folder(folder)]
    for name, origin in (*files, *(_entry_points(api.home / "cache" / "entry-points") if api.sources.roots else ())):
        if name in taken:
            api.tell_user(f"Skipped the extension {origin}, since Clew has one named {name}. Rename it.")
        else:
            found.setdefault(name, origin)
    return found


def _in_folder(folder: Path) -> Iterator[tuple[str, Path]]:
    for name in _names(str(folder)):
        path = folder / name if name.endswith(".py") else folder / name / "__init__.py"
        if name[0].isalnum() and os.path.lexists(path):
            yield name.removesuffix(".py"), path


def _entry_points(cache: Path) -> list[tuple[str, str]]:
    """Searching the installed packages is slow. So that none has an extension is remembered until a folder changes."""
    folders, stamp = [], ""
    for folder in filter(os.path.isabs, sys.path):
        with suppress(OSError):
            stamp += f"{os.stat(folder).st_mtime_ns} {folder!a}\n"
            folders.append(folder)
    with suppress(OSError):
        if cache.read_bytes() == stamp.encode():
            return []
    packages = [f"{folder}/{name}" for folder in folders for name in _names(folder, (".dist-info", ".egg-info"))]
    if packages := [package for package in packages if _names_group(f"{package}/entry_points.txt")]:
        from clew.app.third_party import declared

        return [each for package in packages for each in declared(package, GROUP)]
    with suppress(OSError):
        cache.parent.mkdir(0o700, exist_ok=True)
        cache.write_bytes(stamp.encode())
    return []


def _names(folder: str, endings: str | tuple[str, ...] = "") -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith(endings))
    except OSError:
        return []


def _names_group(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            return GROUP.encode() in file.readall()
    except OSError:
        return False
