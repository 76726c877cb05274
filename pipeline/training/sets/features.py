"""Reads and writes features.json, and encodes a request by it. encoding.py does that for a whole table."""

import math
import os
import sys
from codecs import BOM_UTF8
from collections.abc import Container, Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from inferlog.pipeline.query.sql import number_of, text_of
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import open_input, without_secrets
from inferlog.schemas.calls.body import ANY_COUNT, REQUEST, Body, Rows, encode, flattened
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.decoding import request_body
from inferlog.schemas.calls.protocols import HOLDERS
from inferlog.schemas.calls.rows import rows
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import sound_json
from inferlog.schemas.limits import MAX_VALUES
from inferlog.schemas.tensor import Array

FEATURES = "features.json"
FloatType = Literal["float32", "float64"]
_Width = Annotated[int, msgspec.Meta(ge=0, le=MAX_VALUES)]
Row = dict[str, Any]


class Feature(msgspec.Struct, omit_defaults=True):
    """One field of a call, which becomes `width` columns of a training set."""

    name: str
    path: Annotated[list[str], msgspec.Meta(min_length=2)]  # from the top of a row, in the caller's keys
    kind: Literal["number", "vector", "category"]
    width: _Width
    vocabulary: list[str | None] = []  # None where a value was erased

    def __post_init__(self) -> None:
        if self.width != {"number": 1, "category": len(self.vocabulary)}.get(self.kind, self.width):
            raise ValueError(f"the width of {self.name} doesn't fit its kind")

    def names(self) -> list[str]:
        """Return the names of its columns, such as plan=gold or embedding.0."""
        if self.kind == "category":
            return [f"{self.name}={'(erased)' if one is None else one}" for one in self.vocabulary]
        # XGBoost takes no brackets in a name.
        return [self.name] if self.kind == "number" else [f"{self.name}.{at}" for at in range(self.width)]

    def fits(self, value: Any) -> bool:
        """Return whether there is a value, and it has as many items as the feature takes."""
        return value is not None and len(flattened(value)) == (self.width if self.kind == "vector" else 1)

    def encode(self, value: Any) -> list[float]:
        """Return the columns for one value: one-hot for a category, and NaN for what is no number."""
        items = flattened(value)
        if self.kind == "category":
            text = text_of(items[0]) if len(items) == 1 else None
            return [float(text is not None and one == text) for one in self.vocabulary]
        numbers = map(number_of, items if len(items) == self.width else [None] * self.width)
        return [math.nan if number is None else number for number in numbers]

    def keys_in(self, members: Container[str]) -> list[str]:
        """Return the keys that lead to the feature in a request, outputs or tags that has these members."""
        first, *rest = self.path[1:]
        # Tables before format version 3 had a row of {"instances": [...]} under that key.
        return rest if rest and first in HOLDERS[REQUEST] and first not in members else [first, *rest]

    def find(self, row: Mapping[str, Any]) -> Any:
        """Return the feature's value in a row that has `request`, `outputs` and `tags`, or None."""
        value = row.get(self.path[0])
        for key in self.keys_in(value or ()):
            value = value.get(key) if isinstance(value, Mapping) else None
        return value


