"""Turns an HTTP call into its two halves as it passes. The proxy and the middleware both use this."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import translate
from functools import lru_cache
from time import perf_counter_ns, time_ns
from typing import Any
from urllib.parse import quote

from . import naming
from .halves import Body, half
from .sampling import Sampler
from .sender import Senders

# Names in lower case.
Headers = Mapping[bytes, bytes]
ID_HEADER = b"x-inferlog-id"
# The rest of the queue is kept for responses, so that a full one drops whole calls.
_REQUESTS_SHARE = 0.75
# A stream of tokens repeats itself so much that it fits a topic at many times the size.
_STREAM_FACTOR = 8
_STREAMS = (b"text/event-stream", b"application/x-ndjson", b"application/jsonl")
# Their bodies are credentials. The prefixes are spelled out, since /predict/login may well be a model.
_LOGINS = (
    r"(?:/api)?(?:/v\d+)?(?:/(?:auth|oauth2?|jwt|login))*"
    r"/(?:auth|login|sign-?in|sign-?up|token|access-token|refresh-token|token/refresh)"
)
_NOT_CALLS = rf"(?!.*/v2/repository/|(?:/(?:ping|health|healthz|livez|readyz)|{_LOGINS})/?$)"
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
        roomy = senders.max_queue_bytes // 4
        self.max_body_bytes = min(max_body_bytes, roomy)
        self.max_stream_bytes = min(max_body_bytes * _STREAM_FACTOR, roomy)
        self.bodies_left_out = 0
        self._is_call = lru_cache(256)(re.compile("|".join(map(translate, routes)) or _NOT_CALLS).match)

    def begin(self, method: str, path: str, headers: Headers) -> "Recording | None":
        """Return a new recording, or None if this is no model call. `path` must be without its query."""
        if ";" in path:
            path = _SESSION.sub("", path)
        if method in ("POST", "PUT") and self._is_call(path := path[:_MAX_ROUTE]):
            return Recording(self, path, headers)
        return None


class Recording:
    """One call. No method waits or raises, and each may come in any order that HTTP allows."""

    def __init__(self, recorder: Recorder, path: str, headers: Headers) -> None:
        self._started_ns, self._time_us = perf_counter_ns(), time_ns() // 1000
        self._recorder, self._path, self._headers = recorder, path, headers
        self._sender = recorder.senders.get(recorder.topic)
        # Callers reuse ids, so the halves pair on a key of ours.
        self._key = b"%032x" % self._sender.random.getrandbits(128)
        self._request, self._response = Body(recorder.max_body_bytes), Body(recorder.max_body_bytes)
        self._id: str | int | None = None
        self._shared: dict[str, Any] = {}
        self._facts: dict[str, Any] = {}
        self._content_type: bytes | None = None
        self._is_stream = False
        # Why the request was not queued, if so. Its response goes the same way.
        self._skipped: str | None = None
        self.request_over = self.response_over = False

    def request_data(self, chunk: bytes) -> None:
        if not self.request_over:
            self._request.add(chunk)

    def request_ended(self, cut_off: bool = False) -> None:
        if not self.request_over:
            self.request_over = True
            try:
                self._send_request(cut_off)
            except Exception as error:
                self._skipped = "invalid"
                self._sender.outbox.drop("invalid", f"{type(error).__name__} while reading a request")
            if self.response_over:
                self._send_response()

    def response_began(self, status: int, headers: Headers) -> tuple[bytes, bytes]:
        """Note the response's head, and return the header that tells the caller the call's id."""
        self._facts["status"] = status
        self._content_type = headers.get(b"content-type")
        if encoding := headers.get(b"content-encoding"):
            self._facts["content_encoding"] = naming.text(encoding[:100])
        if self._content_type and self._content_type.lower().startswith(_STREAMS):
            self._is_stream, self._response.limit = True, self._recorder.max_stream_bytes
        id = str(self._settle_id(None if self.request_over else self._request.names(False)[0]))
        return ID_HEADER, (id if id.isascii() and id.isalnum() else quote(id, _UNQUOTED)).encode()

    def response_data(self, chunk: bytes) -> None:
        if chunk and not self._skipped and not self.response_over:
            if self._is_stream and not self._response.size:
                self._facts["first_token_us"] = self._elapsed_us()
            self._response.add(chunk)

    def response_ended(self, error: str | None = None) -> None:
        """End the response. `error` says why it ended early, and must not quote a body."""
        if self.response_over:
            return
        self.response_over = True
        self._facts["duration_us"] = self._elapsed_us()
        # OpenAI's clients hang up at this event, without waiting for the body's end.
        if error and not (self._response.tail or self._response.data)[-16:].rstrip().endswith(b"[DONE]"):
            self._facts |= {"error": error, "cut_off": self._response.size > 0}
        if self.request_over:
            self._send_response()

    def end(self, error: str) -> None:
        """End the call, and log whichever of its halves is not over as cut off."""
        self.request_ended(cut_off=True)
        self.response_ended(error)

    def _elapsed_us(self) -> int:
        return (perf_counter_ns() - self._started_ns) // 1000

    def _settle_id(self, in_body: Any) -> str | int:
        if self._id is None:
            given = self._headers.get(b"x-request-id"), self._headers.get(b"ce-id")
            id = naming.first_id(in_body, *map(naming.text, filter(None, given)))
            self._id = self._key.decode() if id is None else id
        return self._id

    def _send_request(self, cut_off: bool) -> None:
        recorder, headers, outbox = self._recorder, self._headers, self._sender.outbox
        in_path, version = naming.in_path(self._path)
        named = recorder.model or in_path
        id, in_body = self._request.names(want_model=not named)
        named = named or naming.first_model(in_body)
        self._shared = {"model": named or recorder.service, "id": self._settle_id(id), "route": self._path}
        if version:
            self._shared["model_version"] = version
        if recorder.tag_headers and (tags := naming.tags_of(headers, recorder.tag_headers)):
            self._shared["tags"] = tags
        facts: dict[str, Any] = {"time_us": self._time_us}
        if cut_off:
            facts["cut_off"] = True
        if encoding := headers.get(b"content-encoding"):
            facts["content_encoding"] = naming.text(encoding[:100])
        # The part that never came may have named a model whose rules would redact the part that did.
        body = self._request.take(facts, keep=bool(named) or not cut_off)
        if sampler := recorder.sampler_of(self._shared["model"]):
            if (drawn := sampler.draw(self._shared["id"], body)) is None:
                self._skipped = "sampled_out"
                return outbox.sample_out()
            self._shared |= drawn
        recorder.bodies_left_out += "sha256" in facts
        record = half(False, self._key, self._shared | facts, headers.get(b"content-type"), body)
        if not outbox.put_keyed(record, _REQUESTS_SHARE):
            self._skipped = "closed" if recorder.senders.closed else "queue_full"

    def _send_response(self) -> None:
        outbox, facts = self._sender.outbox, self._facts
        if self._skipped == "sampled_out":
            return outbox.sample_out()
        if self._skipped:
            return outbox.drop(self._skipped, outbox.details.get(self._skipped, ""))
        facts["time_us"] = self._time_us + facts["duration_us"]
        body = self._response.take(facts)
        self._recorder.bodies_left_out += "sha256" in facts
        outbox.put_keyed(half(True, self._key, self._shared | facts, self._content_type, body))
