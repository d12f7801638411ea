"""A server reached over HTTP, and the OAuth login to it."""

import asyncio
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp import Client
from mcp.client.oauth import AuthorizationRequiredError, Challenge, FileOAuthStore, OAuthApp, authorize_in_browser
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from clew.extension.api import ExtensionAPI
from clew.features.mcp.config import ServerConfig, expanded
from clew.features.mcp.routing import Router
from clew.schema.failures import ClewError
from clew.workspace.sandbox.programs import own_environment

_CONNECT_SECONDS = 30


class Remote:
    def __init__(self, api: ExtensionAPI, config: ServerConfig) -> None:
        self._api, self._sse, self._url = api, config.type == "sse", expanded(config.url, api.env)
        self._headers = {name.lower(): expanded(value, api.env).strip() for name, value in config.headers.items()}
        if variable := config.bearer_token_env_var:
            self._headers["authorization"] = f"Bearer {expanded(f'${{{variable}}}', api.env).strip()}"
        if not self._url.startswith(("http://", "https://")):
            raise ClewError("Its url is not an http(s) address.", "Correct its settings.")
        for name, value in self._headers.items():
            if not (value.isascii() and value.isprintable()):  # the library's complaint would quote the key
                raise ClewError(f"Its header {name} has a character that HTTP forbids.", "Correct its settings.")
        store = FileOAuthStore(api.home / "mcp", encryption_key=None)
        self._auth = OAuthApp("Clew", store=store, http_client_factory=self._http).auth(self._url, user_id="local")

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        auth = None if "authorization" in self._headers else self._auth
        if self._sse:
            async with sse_client(self._url, self._headers, httpx_client_factory=self._http, auth=auth) as streams:
                yield streams
        else:
            async with (
                self._http(self._headers, auth=auth) as http,
                streamable_http_client(self._url, http_client=http) as streams,
            ):
                yield streams

    async def login(self, challenge: Challenge | None) -> None:
        """Only on the user's command: no tool call opens a browser. A challenge says where, and for which scopes."""
        await authorize_in_browser(self._auth, challenge or await self._challenge(), open_url=self._open)

    async def logout(self) -> None:
        await self._auth.delete_tokens()

    async def _challenge(self) -> Challenge | None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS), Client(self.transport()):
                return None
        except AuthorizationRequiredError as refusal:
            return refusal.challenge

    async def _open(self, url: str) -> None:
        self._api.tell_user(f"To log in, open {url} in a browser on this machine.")
        await self._api.session.listeners.flush()
        # In a process of its own, since it looks for a browser on the PATH.
        command, nowhere = [sys.executable, "-I", "-m", "webbrowser", "--", url], subprocess.DEVNULL
        env = own_environment(self._api.env)
        opener = subprocess.Popen(command, cwd="/", env=env, stdin=nowhere, stdout=nowhere, stderr=nowhere)
        threading.Thread(target=opener.wait, daemon=True).start()  # some block until they close

    def _http(self, headers: Any = None, timeout: Any = None, auth: Any = None) -> httpx2.AsyncClient:
        """With the proxy and authorities that providers get. Calls have their own time limit."""
        return httpx2.AsyncClient(
            headers=headers,
            auth=auth,
            timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None),
            transport=Router(self._api.env),
            trust_env=False,
        )
