"""Kafka's codecs as streams, so that a small batch can't become a large one in memory."""

import io
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

import cramjam
import lz4.frame
import zstandard
from isal import igzip

from inferlog.schemas.inflate import PieceStream

_XERIAL = b"\x82SNAPPY\0"
# Snappy's blocks are inflated at once up to this size. Its compressors look back 64 KiB at most.
_BLOCK_BYTES = 8 * 2**20
_WINDOW = 2**20


def _snappy_pieces(data: bytes) -> Iterator[Any]:
    """Java frames its blocks as xerial's library does, and librdkafka sends one bare block."""
    framed = data.startswith(_XERIAL)
    at = 16 if framed else 0
    while at < len(data):
        size = struct.unpack_from(">I", data, at)[0] if framed else len(data)
        at += 4 * framed
        block, at = data[at : at + size], at + size
        if cramjam.snappy.decompress_raw_len(block) <= _BLOCK_BYTES:
            yield cramjam.snappy.decompress_raw(block)
        else:
            yield from _large_snappy_block(block)


def _large_snappy_block(block: bytes) -> Iterator[bytes]:
    """Decompress a block in pieces. Libraries do it only at once, which can take 20 times its size."""
    at, output = next(n for n, byte in enumerate(block, 1) if byte < 0x80), bytearray()
    while at < len(block):
        kind, size = block[at] & 3, (block[at] >> 2) + 1
        width = (max(size - 60, 0), 1, 2, 4)[kind]
        number = int.from_bytes(block[at + 1 : at + 1 + width], "little")
        if kind == 1:
            size, number = (size - 1 & 7) + 4, block[at] >> 5 << 8 | number
        at += 1 + width
        if kind == 0:
            size = number + 1 if width else size
            output += block[at : at + size]
            at += size
        elif not 0 < number <= len(output):
            raise ValueError("a snappy block looks back too far")
        else:
            start = len(output) - number
            output += (output[start : start + size] * (size // number + 1))[:size]
        if len(output) > 2 * _WINDOW:
            yield bytes(output[:-_WINDOW])
            del output[:-_WINDOW]
    yield bytes(output)


_CODECS: dict[int, Callable[[bytes], Any]] = {
    0: io.BytesIO,
    1: lambda data: igzip.GzipFile(fileobj=io.BytesIO(data)),
    2: lambda data: io.BufferedReader(PieceStream(_snappy_pieces(data))),
    3: lambda data: lz4.frame.open(io.BytesIO(data)),
    4: lambda data: zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True),
}


def inflated(codec: int, data: bytes) -> BinaryIO:
    """Return a stream of the decompressed data. Reading damaged data raises each library's own error."""
    return cast(BinaryIO, _CODECS[codec](data))
