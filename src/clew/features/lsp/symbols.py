"""From a symbol's name to its place."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct

from clew.features.lsp.documents import Document, Json, locations, path_of
from clew.features.lsp.server import Server

_KINDS = """symbol file module namespace package class method property field constructor enum interface function
    variable constant string number boolean array object key null member struct event operator type-parameter"""
_MAX_TRIES = 20


class Symbol(Struct, frozen=True):
    names: tuple[str, ...]  # those of its containers, and its own
    kind: str
    path: Path | None
    start: Json  # at its name, or before

    def is_called(self, name: str) -> bool:
        wanted = parts(name)
        return parts(".".join(self.names))[-len(wanted) :] == wanted

    def offset(self, document: Document) -> int:
        start = document.offset(self.start)
        return next(document.occurrences(parts(self.names[-1])[-1], start), start)


def parts(name: str) -> list[str]:
    """Of `Class.method`, `Type::method` or `(*Type).Method`."""
    return re.findall(r"[\w$#]+", name) or [name]


async def outline(server: Server, document: Document) -> list[Symbol]:
    answer = await server.ask("textDocument/documentSymbol", document.id)
    return sorted(_flattened(answer, (), document.path), key=lambda symbol: document.offset(symbol.start))


async def search(server: Server, name: str) -> list[Symbol]:
    """Servers match loosely."""
    return list(_flattened(await server.ask("workspace/symbol", {"query": parts(name)[-1]}), (), None))


async def declarations(server: Server, document: Document, name: str) -> list[int]:
    """Overloads count once, and a name in full beats one that is only the end of another."""
    found = [symbol for symbol in await outline(server, document) if symbol.is_called(name)]
    exact = [symbol for symbol in found if len(symbol.names) == len(parts(name))]
    return sorted({symbol.names: symbol.offset(document) for symbol in reversed(exact or found)}.values())


async def uses(server: Server, document: Document, name: str) -> list[int]:
    """For a name that the outline lacks, such as an import or a local: one mention of each thing that it stands for."""
    meanings: dict[str, int] = {}
    for start in islice(document.occurrences(name), _MAX_TRIES):
        offset = start + name.rindex(parts(name)[-1])
        if targets := locations(await server.ask("textDocument/definition", document.at(offset))):
            meanings.setdefault(str(targets[0]), offset)
    return list(meanings.values())


def _flattened(items: list[Json] | None, within: tuple[str, ...], path: Path | None) -> Iterator[Symbol]:
    kinds = dict(enumerate(_KINDS.split()))
    for item in items or ():
        kind = kinds.get(item["kind"], "symbol")
        if location := item.get("location"):
            names = tuple(filter(None, (item.get("containerName"), item["name"])))
            yield Symbol(names, kind, path_of(location["uri"]), location["range"]["start"])
        else:
            names = (*within, item["name"])
            yield Symbol(names, kind, path, item["selectionRange"]["start"])
            if children := item.get("children"):
                yield from _flattened(children, names, path)
