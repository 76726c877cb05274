"""The one reader of CSV: its encoding, separator, title, header and empty rows.

`CsvReader` reads a user's file. The functions below it also serve the bodies of calls, which have no
column names to look for.
"""

import csv
import io
import itertools
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from inferlog.schemas.errors import DataError

Row = list[str]
# The header must be among the first half of these lines. The rest show what the data looks like.
HEAD_LINES = 40
MAX_LINE_CHARACTERS = 2**22
_QUOTED = re.compile(r'"[^"]*"')
_ESCAPED = re.compile(r'\\(["\\])')
_NOT_UTF8 = 'the file is not UTF-8; save it as "CSV UTF-8"'


class Header(NamedTuple):
    """The row that names the columns, and the rows around it."""

    names: Row
    separator: str
    line: int  # counted from 1
    above: dict[int, Row]  # by line number, without the empty ones
    below: list[Row]  # the first few

    def could_hold(self, row: Row, columns: Sequence[int]) -> bool:
        """Return whether a row could be data: it fills these columns, the first like a row below does."""
        if not all(at < len(row) and row[at] for at in columns):
            return False
        shapes = {_shape(other[columns[0]]) for other in self.below if columns[0] < len(other)}
        return not shapes or _shape(row[columns[0]]) in shapes

    def data_above(self, columns: Sequence[int]) -> list[int]:
        """Return the numbers of the lines above the header that could be data.

        Those are the lines that look like the rows below, or else several that have one word for a key.
        """
        alike = [number for number, row in self.above.items() if self.could_hold(row, columns)]
        filled = {n: row for n, row in self.above.items() if all(any(row[at : at + 1]) for at in columns)}
        words = [n for n, row in filled.items() if not re.search(r"\s|:$", row[columns[0]])]
        return alike or (words if len(words) > 1 else [])


class CsvReader:
    """The rows of a file, as lists of stripped cells that are all as long as `names`.

    The header is the first line that has the `required` names, with the name of the key first. If there
    is none, or `has_header` is false, or the first row passes `is_data`, `header` is None and the columns
    are named 1, 2, 3 and so on. Errors are DataError, and quote no cell.
    """

    def __init__(
        self,
        stream: io.BufferedReader,
        required: Sequence[str],
        has_header: bool = True,
        is_data: Callable[[Row], bool] | None = None,
    ) -> None:
        self.line = 0  # where the last row ends, or the error is
        self.cell_count = 0  # of the last row, before it was filled up
        self._lines = self._read_lines(stream)
        try:
            self._head = list(itertools.islice(self._lines, HEAD_LINES))
        except UnicodeError:
            raise DataError(_NOT_UTF8) from None
        if any("\0" in line for line in self._head):
            raise DataError(f"there is a NUL byte, so {_NOT_UTF8}")
        keys = [column_key(name) for name in required]
        # With no names to look for, the header is the first row that has more than a title's one cell.
        least = 0 if keys else 2
        header = find_header(
            self._head, lambda row: set(keys) <= set(map(column_key, row)) and sum(map(bool, row)) >= least
        )
        first = [line for line in self._head if line.strip()][:1]
        data = find_header(first, lambda row: any(row) and is_data(row)) if is_data else None
        self.starts_with_data = data is not None
        self.header = header if has_header and not self.starts_with_data else None
        if self.header:
            self.names, self.separator, _, _, self.sample = self.header
            self._required = [list(map(column_key, self.names)).index(key) for key in keys]
            self._required = self._required or [at for at, name in enumerate(self.names) if name][:2]
        else:
            # A lone column is not split at bars, which ids such as auth0|42 have.
            self.separator = find_separator(self._head) or ("|" if len(required) > 1 else ",")
            if data:
                self.separator = data.separator
            self.sample = [row for row in _sample(self._head, self.separator) if any(row)]
            width = max((at for row in self.sample for at, cell in enumerate(row, 1) if cell), default=0)
            self.names = [str(number) for number in range(1, width + 1)]

    def _read_lines(self, stream: io.BufferedReader) -> Iterator[str]:
        encoding = "utf-16" if stream.peek().startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8"
        text = io.TextIOWrapper(stream, encoding, newline="")
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                self.line = 0
                raise DataError(f"line {number} is past the limit of {MAX_LINE_CHARACTERS:,} characters")
            # Files that were joined have a BOM in the middle, and DOS ends a file with Ctrl-Z.
            yield line.strip("\ufeff\x1a")

    def __iter__(self) -> Iterator[Row]:
        header, width = self.header, len(self.names)
        start = header.line if header else 0
        if header and (data := header.data_above(self._required)):
            self.line = data[0]
            raise DataError(f"this looks like data, but the header is in line {start}; put the header first")
        reader = _Rows(itertools.chain(self._head[start:], self._lines), self.separator, width)
        try:
            for row in reader:
                self.line, row = start + reader.line_num, [cell.strip() for cell in row]
                self.cell_count = len(row)
                if any(row[width:]):
                    raise DataError(f"there are more cells than columns; quote one with {self.separator!r}")
                if any(row) and not (header and row == header.names):  # joined files repeat their header
                    yield row[:width] + [""] * (width - len(row))
        except csv.Error as error:
            self.line = start + reader.line_num
            advice = "" if "limit" in str(error) else "; put the cell in quotes, and double each quote in it"
            raise DataError(f"{error}{advice}") from None
        except UnicodeError:
            self.line = 0  # text is decoded ahead of the rows, so the line is not known
            raise DataError(_NOT_UTF8) from None

    def location(self) -> str:
        """Return where the last row or error is, as ", line 7", to put after the file's name."""
        return f", line {self.line}" if self.line else ""

    def notes(self, advice: str = "") -> Iterator[str]:
        """Yield a sentence for a title that was skipped, and one with `advice` if the header may be data."""
        if not (header := self.header):
            return
        if header.above:
            yield f"Took what is above the header, in line {header.line}, for a title."
        key, data = self.names[self._required[0]], [row for row in self.sample if row != self.names]
        recurs = any(row[at : at + 1] == [self.names[at]] for row in data for at in self._required)
        if recurs or (_shape(key)[0] and header.could_hold(self.names, self._required)):
            yield f"Warning: line {header.line} was taken for the header, though it looks like data{advice}."


