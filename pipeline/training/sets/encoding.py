"""Encodes a set's rows as recordIO-protobuf or Parquet, and tells the user where that changes a value.

Each format says in `columns` which SQL expressions it needs.

Values in the table's `rescued` column count like any other. Text that spells a number counts as that number,
and a number that no double holds, such as 1e999, becomes NaN.
"""

from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import Field
from inferlog.pipeline.query.sql import literals, quoted
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.training.sets.features import Feature, Features
from inferlog.pipeline.training.sets.files import FileColumn, with_bytes
from inferlog.pipeline.training.sets.learn import Candidate
from inferlog.pipeline.training.sets.rows import SetRows
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.record_block import Form, Ragged, encode_alike, encode_block
from inferlog.schemas.files.snapshot import CONTENT_TYPE, Labels
from inferlog.schemas.tensor import Array

_RECORD_BYTES = 80  # about what a record takes beside its features
_COUNTED_CLASSES = 1000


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

    def __init__(
        self,
        features: Features,
        fields: list[Field],
        texts: list[Candidate],
        files: list[FileColumn],
        store: Store,
    ) -> None:
        self._files, self._store = files, store
        named = {"id": "id", "row": "row", "time": "time", "weight": "weight"}
        if features.label_width:
            named["label"] = label_sql(features) if features.classes is None else "truth"
        named |= {
            one.name: value_sql(one, field) for one, field in zip(features.features, fields, strict=True)
        }
        named |= {one.name: one.field.text for one in texts} | {one.name: one.links for one in files}
        self.columns = [f"{sql} AS {quoted(name)}" for name, sql in named.items()]
        widths = (one.width if one.kind == "vector" else 1 for one in features.features)
        self.row_bytes = _RECORD_BYTES + 8 * sum(widths) + 200 * len(texts)

    def write(self, file: BinaryIO, batches: Iterator[Any]) -> None:
        if self._files:
            batches = (some for batch in batches for some in with_bytes(batch, self._files, self._store))
        first = next(batches)
        with pyarrow.parquet.ParquetWriter(file, first.schema, compression="zstd") as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)


def check_labels(rows: SetRows, features: Features, value_type: str) -> dict[int, Labels]:
    """Delete the rows whose label has no encoding, and return a summary of each split's labels."""
    rows.delete("label_unfit", f"WHERE ({label_sql(features)}) IS NULL")
    value = f"unnest({label_sql(features)})" if features.label_width > 1 else label_sql(features)
    values, found = f"(SELECT split, ({value})::DOUBLE AS x FROM {rows.view})", {}
    # Scaling by a power of two changes no digit, and keeps the sum of the largest doubles finite.
    figures = (
        f"min(x), max(x), favg(x / 2 ** 64) * 2 ** 64, bool_and(x % 1 = 0), {_size_figures('x', value_type)}"
    )
    by_split = rows.workspace.rows(f"SELECT split, {figures} FROM {values} GROUP BY 1 ORDER BY 1")
    for split, low, high, mean, are_whole, *large in by_split:
        counts = None
        if are_whole and features.label_width == 1 and high - low < _COUNTED_CLASSES:
            query = f"SELECT x, count(*) FROM {values} WHERE split = {split} GROUP BY 1 ORDER BY 1"
            counts = {str(int(x)): count for x, count in rows.workspace.rows(query)}
        found[split] = Labels(value_type, features.label_width, low, high, mean, counts)
        _check_size(rows, "the label", value_type, *large)
        if split == 0 and low == high:
            rows.note("Warning: all rows of the train split have the same label.")
    return found


def check_features(rows: SetRows, features: Features, fields: list[Field], value_type: str) -> None:
    """Tell the user of values that become NaN or 0, or lose digits.

    Raise DataError if one would overflow, or if no feature has any value.
    """
    absent = 0
    for feature, field in zip(features.features, fields, strict=True):
        fits, largest = "value NOTNULL", "value"
        if feature.kind == "category":
            fits, largest = f"value IN (SELECT unnest({literals(feature.vocabulary)}))", "NULL::DOUBLE"
        elif feature.kind == "vector":
            largest = "greatest(list_max(value), -list_min(value))"
        present, unfit, *large = rows.workspace.row(f"""
            SELECT count(*), count(*) FILTER (WHERE NOT coalesce({fits}, false)),
                   {_size_figures(largest, value_type)}
            FROM (SELECT {value_sql(feature, field)} AS value FROM {rows.table}
                  WHERE {field.sql} NOTNULL OR {field.rescued} NOTNULL)
        """)
        _check_size(rows, feature.name, value_type, *large)
        if not present:
            rows.note(f"Warning: {feature.name} has no value in any row.")
            if (absent := absent + 1) == len(fields):
                raise DataError("no feature has a value in any row; were they learnt from other columns?")
        if unfit:
            what = {
                "category": "a value outside the vocabulary, so 0 in all its columns",
                "number": "a value that is no number, so NaN",
                "vector": f"a value that is no list of {feature.width} numbers, so NaN",
            }[feature.kind]
            rows.note(f"{feature.name}: {counted(unfit, 'row has', 'rows have')} {what}.")


def _size_figures(x: str, value_type: str) -> str:
    """Return SQL for the largest magnitude of `x`, and for how many values `value_type` would round."""
    exact = 2 ** (np.finfo(value_type).nmant + 1)
    rounded = f"try_cast({x} AS FLOAT)::DOUBLE <> {x}" if value_type == "float32" else "true"
    return f"max(abs({x})), count(*) FILTER (WHERE abs({x}) > {exact} AND {rounded})"


def _check_size(rows: SetRows, name: str, value_type: str, largest: float | None, rounded: int) -> None:
    advice = "; --value-type float64 keeps them" if value_type == "float32" else ""
    if (largest or 0) > float(np.finfo(value_type).max):
        raise DataError(f"{name} has numbers that float32 would make infinite{advice}")
    if rounded:
        some = counted(rounded, "row")
        rows.note(f"Warning: {name} is so large in {some} that {value_type} loses units{advice}.")
