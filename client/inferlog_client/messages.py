"""The fields of events, examples and labels, from what a model server has at hand.

A message that can be written is sent even if it looks wrong: the worker keeps it as a dead letter, with
the reason, whereas here it could only be dropped.
"""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from time import time_ns
from typing import Any

import numpy as np
import orjson
from orjson import Fragment

from .halves import Keyed
from .json_text import (
    BYTES,
    NUMERIC,
    Unloggable,
    array_text,
    as_array,
    check_size,
    dataclass_fields,
    dumps,
    exact_array,
    is_sparse,
    is_table,
    model_fields,
    named_parts,
    pack,
    sparse_fields,
    writable,
)

# Up to here an output costs about the same either way, and as text it can be read on the topic.
_MAX_UNPACKED_VALUES = 64
# A request's array stays packed in the log line, where SQL can't read it: only images and the like are.
# The size of a row decides, so that the field's type doesn't change with the size of the batch.
_MAX_UNPACKED_REQUEST_ROW = 2**14
_BODIES = (str, *BYTES)
_SCALARS = {float, int, str, bool, type(None)}
_PLAIN = _SCALARS | {list, dict}
_SPARSE_PARTS = ("values", "indices", "keys", "indptr")
_OPEN_INFERENCE = {"name", "shape", "datatype", "data"}
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")


def request_field(request: Any, max_bytes: int) -> Any:
    """Return an event's `request` as an object. A list or an array has no names, so it goes under `input`."""
    if type(request) is not dict:
        if isinstance(request, _BODIES):
            return _body(request, max_bytes)
        if hasattr(request, "model_dump"):
            request = model_fields(request)
        if isinstance(request, tuple) and hasattr(request, "_asdict"):
            request = request._asdict()
        elif hasattr(request, "__array__"):
            name = getattr(request, "name", None)  # of a table's column
            parts = named_parts(request, max_bytes)
            request = {name if name and type(name) is str else "input": request} if parts is None else parts
        elif isinstance(request, (list, tuple)) or is_sparse(request):
            request = {"input": request}
        elif not isinstance(request, Mapping):
            return request
    for value in request.values():
        if type(value) not in _PLAIN:
            return _with_arrays(request, max_bytes)
    return request


def _with_arrays(request: Mapping[Any, Any], room: int) -> dict[Any, Any]:
    members = dict(request)
    for name, value in members.items():
        if type(value) in _PLAIN or isinstance(value, np.generic) or not hasattr(value, "__array__"):
            continue
        is_column = getattr(value, "ndim", 0) == 1 and getattr(value, "name", None) == name
        if not is_column and (parts := named_parts(value, room)) is not None:
            members[name] = parts
            continue
        array = exact_array(value, room)
        if array.dtype not in NUMERIC:
            members[name] = writable(array, room)
        elif math.prod(array.shape[1:] or array.shape) > _MAX_UNPACKED_REQUEST_ROW:
            members[name] = pack(array, room)
            room -= array.nbytes - array.size
        else:
            members[name] = array
        room -= array.size
    return members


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
    """Return an event's `outputs`, and the most rows that a tensor in it has. A flat list is one row."""
    if type(outputs) is not dict:
        outputs = _plain_outputs(outputs, max_bytes)
        if isinstance(outputs, list) and outputs and _is_object(outputs[0]):
            return _objects(outputs, max_bytes)
        if not isinstance(outputs, Mapping):
            outputs = {"output": outputs}
    field, most = {}, 1
    for name, value in outputs.items():
        kind = type(value)
        if kind in _SCALARS:
            rows = 1
        elif kind is list and value and type(value[0]) is list and type(value[-1]) is list:
            rows = len(value)
        else:
            value, rows = _tensor(value, max_bytes)
            if type(value) is dict and type(value.get("base64")) is str:
                max_bytes -= len(value["base64"])
        if rows > most:
            most = rows
        field[name] = value
    return field, most


