"""Freezes a checked snapshot of a dataset: a manifest for each split, and their provenance.

It finds the dataset's shards in the journals, repacks them if asked, and lists them as SageMaker's channels.
"""

import functools
import hashlib
import itertools
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from operator import itemgetter
from typing import Any

from rich.progress import Progress

from inferlog.pipeline.catalog.catalog import Catalog, Journal
from inferlog.pipeline.catalog.rewrites import Rewrites
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.store import StorageSettings, Store, StoreError
from inferlog.pipeline.store.user_files import open_output
from inferlog.pipeline.streams import TRAINING
from inferlog.pipeline.training.shards import Shard, shard_blocks, shard_frames
from inferlog.pipeline.training.survey import Survey
from inferlog.schemas.calls.times import MAX_TIME_MS, iso_time, moment_of, parse_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import snapshot
from inferlog.schemas.files.snapshot import PROVENANCE, Offsets, Provenance, ShardEntry, Split
from inferlog.schemas.journal.commit_pb2 import Commit, File

_MAX_PARTS = 100_000
# The limits of SageMaker's CreateTrainingJob.
_MAX_CHANNELS, _MAX_NAME = 20, 64
_XGBOOST_CHANNELS = ("train", "validation")


@dataclass
class SelectedShards:
    splits: dict[str, list[File]] = field(default_factory=dict)
    offsets: list[Offsets] = field(default_factory=list)
    unpublished: list[File] = field(default_factory=list)
    datasets: set[str] = field(default_factory=set)  # all that have shards in the time range


@dataclass
class Snapshot:
    store: Store
    storage: StorageSettings
    dataset: str
    name: str
    bar: Progress

    def path(self, name: str) -> str:
        return f"{snapshot_folder(self.dataset, self.name)}/{name}"

    def freeze(self, times: range, shard_size: int | None, allow_empty_rows: bool) -> Provenance:
        """Check every record that was committed in `times`, then write the snapshot and return it."""
        if self.store.size(self.path(PROVENANCE)) is not None:
            raise self.taken()
        # A folder of this run's own: another run with the same name must not overwrite what is in it.
        ours = repacked = self.path(f"shards-{uuid.uuid4().hex[:8]}")
        try:
            with no_erasure(self.store):
                provenance = self._check(self._select(times), times, Survey(allow_empty_rows))
                if shard_size:
                    self._repack(provenance, repacked, shard_size)
                # Whoever creates the provenance has the name, and alone goes on to write manifests.
                if not self.store.claim(self.path(PROVENANCE), snapshot.encode_provenance(provenance)):
                    raise self.taken()
                ours = self.path("").rstrip("/")
        except BaseException:
            self.discard(ours)
            raise
        for split in provenance.splits.values():
            self.store.write(self.path(split.manifest), snapshot.encode_manifest(split))
        return provenance

    def announce(self, provenance: Provenance) -> None:
        width = f": feature_dim {provenance.feature_dim}" if provenance.feature_dim else ""
        console.print(f"Snapshot {self.store.url(self.path(''))}{width}")
        for name, split in provenance.splits.items():
            console.print(
                f"  {name}: {counted(split.records, 'record')} in {counted(len(split.shards), 'shard')}"
            )

    def channels(self, provenance: Provenance) -> list[dict[str, Any]]:
        """Return a training job's InputDataConfig, and warn of what SageMaker would refuse in it."""
        manifests = {
            name: self.store.url(self.path(split.manifest)) for name, split in provenance.splits.items()
        }
        for obstacle in obstacles(manifests):
            console.print(f"Warning: {obstacle}.")
        return [
            {
                "ChannelName": _channel_name(split),
                "ContentType": provenance.content_type,
                "DataSource": {
                    "S3DataSource": {
                        "S3DataType": "ManifestFile",
                        "S3Uri": url,
                        "S3DataDistributionType": "FullyReplicated",
                    }
                },
            }
            for split, url in manifests.items()
        ]

    def _select(self, times: range) -> SelectedShards:
        task = self.bar.add_task("Reading commits", total=None)
        found = select(self.store, self.dataset, times, functools.partial(self.bar.advance, task))
        for file in found.unpublished:
            console.print(f"Left out: {file.path} is committed, but no worker has published it yet.")
        if not found.splits:
            others = ", ".join(map(repr, sorted(found.datasets - {self.dataset})[:20]))
            raise DataError(
                f"the dataset {self.dataset!r} has no published shards"
                + ("" if times == range(MAX_TIME_MS + 1) else " in this time range")
                + (f"; there are shards of {others}" if others else "")
            )
        return found

    def _check(self, found: SelectedShards, times: range, survey: Survey) -> Provenance:
        total = sum(file.rows for files in found.splits.values() for file in files)
        task, splits = self.bar.add_task("Checking records", total=total), {}
        for name, files in sorted(found.splits.items()):
            shards = [ShardEntry(posixpath.basename(f.path), f.rows, f.bytes, f.sha256) for f in files]
            prefix = self.store.url(posixpath.dirname(files[0].path)) + "/"
            records = sum(shard.records for shard in shards)
            split = splits[name] = Split(f"{encode_name(name)}.manifest", prefix, records, None, shards, [])
            try:
                for block in shard_blocks(_shards(split), self.storage, survey.form):
                    survey.add(name, block)
                    self.bar.advance(task, len(block.location))
            except FileNotFoundError as error:
                raise DataError(
                    f"{error}, though the journal has it; --since leaves out old shards"
                ) from None
            split.labels = survey.labels(name)
        for warning in survey.warnings.values():
            console.print(f"Warning: {warning}.")
        assert survey.form is not None
        return Provenance(
            format_version=snapshot.FORMAT_VERSION,
            inferlog_version=version("inferlog"),
            dataset=self.dataset,
            snapshot=self.name,
            created=iso_time(datetime.now(UTC)),
            since=time_text(times.start),
            until=time_text(times.stop),
            content_type=snapshot.CONTENT_TYPE,
            feature_dim=survey.form.width,
            value_type=survey.form.value_type,
            sparse=survey.form.sparse,
            splits=splits,
            offsets=found.offsets,
            idx_sources=survey.idx_sources(),
        )

    def _repack(self, provenance: Provenance, folder: str, size: int) -> None:
        total = sum(split.records for split in provenance.splits.values())
        advance = functools.partial(self.bar.advance, self.bar.add_task("Repacking", total=total))
        for name, split in provenance.splits.items():
            prefix = self.store.url(f"{folder}/{encode_name(name)}") + "/"
            parts = list(repack(_shards(split), prefix, size, self.storage, advance))
            split.prefix, split.shards, split.repacked_from = prefix, parts, split.shards

    def discard(self, folder: str) -> None:
        with suppress(StoreError):  # the error that led here says more
            self.store.each(self.store.delete, self.store.files(folder))
            self.store.delete_old_versions(folder)

    def taken(self) -> SetupError:
        return SetupError(
            f"{self.store.url(self.path(''))} exists, and snapshots never change; choose a new --name"
        )


