"""The way to a server, and what it can tell of a failure."""

from abc import ABC, abstractmethod

from mcp import MCPError
from mcp.client import Transport

from clew.schema.failures import ClewError, describe


class Channel(ABC):
    older: bool  # it is spoken to in the first way that the protocol had

    @abstractmethod
    def transport(self) -> Transport: ...

    @abstractmethod
    def seems_older(self, failure: ClewError) -> bool:
        """Whether that would explain why no connection came about."""

    @abstractmethod
    async def epitaph(self, error: BaseException) -> str:
        """Why the connection ended, as the rest of a sentence."""

    @property
    def current(self) -> bool:
        return True

    @property
    def last_words(self) -> str:
        return ""

    def explained(self, error: BaseException) -> ClewError:
        match error:
            case ClewError():
                return error
            case MCPError():
                cause = f"It answered: {error.message[:2000].rstrip('.')}."
                return ClewError(cause, "Check the arguments and the server's settings.")
        return ClewError(f"{describe(error)[:1000].rstrip('.')}.", "Check its settings, and that it is running.")


def root_of(error: BaseException) -> BaseException:
    return root_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
