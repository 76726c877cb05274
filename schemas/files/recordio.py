"""RecordIO framing: a magic word, the payload's length, the payload, and zeros to a multiple of four.

The length's top three bits mark the frames of a multipart record. Those are read, but never written.
The bits are 1, 2 and 3 in a record's first, middle and last frames.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from inferlog.schemas.errors import DataError

MAGIC = 0xCED7230A
MAGIC_BYTES = struct.pack("<I", MAGIC)
MAX_PAYLOAD = 2**29 - 1
HEADER_BYTES = 8
_HEADER = struct.Struct("<II")
_PADDING = (b"", b"\0\0\0", b"\0\0", b"\0")
_BLOCK = 2**21
_FIRST, _MIDDLE, _LAST = 1, 2, 3


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Frames(NamedTuple):
    """Whole records that follow each other in a shard."""

    data: bytes
    base: int  # the position of data[0] in the shard
    bounds: list[int]  # in data: where each record starts, and where the last one ends


def around(size: int) -> tuple[bytes, bytes]:
    """Return a payload's header and padding. It is never split, as not all of AWS's readers can join it."""
    if size > MAX_PAYLOAD:
        raise DataError(f"the record has {size} bytes; the format's limit is {MAX_PAYLOAD}")
    return _HEADER.pack(MAGIC, size), _PADDING[size & 3]


def frame(*parts: bytes) -> bytes:
    header, padding = around(sum(map(len, parts)))
    return b"".join((header, *parts, padding))


def payload(data: bytes, start: int) -> bytes:
    """Return the payload at `start`. A multipart one is joined with nothing between, as AWS's ml-io does."""
    parts = []
    while True:
        part, size = divmod(_HEADER.unpack_from(data, start)[1], MAX_PAYLOAD + 1)
        parts.append(data[start + HEADER_BYTES : start + HEADER_BYTES + size])
        if part not in (_FIRST, _MIDDLE):
            return b"".join(parts)
        start += HEADER_BYTES + ((size + 3) & ~3)


def _measure_parts(data: bytes, start: int) -> tuple[int, str]:
    """Return a multipart record's size, as far as the data shows it, and what damage it has."""
    at = start
    while len(data) - at >= HEADER_BYTES:
        magic, length = _HEADER.unpack_from(data, at)
        part, size = divmod(length, MAX_PAYLOAD + 1)
        if magic != MAGIC or part not in ((_FIRST,) if at == start else (_MIDDLE, _LAST)):
            return 0, f"a damaged frame, or a multipart record whose frame at +{at - start} is out of order"
        at += HEADER_BYTES + ((size + 3) & ~3)
        if at - start > MAX_PAYLOAD:
            return 0, f"a multipart record is past the limit of {MAX_PAYLOAD} bytes"
        if part == _LAST:
            return at - start, ""
    return at - start + HEADER_BYTES, ""


def read_frames(stream: Readable, name: str) -> Iterator[tuple[int, bytes]]:
    """Yield each frame's position and payload."""
    for data, base, bounds in read_blocks(stream, name):
        for start in bounds[:-1]:
            yield base + start, payload(data, start)


def read_blocks(stream: Readable, name: str) -> Iterator[Frames]:
    """Yield a shard's frames, a few megabytes at a time. Those before any damage come before its error."""
    data, base, needed = b"", 0, HEADER_BYTES
    unpack = _HEADER.unpack_from
    # Reads grow with what has arrived, so a damaged length allocates no more than the file holds.
    while more := stream.read(max(_BLOCK, min(needed, len(data)))):
        data += more
        bounds, at, end, damage = [0], 0, len(data), ""
        while end - at >= (needed := HEADER_BYTES):
            magic, size = unpack(data, at)
            if magic != MAGIC:
                damage = f"expected the recordIO magic {MAGIC:#x}, found {magic:#x}"
            elif size > MAX_PAYLOAD:
                needed, damage = _measure_parts(data, at)
            else:
                needed += (size + 3) & ~3
            if damage or end - at < needed:
                break
            at += needed
            bounds.append(at)
        if at:
            yield Frames(data, base, bounds)
        if damage:
            raise DataError(f"{name}: byte {base + at}: {damage}")
        data, base = data[at:], base + at
    if data:
        raise DataError(
            f"{name}: byte {base}: the shard is cut: expected a frame of {needed} bytes, found {len(data)}"
        )
