"""Cuts a record that is too large for a topic into pieces, as schemas/messages/pieces.py reads them.

Only calls are cut. A training example or a label must fit its topic.
"""

import os
from collections.abc import Iterator, Sequence
from hashlib import sha256

from .stamps import ONCE, REPLAY, STAMP

Headers = Sequence[tuple[str, bytes | None]]
# A value of up to this size goes whole. With its headers, it fits a topic with Kafka's default limit.
MAX_WHOLE_BYTES = 1_000_000
PIECE_BYTES = 250_000
PIECE = "ce_type", b"inferlog.piece"
PIECES = "inferlog-pieces"


def cut(key: bytes | None, value: bytes, headers: Headers) -> Iterator[tuple[bytes | None, bytes, Headers]]:
    """Yield the key, value and headers of each piece, and last of the record itself, without its value.

    All must go to one partition, in this order. A value that is small enough stays in its record.
    """
    if len(value) <= MAX_WHOLE_BYTES:
        yield key, value, headers
        return
    # Each attempt has a name of its own, so that the pieces of one that broke off can't get into another.
    name, starts = os.urandom(16).hex().encode(), range(0, len(value), PIECE_BYTES)
    # By these, a worker takes the pieces for repeats exactly when it takes their record for one.
    marks = [header for header in headers if header[0] in (STAMP, ONCE, REPLAY)]
    for number, start in enumerate(starts):
        yield key, value[start : start + PIECE_BYTES], [PIECE, ("ce_id", b"%b/%d" % (name, number)), *marks]
    contents = b"%b %d %d %b" % (name, len(starts), len(value), sha256(value).hexdigest().encode())
    yield key, b"", [*headers, (PIECES, contents)]
