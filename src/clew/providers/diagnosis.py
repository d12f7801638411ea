"""Why a connection failed, whether another try can help, and what the user can do."""

import pycurl  # type: ignore[import-untyped]

from clew.providers.certificates import damaged, to_verify
from clew.providers.network import Proxy, Route, proxy_for
from clew.schema.failures import ErrorClass, Failure

_SOCKS_FAILED = 97  # CURLE_PROXY, which pycurl does not name
_UNREACHABLE = (pycurl.E_COULDNT_RESOLVE_HOST, pycurl.E_COULDNT_CONNECT, pycurl.E_UNSUPPORTED_PROTOCOL)
_NOT_TLS = "wrong version number"  # OpenSSL's words for a plain answer


def diagnose(route: Route, code: int, detail: str, proxy_status: int, logins: list[str]) -> Failure:
    """`code` and `detail` are curl's. `proxy_status` and `logins` are from a proxy's own answer, if it gave one."""
    if proxy := route.proxy:
        detail = detail.replace(proxy.url, proxy.variable)
    if code == pycurl.E_SSL_CACERT_BADFILE:
        error = damaged(route.env)
        return _final(error.cause, error.remedy)
    if code == pycurl.E_PEER_FAILED_VERIFICATION:
        return _final(f"The certificate of {route} could not be verified: {detail}.", to_verify(route.env, detail))
    if "certificate required" in detail:
        return _final(f"{route} wants a client certificate, and Clew sends none.", "Use a local relay that does.")
    if proxy and proxy_status == 407:
        return _final(f"Cannot reach {route}: the proxy wants a login (HTTP 407).", _to_log_in(proxy, logins))
    if proxy and (remedy := _to_pass(proxy, code, detail, proxy_status)):
        return _final(f"Cannot reach {route}: {detail}.", remedy)
    if (code in _UNREACHABLE and not proxy) or _NOT_TLS in detail:
        remedy = "Check the provider's base_url, that its server is running, and the network."
        if not proxy and (unused := proxy_for(route.env, "http", route.host, route.port)):
            remedy = f"{unused.variable} does not count for https addresses. To use that proxy, set HTTPS_PROXY too."
        return _final(f"Cannot reach {route}: {detail}.", remedy, ErrorClass.TRANSIENT)  # for a fallback
    return Failure(ErrorClass.TRANSIENT, f"The connection to {route} failed: {detail}.")


def _final(message: str, remedy: str, kind: ErrorClass = ErrorClass.INVALID) -> Failure:
    return Failure(kind, message, remedy=remedy, final=True)


def _to_log_in(proxy: Proxy, logins: list[str]) -> str:
    if logins and "basic" not in map(str.lower, logins):
        return f"It takes {' or '.join(logins)}, and Clew sends Basic. Point {proxy.variable} at a relay such as Px."
    if "@" in proxy.url:
        return f"Correct the user name and password in {proxy.variable}."
    return f"Set {proxy.variable} to http://USER:PASSWORD@HOST:PORT."


def _to_pass(proxy: Proxy, code: int, detail: str, status: int) -> str | None:
    """None where the proxy is not at fault, or may recover."""
    if _NOT_TLS in detail and not status and proxy.url.startswith("https:"):
        return f"Begin {proxy.variable} with http://, which is the proxy's own protocol and not the server's."
    if 300 <= status < 500:
        return "Have the proxy allow this host, or list it in NO_PROXY."
    if status < 500 and code in (*_UNREACHABLE, pycurl.E_COULDNT_RESOLVE_PROXY, _SOCKS_FAILED):
        return proxy.remedy
    return None
