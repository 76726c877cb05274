"""Reads the data that a model was trained on, as the baseline for its inputs.

Columns match a request's fields by name, in any letter case. If none matches and the requests have one list
of numbers, the columns other than the id and the label are that list's items, in order. A column that exists
only in the names of a folder's partitions is not read.

A column that no request has is a `nulls` finding. It is only a note if it is an id or a date, or if it may be
the label because no column is named `label`, `target` or `y`.
"""

import os
import posixpath
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.imports.table import Table, TableOptions, open_table, table_files, vector_as_list
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.query.fields import Field, fields_of
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import number_of, text_of
from inferlog.pipeline.report.changes import Change
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import printable
from inferlog.pipeline.report.measures import Effect
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.profiles import (
    Feature,
    PeriodSummary,
    Profile,
    is_personal,
    names_id,
    profile_of,
    scan,
    title_of,
    type_of,
)
from inferlog.pipeline.report.summaries import Sketch
from inferlog.pipeline.store.store import StorageSettings, Store
from inferlog.pipeline.store.user_files import is_link, open_input, without_secrets
from inferlog.pipeline.tables.columns import FIXED, GROWING
from inferlog.pipeline.training.arrays import as_batch
from inferlog.pipeline.training.sets.features import FEATURES, Features, decode_features
from inferlog.pipeline.training.sets.stored import StoredSet, find_set
from inferlog.pipeline.training.shards import shard_blocks
from inferlog.schemas.calls.body import flattened
from inferlog.schemas.calls.field_path import column_name
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.column_types import Role
from inferlog.schemas.files.csv_reader import column_key
from inferlog.schemas.files.snapshot import CONTENT_TYPE

_MAX_ROWS, _MAX_CELLS = 100_000, 3_000_000
_LABELS = {"label", "target", "y"}
_NOT_FEATURES = {"id", "row", "time", "weight", *_LABELS}
_BOOKKEEPING = re.compile(
    r"(.*_)?(date|datetime|timestamp|ts|dt|at|split|fold)|index|prediction|sample_weight"
)
_PSEUDONYM_LENGTH = 64


