"""Whatever Kafka's bytes are, reading them raises nothing unforeseen and takes bounded memory."""

import gzip
import random
import struct
import tracemalloc

import cramjam
import google_crc32c
import lz4.frame
import pytest
import zstandard
from aiokafka import TopicPartition
from hypothesis import given, settings
from hypothesis import strategies as st

from inferlog.pipeline.kafka.records import (
    HEAD,
    MAX_HEADERS,
    Damaged,
    Head,
    Unread,
    committed_batches,
    inflated,
    plain_pieces,
    read_batch,
)
from inferlog.schemas.files.record import varint


def xerial(data):
    blocks = (bytes(cramjam.snappy.compress_raw(data[at : at + 32768])) for at in range(0, len(data), 32768))
    return b"\x82SNAPPY\0" + struct.pack(">ii", 1, 1) + b"".join(len(b).to_bytes(4) + b for b in blocks)


CODECS = {
    "none": (0, bytes),
    "gzip": (1, lambda data: gzip.compress(data, 1)),
    "snappy": (2, lambda data: bytes(cramjam.snappy.compress_raw(data))),
    "xerial": (2, xerial),
    "lz4": (3, lz4.frame.compress),
    "zstd": (4, zstandard.compress),
}


def number(value):
    return varint(value << 1 ^ value >> 63)


def sized(data):
    return number(-1) if data is None else number(len(data)) + data


def record(delta, value, key=None, headers=()):
    pairs = b"".join(sized(name) + sized(content) for name, content in headers)
    return sized(b"\0" + number(delta) * 2 + sized(key) + sized(value) + number(len(headers)) + pairs)


def with_crc(data):
    return data[:17] + google_crc32c.value(data[21:]).to_bytes(4) + data[21:]


def batch(records, codec="none"):
    flag, compress = CODECS[codec]
    body, count = compress(b"".join(records)), len(records)
    head = Head(10, HEAD.size - 12 + len(body), 0, 2, 0, flag, count - 1, 1000, 1000 + count, -1, count)
    return with_crc(HEAD.pack(*head) + body)


def pieces(data):
    return committed_batches(TopicPartition("t", 0), data, [], 10).slices()


def fields(found):
    return [(r.offset, r.timestamp, r.key, r.value, list(r.headers)) for records, _ in found for r in records]


CONTENT = st.none() | st.binary(max_size=40)
HEADERS = st.lists(st.tuples(st.text(max_size=5).map(str.encode), CONTENT), max_size=3)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(CONTENT, CONTENT, HEADERS), min_size=1, max_size=6),
    st.sampled_from(list(CODECS)),
    st.integers(9, 14),
)
def test_the_plain_reader_agrees_with_the_fast_one(contents, codec, start):
    data = batch([record(delta, *content) for delta, content in enumerate(contents)], codec)
    head = Head._make(HEAD.unpack_from(data))
    found = fields(plain_pieces(head, data, start))
    assert found == fields(read_batch(head, data, start))
    assert [value for *_, value, _ in found] == [value for value, _, _ in contents][max(start - 10, 0) :]


@pytest.mark.parametrize("codec", CODECS)
def test_any_change_to_a_batch_gives_records_in_order_or_a_letter(codec):
    rng, outcomes = random.Random(codec), set()
    records = [record(n, b"value" * n, b"k", [(b"h", b"%d" % n)]) for n in range(6)]
    for _ in range(1500):
        inside = rng.random() < 0.5
        data = bytearray(b"".join(records) if inside else batch(records, codec))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(0 if inside else 21, len(data))
            data[at : at + 1] = rng.choice(
                [bytes([rng.randrange(256)]), b"\xff", b"\x7f", b"\xfe\xff\xff\xff\x0f"[: 1 + 4 * inside]]
            )
        data = batch([bytes(data), *[b""] * 5], codec) if inside else with_crc(bytes(data))
        try:
            fetched = committed_batches(TopicPartition("t", 0), data, [], 10)
        except Damaged:
            continue
        found = list(fetched.slices())
        offsets = [
            r.offset for piece in found for r in ([piece.record] if isinstance(piece, Unread) else piece[0])
        ]
        assert offsets == sorted(set(offsets)) and all(10 <= offset < fetched.end for offset in offsets)
        outcomes.add(any(isinstance(piece, Unread) for piece in found))
    assert outcomes == {False, True}


def test_a_header_name_that_is_not_utf8():
    data = batch([record(0, b"v", headers=[(b"caf\xe9", b"1")])], "gzip")
    assert fields(pieces(data)) == [(10, 1000, None, b"v", [("caf\ufffd", b"1")])]


def peak_and_pieces(data):
    tracemalloc.start()
    try:
        found = [p.why if isinstance(p, Unread) else len(p[0]) for p in pieces(data)]
        return tracemalloc.get_traced_memory()[1], [one for one in found if one]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("codec", ["gzip", "xerial", "lz4", "zstd"])
def test_a_small_batch_that_holds_much_is_read_piece_by_piece(codec):
    peak, found = peak_and_pieces(batch([record(n, b" " * 900_000) for n in range(60)], codec))
    assert found == [1] * 60 and peak < 12 * 2**20
    peak, found = peak_and_pieces(batch([record(0, b"a"), record(1, b" " * 2**26), record(2, b"b")], codec))
    assert found[::2] == [1, 1] and "the limit is" in found[1] and peak < 12 * 2**20


def test_one_large_snappy_block_is_inflated_in_pieces():
    rng = random.Random(0)
    words = [rng.randbytes(rng.randrange(1, 300)) for _ in range(200)]
    data = b"".join(rng.choices(words, k=60_000)) + rng.randbytes(70_000) + b"a" * 5000
    assert len(data) > 8 * 2**20 and inflated(2, CODECS["snappy"][1](data)).read() == data


def test_too_many_headers_make_a_letter():
    data = batch([record(0, b"v", headers=[(b"", None)] * (MAX_HEADERS * 20)), record(1, b"w")], "gzip")
    assert peak_and_pieces(data)[1] == [f"the record has more than {MAX_HEADERS} headers", 1]
