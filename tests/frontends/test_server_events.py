import socket
import threading
from itertools import islice

import httpx
import pytest

from clew.frontends.server.events import KEPT_BYTES, KEPT_EVENTS, MAX_BYTES, EventLog
from clew.schema.events import Notice
from support.provider import Call, Reply, steps
from support.serving import TOKEN, serving, through

LONG = "".join(f"{number} " for number in range(12_000))


@pytest.fixture
def server(machine):
    with serving(machine) as served:
        yield served


def text_in(pairs):
    updates = (event.get("assistantMessageEvent", {}) for _, event in pairs)
    return "".join(update["delta"] for update in updates if update.get("type") == "text_delta")


def test_a_client_that_drops_gets_the_rest_once_and_in_order(server, machine):
    gone, back = threading.Event(), threading.Event()
    calls = [Call("ls", {"limit": limit}) for limit in range(1, 25)]  # each makes four events or more
    replies = (
        Reply(LONG[:100], calls[:10]),
        Reply(LONG[100:200], calls[10:], hold=gone),
        Reply(LONG[200:400], hold=back),
    )
    machine.provider.decide = steps(*replies)
    session = server.session()
    with session.events() as events:
        session.post("prompt", text="go")
        seen = list(islice(events, 40))
    gone.set()
    with session.events(after=0) as others:
        assert len(list(islice(others, 90))) == 90
    with session.events(after=seen[-1][0]) as events:
        seen += islice(events, 50)
        assert session.get()["busy"]
        back.set()
        seen += through(events, "agent_settled")

    assert not seen[-1][1]["aborted"] and len(machine.provider.requests) == 3
    assert [number - seen[0][0] for number, _ in seen] == list(range(len(seen)))
    assert text_in(seen) == LONG[:400]
    with session.events(after=0) as events:
        assert through(events, "agent_settled") == seen


def test_the_messages_and_the_events_after_them_give_the_reply_in_progress(server, machine):
    machine.provider.decide = steps(Reply("so far", hold=(release := threading.Event())))
    session = server.session()
    with session.events() as events:
        session.post("prompt", text="go")
        through(events, "message_update")
    saved = server.http.get(f"{session.path}/messages")
    release.set()
    assert [message["role"] for message in saved.json()["messages"]] == ["user"]
    with session.events(after=saved.headers["last-event-id"]) as events:
        assert text_in(through(events, "message_end")) == "so far"


def test_an_id_that_is_no_longer_held_gets_a_resync_and_then_what_is_new(server, machine):
    machine.configure(context_window=10_000_000)
    machine.provider.decide = steps(Reply(LONG * 5, calls=[Call("ls", {"path": str(n)}) for n in range(200)]))
    session = server.session()
    with session.events() as events:
        session.post("prompt", text="go")
        seen = through(events, "agent_settled")
    assert len(seen) == seen[-1][0] - seen[0][0] + 1 > KEPT_EVENTS  # a connected client loses nothing

    def resumed(after):
        with session.events(after=after) as events:
            assert next(events)[1] == {"type": "resync"}
            session.post("label", label="new")
            assert next(events)[1] == {"type": "session_changed", "command": "label"}

    machine.provider.decide = steps()
    session.say("more")
    for after in (seen[0][0], "nonsense", 10**18):
        resumed(after)
    session.post("close")
    resumed(seen[-1][0])


def test_a_client_that_reads_nothing_does_not_hold_up_the_turn(server, machine):
    machine.configure(context_window=10_000_000)
    machine.provider.decide = steps(Reply(LONG * 40, chunk=4000))
    session, url = server.session(), httpx.URL(server.url)
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect((url.host, url.port))
        head = f"GET {session.path}/events HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n\r\n"
        stalled.sendall(head.encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert session.say("go") == LONG * 40


async def test_only_so_much_waits_for_a_stalled_reader():
    log, event = EventLog(), Notice("test", "x" * KEPT_BYTES)
    with log.reading(0) as frames:
        await anext(frames)
        for _ in range(MAX_BYTES // KEPT_BYTES):
            log.publish(event)
        assert b'{"type":"resync"}' in await anext(frames)
