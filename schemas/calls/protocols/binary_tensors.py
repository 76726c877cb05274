"""The Open Inference Protocol's binary extension: a JSON header, and then the tensors' bytes."""

import re
from typing import Any

import msgspec
import numpy as np
import pybase64
from msgspec import Raw

from inferlog.schemas.calls.body import (
    REQUEST,
    Body,
    Format,
    ReadFile,
    Side,
    Written,
    decode_members,
    encode,
    raw,
)
from inferlog.schemas.calls.tensors import Allowance, array_text
from inferlog.schemas.calls.text import is_text, quoted
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import PastLimit, sound_json
from inferlog.schemas.limits import MAX_ROWS
from inferlog.schemas.messages.form import Form
from inferlog.schemas.tensor import Shape

MARK = b'"binary_data_size"'
DTYPES = {"BOOL": "u1", "BF16": "<u2", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"} | {
    f"{sign}INT{8 * size}": f"<{kind}{size}"
    for sign, kind in (("", "i"), ("U", "u"))
    for size in (1, 2, 4, 8)
}
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")


class _Parameters(msgspec.Struct, gc=False, omit_defaults=True):
    binary_data_size: int | None = None
    content_type: Any = None


class _Tensor(msgspec.Struct, gc=False, omit_defaults=True):
    name: str
    shape: Shape
    datatype: str
    parameters: _Parameters | None = None
    data: Raw = Raw(b"null")


def _read(data: bytes, side: Side, content_type: str) -> Body | None:
    """Return the same message with its tensors as JSON."""
    key, end = side.tensors, _header_end(data) if data.startswith(b"{") and MARK in data else 0
    if not end:
        return None
    header, non_finite = sound_json(data[:end])
    members = decode_members(header)
    try:
        tensors = msgspec.json.decode(members.get(key, b"[]"), type=list[_Tensor])
    except msgspec.ValidationError:
        return None
    sizes = [(one, one.parameters.binary_data_size) for one in tensors if one.parameters]
    binary = [(tensor, size) for tensor, size in sizes if size is not None]
    if not binary:
        return None
    # Counted from the end, because white space may follow the header and may begin a tensor.
    at, allowance = len(data) - sum(size for _, size in binary), Allowance()
    if at < end or data[end:at].strip() or any(size < 0 for _, size in binary):
        raise DataError("the bytes after the JSON header are not as many as its binary_data_size says")
    for tensor, size in binary:
        tensor.data = raw_values(tensor.datatype, tensor.shape, data[at : at + size], allowance)
        codec = tensor.parameters and tensor.parameters.content_type
        tensor.parameters, at = _Parameters(content_type=codec) if codec else None, at + size
    non_finite += allowance.non_finite
    return Body(members | {key: raw(tensors)}, non_finite=non_finite, form={"format": "binary_tensors"})


def _header_end(data: bytes) -> int:
    """Ask the parser where the JSON ends, since KServe's logger loses the HTTP header that tells."""
    try:
        msgspec.json.decode(data, type=Raw)
    except msgspec.DecodeError as error:
        found = _TRAILING.search(str(error))
        return data.rfind(b"}", 0, int(found[1]) - 1) + 1 if found else 0
    except RecursionError:
        return 0
    return data.rfind(b"}") + 1


def raw_values(datatype: str, shape: list[int], data: bytes, allowance: Allowance) -> Raw:
    """Return a tensor's little-endian bytes as a flat JSON list. A shape with a -1 takes all of them."""
    if datatype == "BYTES":
        strings = _strings(data)
        if len(strings) != allowance.admit([len(strings)] if -1 in shape else shape):
            raise DataError("a binary tensor's strings don't fill its bytes")
        return string_values(strings, allowance)
    if datatype not in DTYPES:
        raise DataError("a binary tensor has an unknown datatype")
    dtype = np.dtype(DTYPES[datatype])
    size = allowance.admit([len(data) // dtype.itemsize] if -1 in shape else shape)
    if len(data) != size * dtype.itemsize:
        raise DataError(f"a binary tensor's shape needs {size * dtype.itemsize} bytes, found {len(data)}")
    array: Any = np.frombuffer(data, dtype)
    if datatype == "BOOL":
        array = array != 0
    elif datatype == "BF16":
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return Raw(array_text(allowance.counted(array)))


def string_values(values: list[bytes], allowance: Allowance) -> Raw:
    """Return a JSON list of strings. Bytes that are not text become {"b64": ...}, as in TF Serving."""
    allowance.strings += len(values)
    if allowance.strings > MAX_ROWS:
        raise PastLimit(f"the binary tensors are past the limit of {MAX_ROWS} strings")
    return raw(
        [quoted(one) if is_text(one) else {"b64": pybase64.b64encode_as_string(one)} for one in values]
    )


def _strings(data: bytes) -> list[bytes]:
    values, at = list[bytes](), 0
    while at < len(data):
        if len(values) == MAX_ROWS:
            raise PastLimit(f"the binary tensors are past the limit of {MAX_ROWS} strings")
        start = at + 4
        at = start + int.from_bytes(data[at:start], "little")
        values.append(data[start:at])
    if at != len(data):
        raise DataError("a binary tensor's strings don't fill its bytes")
    return values


def raw_bytes(datatype: str, values: list[Any]) -> bytes:
    """Return a tensor's values as little-endian bytes. This is the reverse of `raw_values`."""
    if datatype == "BYTES":
        return b"".join(len(one).to_bytes(4, "little") + one for one in map(string_bytes, values))
    if datatype == "BF16":
        return (np.array(values, np.float32).view(np.uint32) >> 16).astype("<u2").tobytes()
    return np.array(values, DTYPES[datatype]).tobytes()  # null is NaN again


def string_bytes(value: Any) -> bytes:
    """Return the bytes of one of the values that `string_values` gives."""
    return pybase64.b64decode(value["b64"]) if type(value) is dict else str(value).encode()


def _write(members: dict[str, Any], form: Form, read_file: ReadFile) -> Written:
    contents = []
    for tensor in members[REQUEST.tensors]:
        contents.append(raw_bytes(tensor["datatype"], tensor.pop("data")))
        tensor["parameters"] = tensor.get("parameters", {}) | {"binary_data_size": len(contents[-1])}
    header = encode(members)
    headers = {
        "content-type": "application/octet-stream",
        "inference-header-content-length": str(len(header)),
    }
    return Written(b"".join([header, *contents]), headers)


FORMAT = Format(read_bytes=_read, write={"binary_tensors": _write})