class Features(msgspec.Struct, kw_only=True):
    """How a training set's columns come from a request."""

    format_version: Literal[1] = 1
    value_type: FloatType
    names: list[str] = []  # of the columns, in their order
    features: list[Feature]
    classes: list[str | None] | None = None  # a label becomes its index here; None where labels are numbers
    label_width: _Width = 1
    rows_from: str | None = None

    def __post_init__(self) -> None:
        self.names = [name for feature in self.features for name in feature.names()]

    def apply(
        self,
        request: Any,
        *,
        batch_size: int | None = None,
        outputs: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> Array:
        """Return the request's rows as a training set would have them, as a matrix with `len(names)` columns.

        `outputs` and `tags` are for a set that has features from those, and hold for all rows.
        """
        beside = {"outputs": outputs, "tags": tags}
        for feature in self.features:
            if beside.get(root := feature.path[0], True) is None:
                raise DataError(f"{feature.name} is a feature, so `{root}` must be given")
        encoded = [list(self._encode(beside | {"request": row})) for row in self._rows(request, batch_size)]
        matrix = np.array(encoded).reshape(len(encoded), len(self.names))
        with np.errstate(over="ignore"):
            return matrix.astype(self.value_type)

    def _rows(self, request: Any, batch_size: int | None) -> list[Row]:
        """Split a list, an array, a data frame or a body into rows, in the way that the logs do."""
        if isinstance(request, list) and all(isinstance(row, Mapping) for row in request):
            return [_decoded(_body(row).members) for row in request]
        if batch_size is None and getattr(request, "ndim", 0) > 1:
            batch_size = len(request)
        body = _body(request)
        if batch_size is None and self._is_one_row(whole := _decoded(body.members)):
            return [whole]
        answer = Body({}, rows=Rows(ANY_COUNT))  # there is none yet, so it agrees with any number of rows
        call = Call(
            request=body, outputs=answer, batch_size=batch_size, rows_from=self.rows_from, is_captured=True
        )
        found = rows(call).requests
        if batch_size not in (None, 1) and not (found.columns or found.records):
            raise DataError(f"the request has no {batch_size} rows")
        return [_decoded(row) for row in found.each()]

    def _is_one_row(self, body: Mapping[str, Any]) -> bool:
        """Return whether a list that looks like a batch is really one row's vector feature."""
        row = {"request": body}
        vectors = {one.path[1] for one in self.features if one.kind == "vector" and one.fits(one.find(row))}
        if not vectors.isdisjoint(HOLDERS[REQUEST]):
            return True
        return bool(vectors) and all(one.fits(one.find(row)) for one in self.features)

    def _encode(self, row: Mapping[str, Any]) -> Iterator[float]:
        values = [feature.find(row) for feature in self.features]
        present = [
            (one, value) for one, value in zip(self.features, values, strict=True) if value is not None
        ]
        # A row of nothing but NaN would silently get a prediction, so it is refused.
        if present and not any(one.fits(value) for one, value in present):
            raise DataError(
                f"{present[0][0].name} has the wrong number of values; for a batch, give batch_size"
            )
        known = {key for feature in self.features for key in feature.path[1:3]}
        if not present and row["request"] and known.isdisjoint(row["request"]):
            raise DataError(f"the request has none of the features, such as {self.features[0].name}")
        for feature, value in zip(self.features, values, strict=True):
            yield from feature.encode(value)


def encode_features(features: Features) -> bytes:
    return msgspec.json.format(msgspec.json.encode(features)) + b"\n"


def decode_features(data: bytes, name: str) -> Features:
    try:
        return msgspec.json.decode(data.removeprefix(BOM_UTF8), type=Features)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"{name} is not a features.json that this release reads: {error}") from None


def read_features(url: str, storage: StorageSettings) -> Features:
    with open_input(url, storage) as stream:
        return decode_features(stream.read(), without_secrets(url))


def load_features(
    source: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> Features:
    """Read a training set's features.json, from a path or an fsspec URL."""
    return read_features(os.fspath(source), StorageSettings(options=dict(storage_options or {})))


def _body(request: Any) -> Body:
    # The client brings aiokafka, which a program that only reads shards should not load.
    from inferlog.client.json_text import Unloggable, dumps
    from inferlog.client.messages import request_field

    try:
        sent = request.decode() if isinstance(request, bytes) else request
        text = dumps(sent if isinstance(sent, str) else request_field(sent, sys.maxsize), sys.maxsize)
        return request_body(msgspec.Raw(sound_json(text)[0]))
    except (Unloggable, UnicodeDecodeError) as error:
        raise DataError(f"the request can't be read: {error}") from None


def _decoded(row: Any) -> Row:
    return msgspec.json.Decoder(Row, float_hook=float).decode(encode(row))
