import json
import os
import resource
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clew.context.projection import Projection
from clew.journal.directory import find_session, list_sessions
from clew.journal.journal import Journal
from clew.schema.entries import Compaction, ContextEdit, Custom, Label, MessageEntry, ModelChange, SessionInfo
from clew.schema.failures import ClewError
from clew.schema.messages import text_of
from support.sessions import HEADER, assistant, journal_of, session_file, user


def said(journal):
    return [text_of(getattr(message, "content", "")) for message in Projection(journal.walk()).messages]


def reopened(journal):
    journal.close()
    return Journal.open(journal.path)


@pytest.fixture
def journal(tmp_path):
    with journal_of(user("one"), assistant("two"), user("three"), assistant("four"), root=tmp_path / "s") as made:
        yield made


def entry_ids(journal):
    return [entry.id for entry in journal.entries()]


def test_no_file_exists_before_the_first_prompt_and_then_it_is_private(tmp_path):
    with Journal.create("/project", tmp_path) as journal:
        journal.append(ModelChange("p", "m"))
        assert not journal.path.exists()
        journal.append(MessageEntry(user("hi")))
    assert journal.path.parent.name == "--project--"
    assert stat.S_IMODE(journal.path.stat().st_mode) == 0o600
    header, root, prompt = map(json.loads, journal.path.read_text().split("\n")[:-1])
    assert (header["version"], header["id"][14]) == (3, "7")
    assert root["parentId"] is None and prompt["parentId"] == root["id"]


def test_unicode_line_separators_and_lone_surrogates_survive(tmp_path):
    journal = reopened(journal_of(user("a\u2028b\u2029c\x85d"), assistant("half \ud83d"), root=tmp_path))
    assert said(journal) == ["a\u2028b\u2029c\x85d", "half \ufffd"]


def test_a_branch_lives_in_memory_and_a_move_survives_a_restart(journal):
    second = entry_ids(journal)[1]
    journal.branch(second)
    assert said(journal) == ["one", "two"]
    journal = reopened(journal)
    assert said(journal) == ["one", "two", "three", "four"]
    journal.move(second)
    assert said(reopened(journal)) == ["one", "two"]


def test_a_fork_copies_the_tree_and_a_branched_session_one_path(journal, tmp_path):
    first, second, third, _ = entry_ids(journal)
    journal.append(Label(third, "off the path"))
    journal.branch(second)
    label = journal.append(Label(first, "start"))
    other = journal.append(MessageEntry(user("other")))
    journal.append(Compaction("summary", label.id, 1))

    fork, path = journal.fork(tmp_path / "s", "/elsewhere"), journal.branched_session(tmp_path / "s", journal.leaf)

    assert fork.path.read_bytes().split(b"\n")[1:] == journal.path.read_bytes().split(b"\n")[1:]
    assert (fork.header.cwd, fork.header.parent_session) == ("/elsewhere", str(journal.path))
    path = reopened(path)
    assert entry_ids(path)[:3] == [first, second, other.id] and third not in entry_ids(path)
    assert path.get(other.id).parent_id == second
    assert path.labels == {first: "start"}
    assert said(path) == ["", "other"]


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("cut", "tail", "kept", "told"),
    [(1, b"", 4, 0), (1, b"\r", 4, 0), (9, b"", 3, 1), (0, b" ", 4, 0), (0, b"{}", 4, 1)],
)
def test_a_fork_takes_a_whole_last_line_and_reports_a_torn_one(journal, tmp_path, saved, cut, tail, kept, told):
    journal.close()
    data = journal.path.read_bytes()[: -cut or None] + tail
    journal.path.write_bytes(data)
    with Journal.open(journal.path, write=False) as original, original.fork(tmp_path if saved else None) as fork:
        fork.append(MessageEntry(user("next")))
        assert said(fork) == [*["one", "two", "three", "four"][:kept], "next"] and len(fork.problems) == told
    assert journal.path.read_bytes() == data and not list(tmp_path.rglob("*.torn"))


def test_a_session_whose_file_is_deleted_is_saved_again_with_the_next_message(journal):
    journal.path.unlink()
    journal.append(MessageEntry(user("five")))
    assert said(reopened(journal)) == ["one", "two", "three", "four", "five"]


@pytest.mark.parametrize("replaces", [False, True])
def test_what_another_program_adds_is_never_written_over(journal, replaces):
    theirs = journal.path.read_bytes() + b'{"type":"session_info","id":"x","parentId":null,"name":"theirs"}\n'
    if replaces:
        journal.path.unlink()
    journal.path.write_bytes(theirs)
    with pytest.raises(ClewError, match="Another program"):
        journal.append(MessageEntry(user("five")))
    assert journal.path.read_bytes() == theirs


