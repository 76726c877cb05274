"""Python values as JSON text: one orjson call where that is right, and a walk where it isn't."""

import dataclasses
import datetime
import enum
import math
import uuid
from base64 import b64encode
from collections import deque
from collections.abc import Mapping, Sequence, Set
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
from orjson import OPT_SERIALIZE_NUMPY, Fragment

from .arrays import NUMERIC, Array, as_array, is_sparse, sparse_fields
from .errors import Unloggable

BYTES = (bytes, bytearray, memoryview)
# As Python's json module spells them. The worker counts these tokens, but can't tell what a null was.
_NAN = Fragment(b"NaN")
_INFINITIES = {math.inf: Fragment(b"Infinity"), -math.inf: Fragment(b"-Infinity")}
_MISSING_IN_PANDAS = ("NAType", "NaTType")
_ALWAYS_WRITABLE = {type(None), bool, Fragment}


def dumps(value: Any, max_bytes: int) -> bytes:
    try:
        text = orjson.dumps(value, option=OPT_SERIALIZE_NUMPY)
        # orjson writes NaN as null. `in` is slower: it first tries its operand as an integer.
        if text.find(b"null") < 0 or not _may_hold_nan(value):
            return text
    except TypeError:
        pass
    return orjson.dumps(writable(value, max_bytes))


def _may_hold_nan(value: Any) -> bool:
    """Several times cheaper than `writable`, so that a None in a request costs little."""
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
        elif (kind is np.ndarray or isinstance(item, np.generic)) and item.dtype in NUMERIC:
            if item.dtype.kind == "f" and not np.isfinite(item).all():
                return True
        else:
            return True
    return False


def writable(value: Any, max_bytes: int) -> Any:
    """The same data in types that orjson writes faithfully."""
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
        return {_key(key, max_bytes): writable(item, max_bytes) for key, item in value.items()}
    if isinstance(value, BYTES):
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
        return _writable_array(as_array(value, max_bytes), max_bytes)
    if isinstance(value, Sequence | Set | deque):
        return writable(list(value), max_bytes)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, Decimal):
        return Fragment(str(value)) if value.is_finite() else _NAN
    if hasattr(value, "model_dump"):
        return writable(value.model_dump(mode="json"), max_bytes)
    if dataclasses.is_dataclass(value):
        return writable(dataclass_fields(value), max_bytes)
    raise Unloggable(f"a value of type {type(value).__name__} has no JSON form")


def dataclass_fields(value: Any) -> dict[str, Any]:
    """Without those that start with an underscore, as orjson has it."""
    names = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
    return {name: getattr(value, name) for name in names}


def _writable_array(array: Array, max_bytes: int) -> Any:
    if array.dtype in NUMERIC:
        return Fragment(array_text(array).replace(b"null", b"NaN"))
    if array.dtype.kind == "M":
        return np.datetime_as_string(array).tolist()
    if array.dtype.kind == "m":
        return _writable_array(np.asarray(array / np.timedelta64(1, "s")), max_bytes)
    return writable(array.tolist(), max_bytes)


def array_text(array: Array) -> bytes:
    """A NUMERIC array as nested lists. A float32 keeps its short spelling, and NaN becomes null."""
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