@contextmanager
def no_erasure(store: Store) -> Iterator[None]:
    """Raise Stop if an erasure is at work at any time during the block, which must write all that has rows.

    An erasure that begins later finds what the block wrote.
    """

    def count() -> tuple[int, int] | None:
        rewrites = Rewrites(store)
        return None if rewrites.unfinished else (len(rewrites.attempts), len(rewrites.erasures))

    if (before := count()) is None:
        raise Stop("an erasure is running or is not finished; run this again once it is")
    yield
    if count() != before:
        raise Stop("an erasure ran meanwhile, so the set may hold erased rows; run it again")


def _shards(split: Split) -> list[Shard]:
    return [Shard(split.prefix + shard.name, shard.bytes, shard.sha256) for shard in split.shards]


def snapshot_folder(dataset: str, name: str) -> str:
    return f"manifests/{encode_name(dataset)}/{encode_name(name)}"


def time_text(ms: int) -> str | None:
    """Return one end of a time range as ISO 8601 text, or None for an open end."""
    return iso_time(moment_of(ms)) if 0 < ms <= MAX_TIME_MS else None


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
                one = snapshot.decode_provenance(store.read(f"{folder}/{PROVENANCE}") or b"", folder)
                by_end.setdefault(parse_time(one.until or 0) or -1, []).append(one)
        while before := by_end.pop(self._since_ms, None):
            splits = [split for one in before for split in one.splits.values()]
            self._shards |= {shard.name for split in splits for shard in split.repacked_from or split.shards}
            self._since_ms = max(parse_time(one.since or 0) for one in before)

    def missed(self, journal: Journal, length: int) -> list[Commit]:
        """Return the journal's commits from before the time that no snapshot of the chain has."""
        found: list[Commit] = []
        for number in reversed(range(journal.first_at(self._until_ms, length) if self._shards else 0)):
            for commit in reversed(journal.commits(number)):
                names = {posixpath.basename(file.path) for file in commit.files if file.name == self._dataset}
                if commit.committed_ms < self._since_ms or names & self._shards:
                    return found[::-1]
                found.append(commit)
        return found[::-1]


def repack(
    shards: Sequence[Shard], prefix: str, size: int, storage: StorageSettings, advance: Callable[[int], None]
) -> Iterator[ShardEntry]:
    """Copy the records, in order, into as few even parts as keep their mean within `size`. Yield each."""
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
    """Yield runs of whole frames, each after the number of its part and its count of records."""
    before = 0
    for shard in shards:
        for data, base, bounds in shard_frames(shard, storage):
            first = 0
            for part, run in itertools.groupby((before + base + at) * parts // total for at in bounds[:-1]):
                count = len(list(run))
                yield part, count, data[bounds[first] : bounds[first + count]]
                first += count
        before += shard.size or 0


def obstacles(manifests: Mapping[str, str]) -> Iterator[str]:
    """Yield a sentence for each thing about the channels that a training job could refuse."""
    for split in manifests:
        if (name := _channel_name(split)) != split:
            yield f"the split {split!r} is the channel {name}, as SageMaker takes no channel of its name"
    if len(manifests) > _MAX_CHANNELS:
        yield f"a SageMaker job takes {_MAX_CHANNELS} channels; leave out {len(manifests) - _MAX_CHANNELS}"
    if others := [_channel_name(split) for split in manifests if split not in _XGBOOST_CHANNELS]:
        yield (
            "SageMaker's XGBoost takes only the channels train and validation; "
            f"for it, rename or leave out {', '.join(others)}"
        )
    if "train" not in manifests:
        yield "SageMaker's own algorithms need a channel named train; rename one"
    if not all(url.startswith("s3://") for url in manifests.values()):
        yield "SageMaker reads only s3:// URLs; for a job there, copy the store to S3 and snapshot the copy"


def _channel_name(split: str) -> str:
    """Return a name that SageMaker takes for a channel and a folder. A changed name ends in a hash."""
    name = re.sub(r"[^A-Za-z0-9._-]|^\.(?=\.?$)", "_", split)
    if name == split and len(name) <= _MAX_NAME:
        return name
    return f"{name[: _MAX_NAME - 9]}-{hashlib.sha256(split.encode()).hexdigest()[:8]}"
