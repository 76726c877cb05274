"""One call of a model, as the rest of inferlog sees it, whichever way it arrived."""

from http import HTTPStatus
from typing import Any

import msgspec

from inferlog.schemas.calls.body import STRING, Body, Members, first_byte, scalar

_STATUS_NAMES = {status.value: status.phrase for status in HTTPStatus}
# Python 3.13 renamed these, and a line must not depend on the worker's Python.
_STATUS_NAMES |= {413: "Content Too Large", 414: "URI Too Long", 416: "Range Not Satisfiable"}
_STATUS_NAMES |= {422: "Unprocessable Content"}
# What `has_failed` is for one call, this SQL is for the rows of a table.
FAILED = "(error IS NOT NULL OR coalesce(http_status >= 400, false))"


def has_failed(http_status: int | None, error: str | None = None) -> bool:
    """Return whether a call with this status and this error message has failed."""
    return error is not None or (http_status or 0) >= 400


def status_name(http_status: int | None) -> str:
    """Return the error message of a failed call that has none, or whose own must not be stored."""
    if http_status and has_failed(http_status):
        return _STATUS_NAMES.get(http_status, f"HTTP {http_status}")
    return "failed"


class Call(msgspec.Struct, kw_only=True, gc=False):
    """Sampling and redaction change a call in place. A layout then writes it."""

    request: Body
    outputs: Body
    model: str = ""
    time_ms: int = 0
    id: str | int | None = None
    position: str = ""  # topic/partition/offset, which stands in for a missing id
    model_version: str | int | None = None
    response_id: str | None = None  # the id that an LLM's provider gave its answer
    eval_duration_us: int | None = None
    first_token_us: int | None = None
    dict_hash: int | None = None
    batch_size: int | None = None  # as the event states it; `rows` finds the true one
    rows_from: str | None = None  # the model's setting of this name
    is_captured: bool = False

    sample_pct: float = 100.0  # the percentage of such calls that are kept
    sample_salt: str | None = None  # these two say how the producer sampled
    sample_key: str | None = None

    http_status: int | None = None
    error: str | None = None
    error_may_quote: bool = False  # the server wrote the error, so it may quote the request
    route: str | None = None
    tags: Members | None = None

    @property
    def failed(self) -> bool:
        return has_failed(self.http_status, self.error)

    @property
    def has_response(self) -> bool:
        """Whether the outputs are a server's response as it came, and not an event's tensors by name."""
        return self.is_captured or self.outputs.is_answer

    @property
    def states_batch_size(self) -> bool:
        """Whether the event or its request has a `batch_size`, so that any top-level list may hold rows."""
        return self.batch_size is not None or "batch_size" in self.request.members


def tag_texts(tags: Members | None) -> dict[str, Any] | None:
    """Return the tags that are not null, each as text, so that a tag's column has one type."""
    texts = {
        name: value if first_byte(value) == STRING else bytes(value).decode()
        for name, value in (tags or {}).items()
        if first_byte(value) in b'{["' or scalar(value) is not None
    }
    return texts or None
