import json
import struct
import tracemalloc

import pytest

from inferlog.schemas.calls.protocols.grpc_tensors import read_grpc
from inferlog.schemas.files.record import varint
from inferlog.schemas.json_text import PastLimit
from tests.agents.logs.running import shape_call


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def tensor(datatype, contents, shape=b"\x1a\x01\x02"):
    return field(5, field(1, b"x") + field(2, datatype) + shape + field(5, contents))


def read(data):
    body = read_grpc(data, "inputs")
    return body and {name: json.loads(bytes(value)) for name, value in body.members.items()}


MINUS_ONE = varint(2**64 - 1)
INTEGERS = tensor(b"INT64", field(3, b"\x07" + MINUS_ONE))


@pytest.mark.parametrize(
    ("datatype", "number", "wire_type", "pieces", "values"),
    [
        (b"INT64", 3, 0, [b"\x07", MINUS_ONE], [7, -1]),
        (b"FP32", 6, 5, [struct.pack("<f", 0.5), struct.pack("<f", -2)], [0.5, -2]),
        (b"FP64", 7, 1, [struct.pack("<d", 0.1), struct.pack("<d", -2)], [0.1, -2]),
    ],
)
def test_numbers_read_the_same_packed_or_not(datatype, number, wire_type, pieces, values):
    unpacked = b"".join(varint(number << 3 | wire_type) + piece for piece in pieces)
    expected = {"inputs": [{"name": "x", "shape": [2], "datatype": datatype.decode(), "data": values}]}
    assert read(tensor(datatype, field(number, b"".join(pieces)))) == expected
    assert read(tensor(datatype, unpacked, b"\x18\x02")) == expected


@pytest.mark.parametrize(
    ("datatype", "contents", "raw", "values"),
    [
        (b"INT64", field(3, b"\1\2\3\4"), b"", [[1, 2], [3, 4]]),
        (b"FP32", b"", field(7, struct.pack("<4f", 1, 2, 3, 4)), [[1, 2], [3, 4]]),
        (b"BYTES", b"", field(7, b"\1\0\0\0a" * 4), [["a", "a"], ["a", "a"]]),
    ],
)
def test_one_size_may_be_left_to_the_data(datatype, contents, raw, values):
    request = tensor(datatype, contents, field(3, MINUS_ONE + b"\2")) + raw
    assert [line["request"]["x"] for line in shape_call(request, {"predictions": [0, 1]})] == values


@pytest.mark.parametrize(
    ("encoded", "value"),
    [
        (b"\x08\x01", True),
        (b"\x10" + MINUS_ONE, -1),
        (field(3, b"a"), "a"),
        (b"\x21" + struct.pack("<d", 0.5), 0.5),
        (b"\x28" + MINUS_ONE, 2**64 - 1),
        (b"", None),
    ],
)
def test_each_type_of_parameter(encoded, value):
    assert read(field(4, field(1, b"p") + field(2, encoded)) + INTEGERS)["parameters"] == {"p": value}


@pytest.mark.parametrize("end", [b"\x2a", b"\x2a\x05a", b"\x0d\0", b"\x0b\x0c", b"\x0f", b"\x80" * 99])
def test_a_cut_or_damaged_message_is_no_protobuf(end):
    assert read(INTEGERS + end) is None


def test_fields_are_counted_before_they_are_built():
    data = INTEGERS + b"\x2a\0" * 2**23
    tracemalloc.start()
    try:
        with pytest.raises(PastLimit, match="131072 fields"):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < len(data) // 4
    finally:
        tracemalloc.stop()
