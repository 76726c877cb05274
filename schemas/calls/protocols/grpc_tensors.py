"""Reads and writes the Open Inference Protocol's gRPC messages, with typed or raw tensors.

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

from inferlog.schemas.calls.body import REQUEST, Body, Format, ReadFile, Written, raw
from inferlog.schemas.calls.protocols.binary_tensors import raw_bytes, raw_values, string_bytes, string_values
from inferlog.schemas.calls.tensors import Allowance, array_text
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.record import decode_varints, varint, varints
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_DIMENSIONS, MAX_ROWS
from inferlog.schemas.messages.form import Form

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
_PARAMETERS, _TENSORS, _WANTED = 4, 5, 6  # the last has the outputs that a request asks for
_BOOL, _INT, _STRING, _DOUBLE, _UNSIGNED = 1, 2, 3, 4, 5  # the fields of InferParameter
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
        if key == REQUEST.tensors and fields[_WANTED]:
            members["outputs"] = [self._named(self._fields(one), 2) for one in fields[_WANTED]]
        return Body(
            {name: raw(value) for name, value in members.items()},
            non_finite=self._allowance.non_finite,
            form={"format": "grpc_raw" if contents else "grpc"},
        )

    def _named(self, fields: _Fields, parameters: int) -> dict[str, Any]:
        """Return a tensor's name, and its parameters, which are in the field of this number."""
        given = dict(map(self._parameter, fields[parameters]))
        return {"name": _text(fields[1])} | ({"parameters": given} if given else {})

    def _tensor(self, data: bytes, content: bytes | None) -> dict[str, Any]:
        fields = self._fields(data)
        datatype, sizes = _text(fields[2]), b"".join(fields[3])
        if _count(sizes) > MAX_DIMENSIONS:
            raise PastLimit(f"a tensor is past the limit of {MAX_DIMENSIONS} dimensions")
        shape = decode_varints(sizes).view(np.int64).tolist()
        if min(shape, default=0) < -1:
            raise DataError("a tensor's shape has a size below -1")
        if content is None:
            values = self._typed(
                datatype, shape, self._fields(b"".join(fields[5]))[_CONTENTS.get(datatype, 0)]
            )
        else:
            values = raw_values(datatype, shape, content, self._allowance)
        return self._named(fields, _PARAMETERS) | {"shape": shape, "datatype": datatype, "data": values}

    def _typed(self, datatype: str, shape: list[int], pieces: list[bytes]) -> Raw:
        if datatype.startswith(("FP", "BF")):
            return raw_values(datatype, shape, b"".join(pieces), self._allowance)
        found = len(pieces) if datatype == "BYTES" else sum(map(_count, pieces))
        size = self._allowance.admit([found] if -1 in shape else shape)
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


def _write(members: dict[str, Any], form: Form, read_file: ReadFile) -> Written:
    """Return a ModelInferRequest, without gRPC's own frame."""
    fields = [_field(number, members[name].encode()) for number, name in _NAMES.items() if name in members]
    fields.append(_parameter_fields(_PARAMETERS, members))
    for tensor in members[REQUEST.tensors]:
        datatype, values = tensor["datatype"], tensor["data"]
        own = _field(1, tensor["name"].encode()) + _field(2, datatype.encode())
        own += _field(3, varints(tensor["shape"])) + _parameter_fields(_PARAMETERS, tensor)
        if form.format == "grpc":
            own += _field(5, _typed_contents(datatype, values))
        fields.append(_field(_TENSORS, own))
    for wanted in members.get("outputs", ()):
        fields.append(_field(_WANTED, _field(1, wanted["name"].encode()) + _parameter_fields(2, wanted)))
    for tensor in members[REQUEST.tensors] if form.format == "grpc_raw" else ():
        fields.append(_field(_RAW_CONTENTS[REQUEST.tensors], raw_bytes(tensor["datatype"], tensor["data"])))
    return Written(b"".join(fields), {"content-type": "application/grpc"})


def _field(number: int, data: bytes) -> bytes:
    return bytes([8 * number + 2]) + varint(len(data)) + data


def _typed_contents(datatype: str, values: list[Any]) -> bytes:
    number = _CONTENTS.get(datatype, 0)
    if datatype == "BYTES":
        return b"".join(_field(number, string_bytes(value)) for value in values)
    is_float = datatype.startswith(("FP", "BF"))
    return _field(
        number, raw_bytes(datatype, values) if is_float else varints([int(v) % 2**64 for v in values])
    )


def _parameter_fields(number: int, holder: dict[str, Any]) -> bytes:
    entries = []
    for name, value in holder.get("parameters", {}).items():
        if type(value) is float:
            choice = bytes([8 * _DOUBLE + 1]) + struct.pack("<d", value)
        elif isinstance(value, int):
            kind = _BOOL if type(value) is bool else _INT if value < 2**63 else _UNSIGNED
            choice = bytes([8 * kind]) + varint(value % 2**64)
        else:
            choice = b"" if value is None else _field(_STRING, str(value).encode())
        entries.append(_field(number, _field(1, name.encode()) + _field(2, choice)))
    return b"".join(entries)


FORMAT = Format(
    read_bytes=lambda data, side, content_type: read_grpc(data, side.tensors),
    write={"grpc": _write, "grpc_raw": _write},
)
