"""The real program in a terminal that obeys no codes."""

from support.provider import Call, Reply, steps
from support.screen import Terminal, ctrl


def prompted(terminal, line):
    terminal.until(lambda: terminal.text.endswith("\n>"))
    terminal.send(line)
    terminal.see(line.rpartition("\r")[2])


def test_a_dumb_terminal_gets_a_whole_session_and_no_escape_code(machine, provider):
    provider.decide = steps(Reply(calls=[Call("write", {"path": "a", "content": "new\n"})]), Reply("Written \x1b[2J."))
    with Terminal(machine, "--permissions", "ask", env={"TERM": "dumb"}) as terminal:
        prompted(terminal, "two\rlines")
        terminal.see("Allow write?", "+new", "Type a number")
        terminal.send("1")
        terminal.see(r"Written \x1b[2J.")
        assert (machine.work / "a").exists() and provider.requests[0].prompt == "two\nlines"

        for line, shown in [("/undo", "Undid 1 turn"), ("!echo $((6*7))", "42"), ("/cots", "Did you mean /cost")]:
            prompted(terminal, line)
            terminal.see(shown)
        assert not (machine.work / "a").exists()
        prompted(terminal, "again")
        terminal.until(lambda: terminal.text.count("Type a number") == 2)
        terminal.type(ctrl("c"))
        terminal.see("Interrupted.")
        prompted(terminal, "/help")
        terminal.see("/compact [INSTRUCTIONS")
        terminal.type(ctrl("d"))
        assert terminal.ended() == 0
    assert "To continue: clew --session" in terminal.text
    assert b"\x1b" not in terminal.raw and not (machine.work / "a").exists()
