"""A captured call: what a model server was sent and what it answered, untouched."""

import msgspec

from inferlog.schemas.messages.half import Half


class Captured(msgspec.Struct, frozen=True, gc=False):
    """The body of a request or a response, still compressed if it was sent so."""

    data: bytes
    # Hints. They are often wrong, so the bytes decide wherever they can.
    content_type: str | None = None
    content_encoding: str | None = None


class Digest(msgspec.Struct, frozen=True, gc=False):
    """Stands for a body that is not kept."""

    bytes: int
    sha256: str


class Call(msgspec.Struct, kw_only=True, gc=False):
    time_ms: int
    # None where that half never came.
    request: Captured | Digest | None = None
    response: Captured | Digest | None = None
    # Each of these three falls back to what the request says, and then the response.
    model: str | None = None
    id: str | int | None = None
    model_version: str | None = None
    route: str | None = None
    http_status: int | None = None
    error: str | None = None  # of the door's own, as when the server could not be reached
    tags: dict[str, str] | None = None
    eval_duration_us: int | None = None
    first_token_us: int | None = None
    # As in an event, from a door that has sampled already.
    sample_pct: float = 100.0
    sample_salt: str | None = None
    sample_key: str | None = None
    cut_off: bool = False  # the response ended early


def call_of(request: Half | None, response: Half | None) -> Call:
    first = request or response
    assert first
    call = Call(
        time_ms=first.time_us // 1000,
        request=_content(request) if request else None,
        model=first.model,
        id=first.id,
        model_version=first.model_version,
        route=first.route,
        tags=first.tags,
        sample_pct=first.sample_pct,
        sample_salt=first.sample_salt,
        sample_key=first.sample_key,
        cut_off=first.cut_off,
    )
    if response:
        call.response, call.http_status, call.error = _content(response), response.status, response.error
        call.model_version = call.model_version or response.model_version
        call.tags = response.tags | (call.tags or {}) if response.tags else call.tags
        call.cut_off |= response.cut_off
        call.first_token_us, call.eval_duration_us = response.first_token_us, response.duration_us
        if request and response.duration_us is None and response.time_us > request.time_us:
            call.eval_duration_us = response.time_us - request.time_us
    return call


def _content(half: Half) -> Captured | Digest:
    if half.sha256 is not None:
        return Digest(half.size or 0, half.sha256)
    return Captured(half.body, half.content_type, half.content_encoding)
