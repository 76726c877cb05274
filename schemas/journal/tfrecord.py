"""TFRecord framing: the length and its checksum, then the payload and its checksum."""

import struct
from collections.abc import Iterator

import google_crc32c

from inferlog.schemas.errors import Damaged


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def read_frames(data: bytes, name: str) -> Iterator[bytes]:
    def lost(what: str) -> Damaged:
        return Damaged(f"data loss in {name} at byte {at}: {what}")

    at = 0
    while at < len(data):
        if len(data) - at < 12:
            raise lost("the record's header is cut")
        length = data[at : at + 8]
        if _checksum(length) != data[at + 8 : at + 12]:
            raise lost("the length's checksum is wrong")
        end = at + 12 + int.from_bytes(length, "little")
        if end + 4 > len(data):
            raise lost("the record is cut")
        payload = data[at + 12 : end]
        if _checksum(payload) != data[end : end + 4]:
            raise lost("the payload's checksum is wrong")
        yield payload
        at = end + 4
