"""Finds in the journals which of a dataset's shards a snapshot takes."""

import itertools
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from inferlog.pipeline.catalog.catalog import Catalog, Journal
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.streams import TRAINING
from inferlog.schemas.calls.times import parse_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.snapshot import PROVENANCE, Offsets, Provenance, decode_provenance
from inferlog.schemas.journal.commit_pb2 import Commit, File


@dataclass
class SelectedShards:
    splits: dict[str, list[File]] = field(default_factory=dict)
    offsets: list[Offsets] = field(default_factory=list)
    unpublished: list[File] = field(default_factory=list)
    datasets: set[str] = field(default_factory=set)  # all that have shards in the time range


def select(store: Store, dataset: str, times: range, advance: Callable[[int], None]) -> SelectedShards:
    """Return the dataset's shards that were committed in a time range. `advance` counts the commits read."""
    found, catalog = SelectedShards(), Catalog(store)
    earlier = _EarlierSnapshots(store, dataset, times.start)
    for journal in catalog.required_journals():
        length = journal.length()
        last = journal.last_commit(length)
        if last is None or last.agent not in ("", TRAINING.name):
            continue
        offsets = None
        for commit in itertools.chain(
            earlier.missed(journal, length), journal.between(times.start, times.stop, length)
        ):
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


class _EarlierSnapshots:
    """The chain of snapshots that ends at a time, each ending where the next begins.

    A commit can appear after the snapshot that covers its time was taken, if its worker was slow to write or
    publish it. The next snapshot must then include it.
    """

    def __init__(self, store: Store, dataset: str, time_ms: int) -> None:
        self._dataset, self._since_ms, self._until_ms = dataset, time_ms, time_ms
        self._shards: set[str] = set()
        by_end: dict[int, list[Provenance]] = {}
        for folder in store.folders(f"manifests/{encode_name(dataset)}") if time_ms else ():
            with suppress(DataError):  # of another kind
                one = decode_provenance(store.read(f"{folder}/{PROVENANCE}") or b"", folder)
                by_end.setdefault(parse_time(one.until or 0) or -1, []).append(one)
        while before := by_end.pop(self._since_ms, None):
            splits = [split for one in before for split in one.splits.values()]
            self._shards |= {shard.name for split in splits for shard in split.repacked_from or split.shards}
            self._since_ms = max(parse_time(one.since or 0) for one in before)

    def missed(self, journal: Journal, length: int) -> list[Commit]:
        """Return the journal's commits from before the time that no snapshot of the chain has."""
        return list(self._missed(journal, length))[::-1] if self._shards else []

    def _missed(self, journal: Journal, length: int) -> Iterator[Commit]:
        for number in reversed(range(journal.first_at(self._until_ms, length))):
            for commit in reversed(journal.commits(number)):
                names = {posixpath.basename(file.path) for file in commit.files if file.name == self._dataset}
                if commit.committed_ms < self._since_ms or names & self._shards:
                    return
                yield commit
