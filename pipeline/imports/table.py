"""Reads a user's CSV or Parquet file as named columns of JSON values, and says where an error is."""

import io
import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.imports.scratch import Scratch
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.store.store import StorageSettings, locate, open_store
from inferlog.pipeline.store.user_files import is_link, without_secrets
from inferlog.pipeline.tables.extra import require_extra
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import DecimalMark, IdColumn, is_missing
from inferlog.schemas.files.column_types import PLAIN, CellError, ColumnType, Role, notation_of, settle
from inferlog.schemas.files.csv_reader import CsvReader, Row, column_key
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.messages.label import Label, checked

if TYPE_CHECKING:
    from inferlog.pipeline.imports.parquet import ParquetColumns

MAX_COLUMNS = 2**16
_BLOCK_CELLS, _BLOCK_CHARACTERS = 2**16, 2**22
_TOTALS = {"total", "totals", "total:", "grand total", "sum", "summe", "gesamt"}
_SPARK_VECTOR = {"type", "size", "indices", "values"}
# What pandas and R call the index of a data frame that has no name of its own.
_INDEX = re.compile(r"|Unnamed: 0(\.[0-9]+)?|__index_level_[0-9]+__")


@dataclass(frozen=True)
class TableOptions:
    """The user's names for a file's columns, and how the cells of CSV are written."""

    id: str | None = None
    label: str | None = None
    time: str | None = None
    time_format: str | None = None
    decimal: DecimalMark | None = None
    no_header: bool = False
    text: Sequence[str] = ()


def table_kind(head: bytes) -> Kind:
    """Return what `kind_of` does, but CSV for all text that may be that, such as a spreadsheet's UTF-16."""
    is_utf16 = head.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    text = head.decode("utf-16", "ignore").encode() if is_utf16 else head
    kind = kind_of(text)
    # The first line of a wide table is longer than the head, and a table may have one row.
    return Kind.CSV if kind in (Kind.CSV, Kind.TEXT) and re.search(rb"[,;\t|]", text) else kind_of(head)


def table_files(url: str, storage: StorageSettings) -> list[str]:
    """Return the file, or the Parquet files below the folder, as Spark and pandas write them."""
    fs, path = locate(url, storage)
    if is_link(url) or not fs.isdir(path):
        return [url]
    folder = open_store(url, storage)
    # Folders such as _delta_log and _temporary hold no rows.
    parts = [one for one in folder.files("") if re.fullmatch(r"([^_.][^/]*/)*[^_.][^/]*\.parquet", one)]
    if not parts or folder.files("_delta_log"):
        raise SetupError(f"{without_secrets(url)} is a folder, but no plain one of *.parquet files")
    return [folder.url(one) for one in sorted(parts)]


def vector_as_list(value: Any, widest: int = 2**20) -> Any:
    """Return a vector of Spark ML as a list if it has at most `widest` numbers, and else the value."""
    if type(value) is not dict or value.keys() != _SPARK_VECTOR or type(value["values"]) is not list:
        return value
    size, indices, values = value["size"], value["indices"], value["values"]
    if size is None:
        return values if len(values) <= widest else value
    if type(size) is not int or size > widest:
        return value
    fits = type(indices) is list and len(indices) == len(values)
    if not (fits and all(type(at) is int and 0 <= at < size for at in indices)):
        raise DataError("a sparse vector's indices don't fit its size and its values")
    numbers = [0.0] * size
    for at, number in zip(indices, values, strict=True):
        numbers[at] = number
    return numbers


