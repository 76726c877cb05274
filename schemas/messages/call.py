"""A captured call: what a model server was sent and what it answered, untouched."""

import msgspec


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


class Call(msgspec.Struct, kw_only=True):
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
