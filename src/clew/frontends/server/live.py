"""An open session, with what the server keeps beside it."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from clew.extension.api import ExtensionAPI
from clew.frontends.server.events import EventLog
from clew.frontends.server.questions import Questions
from clew.frontends.slash import Handled, interpret
from clew.schema.commands import SendPrompt
from clew.schema.entries import MessageEntry
from clew.schema.events import Notice
from clew.schema.failures import ClewError, describe
from clew.schema.messages import AssistantMessage, Image, images_of, text_of
from clew.schema.record import Record


class Changed(Record, frozen=True, tag="session_changed"):
    """A command, such as undo, has changed the session. Fetch the status and messages again."""

    command: str


class Live:
    def __init__(self, api: ExtensionAPI) -> None:
        self.api, self.session, self.events = api, api.session, EventLog()
        self.questions = Questions(self.events, self._may_wait, lambda: self.attend(False))
        self.requests = 0  # in progress
        self.used = time.monotonic()
        self._turns: set[asyncio.Task[AssistantMessage]] = set()
        self._sending_late: asyncio.Task[None] | None = None
        self._awaited = False  # a request waits for the turn to end
        self.session.subscribe(self.events.publish)

    async def is_needed(self) -> bool:
        """Whether closing it would cut something off, lose a queued message or miss a scheduled prompt."""
        session, queues = self.session, self.session.queues
        scheduled = "cron" in session.commands and (await session.commands.call("cron")).jobs
        waiting = scheduled or queues.steering.waiting or queues.follow_ups.waiting
        return bool(waiting or self.requests or self.events.readers or session.busy or self.api.shell.running)

    def attend(self, attended: bool) -> None:
        """Unattended, the session declines at once whatever it would have asked."""
        self.session.asker = self.questions.ask if attended else None

    def _may_wait(self) -> bool:
        return bool(self.events.readers) and not self._awaited

    async def send(
        self, text: str, images: Sequence[Image] = (), *, wait: bool = False
    ) -> asyncio.Task[AssistantMessage]:
        """Returns the turn once its prompt is on disk. The turn goes on whatever becomes of the caller."""
        accepted = asyncio.Future[None]()
        self._turns.add(turn := asyncio.create_task(self._turn(text, images, wait, accepted)))
        turn.add_done_callback(self._forget)
        either: list[asyncio.Future[Any]] = [accepted, turn]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not accepted.done():
            turn.result()
        return turn

    async def _turn(
        self, text: str, images: Sequence[Image], wait: bool, accepted: asyncio.Future[None]
    ) -> AssistantMessage:
        async def on_disk(prompt: MessageEntry) -> None:
            if not accepted.done():
                self._awaited = wait
                # A caller that blocks on the answer, with no stream open, would never see a question.
                self.attend(bool(self.events.readers) or not wait)
                accepted.set_result(None)

        hooks = self.session.hooks.after_prompt
        hooks.append(on_disk)  # a busy session refuses below before anything else can run
        try:
            return await self.session.prompt(text, images)
        except Exception as error:
            if accepted.done():
                self.events.publish(Notice("error", describe(error)))
            raise
        finally:
            hooks.remove(on_disk)
            self._awaited &= not accepted.done()

    def _forget(self, turn: asyncio.Task[AssistantMessage]) -> None:
        self._turns.remove(turn)
        self.used = time.monotonic()
        if not turn.cancelled():
            turn.exception()  # it has been reported

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """A command of the table. If it stands for a prompt, that is sent."""
        if isinstance(result := await self._run(name, **arguments), SendPrompt):
            await self.send(result.text)
        return result

    async def take(self, line: str, images: Sequence[Image]) -> Handled | None:
        """A typed line: a command, or a prompt, which steers the turn if there is one."""
        if isinstance(text := await interpret(line, self.session.commands, self._run), Handled):
            return text
        if self.session.busy:
            await self.session.steer(text, images)
            self._sending_late = self._sending_late or asyncio.create_task(self._send_late())
        else:
            await self.send(text, images)
        return None

    async def _send_late(self) -> None:
        """What was typed during a compaction has no turn to steer, so it starts one, unless the user interrupted."""
        session, queue = self.session, self.session.queues.steering
        while session.busy:
            await session.wait_idle()
        self._sending_late = None
        if queue.waiting and session.stays_open and not session.signal.fired:
            first = queue.waiting.pop(0)
            try:
                await self.send(text_of(first.content), images_of(first.content))
            except ClewError as error:
                queue.waiting.insert(0, first)
                self.events.publish(Notice("error", str(error)))
            await session.listeners.emit(session.queues.update())

    async def _run(self, name: str, /, **arguments: Any) -> Any:
        before = self._state()
        try:
            return await self.session.commands.call(name, **arguments)
        finally:
            if self._state() != before:
                await self.session.listeners.flush()
                self.events.publish(Changed(name))

    def _state(self) -> tuple[str | None, str]:
        return self.session.journal.leaf, self.api.permissions.mode

    async def close(self) -> None:
        try:
            await self.session.close()
        finally:
            self.events.close()
