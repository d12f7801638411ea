"""The end of a branch as it happened, for interfaces to show. A compaction stands in its place and hides nothing."""

from itertools import islice

from clew.context.projection import shown_message
from clew.journal.journal import Journal
from clew.schema.messages import Message, SystemMessage, UserMessage


def recent_messages(journal: Journal, most: int) -> tuple[list[Message], bool]:
    """Also whether there are earlier ones. If so, these begin with a prompt where they hold one."""
    shown = (each for each in map(shown_message, journal.walk()) if each and not isinstance(each, SystemMessage))
    messages = list[Message](islice(shown, most + 1))[::-1]
    if len(messages) <= most:
        return messages, False
    return messages[next((n for n, each in enumerate(messages) if n and isinstance(each, UserMessage)), 1) :], True
