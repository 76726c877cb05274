"""A user's file of labels: CSV, JSONL, Parquet, or SageMaker's ground truth."""

import csv
import io
import itertools
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec

from inferlog.pipeline.evaluation import cells
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.store.input import open_input, without_secrets
from inferlog.pipeline.store.lines import lines_of
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.tables.extra import require_extra
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.json_text import check_text, null_non_finite
from inferlog.schemas.messages.label import Label, StoredLabel, checked

_SEPARATORS = ",;\t|"
_TITLE_LINES = 20
_PROBLEMS = (DataError, msgspec.MsgspecError, csv.Error)
# By the name of the message's field. A key is absent where the file has no such column.
_Values = dict[str, Any]


@dataclass(frozen=True)
class Spelling:
    """How a file names its columns and writes its cells. A column that is named here must be there."""

    id: str | None = None
    row: str | None = None
    label: str | None = None
    time: str | None = None
    time_format: str | None = None
    decimal: cells.Decimal | None = None

    def places(self, header: Iterable[str]) -> dict[str, int]:
        """Where each field's column is, whatever its case and spacing."""
        names = [_folded(name) for name in header]
        places = {}
        for field in ("id", "label", "row", "time", "model"):
            given = getattr(self, field, None)
            wanted = [_folded(given)] if given else [field, "time_ms"] if field == "time" else [field]
            found = [at for at, name in enumerate(names) if name in wanted]
            if len(found) > 1:
                raise DataError(f"{len(found)} columns are named {' or '.join(wanted)}; rename one")
            if found:
                places[field] = found[0]
            elif given or field in ("id", "label"):
                shown = ", ".join(repr(name[:40]) for name in names[:20])
                raise DataError(f"no column is named {given or field!r}, only {shown}; give --{field}-column")
        return places


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class LabelFile:
    """Iterating raises DataError at the first line that can't be read, and names that line."""

    def __init__(self, url: str, storage: StorageSettings, model: str | None, spelling: Spelling) -> None:
        self.url, self.name = url, without_secrets(url)
        self._storage, self._model, self._spelling = storage, model, spelling
        self._place, self._separator = "", ","
        self._empty = self._others = 0

    def __iter__(self) -> Iterator[StoredLabel]:
        count = 0
        with open_input(self.url, self._storage) as stream:
            rows = self._reader(kind_of(stream.peek()))(stream)
            try:
                for values in rows:
                    if label := self._label(values):
                        count += 1
                        yield label
            except _PROBLEMS as error:
                raise DataError(f"{self.name}{self._place}: {error}") from None
            except UnicodeDecodeError:
                raise DataError(f'{self.name} is not UTF-8; save it as "CSV UTF-8"') from None
        if not count:
            raise DataError(" ".join([f"{self.name} has no labels.", *self.notes()]))

    def notes(self) -> list[str]:
        """What was passed over."""
        counts = (self._empty, "with an empty label"), (self._others, "of other models")
        return [f"Passed over {counted(count, 'row')} {which}." for count, which in counts if count]

    def _reader(self, kind: Kind) -> Callable[[io.BufferedReader], Iterator[_Values]]:
        if kind in (Kind.CSV, Kind.TEXT):
            return self._csv
        if kind in (Kind.JSONL, Kind.EMPTY):
            return self._jsonl
        if kind is Kind.PARQUET:
            return self._parquet
        raise DataError(f"{self.name}: expected CSV, JSONL or Parquet, but the file is {kind}")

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
        label = checked(msgspec.convert(values | {"model": str(model)}, Label, strict=False))
        if values.get("time") is not None:
            label.time_ms = cells.time_of(values["time"], self._spelling.time_format)
        return label

    def _csv(self, stream: io.BufferedReader) -> Iterator[_Values]:
        text = io.TextIOWrapper(stream, "utf-8-sig", newline="")
        head = list(itertools.islice(text, _TITLE_LINES))
        start, header, places = self._header(head)
        lines = itertools.chain(head[start:], text)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        for row in reader:
            self._place = f", line {start + reader.line_num}"
            row = [cell.strip().removeprefix("\ufeff") for cell in row]
            if not any(row) or row == header:  # files that were joined repeat their header
                continue
            if any(row[len(header) :]):
                raise DataError(
                    f"there are more cells than columns; quote a cell that has {self._separator!r}"
                )
            found = {field: row[at] for field, at in places.items() if at < len(row)}
            values: _Values = {field: cell for field, cell in found.items() if not cells.is_missing(cell)}
            if "label" in values:
                values["label"] = cells.label_of(values["label"], self._spelling.decimal, self._separator)
                values["id"] = cells.id_of(found.get("id", ""))
            yield values

    def _header(self, head: list[str]) -> tuple[int, list[str], dict[str, int]]:
        """The first line that has the columns, under any separator. Titles may come before it."""
        problems = []
        for (number, line), separator in itertools.product(enumerate(head, 1), _SEPARATORS):
            cut = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [name.strip() for name in cut]
            try:
                self._separator = separator
                return number, names, self._spelling.places(names)
            except DataError as error:
                problems.append((sum(map(bool, names)), error))
        raise max(problems, key=lambda problem: problem[0])[1]

    def _jsonl(self, stream: io.BufferedReader) -> Iterator[_Values]:
        for number, line in lines_of(stream, self.name):
            self._place = f", line {number}"
            check_text(line)
            text, non_finite = null_non_finite(line)
            members = msgspec.json.decode(text, type=dict[str, Any])
            if "groundTruthData" in members:
                yield _ground_truth(msgspec.convert(members, _GroundTruth, strict=False))
                continue
            # A line may leave out a row or a time, though other lines have them.
            optional = [name for name in (self._spelling.row, self._spelling.time) if name]
            absent = {name for name in optional if _folded(name) not in map(_folded, members)}
            members |= dict.fromkeys(absent)
            row = list(members.values())
            values = {field: row[at] for field, at in self._spelling.places(members).items()}
            if non_finite and values["label"] is None:
                del values["label"]
            yield values

    def _parquet(self, stream: io.BufferedReader) -> Iterator[_Values]:
        require_extra()
        import pyarrow.parquet

        with tempfile.TemporaryFile() as copy:  # its index is at its end
            shutil.copyfileobj(stream, copy)
            try:
                file = pyarrow.parquet.ParquetFile(copy)
                names = file.schema_arrow.names
                columns = {field: names[at] for field, at in self._spelling.places(names).items()}
                batches = file.iter_batches(2**14, columns=list(set(columns.values())))
                for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                    self._place = f", row {number}"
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


class _Data(msgspec.Struct):
    data: str | int | float
    encoding: str = "CSV"


class _Event(msgspec.Struct, rename="camel"):
    event_id: str | int


class _GroundTruth(msgspec.Struct, rename="camel"):
    ground_truth_data: _Data
    event_metadata: _Event


def _ground_truth(line: _GroundTruth) -> _Values:
    """Several values, by commas or lines, are those of a batch's rows."""
    values: _Values = {"id": line.event_metadata.event_id}
    data, encoding = str(line.ground_truth_data.data), line.ground_truth_data.encoding.upper()
    if encoding == "JSON":
        return values | {"label": msgspec.json.decode(data)}
    if encoding != "CSV":
        raise DataError("the ground truth's encoding is neither CSV nor JSON")
    rows = [
        [None if cells.is_missing(cell.strip()) else cells.label_of(cell.strip(), ".", ",") for cell in row]
        for row in csv.reader(io.StringIO(data, newline=""))
        if row
    ]
    labels = [row[0] if len(row) == 1 else row for row in rows]
    return values if labels in ([], [None]) else values | {"label": labels[0] if len(labels) == 1 else labels}
