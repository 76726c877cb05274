"""The block codec, held to the protobuf library."""

import io
import math
import random
import struct
import tracemalloc

import numpy as np
import pytest

from inferlog.schemas.errors import DataError
from inferlog.schemas.files import record_block
from inferlog.schemas.files.record import RawTensor, Row, decode_row, decode_varints, encode_row, varint_rows
from inferlog.schemas.files.record_block import Form, Ragged, decode_block, encode_block
from inferlog.schemas.files.record_pb2 import Record
from inferlog.schemas.files.recordio import MAGIC_BYTES, read_blocks, read_frames
from tests.schemas.records import VALUE_TYPES, framed, library_frame, library_record, mutated, random_values


def decode(data):
    [frames] = read_blocks(io.BytesIO(data), "shard")
    return decode_block(frames, "shard")


def test_varints_of_every_length():
    numbers = [0, 2**64 - 1, *(2**bits - less for bits in range(7, 64, 7) for less in (1, 0))]
    data, offsets = varint_rows(np.array(numbers, np.uint64), np.array([0, 0, 2, len(numbers)]))
    assert library_record([], numbers).SerializeToString().endswith(data)
    assert offsets.tolist() == [0, 0, 11, len(data)]
    assert decode_varints(data).tolist() == numbers


@pytest.mark.parametrize("seed", range(60))
def test_blocks_equal_the_librarys_records_both_ways(seed, monkeypatch):
    monkeypatch.delattr(record_block.record, "decode_row")  # the usual order must not need the slow way
    rng, pick = np.random.default_rng(seed), random.Random(seed).choice
    value_type, label_width, sparse = pick(VALUE_TYPES), pick([0, 1, 3, 40]), pick([False, True])
    width = pick([200, 10**6, 2**62] if sparse else [0, 1, 31, 32, 5000])
    form = Form(value_type, width, sparse, pick(VALUE_TYPES) if label_width else None, label_width)
    counts = [pick([0, 1, 30, 200]) if sparse else width for _ in range(pick([1, 2, 30]))]
    values = [random_values(rng, value_type, count) for count in counts]
    keys = [
        rng.integers(0, width, n) >> rng.integers(0, 20, n) if sparse else np.zeros(0, int) for n in counts
    ]
    labels = np.array([random_values(rng, form.label_type or "float32", label_width) for _ in counts])
    uids, metadata = [pick([None, "", "é" * 70, "a"]) for _ in counts], pick([None, "m" * 300])
    expected = b"".join(
        library_frame(
            *(row.tolist(), row_keys.tolist(), [width] * sparse, label.tolist() or None),
            *(value_type, form.label_type),
            uid=uid,
            metadata=metadata,
        )
        for row, row_keys, label, uid in zip(values, keys, labels, uids, strict=True)
    )
    ragged, all_keys = Ragged(np.concatenate(values), np.cumsum([0, *counts])), np.concatenate(keys)
    given = all_keys if sparse else None, labels if label_width else None
    assert encode_block(form, ragged, *given, uids, metadata) == expected
    block = decode(expected)
    assert (block.form, block.uids(), block.metadata()) == (form, uids, [metadata] * len(counts))
    for found, wanted in zip(
        (*block.values, block.keys, block.labels), (*ragged, all_keys, labels), strict=True
    ):
        assert np.array_equal(found, wanted)


def field(tag, content):
    return bytes([tag, len(content)]) + content


def test_any_order_that_protobuf_allows_is_read():
    def features(tensor):
        return field(0x0A, field(0x0A, b"values") + field(0x12, field(0x12, tensor)))

    one, two = struct.pack("<f", 1), struct.pack("<f", 2)
    usual = features(field(0x0A, one + two))
    payloads = [
        usual,
        features(b"\x0d" + one + b"\x0d" + two),  # not packed
        features(field(0x0A, one) + field(0x0A, two)),
        field(0x1A, b"id") + usual,
        usual + field(0x2A, b"configuration") + b"\x78\x01",
    ]
    block = decode(b"".join(map(framed, payloads)))
    assert block.values.flat.tolist() == [1, 2] * 5
    assert block.uids() == [None, None, None, "id", None]


