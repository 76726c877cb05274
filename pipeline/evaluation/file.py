"""Reads a user's file of labels: CSV, JSONL, Parquet, or SageMaker's ground truth.

A cell that can be read in two ways is an error.
"""

import csv
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal

import msgspec

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import lines_of, open_input, without_secrets
from inferlog.pipeline.tables.extra import require_extra
from inferlog.schemas.calls.times import parse_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.csv_reader import CsvReader, column_key, split_rows
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.json_text import check_text, null_non_finite
from inferlog.schemas.messages.label import Label, StoredLabel, checked

# A row's values by the name of the message's field. A key is absent where the row has no such value.
_Values = dict[str, Any]
DecimalMark = Literal[".", ","]
# Not NA, which is also a continent and a country.
_MISSING = {"", "nan", "null", "n/a", "#n/a", "<na>", "nat", "\\n"}
_MISSING |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # where a formula failed
_MISSING |= {"#nv", "#n/d", "#n/b", "#wert!", "#bezug!", "#zahl!", "#valeur!"}  # the same in other languages
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+(%s[0-9]+)?"
_GROUPED = {
    ".": re.compile(_THOUSANDS % ("[, '\u2019\xa0\u202f]", r"\.")),
    ",": re.compile(_THOUSANDS % ("[. '\u2019\xa0\u202f]", ",")),
}
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,30})[.,]0+")
_ROUNDED = re.compile(r"-?[0-9]([.,][0-9]+)?[Ee]\+[0-9]+")
_DAY_FIRST = re.compile(r"([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4}|[0-9]{2})\b.*")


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
        for field in ("id", "label", "row", "time", "model", "item"):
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
        import pyarrow.parquet

        with tempfile.TemporaryFile() as copy:  # Parquet's index is at the end, so it must be seekable
            shutil.copyfileobj(stream, copy)
            try:
                file = pyarrow.parquet.ParquetFile(copy)
                names = file.schema_arrow.names
                columns = {field: names[at] for field, at in self._options.columns(names).items()}
                batches = file.iter_batches(2**14, columns=list(set(columns.values())))
                for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                    self._location = f", row {number}"
                    values = {field: row[name] for field, name in columns.items()}
                    if isinstance(values["label"], Decimal):
                        values["label"] = float(values["label"])
                    plain = {field: value for field, value in values.items() if value is not None}
                    yield {
                        field: value if field == "time" else msgspec.to_builtins(value)
                        for field, value in plain.items()
                        if value == value  # pandas has NaN for a gap
                    }
            except pyarrow.ArrowException as error:
                raise DataError(f"damaged Parquet: {error}") from None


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


class IdColumn:
    """Reads the ids in a column of CSV. They stay text, so that 007 keeps its zeros.

    pandas writes 42 as 42.0 when its column has a gap, so that is read as 42 and counted in `converted`.
    A column whose first rows have an id such as 42.1 was never one of integers, and is left as it is.
    """

    def __init__(self, first_rows: list[list[str]], column: int) -> None:
        first = (cell for row in first_rows for cell in row[column : column + 1])
        self._is_text = any(re.fullmatch(r"[0-9]+[.,][0-9]*[1-9]0*", cell) for cell in first)
        self.converted = 0

    def read(self, cell: str, what: str = "id") -> str:
        """Return the id, or raise DataError if it has lost digits. The message doesn't quote it."""
        whole = None if self._is_text else _WHOLE_NUMBER.fullmatch(cell)
        if _ROUNDED.fullmatch(cell) or (whole and abs(int(whole[1])) >= 2**53):
            raise DataError(f"the {what} was rounded by a spreadsheet or by pandas; save that column as text")
        if whole:
            self.converted += 1
            return whole[1]
        if cell.startswith('="') and cell.endswith('"'):  # how a spreadsheet is told to keep text
            return cell[2:-1]
        # `query` puts an apostrophe before text that a spreadsheet would run as a formula.
        return cell[1:] if cell.startswith(("'=", "'@", "'+", "'-")) else cell


def is_missing(cell: str) -> bool:
    """Return whether the cell is empty, or holds a program's word for no value, such as NULL."""
    return cell.lower() in _MISSING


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
    readings = {_number(cell, mark) for mark in ([decimal] if decimal else usual)} - {None}
    if len(readings) > 1:
        raise DataError(f"the label {cell} can be two numbers; give --decimal . or --decimal ,")
    return readings.pop() if readings else cell


def _number(cell: str, mark: DecimalMark) -> int | float | None:
    cell = cell.replace("\u2212", "-")
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^0-9+\-{mark}]", "", cell)
    elif ".,".replace(mark, "") in cell:
        return None
    if len(cell := cell.replace(",", ".")) > 100 or not _NUMBER.fullmatch(cell):
        return None
    return int(cell) if cell.lstrip("+-").isdecimal() else float(cell)


def time_of(cell: object, pattern: str | None) -> int:
    """Return a time in milliseconds since 1970. With `pattern`, text is read by strptime."""
    if isinstance(cell, date) or type(cell) is int or type(cell) is float:
        return parse_time(cell)
    text = str(cell)
    with suppress(ValueError, re.error):
        return parse_time(datetime.strptime(text, pattern) if pattern else text)
    if pattern:
        problem = "doesn't fit --time-format"
    elif (found := _DAY_FIRST.fullmatch(text)) and max(int(found[1]), int(found[2])) <= 12:
        problem = "is ambiguous, as the day or the month may come first"
    else:
        problem = "is not ISO 8601, from 1970 on"
    advice = "write it as 2026-01-31 23:59, or say how it is written, as in --time-format '%d/%m/%Y %H:%M'"
    raise DataError(f"the time {text[:40]!r} {problem}; {advice}")
