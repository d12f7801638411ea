import asyncio
import threading

import pytest

from support.delegating import agent, bash, children, is_child, write
from support.provider import Call, Refusal, Reply
from support.running import until


def in_turn(provider, *replies):
    """A call or a reply for each request, and after those a claim of success."""
    waiting = iter(Reply(calls=[each]) if isinstance(each, Call) else each for each in replies)
    provider.decide = lambda request: next(waiting, Reply("All done!"))


async def pursue(session, **arguments):
    await session.prompt((await session.commands.call("goal", **arguments)).text)
    return await session.commands.call("goal_status")


def test_it_goes_on_past_a_false_claim_until_the_check_passes(machine, provider):
    in_turn(provider, Reply("All done!"), write("built"))

    ran = machine.run("-p", '/goal build it --check "cat built"')

    assert ran.returncode == 0 and "The goal is met" in ran.stderr
    assert "No such file" in provider.requests[1].prompt and len(provider.requests) == 3
    machine.run("undo")
    assert "no goal" in machine.run("-c", "-p", "/goal_status").stdout and list(machine.work.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "replies", "code", "expected"),
    [
        (["/goal x --check false --max-rounds 2"], [], 3, "budget of 2 rounds"),
        (["/goal x --check true", "--permissions", "ask"], [], 3, "check could not run"),
        (["/goal x --check false"], [Call("goal", {"action": "give_up", "reason": "no way"})], 3, "no way"),
        (["/goal x --check true"], [Refusal(401, "bad key")], 6, "bad key"),
    ],
)
def test_the_exit_code_tells_the_truth(machine, provider, words, replies, code, expected):
    in_turn(provider, *replies)

    ran = machine.run("-p", *words)

    assert ran.returncode == code and expected in ran.stderr


async def test_the_model_names_a_missing_check_but_cannot_change_the_users(machine, provider):
    easy = Call("goal", {"action": "set", "check": "true"})
    async with await machine.session() as session:
        in_turn(provider, Reply("All done!"), easy)
        goal = await pursue(session, objective="x")
        assert (goal.status, goal.rounds) == ("met", 2) and "chosen by the model" in str(goal)

        in_turn(provider, easy)
        assert (await pursue(session, objective="y", check="false", max_rounds=1)).status == "spent"


async def test_giving_up_is_no_way_round_the_users_check_or_budgets(machine, provider):
    easy = Call("goal", {"action": "set", "objective": "less", "check": "true"})
    in_turn(provider, Call("goal", {"action": "give_up"}), easy, write("more"))
    async with await machine.session() as session:
        goal = await pursue(session, objective="x", check="false")
        assert (goal.status, goal.check, len(provider.requests)) == ("blocked", "false", 2)

        await session.prompt("go on")
        assert (machine.work / "more").exists() and len(provider.requests) == 4


def test_a_budget_in_dollars_needs_prices(machine, provider):
    assert "has no prices" in machine.run("-p", "/goal x --check false --max-cost 1").stderr and not provider.requests


async def test_the_check_runs_in_the_sandbox(machine, provider):
    async with await machine.session(permissions="read-only") as session:
        assert (await pursue(session, objective="x", check="touch a", max_rounds=1)).status == "spent"
    assert list(machine.work.iterdir()) == []


async def test_budgets_stop_work_that_never_pauses(machine, provider):
    async with await machine.session() as session:
        provider.decide = lambda each: Reply(calls=[bash(f"echo {each.step}") if is_child(each) else agent()])
        assert "5,000 tokens" in (await pursue(session, objective="x", check="false", max_tokens=5000)).why
        assert 0 < len(children(provider)) < 8

        in_turn(provider, Reply("...", hold=threading.Event()))
        assert "minutes is spent" in (await pursue(session, objective="y", check="false", max_minutes=0.002)).why


async def test_an_abort_during_the_check_pauses_it_until_it_is_resumed(machine, provider):
    async with await machine.session() as session:
        work = asyncio.create_task(pursue(session, objective="x", check="test -f began || { touch began; sleep 60; }"))
        await until((machine.work / "began").exists)
        session.abort()
        assert (await asyncio.wait_for(work, 10)).status == "paused"

    async with await machine.session(resume=True) as session:
        await session.prompt("something else")
        assert (await session.commands.call("goal_status")).status == "paused"
        assert (await pursue(session, resume=True)).status == "met"
