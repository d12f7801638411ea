"""What the editor sends, in Clew's terms."""

from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from acp import schema

from clew.extension.api import Extension, ExtensionAPI
from clew.features import mcp
from clew.features.mcp.config import MAX_SERVERS, GivenServer
from clew.schema.failures import ClewError
from clew.schema.messages import Image

PromptBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
McpServer = schema.McpServerStdio | schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer


def read_prompt(blocks: Sequence[PromptBlock]) -> tuple[str, list[Image]]:
    """A mention stays in its sentence, as a path. Embedded files follow the words, which may be a command."""
    words, files, images = "", [], []
    for block in blocks:
        match block:
            case schema.TextContentBlock(text=text):
                words = _joined(words, text)
            case schema.ImageContentBlock():
                images.append(Image(block.data, block.mime_type))
            case schema.ResourceContentBlock(uri=uri):
                words = _joined(words, _place(uri))
            case schema.EmbeddedResourceContentBlock(resource=resource):
                words = _joined(words, _place(resource.uri))
                if isinstance(resource, schema.TextResourceContents):
                    files.append(f'<file name="{_place(resource.uri)}">\n{resource.text}\n</file>')
                elif (kind := resource.mime_type or "").startswith("image/"):
                    images.append(Image(resource.blob, kind))
                else:
                    raise ClewError(f"{resource.uri} is neither text nor an image.", "Mention its path instead.")
            case _:
                raise ClewError("Clew cannot take audio.", "Send text or images.")
    return "\n\n".join([words, *files]), images


def _joined(left: str, right: str) -> str:
    return left + " " * bool(left[-1:].strip() and right[:1].strip()) + right


def _place(uri: str) -> str:
    """A file's path, with the fragment in which editors name a selection."""
    if not uri.startswith("file:///"):
        return uri
    parts = urlsplit(uri)
    return unquote(parts.path) + f"#{parts.fragment}" * bool(parts.fragment)


def editor_servers(servers: Sequence[McpServer] | None) -> dict[str, Extension]:
    """The MCP extension, with the editor's servers added to those of its settings."""

    def install(api: ExtensionAPI) -> None:
        given = {}
        for server in servers or ():
            if config := _config(server):
                given[server.name] = config
            else:
                api.tell_user(f"The editor's MCP server {server.name} is left out: it has no command or URL.")
        mcp.install(api, given)

    if len(servers or ()) > MAX_SERVERS:
        raise ClewError(f"The editor names over {MAX_SERVERS} MCP servers.", "Switch some off.")
    return {"mcp": install} if servers else {}


def _config(server: McpServer) -> GivenServer | None:
    match server:
        case schema.McpServerStdio() if server.command:
            return GivenServer(command=server.command, args=[*server.args], env={v.name: v.value for v in server.env})
        case schema.HttpMcpServer() | schema.SseMcpServer() if server.url:
            return GivenServer(type=server.type, url=server.url, headers={h.name: h.value for h in server.headers})
    return None
