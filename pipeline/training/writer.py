"""Arrays and sparse matrices as a shard."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import numpy as np
from scipy import sparse

from inferlog.pipeline.store.output import open_output
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.record_block import Form, Ragged, encode_block
from inferlog.schemas.tensor import Array, ValueType

# Small enough for a block to stay in the processor's cache.
_BLOCK_VALUES = 2**16
_BLOCK_ROWS = 2**12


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
    """The records of a dense or CSR block of at least one row."""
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
