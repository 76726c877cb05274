"""A line in the envelope layout."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from inferlog.schemas.limits import MAX_ERROR_BYTES
from inferlog.schemas.messages.form import Form


class Envelope(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One row of one call. No caller can change its top level."""

    id: str
    row: Annotated[int, Meta(ge=0)]
    time: Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$")]
    model: str
    model_version: str | None = None
    response_id: str | None = None
    batch_size: Annotated[int, Meta(ge=1)] | None = None
    eval_duration_us: int | None = None
    sample_pct: Annotated[float, Meta(gt=0, lt=100)] | None = None
    http_status: Annotated[int, Meta(ge=100, le=999)] | None = None
    error: Annotated[str, Meta(max_length=MAX_ERROR_BYTES)] | None = None
    route: str | None = None
    tags: dict[str, str] | None = None
    dict_hash: int | None = None
    request: Annotated[Any, Meta(extra_json_schema={"type": "object"})]
    outputs: Annotated[Any, Meta(extra_json_schema={"type": "object"})]
    form: Form | None = None
