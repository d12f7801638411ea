"""A sub-agent's worktree in repositories that are set up in less usual ways."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.delegating import agent, bash, doing, script
from support.undoing import picture, repository

IDENTITY = "git -c user.name=t -c user.email=t@example.com"
SUBMODULE = f"{IDENTITY} -c protocol.file.allow=always submodule -q add ../library module; {IDENTITY} commit -qm more"
SETUPS = {
    "staged though ignored": "echo '*.log' > .gitignore; echo mine > a.log; git add -f a.log",
    "sparse": "git sparse-checkout set --cone --sparse-index in; mkdir far; echo mine > far/untracked",
    "submodules": f"{SUBMODULE}; git config submodule.recurse true",
    "a nested repository with no commit": "git init -q nested; echo 1 > nested/f",
    "a nested clone": "git clone -q ../library nested",
    "assumed unchanged": "git update-index --assume-unchanged in/a; echo mine > in/a",
    "skipped": "git update-index --skip-worktree in/a; echo mine > in/a",
    "a blind monitor": "git config core.fsmonitor 'printf \"t\\0\" #'; git status; git status; echo mine > in/a",
    "a split index": "git config core.splitIndex true; git update-index --split-index",
    "a filter": "git config filter.f.clean 'tr a-y b-z'; git config filter.f.smudge 'tr b-z a-y'; "
    "echo 'a filter=f' > .gitattributes; git add --renormalize .",
}


async def delegate(machine, setup, command):
    """What the parent hears, and the files from before."""
    repository(machine.work.parent / "library", {"f": "library\n"})
    repository(machine.work, {"in/a": "old\n", "out/b": "old\n"})
    subprocess.run(["sh", "-ec", setup], cwd=machine.work, check=True, capture_output=True)
    before = picture(machine.work, without=[".git"])
    script(machine.provider, agent(worktree=True), child=doing(bash(command)))
    async with await machine.session() as session:
        return (await session.prompt("go")).text, before


@pytest.mark.parametrize("setup", SETUPS)
async def test_just_the_sub_agents_changes_come_back(machine, setup):
    text, before = await delegate(machine, SETUPS[setup], "echo more >> in/a; mkdir new; echo new > new/é")
    after = picture(machine.work, without=[".git"])
    changed = {name: after.get(name, ("", "gone"))[1] for name in before | after if before.get(name) != after.get(name)}
    assert changed == {"in/a": before["in/a"][1] + b"more\n", "new": None, "new/é": b"new\n"}, text
    assert "workspace:\nin/a\nnew/é" in text


async def test_an_ignored_file_that_is_staged_can_be_changed(machine):
    await delegate(machine, SETUPS["staged though ignored"], "echo more >> a.log")
    assert (machine.work / "a.log").read_text() == "mine\nmore\n"


async def test_a_warning_from_git_is_not_taken_for_a_change(machine):
    text, _ = await delegate(machine, "git config core.autocrlf true", r"printf 'old\n' > in/a")
    assert "It changed no files" in text


@pytest.mark.parametrize(
    ("setup", "command"),
    [
        (SUBMODULE, "echo work > module/f"),
        ("true", "git init -q module; echo work > module/f"),
        ("true", f"git init -q module; cd module; echo work > f; git add f; {IDENTITY} commit -qm work"),
    ],
    ids=["a submodule", "a new repository", "a new repository with a commit"],
)
async def test_work_that_a_patch_cannot_carry_stays_in_the_worktree(machine, setup, command):
    text, before = await delegate(machine, setup, command)
    left = Path(re.search(r"They are in (\S+)\.", text)[1])
    assert (left / "module/f").read_text() == "work\n" and picture(machine.work, without=[".git"]) == before
    shutil.rmtree(left.parent)
