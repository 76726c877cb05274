"""Reads the Open Inference Protocol's gRPC messages, with typed or raw tensors.

The protobuf library decodes them one field at a time, so that the limits apply as it goes. Its generated
classes would first build all that a message holds: 500 MiB for a hostile one of 32 MiB.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Callable
from ctypes import c_int64
from typing import Any

import numpy as np
from google.protobuf.internal import decoder
from google.protobuf.internal.wire_format import WIRETYPE_VARINT
from google.protobuf.message import DecodeError
from msgspec import Raw

from inferlog.schemas.calls.body import Body, Format, raw
from inferlog.schemas.calls.protocols.binary_tensors import raw_values, string_values
from inferlog.schemas.calls.tensors import Allowance, array_text
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.record import decode_varints, varint
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_DIMENSIONS, MAX_ROWS

_Fields = defaultdict[int, list[bytes]]
_decode_field = decoder._DecodeUnknownField  # type: ignore[attr-defined]
# By wire type. Numbers are turned back into bytes, so that a repeated field reads the same packed or not.
_AS_BYTES: dict[int, Callable[[Any], bytes]] = {
    0: varint,
    1: struct.Struct("<Q").pack,
    2: bytes,
    5: struct.Struct("<I").pack,
}
_DATATYPE = re.compile(rb"\x12[\x04-\x06](?:BOOL|U?INT\d|FP\d|BF16|BYTES)")
_CONTINUED = bytes(range(128, 256))
_NAMES = {1: "model_name", 2: "model_version", 3: "id"}
_PARAMETERS, _TENSORS = 4, 5
_BOOL, _INT, _STRING, _DOUBLE = 1, 2, 3, 4  # the fields of InferParameter; the fifth is unsigned
_RAW_CONTENTS = {"inputs": 7, "outputs": 6}
# The field of InferTensorContents that holds each datatype.
_CONTENTS = {"BOOL": 1, "INT8": 2, "INT16": 2, "INT32": 2, "INT64": 3, "UINT8": 4, "UINT16": 4, "UINT32": 4}
_CONTENTS |= {"UINT64": 5, "FP32": 6, "FP64": 7, "BYTES": 8}


def read_grpc(data: bytes, key: str) -> Body | None:
    """Return the message in the protocol's JSON form, its tensors under `key`. None for any other body."""
    if data[:1] == b"\0" and int.from_bytes(data[1:5]) == len(data) - 5:  # gRPC's own frame
        data = data[5:]
    if data[:1] not in b'\x0a\x12\x1a"*' or not _DATATYPE.search(data, 0, 2**16):
        return None
    try:
        return _MessageReader().read(data, key)
    except (DecodeError, IndexError, UnicodeDecodeError, struct.error):
        return None


class _MessageReader:
    def __init__(self) -> None:
        self._allowance, self._fields_left = Allowance(), 2 * MAX_ROWS

    def read(self, data: bytes, key: str) -> Body:
        fields = self._fields(data)
        contents = fields[_RAW_CONTENTS[key]]
        if not fields[_TENSORS]:
            raise DecodeError
        if contents and len(contents) != len(fields[_TENSORS]):
            raise DataError("the message has raw contents, but not one for each tensor")
        members: dict[str, Any] = {name: _text(fields[n]) for n, name in _NAMES.items() if fields[n]}
        if fields[_PARAMETERS]:
            members["parameters"] = dict(map(self._parameter, fields[_PARAMETERS]))
        members[key] = [
            self._tensor(one, contents[n] if contents else None) for n, one in enumerate(fields[_TENSORS])
        ]
        return Body(
            {name: raw(value) for name, value in members.items()}, non_finite=self._allowance.non_finite
        )

    def _tensor(self, data: bytes, content: bytes | None) -> dict[str, Any]:
        fields = self._fields(data)
        datatype, sizes = _text(fields[2]), b"".join(fields[3])
        if _count(sizes) > MAX_DIMENSIONS:
            raise PastLimit(f"a tensor is past the limit of {MAX_DIMENSIONS} dimensions")
        shape = decode_varints(sizes).tolist()
        if content is None:
            values = self._typed(
                datatype, shape, self._fields(b"".join(fields[5]))[_CONTENTS.get(datatype, 0)]
            )
        else:
            values = raw_values(datatype, shape, content, self._allowance)
        return {"name": _text(fields[1]), "shape": shape, "datatype": datatype, "data": values}

    def _typed(self, datatype: str, shape: list[int], pieces: list[bytes]) -> Raw:
        if datatype.startswith(("FP", "BF")):
            return raw_values(datatype, shape, b"".join(pieces), self._allowance)
        size = self._allowance.admit(shape)
        found = len(pieces) if datatype == "BYTES" else sum(map(_count, pieces))
        if found != size:
            raise DataError(f"a tensor's shape needs {size} values, found {found}")
        if datatype == "BYTES":
            return string_values(pieces, self._allowance)
        numbers = decode_varints(b"".join(pieces))
        if datatype == "BOOL":
            return Raw(array_text(numbers != 0))
        return Raw(array_text(numbers if datatype.startswith("U") else numbers.view(np.int64)))

    def _parameter(self, entry: bytes) -> tuple[str, Any]:
        fields = self._fields(entry)
        name = _text(fields[1])
        for kind, values in self._fields(b"".join(fields[2])).items():
            if kind in (_STRING, _DOUBLE):
                return name, _text(values) if kind == _STRING else struct.unpack("<d", values[-1])[0]
            number, _ = _decode_field(memoryview(values[-1]), 0, len(values[-1]), kind, WIRETYPE_VARINT)
            return name, bool(number) if kind == _BOOL else c_int64(number).value if kind == _INT else number
        return name, None

    def _fields(self, data: bytes) -> _Fields:
        fields: _Fields = defaultdict(list)
        view, at, end = memoryview(data), 0, len(data)
        while at < end:
            self._fields_left -= 1
            if self._fields_left < 0:
                raise PastLimit(f"the protobuf message is past the limit of {2 * MAX_ROWS} fields")
            tag, at = data[at], at + 1
            if tag >= 0x80:  # rare, since the protocol's own tags take one byte
                tag, at = _decode_field(view, at - 1, end, 0, WIRETYPE_VARINT)
            number, wire_type = divmod(tag, 8)
            if wire_type not in _AS_BYTES:  # a group, whose fields the library would read uncounted
                raise DecodeError
            value, at = _decode_field(view, at, end, number, wire_type)
            fields[number].append(_AS_BYTES[wire_type](value))
        return fields


def _count(varints: bytes) -> int:
    """Return the number of varints without decoding them: each has one byte below 128."""
    return len(varints.translate(None, _CONTINUED))


def _text(pieces: list[bytes]) -> str:
    if pieces and len(pieces[-1]) > 2**16:
        raise PastLimit(f"a name or parameter is past the limit of {2**16} bytes")
    return pieces[-1].decode() if pieces else ""


FORMAT = Format(read_bytes=lambda data, side, content_type: read_grpc(data, side.tensors))
