"""Python values, arrays and tables as JSON: one orjson call where that is right, and a walk elsewhere.

Redaction needs field names, so data frames, structured arrays and their rows become objects at any depth.
A pandas Series counts as a row if its index holds text and has no name. Other tuples become lists. pandas'
NA and NaT become null, and OpenAI's NOT_GIVEN and omit are left out.
"""

import dataclasses
import datetime
import enum
import math
import uuid
from base64 import b64encode
from binascii import b2a_base64
from collections import deque
from collections.abc import Mapping, Sequence, Set
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np
import orjson
from numpy.typing import NDArray
from orjson import OPT_SERIALIZE_NUMPY, Fragment

Array: TypeAlias = NDArray[Any]
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905
# dtype.name is worked out in Python on every read, which costs more than packing a small array.
NUMERIC = {np.dtype(name): name for name in _NAMES}
BYTES = (bytes, bytearray, memoryview)
# As Python's json module spells them. The worker counts these tokens, but can't tell what a null was.
_NAN = Fragment(b"NaN")
_INFINITIES = {math.inf: Fragment(b"Infinity"), -math.inf: Fragment(b"-Infinity")}
_MISSING_IN_PANDAS = ("NAType", "NaTType")
_LEFT_OUT_BY_OPENAI = ("NotGiven", "Omit")
_ALWAYS_WRITABLE = {type(None), bool, Fragment}
_NUMBERS = {dtype.type for dtype in NUMERIC}
_WRITTEN_AS_TEXT = (uuid.UUID, PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)

_MAX_VALUES = 2**21  # of a call


class Unloggable(Exception):
    """A message can't be built. This never reaches the caller, and its text holds none of their data."""

    reason = "invalid"


class TooLarge(Unloggable):
    reason = "too_large"


def as_array(value: Any, max_bytes: int) -> Array:
    """Return the value as an array whose numbers, if it holds any, have one of the NUMERIC types."""
    array = np.asarray(value)
    check_size(array.size, max_bytes)
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray) and value.mask.any():
        return np.where(value.mask, np.nan if array.dtype.kind in "biuf" else None, array)  # type: ignore[arg-type]
    dtype = array.dtype
    if dtype in NUMERIC or dtype.kind in "OSTUMm":
        return array
    if dtype.kind == "c":
        raise Unloggable("complex numbers have no JSON form")
    if dtype.kind in "iuf":
        native = dtype.newbyteorder("=")
        return array.astype(native if native in NUMERIC else np.float64)
    # bfloat16 and the 8-bit floats come from other packages, which register a cast.
    return array.astype(np.float32) if np.can_cast(dtype, np.float32) else array


def exact_array(value: Any, max_bytes: int) -> Array:
    """Return `as_array(value)`, but keep integers beside a missing value, which NumPy makes floats."""
    array = as_array(value, max_bytes)
    _check_count(array.size)
    if type(value) is np.ndarray or array.dtype.kind != "f":
        return array
    if "int" not in repr(getattr(value, "dtype", None) or getattr(value, "type", "")).lower():
        return array
    for method in ("to_pylist", "to_list", "tolist"):  # Arrow; pandas and Polars; masked arrays
        if hasattr(value, method):
            return np.array(getattr(value, method)(), object)
    return array


def check_size(least_bytes: int, max_bytes: int) -> None:
    """Refuse a value before time and memory are spent on text that can't be sent."""
    if least_bytes > max_bytes:
        raise TooLarge(f"a value needs {least_bytes} bytes or more, and max_message_bytes leaves {max_bytes}")


def _check_count(values: int) -> None:
    if values > _MAX_VALUES:
        raise TooLarge(f"the arrays have {values} values or more, and a worker takes {_MAX_VALUES}")


def pack(array: Array, max_bytes: int) -> dict[str, Any]:
    check_size(array.nbytes, max_bytes)
    name = NUMERIC[array.dtype]
    data = (array if np.little_endian else array.byteswap()).tobytes()
    return {"dtype": name, "shape": array.shape, "base64": b2a_base64(data, newline=False).decode()}


