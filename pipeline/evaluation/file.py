"""Reads a user's file of labels: CSV, JSONL, Parquet, or SageMaker's ground truth.

A cell that can be read in two ways is an error.

A row whose label is empty, a word such as NULL, or a spreadsheet's error such as #N/A is skipped and counted.
If the file has a `model` column and the user names a model, the rows of other models are skipped.
`schemas.files.csv_reader` finds a CSV's separator and header, and `schemas.files.cells` reads its ids and
times.
"""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import lines_of, open_input, without_secrets
from inferlog.pipeline.tables.extra import require_extra
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import DecimalMark, IdColumn, as_number, is_missing, time_of
from inferlog.schemas.files.csv_reader import CsvReader, column_key, split_rows
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.json_text import check_text, null_non_finite
from inferlog.schemas.messages.label import Label, StoredLabel, checked

# A row's values by the name of the message's field. A key is absent where the row has no such value.
_Values = dict[str, Any]


@dataclass(frozen=True)
class FileOptions:
    """The user's names for a file's columns, which must then exist, and how its cells are written."""

    id: str | None = None
    row: str | None = None
    label: str | None = None
    time: str | None = None
    time_format: str | None = None
    decimal: DecimalMark | None = None
    no_header: bool = False
    item: str | None = None
    item_field: str | None = None  # the calls' field, whose name the column of items may have too

    def columns(self, header: Iterable[str], advice: str = "") -> dict[str, int]:
        """Return the position of each field's column. If one is missing, the error ends with `advice`."""
        names = [column_key(name) for name in header]
        columns: dict[str, int] = {}
        for field in ("id", "label", "row", "time", "model", "item", "call_time_ms"):
            chosen = getattr(self, field, None)
            wanted = [column_key(chosen)] if chosen else [field, "time_ms"] if field == "time" else [field]
            if field == "item" and not chosen:
                usual = map(column_key, ("item", (self.item_field or "item").rpartition(".")[2], "item_id"))
                free = [name for at, name in enumerate(names) if at not in columns.values()]
                wanted = [name for name in usual if name in free][:1]
            found = [at for at, name in enumerate(names) if name in wanted]
            if len(found) > 1:
                raise DataError(f"{len(found)} columns are named {' or '.join(wanted)}; rename one")
            if found:
                columns[field] = found[0]
            elif chosen or field in ("id", "label"):
                shown = ", ".join(repr(name[:40]) for name in names[:20])
                raise DataError(
                    f"no column is named {chosen or field!r}, only {shown}; give --{field}-column{advice}"
                )
        return columns


class LabelFile:
    """The labels in a file. Iterating raises DataError at the first line that can't be read, and names it."""

    def __init__(self, url: str, storage: StorageSettings, model: str | None, options: FileOptions) -> None:
        self.url, self.name = url, without_secrets(url)
        self._storage, self._model, self._options = storage, model, options
        self._location, self._empty, self._others = "", 0, 0
        self._csv_notes: list[str] = []

    def __iter__(self) -> Iterator[StoredLabel]:
        count = 0
        readers = {Kind.CSV: self._csv, Kind.TEXT: self._csv, Kind.PARQUET: self._parquet}
        readers |= {Kind.JSONL: self._jsonl, Kind.EMPTY: self._jsonl}
        with open_input(self.url, self._storage) as stream:
            if (kind := kind_of(stream.peek())) not in readers:
                raise DataError(f"{self.name}: expected CSV, JSONL or Parquet, but the file is {kind}")
            try:
                for values in readers[kind](stream):
                    if label := self._label(values):
                        count += 1
                        yield label
            except (DataError, msgspec.MsgspecError, csv.Error) as error:
                raise DataError(f"{self.name}{self._location}: {error}") from None
        if not count:
            raise DataError(" ".join([f"{self.name} has no labels.", *self.notes()]))

    def notes(self) -> list[str]:
        """Return sentences on what was skipped or read in a special way, once the file has been read."""
        counts = (self._empty, "with an empty label"), (self._others, "of other models")
        return self._csv_notes + [f"Passed over {counted(n, 'row')} {which}." for n, which in counts if n]

    def _label(self, values: _Values) -> StoredLabel | None:
        model = values.get("model") or self._model
        if model is None:
            raise DataError("no model is named; give --model")
        if self._model not in (None, str(model)):
            self._others += 1
            return None
        if values.get("label", "") == "":
            self._empty += 1
            return None
        if values.get("id") in (None, ""):
            raise DataError("the label has no id")
        if values.get("item") == "" or values.get("row") is not None:
            values.pop("item", None)
        if values.get("call_time_ms") is not None:
            values["call_time_ms"] = time_of(values["call_time_ms"], self._options.time_format)
        label = checked(msgspec.convert(values | {"model": str(model)}, Label, strict=False))
        if values.get("time") is not None:
            label.time_ms = time_of(values["time"], self._options.time_format)
        return label

    def _csv(self, stream: io.BufferedReader) -> Iterator[_Values]:
        options = self._options
        table = CsvReader(stream, [options.id or "id", options.label or "label"], not options.no_header)
        columns = _csv_columns(table, options)
        ids = {name: IdColumn(table.sample, columns[name]) for name in ("id", "item") if name in columns}
        try:
            for row in table:
                self._location = table.location()
                values: _Values = {name: row[at] for name, at in columns.items() if not is_missing(row[at])}
                if "label" in values:
                    values["label"] = label_of(values["label"], options.decimal, table.separator)
                    values["id"] = ids["id"].read(row[columns["id"]])
                    if "item" in values and "row" not in values:
                        values["item"] = ids["item"].read(values["item"], "item")
                yield values
        finally:
            self._location = table.location()
        self._csv_notes = list(table.notes("; if it is, give --no-header"))
        if converted := sum(column.converted for column in ids.values()):
            self._csv_notes.append(
                f'Read {counted(converted, "id")} of the form 42.0 as 42; write ="42.0" to keep the text.'
            )

    def _jsonl(self, stream: io.BufferedReader) -> Iterator[_Values]:
        for number, line in lines_of(stream, self.name):
            self._location = f", line {number}"
            check_text(line)
            text, non_finite = null_non_finite(line)
            members = msgspec.json.decode(text, type=dict[str, Any])
            if "groundTruthData" in members:
                yield _ground_truth(msgspec.convert(members, _GroundTruth, strict=False))
                continue
            # A line may leave out a row, an item or a time, though other lines have them.
            optional = [name for name in (self._options.row, self._options.item, self._options.time) if name]
            absent = {name for name in optional if column_key(name) not in map(column_key, members)}
            members |= dict.fromkeys(absent)
            row = list(members.values())
            values = {field: row[at] for field, at in self._options.columns(members).items()}
            if non_finite and values["label"] is None:
                del values["label"]
            yield values

    def _parquet(self, stream: io.BufferedReader) -> Iterator[_Values]:
        require_extra()
        from inferlog.pipeline.imports.parquet import open_parquet

        with open_parquet(stream) as file:
            columns = self._options.columns(file.names)
            for number, row in enumerate(file.rows([file.names[at] for at in columns.values()]), 1):
                self._location = f", row {number}"
                yield {field: value for field, value in zip(columns, row, strict=True) if value is not None}


