"""Finds the shards of a file, a folder or a manifest, and reads them in blocks."""

import hashlib
import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from inferlog.pipeline.store.input import open_input, without_secrets
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.store.store import open_store
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.files.record_block import Block, Form, decode_block
from inferlog.schemas.files.recordio import Frames, read_blocks
from inferlog.schemas.files.snapshot import PROVENANCE, decode_manifest, decode_provenance


class Shard(NamedTuple):
    """A shard to read. Its size and hash, if known, reveal damage that leaves every record whole."""

    url: str
    size: int | None = None
    sha256: str | None = None


def find_shards(source: str | os.PathLike[str], storage: StorageSettings) -> list[Shard]:
    url = os.fspath(source)
    if url == "-" or (os.path.exists(url) and Path(url).is_fifo()):  # it can be read only once
        return [Shard(url)]
    store = open_store(url, storage)
    names = sorted(name for name in store.files("") if name)
    if not names:
        if store.fs.isdir(store.url()):
            raise FileNotFoundError(f"{url} holds no shards")
        with open_input(url, storage) as stream:
            if (kind := kind_of(stream.peek())) in (Kind.SHARD, Kind.EMPTY):
                return [Shard(url)]
            if kind not in (Kind.MANIFEST, Kind.JSON):
                raise DataError(
                    f"{without_secrets(url)}: expected a shard or a manifest, but the file is {kind}"
                )
            return _listed(url, stream.read(), storage)
    if any(posixpath.basename(name) == PROVENANCE for name in names):
        raise DataError(f"{url} holds a snapshot; name one of its manifests, such as train.manifest")
    shown = [name for name in names if not any(part.startswith((".", "_")) for part in name.split("/"))]
    if not shown:
        raise FileNotFoundError(f"{url} holds no shards")
    return [Shard(store.url(name)) for name in shown]


def _listed(url: str, manifest: bytes, storage: StorageSettings) -> list[Shard]:
    prefix, names = decode_manifest(manifest, url)
    folder = open_store(posixpath.dirname(url) or ".", storage)
    data = folder.read(PROVENANCE)
    splits = {} if data is None else decode_provenance(data, folder.url(PROVENANCE)).splits
    for split in splits.values():
        if split.manifest == posixpath.basename(url):
            if names != [shard.name for shard in split.shards]:
                raise DataError(f"{url} does not list the shards that {folder.url(PROVENANCE)} records")
            return [Shard(prefix + shard.name, shard.bytes, shard.sha256) for shard in split.shards]
    return [Shard(prefix + name) for name in names]


def shard_frames(shard: Shard, storage: StorageSettings) -> Iterator[Frames]:
    size, digest, name = 0, hashlib.sha256(), without_secrets(shard.url)
    with open_input(shard.url, storage) as stream:
        if (kind := kind_of(stream.peek())) not in (Kind.SHARD, Kind.EMPTY):
            raise DataError(f"{name}: byte 0: expected a shard, but the file is {kind}")
        for frames in read_blocks(stream, name):
            size = frames.base + frames.bounds[-1]
            if shard.size is not None and size > shard.size:
                raise DataError(f"{name}: byte {shard.size}: expected the shard's end, found more")
            if shard.sha256:
                digest.update(memoryview(frames.data)[: frames.bounds[-1]])
            yield frames
    if shard.size not in (None, size):
        raise DataError(f"{name}: byte {size}: the shard is cut: expected {shard.size} bytes")
    if shard.sha256 not in (None, found := digest.hexdigest()):
        raise DataError(f"{name}: bytes 0 to {size}: expected the SHA-256 {shard.sha256}, found {found}")


def shard_blocks(
    shards: Iterable[Shard], storage: StorageSettings, form: Form | None = None
) -> Iterator[Block]:
    """Yield the shards' records in blocks. All rows must have `form`, or else the first row's form."""
    for shard in shards:
        for frames in shard_frames(shard, storage):
            block = decode_block(frames, without_secrets(shard.url), form)
            form = block.form
            yield block