def test_a_label_with_a_shape_survives_a_row():
    row = Row(RawTensor("int32", b"\x01"), RawTensor("int32", b"\x02", b"", b"\x01"), "a")
    assert decode_row(encode_row(row)[8:].rstrip(b"\0")) == row


GOOD = library_frame([1], [2], [5], [1])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (library_frame([1], [5], [5], [1]), "a key is not below the width, 5"),
        (library_frame([1], [2**64 - 1], [5], [1]), "a key is not below"),
        (library_frame([1], [2], [], [1]), "a sparse row has no shape"),
        (library_frame([1, 2], [2], [5], [1]), "not one key for each value"),
        (library_frame([1], [], [5], [1]), "not the number of values"),
        (library_frame([1], [2], [2**63], [1]), "wider than"),
        (library_frame([1], [0], [1] * 33, [1]), "33 dimensions"),
        (library_frame([1], [2], [6], [1]), "of width 6 .*; those before it are sparse float32 of width 5"),
        (library_frame([1] * 5, label=[1]), "the row is dense"),
        (library_frame([1], [2], [5]), "with no label"),
        (library_frame([1], [2], [5], [1], "int32"), "the row is sparse int32"),
        (framed(b""), 'one numeric tensor named "values"'),
        (framed(b"\xff"), "not a Record"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_its_position(bad, cause):
    with pytest.raises(DataError, match=f"^shard: byte {2 * len(GOOD)}: .*{cause}"):
        decode(GOOD * 2 + bad + GOOD)


def test_a_cut_anywhere_inside_a_frame_is_an_error_after_the_whole_frames():
    for extra in range(1, len(GOOD)):
        frames = read_frames(io.BytesIO(GOOD + GOOD[:extra]), "shard")
        assert next(frames)[0] == 0
        with pytest.raises(DataError, match=f"byte {len(GOOD)}: the shard is cut"):
            next(frames)


@pytest.mark.parametrize(("length", "cause"), [(2**29 - 1, "is cut"), (2**29 + 4, "multipart")])
def test_a_damaged_length_allocates_nothing(length, cause):
    stream = io.BufferedReader(io.BytesIO(MAGIC_BYTES + struct.pack("<I", length) + bytes(100)))
    tracemalloc.start()
    with pytest.raises(DataError, match=cause):
        list(read_frames(stream, "shard"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def tensor_of(entries):
    return getattr(entries["values"], entries["values"].WhichOneof("value"))


@pytest.mark.slow
def test_mutated_records_give_what_the_library_reads_or_our_own_error():
    rng, read = random.Random(4), 0
    seeds = [
        library_record([1, 2], label=[3], uid="a", metadata="b"),
        library_record([1, -2], [3, 300], [20, 50], [4], "int32"),
        library_record([1], [2**40], [2**50], value_type="float64"),
    ]
    tags = [bytes([octet]) for octet in b"\0\x01\x02\x04\x08\x0a\x0d\x10\x12\x1a\x22\x3a\x80\xff"]
    for _ in range(6000):
        payload = mutated(rng, rng.choice(seeds).SerializeToString(), rng.choice([None, tags]))
        try:
            block = decode(framed(payload))
            uids = block.uids()
        except DataError as error:
            assert str(error).startswith("shard: byte 0: ")
            continue
        record, read = Record.FromString(payload), read + 1
        tensor = tensor_of(record.features)
        assert np.array_equal(block.values.flat, tensor.values, equal_nan=True)
        assert block.keys.tolist() == tensor.keys
        assert block.form.width == (math.prod(tensor.shape) if tensor.shape else len(tensor.values))
        assert np.array_equal(block.labels[0], tensor_of(record.label).values if record.label else [], True)
        assert uids == [record.uid if record.HasField("uid") else None]
    assert read > 300


def test_mutated_shards_give_rows_or_our_own_error():
    rng, refused = random.Random(5), 0
    for _ in range(3000):
        try:
            for _, payload in read_frames(io.BytesIO(mutated(rng, GOOD * 3)), "shard"):
                decode_row(payload)
        except DataError:
            refused += 1
    assert 1000 < refused < 3000
