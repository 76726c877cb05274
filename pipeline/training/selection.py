"""Which of a dataset's shards a snapshot takes, according to the journals."""

from collections.abc import Callable
from dataclasses import dataclass, field

from inferlog.pipeline.catalog.journal import required_journals
from inferlog.pipeline.store.store import Store
from inferlog.schemas.files.snapshot import Offsets
from inferlog.schemas.journal.commit_pb2 import Commit, File


@dataclass
class Selection:
    splits: dict[str, list[File]] = field(default_factory=dict)
    offsets: list[Offsets] = field(default_factory=list)
    unpublished: list[File] = field(default_factory=list)
    datasets: set[str] = field(default_factory=set)  # all that the range has


def select(store: Store, dataset: str, times: range, advance: Callable[[int], None]) -> Selection:
    """The shards committed in a time range. `advance` is told the number of commits read."""
    found = Selection()
    for journal in required_journals(store):
        length = journal.length()
        last = journal.last_commit(length)
        if last is None or last.agent == "logs":
            continue
        offsets = None
        for commit in journal.between(times.start, times.stop, length):
            advance(1)
            shards = [file for file in commit.files if file.kind == "training"]
            found.datasets.update(shard.name for shard in shards)
            shards = [shard for shard in shards if shard.name == dataset]
            if shards and commit == last and _is_unpublished(store, commit):
                found.unpublished += shards
            elif shards:
                for shard in shards:
                    found.splits.setdefault(shard.split, []).append(shard)
                if offsets is None:
                    offsets = Offsets(journal.folder, commit.topic, commit.partition, commit.start_offset, 0)
                    found.offsets.append(offsets)
                offsets.end_offset = commit.end_offset
    return found


def _is_unpublished(store: Store, commit: Commit) -> bool:
    """Only a journal's last commit can be. A staged file goes after its copy is there, hence this order."""
    return any(
        store.size(file.path) is None and store.size(file.staged_path) is not None for file in commit.files
    )
