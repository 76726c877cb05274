"""A training set's folder in the store, which gets all of its files or none."""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.store.output import open_output
from inferlog.pipeline.store.store import LocalStore
from inferlog.pipeline.training.snapshot import Snapshot
from inferlog.schemas.files.snapshot import ShardEntry

_CLAIM = "_writing"


@contextmanager
def claimed(snapshot: Snapshot) -> Iterator[None]:
    """Reserve the snapshot's folder. Empty it again if the block fails, or if an erasure ran meanwhile."""
    store, folder = snapshot.store, snapshot.path("").rstrip("/")
    claim, token = snapshot.path(_CLAIM), uuid.uuid4().bytes
    if not store.claim(claim, token):
        raise SetupError(
            f"another run writes {store.url(folder)}, or was killed; delete it, or choose a new --name"
        )
    if set(store.files(folder)) != {claim}:
        store.delete(claim)
        raise snapshot.taken()
    erasures = len(Catalog(store).rewrites.done)
    try:
        yield
        rewrites = Catalog(store).rewrites
        if rewrites.pending or len(rewrites.done) != erasures:
            raise Stop(
                "an erasure ran meanwhile or is not finished, so the set may hold erased rows; run it again"
            )
    except BaseException:
        snapshot.discard(folder)
        if isinstance(store, LocalStore):  # where empty folders would stay
            shutil.rmtree(store.url(folder).removeprefix("file://"), ignore_errors=True)
        raise
    store.delete(claim)


@contextmanager
def new_file(snapshot: Snapshot, folder: str, entry: ShardEntry) -> Iterator[BinaryIO]:
    """Yield a new file of the snapshot to write to, and then fill in the entry's size and checksum."""
    with open_output(snapshot.store.url(snapshot.path(folder + entry.name)), snapshot.storage) as file:
        yield file
        file.flush()
        with open(file.name, "rb") as written:
            entry.sha256, entry.bytes = hashlib.file_digest(written, "sha256").hexdigest(), written.tell()
