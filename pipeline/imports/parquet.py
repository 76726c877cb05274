"""Reads a user's Parquet file as the JSON values that a CSV file of the same data would give."""

import base64
import io
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import moment_text
from inferlog.schemas.limits import MAX_MESSAGE_BYTES

_BATCH_ROWS, _BATCH_BYTES = 1024, 2**20
_IS_LIST = pa.ListType | pa.LargeListType | pa.FixedSizeListType
_BINARY = pa.binary(), pa.large_binary(), pa.binary_view()


@contextmanager
def open_parquet(stream: io.BufferedReader) -> Iterator["ParquetColumns"]:
    """Yield the file's columns. Damage that is found at any time in the block raises DataError."""
    with tempfile.TemporaryFile() as copy:  # Parquet's index is at the end, so it must be seekable
        shutil.copyfileobj(stream, copy)
        with _naming_damage():
            columns = ParquetColumns(pq.ParquetFile(copy, pre_buffer=False, buffer_size=2**16))
        yield columns


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except OverflowError:
        raise DataError("a date in this row or a later one is not between the years 1 and 9999") from None
    except UnicodeError:
        raise DataError("damaged Parquet: text is not UTF-8") from None
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"damaged Parquet: {error}") from None


class ParquetColumns:
    """The names of a file's columns, and the rows of those that are wanted."""

    def __init__(self, file: Any) -> None:
        self._file, self._schema = file, file.schema_arrow
        # pandas stores an index that counts evenly as its start and step alone.
        indexes = (self._schema.pandas_metadata or {}).get("index_columns", [])
        self._ranges = {
            str(one["name"]): range(one["start"], one["stop"], one["step"])
            for one in indexes
            if type(one) is dict and one["name"] is not None and one["name"] not in self._schema.names
            if len(range(one["start"], one["stop"], one["step"])) == file.metadata.num_rows
        }
        self.names: list[str] = [*self._ranges, *self._schema.names]

    def rows(self, names: Sequence[str]) -> Iterator[Sequence[Any]]:
        """Yield the values of these columns. NaN is None, and a date or time is ISO 8601 text."""
        with _naming_damage():
            stored = [name for name in dict.fromkeys(names) if name not in self._ranges]
            types, done = {name: self._type_to_read(name) for name in stored}, 0
            for batch in self._batches(stored):
                columns = {name: _values(batch[name], arrow) for name, arrow in types.items()}
                columns |= {name: list(one[done : done + len(batch)]) for name, one in self._ranges.items()}
                yield from zip(*map(columns.__getitem__, names), strict=True)
                done += len(batch)

    def _batches(self, names: list[str]) -> Iterator[Any]:
        for number in range(self._file.num_row_groups):
            group = self._file.metadata.row_group(number)
            size = group.total_byte_size // max(group.num_rows, 1)
            # Repeated values take next to no room in the file, so the first row is measured too.
            if size <= MAX_MESSAGE_BYTES:
                first = next(self._file.iter_batches(1, [number], names, use_threads=False), None)
                size = max(size, 0 if first is None else first.nbytes, 1)
            if size > MAX_MESSAGE_BYTES:
                raise DataError(f"the rows are past the limit of {MAX_MESSAGE_BYTES} bytes each")
            rows = min(_BATCH_ROWS, _BATCH_BYTES // size + 1)
            yield from self._file.iter_batches(rows, [number], names, use_threads=False)

    def _type_to_read(self, name: str) -> Any:
        """Return the column's type, unless all its bytes are text, or all its times are midnight."""
        arrow = self._schema.field(name).type
        columns = (batch[name] for batch in self._batches([name]))
        if arrow in _BINARY and all(map(_is_text, columns)):
            return pa.large_string()
        if pa.types.is_timestamp(arrow) and not arrow.tz:
            at_midnight = (
                pc.all(pc.equal(pc.floor_temporal(c, unit="day"), c), min_count=0) for c in columns
            )
            return pa.date32() if all(one.as_py() for one in at_midnight) else arrow
        return arrow


def _is_text(column: Any) -> bool:
    try:
        column.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def _values(column: Any, arrow: Any) -> list[Any]:
    # Through text, a float32 0.1 becomes 0.1, and not 0.10000000149011612.
    for short_float in (pa.string(), pa.float64()):
        column = column.cast(_mapped(arrow, lambda one, to=short_float: _readable(one, to)), safe=False)  # type: ignore[misc]
    values: list[Any] = column.to_pylist(maps_as_pydicts="strict")
    if pa.types.is_floating(column.type):
        return [value if value == value else None for value in values]
    inner = column.type.value_type if isinstance(column.type, _IS_LIST) else column.type
    is_plain = pa.types.is_integer(inner) or inner in (
        pa.float64(),
        pa.bool_(),
        pa.string(),
        pa.large_string(),
    )
    return values if is_plain else list(map(_plain, values))


def _mapped(arrow: Any, change: Callable[[Any], Any]) -> Any:
    """Return the type with `change` applied to each type in it that holds no others."""
    if pa.types.is_map(arrow):
        return pa.map_(_mapped(arrow.key_type, change), _mapped(arrow.item_type, change))
    if isinstance(arrow, _IS_LIST):
        return pa.large_list(_mapped(arrow.value_type, change))
    if pa.types.is_struct(arrow):
        return pa.struct([(field.name, _mapped(field.type, change)) for field in arrow])
    return _mapped(arrow.value_type, change) if pa.types.is_dictionary(arrow) else change(arrow)


def _readable(arrow: Any, short_float: Any) -> Any:
    """Return a type whose values Python can hold, which has no nanoseconds."""
    if pa.types.is_timestamp(arrow):
        return pa.timestamp("us", arrow.tz and "UTC")
    if pa.types.is_time(arrow) or pa.types.is_duration(arrow):
        return pa.time64("us") if pa.types.is_time(arrow) else pa.duration("us")
    return short_float if arrow in (pa.float16(), pa.float32()) else arrow


def _plain(value: Any) -> Any:
    match value:
        case list():
            return list(map(_plain, value))
        case dict():
            return {str(_plain(key)): _plain(member) for key, member in value.items()}
        case datetime():
            return moment_text(value)
        case date() | time() | UUID():
            return str(value)
        case timedelta():
            return value.total_seconds()
        case Decimal() if value.as_tuple().exponent == 0:
            return int(value) if abs(value) < 2**63 else str(value)
        case Decimal():
            return float(value)
        case bytes():
            return {"b64": base64.b64encode(value).decode()}
    return value
