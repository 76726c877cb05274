"""The one server that a proxy forwards to."""

import asyncio
import ipaddress
import re
import ssl
from collections.abc import Callable
from urllib.parse import urlsplit

from inferlog.pipeline.capture.http_messages import Head
from inferlog.pipeline.errors import SetupError

_CONNECT_SECONDS = 10
_ORIGIN = re.compile(rb"^[A-Za-z][\w+.-]*://[^/?]*/?")


class Upstream:
    def __init__(self, url: str) -> None:
        wrong = SetupError("--upstream is a URL such as http://127.0.0.1:8080, with no login and no query")
        try:
            parts = urlsplit(url)
            self.port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            raise wrong from None
        if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[^!-~]|[@?#]", url):
            raise wrong
        self.host, self.address = parts.hostname, parts.netloc
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._prefix = parts.path.rstrip("/").encode()
        try:
            self.is_local, self._is_named = ipaddress.ip_address(self.host).is_loopback, False
        except ValueError:
            self.is_local = self.host == "localhost"
            self._is_named = not self.is_local

    async def connect(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        async with asyncio.timeout(_CONNECT_SECONDS):
            await asyncio.get_running_loop().create_connection(protocol, self.host, self.port, ssl=self._tls)

    def direct(self, request: Head) -> str:
        """Address the request to this server, whatever host it names, and return its path."""
        target = request.text if request.text.startswith(b"/") else _ORIGIN.sub(b"/", request.text, count=1)
        request.text = self._prefix + target if target.startswith(b"/") else target
        # A server that is reached by name may share its address with others.
        if self._is_named:
            request.replace(b"host", self.address.encode())
        # Past a switch to HTTP/2 no call would be seen. Callers that offer it do without.
        if request.named.get(b"upgrade", b"").lower().startswith(b"h2"):
            for name in (b"upgrade", b"http2-settings", b"connection"):
                request.replace(name, None)
        return request.text.partition(b"?")[0].decode(errors="replace")