class _Rows:
    """Splits lines as standard CSV, until a row is not valid that way and has a backslash before a quote.

    From that row on, a backslash in a quoted cell escapes a quote or a backslash, as Spark writes them.
    """

    def __init__(self, lines: Iterable[str], separator: str, width: int) -> None:
        self._lines, self._separator, self._width = iter(lines), separator, width
        self._pending: list[str] = []  # the lines of the row that is being read
        self.line_num = 0

    def __iter__(self) -> Iterator[Row]:
        try:
            for row in self._split(self._lines):
                if any(map(str.strip, row[self._width :])) and self._may_be_escaped():
                    break
                yield row
                self._pending.clear()
            else:
                return
        except csv.Error:
            if not self._may_be_escaped():
                raise
        again, self._pending = self._pending, []
        self.line_num -= len(again)
        for row in self._split(_with_doubled_quotes(itertools.chain(again, self._lines), self._separator)):
            yield row
            self._pending.clear()

    def _may_be_escaped(self) -> bool:
        return any('\\"' in line for line in self._pending)

    def _split(self, lines: Iterator[str]) -> Iterator[Row]:
        return csv.reader(
            map(self._taken, lines), delimiter=self._separator, skipinitialspace=True, strict=True
        )

    def _taken(self, line: str) -> str:
        self.line_num += 1
        self._pending.append(line)
        return line


def _with_doubled_quotes(lines: Iterable[str], separator: str) -> Iterator[str]:
    """Yield Spark's lines as standard CSV. A backslash outside quotes, as in a path, stays as it is."""
    quoted = re.compile(rf'(?<![^{separator}])( *"(?:[^"\\]|\\.?|"")*+)("?)', re.DOTALL)
    is_open = False  # whether a quoted cell goes on in the next line

    def standard(cell: re.Match[str]) -> str:
        nonlocal is_open
        is_open = not cell[2]
        return _ESCAPED.sub(lambda found: found[1].replace('"', '""'), cell[1]) + cell[2]

    for line in lines:
        yield quoted.sub(standard, '"' + line)[1:] if is_open else quoted.sub(standard, line)


def column_key(name: str) -> str:
    """Return the form in which column names are compared, so that "Order ID" is order_id."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_separator(lines: Iterable[str]) -> str | None:
    """Return the comma, semicolon or tab that the most lines have outside quotes, or None if none has one."""
    bare = [_QUOTED.sub("", line) for line in lines]
    text = "".join(bare)
    marks = [mark for mark in ",;\t" if mark in text]
    if len(marks) > 1:  # a tie goes to the more frequent one, and then to the earlier one
        marks.sort(key=lambda mark: (-sum(mark in one for one in bare), -text.count(mark), text.index(mark)))
    return marks[0] if marks else None


def find_header(head: Sequence[str], is_header: Callable[[Row], bool]) -> Header | None:
    """Return the first of a text's first lines that passes `is_header` under some separator, or None."""
    separators = dict.fromkeys((find_separator(head) or ",") + ",;\t|")  # the likeliest first
    for number, line in enumerate(head[: HEAD_LINES // 2], 1):
        for separator in separators:
            if is_header(names := _cells(line, separator)):
                above = {at: _cells(one, separator) for at, one in enumerate(head[: number - 1], 1)}
                below = [row for row in _sample(head[number:], separator) if any(row)]
                return Header(names, separator, number, {at: r for at, r in above.items() if any(r)}, below)
    return None


def split_rows(lines: Iterable[str], separator: str, strict: bool = True) -> Iterator[Row]:
    """Yield the cells of each line that is not blank, as they are. Raises csv.Error for a broken quote."""
    return filter(None, csv.reader(lines, delimiter=separator, strict=strict))


def _sample(lines: Sequence[str], separator: str) -> list[Row]:
    if any('\\"' in line for line in lines):
        rows: list[Row] = []
        with suppress(csv.Error):  # the lines may end inside a cell
            for row in _Rows(lines, separator, MAX_LINE_CHARACTERS):
                rows.append([cell.strip() for cell in row])
        if rows:
            return rows
    try:
        return [
            [c.strip() for c in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)
        ]
    except csv.Error:  # a cell is too long, which reading the rows reports with its line
        return []


def _cells(line: str, separator: str) -> Row:
    return next(iter(_sample([line], separator)), [])


def _shape(cell: str) -> tuple[bool, bool]:
    """Return whether a cell has a digit, and a space. That tells most titles from most ids."""
    return any(map(str.isdigit, cell)), " " in cell
