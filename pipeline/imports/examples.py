"""Turns a CSV, Parquet or libsvm file into training examples, each checked as a worker would check it."""

import hashlib
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from inferlog.agents.training.examples import Dataset
from inferlog.agents.training.settings import DatasetSettings
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.imports.scratch import Scratch
from inferlog.pipeline.imports.table import Table, TableOptions, open_table, vector_as_list
from inferlog.pipeline.store.user_files import numbered_lines
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import libsvm
from inferlog.schemas.files.cells import is_missing
from inferlog.schemas.files.column_types import NUMBERS_ONLY, Role, as_padded_quantity
from inferlog.schemas.files.csv_reader import Row
from inferlog.schemas.files.kinds import Kind
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_MESSAGE_BYTES
from inferlog.schemas.messages.example import decode_as

KINDS = Kind.CSV, Kind.PARQUET, Kind.LIBSVM
_NUMBERS = {int, float, bool}
_LABEL_ADVICE = "give --label-column, or --no-label if there is none, or --no-header"


@dataclass(frozen=True)
class ExampleOptions:
    """Which parts of a row are its features and its label."""

    table: TableOptions
    features: Sequence[str] = ()
    no_label: bool = False
    width: int | None = None
    index_base: int | None = None


class ExampleFile:
    """A file that has been read and checked to its end. Making one raises DataError at a wrong row."""

    def __init__(
        self,
        stream: io.BufferedReader,
        name: str,
        kind: Kind,
        dataset: str,
        datasets: Mapping[str, DatasetSettings],
        options: ExampleOptions,
    ) -> None:
        self._dataset, self._options = dataset, options
        self._settings = datasets.get(dataset) or datasets.get("*") or DatasetSettings()
        self._rules = Dataset(self._settings)
        self._examples: Scratch[tuple[str, bytes]] = Scratch()
        self._hash = hashlib.sha256()
        self.notes: list[str] = []
        if options.no_label and options.table.label:
            raise SetupError("give --label-column or --no-label, not both")
        if kind is Kind.LIBSVM:
            if options.features or options.table != TableOptions():
                raise SetupError(f"{name} is a libsvm file, so the options for columns don't apply")
            self._read_libsvm(stream, name)
            return
        if options.width is not None or options.index_base is not None:
            raise SetupError("--width and --index-base are for libsvm files")
        label = None if options.no_label else options.table.label or self._settings.label_field
        required = {options.table.id: "see --id-column"} if options.table.id else {}
        required |= {label: _LABEL_ADVICE} if label else {}
        required |= dict.fromkeys(options.features, "see --features")
        with open_table(stream, name, options.table, required, self._is_data) as table:
            self._read_table(table, label)
        self.notes += table.notes

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        """Yield each example as JSON, after its place in the file, such as "line 3"."""
        return iter(self._examples)

    @property
    def checksum(self) -> str:
        """A hash of the records, which is the same however the file was saved."""
        return self._hash.hexdigest()

    def _add(self, place: str, features: Any, label: Any, **fields: Any) -> None:
        settings = self._settings
        if settings.split_pct and fields.keys().isdisjoint(("id", "split")):
            # Rows with equal features share a split, so that none is both trained and tested on.
            _, record, _ = self._encoded({settings.features_field: features})
            fields["id"] = hashlib.sha256(record).hexdigest()[:32]
        fields[settings.features_field] = features
        if label is not None:
            fields[settings.label_field] = label
        text, record, example = self._encoded(fields)
        self._hash.update(self._rules.split(example).encode() + record)
        self._examples.append((place, text))

    def _encoded(self, fields: dict[str, Any]) -> tuple[bytes, bytes, Any]:
        """Return an example as JSON, as a shard's record, and as the worker decodes it."""
        fields = {"dataset": self._dataset} | fields
        if b"null" in (text := msgspec.json.encode(fields)):  # which msgspec writes for NaN and infinity
            text = json.dumps(fields, separators=(",", ":")).encode()
        check_text(text)
        try:
            example = decode_as(self._rules.example_type, text)
        except msgspec.DecodeError as error:
            raise DataError(str(error)) from None
        return text, self._rules.encode(example), example

    def _is_data(self, row: Row) -> bool:
        """Return whether the first row of CSV is an example, as in SageMaker's files without a header."""
        cells = [cell for cell in row if not is_missing(cell)]
        if (
            len(cells) > 2
            and cells == list(map(str, range(len(cells))))
            and not self._options.table.no_header
        ):
            if self._options.table.label:
                return False
            raise DataError(
                "the first row, 0, 1, 2 and so on, may be the header that pandas writes; "
                "give --label-column if it is, and else --no-header"
            )
        return all(
            as_padded_quantity(".", cell) is not None or as_padded_quantity(",", cell) is not None
            for cell in cells
        )

    def _read_table(self, table: Table, label: str | None) -> None:
        options = self._options
        if label and not (table.has_header or options.table.label):
            label = "1"
            self.notes.append(
                "There is no header, so the first column is the label; --label-column N names another."
            )
        key = table.require(options.table.id, "see --id-column") if options.table.id else table.find("id")
        label_at = table.require(label, _LABEL_ADVICE) if label else None
        features = [table.require(name, "see --features") for name in options.features]
        if label_at is not None and label_at in (key, *features):
            raise DataError(f"the column {label!r} can't be both the label and a feature or the id")
        own = {"id": key, "split": table.find("split"), "label": label_at}
        fields = {field: at for field, at in own.items() if at is not None and at not in features}
        features = list(dict.fromkeys(features)) or table.others(fields.values())
        if not features:
            raise DataError("no column is left for the features")
        role_of: dict[str, Role] = {"id": "id", "split": "text", "label": "target"}
        roles = {at: role_of[field] for field, at in fields.items()}
        roles |= dict.fromkeys(features, "feature")
        names, first_form = [table.names[at] for at in features], None
        for row in table.rows(roles):
            found = dict(zip(fields, row, strict=False))
            if missing := [field for field, value in found.items() if value is None]:
                raise DataError(f"the row has no {missing[0]}")
            values, value = _features(names, row[len(fields) :]), found.pop("label", None)
            if type(value) in (str, dict):
                raise DataError(f"the label is not a number; {NUMBERS_ONLY['target']}")
            form = f"{len(values)} features" if type(values) is list else f"the shape {values.get('shape')}"
            if form != (first_form := first_form or form):
                raise DataError(f"the row has {form}, and the first row has {first_form}")
            self._add(table.place, values, value, **found)

    def _read_libsvm(self, stream: io.BufferedReader, name: str) -> None:
        rows: Scratch[tuple[int, libsvm.SparseRow]] = Scratch()
        number, highest, has_zero, has_weights = 0, -1, False, False
        try:
            for number, line in numbered_lines(stream, name):
                if len(line) > MAX_MESSAGE_BYTES:
                    raise DataError(f"the line is past the limit of {MAX_MESSAGE_BYTES} bytes")
                if row := libsvm.read_row(line, not self._options.no_label):
                    rows.append((number, row))
                    highest, has_zero = max([highest, *row.indices[-1:]]), has_zero or row.indices[:1] == [0]
                    has_weights = has_weights or row.weight is not None
                has_zero = has_zero or line.startswith(b"# Column indices are zero-based")  # scikit-learn's
            base, width = self._base_and_width(highest, has_zero)
            for number, (labels, weight, query, indices, values) in rows:
                if indices and not base <= indices[0] <= indices[-1] < base + width:
                    raise DataError(
                        f"an index is not from {base} to {base + width - 1}; see --index-base and --width"
                    )
                features = {
                    "shape": [width],
                    "indices": [index - base for index in indices],
                    "values": values,
                }
                extra = {
                    key: value for key, value in (("qid", query), ("weight", weight)) if value is not None
                }
                label = labels[0] if len(labels) == 1 else labels or None
                self._add(f"line {number}", features, label, **({"provenance": extra} if extra else {}))
        except DataError as error:
            raise DataError(f"{name}, line {number}: {error}") from None
        if has_weights:
            self.notes.append(
                "Read label:weight, and kept the weights in the records' metadata, which SageMaker's "
                "algorithms don't read. If the lines have no labels, give --no-label."
            )

    def _base_and_width(self, highest: int, has_zero: bool) -> tuple[int, int]:
        """Return a libsvm file's first index and its number of features, and note what was not stated."""
        base, width = self._options.index_base, self._options.width or self._settings.width
        if base is None:
            base = 0 if has_zero else 1
            if not has_zero and highest != width:
                self.notes.append(
                    "No index is 0, so they count from 1; if they count from 0, give --index-base 0."
                )
        if width is None:
            width = max(highest + 1 - base, 0)
            self.notes.append(
                f"The width is {width}, by the highest index; give all of a dataset's files one --width."
            )
        return base, width


def _features(names: Sequence[str], row: Sequence[Any]) -> Any:
    """Return a row's features: a lone matrix or sparse vector as it is, or else all its numbers in a list."""
    if set(map(type, row)) <= _NUMBERS:
        return list(row)
    if len(row) == 1 and type(only := row[0]) is dict and "values" in only:
        if "size" not in only:
            return {key: value for key, value in only.items() if value is not None}
        # A vector of Spark ML. Rows of one column can be dense or sparse, and a shard's must be alike.
        size = len(only["values"] or ()) if only["size"] is None else only["size"]
        indices = list(range(size)) if only["size"] is None else only.get("indices")
        return {"shape": [size], "indices": indices, "values": only["values"]}
    if len(row) == 1 and type(only := row[0]) is list and only and all(type(one) is list for one in only):
        return only
    numbers = []
    for name, value in zip(names, map(vector_as_list, row), strict=True):
        items = [math.nan if item is None else item for item in (value if type(value) is list else [value])]
        if not set(map(type, items)) <= _NUMBERS:
            raise DataError(f"the column {name!r} doesn't hold numbers; {NUMBERS_ONLY['feature']}")
        numbers += items
    return numbers
