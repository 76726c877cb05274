"""The headers by which a worker knows a message that it has read before, and a notice of lost messages.

A stamp is a sender's id and a number that rises with each of its messages to a partition. A message keeps
its stamp and its partition however often it is sent, so a worker only needs each sender's highest number.
"""

import re
from hashlib import blake2b

STAMP = "inferlog-stamp"
# For messages that another program may send again, perhaps to another collector. The value is a digest.
ONCE = "inferlog-once"
# Marks a dead letter that is sent again. It has its old stamp, and is no repeat all the same.
REPLAY = "inferlog-replay"
# Marks a record whose value is a JSON list of losses, each as [name, reason, count, first_ms, last_ms].
LOSSES = "inferlog-losses"
# A spool's numbers are the time at which a segment was begun, followed by so many bits of an offset in it.
OFFSET_BITS = 21
WELL_FORMED = re.compile(rb"[0-9a-f]{32,47}")
ID_END, NUMBER_END = 16, 32  # where the sender's id and the number end in a stamp


def stamp_header(sender: int, number: int, source_ms: int = 0) -> tuple[str, bytes]:
    """Return the header of a stamp. An intake adds the time of the record it copies."""
    text = b"%016x%016x" % (sender % 2**64, number)
    return STAMP, text + b"%x" % source_ms if source_ms else text


def stamped_ms(stamp: bytes) -> int | None:
    """Return about when a spool or an intake's topic took the message, or None if the stamp doesn't say."""
    if not WELL_FORMED.fullmatch(stamp):
        return None
    number, source_ms = stamp[ID_END:NUMBER_END], stamp[NUMBER_END:]
    time_ms = int(source_ms, 16) if source_ms else int(number, 16) >> OFFSET_BITS
    return time_ms if time_ms > 10**12 else None  # `send` numbers the lines of a file


def sender_id(*origin: str) -> int:
    """Return the id of a sender that must have the same one whenever it sends from this origin."""
    return int(digest(*origin)[:ID_END], 16)


def digest(*parts: str | bytes) -> bytes:
    """Return 32 hex digits that stand for these parts."""
    hashed = blake2b(digest_size=16)
    for part in parts:
        data = part.encode(errors="replace") if isinstance(part, str) else part
        hashed.update(b"%d:" % len(data))
        hashed.update(data)
    return hashed.hexdigest().encode()
