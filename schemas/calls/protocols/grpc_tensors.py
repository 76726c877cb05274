"""The Open Inference Protocol's gRPC messages, with typed or raw tensors.

Read field by field, not by generated classes, which would build millions of empty tensors before any
limit could be checked.
"""

import re
import struct
from collections import defaultdict
from typing import Any

import numpy as np
from msgspec import Raw

from inferlog.schemas.calls.body import Body, raw
from inferlog.schemas.calls.protocols.binary_tensors import raw_values, string_values
from inferlog.schemas.calls.tensors import Allowance, array_text
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.varint import decode_varints
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_DIMENSIONS, MAX_ROWS

# A varint is kept as its bytes, so that a repeated field reads the same whether it was packed or not.
_Fields = defaultdict[int, list[bytes]]
_DATATYPE = re.compile(rb"\x12[\x04-\x06](?:BOOL|U?INT\d|FP\d|BF16|BYTES)")
_VARINT = re.compile(rb"[\x80-\xff]{0,9}[\x00-\x7f]")
_CONTINUED = bytes(range(128, 256))
_NAMES = {1: "model_name", 2: "model_version", 3: "id"}
_PARAMETERS, _TENSORS = 4, 5
_RAW_CONTENTS = {"inputs": 7, "outputs": 6}
# The field of InferTensorContents that holds each datatype.
_CONTENTS = {"BOOL": 1, "INT8": 2, "INT16": 2, "INT32": 2, "INT64": 3, "UINT8": 4, "UINT16": 4, "UINT32": 4}
_CONTENTS |= {"UINT64": 5, "FP32": 6, "FP64": 7, "BYTES": 8}


class _NotProtobuf(Exception):
    pass


def read_grpc(data: bytes, key: str) -> Body | None:
    """The same message as JSON. None for a body of another kind."""
    if data[:1] == b"\0" and int.from_bytes(data[1:5]) == len(data) - 5:  # gRPC's own frame
        data = data[5:]
    if data[:1] not in b'\x0a\x12\x1a"*' or not _DATATYPE.search(data, 0, 2**16):
        return None
    try:
        return _Message().read(data, key)
    except (_NotProtobuf, UnicodeDecodeError, struct.error):
        return None


class _Message:
    def __init__(self) -> None:
        self._allowance, self._fields_left = Allowance(), 2 * MAX_ROWS

    def read(self, data: bytes, key: str) -> Body:
        fields = self._fields(data)
        contents = fields[_RAW_CONTENTS[key]]
        if not fields[_TENSORS]:
            raise _NotProtobuf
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
        for kind, (*_, value) in self._fields(b"".join(fields[2])).items():
            if kind in (3, 4):
                return name, _text([value]) if kind == 3 else struct.unpack("<d", value)[0]
            number = _number(value[:10])
            return name, bool(number) if kind == 1 else number - (number >> 63 << 64 if kind == 2 else 0)
        return name, None

    def _fields(self, data: bytes) -> _Fields:
        fields: _Fields = defaultdict(list)
        at = 0
        while at < len(data):
            self._fields_left -= 1
            if self._fields_left < 0:
                raise PastLimit(f"the protobuf message is past the limit of {2 * MAX_ROWS} fields")
            start = _varint_end(data, at)
            number, wire_type = divmod(_number(data[at:start]), 8)
            if wire_type in (0, 2):
                at = _varint_end(data, start)
                if wire_type == 2:
                    start, at = at, at + _number(data[start:at])
            elif wire_type in (1, 5):
                at = start + (8 if wire_type == 1 else 4)
            else:
                raise _NotProtobuf
            if at > len(data):
                raise _NotProtobuf
            fields[number].append(data[start:at])
        return fields


def _varint_end(data: bytes, at: int) -> int:
    found = _VARINT.match(data, at)
    if not found:
        raise _NotProtobuf
    return found.end()


def _number(varint: bytes) -> int:
    return varint[0] if len(varint) == 1 else sum((byte & 127) << 7 * n for n, byte in enumerate(varint))


def _count(varints: bytes) -> int:
    return len(varints.translate(None, _CONTINUED))


def _text(pieces: list[bytes]) -> str:
    if pieces and len(pieces[-1]) > 2**16:
        raise PastLimit(f"a name or parameter is past the limit of {2**16} bytes")
    return pieces[-1].decode() if pieces else ""
