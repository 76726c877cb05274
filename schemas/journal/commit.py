"""Encodes commits as journal segments, and decodes them."""

from typing import Any

from google.protobuf.message import DecodeError, Message

from inferlog.schemas.calls.times import iso_time, moment_of
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal import tfrecord
from inferlog.schemas.journal.commit_pb2 import Commit, Counts, Loss

# Every new commit has this format version. A reader accepts it and all lower ones.
LATEST_VERSION = 3
# The integer fields of Counts. A record that was not rejected is counted in exactly one of ENDS.
ENDS = ("written", "sampled_out", "repeated", "erased")
COUNTED = (*ENDS, "paired", "unpaired", "non_finite")


def records_ended(counts: Counts) -> int:
    """Return how many Kafka records were written, sampled out, repeated, erased or rejected."""
    return sum(getattr(counts, name) for name in ENDS) + sum(counts.rejected.values())


def describe_loss(loss: Loss) -> str:
    """Return a sentence such as "12 of 'churn' never reached Kafka, from … to … (queue_full)"."""
    first, last = (iso_time(moment_of(ms)) for ms in (loss.first_ms, loss.last_ms))
    what = f"{loss.count:,} of {loss.name!r}" if loss.name else f"{loss.count:,} of an unknown name"
    return f"{what} never reached Kafka, from {first} to {last} ({loss.reason})"


def encode_segment(commit: Commit) -> bytes:
    return tfrecord.frame(commit.SerializeToString(deterministic=True))


def decode_segment(data: bytes, name: str) -> list[Commit]:
    try:
        commits = [Commit.FromString(payload) for payload in tfrecord.read_frames(data, name)]
    except DecodeError:
        raise DataError(f"{name} holds other messages than commits; `journal --hex` prints them") from None
    for commit in commits:
        if not 1 <= commit.format_version <= LATEST_VERSION:
            raise DataError(
                f"{name} has format version {commit.format_version}; the latest known is {LATEST_VERSION}"
            )
    return commits


def as_dict(message: Message) -> dict[str, Any]:
    """Return a message as JSON values. Unlike protobuf's own mapping, 64-bit integers stay numbers."""

    def plain(value: Any) -> Any:
        if isinstance(value, str | int):
            return value
        if isinstance(value, bytes):
            return value.hex()
        if isinstance(value, Message):
            return as_dict(value)
        return dict(sorted(value.items())) if hasattr(value, "items") else [plain(item) for item in value]

    names = [
        one.name for one in message.DESCRIPTOR.fields if not one.has_presence or message.HasField(one.name)
    ]
    return {name: plain(getattr(message, name)) for name in names}
