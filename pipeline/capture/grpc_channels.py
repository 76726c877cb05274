"""The gRPC proxy's connection to its upstream server, and the settings that it has on both sides."""

import ssl
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import grpc  # type: ignore[import-untyped]

from inferlog.pipeline.capture.upstream import Upstream

# gRPC hands over only whole messages, so each must fit in memory.
MAX_MESSAGE_BYTES = 2**28
_MAX_METADATA_BYTES = 2**18
BOTH_SIDES = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_metadata_size": _MAX_METADATA_BYTES,
    "grpc.absolute_max_metadata_size": _MAX_METADATA_BYTES,
    # A fixed window. One that grows with the link's speed would take in many megabytes for each waiting call.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2**18,
}
_TO_UPSTREAM = BOTH_SIDES | {
    # As over HTTP, variables such as https_proxy don't redirect the calls.
    "grpc.enable_http_proxy": 0,
    # Nor can a DNS record make the proxy repeat them.
    "grpc.service_config_disable_resolution": 1,
    # Otherwise a new channel would inherit the back-off of the one that it replaces.
    "grpc.use_local_subchannel_pool": 1,
    # Despite its name, this is how long an attempt to connect may take.
    "grpc.min_reconnect_backoff_ms": 10_000,
}


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Channels:
    """Lends one channel to all calls, and replaces it once it has failed to connect.

    A failed channel refuses calls until its back-off is over, which can be minutes after the server is back.
    """

    def __init__(self, upstream: Upstream) -> None:
        self._target = f"dns:///{address(upstream.host, upstream.port)}"
        self._credentials = None
        if upstream.has_tls:
            # Trust what an https upstream would: SSL_CERT_FILE, or else the system's authorities.
            roots = ssl.get_default_verify_paths().cafile
            self._credentials = grpc.ssl_channel_credentials(Path(roots).read_bytes() if roots else None)
        self._current = self._open()
        self._calls: Counter[grpc.aio.Channel] = Counter()

    def _open(self) -> grpc.aio.Channel:
        options = list(_TO_UPSTREAM.items())
        if self._credentials:
            return grpc.aio.secure_channel(self._target, self._credentials, options)
        return grpc.aio.insecure_channel(self._target, options)

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[grpc.aio.Channel]:
        if self._current.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            failed, self._current = self._current, self._open()
            await self._close_if_unused(failed)
        channel = self._current
        self._calls[channel] += 1
        try:
            yield channel
        finally:
            self._calls[channel] -= 1
            await self._close_if_unused(channel)

    async def _close_if_unused(self, channel: grpc.aio.Channel) -> None:
        """A replaced channel may still carry calls, which a server that is shutting down lets finish."""
        if channel is not self._current and not self._calls[channel]:
            del self._calls[channel]
            await channel.close()

    async def close(self) -> None:
        await self._current.close()
