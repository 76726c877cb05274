"""Reads a model's rows once, a block at a time, and keeps a few summaries for each period."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inferlog.pipeline.query.fields import fields_of
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.report.features import MAX_VALUE_LENGTH, Feature
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.summaries import Floats, Mix, Share, Sketch
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.files.log_line import decode_line

Keys = tuple[str, ...]
_BLOCK_CELLS, _MAX_BLOCK_ROWS = 4_000_000, 65_536
_MAX_VALUES = 200  # of a block, the commonest; so every value with a share of 0.5% is kept
_MAX_PIECES = 64
_TYPES = {bool: "a boolean", str: "text", list: "a list", dict: "an object"}


@dataclass
class FeatureSummary:
    """One feature in one period, without failed calls. The lists have an item for each block of rows."""

    nulls: list[Share] = field(default_factory=list)
    numbers: list[Sketch] = field(default_factory=list)  # for text, its lengths
    values: list[Mix] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)  # how many had each value
    filled: int = 0  # calls that had any
    ends: set[float] = field(default_factory=set)  # two of the numbers, unless all are the same
    null_in_failed: float = 0  # the weight of the failed calls' rows that had none

    def add_numbers(self, sketch: Sketch) -> None:
        self.numbers.append(sketch)
        if len(self.numbers) > _MAX_PIECES:
            self.numbers = [Sketch.pooled(self.numbers).thinned()]


@dataclass
class PeriodSummary:
    """All that is kept of one period's rows."""

    features: list[FeatureSummary]
    latency: FeatureSummary = field(default_factory=FeatureSummary)
    versions: FeatureSummary = field(default_factory=FeatureSummary)
    rows: Share = field(default_factory=lambda: Share(0, 0, 0))  # failed calls' too
    statuses: FeatureSummary = field(default_factory=FeatureSummary)  # of failed calls
    misfits: dict[Keys, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by type


class _Rows:
    """The weights of a block's rows, and which call each row belongs to."""

    def __init__(self, weights: Floats, row_numbers: np.ndarray) -> None:
        self.weights, self.follows = weights, row_numbers > 0
        self.follows[:1] = False
        self.call = np.cumsum(~self.follows) if self.follows.any() else None
        self.whole, self.squares = float(weights.sum()), float(np.square(weights).sum())

    def repeats(self, values: np.ndarray) -> float:
        """Return by what factor batches shrink the sample: a value that a whole batch shares counts once."""
        if self.call is None:
            return 1.0
        near = np.mean((values != np.roll(values, 1))[self.follows])
        far = np.mean(values != np.roll(values, len(values) // 2))
        return float(np.square(np.bincount(self.call)).sum() / len(values)) if near <= far / 2 else 1.0

    def kept(self, present: np.ndarray, values: np.ndarray) -> tuple[Floats, float]:
        """Return the weights of the rows that have a value, and the sum of their squares."""
        weights = self.weights if present.all() else self.weights[present]
        squares = self.squares if weights is self.weights else float(np.square(weights).sum())
        return weights, squares * self.repeats(
            np.where(present, values, 0) if self.call is not None else values
        )

    def calls(self, present: np.ndarray) -> int:
        return int(present.sum()) if self.call is None else len(np.unique(self.call[present]))


def scan(
    parts: list[SelectedRows], periods: list[Period], features: list[Feature], hours: range
) -> list[PeriodSummary]:
    """Return a summary for each period, of the calls in the same `hours` (in milliseconds) of every day.

    `parts` has the baseline's rows, if present is a baseline, and then the rows that are judged.
    """
    scanned = [PeriodSummary([FeatureSummary() for _ in features]) for _ in periods]
    is_struct = {one.keys: pa.types.is_struct(one.type) for one in fields_of(parts[0].schema)}
    columns = [f"epoch_ms(time) AS ms, weight, row, {FAILED} AS failed, rescued, model_version"]
    columns.append("CASE WHEN failed THEN http_status::VARCHAR END AS status")
    columns.append("CASE WHEN row = 0 THEN eval_duration_us::DOUBLE END AS latency")
    for at, one in enumerate(features):
        if one.form == "text":  # long text stays in DuckDB
            columns.append(f"length({one.sql}) AS n{at}")
            columns.append(f"CASE WHEN n{at} <= {MAX_VALUE_LENGTH} THEN {one.sql} END AS f{at}")
        else:
            columns.append(f"{one.sql} AS f{at}")
    where = (
        "" if len(hours) == DAY_MS else f"WHERE epoch_ms(time) % {DAY_MS} BETWEEN {hours[0]} AND {hours[-1]}"
    )
    size = min(_BLOCK_CELLS // len(columns), _MAX_BLOCK_ROWS)
    for rows, is_baseline in zip(reversed(parts), (False, True), strict=False):
        own = [at for at, period in enumerate(periods) if period.is_baseline == is_baseline]
        starts = [periods[at].start for at in own]
        for block in rows.workspace.batches(f"SELECT {', '.join(columns)} FROM {rows.view} {where}", size):
            indexes = np.searchsorted(starts, _array(block["ms"]), "right") - 1
            present = np.flatnonzero(np.bincount(indexes + 1)) - 1
            for at in present[present >= 0]:
                in_period = block if len(present) == 1 else block.filter(indexes == at)
                _add(scanned[own[at]], in_period, features, is_struct)
    return scanned


def _array(column: Any) -> np.ndarray:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _add(period: PeriodSummary, block: Any, features: list[Feature], is_struct: dict[Keys, bool]) -> None:
    rows, ok = _Rows(_array(block["weight"]), _array(block["row"])), ~_array(block["failed"])
    _add_values(period.versions, block["model_version"], rows, np.ones(len(ok), bool))
    period.rows = Share.pooled([period.rows, Share(rows.whole, rows.squares * rows.repeats(ok | True), 0)])
    rescued: dict[Keys, list[int]] = defaultdict(list)
    texts = block["rescued"]
    indexes = np.flatnonzero(_array(texts.is_valid())).tolist()
    for at, text in zip(indexes, texts.drop_null().to_pylist(), strict=True):
        for keys, kind in _misfits(decode_line(text.encode()), (), is_struct):
            period.misfits[keys][kind] += rows.weights[at]
            rescued[keys].append(at)
    if not ok.all():
        _add_failed(period, block.filter(~ok), features)
        block = block.filter(ok)
        rows = _Rows(_array(block["weight"]), _array(block["row"]))
    if not len(block):
        return
    _add_numbers(period.latency, _array(block["latency"]), _Rows(rows.weights, np.zeros(len(block))))
    for at, (feature, seen) in enumerate(zip(features, period.features, strict=True)):
        column = _column(block, at, feature)
        present = _array(column.is_valid()) if column.null_count else np.ones(len(block), bool)
        seen.filled += rows.calls(present)
        if feature.form != "id":
            _add_numbers(seen, _array(column).astype(np.float64, copy=False), rows)
        if feature.form == "text":
            _add_values(seen, block[f"f{at}"], rows, present)
        null = ~present
        if misfit := [
            n for end in range(len(feature.keys)) for n in rescued.get(feature.keys[: end + 1], ())
        ]:
            is_misfit = np.zeros(len(ok), bool)
            is_misfit[misfit] = True
            null &= ~is_misfit[ok]
        seen.nulls.append(
            Share(rows.whole, rows.squares * rows.repeats(null), float(rows.weights[null].sum()))
        )


def _add_failed(period: PeriodSummary, block: Any, features: list[Feature]) -> None:
    rows = _Rows(_array(block["weight"]), _array(block["row"]))
    _add_values(period.statuses, block["status"], rows, np.ones(len(block), bool))
    for at, (feature, seen) in enumerate(zip(features, period.features, strict=True)):
        if (column := _column(block, at, feature)).null_count:
            seen.null_in_failed += float(rows.weights[_array(column.is_null())].sum())


def _column(block: Any, at: int, feature: Feature) -> Any:
    """Return a feature's numbers, which for text are its lengths."""
    return block[f"{'n' if feature.form == 'text' else 'f'}{at}"]


def _add_numbers(seen: FeatureSummary, values: Floats, rows: _Rows) -> None:
    if (present := np.isfinite(values)).any():
        finite = values if present.all() else values[present]
        seen.add_numbers(Sketch.of(finite, *rows.kept(present, values)))
        if len(seen.ends) < 2:
            seen.ends |= {finite.min(), finite.max()}


def _add_values(seen: FeatureSummary, column: Any, rows: _Rows, present: np.ndarray) -> None:
    """Add a block's mix of values. Rows that are `present` but null here count among the others."""
    encoded = pc.dictionary_encode(column)
    count = len(encoded.dictionary)
    codes = _array(encoded.indices.fill_null(count)).astype(np.int64)
    weights, squares = rows.kept(present, codes)
    sums = np.bincount(codes, rows.weights, count + 1)[:count]
    once = codes if rows.call is None else np.unique(rows.call * (count + 1) + codes) % (count + 1)
    top = np.argpartition(-sums, _MAX_VALUES)[:_MAX_VALUES] if count > _MAX_VALUES else np.arange(count)
    values = encoded.dictionary.take(top).to_pylist()
    seen.values.append(Mix(float(weights.sum()), squares, dict(zip(values, sums[top].tolist(), strict=True))))
    seen.calls.update(dict(zip(values, np.bincount(once)[top].tolist(), strict=True)))


def _misfits(members: dict[str, Any], above: Keys, is_struct: dict[Keys, bool]) -> Iterator[tuple[Keys, str]]:
    """Yield each rescued value's path and type. A key with no column may be private: its parent is named."""
    has_strays = False
    for key, value in members.items():
        keys = (*above, key)
        if value is None or (keys not in is_struct and value in ([], {})):
            continue
        if keys not in is_struct:
            has_strays = True
        elif is_struct[keys] and type(value) is dict:
            yield from _misfits(value, keys, is_struct)
        else:
            yield keys, _TYPES.get(type(value), "a number")
    if has_strays and above:
        yield above, "an object"
