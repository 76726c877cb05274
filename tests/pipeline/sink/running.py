"""Real partitions, agents and a local store, with a list in place of Kafka."""

import asyncio
import itertools
from contextlib import asynccontextmanager
from pathlib import Path

from aiokafka import TopicPartition
from fsspec.implementations.local import LocalFileSystem

from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.pipeline.kafka.records import Fetched
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.store import LocalStore
from inferlog.pipeline.streams import STREAMS
from inferlog.pipeline.worker.run import StreamFactory
from tests.e2e.harness import parse_lines


class Killed(BaseException):
    """Stands for SIGKILL, so no handler of errors catches it."""


def killing_from(fatal):
    """A hook that kills the worker at this store call."""

    def kill(number):
        if number >= fatal:
            raise Killed

    return kill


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
    # The clock stands still, so slices end by size alone, whatever the machine's load.
    lane = StreamFactory(settings := Settings(**options), store, None, clock=lambda: 0)
    lane.stream = STREAMS[name]
    lane.agent = LogShaper(settings.models, b"") if name == "logs" else ExampleEncoder(settings.datasets)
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
    await give_records(partition, [PlainRecord(n, 1_769_900_000_000, value=v) for n, v in enumerate(values)])


async def give_records(partition, records, caught_up_ms=0, size=100):
    """As the transport does it: from each bookmark on, until the end of the log is taken."""
    end = records[-1].offset + 1 if records else 0
    while not partition.closing and partition.read_to < end:
        bookmark = partition.bookmark
        start = (partition.offset or 0) if bookmark.again_from is None else bookmark.again_from
        wanted = [record for record in records if record.offset >= start]
        slices = [wanted[at : at + size] for at in range(0, len(wanted), size)]
        fetched = Fetched(start, max(start, end), caught_up_ms=caught_up_ms)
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
    files = (parse_lines(path, data) for path, data in contents(root).items())
    return [[line.get("request", line)["n"] for line in lines] for lines in files]


def numbers(root):
    return sorted(itertools.chain.from_iterable(numbers_by_file(root)))