class Table(ABC):
    """A file's columns, which are referred to by their positions in `names`."""

    has_header = True
    notation = PLAIN  # what `notation_of` returns, once the first row has been read

    def __init__(self, names: Sequence[str], options: TableOptions) -> None:
        if len(names) > MAX_COLUMNS:
            raise DataError(f"there are more columns than the limit of {MAX_COLUMNS:,}")
        self._options = options
        self._indexes = {at for at, name in enumerate(names) if _INDEX.fullmatch(name) and (name or not at)}
        self.names = list(names)
        if self._indexes and "index" not in names:
            self.names[min(self._indexes)] = "index"
        if twice := [name for name, count in Counter(filter(None, self.names)).items() if count > 1]:
            raise DataError(f"several columns are named {twice[0][:40]!r}; rename one")
        self.place = ""  # of the last row or error, such as "line 7"
        self.notes: list[str] = []  # sentences on what was skipped or read in a special way

    def find(self, name: str) -> int | None:
        """Return the position of the column with this name, in any letter case, or None."""
        if name in self.names:
            return self.names.index(name)
        found = [at for at, own in enumerate(self.names) if column_key(own) == column_key(name)]
        if len(found) > 1:
            raise DataError(f"{len(found)} columns are named like {name!r}; give one as it is spelled")
        return found[0] if found else None

    def require(self, name: str, advice: str) -> int:
        """Return what `find` does. If there is no such column, raise DataError, which ends with `advice`."""
        if (at := self.find(name)) is None:
            raise _no_column(name, self.names, advice)
        return at

    def others(self, taken: Iterable[int | None]) -> list[int]:
        """Return the columns that are not taken, but for a data frame's unnamed index."""
        rest = set(range(len(self.names))).difference(taken)
        if rest & self._indexes:
            self.notes.append(
                "Left out the column without a name, as a data frame's index; name it to keep it."
            )
        return [at for at in sorted(rest - self._indexes) if self.names[at]]

    def rows(self, roles: Mapping[int, Role]) -> Iterator[Sequence[Any]]:
        """Yield each row's values in these columns, in their order. An id is text, and is never missing."""
        text = {self.require(name, "see --text-columns") for name in self._options.text}
        roles = {
            at: "text" if at in text and role in ("any", "result") else role for at, role in roles.items()
        }
        id_at = next((at for at, role in enumerate(roles.values()) if role == "id"), None)
        count = 0
        with progress("rows") as bar:
            task = bar.add_task("checking", total=None)
            for count, row in enumerate(self._rows(roles), 1):
                if id_at is not None:
                    if not (key := self._id(row[id_at])):
                        raise DataError("the row has no id")
                    row = [*row[:id_at], key, *row[id_at + 1 :]]
                if count % 1000 == 0:
                    bar.update(task, completed=count)
                yield row
        self.place = ""
        if not count:
            raise DataError("the file has no rows")

    @abstractmethod
    def _rows(self, roles: Mapping[int, Role]) -> Iterator[Sequence[Any]]: ...

    @abstractmethod
    def _id(self, value: Any) -> str | None: ...


def _no_column(name: str, names: Iterable[str], advice: str) -> DataError:
    shown = listed((repr(one[:40]) for one in names if one), 20)
    return DataError(f"no column is named {name!r}, only {shown}; {advice}")


