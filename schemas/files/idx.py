"""IDX, the format of MNIST: two zero bytes, a type, a count of dimensions, their sizes, the values.

All numbers are big-endian. Shapes stay tuples here, since a file can have more dimensions than an array.
"""

import math
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from inferlog.schemas.errors import DataError
from inferlog.schemas.files.recordio import Readable
from inferlog.schemas.limits import MAX_TENSOR_VALUES
from inferlog.schemas.tensor import Array, ValueType

IdxType = Literal["ubyte", "byte", "short", "int", "float", "double"]
_MAX_DIMENSIONS = 127
_MAX_SIZE = 2**31 - 1


class TypeInfo(NamedTuple):
    code: int
    dtype: str
    value_type: ValueType  # of a record that holds every value exactly


TYPES: dict[IdxType, TypeInfo] = {
    "ubyte": TypeInfo(0x08, "uint8", "float32"),
    "byte": TypeInfo(0x09, "int8", "float32"),
    "short": TypeInfo(0x0B, "int16", "float32"),
    "int": TypeInfo(0x0C, "int32", "int32"),
    "float": TypeInfo(0x0D, "float32", "float32"),
    "double": TypeInfo(0x0E, "float64", "float64"),
}
TYPE_OF_DTYPE = {info.dtype: name for name, info in TYPES.items()}


class Header(NamedTuple):
    type: IdxType
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(TYPES[self.type].dtype).newbyteorder(">")


class SourceFile(msgspec.Struct):
    """A file that examples came from."""

    url: str
    sha256: str
    modified: str | None
    type: IdxType
    shape: tuple[int, ...]


class Import(msgspec.Struct, frozen=True):
    features: SourceFile
    labels: SourceFile | None
    label_column: int | None
    imported: str


class _Provenance(msgspec.Struct):
    idx: Import


def encode_import(origin: Import) -> bytes:
    """Return the import as an example's provenance."""
    return msgspec.json.encode(_Provenance(origin))


def decode_import(provenance: str | None) -> Import | None:
    """Return the import that a provenance records, or None for an example that came some other way."""
    try:
        return msgspec.json.decode(provenance or "", type=_Provenance).idx
    except (msgspec.DecodeError, RecursionError):
        return None


def read_header(stream: Readable, name: str) -> Header:
    start = stream.read(4)
    if start[:2].strip(b"\0"):
        raise DataError(f"{name}: bad magic: expected IDX (00 00), found {start[:2].hex(' ')}")
    if len(start) < 4:
        raise DataError(f"{name}: the header is cut: expected at least 8 bytes, found {len(start)}")
    idx_type = next((known for known, info in TYPES.items() if info.code == start[2]), None)
    if idx_type is None:
        codes = ", ".join(f"{info.code:#04x}" for info in TYPES.values())
        raise DataError(f"{name}: bad type: expected one of {codes}, found {start[2]:#04x}")
    _check_dimensions(count := start[3], name)
    sizes = stream.read(4 * count)
    if len(sizes) < 4 * count:
        raise DataError(f"{name}: the header is cut: expected {4 + 4 * count} bytes, found {4 + len(sizes)}")
    shape = struct.unpack(f">{count}i", sizes)
    _check_sizes(shape, name)
    return Header(idx_type, shape)


def check_data(stream: Readable, header: Header, name: str) -> None:
    """Read what follows the header to its end, a megabyte at a time whatever the header says."""
    expected, found = math.prod(header.shape) * header.dtype.itemsize, 0
    wanted = f"expected {expected} bytes of {header.type} values for the shape {list(header.shape)}"
    while more := stream.read(2**20):
        found += len(more)
        if found > expected:
            raise DataError(f"{name}: too much data: {wanted}, found at least {found}")
    if found < expected:
        raise DataError(f"{name}: too little data: {wanted}, found {found}")
    check_width(header.width, name)


def check_width(width: int, name: str) -> None:
    if width > MAX_TENSOR_VALUES:
        raise DataError(f"{name}: an example has {width} values; the limit is {MAX_TENSOR_VALUES}")


def read_rows(stream: Readable, header: Header, rows: int) -> Iterator[Array]:
    """Yield blocks of flattened examples, from data that has passed check_data."""
    dtype = header.dtype
    for start in range(0, header.shape[0], rows):
        data = stream.read(min(rows, header.shape[0] - start) * header.width * dtype.itemsize)
        yield np.frombuffer(data, dtype).astype(dtype.newbyteorder("=")).reshape(-1, header.width)


def encode_header(header: Header, name: str) -> bytes:
    _check_dimensions(count := len(header.shape), name)
    _check_sizes(header.shape, name)
    return struct.pack(f">HBB{count}i", 0, TYPES[header.type].code, count, *header.shape)


def encode_values(values: Array, idx_type: IdxType, name: str, first: int = 0) -> bytes:
    """Return the values' bytes, or refuse one that would change. `first` is the position of the first."""
    values, dtype = values.ravel(), Header(idx_type, ()).dtype
    with np.errstate(all="ignore"):
        stored = values.astype(dtype)
        if not (values.dtype.kind == "f" and np.can_cast(values.dtype, dtype)):
            # Both ways, since a comparison alone rounds 64-bit integers to doubles.
            changed = (stored != values) | (stored.astype(values.dtype) != values)
            if changed.any():
                at = int(changed.argmax())
                raise DataError(f"{name}: value {first + at} is {values[at]}, which {idx_type} can't hold")
    return stored.tobytes()


def _check_dimensions(count: int, name: str) -> None:
    if not 1 <= count <= _MAX_DIMENSIONS:
        raise DataError(f"{name}: bad dimension count: expected 1 to {_MAX_DIMENSIONS}, found {count}")


def _check_sizes(shape: tuple[int, ...], name: str) -> None:
    if not 1 <= min(shape) <= max(shape) <= _MAX_SIZE:
        raise DataError(f"{name}: bad shape: expected sizes of 1 to {_MAX_SIZE}, found {list(shape)}")


def idx_feature_names(width: int) -> list[str]:
    """Tribuo's names for the columns of an IDX file: each one's number, padded to the digits of `width`."""
    return [str(column).zfill(len(str(width))) for column in range(width)]