def _csv_columns(table: CsvReader, options: FileOptions) -> dict[str, int]:
    if table.header:
        return options.columns(table.names)
    if not options.no_header:  # this raises, and shows the row that is most like a header
        widest = max(table.sample, key=lambda row: sum(map(bool, row)), default=[])
        options.columns(widest, ", or --no-header if the file has no header")
        raise DataError("the header is not in the first 20 lines")
    if any({"id", "label"} <= set(map(column_key, row)) for row in table.sample):
        raise DataError("the file has a header with id and label, so leave out --no-header")
    if len(table.names) == 2 and not (options.id or options.label):
        return options.columns(["id", "label"])
    return options.columns(table.names, " with its number")


class _Data(msgspec.Struct):
    data: str | int | float
    encoding: str = "CSV"


class _Event(msgspec.Struct, rename="camel"):
    event_id: str | int


class _GroundTruth(msgspec.Struct, rename="camel"):
    ground_truth_data: _Data
    event_metadata: _Event


def _ground_truth(line: _GroundTruth) -> _Values:
    """Return a line's id and label. Several values, split by commas or lines, label the rows of a batch."""
    values: _Values = {"id": line.event_metadata.event_id}
    data, encoding = str(line.ground_truth_data.data), line.ground_truth_data.encoding.upper()
    if encoding == "JSON":
        return values | {"label": msgspec.json.decode(data)}
    if encoding != "CSV":
        raise DataError("the ground truth's encoding is neither CSV nor JSON")
    rows = [
        [None if is_missing(cell.strip()) else label_of(cell.strip(), ".", ",") for cell in row]
        for row in split_rows(io.StringIO(data, newline=""), ",", strict=False)
    ]
    labels = [row[0] if len(row) == 1 else row for row in rows]
    return values if labels in ([], [None]) else values | {"label": labels[0] if len(labels) == 1 else labels}


def label_of(cell: str, decimal: DecimalMark | None, separator: str) -> Any:
    """Return the cell as a boolean, a JSON list or object, a number, or else text.

    Without `decimal`, a number that differs with the decimal mark, such as 1,234, raises DataError.
    """
    if (word := cell.lower()) in ("true", "false"):
        return word == "true"
    if cell[0] in "[{":
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(cell)
    if cell[0] not in "+-.,0123456789\u2212":
        return cell
    # A file that commas separate comes from a country where they are no decimal mark.
    usual: list[DecimalMark] = ["."] if separator == "," and "," not in cell else [".", ","]
    readings = {as_number(cell, mark) for mark in ([decimal] if decimal else usual)} - {None}
    if len(readings) > 1:
        raise DataError(f"the label {cell} can be two numbers; give --decimal . or --decimal ,")
    return readings.pop() if readings else cell