class _CsvTable(Table):
    def __init__(self, reader: CsvReader, options: TableOptions) -> None:
        super().__init__(reader.names, options)
        self._reader, self.has_header = reader, reader.header is not None

    def _rows(self, roles: Mapping[int, Role]) -> Iterator[Sequence[Any]]:
        reader, options = self._reader, self._options
        types = [
            ColumnType(self.names[at], role, options.decimal, options.time_format)
            for at, role in roles.items()
        ]
        self._ids = IdColumn(reader.sample, next((at for at in roles if roles[at] == "id"), 0))
        blocks: Scratch[tuple[list[int], list[Sequence[str]]]] = Scratch()
        try:
            for lines, rows in self._blocks():
                every = list(zip(*rows, strict=True))
                columns: list[Sequence[str]] = [every[at] for at in roles]
                for one, cells in zip(types, columns, strict=True):
                    one.see(cells, lines)
                blocks.append((lines, columns))
            self.notes += [*reader.notes("; if it is, give --no-header"), *settle(types, reader.separator)]
        except CellError as error:
            self.place = f"line {error.line}"
            raise
        self.notation = notation_of(types)
        for lines, columns in blocks:
            values = (one.read(cells) for one, cells in zip(types, columns, strict=True))
            for line, row in zip(lines, zip(*values, strict=True), strict=True):
                self.place = f"line {line}"
                yield row
        if self._ids.converted:
            self.notes.append(f"Read {counted(self._ids.converted, 'id')} of the form 42.0 as 42.")

    def _blocks(self) -> Iterator[tuple[list[int], list[Row]]]:
        """Yield the rows in blocks of a bounded size, each after the numbers of its lines."""
        reader, lines, rows, size = self._reader, list[int](), list[Row](), 0
        unnamed = [at for at, name in enumerate(self.names) if not name and at not in self._indexes]
        width = max((at for at, name in enumerate(self.names, 1) if name), default=0)
        totals: list[int] = []  # the first and last lines that start like a spreadsheet's row of totals
        last = 0
        try:
            for row in reader:
                last = reader.line
                if row[0].lower() in _TOTALS:
                    totals = [*totals[:1], last]
                if reader.cell_count < width:  # the cell that is lacking may be any of them
                    raise DataError(f"the row has {counted(reader.cell_count, 'cell')}, and not {width}")
                if filled := [at for at in unnamed if row[at]]:
                    raise DataError(f"column {filled[0] + 1} has a value, but no name in the header")
                lines.append(reader.line)
                rows.append(row)
                size += len("".join(row))
                if size > _BLOCK_CHARACTERS or len(rows) * len(row) > _BLOCK_CELLS:
                    yield lines, rows
                    lines, rows, size = [], [], 0
        except DataError:
            self.place = reader.location().removeprefix(", ")
            raise
        if totals == [last]:
            raise CellError(last, "the last row looks like the totals of the others; remove it")
        if rows:
            yield lines, rows

    def _id(self, value: str) -> str | None:
        return None if is_missing(value) else self._ids.read(value)


class _ParquetTable(Table):
    def __init__(self, file: "ParquetColumns", options: TableOptions) -> None:
        super().__init__(file.names, options)
        self._file = file
        if options.decimal or options.no_header or options.text:
            self.notes.append("--decimal, --no-header and --text-columns do nothing for a Parquet file.")

    def _rows(self, roles: Mapping[int, Role]) -> Iterator[Sequence[Any]]:
        for number, row in enumerate(self._file.rows([self._file.names[at] for at in roles]), 1):
            self.place = f"row {number}"
            yield row

    def _id(self, value: Any) -> str | None:
        if type(value) not in (str, int, float, type(None)):
            raise DataError("the id is neither text nor a number")
        return None if value is None else checked(Label("", value, None)).id


@contextmanager
def open_table(
    stream: io.BufferedReader,
    name: str,
    options: TableOptions,
    required: Mapping[str, str],
    is_data: Callable[[Row], bool] | None = None,
) -> Iterator[Table]:
    """Yield the table in a file. A DataError in the block gets the file's name and the row's place.

    `required` has the names by which the header of CSV is found, each with advice for when it is not there.
    A first row that passes `is_data` shows that there is no header.
    """
    table: Table | None = None
    try:
        with ExitStack() as stack:
            if (kind := table_kind(stream.peek())) is Kind.PARQUET:
                require_extra()
                from inferlog.pipeline.imports.parquet import open_parquet

                table = _ParquetTable(stack.enter_context(open_parquet(stream)), options)
            elif kind in (Kind.CSV, Kind.TEXT):
                reader = CsvReader(stream, list(required), not options.no_header, is_data)
                if not (reader.header or reader.starts_with_data or options.no_header):
                    _explain_missing_header(reader, required)
                table = _CsvTable(reader, options)
            else:
                raise DataError(f"expected CSV or Parquet, but the file is {kind}")
            yield table
    except DataError as error:
        raise DataError(f"{name}{f', {table.place}' if table and table.place else ''}: {error}") from None


def _explain_missing_header(reader: CsvReader, required: Mapping[str, str]) -> None:
    keys = set(map(column_key, required))
    rows = [row for row in reader.sample if sum(map(bool, row)) > 1] or reader.sample
    likeliest = max(rows, key=lambda row: len(keys.intersection(map(column_key, row))), default=[])
    for name, advice in required.items():
        if column_key(name) not in map(column_key, likeliest):
            raise _no_column(name, likeliest, advice)
    raise DataError("the header is not in the first 20 lines, or has a line break in a name")
