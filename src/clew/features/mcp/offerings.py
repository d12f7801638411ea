"""What a server has besides tools: resources for the model to read, and prompts for the user to send."""

from contextlib import suppress
from typing import TYPE_CHECKING

from clew.features.mcp.results import as_content, as_result
from clew.features.mcp.tools import Json
from clew.schema.failures import ClewError
from clew.schema.messages import Text
from clew.schema.tools import ToolResult

if TYPE_CHECKING:
    from clew.features.mcp.link import Link

# It is offered as if the server had listed it, so that rules and the choice of tools cover it.
RESOURCES: Json = {
    "name": "resources",
    "description": "Read the server's resource at uri. With no uri, list them.",
    "inputSchema": {"type": "object", "properties": {"uri": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}


async def resources(link: "Link", uri: str | None) -> ToolResult:
    if uri:
        return as_result({"content": (await link.answer(link.client.read_resource(uri)))["contents"]})
    found = await link.listed("resources")
    with suppress(ClewError):  # many a server has no such method
        found += await link.listed("resource_templates")
    return as_result({"content": found}) if found else ToolResult.of("It lists no resources.")


async def prompts(link: "Link") -> list[Json]:
    return await link.listed("prompts") if link.client.server_capabilities.prompts else []


def usage(prompt: Json) -> str:
    words = (each["name"] if each.get("required") else f"[{each['name']}]" for each in prompt.get("arguments", ()))
    return " ".join([prompt["name"], *words])


async def prompt_text(link: "Link", name: str, words: list[str]) -> str:
    """The words fill its arguments in order, and the last takes the rest."""
    known = {each["name"]: each for each in await prompts(link)}
    if name not in known:
        remedy = f"It has: {', '.join(map(usage, known.values())) or 'none'}."
        raise ClewError(f"It has no prompt named {name!r}.", remedy, code="not_found")
    wanted = known[name].get("arguments", [])
    if words[len(wanted) :]:
        words = [*words[: len(wanted) - 1], " ".join(words[len(wanted) - 1 :])]
    if (words and not wanted) or any(each.get("required") for each in wanted[len(words) :]):
        raise ClewError("The words do not fit its prompt.", f"Give: {usage(known[name])}")
    arguments = {each["name"]: word for each, word in zip(wanted, words, strict=False) if word}
    messages = (await link.answer(link.client.get_prompt(name, arguments)))["messages"]
    blocks = (as_content(message["content"]) for message in messages)
    return "\n\n".join(block.text if isinstance(block, Text) else "[An image is left out.]" for block in blocks)