@dataclass(frozen=True)
class TrainingData:
    """Where the training data is: a CSV or Parquet file, a folder of Parquet files, or a set of `dataset`."""

    url: str
    storage: StorageSettings
    options: TableOptions = field(default_factory=TableOptions)
    is_set: bool = False

    @classmethod
    def find(
        cls, text: str, store: Store, model: str, storage: StorageSettings, options: TableOptions
    ) -> Self:
        """Return the data that a user means by a file, or by a set's name, folder or manifest."""
        if url := find_set(text, store, model, storage):
            return cls(url, storage, options, is_set=True)
        if not (is_link(text) or "://" in text or os.path.exists(text)):
            raise SetupError(
                f"--baseline {text!r} is no file, no training set of {model!r} and no time. "
                "It takes a date, or FROM..UNTIL without the end, as in 30d..7d"
            )
        return cls(text, storage, options)

    @property
    def name(self) -> str:
        return printable(posixpath.basename(without_secrets(self.url).rstrip("/")))

    def compare(
        self,
        rows: SelectedRows,
        periods: list[Period],
        features: list[Feature],
        profiles: list[Profile],
        scanned: list[PeriodSummary],
        note: Callable[[str], None],
    ) -> list[Finding]:
        """Add the training data to its inputs' profiles. Return findings on those absent or of another type.

        `scanned` has the summaries that the profiles were made from.
        """
        fields = [
            one
            for one in fields_of(rows.schema)
            if one.names[0] in GROWING and not (one.depth and pa.types.is_struct(one.item))
        ]
        columns = (
            _read_set(self, fields)
            if self.is_set
            else _read_files(self, table_files(self.url, self.storage), fields, note)
        )
        arrays, findings = {}, []
        always = Change(list(range(len(periods))), [len(periods)], Effect(0, 1))
        for own, values in columns.values.items():
            arrays[own] = array = _as_array(values, own)
            if 2 * (len(array) - array.null_count) < sum(value is not None for value in values):
                del arrays[own]
                name = title_of(own).removeprefix("request.")
                text = f"{name} was {type_of(own)}, unlike in the training data"
                findings.append(Finding("type", str(own), text, always, periods, harm=1, subject=name))
        names = {str(one): one for one in arrays}
        matched = [at for at, one in enumerate(profiles) if one.feature.column.partition("[")[0] in names]
        matched = [at for at in matched if not _is_hashed(profiles[at])]
        summary = _scanned(rows, arrays, columns.weights, [features[at] for at in matched])
        for at, seen in zip(matched, summary.features, strict=True):
            seen.numbers = [_snapped(one, profiles[at]) for one in seen.numbers]
            if names[features[at].column.partition("[")[0]] in columns.one_hot:
                seen.nulls = []
            profiles[at] = replace(
                profile_of(features[at], [*(one.features[at] for one in scanned), seen]), has_training=True
            )
        others = [
            one.feature.name
            for one in profiles
            if not one.has_training and one.feature.keys[:1] == ("request",)
        ]
        inputs = counted(len(matched), "input is", "inputs are")
        note(f"{inputs} compared with {counted(len(columns.weights), 'row')} of {self.name}.")
        if others:
            note(f"Compared with earlier days instead: {listed(others, 5)}.")
        known = {column_key(one.keys[-1]) for one in fields_of(rows.schema)}
        unmatched = [name for name in columns.unmatched if not is_personal(name)]
        absent = [name for name in unmatched if not (names_id(name) or column_key(name) in known)]
        lacking = [name for name in absent if not _BOOKKEEPING.fullmatch(column_key(name))]
        # Where no column is known to be the label, any of these may be that.
        if lacking and columns.has_label:
            text = f"no request had {listed(map(printable, lacking), 5)}, which the training data has"
            findings.append(
                Finding(
                    "nulls",
                    f"request.{column_name(lacking[0])}",
                    text,
                    always,
                    periods,
                    harm=1,
                    subject=printable(lacking[0]),
                )
            )
        elif unmatched:
            note(f"In the training data, but in no request: {listed(map(printable, unmatched), 5)}.")
        return findings


@dataclass
class _Columns:
    """A sample of the training rows, as the values of the calls' fields that they match."""

    values: dict[Field, Sequence[Any]]
    weights: Sequence[float]
    unmatched: list[str]  # names of the other columns
    has_label: bool = True  # a column that is known to be the label, and so is not among those
    one_hot: frozenset[Field] = frozenset()  # where a null can't be told from a rare category

    def add(self, own: Field, values: Sequence[Any]) -> None:
        """Add a field's values, or for a column of objects those of each member."""
        if not pa.types.is_struct(own.type):
            self.values[own] = values
            return
        objects = [one if type(one) is dict else {} for one in values]
        members = {one.keys[-1]: one for one in fields_of(own.type, own) if one.names[:-1] == own.names}
        for key in dict.fromkeys(key for one in objects for key in one):
            if not (member := members.get(key)):
                self.unmatched.append(".".join((*own.keys[1:], key)))
            elif not (member.depth and pa.types.is_struct(member.item)):
                self.add(member, [one.get(key) for one in objects])


def _is_hashed(profile: Profile) -> bool:
    """Return whether redaction hashed the column, which leaves nothing to compare with the plain values."""
    lengths = Sketch.pooled(profile.numbers).values if profile.role == "text" else ()
    return len(lengths) > 0 and set(lengths) == {_PSEUDONYM_LENGTH}


def _snapped(trained: Sketch, profile: Profile) -> Sketch:
    """Return the sketch with the served value in place of each that is only its float32."""
    if not len(served := np.unique(Sketch.pooled(profile.numbers).values)):
        return trained
    nearest = served[np.searchsorted((served[1:] + served[:-1]) / 2, trained.values)]
    return replace(
        trained, values=np.where(np.isclose(nearest, trained.values, 1e-6, 0), nearest, trained.values)
    )


