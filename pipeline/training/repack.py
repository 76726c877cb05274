"""Many shards as fewer of even size, with the same records in the same order."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.output import open_output
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.training.shards import Shard, shard_frames
from inferlog.schemas.files.snapshot import ShardEntry

_MAX_PARTS = 100_000


def repack(
    shards: Sequence[Shard], prefix: str, size: int, storage: StorageSettings, advance: Callable[[int], None]
) -> Iterator[ShardEntry]:
    """Write as few parts as keep their mean within `size`, even to two records, and yield each."""
    total = sum(shard.size or 0 for shard in shards)
    parts = -(-total // size)
    if parts > _MAX_PARTS:
        raise SetupError(
            f"a shard size of {size} bytes gives over {_MAX_PARTS} shards; try one such as 150MB"
        )
    groups = itertools.groupby(_pieces(shards, total, parts, storage), itemgetter(0))
    for number, (_, pieces) in enumerate(groups):
        entry, digest = ShardEntry(f"part-{number:05d}.pbr", 0, 0, ""), hashlib.sha256()
        with open_output(prefix + entry.name, storage) as file:
            for _, records, data in pieces:
                file.write(data)
                digest.update(data)
                entry.records += records
                entry.bytes += len(data)
                advance(records)
        entry.sha256 = digest.hexdigest()
        yield entry


def _pieces(
    shards: Sequence[Shard], total: int, parts: int, storage: StorageSettings
) -> Iterator[tuple[int, int, bytes]]:
    """Runs of whole frames, each with its part and its number of records."""
    before = 0
    for shard in shards:
        for data, base, bounds in shard_frames(shard, storage):
            first = 0
            for part, run in itertools.groupby((before + base + at) * parts // total for at in bounds[:-1]):
                count = len(list(run))
                yield part, count, data[bounds[first] : bounds[first + count]]
                first += count
        before += shard.size or 0
