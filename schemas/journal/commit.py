"""Commits as journal segments."""

from typing import Any

from google.protobuf.message import DecodeError, Message

from inferlog.schemas.errors import DataError
from inferlog.schemas.journal import tfrecord
from inferlog.schemas.journal.commit_pb2 import Commit, Counts

LATEST_VERSION = 2
# The numbers of Counts. A record that was not rejected is in just one of the first three.
ENDS = ("written", "sampled_out", "repeated")
COUNTED = (*ENDS, "paired", "unpaired", "non_finite")


def format_version(commit: Commit) -> int:
    """The lowest whose workers can go on from this commit. Those of an earlier one stop at it."""
    return 2 if commit.reused_until or commit.journal_gap or commit.halves_read or commit.waited else 1


def records_ended(counts: Counts) -> int:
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
    """For JSON, with integers as numbers: protobuf's own mapping quotes the 64-bit ones."""

    def plain(value: Any) -> Any:
        if isinstance(value, str | int):
            return value
        if isinstance(value, Message):
            return as_dict(value)
        return dict(sorted(value.items())) if hasattr(value, "items") else [plain(item) for item in value]

    return {field.name: plain(getattr(message, field.name)) for field in message.DESCRIPTOR.fields}
