"""One warm language server, and what it has been told of the files."""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from clew.features.lsp.connection import Connection
from clew.features.lsp.documents import Document, Json, Stamp, path_of, stamp_of
from clew.features.lsp.settings import ServerSettings
from clew.schema.failures import ClewError
from clew.workspace.shell.program import Program

_CAPABILITIES = {
    "window": {"workDoneProgress": True},
    "workspace": {
        "configuration": True,
        "workspaceFolders": True,
        "didChangeWatchedFiles": {"dynamicRegistration": True},
        "workspaceEdit": {"documentChanges": True},
    },
    "textDocument": {
        "hover": {"contentFormat": ["markdown", "plaintext"]},
        "documentSymbol": {"hierarchicalDocumentSymbolSupport": True},
        "synchronization": {"didSave": True},
        # Without the second, clangd puts line numbers into its messages, and an old problem that moves looks new.
        "publishDiagnostics": {"versionSupport": True, "relatedInformation": True},
        "diagnostic": {},
    },
}
_ACKNOWLEDGED = (
    "client/registerCapability",
    "client/unregisterCapability",
    "window/workDoneProgress/create",
    "window/showMessageRequest",
)
_PROJECT_FILES = (".toml", ".json", ".mod", ".work", ".cfg")
_CREATED, _CHANGED, _DELETED = 1, 2, 3
_MAX_OPENED = 50  # of the files that changed at once
_INDEXING_SECONDS, _LOADING_SECONDS = 10, 5
TSSERVER = "typescript.tsserverRequest"


class Server:
    def __init__(self, name: str, settings: ServerSettings, program: Program, root: Path, timeout: float) -> None:
        self.name, self.settings = name, settings
        self.watched = (*settings.extensions, *_PROJECT_FILES)
        self.capabilities: Json = {}
        self.published: dict[Path | None, list[Json]] = {}  # since the file last changed
        self.open_documents: dict[Path, Document] = {}
        self.connection = Connection(name, program, timeout, self._handle)
        self._folder = {"uri": root.as_uri(), "name": root.name}
        self._versions: dict[Path | None, int] = {}
        self._numbers = itertools.count(1)
        self._outdated: set[Path] = set()  # another file has changed since these were sent
        self._files: Mapping[str, Stamp] | None = None
        self._working: set[str | int] = set()
        self._news = asyncio.Event()

    @property
    def indexing(self) -> bool:
        return bool(self._working)

    @property
    def pushes(self) -> bool:
        """Whether its diagnostics can only be waited for."""
        commands = (self.capabilities.get("executeCommandProvider") or {}).get("commands", ())
        return not self.capabilities.get("diagnosticProvider") and TSSERVER not in commands

    def watches(self, path: Path) -> bool:
        return str(path) in (self._files or ())

    async def initialize(self, first: Path) -> None:
        params = {
            "processId": None,  # the sandbox has its own process numbers, and a server would take Clew for dead
            "clientInfo": {"name": "clew"},
            "rootUri": self._folder["uri"],
            "workspaceFolders": [self._folder],
            "capabilities": _CAPABILITIES,
            "initializationOptions": self.settings.options,
        }
        self.capabilities = (await self.connection.request("initialize", params))["capabilities"]
        self.connection.notify("initialized", {})
        if self.settings.settings:  # some never ask for them
            self.connection.notify("workspace/didChangeConfiguration", {"settings": self.settings.settings})
        self.open(first)  # some load no project until a file of it is open
        if self.pushes:  # pyright answers from a half-found project, and its first report is the only sign of the end
            await self.until(lambda: first in self.published, _LOADING_SECONDS)

    async def ask(self, method: str, params: Json) -> Any:
        """An answer given while the server indexes may be partial, so the question is then put again."""
        answer = await self.connection.request(method, params)
        if self.indexing and await self.until(lambda: not self.indexing, _INDEXING_SECONDS):
            return await self.connection.request(method, params)
        return answer

    async def until(self, ready: Callable[[], bool], seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not ready():
                    self._news.clear()
                    await self._news.wait()
        return ready()

    def open(self, path: Path) -> Document:
        """The file as it is on disk now, which is what the server then has."""
        old = self.open_documents.get(path)
        if old and old.stamp == stamp_of(path):
            return old
        new = self.open_documents[path] = Document(path)
        if old and old.text == new.text:
            return new
        if old:
            self._outdated.update(self.open_documents)
            self._change(new)
            self._save(new)
        else:
            item = {"languageId": self.settings.language_of(path.suffix), "text": new.for_server}
            self.connection.notify("textDocument/didOpen", {"textDocument": self._next_version(path) | item})
        return new

    def recheck(self, document: Document) -> None:
        """A change elsewhere may void what was published of this file, and only its own change brings a sure report."""
        if document.path in self._outdated:
            self._change(document, forceRebuild=True)  # or clangd would see the same text, and keep silent

    def _change(self, document: Document, **more: bool) -> None:
        change = {"textDocument": self._next_version(document.path), "contentChanges": [{"text": document.for_server}]}
        self.connection.notify("textDocument/didChange", change | more)

    def _save(self, document: Document) -> None:
        sync = self.capabilities.get("textDocumentSync")
        if (save := sync.get("save") if isinstance(sync, dict) else sync) or save == {}:
            text = {"text": document.for_server} if isinstance(save, dict) and save.get("includeText") else {}
            self.connection.notify("textDocument/didSave", document.id | text)

    def _next_version(self, path: Path) -> Json:
        self._versions[path] = next(self._numbers)
        self._outdated.discard(path)
        self.published.pop(path, None)
        return {"uri": path.as_uri(), "version": self._versions[path]}

    def sync(self, files: Mapping[str, Stamp]) -> None:
        """Tells it what has changed, whoever changed it. `files` are the workspace's that it watches."""
        before, self._files = files if self._files is None else self._files, files
        changes = {name: _DELETED for name in before if name not in files}
        changes |= {n: _CHANGED if n in before else _CREATED for n, stamp in files.items() if stamp != before.get(n)}
        if changes:
            events = [{"uri": Path(name).as_uri(), "type": kind} for name, kind in changes.items()]
            self.connection.notify("workspace/didChangeWatchedFiles", {"changes": events})
            self._outdated.update(self.open_documents)
        # A server that watches the disk by itself may not have noticed yet.
        changed = [path for path in map(Path, changes) if path.suffix in self.settings.extensions][:_MAX_OPENED]
        for path in {*self.open_documents, *changed}:
            try:
                self.open(path)
            except ClewError:
                if gone := self.open_documents.pop(path, None):
                    self.connection.notify("textDocument/didClose", gone.id)

    def _handle(self, method: str, params: Any) -> Any:
        self._news.set()
        match method:
            case "workspace/configuration":
                return [self._section(item.get("section")) for item in params["items"]]
            case "workspace/workspaceFolders":
                return [self._folder]
            case "workspace/applyEdit":
                return {"applied": False}
            case "textDocument/publishDiagnostics":
                path = path_of(params["uri"])
                if params.get("version") in (None, self._versions.get(path)):
                    self.published[path] = params["diagnostics"]
            case "$/progress" if params["value"].get("kind") == "begin":
                self._working.add(params["token"])
            case "$/progress" if params["value"].get("kind") == "end":
                self._working.discard(params["token"])
            case _ if method not in _ACKNOWLEDGED:
                return NotImplemented
        return None

    def _section(self, name: str | None) -> Any:
        value: Any = self.settings.settings
        for key in name.split(".") if name else ():
            value = value.get(key) if isinstance(value, dict) else None
        return value