def test_the_last_label_and_name_win_and_empty_ones_clear(journal):
    first, second, *_ = entry_ids(journal)
    for entry in (Label(first, "a"), Label(second, "b"), Label(first, ""), SessionInfo("x"), SessionInfo("y")):
        journal.append(entry)
    assert (journal.labels, journal.name) == ({second: "b"}, "y")
    journal.append(SessionInfo(""))
    assert journal.name is None


def test_only_messages_on_the_path_can_be_edited(journal):
    first, _, third, _ = entry_ids(journal)
    journal.branch(first)
    for target in (third, journal.append(Custom("x")).id, "nothing"):
        with pytest.raises(ClewError, match="cannot be edited"):
            journal.append(ContextEdit(target, None))


def test_a_second_writer_is_refused_and_a_reader_is_not(journal):
    with pytest.raises(ClewError, match="Another process") as refusal:
        Journal.open(journal.path)
    assert refusal.value.code == "busy"
    assert said(Journal.open(journal.path, write=False)) == said(journal)


def test_cut_at_any_byte_the_session_keeps_its_whole_lines_and_goes_on(journal, tmp_path):
    whole = journal.path.read_bytes()
    for size in range(whole.index(b"\n"), len(whole), 7):
        (path := tmp_path / f"{size}.jsonl").write_bytes(whole[:size])
        with Journal.open(path) as torn:
            torn.append(MessageEntry(user("next")))
        intact = ["one", "two", "three", "four"][: whole[: size + 1].count(b"\n") - 1]
        with Journal.open(path) as again:
            assert (said(again), again.problems) == ([*intact, "next"], [])
        if torn.problems:
            assert whole[:size].endswith((tmp_path / f"{size}.jsonl.torn").read_bytes().removesuffix(b"\n"))


@pytest.mark.parametrize("damage", [lambda line: line[:150], lambda line: b"\0" * 40, lambda line: line[100:]])
def test_a_damaged_line_costs_that_entry_alone(journal, damage):
    journal.close()
    lines = journal.path.read_bytes().split(b"\n")
    lines[2] = damage(lines[2])
    journal.path.write_bytes(b"\n".join(lines))
    with Journal.open(journal.path) as damaged:
        assert said(damaged) == ["one", "three", "four"]
        assert "line 3" in damaged.problems[0]
        assert said(damaged.branched_session(None, damaged.leaf)) == ["one", "three", "four"]


@given(st.lists(st.tuples(st.integers(0, 2000), st.binary(max_size=4)), max_size=6))
def test_no_damage_below_the_header_stops_a_session(tmp_path_factory, splices):
    path = tmp_path_factory.getbasetemp() / "fuzzed.jsonl"
    head, _, body = _SAMPLE.partition(b"\n")
    for at, junk in splices:
        at %= len(body)
        body = body[:at] + junk + body[at + 2 :]
    path.write_bytes(head + b"\n" + body)
    with Journal.open(path) as journal:
        journal.append(MessageEntry(user("next")))
    with Journal.open(path) as journal:
        assert said(journal)[-1] == "next"


def _entry(number, **fields):
    return {"id": f"e{number}", "parentId": f"e{number - 1}" if number else None, "timestamp": "t", **fields}


def _message(number, role, content, **fields):
    return _entry(number, type="message", message={"role": role, "content": content, **fields})


_ENTRIES = [
    _message(0, "user", "hi"),
    _entry(1, type="from_the_future", payload={"a": 1}),
    _message(2, "assistant", [{"type": "toolCall", "id": "c", "name": "read", "arguments": "{"}], novel=1),
    _message(3, "toolResult", [{"type": "audio"}], toolCallId="c"),
]
_SAMPLE = "".join(json.dumps(line) + "\n" for line in [HEADER, *_ENTRIES]).encode()


