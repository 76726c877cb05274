"""Real partitions, agents and a local store, with a list in place of Kafka."""

import asyncio
import itertools
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

from fsspec.implementations.local import LocalFileSystem

from inferlog.agents.logs.events import EventShaper
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.partition import Lane, Partition
from inferlog.pipeline.sink.reject_limit import RejectLimit
from inferlog.pipeline.store.store import LocalStore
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
    settings = Settings(**options)
    agent = EventShaper(settings.models, b"") if name == "logs" else ExampleEncoder(settings.datasets)
    limit = RejectLimit(settings.max_reject_pct)
    return Lane(name, agent, settings, store, Budget(settings.memory), Metrics(), limit)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


@asynccontextmanager
async def assigned(lane, number=0):
    """Leaving is a revoke."""
    partition = Partition(lane, lane.settings.source(lane.settings.agents[lane.name].topics[0], number), "")
    running = asyncio.create_task(partition.run(lambda: asyncio.sleep(0, 0)))
    await until(lambda: partition.position is not None or running.done())
    try:
        yield partition
    finally:
        partition.close()
        await running


async def give(partition, values):
    """`values` is all that is on the partition; the sink gets what it has not had yet."""
    if partition.position is not None and partition.position < len(values):
        records = [
            SimpleNamespace(offset=offset, timestamp=1_769_900_000_000, key=None, value=value, headers=[])
            for offset, value in enumerate(values)
        ][partition.position :]
        slices = [records[start : start + 100] for start in range(0, len(records), 100)]
        await partition.take([(s, sum(len(r.value or b"") for r in s)) for s in slices], len(values))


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
