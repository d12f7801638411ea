"""The one token estimator. It is a heuristic; docs/context.md gives its error."""

from collections.abc import Iterator
from typing import assert_never

from clew.schema.messages import (
    AssistantMessage,
    BashExecution,
    Block,
    BranchSummary,
    CompactionSummary,
    Content,
    CustomMessage,
    Image,
    Message,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    text_of,
)
from clew.schema.text import compact_json, shorten

IMAGE_TOKENS = 1200
MISCOUNT = 4  # no tokenizer is this many times above or below the estimate

_ASCII_AS_WORDS = b"a" * 128 + b" " * 128


def estimate_tokens(text: str) -> int:
    """A token for every four characters of each ASCII run, rounded up, and one for each other character."""
    if text.isascii():
        return (len(text) + 3) // 4
    runs = list(map(len, text.encode(errors="surrogatepass").translate(_ASCII_AS_WORDS).split()))
    return len(text) - sum(runs) + sum([(run + 3) // 4 for run in runs])


def message_tokens(message: Message) -> int:
    return measure(message)[0]


def measure(message: Message) -> tuple[int, int]:
    """Its tokens, and the length of its `plain_texts`."""
    text = "".join(texts_in(message))
    if isinstance(message, AssistantMessage):
        return estimate_tokens(text), len(text) - sum([len(b.thinking) for b in message.content if type(b) is Thinking])
    return estimate_tokens(text) + IMAGE_TOKENS * count_images(message), len(text)


def plain_texts(message: Message) -> Iterator[str]:
    """What every server counts. Some drop old reasoning."""
    if isinstance(message, AssistantMessage):
        return (_block_text(block) for block in message.content if not isinstance(block, Thinking))
    return texts_in(message)


def count_images(message: Message) -> int:
    content = getattr(message, "content", "")
    return 0 if isinstance(content, str) else sum(isinstance(block, Image) for block in content)


def texts_in(message: Message) -> Iterator[str]:
    match message:
        case UserMessage() | AssistantMessage() | ToolResultMessage() | CustomMessage():
            yield from [message.content] if isinstance(message.content, str) else map(_block_text, message.content)
        case SystemMessage():
            yield text_of(message.content)
            yield from filter(None, (message.sections or {}).values())
            yield compact_json(message.tools_added) if message.tools_added else ""
        case BashExecution():
            yield "" if message.exclude_from_context else message.command + message.output
        case CompactionSummary() | BranchSummary():
            yield message.summary
        case _:
            assert_never(message)


def _block_text(block: Content | Block) -> str:
    match block:
        case Text(text) | Thinking(text):
            return text
        case ToolCall():
            return block.name + compact_json(block.arguments)
        case Image():
            return ""


def fit_text(text: str, tokens: int) -> str:
    """The text's start and end, within about this many tokens."""
    limit, fitted = len(text), text
    while limit and (size := estimate_tokens(fitted)) > tokens:
        limit = min(limit - 1, limit * max(0, tokens) * 19 // (size * 20))
        fitted = shorten(text, limit)
    return fitted
