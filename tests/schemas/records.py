"""Records made and read by the protobuf library alone, to hold our codecs to."""

import json
import struct
from pathlib import Path

import numpy as np

from inferlog.schemas.files.record_pb2 import Record

VECTORS = Path(__file__).parent.parent / "vectors"
VALUE_TYPES = ("float32", "float64", "int32")


def vectors(name):
    return [json.loads(line) for line in (VECTORS / name).read_text().splitlines()]


def numbers(value):
    """The vectors spell NaN and the infinities as strings."""
    if isinstance(value, list):
        return [numbers(item) for item in value]
    return float(value) if isinstance(value, str) else value


def library_record(values, keys=(), shape=(), label=None, value_type="float32", label_type=None, **texts):
    record = Record(**{field: text for field, text in texts.items() if text is not None})
    tensor = getattr(record.features["values"], f"{value_type}_tensor")
    tensor.SetInParent()
    tensor.values.extend(values)
    tensor.keys.extend(keys)
    tensor.shape.extend(shape)
    if label is not None:
        tensor = getattr(record.label["values"], f"{label_type or value_type}_tensor")
        tensor.SetInParent()
        tensor.values.extend(label)
    return record


def framed(payload):
    return struct.pack("<II", 0xCED7230A, len(payload)) + payload + bytes(-len(payload) % 4)


def library_frame(*arguments, **options):
    return framed(library_record(*arguments, **options).SerializeToString())


def random_values(rng, value_type, count):
    """Of every magnitude, so that int32's varints take every length."""
    if value_type == "int32":
        return (rng.integers(-(2**31), 2**31, count) >> rng.integers(0, 32, count)).astype(np.int32)
    return (rng.standard_normal(count) * 10.0 ** rng.integers(-30, 30, count)).astype(value_type)


def mutated(rng, data, alphabet=None):
    """One to three bytes changed, dropped or added. `rng` is a random.Random."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        new = rng.choice(alphabet) if alphabet else rng.randbytes(1)
        data[at : at + rng.choice((0, 1, 1, 1))] = rng.choice((new, new, new, b""))
    return bytes(data)