def _matching(names: Sequence[str], fields: list[Field]) -> dict[int, Field]:
    """Return the field for each of these columns that has one. A bare name is that of a request's field."""
    by_key: dict[str, Field] = {}
    for spell in (str, column_key, lambda name: column_key(column_name(name))):
        for one in fields:
            path = one.keys[1:] if one.keys[0] == "request" else one.keys
            for name in (".".join(path), ".".join(one.keys)):
                by_key.setdefault(spell(name), one)
    # An input may be nested, as in {"features": {"age": 40}}.
    for one in fields:
        if one.keys[0] == "request" and sum(other.keys[-1] == one.keys[-1] for other in fields) == 1:
            by_key.setdefault(column_key(column_name(one.keys[-1])), one)
    found: dict[Field, int] = {}
    for at, name in enumerate(names):
        if own := by_key.get(name) or by_key.get(column_key(column_name(name))):
            found.setdefault(own, at)
    return {at: own for own, at in found.items()}


def _read_files(
    data: TrainingData, urls: list[str], fields: list[Field], note: Callable[[str], None]
) -> _Columns:
    """Read files of the user's, or the Parquet shards of a set."""
    sample: _Reservoir | None = None
    names: Sequence[str] = ()
    for url in urls:
        with (
            open_input(url, data.storage) as stream,
            open_table(stream, data.name, data.options, {}) as table,
        ):
            if (names := names or table.names) != table.names:
                raise DataError("its files don't all have the same columns in the same order")
            free = [at for at in table.others(()) if not (data.is_set and table.names[at] in _NOT_FEATURES)]
            found = _matching([table.names[at] for at in free], fields)
            by_name = {free[at]: own for at, own in found.items()}
            unmatched = [
                at for at in free if at not in by_name and column_key(table.names[at]) not in _NOT_FEATURES
            ]
            roles: dict[int, Role] = {
                at: "text" if own.type == pa.string() else "any" for at, own in by_name.items()
            }
            vector = None if by_name else _only_vector(table, fields)
            roles = roles or dict.fromkeys(unmatched, "any")
            weight: dict[int, Role] = {table.require("weight", ""): "any"} if data.is_set else {}
            sample = sample or _Reservoir(len(roles))
            sample.add(table.rows(roles | weight))
    assert sample
    for text in table.notes:
        note(text)
    values = list(zip(*sample.rows, strict=True))
    weights = values.pop() if data.is_set else [1.0] * len(sample.rows)
    if vector:
        return _Columns({vector: list(map(list, sample.rows))}, weights, [])
    has_label = data.is_set or not _LABELS.isdisjoint(map(column_key, table.names))
    columns = _Columns({}, weights, [table.names[at] for at in unmatched], has_label)
    for own, column in zip(by_name.values(), values, strict=True):
        columns.add(own, column)
    return columns


def _only_vector(table: Table, fields: list[Field]) -> Field:
    """Return the requests' one list of numbers, whose items a file's columns then are, in their order."""
    inputs = [one for one in fields if one.keys[0] == "request"]
    if len(vectors := [one for one in inputs if one.depth and one.holds_numbers]) == 1:
        return vectors[0]
    have = listed(
        (title_of(one).removeprefix("request.") for one in inputs if not is_personal(*one.keys)), 10
    )
    raise DataError(
        f"no column is an input of the model: the columns are {listed(map(printable, table.names), 10)}, "
        f"and the requests have {have or 'no fields'}"
    )


