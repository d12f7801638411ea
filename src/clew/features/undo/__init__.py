"""Undo, redo, moves in the session tree and diffs. Only this module and `results` are loaded at start-up."""

import asyncio
import os
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from clew.agent.hooks import Call
from clew.extension.api import ExtensionAPI
from clew.features.undo.results import Diff, Moved, Redone, Undone
from clew.schema.commands import Arguments
from clew.schema.events import Event, called_tool
from clew.schema.failures import ClewError
from clew.workspace.snapshots.limits import Limits

if TYPE_CHECKING:
    from clew.features.undo.recording import Recording
    from clew.features.undo.rewinder import Rewinder
    from clew.features.undo.vault import Vault

STORE = "snapshots"

Count = Annotated[int, Meta(ge=1)]


class UndoArguments(Arguments, frozen=True):
    count: Count = 1
    dry_run: bool = False
    force: bool = False
    keep_files: bool = False


class RedoArguments(Arguments, frozen=True):
    dry_run: bool = False
    force: bool = False
    keep_files: bool = False


class GotoArguments(Arguments, frozen=True):
    entry: str
    files: bool = False
    dry_run: bool = False
    force: bool = False


class DiffArguments(Arguments, frozen=True):
    count: Count = 1
    all: bool = False
    stat: bool = False


class _Undo:
    def __init__(self, api: ExtensionAPI) -> None:
        self._api, self._limits = api, api.settings(Limits)
        self._recording: Recording | None = None
        self._loading: asyncio.Handle | None = None

    @cached_property
    def rewinder(self) -> "Rewinder":
        from clew.features.undo.rewinder import Rewinder

        return Rewinder(self._vault)

    @cached_property
    def _vault(self) -> "Vault":
        from clew.features.undo.vault import Vault

        vault = Vault(self._api, self._api.home / STORE, self._limits)
        self._api.session.resources.push_async_callback(self.end_turn)  # a program may call tools outside a turn
        return vault

    def repair(self) -> None:
        from clew.features.undo.transaction import repair

        try:
            repair(self._vault)
        except ClewError as error:
            self._api.tell_user(str(error))

    def _turn(self) -> "Recording":
        from clew.features.undo.recording import Recording

        self._recording = self._recording or Recording(self._vault)
        return self._recording

    def watch(self, event: Event) -> None:
        """Starts the snapshot while the rest of a command is still streaming."""
        tool = self._api.session.gate.tools.get(called_tool(event))
        if tool and tool.effect == "execute" and not self._api.read_only:
            if self._recording:
                self._recording.anticipate()
            elif not self._loading:  # not at once, so that the sandbox starts while the recorder loads
                self._loading = asyncio.get_running_loop().call_soon(lambda: self._turn().anticipate())

    def around(self, call: Call) -> AbstractAsyncContextManager[object]:
        if call.tool.effect == "read" or self._api.read_only:
            return nullcontext()
        if call.access.writes is None:
            return self._turn().command(call.access.command or "")
        return self._turn().write(call.access.writes)

    async def end_turn(self, *prompt: object) -> None:
        if self._loading:
            self._loading.cancel()
        recording, self._recording, self._loading = self._recording, None, None
        if recording:
            await recording.finish()


def install(api: ExtensionAPI) -> None:
    undo = _Undo(api)
    api.session.subscribe(undo.watch)
    api.hooks.around_tool.append(undo.around)
    api.hooks.after_prompt.append(undo.end_turn)
    api.hooks.settled.append(undo.end_turn)
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        if os.listdir(api.home / STORE / "restoring"):
            undo.repair()

    @api.command("undo")
    async def back(arguments: UndoArguments) -> Undone:
        """Take back the last turns: the conversation, the todo list, the plan and the files."""
        return await undo.rewinder.undo(arguments)

    @api.command("redo")
    async def forward(arguments: RedoArguments) -> Redone:
        """Reverse the last undo or goto."""
        return await undo.rewinder.redo(arguments)

    @api.command("goto")
    async def goto(arguments: GotoArguments) -> Moved:
        """Go to an entry of the session tree, or to just before it if it is a prompt, with the files if you wish."""
        return await undo.rewinder.goto(arguments)

    @api.command("diff")
    async def diff(arguments: DiffArguments) -> Diff:
        """Show what the last turns, or all of them, changed in the files."""
        return await undo.rewinder.diff(arguments)
