"""Reads a pair of IDX files as examples, and writes arrays or shards as IDX files.

Both files are checked to their ends before the first example is written or sent, so a failed run leaves no
partial output. An imported example's id is the first 12 hex digits of the features file's SHA-256, a hyphen
and its row number. Its provenance adds about 550 bytes to its record.
"""

import hashlib
import itertools
import lzma
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO, Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from isal import igzip
from scipy.sparse import csr_array

from inferlog.agents.training.settings import DatasetSettings
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import describe, open_input, open_output, without_secrets
from inferlog.pipeline.training.arrays import (
    Batch,
    as_batch,
    check_batch_size,
    check_numbers,
    encode_rows,
    rows_per_block,
)
from inferlog.schemas.calls.times import iso_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import idx
from inferlog.schemas.files.kinds import kind_of
from inferlog.schemas.files.record_block import Block
from inferlog.schemas.tensor import Array, ValueType, pack

Url = str | os.PathLike[str]
_BLOCK_VALUES = 2**18


class IdxFile(NamedTuple):
    """A checked IDX file. It is read from a private copy, so that it can't change after the check."""

    copy: str
    header: idx.Header
    source: idx.SourceFile

    def rows(self, count: int) -> Iterator[Array]:
        with open_input(self.copy, StorageSettings()) as content:
            yield from idx.read_rows(content, idx.read_header(content, self.source.url), count)


class Pair(NamedTuple):
    features: IdxFile
    labels: IdxFile | None
    origin: idx.Import

    def batches(self, size: int, sparse: bool) -> Iterator[Batch]:
        column, stem = self.origin.label_column, self.origin.features.sha256[:12]
        label_blocks = self.labels.rows(size) if self.labels else None
        for first, features in zip(itertools.count(0, size), self.features.rows(size)):
            labels = next(label_blocks) if label_blocks else None
            if labels is not None and (column is not None or labels.shape[1] == 1):
                labels = labels[:, column or 0]
            ids: list[str | None] = [f"{stem}-{row}" for row in range(first, first + len(features))]
            yield Batch(csr_array(features) if sparse else features, labels, ids)


