"""Shards as batches of NumPy arrays and CSR matrices."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from scipy import sparse

from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.training.shards import find_shards, shard_blocks
from inferlog.schemas.files.record_block import Block
from inferlog.schemas.tensor import Array


@dataclass(frozen=True, eq=False)
class Batch:
    features: Any
    """Rows by width: a NumPy array, or a `scipy.sparse.csr_array` for sparse records."""
    labels: Array | None
    """One value per row, or rows by columns for labels of several values. None without labels."""
    ids: list[str | None]
    weights: Array = field(default_factory=lambda: np.ones(0))
    """How many calls each row stands for, in a set made from sampled calls. Else all are 1."""

    def __post_init__(self) -> None:
        if not len(self.weights):
            object.__setattr__(self, "weights", np.ones(len(self.ids)))

    def __len__(self) -> int:
        return len(self.ids)


def read_batches(
    source: str | os.PathLike[str],
    batch_size: int = 1024,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[Batch]:
    """Stream a shard, a folder of shards or a manifest, from a path or an fsspec URL.

    Every batch but the last has `batch_size` rows. A cut or damaged shard, or a row of another type or
    width than those before it, raises DataError with the shard's name and the byte position.
    """
    check_batch_size(batch_size)
    storage = StorageSettings(options=dict(storage_options or {}))
    return _resized(map(as_batch, shard_blocks(find_shards(source, storage), storage)), batch_size)


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise ValueError("batch_size must be at least 1")


def as_batch(block: Block) -> Batch:
    """Return a block of records as arrays."""
    form, (values, offsets) = block.form, block.values
    shape = len(block.location), form.width
    if form.sparse:
        index = np.int32 if form.width < 2**31 else np.int64  # scikit-learn takes only the former
        features = sparse.csr_array((values, block.keys.astype(index), offsets.astype(index)), shape)
    else:
        features = values.reshape(shape)
    labels = block.labels.ravel() if form.label_width == 1 else block.labels
    return Batch(features, labels if form.label_width else None, block.uids(), _weights(block.metadata()))


def _weights(metadata: list[str | None]) -> Array:
    weights: dict[str | None, float] = {}
    for text in set(metadata):
        if text and text.startswith('{"weight":'):
            with suppress(msgspec.DecodeError):
                weights[text] = msgspec.json.decode(text, type=dict[str, float])["weight"]
    return np.array([weights.get(text, 1.0) for text in metadata]) if weights else np.ones(len(metadata))


def _resized(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    held: list[Batch] = []
    room = size
    for batch in batches:
        start = 0
        while start < len(batch):
            held.append(_rows(batch, slice(start, start + room)))
            start += room
            room -= len(held[-1])
            if not room:
                yield _joined(held)
                held, room = [], size
    if held:
        yield _joined(held)


def _rows(batch: Batch, rows: slice) -> Batch:
    labels = None if batch.labels is None else batch.labels[rows]
    return Batch(batch.features[rows], labels, batch.ids[rows], batch.weights[rows])


def _joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    stack = sparse.vstack if sparse.issparse(batches[0].features) else np.concatenate
    labels = [batch.labels for batch in batches if batch.labels is not None]
    return Batch(
        stack([batch.features for batch in batches]),
        np.concatenate(labels) if labels else None,
        [uid for batch in batches for uid in batch.ids],
        np.concatenate([batch.weights for batch in batches]),
    )
