"""The fields of the two messages, from what a model server has at hand.

A message that can be written is sent even if it looks wrong: the worker keeps it as a dead letter, with
the reason, whereas here it could only be dropped.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
from orjson import Fragment

from .arrays import NUMERIC, as_array, check_size, is_frame, is_sparse, pack, sparse_fields
from .json_text import BYTES, array_text, dataclass_fields, writable

# Up to here an output costs about the same either way, and as text it can be read on the topic.
_MAX_UNPACKED_VALUES = 64
# A request's array stays packed in the log line, where SQL can't read it: only images and the like are.
# The size of a row decides, so that the field's type doesn't change with the size of the batch.
_MAX_UNPACKED_REQUEST_ROW = 2**14
_BODIES = (str, *BYTES)
_SCALARS = {float, int, str, bool, type(None)}
_PLAIN = _SCALARS | {list, dict}
_SPARSE_PARTS = ("values", "indices", "indptr")


def request_field(request: Any, max_bytes: int) -> Any:
    """An object. A list or an array has no names to inline in a log line, so it is given one."""
    if type(request) is not dict:
        if isinstance(request, _BODIES):
            return _body(request, max_bytes)
        if is_frame(request):
            request = {name: request[name] for name in request.columns}
        elif isinstance(request, (list, tuple)) or hasattr(request, "__array__") or is_sparse(request):
            request = {"input": request}
        elif not isinstance(request, Mapping):
            return request
    for value in request.values():
        if type(value) not in _PLAIN:
            return _with_arrays(request, max_bytes)
    return request


def _with_arrays(request: Mapping[Any, Any], max_bytes: int) -> dict[Any, Any]:
    return {name: _request_member(value, max_bytes) for name, value in request.items()}


def _request_member(value: Any, max_bytes: int) -> Any:
    if type(value) in _PLAIN or isinstance(value, np.generic) or not hasattr(value, "__array__"):
        return value
    array = as_array(value, max_bytes)
    if array.dtype not in NUMERIC:
        return writable(array, max_bytes)
    row = math.prod(array.shape[1:] or array.shape)
    return pack(array, max_bytes) if row > _MAX_UNPACKED_REQUEST_ROW else array


def _body(request: str | bytes | bytearray | memoryview, max_bytes: int) -> Any:
    check_size(len(request), max_bytes)
    body = request.encode(errors="replace") if isinstance(request, str) else bytes(request)
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        # Unchecked, a body could close the request and add fields of its own to the event.
        kind = type(orjson.loads(body))
        if kind is dict:
            return Fragment(body)
        if kind is list:
            return {"input": Fragment(body)}
    except orjson.JSONDecodeError:
        pass
    # The worker reads a string that holds NaN, and rejects the rest. \xff keeps a byte that isn't UTF-8.
    return body.decode(errors="backslashreplace")


def outputs_field(outputs: Any, max_bytes: int) -> tuple[Any, int]:
    """The field, and the most rows that an output has. A flat list counts as one row."""
    if type(outputs) is not dict:
        if isinstance(outputs, BYTES):
            outputs = json.loads(bytes(outputs))
        if hasattr(outputs, "model_dump"):
            outputs = writable(outputs, max_bytes)
        elif is_frame(outputs):
            outputs = {name: as_array(outputs[name], max_bytes)[:, None] for name in outputs.columns}
        elif dataclasses.is_dataclass(outputs):
            outputs = dataclass_fields(outputs)
        if isinstance(outputs, list) and outputs and _is_object(outputs[0]):
            return _open_inference(outputs, max_bytes)
        if not isinstance(outputs, Mapping):
            outputs = {"output": outputs}
    field, most = {}, 1
    for name, value in outputs.items():
        kind = type(value)
        if kind is list and value and type(value[0]) is list:
            rows = len(value)
        elif kind in _SCALARS:
            rows = 1
        else:
            value, rows = _tensor(value, max_bytes)
        if rows > most:
            most = rows
        field[name] = value
    return field, most


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def _open_inference(outputs: list[Any], max_bytes: int) -> tuple[Any, int]:
    field = [output if isinstance(output, Mapping) else writable(output, max_bytes) for output in outputs]
    return field, max(_rows(output.get("shape", ())) for output in field)


def _rows(shape: Any) -> int:
    return int(shape[0]) if len(shape) > 1 else 1


def _tensor(value: Any, max_bytes: int) -> tuple[Any, int]:
    if isinstance(value, (list, tuple)):
        first = value[0] if value else None
        nested = isinstance(first, (list, tuple)) or getattr(first, "ndim", 0) > 0
        return value, len(value) if nested else 1
    if type(value) is not np.ndarray:
        if isinstance(value, Mapping):
            return value, _rows(value.get("shape", ()))
        if is_sparse(value):
            check_size(value.shape[-1] * _rows(value.shape), max_bytes)
            value = value.toarray()
        elif not hasattr(value, "__array__"):
            return value, 1
    array = as_array(value, max_bytes)
    if array.dtype not in NUMERIC:
        return _tensor(writable(array, max_bytes), max_bytes)[0], _rows(array.shape)
    if array.size <= _MAX_UNPACKED_VALUES and b"null" not in (text := array_text(array)):
        return Fragment(text), _rows(array.shape)
    return pack(array, max_bytes), _rows(array.shape)


def features_field(features: Any, max_bytes: int) -> Any:
    if isinstance(features, BYTES):
        features = json.loads(bytes(features))
    elif is_sparse(features):
        features = sparse_fields(features)
    if isinstance(features, Mapping):
        return {
            name: _numbers(part, max_bytes) if name in _SPARSE_PARTS else part
            for name, part in features.items()
        }
    return _numbers(features, max_bytes)


def label_field(label: Any, max_bytes: int) -> Any:
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, float) and label - label:
        label = [label]
    return _numbers(label, max_bytes)


def _numbers(values: Any, max_bytes: int) -> Any:
    """Arrays are packed whatever their size, so that every bit arrives. So is a list that holds NaN."""
    if isinstance(values, (list, tuple)):
        try:
            text = orjson.dumps(values)
            if b"null" not in text:
                return Fragment(text)
        except TypeError:
            pass
    elif not hasattr(values, "__array__"):
        return values
    try:
        array = as_array(values, max_bytes)
        if array.dtype.kind == "O":
            array = as_array(array.tolist(), max_bytes)
    except ValueError:  # ragged
        return values
    return pack(array, max_bytes) if array.dtype in NUMERIC else array
