"""Arrays and shards as IDX files. A name that ends in .gz or .xz is compressed so."""

import itertools
import lzma
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import igzip

from inferlog.pipeline.store.output import open_output
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.training.reader import as_batch
from inferlog.pipeline.training.writer import check_numbers, rows_per_block
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import idx
from inferlog.schemas.files.record_block import Block
from inferlog.schemas.tensor import Array, ValueType

_BLOCK_VALUES = 2**18


def write_idx(
    path: str | os.PathLike[str],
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
        self,
        file: Output,
        source: idx.SourceFile | None,
        value_type: ValueType,
        width: int,
        body: BinaryIO,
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
    with ExitStack() as stack:

        def start(file: Output, source: idx.SourceFile | None, value_type: ValueType, width: int) -> _Export:
            return _Export(file, source, value_type, width, stack.enter_context(tempfile.TemporaryFile()))

        exports = [start(features, origin.features if origin else None, form.value_type, form.width)]
        if labels:
            if not form.label_type:
                raise first.location.error(0, "the records have no labels to export")
            exports.append(
                start(labels, origin.labels if origin else None, form.label_type, form.label_width)
            )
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
