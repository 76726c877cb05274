"""Sends one request to a model server, over HTTP or gRPC, and returns its answer as a proxy would log it."""

import os
import re
import string
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

import aiohttp
import orjson
from yarl import URL

from inferlog.agents.logs.credentials.patterns import MASK
from inferlog.agents.logs.credentials.text import masked_text
from inferlog.client.first_token import first_token_of
from inferlog.client.recording import ID_HEADER
from inferlog.pipeline.capture.grpc_calls import HTTP_STATUS, MODEL_INFER
from inferlog.pipeline.capture.upstream import Upstream
from inferlog.pipeline.errors import SetupError
from inferlog.schemas.calls.body import Written
from inferlog.schemas.messages.half import MAX_BODY_BYTES, Half

TIMED_OUT, NO_CONNECTION, HUNG_UP = "no answer within --timeout", "no connection", "the server hung up"
TOO_LARGE = "an answer of over 32 MiB"
_IN_PATHS = "/:@%!$&'()*+,;=~"
_PAGE = re.compile(rb"(?i)\s*+<(?:!doctype html|html[\s>])")
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):(.*)", re.ASCII | re.DOTALL)
# An answer, and its headers.
Reply = tuple[Half, Mapping[str, str]]
Send = Callable[[str, Written], Awaitable[Reply]]


@dataclass(frozen=True)
class Address:
    """A server that the user has named. Nothing in a logged call can change its host or its port."""

    flag: str
    origin: str  # the scheme, the host and the port
    path: str
    query: str
    headers: dict[str, str]
    model: str | None  # the model's name on this server, if it is not the logged one

    @classmethod
    def parse(cls, flag: str, url: str, headers: list[str], model: str | None = None) -> Self:
        url, _, query = url.partition("?")
        if not re.fullmatch(r"(?i)(https?|grpcs?)://[!-~]+", url) or "#" in url:
            raise SetupError(f"{flag} is a URL such as http://127.0.0.1:8080 or grpc://127.0.0.1:8081")
        if "@" in url:
            raise SetupError(f"{flag} takes no login; give it with --header")
        server = Upstream(url, flag)
        if server.is_grpc:
            server.require_grpc()
        origin = f"{url.partition(':')[0].lower()}://{server.address}"
        if len(named := dict(map(_header, headers))) < len(headers):
            raise SetupError("two headers have the same name; give their values in one, with a comma between")
        return cls(flag, origin, url[len(origin) :], query, named, model)

    @property
    def is_grpc(self) -> bool:
        return self.origin.startswith("grpc")

    def without_logins(self, text: str) -> str:
        """Return a server's words with `[secret]` for any header's value that they quote, and for a key."""
        for word in (word for value in self.headers.values() for word in value.split() if len(word) > 7):
            text = text.replace(word, MASK.decode())
        return masked_text(text.encode())[0].decode(errors="replace")

    def path_for(self, route: str) -> str:
        """Return the path for a call. The URL's own path replaces the route, unless it ends in a slash."""
        route, _, query = route.partition("?")
        path, own = "/" + route.lstrip("/"), self.path.rstrip("/")
        if not path.startswith(f"{own}/"):  # which a base such as /v1 does
            path = own + path if route and self.path.endswith("/") else self.path
        query = quote(self.query or query, _IN_PATHS + "?")
        return MODEL_INFER if self.is_grpc else quote(path, _IN_PATHS) + (f"?{query}" if query else "")


def _header(text: str) -> tuple[str, str]:
    """Return the name and the value of a --header. No error quotes the value."""
    if not (found := _HEADER.fullmatch(text.strip())):
        raise SetupError("a --header is written as 'Name: value', such as 'Authorization: Bearer $TOKEN'")
    variables = {name: text for name, text in os.environ.items() if text}
    try:
        value = string.Template(found[2]).substitute(variables).strip()
    except KeyError as error:
        raise SetupError(
            f"the header {found[1]} needs the variable {error}, which is empty or not set"
        ) from None
    except ValueError:
        raise SetupError(f"the header {found[1]} has a $ that starts no variable; write it as $$") from None
    if not (value and value.isascii() and value.isprintable()):
        raise SetupError(f"the header {found[1]} is empty, or has a line break or a letter outside ASCII")
    return found[1].lower(), value


def _answer(started_ns: int, status: int | None = None, error: str | None = None) -> Half:
    duration_us = (time.perf_counter_ns() - started_ns) // 1000
    return Half("", 0, 0, status=status, error=error, duration_us=duration_us, is_response=True)


