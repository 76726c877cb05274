"""Turns an HTTP call into its two halves as it passes. The proxy and the middleware both use this.

Both halves are queued together when the call ends, so they meet however long it took.
"""

import logging
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import translate
from functools import lru_cache
from time import perf_counter_ns, time_ns
from typing import Any
from urllib.parse import quote

from . import naming
from .bodies import Room, SpillingBody
from .first_token import FirstToken, first_token_of
from .halves import half
from .sampling import Sampler
from .sender import Senders
from .spooling import Message

_log = logging.getLogger("inferlog_client")
# Names in lower case.
Headers = Mapping[bytes, bytes]
ID_HEADER = b"x-inferlog-id"
# A call that lasts longer gets a file in the spool, so that it is logged even if this process is killed.
_PARK_AFTER_US = 100_000
_KILLED = "the process that captured the call was killed"
# A stream of tokens repeats itself so much that it may have many times the size of a body.
_STREAM_FACTOR = 8
_DONE = (b"data: [DONE]\n\n", b"data: [DONE]\r\n\r\n")
# Their bodies are credentials. The same words can be a model's name, as in /predict/login.
_LOGIN = re.compile(
    r"(?!.*/(?:models|deployments|predictions|predict|infer|score|classify)/[^/]+/?$)"
    r".*(/(?:auth|authenticate|log-?in|log-?on|sign[-_]?in|sign[-_]?up|(?:access[-_]|refresh[-_])?token"
    r"|token/refresh|auth/(?:register|refresh)|(?:reset|change|forgot)[-_]password|password[-_/]reset))/?$",
    re.IGNORECASE,
)
_LOGIN_LEFT_OUT = "paths that end in %s look like logins, and are logged only if a route names them in full"
_HOUSEKEEPING = re.compile(r".*/v2/repository/|/(?:ping|health|healthz|livez|readyz)/?$")
_SESSION = re.compile(r";jsessionid=[^/;]*", re.IGNORECASE)  # Java's servers put their cookie in the path
_MAX_ROUTE = 1024
_UNQUOTED = bytes(range(0x21, 0x7F))


class Recorder:
    """Starts recordings. A call's model is `model`, else the path's, else the body's, else `service`."""

    def __init__(
        self,
        senders: Senders,
        topic: str,
        max_body_bytes: int,
        sampler_of: Callable[[str], Sampler | None],
        *,
        model: str | None,
        service: str,
        routes: Iterable[str] = (),
        tag_headers: Iterable[str] = (),
    ) -> None:
        if model is not None and not naming.is_name(model):
            raise ValueError(f"a model's name is text of 1 to {naming.MAX_MODEL_BYTES} bytes")
        routes = list(routes)
        if not all(route.startswith(("/", "*")) for route in routes):
            raise ValueError("routes are a list of paths or patterns, such as /v1/*")
        self.senders, self.topic, self.sampler_of = senders, topic, sampler_of
        self.model, self.service, self.tag_headers = model, service, naming.allow_list(tag_headers)
        self.max_body_bytes = min(max_body_bytes, senders.max_body_bytes)
        self.max_stream_bytes = min(
            max_body_bytes * _STREAM_FACTOR, senders.max_body_bytes, naming.MAX_BODY_BYTES
        )
        self.bodies_left_out = 0
        self.room = Room(senders.max_queue_bytes)
        self._routes, self._pattern = routes, re.compile("|".join(map(translate, routes)))
        self.is_call = lru_cache(256)(self._matches)
        self._logins_seen: set[str] = set()

    def begin(self, method: str, path: str, headers: Headers, root: str = "") -> "Recording | None":
        """Return a new recording, or None if this is no model call.

        `path` must be without its query. `root` is the prefix below which the server is mounted.
        """
        if ";" in path:
            path = _SESSION.sub("", path)
        if method in ("POST", "PUT") and self.is_call(path := path[:_MAX_ROUTE], root):
            return Recording(self, path, headers)
        return None

    def _matches(self, path: str, root: str) -> bool:
        paths = {path, root + path, path.removeprefix(root)}
        if not paths.isdisjoint(self._routes):
            return True
        is_chosen = (
            any(map(self._pattern.match, paths)) if self._routes else not any(map(_HOUSEKEEPING.match, paths))
        )
        if is_chosen and (login := _LOGIN.match(path)):
            # Only the ending is named, since the rest of a path may hold a user's name.
            if (ending := login[1].lower()) not in self._logins_seen:
                self._logins_seen.add(ending)
                _log.warning(_LOGIN_LEFT_OUT, ending)
            return False
        return is_chosen