def is_frame(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(type(value), "columns")


def is_table(value: Any) -> bool:
    return is_frame(value) or (isinstance(value, np.ndarray) and bool(value.dtype.names) and value.ndim > 0)


def named_parts(value: Any, max_bytes: int) -> dict[Any, Any] | None:
    """Return a table's columns or a row's cells by name, which redaction needs, or None if it has none."""
    if isinstance(value, np.ndarray | np.generic):
        return {name: value[name] for name in value.dtype.names} if value.dtype.names else None  # type: ignore[index]
    if is_frame(value):
        check_size(values := math.prod(getattr(value, "shape", ())), max_bytes)
        _check_count(values)
        return {name: value[name] for name in getattr(value, "column_names", None) or value.columns}
    labels: Any = getattr(value, "index", None)
    # A pandas Series. An index that has a name of its own holds the keys of rows.
    if getattr(labels, "inferred_type", "") in ("string", "mixed-integer") and labels.name is None:
        check_size(len(labels), max_bytes)
        return dict(value.items()) if labels.is_unique else None
    return None


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocoo")


def sparse_fields(matrix: Any) -> dict[str, Any]:
    """Return a sparse matrix's shape, row-major indices and values. A matrix of one row is a vector."""
    shape = matrix.shape
    if len(shape) > 2:
        raise Unloggable("a sparse array has more than two dimensions")
    one_row = len(shape) == 1 or shape[0] == 1
    if one_row and matrix.format == "csr" and matrix.has_canonical_format:
        count = matrix.indptr[-1]
        return {"shape": shape[-1:], "indices": matrix.indices[:count], "values": matrix.data[:count]}
    # SciPy reads a repeated index as a sum, and the worker refuses one. Summing changes the matrix.
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    if one_row:
        return {"shape": shape[-1:], "indices": entries.col, "values": entries.data}
    if shape[0] * shape[1] > 2**64:
        raise Unloggable("a sparse matrix has more than 2**64 cells")
    indices = entries.row.astype(np.uint64) * np.uint64(shape[1]) + entries.col.astype(np.uint64)
    return {"shape": shape, "indices": indices, "values": entries.data}


def dumps(value: Any, max_bytes: int) -> bytes:
    room = max_bytes

    def convert(item: Any) -> Any:
        """Left to itself, orjson would write an array of any size, and NaT as a day in 1677."""
        nonlocal room
        if isinstance(item, np.ndarray):
            check_size(2 * item.size, room)
            room -= 2 * item.size
            _check_count((max_bytes - room) // 2)
        elif type(item) in _NUMBERS:
            return Fragment(orjson.dumps(item, option=OPT_SERIALIZE_NUMPY).replace(b"null", b"NaN"))
        elif type(item) is np.datetime64 and not np.isnat(item):
            return Fragment(orjson.dumps(item, option=OPT_SERIALIZE_NUMPY))
        if type(item) is np.ndarray and item.dtype in NUMERIC:
            return _writable_array(item, max_bytes)
        return writable(item, max_bytes)

    try:
        text = orjson.dumps(value, convert)
        # orjson writes NaN as null. `in` is slower: it first tries its operand as an integer.
        if text.find(b"null") < 0 or not _may_hold_nan(value):
            return text
    except TypeError as error:
        if isinstance(error.__cause__, TooLarge):
            raise error.__cause__ from None
    return orjson.dumps(writable(value, max_bytes))


def _may_hold_nan(value: Any) -> bool:
    """Return whether NaN may be inside. It is far cheaper than `writable`, so a None costs little."""
    pending = [value]
    for item in pending:
        kind = type(item)
        if kind is str or kind is int or kind in _ALWAYS_WRITABLE:
            continue
        if kind is float:
            if item - item:
                return True
        elif kind is dict:
            pending += item.values()
        elif kind is list or kind is tuple:
            pending += item
        elif not (kind in _NUMBERS or (kind is np.ndarray and item.dtype in NUMERIC)):
            return True
    return False


def writable(value: Any, max_bytes: int) -> Any:
    """Return the same data in types that orjson writes faithfully."""
    if type(value) in _ALWAYS_WRITABLE:
        return value
    if isinstance(value, enum.Enum):
        return writable(value.value, max_bytes)
    if isinstance(value, str):
        # json.loads lets a lone surrogate through, which UTF-8 can't hold.
        return str.encode(value, errors="replace").decode()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _INFINITIES.get(value, _NAN)
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else Fragment(b"%d" % value)
    if isinstance(value, Mapping):
        present = (
            (key, item) for key, item in value.items() if type(item).__name__ not in _LEFT_OUT_BY_OPENAI
        )
        return {_key(key, max_bytes): writable(item, max_bytes) for key, item in present}
    if isinstance(value, BYTES):
        check_size(len(value), max_bytes)
        return _bytes_text(bytes(value))
    if isinstance(value, list | tuple):
        return [writable(item, max_bytes) for item in value]
    return _writable_object(value, max_bytes)


def _writable_object(value: Any, max_bytes: int) -> Any:
    if type(value).__name__ in _MISSING_IN_PANDAS:
        return None
    if is_sparse(value):
        return writable(sparse_fields(value), max_bytes)
    if hasattr(value, "__array__"):
        if (parts := named_parts(value, max_bytes)) is not None:
            return writable(parts, max_bytes)
        return _writable_array(exact_array(value, max_bytes), max_bytes)
    if isinstance(value, Sequence | Set | deque):
        return writable(list(value), max_bytes)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    if isinstance(value, Decimal):
        return Fragment(str(value)) if value.is_finite() else _NAN
    if hasattr(value, "model_dump"):
        return writable(model_fields(value), max_bytes)
    if dataclasses.is_dataclass(value):
        return writable(dataclass_fields(value), max_bytes)
    raise Unloggable(f"a value of type {type(value).__name__} has no JSON form")


def model_fields(model: Any) -> Any:
    """Return a pydantic model's fields, without its warnings, which would quote values."""
    options = {"warnings": False} if hasattr(model, "__pydantic_serializer__") else {}
    try:
        return model.model_dump(mode="json", **options)
    except ValueError:  # it holds an array, or bytes that are no text
        return model.model_dump(**options)


def dataclass_fields(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields, without those that start with an underscore, as orjson does."""
    names = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
    return {name: getattr(value, name) for name in names}


def _writable_array(array: Array, max_bytes: int) -> Any:
    if array.dtype in NUMERIC:
        return Fragment(array_text(array).replace(b"null", b"NaN"))
    if array.dtype.kind == "M":
        return np.where(np.isnat(array), None, np.datetime_as_string(array)).tolist()  # type: ignore[call-overload]
    if array.dtype.kind == "m":
        return _writable_array(np.asarray(array / np.timedelta64(1, "s")), max_bytes)
    return writable(array.tolist(), max_bytes)


def array_text(array: Array) -> bytes:
    """Return a NUMERIC array as JSON lists. A float32 keeps its shortest digits, and NaN becomes null."""
    if not array.size:
        return orjson.dumps(array.tolist())
    # This gives an array of no dimensions one.
    text = orjson.dumps(np.ascontiguousarray(array), option=OPT_SERIALIZE_NUMPY)
    return text if array.ndim else text[1:-1]


def _bytes_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return b64encode(data).decode()


def _key(key: Any, max_bytes: int) -> str:
    plain = writable(key, max_bytes)
    return plain if isinstance(plain, str) else orjson.dumps(plain).decode()