@pytest.mark.parametrize("save", [lambda data: data, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n")])
def test_unknown_entries_fields_and_blocks_are_kept(tmp_path, save):
    (path := tmp_path / "s.jsonl").write_bytes(save(_SAMPLE))
    with Journal.open(path) as journal:
        assert said(journal) == ["hi", "", "[a block of type audio, which cannot be shown]"]
        copy = journal.branched_session(tmp_path / "s", journal.leaf)
    assert [json.loads(line) for line in copy.path.read_text().splitlines()[1:]] == _ENTRIES


def test_a_cycle_of_parents_ends(tmp_path):
    entries = [_message(0, "user", "a") | {"parentId": "e1"}, _message(1, "user", "b")]
    assert said(Journal.open(session_file(tmp_path / "s.jsonl", entries))) == ["a", "b"]


def test_an_old_format_is_migrated_beside_an_untouched_copy(tmp_path):
    entries = [
        {"type": "message", "message": {"role": "user", "content": "dropped"}},
        {"type": "message", "message": {"role": "hookMessage", "customType": "x", "content": "kept"}},
        {"type": "compaction", "summary": "s", "firstKeptEntryIndex": 2},
    ]
    path = session_file(tmp_path / "s.jsonl", entries, {"type": "session", "id": "old"})
    original = path.read_bytes()
    with Journal.open(path, write=False) as reader:
        assert said(reader.fork(None)) == ["", "kept"]
    assert path.read_bytes() == original
    with Journal.open(path) as journal:
        assert said(journal) == ["", "kept"]
        with pytest.raises(ClewError, match="Another process"):
            Journal.open(path)
    assert (tmp_path / "s.jsonl.v1").read_bytes() == original
    assert json.loads(path.read_text().split("\n")[0])["version"] == 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "does not begin with a session header"),
        (b'{"a": 1}\n{"half', "does not begin with a session header"),
        (_SAMPLE.decode().encode("utf-16"), "UTF-16"),
        (_SAMPLE.replace(b'"version": 3', b'"version": 4'), "format version 4"),
    ],
    ids=["empty", "other", "utf-16", "newer"],
)
def test_a_file_that_is_no_session_is_refused_untouched(tmp_path, data, cause):
    (path := tmp_path / "s.jsonl").write_bytes(data)
    with pytest.raises(ClewError, match=cause):
        Journal.open(path)
    assert path.read_bytes() == data and os.listdir(tmp_path) == ["s.jsonl"]


@contextmanager
def disk_full_at(size):
    old, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)
        signal.signal(signal.SIGXFSZ, handler)


def test_an_append_that_fails_half_way_is_reported_and_harms_no_neighbour(journal):
    with pytest.raises(ClewError, match="Cannot write"), disk_full_at(journal.path.stat().st_size + 30):
        journal.append(MessageEntry(user("lost")))
    journal.append(MessageEntry(user("five")))
    journal = reopened(journal)
    assert (said(journal), journal.problems) == (["one", "two", "three", "four", "five"], [])


async def test_a_prompt_that_finds_the_disk_full_is_refused_and_the_session_goes_on(machine):
    async with await machine.session() as session:
        await session.prompt("one")
        with pytest.raises(ClewError, match="Free some space"), disk_full_at(session.journal.path.stat().st_size + 30):
            await session.prompt("lost")
        await session.prompt("two")
    with Journal.open(session.journal.path) as journal:
        assert (said(journal)[-4:], journal.problems) == (["one", "done", "two", "done"], [])


@pytest.mark.parametrize("name", ["", "a name"])
def test_a_fork_is_told_from_its_original_in_a_list(journal, tmp_path, name):
    def titles():
        found = {each.path: each.listing().title for each in list_sessions(tmp_path / "s")}
        return [found[journal.path], found[fork.path]]

    journal.append(SessionInfo(name))
    with journal.fork(tmp_path / "s") as fork:
        original = name or "one"
        assert titles() == [original, f"Fork of: {original}"]
        time.sleep(0.002)  # entries are dated to the millisecond
        for text in ("its own", "and more"):
            fork.append(MessageEntry(user(text)))
        assert titles() == [original, "its own"]
        fork.append(SessionInfo("renamed"))
        assert titles() == [original, "renamed"]


@pytest.mark.parametrize("next_use", [reopened, lambda journal: journal.fork(journal.path.parent.parent)])
def test_the_draft_of_a_killed_save_goes_and_one_that_is_being_written_stays(journal, next_use):
    def drafts():
        return list(journal.path.parent.glob(".*.draft"))

    stalling = (
        "import os, pathlib, sys; from clew.journal.journal import Journal; os.fsync = lambda _: input('held\\n');"
        "path = pathlib.Path(sys.argv[1]); Journal.open(path, write=False).fork(path.parent.parent)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", stalling, journal.path], **pipes) as forking:
        forking.stdout.readline()
        journal = next_use(journal)
        assert len(drafts()) == 1
        forking.kill()
    next_use(journal)
    assert not drafts()


def test_sessions_belong_to_their_exact_folder(tmp_path):
    made = {}
    for cwd in ("/a/b", "/a-b", "/" + "长" * 200, "/odd\udcff"):
        with Journal.create(cwd, tmp_path) as made[cwd]:
            made[cwd].append(MessageEntry(user("hi")))
    for cwd, journal in made.items():
        assert [found.path for found in list_sessions(tmp_path, cwd)] == [journal.path]
        assert find_session(tmp_path, journal.header.id[-12:]) == journal.path
    with pytest.raises(ClewError, match="4 session ids match"):
        find_session(tmp_path, journal.header.id[:3])
