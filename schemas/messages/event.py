"""The inference event, as model servers put it on Kafka."""

from codecs import BOM_UTF8
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from inferlog.schemas.json_text import check_text, has_non_finite, null_non_finite
from inferlog.schemas.limits import MAX_MESSAGE_BYTES, MAX_NAME_BYTES, MAX_TIME_MS
from inferlog.schemas.tensor import Packed, Shape

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_BYTES)]
Scalar = str | int | float | bool | None
Tensor = Scalar | list[Any] | Packed
_TimeMs = Annotated[int, Meta(ge=0, le=MAX_TIME_MS)] | Annotated[float, Meta(ge=0, le=MAX_TIME_MS)]


class OpenInferenceOutput(msgspec.Struct):
    """One output as the Open Inference Protocol answers it."""

    name: str
    shape: Shape
    datatype: str
    data: list[Any]


Outputs = dict[str, Tensor] | list[OpenInferenceOutput]


class Event(msgspec.Struct, gc=False):
    """One call of a model."""

    model: Name
    # Left as text: the request is copied as spelled, and a sampled-out event's outputs are never read.
    request: Raw = Raw()
    outputs: dict[str, Raw] | list[Raw] | None = None
    eval_duration_us: int | float | None = None
    time_ms: _TimeMs | None = None
    dict_hash: int | None = None
    id: str | int | None = None
    model_version: str | int | None = None
    batch_size: Annotated[int, Meta(ge=0)] | None = None
    # Set by a producer that has sampled already. With the salt it says that it used our formula.
    sample_pct: Annotated[float, Meta(gt=0, le=100)] = 100.0
    sample_salt: str | None = None
    sample_key: str | None = None


_decode = msgspec.json.Decoder(Event).decode


def decode_event(text: bytes) -> tuple[Event, int]:
    """The event, and how many bare NaN and Infinity tokens in it became null.

    The parts left as text are fit to use only once `text` has passed check_text, which the caller can
    spare an event that it doesn't keep.
    """
    if len(text) <= MAX_MESSAGE_BYTES:
        try:
            return _decode(text), 0
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass
    check_text(text)
    text = text.removeprefix(BOM_UTF8)
    text, non_finite = null_non_finite(text) if has_non_finite(text) else (text, 0)
    return _decode(text), non_finite
