"""RecordIO framing: a magic word, the payload's length, the payload, and zeros to a multiple of four."""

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


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Frames(NamedTuple):
    """Whole frames that follow each other in a shard."""

    data: bytes
    base: int  # the position of data[0] in the shard
    bounds: list[int]  # in data: where each frame starts, and where the last one ends


def around(size: int) -> tuple[bytes, bytes]:
    """What goes before and after a payload. A record is never split: AWS's readers can't join it."""
    if size > MAX_PAYLOAD:
        raise DataError(f"the record has {size} bytes; the format's limit is {MAX_PAYLOAD}")
    return _HEADER.pack(MAGIC, size), _PADDING[size & 3]


def frame(*parts: bytes) -> bytes:
    header, padding = around(sum(map(len, parts)))
    return b"".join((header, *parts, padding))


def payload(data: bytes, start: int) -> bytes:
    return data[start + HEADER_BYTES : start + HEADER_BYTES + _HEADER.unpack_from(data, start)[1]]


def read_frames(stream: Readable, name: str) -> Iterator[tuple[int, bytes]]:
    """Each frame's position and payload."""
    for data, base, bounds in read_blocks(stream, name):
        for start in bounds[:-1]:
            yield base + start, payload(data, start)


def read_blocks(stream: Readable, name: str) -> Iterator[Frames]:
    """A shard's frames, a few megabytes at a time. Those before any damage come before its error."""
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
                damage = f"a multipart or damaged frame (length {size:#x})"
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
