"""Checks that AWS's readers can take a training set, and sums up its labels and sources."""

import math
from collections import Counter
from typing import Any

import msgspec
import numpy as np

from inferlog.schemas.files import idx
from inferlog.schemas.files.record_block import Block, Form
from inferlog.schemas.files.snapshot import Labels
from inferlog.schemas.tensor import Array

_MAX_CLASSES = 1000


class Survey:
    """The checks and totals over all splits. `decode_block` has checked that the rows have one form."""

    def __init__(self, allow_empty_rows: bool) -> None:
        self._allow_empty_rows = allow_empty_rows
        self._labels: dict[str, LabelTally] = {}
        self._imports: Counter[bytes] = Counter()
        self.form: Form | None = None
        self.warnings: dict[str, str] = {}  # by kind, the first of each

    def add(self, split: str, block: Block) -> None:
        self.form, location, values = block.form, block.location, block.values
        if not block.form.width:
            raise location.error(0, "the row has no features")
        location.refuse(np.nonzero(~np.isfinite(block.labels))[0], "the label is not finite")
        location.refuse(values.rows_with(np.isinf(values.flat)), "a feature is infinite")
        if not self._allow_empty_rows:
            location.refuse(
                np.diff(values.offsets) == 0,
                "an all-zero sparse row, on which XGBoost's container crashes; set xgboost_empty_rows "
                "for the dataset, or pass --allow-empty-rows for another algorithm",
            )
        if "order" not in self.warnings and len(rows := _unordered_rows(block)):
            advice = "on which MXNet, and so several of SageMaker's algorithms, compute wrongly"
            cause = f"a row's indices are out of order, {advice}; sort them in the producer"
            self.warnings["order"] = str(location.error(rows[0], cause))
        if "matrix" not in self.warnings and block.has_matrices():
            self.warnings["matrix"] = (
                f"{location.name} has rows that are matrices. feature_dim counts their cells, but AWS's "
                "reader keeps the shape, and XGBoost fails on it; "
                f"send them flat, as shape [{block.form.width}]"
            )
        if block.form.label_width:
            self._labels.setdefault(split, LabelTally()).add(block.labels)
        for provenance, count in Counter(block.metadata()).items():
            if provenance and '"idx"' in provenance and (origin := idx.decode_import(provenance)):
                self._imports[msgspec.json.encode(origin)] += count

    def labels(self, split: str) -> Labels | None:
        tally = self._labels.get(split)
        if not (tally and self.form and self.form.label_type):
            return None
        return tally.summary(self.form.label_type, self.form.label_width)

    def idx_sources(self) -> list[dict[str, Any]]:
        return [msgspec.json.decode(origin) | {"records": count} for origin, count in self._imports.items()]


def _unordered_rows(block: Block) -> Array:
    falls = np.append(False, block.keys[1:] < block.keys[:-1])
    starts = block.values.offsets
    falls[starts[starts < len(falls)]] = False
    return block.values.rows_with(falls)


class LabelTally:
    def __init__(self) -> None:
        self.min, self.max, self.mean, self._count = math.inf, -math.inf, 0.0, 0
        self.classes: Counter[float] | None = Counter()

    def summary(self, value_type: str, width: int) -> Labels:
        counts = {str(int(label)): n for label, n in sorted(self.classes.items())} if self.classes else None
        return Labels(value_type, width, self.min, self.max, self.mean, counts)

    def add(self, labels: Array) -> None:
        labels = labels.astype(np.float64)
        self.min, self.max = min(self.min, float(labels.min())), max(self.max, float(labels.max()))
        before, self._count = self._count, self._count + labels.size
        # Divided first: the sum of large doubles would overflow.
        self.mean = self.mean * (before / self._count) + float((labels / self._count).sum())
        if self.classes is not None:
            self.classes.update(labels.ravel().tolist())
            if labels.shape[1] > 1 or len(self.classes) > _MAX_CLASSES or (labels % 1).any():
                self.classes = None
