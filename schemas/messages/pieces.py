"""A record whose value was too large for the topic, and so came ahead of it in pieces.

A piece has the `ce_type` inferlog.piece, and a name and its number as `ce_id`. The record itself has no
value, and a header with that name, the number of pieces, and the value's size and SHA-256.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_MESSAGE_BYTES, MAX_PIECES

Headers = Sequence[tuple[str, bytes | None]]
PIECE = "ce_type", b"inferlog.piece"
PIECES = "inferlog-pieces"
_CONTENTS = re.compile(rb"([\w-]{1,100}) ([0-9]{1,9}) ([0-9]{1,18}) ([0-9a-f]{64})")


class Contents(NamedTuple):
    """What a record says of the value that it lacks."""

    piece_ids: list[bytes]
    size: int
    sha256: str

    def joined(self, pieces: Sequence[bytes | None]) -> bytes | None:
        """Return the value, or None if the pieces are not all of it."""
        is_whole = len(pieces) == len(self.piece_ids) and sum(len(one or b"") for one in pieces) == self.size
        return b"".join(filter(None, pieces)) if is_whole else None


def contents_of(headers: Headers) -> Contents | None:
    """Return what a record says of its pieces, or None if it came whole. Raises DataError."""
    if (text := dict(headers).get(PIECES)) is None:
        return None
    if not (found := _CONTENTS.fullmatch(text)):
        raise DataError(f"the header {PIECES} is not a name, a count, a size and a SHA-256")
    count, size = int(found[2]), int(found[3])
    if count > MAX_PIECES or size > 2 * MAX_MESSAGE_BYTES:
        raise DataError(f"the record is past the limit of {MAX_PIECES} pieces or {MAX_MESSAGE_BYTES} bytes")
    return Contents([b"%b/%d" % (found[1], number) for number in range(count)], size, found[4].decode())


def without_contents(headers: Headers) -> Headers:
    """Return the headers that the record had before it was cut."""
    return [header for header in headers if header[0] != PIECES]
