"""The end of a branch as it happened, for interfaces to show. A compaction stands in its place and hides nothing."""

from itertools import islice

from clew.context.projection import message_of
from clew.journal.journal import Journal
from clew.schema.entries import Compaction, Entry
from clew.schema.messages import CompactionSummary, Message, SystemMessage, UserMessage


def recent_messages(journal: Journal, most: int) -> tuple[list[Message], bool]:
    """Also whether there are earlier ones. If so, these begin with a prompt where they hold one."""
    messages = list(islice(filter(None, map(_shown, journal.walk())), most + 1))[::-1]
    if len(messages) <= most:
        return messages, False
    return messages[next((n for n, each in enumerate(messages) if n and isinstance(each, UserMessage)), 1) :], True


def _shown(entry: Entry) -> Message | None:
    if isinstance(entry, Compaction):
        return CompactionSummary(entry.summary, entry.tokens_before, entry.ms)
    return None if isinstance(message := message_of(entry), SystemMessage) else message
