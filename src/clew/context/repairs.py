"""What a session has learnt about one model from its refusals."""

from typing import Literal

from msgspec.structs import replace

from clew.schema.models import Model
from clew.schema.record import Record


class Repairs(Record, frozen=True):
    """They apply on the way to the wire. The journal keeps the original messages."""

    window: int | None = None
    max_output: int | None = None
    strict: bool = False
    repeats_through: int | None = None  # `strict` spares the calls of replies after this time
    reasoning_replay: Literal["always", "never"] | None = None
    unsigned_through: int | None = None  # replies up to this time go without their signed reasoning
    without_images: frozenset[str] = frozenset()  # entry ids
    withheld: frozenset[str] = frozenset()
    refused_size: int | None = None  # of the last request that passed only with content withheld

    def applied_to(self, model: Model) -> Model:
        return replace(
            model,
            context_window=min(self.window or model.context_window, model.context_window),
            max_output=min(filter(None, (self.max_output, model.max_output)), default=0),
            compat=replace(model.compat, reasoning_replay=self.reasoning_replay or model.compat.reasoning_replay),
        )


NO_REPAIRS = Repairs()
