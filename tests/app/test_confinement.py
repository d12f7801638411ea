import asyncio
import os
import sys
from pathlib import Path

import pytest

from support.provider import Call, Reply, steps
from support.running import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
UNFINISHED = Reply(calls=[Call("bash", {"command": "touch ran; " + "true; " * 2000})], pace=0.05)


def children():
    return set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())


@pytest.mark.parametrize("patience", [0, 0.2])
async def test_the_sandbox_starts_while_a_command_streams_and_ends_with_the_session(machine, patience):
    machine.provider.decide, before = steps(UNFINISHED), children()
    async with await machine.session() as session:
        turn = asyncio.create_task(session.prompt("Go"))
        await until(lambda: children() - before)
        await asyncio.sleep(patience)
        session.abort()
        await turn
    await until(lambda: not children() - before)
    assert not (machine.work / "ran").exists()
