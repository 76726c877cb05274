"""The examples of an IDX pair, as records or as messages from which a worker makes the same records."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from inferlog.agents.training.settings import DatasetSettings
from inferlog.pipeline.training.idx_input import Pair
from inferlog.pipeline.training.reader import Batch
from inferlog.pipeline.training.writer import encode_rows, rows_per_block
from inferlog.schemas.files import idx
from inferlog.schemas.tensor import ValueType, pack


@dataclass
class IdxExamples:
    pair: Pair
    sparse: bool
    value_type: ValueType | None  # None: the type that holds the file's values exactly

    @property
    def count(self) -> int:
        return self.pair.features.header.shape[0]

    def records(self) -> Iterator[tuple[int, bytes]]:
        """Blocks of records, each with their number."""
        provenance = idx.encode_import(self.pair.origin).decode()
        for batch in self._batches():
            yield len(batch), encode_rows(batch.features, batch.labels, *self._types(), batch.ids, provenance)

    def messages(self, dataset: str, split: str | None, rules: DatasetSettings | None) -> Iterator[bytes]:
        rules, (value_type, label_type) = rules or DatasetSettings(), self._types()
        if rules.value_type and not self.value_type:
            value_type = label_type = rules.value_type
        common = {
            "dataset": dataset,
            "split": split,
            "value_type": value_type,
            "label_type": None if label_type == value_type else label_type,
            "provenance": idx.encode_import(self.pair.origin).decode(),
        }
        common = {field: value for field, value in common.items() if value is not None}
        for batch in self._batches():
            for uid, features, label in zip(batch.ids, self._features(batch), _labels(batch), strict=False):
                own = {"id": uid, rules.features_field: features, rules.label_field: label}
                yield msgspec.json.encode(own | common)

    def _batches(self) -> Iterator[Batch]:
        features, labels, _ = self.pair
        width = features.header.width + (labels.header.width if labels else 0)
        return self.pair.batches(rows_per_block(width), self.sparse)

    def _types(self) -> tuple[ValueType, ValueType]:
        features, labels, _ = self.pair
        return (
            self.value_type or idx.TYPES[features.header.type].value_type,
            self.value_type or idx.TYPES[(labels or features).header.type].value_type,
        )

    def _features(self, batch: Batch) -> Iterator[Any]:
        rows = batch.features
        if not self.sparse:
            return map(pack, rows)
        return (
            {"shape": rows.shape[1:], "indices": pack(rows.indices[a:b]), "values": pack(rows.data[a:b])}
            for a, b in itertools.pairwise(rows.indptr.tolist())
        )


def _labels(batch: Batch) -> Iterator[Any]:
    if batch.labels is None:
        return itertools.repeat(None)
    if batch.labels.dtype.kind == "f":  # JSON has no NaN
        return map(pack, batch.labels.reshape(len(batch), -1))
    return iter(list(batch.labels.tolist()))