def _plain_outputs(outputs: Any, max_bytes: int) -> Any:
    if isinstance(outputs, BYTES):
        check_size(len(outputs), max_bytes)
        try:
            return json.loads(bytes(outputs))
        except ValueError:
            return outputs
    if hasattr(outputs, "model_dump"):
        return model_fields(outputs)
    if dataclasses.is_dataclass(outputs):
        return dataclass_fields(outputs)
    if not hasattr(outputs, "__array__") or (parts := named_parts(outputs, max_bytes)) is None:
        return outputs
    if is_table(outputs):
        columns = {name: exact_array(column, max_bytes) for name, column in parts.items()}
        return {name: column[:, None] if column.ndim == 1 else column for name, column in columns.items()}
    return parts


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "model_dump") or dataclasses.is_dataclass(value)


def _objects(outputs: list[Any], max_bytes: int) -> tuple[Any, int]:
    """Return a list of objects and its rows, which only tensors of the Open Inference Protocol state."""
    field = [output if isinstance(output, Mapping) else writable(output, max_bytes) for output in outputs]
    if all(isinstance(output, Mapping) and output.keys() >= _OPEN_INFERENCE for output in field):
        return field, max(_rows(output["shape"]) for output in field)
    return field, 1


def _rows(shape: Any) -> int:
    is_shape = isinstance(shape, list | tuple | np.ndarray) and len(shape) > 1
    return int(shape[0]) if is_shape and isinstance(shape[0], int | np.integer) else 1


def _is_row(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _tensor(value: Any, max_bytes: int) -> tuple[Any, int]:
    if isinstance(value, (list, tuple)):
        return value, len(value) if value and _is_row(value[0]) and _is_row(value[-1]) else 1
    if type(value) is not np.ndarray:
        if isinstance(value, Mapping):
            return value, _rows(value.get("shape")) if "base64" in value else 1
        if is_sparse(value):
            check_size(value.shape[-1] * _rows(value.shape), max_bytes)
            value = value.toarray()
        elif not hasattr(value, "__array__"):
            return value, 1
    array = exact_array(value, max_bytes)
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
    """Return numbers for an example. Arrays, and lists with NaN, are packed so that every bit arrives."""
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


def label_key(id: str) -> bytes:
    """Return the Kafka key of a call's labels. Every sender uses it, and 42 and 42.0 have the same."""
    whole = _WHOLE_NUMBER.fullmatch(id)
    return (whole[1] if whole else id).encode(errors="replace")


def is_whole_float(id: Any) -> bool:
    """Return whether an id is a float that stands for an integer, as in a pandas column that has a gap."""
    return isinstance(id, float | np.floating) and float(id).is_integer() and abs(float(id)) < 2**53


def _label_id(id: Any) -> str | float:
    """Return an id or an item as text. A float that may be rounded stays, so that the worker rejects it."""
    id = int(id) if is_whole_float(id) else id
    if isinstance(id, float):
        return id
    return str.__str__(id) if isinstance(id, str) else str(id)


def label_record(model: str, id: Any, label: Any, row: Any, item: Any, time_ms: Any, max_bytes: int) -> Keyed:
    """Return a label's record, or raise Unloggable. Its key keeps a correction behind what it corrects."""
    text = dumps(label, max_bytes)
    if text in (b"null", b"NaN") and label is not None:
        raise Unloggable("the label is NaN or another missing value; only None withdraws a label")
    if id is None:
        raise Unloggable("a label needs the id of its call")
    id = _label_id(id)
    fields = {"model": model, "id": id, "label": orjson.Fragment(text)}
    fields["time_ms"] = time_ns() // 1_000_000 if time_ms is None else time_ms
    if row is not None:
        fields["row"] = row
    elif item is not None:
        if dumps(item, max_bytes) in (b"null", b"NaN"):  # which would make it a label for the whole call
            raise Unloggable("the label's item is NaN or another missing value")
        fields["item"] = _label_id(item)
    return Keyed(label_key(str(id)), dumps(fields, max_bytes), [])
