"""Finds a training set that was made earlier, and reads which calls it trains on."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import pyarrow.parquet

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.store import StorageSettings, Store, locate, open_store
from inferlog.pipeline.store.user_files import is_link, read_lines
from inferlog.pipeline.training.sets import chat
from inferlog.pipeline.training.shards import Shard, shard_blocks
from inferlog.pipeline.training.snapshot import snapshot_folder
from inferlog.schemas.files.snapshot import CONTENT_TYPE, PROVENANCE, Provenance, decode_provenance


def find_set(text: str, store: Store, model: str, storage: StorageSettings) -> str | None:
    """Return the URL of the set that a user means by its name, its folder or one of its files, or None."""
    if is_link(text):
        return None
    # A shard lies one folder further down than the set's other files.
    above = re.sub(r"/([^/]+\.manifest|(provenance|features)\.json|[^/]+/part-\d+\.pbr|train/?)$", "", text)
    fs, path = locate(above, storage)
    if fs.exists(f"{path}/{PROVENANCE}"):
        return above
    is_name = "://" not in text and not os.path.isfile(text)
    folder = snapshot_folder(model, text)
    return store.url(folder) if is_name and store.size(f"{folder}/{PROVENANCE}") is not None else None


@dataclass(frozen=True)
class StoredSet:
    """A set in its folder. Its first split is the one to train on."""

    folder: Store
    storage: StorageSettings
    provenance: Provenance

    @classmethod
    def open(cls, url: str, storage: StorageSettings) -> Self:
        folder = open_store(url, storage)
        return cls(folder, storage, decode_provenance(folder.read(PROVENANCE) or b"", folder.url(PROVENANCE)))

    @property
    def is_of_calls(self) -> bool:
        """Whether `dataset` made it. A snapshot of examples has the same files, but names no calls."""
        return not self.provenance.offsets

    @property
    def train_shards(self) -> list[Shard]:
        name, split = next(iter(self.provenance.splits.items()))
        below = "" if self.provenance.content_type == chat.CONTENT_TYPE else f"{name}/"
        return [Shard(self.folder.url(below + one.name), one.bytes, one.sha256) for one in split.shards]

    def train_ids(self) -> Iterator[Any]:
        """Yield the call's id for each row of the train split, in lists or Arrow arrays."""
        if not self.is_of_calls:
            raise SetupError(f"{self.folder.url()} is a snapshot of examples, which name no calls")
        shards = self.train_shards
        if self.provenance.content_type == CONTENT_TYPE:
            for block in shard_blocks(shards, self.storage):
                yield [(uid or "").rpartition("#")[0] for uid in block.uids()]
        elif self.provenance.content_type == chat.CONTENT_TYPE:
            for url in (one.url.removesuffix(chat.SUFFIX) + chat.IDS_SUFFIX for one in shards):
                yield [msgspec.json.decode(line)["id"] for _, line in read_lines(url, self.storage)]
        else:
            for shard in shards:
                with self.folder.open(shard.url.removeprefix(self.folder.url() + "/")) as file:
                    yield pyarrow.parquet.ParquetFile(file).read(["id"])["id"]


def sets_of(store: Store, model: str, storage: StorageSettings) -> list[StoredSet]:
    """Return the finished sets that were made from a model's calls, the newest first."""
    folders = store.folders(snapshot_folder(model, "any").rpartition("/")[0])
    finished = (folder for folder in folders if store.size(f"{folder}/{PROVENANCE}") is not None)
    sets = (StoredSet.open(store.url(folder), storage) for folder in finished)
    return sorted((one for one in sets if one.is_of_calls), key=lambda one: one.provenance.created)[::-1]
