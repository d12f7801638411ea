"""Runs git outside the sandbox. No caller may point it at a `.git` that a task's commands could have changed."""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from clew.schema.failures import ClewError
from clew.schema.text import shorten
from clew.workspace.sandbox.programs import own_environment

MAX_OUTPUT = 256 << 20  # bytes
MAX_SECONDS = 3600

# Set while git runs a hook or an alias. They would lead every git command to that repository.
LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_NAMESPACE")
_INERT = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "gc.auto=0", "maintenance.auto=false")
# In English, by which a full disk is known.
_UNATTENDED = {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}


class GitError(ClewError):
    """Git ran, and refused."""


async def git(folder: Path, *arguments: str | Path, env: Mapping[str, str], stdin: bytes = b"") -> bytes:
    options = [word for setting in _INERT for word in ("-c", setting)]
    try:
        process = await asyncio.create_subprocess_exec(
            *("git", "-C", folder, *options, *arguments),
            stdin=PIPE if stdin else DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            cwd="/",  # where a relative PATH entry finds no program of the task's
            env=own_environment(env) | _UNATTENDED,
            start_new_session=True,  # ssh has no terminal to ask on, and Ctrl-C is not mistaken for a failure
        )
    except FileNotFoundError:
        raise ClewError("A batch needs git, which is not on the PATH.", "Install it.") from None
    assert process.stdout and process.stderr
    if process.stdin:
        process.stdin.write(stdin)
        process.stdin.close()
    try:
        async with asyncio.timeout(MAX_SECONDS):
            output, said = await asyncio.gather(_read(process.stdout), _read(process.stderr))
            if await process.wait():
                raise GitError(f"git said: {shorten(said.decode(errors='replace').strip(), 1000)}")
            return output
    except TimeoutError:
        raise ClewError(f"git did not finish in {MAX_SECONDS} seconds.") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.gather(process.stdout.read(), process.wait(), return_exceptions=True)


async def _read(stream: asyncio.StreamReader) -> bytes:
    data = bytearray()
    while chunk := await stream.read(1 << 20):
        data += chunk
        if len(data) > MAX_OUTPUT:
            raise ClewError(f"git's output is larger than the limit of {MAX_OUTPUT >> 20} MB.")
    return bytes(data)


def names(listing: bytes) -> list[bytes]:
    """Those of a listing made with -z."""
    return listing.split(b"\0")[:-1]


def line(output: bytes) -> str:
    return os.fsdecode(output).removesuffix("\n")
