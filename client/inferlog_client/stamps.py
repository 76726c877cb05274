"""The headers by which a worker knows a message that it has read before, and a notice of lost messages.

A stamp is a sender's id and a number that rises with each of its messages to a partition. A message keeps
its stamp and its partition however often it is sent, so a worker only needs each sender's highest number.
"""

from hashlib import blake2b

STAMP = "inferlog-stamp"
# For messages that another program may send again, perhaps to another collector. The value is a digest.
ONCE = "inferlog-once"
# Marks a record whose value is a JSON list of losses, each as [name, reason, count, first_ms, last_ms].
LOSSES = "inferlog-losses"


def stamp_header(sender: int, number: int, source_ms: int = 0) -> tuple[str, bytes]:
    """Return the header of a stamp. An intake adds the time of the record it copies."""
    text = b"%016x%016x" % (sender % 2**64, number)
    return STAMP, text + b"%x" % source_ms if source_ms else text


def digest(*parts: str | bytes) -> bytes:
    """Return 32 hex digits that stand for these parts."""
    hashed = blake2b(digest_size=16)
    for part in parts:
        data = part.encode(errors="replace") if isinstance(part, str) else part
        hashed.update(b"%d:" % len(data))
        hashed.update(data)
    return hashed.hexdigest().encode()
