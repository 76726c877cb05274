"""What the transport needs to know of whatever takes its batches. It changes nothing there."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from aiokafka import TopicPartition

from inferlog.pipeline.kafka.fetched import Fetched
from inferlog.schemas.journal.commit_pb2 import Epoch

GroupOffset = Callable[[TopicPartition], Awaitable[int | None]]


@dataclass(frozen=True, eq=False)
class Bookmark:
    """Where to begin. The transport reads ahead from here until it is shown another, or none."""

    offset: int | None  # None for the earliest
    epochs: Sequence[Epoch] = ()
    again_from: int | None = None  # where records before the offset are wanted once more


@dataclass
class Delivery:
    """The value of one Faust event. It counts only while its bookmark is still the partition's."""

    key: TopicPartition
    bookmark: Bookmark
    fetched: Fetched


class Reader(Protocol):
    def assign(self, keys: Collection[TopicPartition], group_offset: GroupOffset) -> None:
        """Begin a turn for each partition."""

    async def release(self, seconds: float) -> None:
        """End all turns, with so much time to commit."""

    def bookmarks(self) -> Mapping[TopicPartition, Bookmark]:
        """Of the partitions that can take records now."""

    def committed(self) -> Mapping[TopicPartition, int]:
        """The offsets to show to the group, also after a release."""
