"""A sample of rows in memory, with a loss for each, and the conditions by which they can be divided."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc

from inferlog.pipeline.query.tasks import gathered_by_date
from inferlog.pipeline.report.formatting import printable, rounded
from inferlog.pipeline.report.profiles import MAX_VALUE_LENGTH, MIN_CALLS, Feature, Profile, may_show
from inferlog.pipeline.report.row_choice import RowChoice
from inferlog.pipeline.report.rows import PeriodRows
from inferlog.pipeline.report.summaries import LARGEST, Floats
from inferlog.schemas.calls.times import DAY_MS

MAX_COLUMNS = 100
VERSION = Feature("model_version", "text", "model_version", title="the version", plain_sql="model_version")
_MAX_ROWS, _MAX_CELLS = 100_000, 8_000_000
_MAX_VALUES = 100
_COARSE = np.array([0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.98])
_FINE = np.arange(1, 100) / 100


@dataclass(frozen=True)
class Condition:
    """A column's rows whose code lies in `codes`: one value of a category, or a range of numbers."""

    column: "Column"
    codes: range

    @property
    def rows(self) -> np.ndarray:
        return np.asarray((self.column.codes >= self.codes.start) & (self.column.codes < self.codes.stop))

    @property
    def value(self) -> Any:
        """The category or the single number, or else the range as {"from": 30, "below": 40}."""
        column, (start, stop) = self.column, (self.codes.start, self.codes.stop)
        if column.numbers is None or (column.is_discrete and len(self.codes) == 1):
            return column.values[start]
        bounds = {"from": column.values[start]} if start else {}
        return bounds | ({"below": column.values[stop]} if stop < len(column.values) else {})

    @property
    def choice(self) -> RowChoice:
        feature, value = self.column.feature, self.value
        ends: dict[Any, Any] = value if isinstance(value, dict) else {"is": value}
        return RowChoice.all_of(
            RowChoice.comparing(feature.key, feature.plain_sql, *end) for end in ends.items()
        )

    def __str__(self) -> str:
        name, value = self.column.feature.name, self.value
        if not isinstance(value, dict):
            return f'{name} is "{printable(value)}"' if isinstance(value, str) else f"{name} is {value:,}"
        ends = (f"{'at least' if end == 'from' else 'below'} {x:,}" for end, x in value.items())
        return f"{name} is {' and '.join(ends)}"


