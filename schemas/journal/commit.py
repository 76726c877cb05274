"""Encodes commits as journal segments, and decodes them."""

from typing import Any

from google.protobuf.message import DecodeError, Message

from inferlog.schemas.errors import DataError
from inferlog.schemas.journal import tfrecord
from inferlog.schemas.journal.commit_pb2 import Commit, Counts

# Every new commit has this format version. A reader accepts it and all lower ones.
LATEST_VERSION = 3
# The integer fields of Counts. A record that was not rejected is counted in exactly one of ENDS.
ENDS = ("written", "sampled_out", "repeated")
COUNTED = (*ENDS, "paired", "unpaired", "non_finite")


def records_ended(counts: Counts) -> int:
    """Return how many Kafka records were written, sampled out, skipped as repeats or rejected."""
    return sum(getattr(counts, name) for name in ENDS) + sum(counts.rejected.values())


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
        if isinstance(value, Message):
            return as_dict(value)
        return dict(sorted(value.items())) if hasattr(value, "items") else [plain(item) for item in value]

    return {field.name: plain(getattr(message, field.name)) for field in message.DESCRIPTOR.fields}
