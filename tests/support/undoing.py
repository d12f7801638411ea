"""Turns that change files, and a picture of a folder to compare."""

import os
import stat
import subprocess

import pytest

from clew.schema.failures import ClewError
from support.provider import Call, Reply, steps


def bash(command, **more):
    return Call("bash", {"command": command, **more})


def write(path, content):
    return Call("write", {"path": str(path), "content": content})


def edit(path, old, new):
    return Call("edit", {"path": str(path), "edits": [{"oldText": old, "newText": new}]})


def script(machine, *calls):
    machine.provider.decide = steps(*(Reply(calls=[call]) for call in calls))


async def turn(machine, session, *calls, prompt="go"):
    """One call to a reply. Returns what the tools answered."""
    script(machine, *calls)
    assert (await session.prompt(prompt)).text == "done"
    return machine.provider.requests[-1].results[-len(calls) :]


async def refusal(session, command, **arguments):
    with pytest.raises(ClewError) as caught:
        await session.commands.call(command, **arguments)
    return caught.value


def lay(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def picture(folder, without=()):
    """Each path's mode, and its bytes or its link's target."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in without]
        for path in (os.path.join(parent, name) for name in folders + files):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, folder)] = (stat.filemode(mode), content)
    return found


def discarded(machine):
    """The copies that undo has kept."""
    folders = machine.home.glob("undone/*")
    return {name: data.decode() for each in folders for name, (_, data) in picture(each).items() if data is not None}


def git(folder, *arguments):
    settings = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]
    done = subprocess.run(["git", *settings, *arguments], cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout.strip()


def repository(folder, files):
    lay(folder, files)
    git(folder, "init", "-b", "main")
    git(folder, "add", "-f", *files)
    git(folder, "commit", "-m", "first")