@dataclass(eq=False)
class Column:
    """A feature of the sampled rows. A code is an index into `values`, or their number for no value."""

    feature: Feature
    codes: np.ndarray
    values: list[Any]  # the categories, or the lower end of each range
    numbers: Floats | None = None
    is_discrete: bool = False  # each range holds one number

    @classmethod
    def of_numbers(cls, feature: Feature, numbers: Floats, ranks: Floats = _COARSE) -> Self:
        """Return the column cut at round numbers near these quantiles, or at each of its few values."""
        is_there = abs(numbers) < LARGEST
        known = np.sort(numbers[is_there][:: len(numbers) // 20_000 + 1])
        edges = np.unique(known)
        if not (is_discrete := len(edges) <= len(_COARSE)):
            at = (
                (ranks * len(known))
                .astype(int)
                .clip(MIN_CALLS, len(known) - MIN_CALLS)
                .clip(0, len(known) - 1)
            )
            spread = float(known[len(known) * 3 // 4] - known[len(known) // 4])
            edges = np.unique(
                [known[0], *(x for x in (rounded(x, spread) for x in known[at]) if x > known[0])]
            )
        codes = np.where(is_there, (np.searchsorted(edges, numbers, "right") - 1).clip(0), len(edges))
        values = [int(x) if x.is_integer() and abs(x) < 2**53 else x for x in edges.tolist()]
        return cls(feature, codes.astype(np.uint8), values, numbers, is_discrete)

    @classmethod
    def of_text(cls, feature: Feature, texts: Any, first_rows: np.ndarray, shown: set[str]) -> Self:
        """Return the column's commonest values that may be shown, which those in `shown` are known to be."""
        encoded = pc.dictionary_encode(texts.combine_chunks())
        count = len(encoded.dictionary)
        indexes = encoded.indices.fill_null(count).to_numpy()
        calls = np.bincount(indexes[first_rows], minlength=count + 1)
        top = np.argsort(-np.bincount(indexes, minlength=count + 1)[:count], kind="stable")[:_MAX_VALUES]
        named = {
            at: value
            for at, value in zip(top.tolist(), encoded.dictionary.take(top).to_pylist(), strict=True)
            if feature is VERSION or value in shown or may_show(value, calls[at])
        }
        codes = np.full(count + 1, len(named), np.uint8)
        codes[list(named)] = range(len(named))
        return cls(feature, codes[indexes], list(named.values()))

    @cached_property
    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """The first code of each possible condition, and the code after its last."""
        count = len(self.values)
        if self.numbers is None:
            return np.arange(count), np.arange(count) + 1
        starts, stops = np.triu_indices(count + 1, 1)
        return starts[stops - starts < count], stops[stops - starts < count]

    def finer(self) -> "Column":
        """Return the column with a range for each percentile."""
        return self if self.numbers is None else Column.of_numbers(self.feature, self.numbers, _FINE)


def dividing(profiles: list[Profile]) -> list[Profile]:
    """Return the inputs and tags that can divide rows, with categories first."""
    usable = (one for one in profiles if one.numbers or one.mixes)
    inputs = (one for one in usable if not one.feature.column.startswith("outputs"))
    return sorted(inputs, key=lambda one: not one.mixes)


@dataclass
class Sample:
    """Rows that were drawn by their hash, so that the same rows give the same report."""

    periods: np.ndarray
    weights: Floats
    time_of_day: np.ndarray  # in milliseconds
    columns: list[Column]
    losses: list[Floats]  # NaN where a row has none

    @classmethod
    def read(
        cls,
        calls: PeriodRows,
        profiles: list[Profile],
        rows: str,
        count: int,
        losses: list[str],
        joins: list[str],
    ) -> Self:
        """Return a sample, with these losses, of about `count` rows. `rows` is a FROM clause with `key`.

        Each `{}` in it stands for one of the queries `joins`, which have a `key` too.
        """
        features = [VERSION, *(one.feature for one in profiles)]
        share = min(_MAX_ROWS, _MAX_CELLS // len(features)) / max(count, 1)
        columns = ["key", "period", "weight", f"epoch_ms(time) % {DAY_MS}", "row = 0"]
        columns += [f"({loss})::DOUBLE" for loss in losses]
        columns.append("model_version")
        for profile in profiles:
            sql = profile.feature.sql
            if profile.feature.form == "text":  # long text stays in DuckDB
                sql = (
                    f"if(length({sql}) <= {MAX_VALUE_LENGTH}, {sql}, NULL)"
                    if profile.mixes
                    else f"length({sql})"
                )
            columns.append(sql)
        is_drawn = f"key % 1000000 < {share * 1e6}"
        # Every task gets a copy of these, so they hold only the sample's rows.
        drawn = [calls.workspace.create_table("drawn", f"FROM ({one}) WHERE {is_drawn}") for one in joins]
        query = f"SELECT {', '.join(columns)} FROM {rows.format(*drawn)} WHERE {is_drawn}"
        arrays = iter(
            gathered_by_date(calls.workspace, query).sort_by("key").columns[1:]
        )  # rows come in any order
        periods, weights, time_of_day, first_rows, *values = (
            next(arrays).to_numpy() for _ in range(4 + len(losses))
        )
        found = [Column.of_text(VERSION, next(arrays), first_rows, set())]
        for profile, array in zip(profiles, arrays, strict=True):
            if profile.mixes:
                found.append(
                    Column.of_text(profile.feature, array, first_rows, set(profile.mixes[0].weights))
                )
            else:
                found.append(Column.of_numbers(profile.feature, array.to_numpy().astype(np.float64)))
        divide = [one for one in found if len(one.values) > (one.numbers is not None) and np.ptp(one.codes)]
        return cls(periods.astype(np.int64), weights, time_of_day, divide, values)
