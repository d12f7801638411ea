"""Undo and the other moves through a session, each shown before it is made."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from clew.features.conversation.tree import Prompt
from clew.features.undo.results import Moved
from clew.frontends.terminal.dialogs import Asking, Item, Line, Picker
from clew.frontends.terminal.transcript import Note, Result
from clew.frontends.terminal.view import SessionView
from clew.schema.asker import NO, Option, Question
from clew.schema.failures import ClewError

_REMINDER = 6  # messages that are shown again after a move
_FORCE = Option("force", "Overwrite my later edits too; /redo brings them back")
_KEEP = Option("keep", "Only the conversation, and leave the files")
_AT_A_PROMPT = [
    Item("files", "Go to just before it, with the files"),
    Item("go", "Go to just before it, and leave the files"),
    Item("recap", "The same, and tell the model what happened on this branch"),
    Item("fork", "Start a new session from just before it"),
    Item("label", "Label it"),
]


class Moves:
    def __init__(self, view: SessionView) -> None:
        self._view, self._window = view, view.window

    async def undo(self, **arguments: Any) -> Any:
        return await self._previewed("undo", "Undo", arguments)

    async def goto(self, **arguments: Any) -> None:
        await self._moved(**arguments)

    async def tree(self) -> Any:
        prompts = (await self._view.call("tree")).prompts
        if not prompts:
            raise ClewError("The session has no prompts yet.")
        last = next((prompt.id for prompt in reversed(prompts) if prompt.current), None)
        if not (entry := await self._window.open(Picker("Session tree", _branches(prompts), last))):
            return None
        end = next((prompt.end for prompt in prompts if prompt.id == entry and not prompt.current), None)
        items = [*[Item("after", "Go to the end of its turn, with the files")] * bool(end), *_AT_A_PROMPT]
        leaf = self._view.host.session.journal.leaf
        match action := await self._window.open(Picker("At this prompt", items)):
            case "after":
                await self.goto(entry=end, files=True)
            case "files" | "go":
                await self.goto(entry=entry, files=action == "files")
            case "recap" if await self._moved(entry=entry):
                return await self._view.call("recap", leaf=leaf)
            case "fork":
                await self.fork(entry=entry)
            case "label" if (label := await self._window.open(Line("Label", "Nothing clears it"))) is not None:
                await self._view.call("label", label=label, entry=entry)
                return await self.tree()
        return None

    async def fork(self, **arguments: Any) -> None:
        forked = await self._view.call("fork", **arguments)
        enter = partial(self._view.host.enter_copy, forked.path)
        await self._view.switch(enter, "This is now a copy. /resume has the original.", last=_REMINDER)
        self._window.composer.offer(forked.prompt or "")

    async def _moved(self, **arguments: Any) -> bool:
        if not (moved := await self._previewed("goto", "Go there", arguments)):
            return False
        self._window.show(Result(moved))
        if not moved.dry_run:
            await self._view.arrive(last=_REMINDER)
        return not moved.dry_run

    async def _previewed(self, name: str, verb: str, arguments: dict[str, Any]) -> Moved | None:
        plan: Moved = await self._view.call(name, **arguments | {"dry_run": True})
        if arguments.get("dry_run"):
            return plan
        if plan.files:
            clash = any(file.action == "conflict" for file in plan.files) and not arguments.get("force")
            options = [_KEEP, _FORCE, NO] if clash else [Option("yes", verb), _KEEP, NO]
            self._window.show(Result(plan))
            dialog = Asking(Question("approval", f"{verb}?", options), unbidden=False)
            match (await self._window.open(dialog)).choice:
                case "force":
                    arguments |= {"force": True}
                case "keep":
                    arguments |= {"files": False} if name == "goto" else {"keep_files": True}
                case "no":
                    self._window.show(Note("Nothing was changed.", "quiet"))
                    return None
        moved: Moved = await self._view.call(name, **arguments)
        self._window.composer.offer(moved.prompt)
        return replace(moved, files=[], notes=[]) if plan.files and moved.files == plan.files else moved


def _branches(prompts: list[Prompt]) -> Iterator[Item]:
    depths = {prompt.id: prompt.depth for prompt in prompts}
    for prompt in prompts:
        forks = prompt.depth > depths.get(prompt.parent or "", 0)
        indent = "│ " * (min(prompt.depth, 8) - forks) + "├ " * forks
        label = f"[{prompt.label}] " if prompt.label else ""
        yield Item(prompt.id, f"{indent}{'●' if prompt.current else '○'} {label}{prompt.text}")
