"""The reducer: a session's events in, and out come finished blocks and what is still going on. Plain data."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from clew.frontends.progress import progress_line
from clew.schema import events, messages, stream
from clew.schema.asker import Question
from clew.schema.messages import text_of
from clew.schema.tools import ToolResult


class Said(Struct, frozen=True):
    """By the user."""

    text: str
    images: int = 0


class Prose(Struct, frozen=True):
    """A piece of Markdown, which may stop anywhere unless it is the last."""

    text: str
    last: bool = False


class Thought(Struct, frozen=True):
    text: str


class Call(Struct):
    id: str
    name: str
    arguments: dict[str, Any]
    output: str = ""
    details: Any = None
    failed: bool = False
    ms: int | None = None
    nested: list["Call"] = []


class Compacted(Struct, frozen=True):
    news: str
    summary: str


class Note(Struct, frozen=True):
    text: str
    tone: Literal["plain", "quiet", "warn", "bad", "changes"] = "plain"


class Result(Struct, frozen=True):
    """Of a command."""

    value: Any


Block = Said | Prose | Thought | Call | Compacted | Note | Result | Question


class Transcript:
    def __init__(self) -> None:
        self.finished: deque[Block] = deque()  # for the window to take
        self.turn: list[Thought | Call | Compacted] = []  # what may have been folded since the last prompt
        self.activity = ""  # empty while the session is idle
        self.thinking: list[str] = []
        self.running: list[Call] = []
        self.shell_output = ""
        self.queue = events.QueueUpdate([], [])
        self._streamed = self._writing = False
        self._failure = ""

    def apply(self, event: events.Event) -> None:
        match event:
            case events.MessageUpdate():
                self._stream(event.assistant_message_event)
            case events.MessageEnd(message):
                self._message(message)
            case events.TurnStart():
                self.activity = "Working"
            case events.AgentEnd():
                self._failure *= not event.will_retry
            case events.AgentSettled(aborted):
                if aborted or self._failure:
                    self.add(Note("Interrupted.", "warn") if aborted else Note(self._failure, "bad"))
                self.activity, self._failure, self.running = "", "", []
            case events.ToolStart(id, name, arguments):
                parent = self._parent(id)
                (parent.nested if parent else self.running).append(Call(id, name, arguments))
                self.activity = self.activity and "Working"  # a call outside a turn has no end of the turn after it
            case events.ToolUpdate() if call := self._call(event.tool_call_id):
                call.output = text_of(event.partial_result.content)
            case events.ToolEnd() if call := self._call(event.tool_call_id):
                call.output, call.details = text_of(event.result.content), event.result.details or None
                call.failed, call.ms = event.is_error, event.duration_ms or 0
                if not self._parent(call.id):
                    self.running = [other for other in self.running if other is not call]
                    self.add(call)
            case events.QueueUpdate():
                self.queue = event
            case events.BashUpdate(delta):
                self.shell_output = (self.shell_output + delta)[-8000:]
            case events.CompactionStart():
                self.activity = "Compacting"
            case events.CompactionEnd():
                self.activity = "" if event.reason == "manual" else "Working"
                if event.result:
                    self.turn *= event.reason != "manual"  # so that unfolding shows the summary alone
                    self.add(Compacted(str(event.result), event.result.summary))
                elif event.reason != "manual":  # else the command answers
                    self.add(Note(progress_line(event) or "", "warn"))
            case events.RetryStart():
                self.activity = "Waiting to retry"
                self.add(Note(progress_line(event) or "", "warn"))
            case events.RetryEnd(success=False):
                self._failure = self._failure or event.final_error or ""
            case events.Notice("changes", text):
                self.add(Note(text, "changes"))
            case events.Notice(text=text):
                self.add(Note(text, "warn"))

    def replay(self, history: Iterable[messages.Message]) -> None:
        """Shows saved messages as they looked when they were new."""
        for event in _events_of(history):
            self.apply(event)
        self.activity, self._failure, self.running = "", "", []

    def add(self, block: Block) -> None:
        self.finished.append(block)
        if isinstance(block, Thought | Call | Compacted):
            self.turn.append(block)

    def _stream(self, event: stream.BlockEvent) -> None:
        match event:
            case stream.TextDelta(delta=delta):
                self._end_thought()
                self.add(Prose(delta))
                self.activity, self._streamed, self._writing = "Writing", True, True
            case stream.ThinkingDelta(delta=delta):
                self._end_prose()
                self.thinking.append(delta)
                self.activity, self._streamed = "Thinking", True
            case stream.CallStart(tool_name=name):
                self._end_thought()
                self.activity = f"Preparing {name[:64]}"
            case stream.TextEnd():
                self._end_prose()

    def _end_thought(self) -> None:
        if self.thinking and (text := "".join(self.thinking).strip()):
            self.add(Thought(text))
        self.thinking = []

    def _end_prose(self) -> None:
        if self._writing:
            self.add(Prose("", last=True))
        self._writing = False

    def _message(self, message: messages.Message) -> None:
        match message:
            case messages.UserMessage(content):
                self.turn = []
                images = sum(isinstance(block, messages.Image) for block in messages.blocks_of(content))
                self.add(Said(text_of(content), images))
            case messages.AssistantMessage():
                self._reply(message)
            case messages.CustomMessage(display=True):
                self.add(Note(text_of(message.content), "quiet"))
            case messages.CompactionSummary():
                self.add(Compacted(f"Compacted the history from {message.tokens_before:,} tokens.", message.summary))
            case messages.BranchSummary(summary):
                self.add(Note(f"From another branch: {summary}", "quiet"))

    def _reply(self, reply: messages.AssistantMessage) -> None:
        for block in () if self._streamed else reply.content:
            if isinstance(block, messages.Text):
                self._stream(stream.TextDelta(0, block.text))
                self._end_prose()
            elif isinstance(block, messages.Thinking):
                self._stream(stream.ThinkingDelta(0, block.thinking))
        self._end_thought()
        self._end_prose()
        self._streamed = False
        self._failure = (reply.error_message or "The request failed.") * (reply.stop_reason == "error")
        if reply.stop_reason == "length":
            self.add(Note("The reply was cut off at the output limit.", "warn"))

    def _parent(self, call_id: str) -> Call | None:
        return next((call for call in self.running if call_id.startswith(f"{call.id}/")), None)

    def _call(self, call_id: str) -> Call | None:
        parent = self._parent(call_id)
        calls = reversed(parent.nested) if parent else self.running
        return next((call for call in calls if call.id == call_id), None)


def _events_of(history: Iterable[messages.Message]) -> Iterator[events.Event]:
    for message in history:
        if isinstance(message, messages.ToolResultMessage):
            result = ToolResult(message.content, message.details)
            yield events.ToolEnd(message.tool_call_id, message.tool_name, result, message.is_error)
        elif isinstance(message, messages.BashExecution):
            yield events.ToolStart("!", "bash", {"command": message.command})
            yield events.ToolEnd("!", "bash", ToolResult.of(message.output), bool(message.exit_code))
        else:
            yield events.MessageEnd(message)
        if isinstance(message, messages.AssistantMessage) and message.stop_reason == "aborted":
            yield events.AgentSettled(aborted=True)
        elif isinstance(message, messages.AssistantMessage) and not message.failed:
            yield from (events.ToolStart(call.id, call.name, call.arguments) for call in message.calls)
