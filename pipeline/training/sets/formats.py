"""Encodes a split's rows as recordIO-protobuf or Parquet. Each format says which `columns` it needs."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from inferlog.pipeline.query.fields import Field
from inferlog.pipeline.query.sql import literals, quoted
from inferlog.pipeline.training.sets.features import Feature, Features
from inferlog.pipeline.training.sets.learn import Candidate
from inferlog.schemas.files.record_block import Form, Ragged, encode_alike, encode_block
from inferlog.schemas.files.snapshot import CONTENT_TYPE
from inferlog.schemas.tensor import Array

_RECORD_BYTES = 80  # about what a record takes beside its features


def label_sql(features: Features) -> str:
    """Return SQL for a row's encoded label, which is null where the label has no encoding."""
    if features.classes is not None:
        return f"list_position({literals(features.classes)}, truth) - 1"
    if features.label_width == 1:
        return "number_of(truth)"
    numbers = "[finite(x) FOR x IN try_cast(truth AS DOUBLE[])]"
    whole = f"len({numbers}) = {features.label_width} AND list_count({numbers}) = {features.label_width}"
    return f"CASE WHEN starts_with(truth, '[') THEN CASE WHEN {whole} THEN {numbers} END END"


def value_sql(feature: Feature, field: Field) -> str:
    """Return SQL for a feature's value: a number, a list of the right length, a category's text, or null."""
    if feature.kind == "vector":
        return f"CASE WHEN len({field.numbers}) = {feature.width} THEN {field.numbers} END"
    return field.number if feature.kind == "number" else field.text


class RecordIo:
    """Dense records. A property test checks that they equal what `Features.apply` gives a server."""

    suffix, content_type = ".pbr", CONTENT_TYPE

    def __init__(self, features: Features, fields: list[Field], is_weighted: bool) -> None:
        self._features, self._is_weighted = features, is_weighted
        label = label_sql(features) if features.label_width else "NULL"
        self.columns = ["id || '#' || row", "weight", label, *map(value_sql, features.features, fields)]
        self.row_bytes = _RECORD_BYTES + len(features.names) * np.dtype(features.value_type).itemsize
        self._vocabularies = [pa.array(one.vocabulary, pa.string()) for one in features.features]

    def write(self, file: BinaryIO, batches: Iterator[Any]) -> None:
        features = self._features
        for batch in batches:
            uids, weights, labels, *values = batch.columns
            matrix, at = np.zeros((len(batch), len(features.names)), features.value_type), 0
            for feature, column, known in zip(features.features, values, self._vocabularies, strict=True):
                if feature.kind == "category":
                    indexes = (
                        pyarrow.compute.index_in(column, known, skip_nulls=True).fill_null(-1).to_numpy()
                    )
                    (found,) = np.nonzero(indexes >= 0)
                    matrix[found, at + indexes[found]] = 1
                else:
                    matrix[:, at : at + feature.width] = _numbers(column, feature.width)
                at += feature.width
            targets = _numbers(labels, features.label_width) if features.label_width else None
            file.write(self._records(matrix, targets, uids, weights))

    def _records(self, matrix: Array, targets: Array | None, uids: Any, weights: Any) -> bytes:
        """Return the encoded records. If they share a weight and a length of id, one template serves all."""
        kind = self._features.value_type
        form = Form(
            kind, matrix.shape[1], False, None if targets is None else kind, self._features.label_width
        )
        lengths = pyarrow.compute.binary_length(uids).to_numpy()
        if len(weights.unique()) > 1 or lengths.min() != lengths.max():
            return encode_block(
                form, Ragged.of(matrix), None, targets, uids.to_pylist(), self._metadata(weights)
            )
        fixed = uids.cast(pa.binary(int(lengths[0])))
        ids = np.frombuffer(fixed.buffers()[1], np.uint8)[fixed.offset * int(lengths[0]) :][: lengths.sum()]
        notes = self._metadata(weights[:1])
        note = notes[0] if notes else None
        return encode_alike(form, matrix, targets, ids.reshape(len(uids), -1), note).tobytes()

    def _metadata(self, weights: Any) -> list[str] | None:
        if not self._is_weighted:
            return None
        texts = {one: msgspec.json.encode({"weight": one}).decode() for one in weights.unique().to_pylist()}
        return [texts[weight] for weight in weights.to_pylist()]


def _numbers(column: Any, width: int) -> Array:
    """Return an Arrow column as a matrix with `width` columns, with NaN for null."""
    if not pa.types.is_list(column.type):
        return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(-1, 1)
    numbers = np.full((len(column), width), np.nan)
    present = column.is_valid().to_numpy(zero_copy_only=False)
    numbers[present] = column.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    return numbers


class Parquet:
    """A column for each feature. Categories stay text, since readers of Parquet encode them themselves."""

    suffix, content_type = ".parquet", "application/x-parquet"

    def __init__(self, features: Features, fields: list[Field], texts: list[Candidate]) -> None:
        named = {"id": "id", "row": "row", "time": "time", "weight": "weight"}
        if features.label_width:
            named["label"] = label_sql(features) if features.classes is None else "truth"
        named |= {
            one.name: value_sql(one, field) for one, field in zip(features.features, fields, strict=True)
        }
        named |= {one.name: one.field.text for one in texts}
        self.columns = [f"{sql} AS {quoted(name)}" for name, sql in named.items()]
        widths = (one.width if one.kind == "vector" else 1 for one in features.features)
        self.row_bytes = _RECORD_BYTES + 8 * sum(widths) + 200 * len(texts)

    def write(self, file: BinaryIO, batches: Iterator[Any]) -> None:
        first = next(batches)
        with pyarrow.parquet.ParquetWriter(file, first.schema, compression="zstd") as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
