"""Requests in OpenAI's responses protocol. Nothing is stored on the server, so each holds the whole history."""

from collections.abc import Iterator

from msgspec import Raw

from clew.providers.adapters import request
from clew.providers.adapters.history import Json, Run, encode
from clew.providers.adapters.request import present
from clew.providers.adapters.responses_reply import ResponsesDecoder
from clew.schema.messages import AssistantMessage, Block, Content, Text, Thinking, ToolCall, images_of
from clew.schema.models import Model
from clew.schema.stream import Context, StreamOptions

MIN_CAP = 16


def _messages(model: Model, run: Run) -> Iterator[Json]:
    for reply in run.replies:
        yield from _items(reply)
    for result in run.results:
        text, images = request.result_text(result), images_of(result.content)
        output = [_part(Text(text)), *map(_part, images)] if images else text
        yield {"type": "function_call_output", "call_id": result.tool_call_id.partition("|")[0], "output": output}
    if run.prompts:
        yield {"role": "user", "content": [_part(block) for block in request.prompt_blocks(run)]}


def _part(block: Content) -> Json:
    if isinstance(block, Text):
        return {"type": "input_text", "text": block.text}
    return {"type": "input_image", "image_url": request.data_url(block), "detail": "auto"}


def _items(reply: AssistantMessage) -> list[Json]:
    """A reasoning item needs the id of the item after it, and that id needs the reasoning: both go, or neither."""
    items = [item for block in reply.content if (item := _item(block))]
    kept: list[Json] = []
    for item in reversed(items):
        if item["type"] != "reasoning" or (kept and "id" in kept[-1]):
            kept.append(item)
    kept.reverse()
    return kept if any(item["type"] == "reasoning" for item in kept) else [_anonymous(item) for item in kept]


def _item(block: Block) -> Json | None:
    match block:
        case Thinking(_, signature):
            stored = request.stored_json(signature)
            # With nothing but an id, the server would look for an item that it never stored.
            whole = isinstance(stored, dict) and (stored.get("encrypted_content") or stored.get("content"))
            return stored | {"type": "reasoning"} if whole else None
        case Text(text, signature):
            stored = request.stored_json(signature)
            origin = stored if isinstance(stored, dict) else {"id": signature}
            content = [{"type": "output_text", "text": text, "annotations": []}]
            item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
            item |= present(id=origin.get("id"), phase=origin.get("phase"))
            return item if "id" in item else _anonymous(item)
        case ToolCall(joined_id, name, arguments):
            call_id, _, item_id = joined_id.partition("|")
            call = {"type": "function_call", "call_id": call_id, "name": name, "arguments": encode(arguments).decode()}
            return call | present(id=item_id.startswith("fc") and item_id)


def _anonymous(item: Json) -> Json:
    plain = {key: value for key, value in item.items() if key not in ("id", "status")}
    # Without an id a message is input, and input has no `output_text`.
    return plain | {"content": item["content"][0]["text"]} if "status" in item else plain


def _body(model: Model, context: Context, options: StreamOptions, items: list[Raw]) -> Json:
    effort = request.named_effort(model, request.effort_for(model, options))
    tools = [
        {"type": "function", "name": t.name, "description": t.description, "parameters": t.parameters, "strict": False}
        for t in request.tools_of(context)
    ]
    return {"model": model.id, "stream": True, "store": False} | present(
        prompt_cache_key=request.cache_key(model, options),
        tools=tools,
        instructions=request.system_prompt(context),
        input=items,
        max_output_tokens=options.max_output and max(options.max_output, MIN_CAP),
        reasoning=effort and present(effort=effort, summary=effort != "none" and "auto"),
        include=model.reasoning and ["reasoning.encrypted_content"],
    )


ADAPTER = request.Adapter(lambda model, key: ("/responses", request.bearer(key)), _messages, _body, ResponsesDecoder)
