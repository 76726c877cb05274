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
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any

import numpy as np
import orjson
from orjson import OPT_SERIALIZE_NUMPY, Fragment

from .arrays import NUMERIC, Array, check_size, exact_array, is_sparse, named_parts, sparse_fields
from .errors import TooLarge, Unloggable

BYTES = (bytes, bytearray, memoryview)
# As Python's json module spells them. The worker counts these tokens, but can't tell what a null was.
_NAN = Fragment(b"NaN")
_INFINITIES = {math.inf: Fragment(b"Infinity"), -math.inf: Fragment(b"-Infinity")}
_MISSING_IN_PANDAS = ("NAType", "NaTType")
_LEFT_OUT_BY_OPENAI = ("NotGiven", "Omit")
_ALWAYS_WRITABLE = {type(None), bool, Fragment}
_NUMBERS = {dtype.type for dtype in NUMERIC}
_WRITTEN_AS_TEXT = (uuid.UUID, PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)


def dumps(value: Any, max_bytes: int) -> bytes:
    room = max_bytes

    def convert(item: Any) -> Any:
        """Left to itself, orjson would write an array of any size, and NaT as a day in 1677."""
        nonlocal room
        if isinstance(item, np.ndarray):
            check_size(2 * item.size, room)
            room -= 2 * item.size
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
