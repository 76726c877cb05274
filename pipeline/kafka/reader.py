"""The contract between the transport and what takes its batches: a sink or an intake."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from aiokafka import TopicPartition

from inferlog.pipeline.kafka.fetched import Fetched
from inferlog.schemas.journal.commit_pb2 import Epoch

GroupOffset = Callable[[TopicPartition], Awaitable[int | None]]


@dataclass(frozen=True, eq=False)
class Bookmark:
    """Where a partition is to be read from. The transport reads ahead until the bookmark changes."""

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
        """Start to own these partitions."""

    async def release(self, seconds: float) -> None:
        """Give up all partitions, taking up to `seconds` to commit."""

    def bookmarks(self) -> Mapping[TopicPartition, Bookmark]:
        """Return the bookmarks of the partitions that can take records now."""

    def committed(self) -> Mapping[TopicPartition, int]:
        """Return the offsets to commit for the group, also after a release."""
