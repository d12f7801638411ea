import re

import pytest

from clew.schema.failures import ClewError
from support.customising import in_order, put, said
from support.toolbox import fails, run_calls, succeeds

FILE = """# Our conventions

# pitfall: Migrations run in one transaction
tags: Postgres, migrations
scope: src/db/

CREATE INDEX CONCURRENTLY fails there.
```sh
---
# workflow: not an entry
```

---

## Coding style：数据库连接
连接池的超时时间必须小于三十秒。
"""


def adding(title, content="text", **fields):
    return {"action": "add", "category": "pitfall", "title": title, "content": content, **fields}


def numbers(text):
    return [int(number) for number in re.findall(r"(?m)^#(\d+)", text)]


def test_only_the_user_confirms_an_entry_or_removes_a_confirmed_one(machine):
    added, refused = run_calls(machine, ("knowledge", adding("Use UTC")), ("knowledge", {"action": "confirm", "id": 1}))
    assert (added, "Only the user" in refused) == ("Saved #1.", True)
    assert "#1 Use UTC (pitfall, unconfirmed)" in machine.finished.stderr
    assert "#1 Use UTC (pitfall, confirmed)" in machine.run("-p", "/knowledge:confirm #1").stdout
    assert "only they can" in run_calls(machine, ("knowledge", {"action": "remove", "id": 1}))[0]
    assert "Entries: 0" in machine.run("-p", "/knowledge:remove 1", "/knowledge").stdout


async def test_a_file_is_imported_once_and_found_in_chinese(machine):
    put(machine.work / "k.md", FILE.replace("\n", "\r\n"))
    async with await machine.session() as session:
        assert await succeeds(session, "knowledge", action="import", markdown=FILE) == "Saved #1, #2."
        assert "2 unconfirmed" in await succeeds(session, "knowledge", action="stats")
        first, second = (await session.commands.call("knowledge:import", words="k.md")).entries
        assert (first.id, first.scope, first.tags, first.confirmed) == (1, "src/db", ["postgres", "migrations"], True)
        assert first.content.endswith("# workflow: not an entry\n```")
        assert (second.category, second.title) == ("coding-style", "数据库连接")
        for query in ("超时", "连接超时怎么办？", "池"):
            assert numbers(await succeeds(session, "knowledge", action="search", query=query)) == [2]
        for before, line in (("", 1), ("# workflow: New\ntext\n", 3), ("# workflow: New\ntext\n---\n", 4)):
            put(machine.work / "k.md", f"{before}# pitfal: Typo\ntext\n# pitfall: Good\ntext")
            with pytest.raises(ClewError, match=f"Line {line}"):
                await session.commands.call("knowledge:import", words="k.md")
        assert len((await session.commands.call("knowledge")).entries) == 2


async def test_stronger_matches_nearer_scopes_and_confirmed_entries_rank_first(machine):
    async with await machine.session() as session:

        async def search(**arguments):
            return numbers(await succeeds(session, "knowledge", action="search", **arguments))

        await succeeds(session, "knowledge", **adding("Retry budget", "A retry needs a budget."))
        await succeeds(session, "knowledge", **adding("Logging", "Log each retry. " + "Other words. " * 30))
        await succeeds(session, "knowledge", **adding("Locks", scope="a", tags="x"))
        await succeeds(session, "knowledge", **adding("Locks", scope="ab"))
        assert await search(query="what is the retry budget?") == [1, 2]
        assert await search(query="locks", scope="a/b.py") == [3, 4]
        assert await search(query="locks", scope="ab") == [4, 3]
        assert await search(tags=["X"]) == [3]
        await session.commands.call("knowledge:confirm", words="3")
        assert await search(query="locks") == [3, 4]
        assert await search(query='" OR * NEAR( %% __') == []


async def test_an_entry_reaches_the_model_once_when_it_touches_the_path(machine, provider):
    for name in ("src/db/a.py", "src/dbx/a.py", "web/a.py"):
        put(machine.work / name, "pass")
    async with await machine.session() as session:
        await succeeds(session, "knowledge", **adding("Mind the pool", scope="src/db"))
        await succeeds(session, "knowledge", **adding("Mind the cache", scope="web/**"))
        reads = [("read", {"path": path}) for path in ("src/dbx/a.py", "./src/db/a.py", "src/db/a.py")]
        provider.decide = in_order(*reads, ("bash", {"command": "cat web/a.py"}))
        await session.prompt("go")
    assert [said(request).count("Mind the") for request in provider.requests] == [0, 0, 1, 1, 2]


async def test_bad_entries_read_only_mode_and_a_damaged_file_are_tool_errors(machine):
    async with await machine.session() as session:
        assert "not one path" in await fails(session, "knowledge", **adding("a", scope="../other"))
        assert "lacks a title" in await fails(session, "knowledge", **adding(" "))
        assert "no entry" in await fails(session, "knowledge", action="remove", id=10**30)
        await session.commands.call("plan", action="on")
        assert "Plan mode" in await fails(session, "knowledge", **adding("a"))
        assert "Entries: 0" in await succeeds(session, "knowledge", action="stats")
        damaged = put(next(machine.home.glob("knowledge/*.db")), "no database" * 100)
        assert "move it away" in await fails(session, "knowledge", action="stats")
        await succeeds(session, "ls")
    assert damaged.read_text() == "no database" * 100
