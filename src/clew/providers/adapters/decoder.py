"""Bytes in, events out: all that reading a reply involves, apart from the meaning of a protocol's own events."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from clew.providers.adapters.draft import Draft, Kind
from clew.providers.adapters.sse import EVENT_LIMIT, EventTooLarge, Failed, Framer
from clew.schema.failures import ErrorClass, Failure
from clew.schema.messages import NO_USAGE, AssistantMessage, Cost, StopReason, Usage
from clew.schema.models import Model
from clew.schema.record import now_ms
from clew.schema.stream import BlockEvent, Done, StreamOptions
from clew.schema.text import shorten, well_formed

BLOCK_LIMIT = 4096
LONG_PROMPT = 200_000  # tokens
OPENING = 1 << 22  # bytes kept, for an answer that is no event stream

Outcome = StopReason | Failure

FILTERED = Failure(
    ErrorClass.INVALID,
    "The provider declined to answer",
    remedy="Reword the request, or choose another model from `clew models`.",
    final=True,
    declined=True,
)
BROKEN = Failure(ErrorClass.TRANSIENT, "The provider could not finish the reply")
OVERFLOWED = Failure(ErrorClass.OVERFLOW, "The reply ran into the end of the context window")


class Decoder(ABC):
    PARSER: ClassVar[msgspec.json.Decoder[Any]]
    OUTCOMES: ClassVar[Mapping[str, Outcome]]  # the stop reasons that are not an ordinary end
    KNOWN: ClassVar[tuple[str, ...]] = ("",)  # how the types of the events that matter begin

    def __init__(self, model: Model, options: StreamOptions) -> None:
        self.model, self.options = model, options
        self.seen = 0  # events
        self.ended = False  # nothing that follows matters
        self.stop: StopReason | None = None  # set once the reply is whole
        self.failure: Failure | None = None
        self.usage = NO_USAGE
        self.response_id: str | None = None
        self.drafts: list[Draft] = []
        self._open: list[Draft] = []
        self._framer, self._opening, self._began = Framer(), b"", now_ms()

    @abstractmethod
    def take(self, event: Any, data: bytes) -> None:
        """Applies one event, given both parsed and as it came."""

    def feed(self, chunk: bytes) -> list[BlockEvent]:
        if not self.seen:
            self._opening += chunk[: OPENING - len(self._opening)]
        try:
            payloads = self._framer.feed(chunk)
        except EventTooLarge:
            payloads = []
            self.fail(Failure(ErrorClass.TRANSIENT, f"The server sent an event of over {EVENT_LIMIT >> 20} MB."))
        self.seen += len(payloads)
        parse, take = self.PARSER.decode, self.take
        for data in payloads:
            if self.ended:
                break
            if type(data) is Failed:
                self.refuse(data)
                break
            try:
                event = parse(data)
            except (ValueError, RecursionError):
                self._take_irregular(data)
            else:
                take(event, data)
        return self._events()

    def feed_end(self) -> list[BlockEvent]:
        """The connection has ended in good order, perhaps with no blank line after the last event."""
        events = self.feed(b"\n\n")
        opening = self._opening.lstrip()
        if not (self.seen or self.failure) and opening.startswith(b"{"):  # some servers answer in one piece
            self._take_irregular(opening)
        if (
            not (self.seen or self.failure or self.stop)
            and opening
            and not opening.startswith((b":", b"event:", b"data"))
        ):
            self.refuse(opening)
            if self.failure and not opening.startswith((b"{", b"[")):
                message = f"The server sent a page in place of a reply: {self.failure.message}"
                remedy = "Check the provider's base_url, and whether the network wants you to sign in."
                self.failure = Failure(ErrorClass.INVALID, message, remedy=remedy, final=True)
        return events

    @property
    def lacks_only_a_reason(self) -> bool:
        """The stream was closed as its protocol asks, with every call complete, but never said why."""
        calls = (draft for draft in self.drafts if draft.kind == "call")
        return self.ended and not (self.stop or self.failure) and not any(call.is_torn() for call in calls)

    def finish(self) -> list[BlockEvent | Done]:
        if self.stop is None:
            self.fail(Failure(ErrorClass.TRANSIENT, "The stream ended before the reply was complete."))
        stop = "error" if self.failure or self.stop is None else self.stop
        if stop == "stop" and any(draft.kind == "call" for draft in self.drafts):
            stop = "toolUse"
        for draft in self._open:
            draft.closed = not self.failure
        events, model = self._events(), self.model
        message = AssistantMessage(
            [draft.block() for draft in self.drafts],
            model.api,
            model.provider,
            model.id,
            self.usage,
            stop,
            self._began,
            error_message=str(self.failure) if self.failure else None,
            response_id=well_formed(self.response_id) if self.response_id else None,
        )
        return [*events, Done(message, self.failure)]

    def begin(self, kind: Kind) -> Draft:
        draft = Draft(kind, len(self.drafts))
        self.drafts.append(draft)
        self._open.append(draft)
        if len(self.drafts) > BLOCK_LIMIT:
            self.fail(Failure(ErrorClass.TRANSIENT, f"The reply has more than {BLOCK_LIMIT} blocks."))
        return draft

    def conclude(self, reason: str, detail: str = "") -> None:
        outcome = self.OUTCOMES.get(reason, "stop")
        if isinstance(outcome, Failure):
            self.fail(replace(outcome, message=well_formed(shorten(f"{outcome.message} ({reason}). {detail}", 2000))))
        else:
            self.stop = outcome

    def fail(self, failure: Failure) -> None:
        self.failure, self.ended = self.failure or failure, True

    def refuse(self, body: bytes) -> None:
        from clew.providers.errors import failure_from

        self.fail(failure_from(None, body.decode(errors="replace")))

    def bill(self, prompt: int, output: int, read: int, written: int, reasoning: int) -> None:
        """`prompt` includes the cached tokens, and `output` the reasoning."""
        prices = (prompt > LONG_PROMPT and self.model.long_prices) or self.model.prices
        counts = (max(prompt - read - written, 0), output, read, written)
        rates = (prices.input, prices.output, prices.cache_read, prices.cache_write)
        costs = [count * rate / 1e6 for count, rate in zip(counts, rates, strict=True)]
        self.usage = Usage(*counts, sum(counts), Cost(*costs, sum(costs)), reasoning or None)  # type: ignore[call-arg]

    def _events(self) -> list[BlockEvent]:
        events = [event for draft in self._open for event in draft.events()]
        self._open = [draft for draft in self._open if not draft.closed]
        return events

    def _take_irregular(self, data: bytes) -> None:
        """What the quick parser refuses: half a surrogate pair, bad UTF-8, a marker, or an event of another shape."""
        if not data.startswith(b"{"):
            self.ended = data.strip() == b"[DONE]"
            return
        try:
            value = json.loads(data.decode(errors="replace"), strict=False)
            if str(value.get("type", "")).startswith(self.KNOWN):
                self.take(msgspec.convert(value, self.PARSER.type, strict=False), data)
        except (ValueError, RecursionError):
            # Skipping it could leave a hole in a file that the model is writing.
            shown = shorten(data.decode(errors="replace"), 300)
            self.fail(Failure(ErrorClass.TRANSIENT, f"The server sent an event that cannot be read: {shown}"))


def tokens(usage: Any, *path: str) -> int:
    """A count in a usage report, where servers leave out or null whatever they like."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return int(usage) if isinstance(usage, int | float) and 0 < usage < 1e12 else 0
