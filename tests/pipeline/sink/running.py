"""Real partitions, agents and a local store, with a list in place of Kafka."""

import asyncio
import itertools
from contextlib import asynccontextmanager
from pathlib import Path

from aiokafka import TopicPartition
from fsspec.implementations.local import LocalFileSystem

from inferlog.agents.logs.events import EventShaper
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.pipeline.kafka.fetched import Fetched
from inferlog.pipeline.kafka.records import PlainRecord
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.store import LocalStore
from inferlog.pipeline.streams import STREAMS
from inferlog.pipeline.worker.parts import Workshop
from tests.e2e.harness import parse_lines


class HookedStore(LocalStore):
    """Calls the hook with the number of each store call, before the call is made."""

    def __init__(self, root, hook=None):
        super().__init__(LocalFileSystem(), str(root))
        self._hook, self._numbers = hook, itertools.count()

    def _call(self, verb, path):
        if self._hook:
            self._hook(next(self._numbers))
        return super()._call(verb, path)

    def each(self, call, items):
        return [call(item) for item in items]


def new_lane(store, name="logs", **options):
    """One agent's parts."""
    lane = Workshop(settings := Settings(**options), store, None)
    lane.stream = STREAMS[name]
    lane.agent = EventShaper(settings.models, b"") if name == "logs" else ExampleEncoder(settings.datasets)
    return lane


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


@asynccontextmanager
async def assigned(lane, number=0, group_offset=None, on_trial=False):
    """Leaving is a revoke."""
    key = TopicPartition(lane.settings.of(lane.stream.name).topics[0], number)
    partition = lane.partition(lane.stream, key, "", on_trial)
    partition.process = lane.agent.process
    running = asyncio.create_task(partition.run(asyncio.ensure_future(asyncio.sleep(0, group_offset))))
    await until(lambda: partition.bookmark or running.done())
    try:
        yield partition
    finally:
        partition.close()
        await running


async def give(partition, values):
    """`values` is all that is on the partition; the sink gets what it has not had yet."""
    records = [PlainRecord(offset, 1_769_900_000_000, value=value) for offset, value in enumerate(values)]
    while not partition.closing and (start := partition.position or 0) < len(values):
        slices = [records[at : at + 100] for at in range(start, len(records), 100)]
        fetched = Fetched(start, len(values))
        fetched.slices = lambda slices=slices: [(s, sum(len(r.value or b"") for r in s)) for s in slices]
        await partition.take(fetched, partition.process)
        await until(lambda: not partition.paused_at or partition.closing)


async def consume(lane, values, number=0):
    async with assigned(lane, number) as partition:
        await give(partition, values)
    return partition


def contents(root, top="logs"):
    return {str(path): path.read_bytes() for path in sorted(Path(root, top).rglob("*")) if path.is_file()}


def numbers_by_file(root):
    return [[line["n"] for line in parse_lines(path, data)] for path, data in contents(root).items()]


def numbers(root):
    return sorted(itertools.chain.from_iterable(numbers_by_file(root)))
