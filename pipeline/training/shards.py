"""Finds the shards of a file, a folder or a manifest, and reads their records in blocks or as examples."""

import hashlib
import io
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
import numpy as np
import orjson

from inferlog.agents.training.settings import DatasetSettings
from inferlog.pipeline.store.store import StorageSettings, open_store
from inferlog.pipeline.store.user_files import lines_of, open_input, without_secrets
from inferlog.pipeline.streams import TRAINING
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.files.record import (
    RawTensor,
    Row,
    decode_row,
    decode_shape,
    decode_values,
    decode_varints,
)
from inferlog.schemas.files.record_block import Block, Form, decode_block
from inferlog.schemas.files.recordio import Frames, payload, read_blocks
from inferlog.schemas.files.snapshot import PROVENANCE, decode_manifest, decode_provenance
from inferlog.schemas.tensor import pack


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


def shard_examples(name: str, blocks: Iterable[Frames]) -> Iterator[dict[str, Any]]:
    """Yield each record as an example. Records name no dataset or split, so the shard's path does."""
    path = PurePosixPath(name)
    destination = {"dataset": "shard" if name == "-" else path.stem[:50]}
    if path.parts[-4:-3] == (TRAINING.name,):
        destination = {"dataset": unquote(path.parts[-3])[:200], "split": unquote(path.parts[-2])[:200]}
    for data, base, bounds in blocks:
        for start in bounds[:-1]:
            try:
                yield destination | _example(decode_row(payload(data, start)))
            except DataError as error:
                raise DataError(f"{name}: byte {base + start}: {error}") from None


def _example(row: Row) -> dict[str, Any]:
    features, label = row.features, row.label
    example: dict[str, Any] = {} if row.uid is None else {"id": row.uid}
    example["features"] = _values(features)
    if features.keys and not features.shape:
        raise DataError("a sparse record has no shape")
    if features.shape:
        example["features"] = {"shape": decode_shape(features.shape), "values": example["features"]}
        if features.keys or not features.values:
            example["features"]["indices"] = decode_varints(features.keys).tolist()
    if label is not None:
        if label.keys or label.shape:
            raise DataError("a label with keys or a shape can't be shown as an example")
        example["label"] = _values(label, is_label=True)
        if label.value_type != features.value_type:
            example["label_type"] = label.value_type
    if features.value_type != "float32":
        example["value_type"] = features.value_type
    if row.metadata is not None:
        example["provenance"] = _provenance(row.metadata)
    return example


def _values(tensor: RawTensor, is_label: bool = False) -> Any:
    """Return the values as JSON numbers if those read back to the same bits, and else as a packed tensor."""
    values = decode_values(tensor.values, tensor.value_type)
    if np.isfinite(values).all():
        numbers = orjson.loads(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))
        if is_label:
            numbers = [int(n) if abs(n) < 2**24 and n == int(n) and str(n) != "-0.0" else n for n in numbers]
        with np.errstate(over="ignore"):
            if np.array(numbers, values.dtype).tobytes() == values.tobytes():
                return numbers[0] if is_label and len(numbers) == 1 else numbers
    return pack(values)


def _provenance(text: str) -> Any:
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return text
    return fields if msgspec.json.encode(fields).decode() == text else text


def read_examples(
    stream: io.BufferedReader, name: str, dataset: str | None, datasets: Mapping[str, DatasetSettings]
) -> Iterator[tuple[str, bytes]]:
    """Yield each example of a JSONL file or a shard as JSON, after a name for errors, such as "line 3"."""
    if kind_of(stream.peek()) is not Kind.SHARD:
        lines = in_dataset(lines_of(stream, name), dataset)
        yield from ((f"line {number}", line) for number, line in lines)
        return
    default = datasets.get("*") or DatasetSettings()
    for number, example in enumerate(shard_examples(name, read_blocks(stream, name)), 1):
        example["dataset"] = dataset or example["dataset"]
        rules = datasets.get(example["dataset"], default)
        fields = {"features": rules.features_field, "label": rules.label_field}
        yield f"record {number}", msgspec.json.encode({fields.get(k, k): v for k, v in example.items()})


def in_dataset(lines: Iterable[tuple[int, bytes]], dataset: str | None) -> Iterator[tuple[int, bytes]]:
    """Yield the lines with `dataset` as their first member. A line's own comes later, and so wins."""
    member = b'{"dataset":' + msgspec.json.encode(dataset)
    for number, line in lines:
        if dataset is not None and (text := line.lstrip()).startswith(b"{"):
            line = member + (b"" if text[1:].lstrip().startswith(b"}") else b",") + text[1:]
        yield number, line
