"""Clew's own code, where it lies within a command's reach. All of it runs outside the sandbox at the next start."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from itertools import takewhile

from clew.workspace.sandbox.files import within
from clew.workspace.sandbox.spawner import CODE, PYTHON

_PACKAGE = os.path.dirname(os.path.dirname(CODE))
_CUSTOMISERS = ("sitecustomize", "usercustomize")


def own_code(folders: list[str], writable: Callable[[str], bool]) -> list[str]:
    """What to keep read-only. In the `folders` that are being worked on, a project's other packages stay free."""
    prefix = os.path.realpath(sys.prefix)
    found = [PYTHON]
    for root in filter(writable, {prefix, os.path.realpath(sys.base_prefix), _PACKAGE}):
        shared = any(within(root, folder) or within(folder, root) for folder in folders)
        if not shared or (root not in (prefix, _PACKAGE) and not any(within(folder, root) for folder in folders)):
            found.append(root)
        elif root == prefix:  # an editable Clew is no part of this, since its source is then the project
            found += _installed(tuple(sys.path))
    return list(filter(writable, found))


def start_up_files(writable: Callable[[str], bool]) -> list[str]:
    """The launcher, and the files that decide which Python it gets."""
    prefix = os.path.realpath(sys.prefix)
    launched = f"{os.path.realpath(os.path.dirname(sys.executable))}/{os.path.basename(sys.executable)}"
    paths = (f"{prefix}/bin/clew", f"{prefix}/pyvenv.cfg", f"{prefix}/bin/pyvenv.cfg", launched)
    return list(filter(writable, paths))


def early_modules(python_path: str, workspace: str, writable: Callable[[str], bool]) -> dict[str, list[str]]:
    """For each folder on Python's path, the modules that it would take from there before Clew has any say."""
    found = {os.path.realpath(folder): [*_CUSTOMISERS] for folder in _site_folders()}
    loaded = {name.partition(".")[0] for name in takewhile("clew".__ne__, list(sys.modules))}
    first = sorted((loaded & sys.stdlib_module_names).difference(sys.builtin_module_names))
    for entry in python_path.split(os.pathsep) if python_path else ():
        folder = os.path.realpath(os.path.join(workspace, entry))
        found[folder] = [*_CUSTOMISERS, *first, *["clew"] * (f"{folder}/clew" != _PACKAGE)]
    return {folder: names for folder, names in found.items() if writable(folder)}


def _site_folders() -> Iterable[str]:
    """With those that `.pth` files add. The first entry, the script's folder, is added only after they are searched."""
    return filter(os.path.isabs, sys.path[1:])


@cache
def _installed(path: tuple[str, ...]) -> list[str]:
    """The files and folders in site-packages of Clew and of all that it requires."""
    from importlib.metadata import distributions  # slow, and few installations need it

    names, found = ["clew-agent"], set()
    for name in names:
        for package in distributions(name=name, path=list(path)):
            tops = {
                line.partition("/")[0].partition(",")[0] for line in (package.read_text("RECORD") or "").split("\n")
            }
            found |= {os.path.realpath(str(package.locate_file(top))) for top in tops - {"", "..", "__pycache__"}}
            needed = [re.split(r"[^\w.-]", line)[0] for line in package.requires or () if "extra ==" not in line]
            names += [each for each in needed if each not in names]
    return sorted(found)
