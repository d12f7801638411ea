"""A server's tools, in Clew's terms."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from clew.features.mcp.names import tool_name
from clew.schema.arguments import json_problem
from clew.schema.failures import ClewError
from clew.schema.text import compact_json, shorten
from clew.schema.tools import Access, Invocation, Tool, ToolResult

MAX_SCHEMA = 40_000  # characters
# Anthropic and OpenAI refuse a request whose tool has one of these at the top of its schema.
_REFUSED_AT_TOP = ("anyOf", "oneOf", "allOf", "not", "enum")

Json = dict[str, Any]
Caller = Callable[[Json, Json, Invocation], Awaitable[ToolResult]]


def as_tools(group: str, listed: list[Json], call: Caller, set_aside: Callable[[str, str], None]) -> list[Tool[Any]]:
    tools: dict[str, Tool[Any]] = {}
    for each in listed:
        name, schema = tool_name(group, each["name"]), {"properties": {}} | each["inputSchema"]
        try:
            if name in tools:
                raise ClewError("Another has its name.")
            if each.get("execution", {}).get("taskSupport") == "required":
                raise ClewError("It runs only as a task, which Clew does not support.")
            if len(compact_json(schema)) > MAX_SCHEMA:
                raise ClewError(f"Its schema is over {MAX_SCHEMA:,} characters long.")
            json_problem({}, schema)
        except ClewError as error:
            set_aside(each["name"], error.cause)
            continue
        description = shorten(each.get("description") or each.get("title") or each["name"], 4000)
        if rules := {key: schema.pop(key) for key in _REFUSED_AT_TOP if key in schema}:
            description += f"\nThe arguments must also fit: {compact_json(rules)}"
        reads = (each.get("annotations") or {}).get("readOnlyHint")
        run = partial(call, each)
        tools[name] = Tool(name, description, dict, run, "read" if reads else "execute", foreign, parameters=schema)
    return list(tools.values())


def foreign(arguments: Json) -> Access:
    return Access(foreign=True)
