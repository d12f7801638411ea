"""One connection, through the official SDK. Every failure leaves here as a ClewError."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Literal, TypeVar

from mcp import Client, types
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError

from clew.features.mcp.channel import Channel, root_of
from clew.features.mcp.config import ServerConfig
from clew.features.mcp.results import as_result
from clew.features.mcp.tools import Json
from clew.schema.failures import ClewError
from clew.schema.tools import Invocation, ToolResult

MAX_LISTED = 2000
_CLOSE_SECONDS, _LISTEN_AGAIN_SECONDS = 2, 5

T = TypeVar("T")

for _logger in ("mcp", "client"):  # with no handler, Python would print the SDK's tracebacks over the interface
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class Link:
    def __init__(self, channel: Channel, config: ServerConfig, set_aside: Callable[[str, str], None]) -> None:
        self.channel, self.tools_changed = channel, True
        self._config, self._set_aside = config, set_aside
        self.client = Client(
            channel.transport(),
            mode="legacy" if channel.older else "auto",
            client_info=types.Implementation(name="clew", version=version("clew-agent")),
            message_handler=self._hear,
            middleware=[self._sift],
            validate_tool_results=False,  # by then the tool has acted, and the model should see what it said
        )
        self._up, self._closing = asyncio.Event(), asyncio.Event()
        self._owner = asyncio.create_task(self._own())

    @property
    def alive(self) -> bool:
        return self._up.is_set() and self.channel.current and not (self._owner.done() or self._closing.is_set())

    async def connected(self) -> None:
        await self._within(self._up.wait(), "startupTimeoutMs", self._config.startup_timeout_ms)

    async def list_tools(self) -> list[Json]:
        self.tools_changed = False
        try:
            return await self.listed("tools") if self.client.server_capabilities.tools else []
        except BaseException:
            self.tools_changed = True
            raise

    async def listed(self, kind: Literal["tools", "prompts", "resources", "resource_templates"]) -> list[Json]:
        """Of resources, which may be countless, only the first pages."""

        async def pages() -> list[Json]:
            items: list[Json] = []
            cursors: list[str | None] = [None]
            while len(items) <= MAX_LISTED:
                page = await getattr(self.client, f"list_{kind}")(cursor=cursors[-1])
                new = [_json(item) for item in getattr(page, kind)]
                # An empty cursor counts as one, yet some servers end their list with it, and then begin again.
                items += new if cursors[-1] or new != items[: len(new)] else []
                if page.next_cursor in cursors:
                    break
                cursors.append(page.next_cursor)
            if kind == "tools" and len(items) > MAX_LISTED:
                raise ClewError(f"It lists over {MAX_LISTED:,} tools.", "Set it up to offer fewer.")
            return items

        return await self._within(pages(), "startupTimeoutMs", self._config.startup_timeout_ms)

    async def call(self, tool: str, arguments: Json, call: Invocation) -> ToolResult:
        async def progress(progress: float, total: float | None, message: str | None) -> None:
            call.report(ToolResult.of(message or f"{progress:g} of {f'{total:g}' if total else '?'}"))

        return as_result(await self.answer(self.client.call_tool(tool, arguments, progress_callback=progress)))

    async def answer(self, request: Awaitable[types.Result]) -> Json:
        """To a request of `client`'s."""
        return _json(await self._within(request, "toolTimeoutMs", self._config.tool_timeout_ms))

    async def close(self) -> None:
        self._closing.set()
        if self._up.is_set():
            await asyncio.wait([self._owner], timeout=_CLOSE_SECONDS)
        self._owner.cancel()
        await asyncio.wait([self._owner], timeout=_CLOSE_SECONDS)

    async def _own(self) -> Exception | None:
        """The SDK's task groups have to be entered and left by one task, and their failure must stay in it."""
        try:
            async with self.client, asyncio.TaskGroup() as tasks:
                listening = tasks.create_task(self._listen())
                self._up.set()
                await self._closing.wait()
                listening.cancel()
        except Exception as error:
            return error
        except asyncio.CancelledError:  # by `close`; a call that is still waiting gets an error, not a cancellation
            pass
        return None

    async def _listen(self) -> None:
        """Since 2026 a server tells of changes only when asked. An older one refuses this, and tells `_hear`."""
        with suppress(Exception):
            missed = False
            while (tools := self.client.server_capabilities.tools) and tools.list_changed:
                with suppress(SubscriptionLost):  # as when a gateway ends an idle stream
                    async with self.client.listen(tools_list_changed=True) as changes:
                        self.tools_changed |= missed
                        async for _ in changes:
                            self.tools_changed = True
                self.tools_changed = missed = True
                await asyncio.sleep(_LISTEN_AGAIN_SECONDS)

    async def _hear(self, message: object) -> None:
        self.tools_changed |= isinstance(message, types.ToolListChangedNotification)

    async def _sift(self, message: Any, call_next: Callable[[Any], Awaitable[Json]]) -> Json:
        """The SDK would refuse a whole listing over one malformed tool."""
        result = await call_next(message)
        if message.method == "tools/list":
            result["tools"] = [tool for tool in result["tools"] if self._is_sound(tool)]
        return result

    def _is_sound(self, tool: Json) -> bool:
        tool.pop("outputSchema", None)
        with suppress(ValueError, AttributeError):
            # For a tool with no arguments, servers send an empty schema, or null for its empty parts.
            given = {key: value for key, value in (tool.get("inputSchema") or {}).items() if value is not None}
            tool["inputSchema"] = {"type": "object"} | given
            if types.Tool.model_validate(tool).input_schema["type"] == "object":
                return True
        self._set_aside(str(tool.get("name")), "It is malformed, or its schema is not that of an object.")
        return False

    async def _within(self, work: Awaitable[T], setting: str, milliseconds: float) -> T:
        task, seconds = asyncio.ensure_future(work), milliseconds / 1000
        try:
            await asyncio.wait([task, self._owner], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            late = task.cancel()
        if not late and not task.exception():
            return task.result()
        if late and not self._owner.done():
            self._closing.set()  # it may be stuck for good
            cause = f"It gave no answer in {seconds:g} seconds.{self.channel.last_words}"
            raise ClewError(cause, f"The user can raise its {setting}.")
        error = root_of((self._owner.result() if late else task.exception()) or EOFError())
        if isinstance(error, ConnectionClosedError | EOFError):
            self._closing.set()
            remedy = "The next call tries it anew. Check first whether this one took effect."
            raise ClewError(f"It {await self.channel.epitaph(error)}", remedy, code="closed")
        if (failure := self.channel.explained(error)).code == "expired":
            self._closing.set()
        raise failure


def _json(model: Any) -> Json:
    return dict(model.model_dump(mode="json", by_alias=True, exclude_none=True))
