"""Gives the SDK's HTTP library the proxies and authorities that providers get."""

import ssl
from collections.abc import AsyncIterator, Mapping

import httpx2

from clew.providers.certificates import ssl_context, to_verify
from clew.providers.network import Proxy, Route, proxy_for
from clew.schema.failures import ClewError
from clew.workspace.shell.program import MAX_MESSAGE


class Router(httpx2.AsyncBaseTransport):
    """Chooses for each request, since a login goes to other hosts than the server's."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env, self._context = env, ssl_context(env)
        self._pools: dict[Proxy | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        scheme, host = request.url.scheme, request.url.host
        port = str(request.url.port or (443 if scheme == "https" else 80))
        route = Route(scheme, host, port, proxy_for(self._env, scheme, host, port), self._env)
        try:
            response = await self._pool(route.proxy).handle_async_request(request)
        except (httpx2.ConnectError, httpx2.ProxyError, ssl.SSLCertVerificationError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                cause = f"The certificate of {route} could not be verified: {error}."
                raise ClewError(cause, to_verify(self._env, str(error))) from None
            if route.proxy:
                raise ClewError(f"Cannot reach {route}: {error}.", route.proxy.remedy) from None
            raise
        if "text/event-stream" not in response.headers.get("content-type", ""):  # whose events the SDK bounds
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _Bounded(response.stream)
        return response

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()

    def _pool(self, proxy: Proxy | None) -> httpx2.AsyncHTTPTransport:
        if proxy not in self._pools:
            via = self._via(proxy) if proxy else None
            self._pools[proxy] = httpx2.AsyncHTTPTransport(verify=self._context or True, trust_env=False, proxy=via)
        return self._pools[proxy]

    def _via(self, proxy: Proxy) -> httpx2.Proxy:
        try:
            return httpx2.Proxy(proxy.url, ssl_context=self._context if proxy.url.startswith("https:") else None)
        except (ValueError, httpx2.InvalidURL):  # whose words could quote the password
            raise ClewError(f"{proxy.variable} names no HTTP, HTTPS or SOCKS 5 proxy.", proxy.remedy) from None


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for part in self._body:
            if (size := size + len(part)) > MAX_MESSAGE:
                raise ClewError(f"It sent a message of over {MAX_MESSAGE >> 20} MB.", "Ask it for less.")
            yield part

    async def aclose(self) -> None:
        await self._body.aclose()