def is_logged(headers: Mapping[str, str]) -> bool:
    """Return whether an answer came through inferlog's proxy or middleware."""
    return ID_HEADER.decode() in headers


@asynccontextmanager
async def connected(address: Address, timeout: float) -> AsyncIterator[Send]:
    """Yield the function that sends a request to this server. It raises nothing for a call that fails."""
    async with (_over_grpc if address.is_grpc else _over_http)(address, timeout) as send:
        yield send


@asynccontextmanager
async def _over_http(address: Address, timeout: float) -> AsyncIterator[Send]:
    async def exchange(path: str, request: Written, method: str = "POST") -> Reply:
        route = path.partition("?")[0]
        # Headers are not logged, and Anthropic's API refuses a call without this one.
        usual = {"anthropic-version": "2023-06-01"} if route.endswith("/v1/messages") else {}
        url, headers = URL(address.origin + path, encoded=True), usual | request.headers | address.headers
        started, first_token_us, body = time.perf_counter_ns(), None, bytearray()
        try:
            async with session.request(
                method, url, data=request.data, headers=headers, allow_redirects=False
            ) as response:
                content_type = response.headers.get("content-type")
                waiting = first_token_of(route, (content_type or "").encode(errors="replace"))
                async for chunk in response.content.iter_any():
                    if waiting and waiting.is_in(chunk):
                        first_token_us, waiting = _answer(started).duration_us, None
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        return _answer(started, error=TOO_LARGE), response.headers
        except TimeoutError:
            return _answer(started, error=TIMED_OUT), {}
        except aiohttp.ClientSSLError:
            raise SetupError(
                f"no TLS connection to {address.origin}: it may speak only http, or have a certificate "
                "of an authority that SSL_CERT_FILE must name"
            ) from None
        except aiohttp.ClientConnectorError:
            return _answer(started, error=NO_CONNECTION), {}
        except aiohttp.ClientError:
            return _answer(started, error=HUNG_UP), {}
        problem = "a redirect" if response.status // 100 == 3 else None
        if response.status // 100 == 2 and _PAGE.match(body):  # as from a gateway that wants a login
            problem = "a web page in place of an answer"
        answer = _answer(started, response.status, problem)
        answer.body, answer.content_type, answer.first_token_us = bytes(body), content_type, first_token_us
        return answer, response.headers

    async def send(path: str, request: Written) -> Reply:
        # A server may close an idle connection just as a request goes out, which is no failure of its model.
        reply = await exchange(path, request)
        if reply[0].error == HUNG_UP:
            reply = await exchange(path, request)
        # A call is logged if it is a POST or a PUT, but not which of them it was.
        is_put = reply[0].status == 405 and "PUT" in reply[1].get("allow", "").upper()
        return await exchange(path, request, "PUT") if is_put else reply

    # The session takes no proxy from the environment, and keeps no cookie from one call for the next.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"user-agent": "inferlog-compare"},
    ) as session:
        yield send


@asynccontextmanager
async def _over_grpc(address: Address, timeout: float) -> AsyncIterator[Send]:
    import grpc  # type: ignore[import-untyped]

    from inferlog.pipeline.capture.grpc_channels import Channels

    async def send(path: str, request: Written) -> Reply:
        started = time.perf_counter_ns()
        async with channels.lend() as channel:
            call = channel.unary_unary(path)(request.data, metadata=metadata, timeout=timeout)
            try:
                body, content_type, code = await call, "application/grpc", "OK"
            except grpc.aio.AioRpcError as error:
                code = error.code().name
                body, content_type = orjson.dumps({"error": error.details() or code}), "application/json"
            problem = {"DEADLINE_EXCEEDED": TIMED_OUT, "UNAVAILABLE": NO_CONNECTION}.get(code)
            # gRPC has one code for a server that is busy and for a message that is too large.
            status = 413 if b"larger than max" in body and code != "OK" else HTTP_STATUS[code]
            answer = _answer(started, None if problem else status, problem)
            answer.body, answer.content_type = b"" if problem else body, content_type
            return answer, {key: str(value) for key, value in await call.trailing_metadata() or ()}

    metadata = [
        (key, text.encode() if key.endswith("-bin") else text) for key, text in address.headers.items()
    ]
    channels = Channels(Upstream(address.origin))
    try:
        yield send
    finally:
        await channels.close()
