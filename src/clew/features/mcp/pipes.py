"""The stdio transport. The SDK's own would start the program itself, and leave it running if Clew were killed."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from clew.features.mcp.channel import Channel
from clew.schema.failures import ClewError
from clew.schema.text import parse_json
from clew.workspace.shell.program import MAX_MESSAGE, Program


class Pipes(Channel):
    def __init__(self, program: Program, older: bool) -> None:
        self._program, self.older, self._overrun = program, older, False

    @property
    def current(self) -> bool:
        return self._program.current

    @property
    def last_words(self) -> str:
        return self._program.last_words

    def seems_older(self, failure: ClewError) -> bool:
        """Some servers end when their first request is not `initialize`."""
        return failure.code == "closed"

    async def epitaph(self, error: BaseException) -> str:
        return f"sent a message of over {MAX_MESSAGE >> 20} MB." if self._overrun else await self._program.epitaph()

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()

        async def read() -> None:
            with to_client, suppress(anyio.BrokenResourceError):
                while line := await self._line():
                    with suppress(ValueError):  # many a server prints a banner or its log here
                        raw = parse_json(line.decode(errors="replace"))
                        await to_client.send(
                            SessionMessage(jsonrpc_message_adapter.validate_python(raw, by_name=False))
                        )

        async def write() -> None:
            async for each in from_client:
                self._program.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

        with incoming, outgoing, from_client:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(read)
                tasks.start_soon(write)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()

    async def _line(self) -> bytes:
        try:
            return await self._program.output.readline()
        except ValueError:
            self._overrun = True
            return b""
