"""Finds where a broker's log diverges from the one that was read, after an unclean election or a restore."""

from collections.abc import Sequence

from aiokafka import TopicPartition, errors

from inferlog.pipeline.kafka.cluster import EARLIEST, Link
from inferlog.pipeline.kafka.fetched import checked_batches, epoch_of
from inferlog.pipeline.kafka.protocol import Answer, Ask
from inferlog.schemas.journal.commit_pb2 import Epoch

OUT_OF_RANGE = errors.OffsetOutOfRangeError.errno
KEPT_EPOCHS = 16


def before(epochs: Sequence[Epoch], offset: int) -> list[Epoch]:
    """Return the latest of the leader epochs that began before `offset`."""
    return [epoch for epoch in epochs if epoch.start_offset < offset][-KEPT_EPOCHS:]


async def shared_end(link: Link, key: TopicPartition, end: int, epochs: Sequence[Epoch]) -> int:
    """Return the offset up to which the broker's log equals the one read up to `end` in these epochs."""
    for epoch in reversed(epochs):
        if end <= await link.offset(key, EARLIEST):
            break
        if epoch.start_offset < end and await _began_alike(link, key, epoch):
            answer = await _ask(link, Ask(key, end, epoch.number))
            if answer.diverged:
                number, its_end = answer.diverged
                end = min(end, its_end)
                if number == epoch.number:
                    break
            elif answer.error != OUT_OF_RANGE:
                break
        end = min(end, epoch.start_offset)
    return end


async def _began_alike(link: Link, key: TopicPartition, epoch: Epoch) -> bool:
    """Return False if the epoch's first batch differs. A restored disk reuses the numbers of epochs."""
    answer = await _ask(link, Ask(key, epoch.start_offset))
    for head, _, _ in checked_batches(key, answer.data, epoch.start_offset):
        if head is None or head.offset > epoch.start_offset:  # compaction took it
            break
        found = epoch_of(head)
        return found.number == epoch.number and (found == epoch or not (found.batch_ms and epoch.batch_ms))
    return True


async def _ask(link: Link, ask: Ask) -> Answer:
    answer = (await link.fetch([ask], max_bytes=1))[ask.key]
    if answer.error not in (0, OUT_OF_RANGE):
        raise errors.for_code(answer.error)()
    return answer
