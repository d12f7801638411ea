"""A branch as a stream of things to show, the same for every format."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from clew.context.projection import shown_message
from clew.journal.journal import Journal
from clew.schema.messages import (
    AssistantMessage,
    BashExecution,
    BranchSummary,
    CompactionSummary,
    CustomMessage,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    blocks_of,
    text_of,
)
from clew.schema.text import compact_json

# Parsing Markdown takes about a second for this many characters. Older replies are shown as they were written.
FORMATTED = 500_000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Part(Struct, frozen=True):
    role: Literal["user", "assistant", "aside", "error"]  # an aside is folded away
    title: str
    body: str
    form: Literal["markdown", "text", "code", "diff", "image"]  # an image's body is a data URL


def parts_of(journal: Journal) -> Iterator[Part]:
    """The journal is read backwards for the ids and then forwards, so that one entry is in memory at a time."""
    plan, room = [], FORMATTED
    for entry in journal.walk("message", "custom_message", "compaction", "branch_summary"):
        message = shown_message(entry)
        size = len(message.text) if isinstance(message, AssistantMessage) else len(getattr(message, "summary", ""))
        plan.append((entry.id, size <= room))
        room -= size if size <= room else 0
    for entry_id, formatted in reversed(plan):
        yield from _parts(shown_message(journal.get(entry_id)), "markdown" if formatted else "text")


def _parts(message: Message | None, prose: Literal["markdown", "text"]) -> Iterator[Part]:
    match message:
        case UserMessage(content):
            yield Part("user", "You", text_of(content), "text")
        case AssistantMessage():
            for block in message.content:
                match block:
                    case Text(text) if text.strip():
                        yield Part("assistant", message.model or "Assistant", text, prose)
                    case Thinking(thinking) if thinking.strip():
                        yield Part("aside", "Thinking", thinking, "text")
                    case ToolCall():
                        yield _call(block)
            if message.failed:
                yield Part("error", "The reply failed", message.error_message or message.stop_reason, "text")
        case ToolResultMessage(tool_name=name, details={"diff": str(diff)}):
            yield Part("aside", f"Result of {name}", diff, "diff")
        case ToolResultMessage(tool_name=name, is_error=True):
            yield Part("error", f"{name} failed", text_of(message.content), "code")
        case ToolResultMessage(tool_name=name):
            yield Part("aside", f"Result of {name}", text_of(message.content), "code")
        case BashExecution():
            yield Part("user", "You ran", f"$ {message.command}\n{message.output}", "code")
        case CustomMessage(display=True):
            yield Part("aside", message.custom_type, text_of(message.content), "text")
        case CompactionSummary(summary):
            yield Part("aside", "The model's summary of the history so far", summary, prose)
        case BranchSummary(summary):
            yield Part("aside", "Summary of another branch", summary, prose)
    if isinstance(message, UserMessage | ToolResultMessage):
        for image in blocks_of(message.content):
            if isinstance(image, Image) and image.mime_type in _IMAGE_TYPES:
                yield Part("aside", "Image", f"data:{image.mime_type};base64,{image.data}", "image")


def _call(call: ToolCall) -> Part:
    """Strings are shown with their line ends, since they are mostly code."""
    lines = [
        f"{name}: {value if isinstance(value, str) else compact_json(value)}" for name, value in call.arguments.items()
    ]
    gist = next((value for value in call.arguments.values() if isinstance(value, str)), "")
    return Part("aside", f"{call.name} {gist[:100]}", "\n".join(lines), "code")
