"""A model: where it is served, what it can take and what it costs."""

from typing import Literal, Protocol, get_args

from msgspec import Struct

from clew.schema.compat import Compat

Api = Literal["openai-completions", "anthropic-messages", "openai-responses", "google-generative-ai"]
ThinkingLevel = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]
THINKING_LEVELS: tuple[ThinkingLevel, ...] = get_args(ThinkingLevel)


class Prices(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars per million tokens."""

    input: float = 0
    output: float = 0
    cache_read: float = 0
    cache_write: float = 0


class ImageLimits(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults pass at every hosted vendor."""

    side: int = 2000  # pixels
    bytes: int = 4608 * 1024  # of base64


class Model(Struct, frozen=True):
    provider: str
    id: str
    api: Api
    base_url: str
    context_window: int = 128_000
    max_output: int = 0  # 0 where it is unknown
    reasoning: bool = False
    images: bool = False
    prices: Prices = Prices()
    long_prices: Prices | None = None  # for a prompt of more than 200,000 tokens
    image_limits: ImageLimits = ImageLimits()
    compat: Compat = Compat()

    @property
    def name(self) -> str:
        return f"{self.provider}/{self.id}"

    @property
    def has_prices(self) -> bool:
        """Without them, a limit in dollars is never reached."""
        return self.prices != Prices()


class ModelSource(Protocol):
    async def resolve(self, name: str) -> Model: ...

    async def available(self) -> list[Model]: ...

    def is_usable(self, provider: str) -> bool: ...
