"""Files that a command brings in from where no snapshot reaches."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from clew.workspace.snapshots import arrivals
from support.undoing import bash, discarded, edit, lay, picture, turn


@pytest.fixture(params=["an ignored folder", "no birth times", "another disk"])
def source(request, machine, monkeypatch):
    """A folder with the only copy of `deep/x.csv`."""
    folder = machine.work / "data"
    if request.param == "no birth times":
        monkeypatch.setattr(arrivals, "_birth", lambda path: 0)
    if request.param == "another disk":
        if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == machine.work.stat().st_dev:
            pytest.skip("there is no second file system")
        folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
        request.addfinalizer(lambda: shutil.rmtree(folder))
    lay(machine.work, {".gitignore": "data\n", folder / "deep/x.csv": "precious", "kept": "old"})
    time.sleep(0.05)  # the files have to be older than a tick of the clock
    return folder


async def after_undo(machine, *calls):
    """The files that a turn and its undo leave. Redo has to return all."""
    async with await machine.session(permissions="full") as session:
        await turn(machine, session, *calls)
        after = picture(machine.work)
        await session.commands.call("undo")
        left = picture(machine.work, without=["data"])
        await session.commands.call("redo")
        assert picture(machine.work) == after
    return {name: data.decode() for name, (_, data) in left.items() if data and name != ".gitignore"}


@pytest.mark.parametrize(
    ("command", "remains"),
    [
        ("mv {}/deep/x.csv here; printf ! >> here", {"here": "precious!"}),
        ("mv {}/deep/x.csv kept", {"kept.moved": "precious"}),
        ("mkdir in && cd in && mv -f {}/deep/*.csv . && echo 1 > made", {"in/x.csv": "precious"}),
        ("mv -t . {}/deep/; sed -i s/p/P/ deep/x.csv", {"deep/x.csv": "Precious"}),
        ("cp -p {0}/deep/x.csv here; ln -s {0}/deep/x.csv link; mv kept other; echo >> other", {}),
    ],
)
async def test_a_file_that_is_moved_in_stays(machine, source, command, remains):
    assert await after_undo(machine, bash(command.format(source))) == {"kept": "old"} | remains


async def test_what_a_file_tool_did_to_it_is_undone(machine, source):
    calls = bash(f"mv {source}/deep/x.csv here"), edit("here", "precious", "edited"), bash("sed -i s/e/E/ here")
    assert await after_undo(machine, *calls) == {"kept": "old", "here": "precious"}


async def test_a_file_that_the_turn_itself_made_elsewhere_is_no_arrival(machine, source):
    calls = bash(f"echo new > {source}/draft; sleep 0.05"), bash(f"mv {source}/draft kept")
    assert await after_undo(machine, *calls) == {"kept": "old"}


async def test_a_move_that_leaves_no_sign_has_a_copy_that_outlives_the_store(machine, source):
    command = f"cat {source}/deep/x.csv | tee here >> kept; rm {source}/deep/x.csv"
    assert await after_undo(machine, bash(command)) == {"kept": "old"}
    async with await machine.session(resume=True) as session:
        await session.commands.call("undo")
    shutil.rmtree(machine.home / "snapshots")
    assert discarded(machine) == {"here": "precious", "kept": "oldprecious"}
    assert len(os.listdir(machine.home / "undone")) == 1 and (machine.home / "undone").stat().st_mode & 0o777 == 0o700
