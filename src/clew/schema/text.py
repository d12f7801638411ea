"""Text made fit for a request, the journal or a terminal."""

import json
import re
from typing import Any

import msgspec

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def well_formed(text: str) -> str:
    """Joins the halves of surrogate pairs and replaces lone ones, which no encoder or provider accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def well_formed_json(value: Any) -> Any:
    """Applies `well_formed` to every string in a JSON value."""
    match value:
        case str():
            return well_formed(value)
        case list() | tuple():
            return [well_formed_json(item) for item in value]
        case dict():
            return {well_formed_json(key): well_formed_json(item) for key, item in value.items()}
    return value


def parse_json(data: bytes | str) -> Any:
    """Parses JSON as JavaScript writes it, lone surrogates included. Raises ValueError on anything else."""
    try:
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):
            return well_formed_json(json.loads(data, strict=False))
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def compact_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def printable(text: str) -> str:
    """Shows control characters as escapes, so that text from a model, tool or file cannot drive a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shorten(text: str, limit: int) -> str:
    """Keeps the start and the end of a long text, and says how much is left out between them."""
    if len(text) <= limit:
        return text
    tail = limit // 4
    return f"{text[: limit - tail]}\n[{len(text) - limit} characters left out]\n{text[len(text) - tail :]}"