def read_idx(
    features: Url,
    labels: Url | None = None,
    batch_size: int = 1024,
    *,
    sparse: bool = False,
    label_column: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[Batch]:
    """Stream an IDX file, compressed or not, with its labels. Examples are flattened, in their type."""
    check_batch_size(batch_size)
    storage = StorageSettings(options=dict(storage_options or {}))
    with open_pair(features, labels, label_column, storage) as pair:
        yield from pair.batches(batch_size, sparse)


@contextmanager
def open_pair(
    features_url: Url,
    labels_url: Url | None,
    column: int | None,
    storage: StorageSettings,
    advance: Callable[[int], None] = lambda _: None,
) -> Iterator[Pair]:
    """Fetch and check both files, and yield them. `advance` is told the number of bytes fetched."""
    with tempfile.NamedTemporaryFile() as features_copy, tempfile.NamedTemporaryFile() as labels_copy:
        features = _checked(os.fspath(features_url), features_copy, storage, advance)
        labels = (
            None if labels_url is None else _checked(os.fspath(labels_url), labels_copy, storage, advance)
        )
        if labels and labels.header.shape[0] != features.header.shape[0]:
            raise DataError(
                f"different counts: expected a label for each of the {features.header.shape[0]} examples "
                f"in {features.source.url}, found {labels.header.shape[0]} in {labels.source.url}"
            )
        columns = labels.header.width if labels else 0
        if column is not None and not 0 <= column < columns:
            raise DataError(f"there is no label column {column}: the labels have {columns}, counted from 0")
        origin = idx.Import(
            features.source, labels.source if labels else None, column, iso_time(datetime.now(UTC))
        )
        yield Pair(features, labels, origin)


def _checked(url: str, copy: IO[bytes], storage: StorageSettings, advance: Callable[[int], None]) -> IdxFile:
    name, digest = without_secrets(url), hashlib.sha256()

    def keep(data: memoryview) -> None:
        digest.update(data)
        copy.write(data)
        advance(len(data))

    with open_input(url, storage, keep) as content:
        if (head := content.peek())[:2].strip(b"\0"):
            raise DataError(f"{name}: bad magic: expected IDX, but the file is {kind_of(head)}")
        header = idx.read_header(content, name)
        idx.check_data(content, header, name)
    copy.flush()
    where, modified = describe(url, storage)
    return IdxFile(copy.name, header, idx.SourceFile(where, digest.hexdigest(), modified, *header))


@dataclass
class IdxExamples:
    """The examples of an IDX pair, as records or as messages from which a worker makes the same records."""

    pair: Pair
    sparse: bool
    value_type: ValueType | None  # None: the type that holds the file's values exactly

    @property
    def count(self) -> int:
        return self.pair.features.header.shape[0]

    def records(self) -> Iterator[tuple[int, bytes]]:
        """Yield blocks of encoded records, each after the number of records in it."""
        provenance = idx.encode_import(self.pair.origin).decode()
        for batch in self._batches():
            yield len(batch), encode_rows(batch.features, batch.labels, *self._types(), batch.ids, provenance)

    def messages(self, dataset: str, split: str | None, rules: DatasetSettings | None) -> Iterator[bytes]:
        rules, (value_type, label_type) = rules or DatasetSettings(), self._types()
        if rules.value_type and not self.value_type:
            value_type = label_type = rules.value_type
        common = {
            "dataset": dataset,
            "split": split,
            "value_type": value_type,
            "label_type": None if label_type == value_type else label_type,
            "provenance": idx.encode_import(self.pair.origin).decode(),
        }
        common = {field: value for field, value in common.items() if value is not None}
        for batch in self._batches():
            for uid, features, label in zip(batch.ids, self._features(batch), _labels(batch), strict=False):
                own = {"id": uid, rules.features_field: features, rules.label_field: label}
                yield msgspec.json.encode(own | common)

    def _batches(self) -> Iterator[Batch]:
        features, labels, _ = self.pair
        width = features.header.width + (labels.header.width if labels else 0)
        return self.pair.batches(rows_per_block(width), self.sparse)

    def _types(self) -> tuple[ValueType, ValueType]:
        features, labels, _ = self.pair
        return (
            self.value_type or idx.TYPES[features.header.type].value_type,
            self.value_type or idx.TYPES[(labels or features).header.type].value_type,
        )

    def _features(self, batch: Batch) -> Iterator[Any]:
        rows = batch.features
        if not self.sparse:
            return map(pack, rows)
        return (
            {"shape": rows.shape[1:], "indices": pack(rows.indices[a:b]), "values": pack(rows.data[a:b])}
            for a, b in itertools.pairwise(rows.indptr.tolist())
        )


def _labels(batch: Batch) -> Iterator[Any]:
    if batch.labels is None:
        return itertools.repeat(None)
    if batch.labels.dtype.kind == "f":  # JSON has no NaN
        return map(pack, batch.labels.reshape(len(batch), -1))
    return iter(list(batch.labels.tolist()))


def write_idx(
    path: Url,
    values: Any,
    idx_type: idx.IdxType | None = None,
    *,
    shape: Sequence[int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write an array as an IDX file, whole or not at all. A value that the type can't hold is an error."""
    url, values = os.fspath(path), np.asarray(values)
    check_numbers(values, "values", 0)
    idx_type = idx_type or idx.TYPE_OF_DTYPE.get(values.dtype.name)
    if idx_type not in idx.TYPES:
        raise ValueError(f"for {values.dtype} values, give an idx_type of {', '.join(idx.TYPES)}")
    header = idx.Header(idx_type, values.shape if shape is None else tuple(shape))
    with _open(url, header, StorageSettings(options=dict(storage_options or {}))) as file:
        if values.size != (size := math.prod(header.shape)):
            raise DataError(f"{url}: the shape {list(header.shape)} needs {size} values, found {values.size}")
        flat = values.reshape(-1)
        for first in range(0, size, _BLOCK_VALUES):
            file.write(idx.encode_values(flat[first : first + _BLOCK_VALUES], idx_type, url, first))


@contextmanager
def _open(url: str, header: idx.Header, storage: StorageSettings) -> Iterator[BinaryIO]:
    """Yield a new IDX file after its header. A name that ends in .gz or .xz is compressed so."""
    start = idx.encode_header(header, url)
    with ExitStack() as stack:
        file: Any = stack.enter_context(open_output(url, storage))
        if url.endswith(".gz"):
            file = stack.enter_context(igzip.GzipFile("", "wb", fileobj=file, mtime=0))
        elif url.endswith(".xz"):
            file = stack.enter_context(lzma.LZMAFile(file, "wb"))
        file.write(start)
        yield file


class Output(NamedTuple):
    """An IDX file to write. A type or shape of None is taken from the first record's source, or its form."""

    url: str
    type: idx.IdxType | None = None
    row_shape: tuple[int, ...] | None = None


class _Export:
    """The values wait in a temporary file, because the header before them holds their count."""

    def __init__(
        self, file: Output, source: idx.SourceFile | None, value_type: ValueType, width: int, body: BinaryIO
    ) -> None:
        self.url, self.body, self._values = file.url, body, 0
        self.type = file.type or (source.type if source else idx.TYPE_OF_DTYPE[value_type])
        self.row_shape: tuple[int, ...] = (width,) if width != 1 else ()
        if file.row_shape is not None:
            self.row_shape = file.row_shape
        elif source and math.prod(source.shape[1:]) == width:
            self.row_shape = source.shape[1:]
        if math.prod(self.row_shape) != width:
            raise DataError(f"the shape {list(self.row_shape)} doesn't fit rows of {width} values")
        idx.check_width(width, self.url)

    def add(self, rows: Array) -> None:
        self.body.write(idx.encode_values(rows, self.type, self.url, self._values))
        self._values += rows.size


def export_idx(
    blocks: Iterable[Block],
    features: Output,
    labels: Output | None,
    storage: StorageSettings,
    advance: Callable[[int], None],
) -> int:
    """Write the records' features, and their labels if wanted, as IDX files. Return the number of rows."""
    blocks = iter(blocks)
    first = next(blocks, None)
    if first is None:
        raise DataError("the shards hold no records, and an IDX file needs at least one")
    form, origin, count = first.form, idx.decode_import(first.metadata()[0]), 0
    of_features, of_labels = (origin.features, origin.labels) if origin else (None, None)
    with tempfile.TemporaryFile() as values, tempfile.TemporaryFile() as label_values, ExitStack() as stack:
        exports = [_Export(features, of_features, form.value_type, form.width, values)]
        if labels:
            if not form.label_type:
                raise first.location.error(0, "the records have no labels to export")
            exports.append(_Export(labels, of_labels, form.label_type, form.label_width, label_values))
        step = rows_per_block(form.width)
        for block in itertools.chain([first], blocks):
            rows = as_batch(block).features
            for at in range(0, rows.shape[0], step):
                exports[0].add(rows[at : at + step].toarray() if form.sparse else rows[at : at + step])
            if labels:
                exports[1].add(block.labels)
            count += rows.shape[0]
            advance(rows.shape[0])
        for export in exports:
            header = idx.Header(export.type, (count, *export.row_shape))
            export.body.seek(0)
            shutil.copyfileobj(export.body, stack.enter_context(_open(export.url, header, storage)))
    return count
