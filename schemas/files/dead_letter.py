"""One line of a dead-letter file: why a record was rejected, where it was, and its exact bytes."""

from collections.abc import Sequence

import msgspec

from inferlog.schemas.errors import Reason

REPLAY_HEADER = "inferlog-replay"
_LARGE, _CONTROLS = 2**20, bytes(set(range(32)) - set(b"\t\n\r"))


class Binary(msgspec.Struct):
    base64: bytes


# Text where the bytes are UTF-8, so that people and SQL can read them.
Content = str | Binary | None


class DeadLetter(msgspec.Struct, omit_defaults=True):
    reason: Reason
    detail: str
    topic: str
    partition: int
    offset: int
    timestamp_ms: int
    key: Content
    headers: list[tuple[str, Content]]
    value: Content
    redacted: bool = False
    replayed: bool = False
    other_half: int | None = None  # its offset; its letter is the one before or after
    pieces: list[int] = []  # the offsets at which the value of a large record came


def is_replayed(headers: Sequence[tuple[str, bytes | None]]) -> bool:
    return REPLAY_HEADER in dict(headers)


def to_content(data: bytes | None) -> Content:
    if data is None:
        return None
    # JSON spends six bytes on a control character, and a large value of them would fill a worker's memory.
    if len(data) > _LARGE and len(data) - len(data.translate(None, _CONTROLS)) > _LARGE // 8:
        return Binary(data)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Binary(data)


def from_content(content: Content) -> bytes | None:
    if isinstance(content, Binary):
        return content.base64
    return None if content is None else content.encode()
