"""The server behind a proxy: how to reach it, and what changes in the heads that pass to and from it."""

import asyncio
import ipaddress
import os
import re
import ssl
from collections.abc import Callable
from importlib.util import find_spec
from urllib.parse import urlsplit

from inferlog.pipeline.capture.http_messages import Head
from inferlog.pipeline.errors import SetupError

_SCHEMES = ("http", "https", "grpc", "grpcs")
_CONNECT_SECONDS = 10
_ORIGIN = re.compile(rb"^[A-Za-z][\w+.-]*://[^/?]*/?")


class Upstream:
    """The one server that a proxy forwards to. `flag` is the option that named it."""

    def __init__(self, url: str, flag: str = "--upstream") -> None:
        wrong = SetupError(
            f"{flag} is a URL such as http://127.0.0.1:8080 or grpc://127.0.0.1:8081, "
            "with no login and no query"
        )
        try:
            parts = urlsplit(url)
            self.is_grpc, self.has_tls = parts.scheme.startswith("grpc"), parts.scheme.endswith("s")
            self.port = parts.port or (443 if self.has_tls else 80)
        except ValueError:
            raise wrong from None
        if parts.scheme not in _SCHEMES or not parts.hostname or re.search(r"[^!-~]|[@?#]", url):
            raise wrong
        self.host, self.address = parts.hostname, parts.netloc
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self.root, self._prefix = parts.path.rstrip("/"), parts.path.rstrip("/").encode()
        if self.is_grpc and self.root:
            raise SetupError(f"a gRPC {flag} has no path, since each call names its own method")
        host = re.escape(f"[{self.host}]" if ":" in self.host else self.host)
        port = f"(?::{self.port})" + "?" * (self.port in (80, 443))
        self._own_url = re.compile(
            f"(?i:(?:https?:)?//{host}{port})?{re.escape(self.root)}(?=/[^/\\\\]|/$)".encode()
        )
        try:
            self.is_local, self._is_named = ipaddress.ip_address(self.host).is_loopback, False
        except ValueError:
            self.is_local = self.host == "localhost"
            self._is_named = not self.is_local

    def require_grpc(self) -> None:
        """Raise SetupError unless gRPC's library is installed. Call this before importing it."""
        if not find_spec("grpc"):
            raise SetupError("a gRPC server needs one more library: pip install 'inferlog[grpc]'")
        # gRPC's core reads this as it is imported. It would write lines of its own format among ours.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")

    def require_other_than(self, host: str, port: int) -> None:
        """Raise SetupError if a proxy that listens at this address would be its own upstream."""
        if self.is_local and self.port == port and host in (self.host, "127.0.0.1", "0.0.0.0", "::"):
            raise SetupError("--port is the upstream's own, so the proxy would forward to itself")

    async def connect(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        async with asyncio.timeout(_CONNECT_SECONDS):
            await asyncio.get_running_loop().create_connection(protocol, self.host, self.port, ssl=self._tls)

    def direct(self, request: Head, caller: bytes) -> str:
        """Address the request to this server, whatever host it names, and return its path."""
        target = request.text if request.text.startswith(b"/") else _ORIGIN.sub(b"/", request.text, count=1)
        request.text = self._prefix + target if target.startswith(b"/") else target
        # A server that is reached by name may share its address with others.
        if self._is_named:
            request.replace(b"host", self.address.encode())
        # The server sees only our address. As nginx does, add the caller's after any that it claims.
        claimed = [value for name, value in request.fields if name.lower() == b"x-forwarded-for"]
        if claimed:
            request.replace(b"x-forwarded-for", None)
        request.fields.append((b"x-forwarded-for", b", ".join([*claimed, caller])))
        # Past a switch to HTTP/2 no call would be seen. Callers that offer it do without.
        if request.named.get(b"upgrade", b"").lower().startswith(b"h2"):
            for name in (b"upgrade", b"http2-settings", b"connection"):
                request.replace(name, None)
        return request.text.partition(b"?")[0].decode(errors="replace")

    def redirect(self, response: Head) -> None:
        """Turn a redirect to this server into a path, so that the caller follows it through the proxy."""
        found = self._own_url.match(location := response.named[b"location"])
        if found and found.end():
            response.replace(b"location", location[found.end() :])
