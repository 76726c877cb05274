"""The training example, as producers put it on Kafka."""

import functools
import json
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import has_non_finite
from inferlog.schemas.messages.event import Name
from inferlog.schemas.messages.wrapping import check_not_nested
from inferlog.schemas.tensor import DtypeName, Packed, Shape, ValueType

Number = float | bool


class Structured(msgspec.Struct, gc=False):
    """Features as an object: packed, sparse, dense with a shape, or a CSC or CSR matrix."""

    shape: Shape
    dtype: DtypeName | None = None
    base64: bytes | None = None
    values: list[Number] | Packed | None = None
    indices: list[int] | Packed | None = None
    keys: list[int] | Packed | None = None  # SageMaker's word for indices
    indptr: list[int] | Packed | None = None
    format: Annotated[str, Meta(extra_json_schema={"enum": ["csc", "csr"]})] | None = None
    order: Annotated[str, Meta(extra_json_schema={"enum": ["C", "F"]})] = "C"


Features = list[Number | list[Any]] | Structured
Label = Number | list[Number] | Packed


class Example(msgspec.Struct, gc=False):
    """One row of training data."""

    dataset: Name
    features: Features
    label: Label | None = None
    id: str | int | None = None
    split: Name | None = None
    value_type: ValueType | None = None
    label_type: ValueType | None = None
    provenance: str | dict[str, Any] | None = None


class Addressed(msgspec.Struct, gc=False):
    """Just enough of an example to find its dataset's settings."""

    dataset: Name


@functools.cache
def example_type(features_field: str, label_field: str) -> type[Example]:
    return msgspec.defstruct(  # type: ignore[return-value]
        "Example",
        [("features", Features), ("label", Label | None, None)],
        bases=(Example,),
        rename={"features": features_field, "label": label_field},
    )


T = TypeVar("T", Example, Addressed)


def decode_as(kind: type[T], text: bytes) -> T:
    """Decode text that has passed check_text. Bare NaN and Infinity are values like any other."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        check_not_nested(text)
        if not has_non_finite(text):
            raise
    try:
        fields = json.loads(text)
        if b"\\" in text:  # json lets half a surrogate pair through, and msgspec doesn't
            msgspec.json.encode(fields)
    except UnicodeEncodeError:
        raise DataError("JSON is malformed: a string has half a surrogate pair") from None
    except ValueError as error:
        raise DataError(f"JSON is malformed: {error}") from None
    return msgspec.convert(fields, kind)
