"""A git folder that only Clew writes. Through it a task's files are recorded and compared, as mere bytes."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from clew.app.tasks.git import GitError, git, line, names

# This outranks every .gitattributes, so no filter runs, no line end is converted and no diff driver is chosen.
_VERBATIM = "* -text !eol -filter -ident !working-tree-encoding diff=clew\n"
_UNTRACKED = ("ls-files", "-z", "--others", "--killed", "--exclude-standard")  # killed: where a file was


class Store:
    def __init__(self, path: Path, env: Mapping[str, str]) -> None:
        self.path = path
        self._env = {name: env[name] for name in ("PATH", "HOME", "XDG_CONFIG_HOME") if name in env}
        self._env |= {"GIT_DIR": str(path), "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}

    def set_up(self, ignored: bytes = b"") -> None:
        """Makes a new bare repository fit for this use. `ignored` counts besides the .gitignore files."""
        (self.path / "info").mkdir(exist_ok=True)
        (self.path / "info/attributes").write_text(_VERBATIM)
        (self.path / "info/exclude").write_bytes(ignored)

    async def record(self, work: Path, index: Path, tracked: Iterable[bytes]) -> str:
        """Returns the tree of the files in `work` that are tracked or not ignored."""
        await self._stage(work, index, tracked)
        return line(await self._git(work, index, "write-tree"))

    async def restore(self, work: Path, index: Path, tree: str) -> None:
        await self._git(work, index, "read-tree", "-u", "--reset", tree)

    async def patch(self, work: Path, index: Path, tree: str) -> str:
        """What has changed since `index` was made for `tree`. Applied with git, it gives the very same bytes."""
        now = Path(shutil.copy2(index, f"{index}.{os.urandom(4).hex()}"))  # its age tells git which files to trust
        await self._stage(work, now, await self._added_by_force(work))
        diff = ("diff-index", "--cached", "--patch", "--binary", tree)
        with suppress(UnicodeDecodeError):
            return (await self._git(work, now, *diff, "--find-renames", "--")).decode()
        # JSON holds only Unicode, so text in another encoding goes as binary. The two must pair the same files.
        patch = await self._git(work, now, *diff, "--find-renames=100%", "--")
        binary = await self._git(work, now, "-c", "diff.clew.binary=true", *diff, "--find-renames=100%", "--")
        return "".join(map(_text_or_binary, _files(patch), _files(binary)))

    async def _stage(self, work: Path, index: Path, tracked: Iterable[bytes]) -> None:
        """Git takes a nested repository for a submodule, and would run itself there on that one's settings.

        Once the index names anything in it, it is a plain folder. `add` then drops the name, as no file bears it.
        """
        top = os.fsencode(work) + b"/"
        wanted = [name for name in tracked if os.path.islink(top + name) or os.path.isfile(top + name)]
        await self._announce(work, index, wanted)
        seen: set[bytes] = set()
        while nested := {name for name in names(await self._git(work, index, *_UNTRACKED)) if name[-1:] == b"/"} - seen:
            await self._announce(work, index, [folder + b".clew-placeholder" for folder in nested])
            seen |= nested
        await self._git(work, index, "add", "--all")

    async def _announce(self, work: Path, index: Path, paths: list[bytes]) -> None:
        if paths:
            empty = (await self._git(work, index, "hash-object", "--stdin")).strip()
            entries = b"".join(b"100644 %b\t%b\0" % (empty, path) for path in paths)
            await self._git(work, index, "update-index", "-z", "--index-info", stdin=entries)

    async def _added_by_force(self, work: Path) -> list[bytes]:
        """The ignored files that the copy's own repository tracks. Its index is read as data alone."""
        with suppress(GitError):
            if (own := work / ".git/index").is_file():
                return names(await self._git(work, own, "ls-files", "-z", "-c", "--ignored", "--exclude-standard"))
        return []

    async def _git(self, work: Path, index: Path, *arguments: str, stdin: bytes = b"") -> bytes:
        env = self._env | {"GIT_WORK_TREE": str(work), "GIT_INDEX_FILE": str(index)}
        return await git(work, *arguments, env=env, stdin=stdin)


def _files(patch: bytes) -> list[bytes]:
    return re.split(rb"(?m)^(?=diff --git )", patch)


def _text_or_binary(text: bytes, binary: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return binary.decode()
