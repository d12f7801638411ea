"""Where the HEAD of the user's repository is. Nothing here writes to it."""

import os
import re
import shlex
import subprocess
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from clew.schema.failures import ClewError
from clew.workspace.files import read_bytes
from clew.workspace.sandbox.programs import own_environment
from clew.workspace.sandbox.repository import find_repository
from clew.workspace.snapshots.limits import MB

_MAX_HOPS = 5
_OWN_REFS = ("refs/bisect/", "refs/worktree/", "refs/rewritten/")  # each work tree has its own


class Head(Struct, frozen=True, array_like=True):
    branch: str  # the full name of a ref; empty when detached
    commit: str  # empty before the first

    @classmethod
    def of(cls, root: bytes) -> "Head | None":
        """None outside a repository, and where it cannot be told."""
        if not (folders := find_repository(os.fsdecode(root))[1]):
            return None
        with suppress(ClewError, OSError, ValueError, subprocess.SubprocessError):
            if os.path.isdir(f"{folders[-1]}/reftable"):
                return _asked(folders[0], *(_read(folder, "reftable/tables.list") for folder in folders))
            return _from_files(folders[0], folders[-1])
        return None

    def command_from(self, now: "Head") -> str:
        """Returns HEAD and the index to this place, and leaves the files alone."""
        steps = []
        if not self.branch:
            steps.append(["update-ref", "--no-deref", "HEAD", self.commit])
        elif self.branch != now.branch:
            steps.append(["symbolic-ref", "HEAD", self.branch])
        steps += [["reset", self.commit]] if self.commit else [["update-ref", "-d", "HEAD"], ["read-tree", "--empty"]]
        return " && ".join(shlex.join(["git", *step]) for step in steps)


def _from_files(own: str, shared: str) -> Head:
    branch, name = "", "HEAD"
    for _ in range(_MAX_HOPS):
        folder = own if name == "HEAD" or name.startswith(_OWN_REFS) else shared
        if os.path.islink(link := f"{folder}/{name}") and (target := os.readlink(link)).startswith("refs/"):
            name = target
        elif (value := _read(folder, name)).startswith(b"ref:"):
            name = value[4:].strip().decode()
        else:
            packed = b"" if value else _read(shared, "packed-refs") + b"\n"
            before, found, _after = packed.partition(b" %b\n" % name.encode())
            value = before.rpartition(b"\n")[2] if found else value
            if re.fullmatch(b"[0-9a-f]*", value) and (branch or value):
                return Head(branch, value.decode())
            break
        branch = branch or name
    raise ValueError(name)


@lru_cache(8)
def _asked(folder: str, *tables: bytes) -> Head:
    """Git reads a reftable, whose list of `tables` changes with every ref. Neither command runs another program."""

    def git(*arguments: str) -> str:
        env = {"PATH": own_environment().get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": folder}
        done = subprocess.run(
            ["git", *arguments, "-q", "HEAD"],
            cwd="/",
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=5,
        )
        if done.returncode != 1:  # which means detached, or unborn
            done.check_returncode()
        return done.stdout.strip().decode()

    return Head(git("symbolic-ref"), git("rev-parse", "--verify"))


def _read(folder: str, name: str) -> bytes:
    """Raises ClewError for a file that is there and cannot be read, which must not pass for a branch with no commit."""
    return read_bytes(path, 256 * MB).strip() if os.path.isfile(path := Path(folder, name)) else b""
