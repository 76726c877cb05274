"""The fast paths of the bodies' readers give what the plain versions give, or leave the body to them."""

import json
from random import Random

import pytest

from inferlog.schemas.calls import protocols
from inferlog.schemas.calls.body import REQUEST, decode_members, encode
from inferlog.schemas.calls.protocols import event_stream
from inferlog.schemas.calls.protocols.open_inference import is_tensor_list, single_row, tensor_rows
from inferlog.schemas.errors import DataError

VALUES = [0, -1, 2**70, 0.5, -0.0, 1e22, 1e-7, True, None, "", "é", "a,b", "[1]"]
DAMAGE = [
    *(bytes([byte]) for byte in b'\n\r\t \0\1\x0b\x0c\xff",]}'),
    b"NaN",
    b"e999",
    b"0",
    b"\\ud83d",
    b"{}",
]
DAMAGE += [b'"binary_data_size":1,', b'"deep":%b%b,' % (b"[" * 130, b"]" * 130)]


def damaged(rng, text):
    at = rng.choice([0, 1, len(text), rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)])
    return text[:at] + rng.choice(DAMAGE) + text[at:] if rng.random() < 0.6 else text


def result(read, *arguments):
    try:
        return read(*arguments)
    except DataError as error:
        return str(error)


def test_a_json_object(monkeypatch):
    rng, taken, plain_object = Random(0), 0, protocols.plain_object
    monkeypatch.setattr(protocols, "plain_object", lambda _: None)
    for _ in range(5000):
        members = {key: rng.choice(VALUES) for key in rng.sample(["a", "é", "data:", "b=1&c"], 2)}
        data = damaged(rng, json.dumps(members, ensure_ascii=rng.random() < 0.5).encode())
        if fast := plain_object(data):
            kind = rng.choice([None, "text/csv", "application/x-www-form-urlencoded"])
            assert fast == result(protocols.read_body, data, REQUEST, kind, None, rng.random() < 0.5), data
            taken += 1
    assert 2000 < taken < 4000


def random_tensor(rng):
    shape, size = rng.choice(
        [([1], 1), ([1, 1], 1), ([1, 3], 3), ([1, 0], 0), ([1, 300], 300), ([], 1), ([2], 2)]
    )
    pool = rng.choice([VALUES, VALUES[:7], [*VALUES, [1], {}]])
    data = rng.choices(pool, k=size + (rng.random() < 0.05))
    return {"name": rng.choice("abcde"), "shape": shape, "datatype": "FP32", "data": data}


@pytest.mark.parametrize("seed", range(2))
def test_tensors_of_one_row(seed):
    rng, taken = Random(seed), 0
    for _ in range(1500):
        tensors = [random_tensor(rng) for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
        text = json.dumps({"inputs": tensors, "a": 1, "id": 2}).encode()
        members = decode_members(text.replace(b"e+22", rng.choice([b"e+22", b"e999"])))
        if fast := single_row(members, "inputs"):
            assert is_tensor_list(members["inputs"])
            assert encode(fast) == encode(tensor_rows(members, "inputs")), text
            taken += 1
    assert 300 < taken < 1000


def test_a_stream_with_a_line_per_event():
    rng, taken = Random(0), 0
    pieces = [b"data: a\n\n"] * 12 + [
        b"data: ",
        b"data:",
        b"\n",
        b"\n\n",
        b"\r",
        b" ",
        b"b",
        b": c\n",
        b"\x0b",
    ]
    for _ in range(5000):
        text = b"".join(rng.choices(pieces, k=rng.randint(0, 6)))
        if fast := event_stream._one_line_events(text):
            assert fast == event_stream._events(text), text
            taken += 1
    assert 1000 < taken < 4000
