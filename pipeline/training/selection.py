"""Which of a dataset's shards a snapshot takes, according to the journals."""

from collections.abc import Callable
from dataclasses import dataclass, field

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.streams import TRAINING
from inferlog.schemas.files.snapshot import Offsets
from inferlog.schemas.journal.commit_pb2 import File


@dataclass
class Selection:
    splits: dict[str, list[File]] = field(default_factory=dict)
    offsets: list[Offsets] = field(default_factory=list)
    unpublished: list[File] = field(default_factory=list)
    datasets: set[str] = field(default_factory=set)  # all that the range has


def select(store: Store, dataset: str, times: range, advance: Callable[[int], None]) -> Selection:
    """The shards committed in a time range. `advance` is told the number of commits read."""
    found, catalog = Selection(), Catalog(store)
    for journal in catalog.required_journals():
        length = journal.length()
        last = journal.last_commit(length)
        if last is None or last.agent not in ("", TRAINING.name):
            continue
        offsets = None
        for commit in journal.between(times.start, times.stop, length):
            advance(1)
            shards = [file for file in commit.files if file.kind == TRAINING.name]
            found.datasets.update(shard.name for shard in shards)
            shards = [shard for shard in shards if shard.name == dataset]
            if shards and commit == last and catalog.is_unpublished(commit):
                found.unpublished += shards
            elif shards:
                for shard in shards:
                    found.splits.setdefault(shard.split, []).append(shard)
                if offsets is None:
                    offsets = Offsets(journal.folder, commit.topic, commit.partition, commit.start_offset, 0)
                    found.offsets.append(offsets)
                offsets.end_offset = commit.end_offset
    return found
