"""Decides who may see the pages, and tells the browser what a page may do.

Without a token, only this machine can connect. A web page from elsewhere could still reach the server through
its visitor's browser: by a name of its own that it points at 127.0.0.1, or by embedding our addresses. The
`Host` header shows the first, and `Sec-Fetch-Site` the second.
"""

import hmac
import ipaddress
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

# Plotly styles its charts inline. No rule allows another origin, or a script that a page holds.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",  # so that the browser keeps no row that is erased later
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    """Return whether a name or an address can only mean this machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    """With a token, any IP address and these `names` may be the host. Without one, only loopback may."""

    token: str | None = None
    names: Collection[str] = ()

    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse the request, or pass it on. A token in the URL is moved into a cookie."""
        if not self._is_ours(request.headers.get("Host", "")):
            raise web.HTTPMisdirectedRequest(text="This server has another name. --allow-host adds a name.\n")
        is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if is_foreign and request.headers.get("Sec-Fetch-Dest") != "document":
            raise web.HTTPForbidden(text="Other sites may link to these pages, but not load them.\n")
        if self.token:
            # Browsers keep cookies by host alone, and two servers on a host have different tokens.
            cookie = f"inferlog-{request.url.port}"
            offered = request.query.get("token", request.cookies.get(cookie, ""))
            if not hmac.compare_digest(offered.encode(errors="replace"), self.token.encode()):
                raise web.HTTPForbidden(text="This server needs its token. Add ?token=… to the address.\n")
            if "token" in request.query:
                path = "/" + request.path.lstrip("/\\")  # two slashes would lead to another host
                target = URL.build(path=path, query=request.rel_url.without_query_params("token").query)
                moved = web.Response(status=303, headers={"Location": str(target)})
                moved.set_cookie(cookie, self.token, httponly=True, samesite="Lax")
                return moved
        return await handler(request)

    def _is_ours(self, header: str) -> bool:
        with suppress(ValueError):
            url = URL(f"http://{header}")
            host = url.raw_host or ""
            if "@" in header or "/" in header:
                return False
            if is_loopback(host) or host in (name.lower() for name in self.names):
                return True
            return bool(self.token and ipaddress.ip_address(host))
        return False


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    """Give every response, errors too, the headers that it hasn't set itself."""
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
