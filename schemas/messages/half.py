"""Half of a captured call: its request or its response, as a CloudEvent in Kafka's binary mode.

The record's value is the body, untouched. Its key, like `ce_id`, is the same on both halves. All else
that is known of it is one JSON object in the header `ce_call`, because each header costs the worker time.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.dead_letter import REPLAY_HEADER
from inferlog.schemas.limits import MAX_MESSAGE_BYTES, MAX_NAME_BYTES
from inferlog.schemas.messages.pieces import PIECE
from inferlog.schemas.messages.pieces import Headers as Headers

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_RESPONSE_TYPE, _PIECE_TYPE = b"inferlog.response", PIECE[1]
_REQUEST, _RESPONSE = ("ce_type", b"inferlog.request"), ("ce_type", _RESPONSE_TYPE)
MAX_BODY_BYTES = MAX_MESSAGE_BYTES  # what a capture source keeps of a body unless told otherwise
MAX_KEY_BYTES = 1024
MAX_FACTS_BYTES = 2**16


class Half(msgspec.Struct, gc=False):
    """Where the two halves of a call differ in model, id or tags, the request's hold."""

    # The capture source has chosen both, from its flag, the path, the body and the headers.
    model: Annotated[str, Meta(min_length=1, max_length=MAX_NAME_BYTES)]
    id: str | int
    # When the request began, or the response ended.
    time_us: Annotated[int, Meta(ge=0, le=MAX_TIME_MS * 1000)]
    model_version: str | None = None
    route: str | None = None
    tags: dict[str, str] | None = None
    # Set by a capture source that has sampled, as in an event.
    sample_pct: Annotated[float, Meta(gt=0, le=100)] = 100.0
    sample_salt: str | None = None
    sample_key: str | None = None
    content_encoding: str | None = None
    # Both are set in place of a body that was too large, or of which pieces were lost.
    size: _Count | None = None
    sha256: str | None = None
    # The body is only what had come when the caller or the server hung up.
    cut_off: bool = False
    # Its sender queued both halves together, so if the other never comes, it was lost on the way.
    is_followed: bool = False
    # The body's own id, where calls may share a key.
    body_id: str | None = None
    # The rest are a response's. KServe's logger and MLServer's topics tell none of them.
    status: Annotated[int, Meta(ge=100, le=999)] | None = None
    # What the capture source saw go wrong, in its own words. A server's complaint is in the body.
    error: str | None = None
    duration_us: _Count | None = None
    first_token_us: _Count | None = None

    # From the record itself, whatever `ce_call` says.
    is_response: bool = False
    is_piece: bool = False  # of a large record. It waits as a half does, until that record takes it.
    is_replayed: bool = False  # from a dead letter
    key: bytes = b""
    content_type: str | None = None
    body: bytes = b""

    @property
    def time_ms(self) -> int:
        return self.time_us // 1000

    @property
    def is_probe(self) -> bool:
        """KServe's logger also logs GETs, such as health checks. Only their request shows it."""
        return not (self.is_response or self.body or self.size or self.content_type or self.route)


_decode = msgspec.json.Decoder(Half).decode


def is_half(headers: Headers) -> bool:
    """Return whether a record is half of a call, or a piece. Other CloudEvents may hold plain events."""
    # Our senders put the type first.
    return bool(headers) and (
        headers[0] == _RESPONSE or _REQUEST in headers or _RESPONSE in headers or PIECE in headers
    )


def decode_half(headers: Headers, value: bytes | None) -> Half:
    """Decode a record that `is_half`, or raise DataError."""
    named = dict(headers)
    key, facts, kind = named.get("ce_id"), named.get("ce_call"), named["ce_type"]
    if kind == _PIECE_TYPE and key and len(key) <= MAX_KEY_BYTES:
        piece = Half("", 0, 0, is_followed=True, is_piece=True, key=key, body=value or b"")
        piece.is_replayed = REPLAY_HEADER in named
        return piece
    if not key or not facts:
        raise DataError("half of a call needs the headers ce_id and ce_call")
    if len(key) > MAX_KEY_BYTES or len(facts) > MAX_FACTS_BYTES:
        raise DataError(f"ce_id is longer than {MAX_KEY_BYTES} bytes, or ce_call than {MAX_FACTS_BYTES}")
    try:
        half = _decode(facts)
    except msgspec.DecodeError as error:
        raise DataError(f"in the header ce_call: {error}") from None
    except (UnicodeDecodeError, RecursionError):
        raise DataError("the header ce_call is not UTF-8, or is nested too deeply") from None
    content_type = named.get("content-type")
    half.content_type = content_type.decode("latin-1") if content_type else None
    half.is_response, half.is_piece = kind == _RESPONSE_TYPE, False
    half.key, half.is_replayed = key, REPLAY_HEADER in named
    half.body = value or b""
    return half
