"""Reads shards as batches of NumPy arrays or CSR matrices, and writes such arrays as a shard."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_args

import msgspec
import numpy as np
from scipy import sparse

from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import open_output
from inferlog.pipeline.training.shards import find_shards, shard_blocks
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.record_block import Block, Form, Ragged, encode_block
from inferlog.schemas.tensor import Array, ValueType

# Small enough for a block to stay in the processor's cache.
_BLOCK_VALUES = 2**16
_BLOCK_ROWS = 2**12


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


def write_shard(
    path: str | os.PathLike[str],
    features: Any,
    labels: Any = None,
    *,
    ids: Sequence[str | int | None] | None = None,
    value_type: ValueType = "float32",
    label_type: ValueType | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a record for each row of an array or a SciPy sparse matrix, to a path or an fsspec URL.

    Further dimensions are flattened. The shard appears whole or not at all.
    """
    if not {value_type, label_type or value_type} <= set(get_args(ValueType)):
        raise ValueError(f"value_type and label_type must be one of {', '.join(get_args(ValueType))}")
    features = features.tocsr() if sparse.issparse(features) else np.asarray(features)
    labels = None if labels is None else np.asarray(labels)
    check_numbers(features, "features", 2)
    if labels is not None:
        check_numbers(labels, "labels", 1)
    for what, column in (("labels", labels), ("ids", ids)):
        if column is not None and len(column) != features.shape[0]:
            raise DataError(f"there are {features.shape[0]} rows of features and {len(column)} {what}")
    with open_output(path, StorageSettings(options=dict(storage_options or {}))) as shard:
        for rows in _blocks(features):
            uids = None if ids is None else [None if uid is None else str(uid) for uid in ids[rows]]
            part = None if labels is None else labels[rows]
            shard.write(encode_rows(features[rows], part, value_type, label_type or value_type, uids))


def check_numbers(array: Any, what: str, dimensions: int) -> None:
    if array.dtype.kind not in "biuf":
        raise DataError(f"the {what} must be real numbers, not {array.dtype}")
    if array.ndim < dimensions:
        raise DataError(f"the {what} need a row for each example, and have the shape {array.shape}")


def rows_per_block(width: int) -> int:
    return min(_BLOCK_VALUES // max(width, 1) + 1, _BLOCK_ROWS)


def _blocks(features: Any) -> Iterator[slice]:
    count = features.shape[0]
    if sparse.issparse(features):
        marks = np.searchsorted(features.indptr, np.arange(0, features.nnz, _BLOCK_VALUES))
        bounds = sorted({*marks.tolist(), *range(0, count, _BLOCK_ROWS), count})
        return itertools.starmap(slice, itertools.pairwise(bounds))
    step = rows_per_block(features[:1].size)
    return (slice(start, start + step) for start in range(0, count, step))


def encode_rows(
    features: Any,
    labels: Array | None,
    value_type: ValueType,
    label_type: ValueType,
    uids: Sequence[str | None] | None = None,
    metadata: str | list[str] | None = None,
) -> bytes:
    """Return the records of a dense or CSR block of at least one row."""
    count, keys = features.shape[0], None
    if sparse.issparse(features):
        _check_keys(features)
        values, keys = Ragged(features.data, features.indptr), features.indices
    else:
        features = features.reshape(count, -1)
        values = Ragged.of(features)
    form = Form(value_type, features.shape[1], keys is not None, None, 0)
    if labels is not None:
        labels = labels.reshape(count, -1)
        form = form._replace(label_type=label_type, label_width=labels.shape[1])
    return encode_block(form, values, keys, labels, uids, metadata)


def _check_keys(matrix: Any) -> None:
    """SciPy builds a matrix from any indices without looking at them."""
    if matrix.nnz and not 0 <= matrix.indices.min() <= matrix.indices.max() < matrix.shape[1]:
        raise DataError(f"an index is negative or not below {matrix.shape[1]}")
    if not matrix.has_canonical_format and not matrix.sorted_indices().has_canonical_format:
        raise DataError("an index is repeated in a row; sum_duplicates() adds such values up")