class Recording:
    """One call. No method raises, and each may come in any order that HTTP allows.

    Tell it of each part of the response before the caller gets that part: the last one spools the call.
    """

    def __init__(self, recorder: Recorder, path: str, headers: Headers) -> None:
        self._started_ns, self._time_us = perf_counter_ns(), time_ns() // 1000
        self._recorder, self._path, self._headers = recorder, path, headers
        sender = recorder.senders.get(recorder.topic)
        self._outbox = sender.outbox
        # Callers reuse ids, so the halves pair on a key of ours.
        self._key = b"%032x" % sender.random.getrandbits(128)
        limit, backlog, name = recorder.max_body_bytes, self._outbox.backlog, self._key.decode()
        self._request = SpillingBody(limit, recorder.room, backlog, f"{name}-request")
        self._response = SpillingBody(limit, recorder.room, backlog, f"{name}-response")
        self._id: str | int | None = None
        self._names: tuple[str | None, str | None, str | None] | None = None
        self._shared: dict[str, Any] = {}
        self._request_facts: dict[str, Any] = {}
        self._facts: dict[str, Any] = {}
        self._content_type: bytes | None = None
        self._length: int | None = None
        self._first_token: FirstToken | None = None  # while a stream has not brought it
        self._last_bytes, self._is_stream, self._keeps_request = b"", False, True
        self._is_sampled_out, self._problem = False, ""
        # Keeps the sender's thread from parking a call that is ending.
        self._lock = threading.Lock()
        self._unpark: Callable[[], None] | None = None
        self.request_over = self.response_over = False

    def name(self, model: str | None, version: str | None, id: str | None) -> None:
        """Before the request ends, give the names that it holds in a form other than a path or JSON."""
        self._names = naming.first_model(model), naming.first_model(version), id

    def request_data(self, chunk: bytes) -> None:
        if not self.request_over:
            self._add(self._request, chunk)

    def request_ended(self, cut_off: bool = False) -> None:
        if self.request_over:
            return
        self.request_over = True
        try:
            self._read_request(cut_off)
        except Exception as error:
            self._note(error)
        if self.response_over:
            self._finish()
        elif not (self._is_sampled_out or self._problem):
            self._outbox.under_way[self._key] = self._park_if_slow

    def response_began(self, status: int, headers: Headers, error: str | None = None) -> tuple[bytes, bytes]:
        """Note the response's head, and return the header that tells the caller the call's id.

        An `error` ends the response there.
        """
        self._facts["status"] = status
        self._content_type = headers.get(b"content-type")
        if encoding := headers.get(b"content-encoding"):
            self._facts["content_encoding"] = naming.text(encoding[:100])
        self._first_token = first_token_of(self._path, self._content_type, naming.text(encoding).lower())
        if self._first_token:
            self._is_stream, self._response.limit = True, self._recorder.max_stream_bytes
        in_body = None
        with suppress(OSError):
            in_body = None if self.request_over else self._request.names(False)[0]
        id = str(self._settle_id(in_body))
        if error:
            self.response_ended(error)
        elif (length := b"0" if status in (204, 304) else headers.get(b"content-length", b"")[:20]).isdigit():
            self._length = int(length)
            self.response_data(b"")
        return ID_HEADER, (id if id.isascii() and id.isalnum() else quote(id, _UNQUOTED)).encode()

    def response_data(self, chunk: bytes) -> None:
        if self._is_sampled_out or self.response_over:
            return
        if chunk:
            if self._first_token and self._first_token.is_in(chunk):
                self._facts["first_token_us"], self._first_token = self._elapsed_us(), None
            self._add(self._response, chunk)
            self._last_bytes = (self._last_bytes + chunk[-16:])[-16:]
        # The caller will not wait for more. OpenAI's clients hang up at the last event.
        if self._response.size == self._length or (self._is_stream and self._last_bytes.endswith(_DONE)):
            self.response_ended()

    def response_ended(self, error: str | None = None) -> None:
        """End the response. `error` says why it ended early, and must not quote a body."""
        if self.response_over:
            return
        self.response_over = True
        self._facts["duration_us"] = self._elapsed_us()
        # A caller may hang up at [DONE] even before the blank line that ends that event.
        if error and not self._last_bytes.rstrip().endswith(b"[DONE]"):
            self._facts |= {"error": error, "cut_off": self._response.size > 0}
        if self.request_over:
            self._finish()
        else:
            self._park_answered()

    def end(self, error: str) -> None:
        """End the call, and log whichever of its halves is not over as cut off."""
        self.request_ended(cut_off=True)
        self.response_ended(error)

    def _elapsed_us(self) -> int:
        return (perf_counter_ns() - self._started_ns) // 1000

    def _add(self, body: SpillingBody, chunk: bytes) -> None:
        try:
            body.add(chunk)
        except OSError as error:
            self._note(error)

    def _note(self, error: Exception) -> None:
        self._problem = f"{type(error).__name__} while reading a call"  # its text may quote a body

    def _settle_id(self, in_body: Any) -> str | int:
        if self._id is None:
            given = [naming.text(self._headers.get(b"x-request-id"))]
            if event_id := self._headers.get(b"ce-id"):
                given.append(naming.attribute(naming.text(event_id)))
            id = naming.first_id(in_body, *given)
            self._id = self._key.decode() if id is None else id
        return self._id

    def _read_request(self, cut_off: bool) -> None:
        """Find the call's model, id and tags, and whether it is in the sample."""
        recorder, headers = self._recorder, self._headers
        in_path, version = self._names[:2] if self._names else naming.in_path(self._path)
        named = recorder.model or in_path
        id, in_body = (self._names[2], None) if self._names else self._request.names(want_model=not named)
        named = named or naming.first_model(in_body)
        self._shared = {"model": named or recorder.service, "id": self._settle_id(id), "route": self._path}
        if version:
            self._shared["model_version"] = version
        if recorder.tag_headers and (tags := naming.tags_of(headers, recorder.tag_headers)):
            self._shared["tags"] = tags
        self._request_facts = {"time_us": self._time_us} | ({"cut_off": True} if cut_off else {})
        if encoding := headers.get(b"content-encoding"):
            self._request_facts["content_encoding"] = naming.text(encoding[:100])
        # The part that never came may have named a model whose rules would redact the part that did.
        self._keeps_request = bool(named) or not cut_off
        if sampler := recorder.sampler_of(self._shared["model"]):
            drawn = sampler.draw(self._shared["id"], self._request.take({}, self._keeps_request))
            self._is_sampled_out = drawn is None
            self._shared |= drawn or {}

    def _halves(self, facts: dict[str, Any], content_type: bytes | None, body: bytes) -> list[Message]:
        """Return the request's record, and that of the response which these describe."""
        shared = self._shared | {"is_followed": True}
        asked = shared | self._request_facts
        request = self._request.take(asked, self._keeps_request)
        answered = shared | facts | {"time_us": self._time_us + facts["duration_us"]}
        # As plain tuples, which is all that the spool can write.
        return [
            half(False, self._key, asked, self._headers.get(b"content-type"), request)[:],
            half(True, self._key, answered, content_type, body)[:],
        ]

    def _answered_halves(self) -> list[Message]:
        return self._halves(self._facts, self._content_type, self._response.take(self._facts))

    def _park_if_slow(self) -> None:
        """This runs in the sender's thread."""
        if (duration_us := self._elapsed_us()) > _PARK_AFTER_US:
            with self._lock, suppress(Exception):
                if self._outbox.under_way.pop(self._key, None):
                    halves = self._halves({"duration_us": duration_us, "error": _KILLED}, None, b"")
                    self._unpark = self._outbox.park(self._key, self._shared["model"], halves)

    def _park_answered(self) -> None:
        """Store a call whose server has answered before the request has come whole."""
        with suppress(Exception):
            self._read_request(cut_off=True)
            if not self._is_sampled_out:  # which is decided again once the request has ended
                self._unpark = self._outbox.park(self._key, self._shared["model"], self._answered_halves())

    def _finish(self) -> None:
        outbox, model = self._outbox, self._shared.get("model") or self._recorder.model
        with self._lock:
            outbox.under_way.pop(self._key, None)
        try:
            if self._is_sampled_out:
                outbox.sample_out(2)
            elif not self._problem:
                halves = self._answered_halves()
                left_out = self._request.is_left_out or not self._keeps_request, self._response.is_left_out
                self._recorder.bodies_left_out += sum(left_out)
                # In this order a kill can't double the call, and can only lose one that is not answered yet.
                self._forget_files()
                outbox.put(model, halves)
        except Exception as error:
            self._note(error)
        if self._problem:
            outbox.drop(model, "invalid", self._problem, 2)
        self._forget_files()

    def _forget_files(self) -> None:
        unpark, self._unpark = self._unpark, None
        if unpark:
            unpark()
        self._request.discard()
        self._response.discard()
