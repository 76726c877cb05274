"""Freezes a checked snapshot of a dataset: a manifest for each split, and their provenance."""

import functools
import posixpath
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from rich.progress import Progress

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.store.store import Store, StoreError
from inferlog.pipeline.training.channels import input_data_config, obstacles
from inferlog.pipeline.training.repack import repack
from inferlog.pipeline.training.selection import SelectedShards, select
from inferlog.pipeline.training.shards import Shard, shard_blocks
from inferlog.pipeline.training.survey import Survey
from inferlog.schemas.calls.times import MAX_TIME_MS, iso_time, moment_of
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import snapshot
from inferlog.schemas.files.snapshot import PROVENANCE, Provenance, ShardEntry, Split


@dataclass
class Snapshot:
    store: Store
    storage: StorageSettings
    dataset: str
    name: str
    bar: Progress

    def path(self, name: str) -> str:
        return f"manifests/{encode_name(self.dataset)}/{encode_name(self.name)}/{name}"

    def freeze(self, times: range, shard_size: int | None, allow_empty_rows: bool) -> Provenance:
        """Check every record that was committed in `times`, then write the snapshot and return it."""
        if self.store.size(self.path(PROVENANCE)) is not None:
            raise self.taken()
        provenance = self._check(self._select(times), times, Survey(allow_empty_rows))
        # A folder of this run's own: another run with the same name must not overwrite what is in it.
        repacked = self.path(f"shards-{uuid.uuid4().hex[:8]}")
        try:
            if shard_size:
                self._repack(provenance, repacked, shard_size)
        except BaseException:
            self.discard(repacked)
            raise
        # Whoever creates the provenance has the name, and alone goes on to write manifests.
        if not self.store.claim(self.path(PROVENANCE), snapshot.encode_provenance(provenance)):
            self.discard(repacked)
            raise self.taken()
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
        return input_data_config(manifests, provenance.content_type)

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
        task = self.bar.add_task(
            "Repacking", total=sum(split.records for split in provenance.splits.values())
        )
        for name, split in provenance.splits.items():
            prefix = self.store.url(f"{folder}/{encode_name(name)}") + "/"
            parts = list(
                repack(_shards(split), prefix, size, self.storage, functools.partial(self.bar.advance, task))
            )
            split.prefix, split.shards, split.repacked_from = prefix, parts, split.shards

    def discard(self, folder: str) -> None:
        with suppress(StoreError):  # the error that led here says more
            self.store.each(self.store.delete, self.store.files(folder))

    def taken(self) -> SetupError:
        return SetupError(
            f"{self.store.url(self.path(''))} exists, and snapshots never change; choose a new --name"
        )


def _shards(split: Split) -> list[Shard]:
    return [Shard(split.prefix + shard.name, shard.bytes, shard.sha256) for shard in split.shards]


def time_text(ms: int) -> str | None:
    """Return one end of a time range as ISO 8601 text, or None for an open end."""
    return iso_time(moment_of(ms)) if 0 < ms <= MAX_TIME_MS else None
