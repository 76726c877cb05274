"""A pair of IDX files, checked to their ends before the first example is used."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import IO, Any, NamedTuple

from scipy.sparse import csr_array

from inferlog.pipeline.store.input import describe, open_input, without_secrets
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.training.reader import Batch, check_batch_size
from inferlog.schemas.calls.times import iso_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import idx
from inferlog.schemas.files.kinds import kind_of
from inferlog.schemas.tensor import Array

Path = str | os.PathLike[str]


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
    features: Path,
    labels: Path | None = None,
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
    features_url: Path,
    labels_url: Path | None,
    column: int | None,
    storage: StorageSettings,
    advance: Callable[[int], None] = lambda _: None,
) -> Iterator[Pair]:
    """Fetch and check both files, and yield them. `advance` is told the number of bytes fetched."""
    with ExitStack() as stack:

        def checked(url: Path) -> IdxFile:
            return _checked(
                os.fspath(url), stack.enter_context(tempfile.NamedTemporaryFile()), storage, advance
            )

        features = checked(features_url)
        labels = None if labels_url is None else checked(labels_url)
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
