"""Requests in Google's generateContent protocol."""

from collections.abc import Iterator
from urllib.parse import quote

from msgspec import Raw

from clew.providers.adapters import request
from clew.providers.adapters.google_reply import GoogleDecoder
from clew.providers.adapters.history import Json, Run
from clew.providers.adapters.request import present
from clew.schema.messages import Block, Image, Text, Thinking, ToolCall, ToolResultMessage, images_of
from clew.schema.models import Model
from clew.schema.stream import Context, StreamOptions


def _route(model: Model, key: str) -> tuple[str, dict[str, str]]:
    name = quote(model.id.removeprefix("models/"), safe="")
    return f"/models/{name}:streamGenerateContent?alt=sse", {"x-goog-api-key": key} if key else {}


def _messages(model: Model, run: Run) -> Iterator[Json]:
    signed = model.compat.signed_calls
    if run.replies:
        blocks = [block for reply in run.replies for block in reply.content]
        # An unsigned thought is only a summary, which the model has no use for.
        parts = [_part(b, signed) for b in blocks if not isinstance(b, Thinking) or b.thinking_signature]
        if signed and (first_call := next((part for part in parts if "functionCall" in part), None)):
            first_call.setdefault("thoughtSignature", request.STAND_IN_SIGNATURE)
        yield {"role": "model", "parts": parts}
    if run.results:
        yield {"role": "user", "parts": [_response(result, signed) for result in run.results]}
    # A turn of its own, since text after the responses is refused.
    if content := ([] if signed else request.displaced_images(run)) + request.prompt_blocks(run):
        yield {"role": "user", "parts": [_part(block) for block in content]}


def _part(block: Block | Image, with_id: bool = False) -> Json:
    match block:
        case Text(text, signature):
            return {"text": text} | present(thoughtSignature=signature)
        case Image(data, mime_type):
            return {"inlineData": {"mimeType": mime_type, "data": data}}
        case Thinking(thinking, signature):
            return {"text": thinking, "thought": True, "thoughtSignature": signature}
        case ToolCall(call_id, name, arguments, signature):
            call = present(id=with_id and call_id) | {"name": name, "args": arguments}
            return present(functionCall=call, thoughtSignature=signature)


def _response(result: ToolResultMessage, signed: bool) -> Json:
    response = present(
        id=signed and result.tool_call_id,
        name=result.tool_name,
        response={"error" if result.is_error else "output": request.result_text(result)},
        parts=signed and [_part(image) for image in images_of(result.content)],
    )
    return {"functionResponse": response}


def _thinking(model: Model, options: StreamOptions) -> Json:
    if (effort := request.effort_for(model, options)) is None:
        return {}
    shown = present(includeThoughts=options.thinking != "off")
    if model.compat.thinking_format == "adaptive" and effort != "none":
        return shown | {"thinkingLevel": effort.upper()}
    # 512 is the least that every model takes, short of none.
    budget = request.budget_for(effort, options.max_output)
    return shown | {"thinkingBudget": budget and max(budget, 512)}


def _body(model: Model, context: Context, options: StreamOptions, contents: list[Raw]) -> Json:
    system = request.system_prompt(context)
    functions = [
        {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters}
        for tool in request.tools_of(context)
    ]
    return present(
        tools=functions and [{"functionDeclarations": functions}],
        systemInstruction=system and {"parts": [{"text": system}]},
        contents=contents,
        generationConfig=present(maxOutputTokens=options.max_output, thinkingConfig=_thinking(model, options)),
    )


ADAPTER = request.Adapter(_route, _messages, _body, GoogleDecoder)