def _read_set(data: TrainingData, fields: list[Field]) -> _Columns:
    """Read the first split of a training set, which is the one to train on."""
    stored = StoredSet.open(data.url, data.storage)
    folder, shards = stored.folder, stored.train_shards
    if (described := folder.read(FEATURES)) is None:
        raise SetupError(
            f"{data.name} has no {FEATURES}; a baseline is a recordio or parquet set of `dataset`"
        )
    if stored.provenance.content_type != CONTENT_TYPE:
        return _read_files(data, [one.url for one in shards], fields, lambda _: None)
    features = decode_features(described, folder.url(FEATURES))
    sample = _Reservoir(len(features.names))
    for batch in map(as_batch, shard_blocks(shards, data.storage)):
        sample.add(map(np.copy, np.column_stack([batch.features, batch.weights])))
    matrix = np.array(sample.rows)
    found = _matching([".".join(one.path) for one in features.features], fields)
    decoded = list(_decoded(features, matrix))
    return _Columns(
        {own: decoded[at] for at, own in found.items()},
        matrix[:, -1].tolist(),
        [one.name for at, one in enumerate(features.features) if at not in found],
        one_hot=frozenset(own for at, own in found.items() if features.features[at].kind == "category"),
    )


def _decoded(features: Features, matrix: np.ndarray) -> Iterator[list[Any]]:
    """Yield each feature's values, as they were before they were encoded."""
    start = 0
    for feature in features.features:
        own, start = matrix[:, start : start + feature.width], start + feature.width
        if feature.kind == "category":
            yield [feature.vocabulary[row.argmax()] if row.any() else None for row in own]
        else:
            values = (own[:, 0] if feature.kind == "number" else own).tolist()
            yield [
                None if is_null else one for one, is_null in zip(values, np.isnan(own).all(1), strict=True)
            ]


class _Reservoir:
    """An even sample of rows, of a size that suits their width."""

    def __init__(self, width: int) -> None:
        self.rows: list[Any] = []
        self._size, self._seen, self._random = (
            min(_MAX_ROWS, _MAX_CELLS // max(width, 1)),
            0,
            random.Random(0),
        )

    def add(self, rows: Iterable[Any]) -> None:
        for row in rows:
            self._seen += 1
            if len(self.rows) < self._size:
                self.rows.append(row)
            elif (at := self._random.randrange(self._seen)) < self._size:
                self.rows[at] = row


def _as_array(values: Sequence[Any], own: Field) -> Any:
    """Return the values as the field's column would hold them, with null for those of another type."""
    kind = pa.bool_() if own.item == pa.bool_() else pa.float64() if own.holds_numbers else pa.string()

    def item(value: Any) -> Any:
        if kind == pa.bool_():
            return bool(number) if (number := number_of(value)) in (0, 1) else None
        return number_of(value) if own.holds_numbers else text_of(value)

    if not own.depth:
        return pa.array(map(item, values), kind, size=len(values))
    lists = [None if value is None else [*map(item, flattened(vector_as_list(value)))] for value in values]
    array = pa.array(
        [one if one is None or any(x is not None for x in one) or not one else None for one in lists],
        pa.list_(kind),
    )
    for _ in range(own.depth - 1):
        array = pa.ListArray.from_arrays(np.arange(len(array) + 1), array, mask=array.is_null())
    return array


def _scanned(
    rows: SelectedRows, arrays: dict[Field, Any], weights: Sequence[float], features: list[Feature]
) -> PeriodSummary:
    """Return the summaries of the training rows, which are scanned as one day of calls would be."""

    def nested(above: tuple[str, ...]) -> dict[str, Any]:
        below = dict.fromkeys(
            one.names[: len(above) + 1] for one in arrays if one.names[: len(above)] == above
        )
        leaves = {one.names: array for one, array in arrays.items()}
        return {
            names[-1]: leaves[names] if names in leaves else pa.record_batch(nested(names)).to_struct_array()
            for names in below
        }

    count = len(weights)
    own = {"time": [0] * count, "row": [0] * count, "weight": weights}
    fixed = {
        one.name: pa.array(own[one.name], one.type) if one.name in own else pa.nulls(count, one.type)
        for one in FIXED
    }
    view = rows.workspace.copy_arrow("training", pa.table(fixed | nested(())))
    day = range(DAY_MS)
    return scan([replace(rows, view=view)], [Period(0, DAY_MS, day)], None, features, day)[0]
