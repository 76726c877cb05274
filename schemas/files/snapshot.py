"""A snapshot's files: SageMaker's manifests, and the provenance beside them."""

import codecs
from typing import Any

import msgspec
from msgspec import Struct

from inferlog.schemas.errors import DataError

FORMAT_VERSION = 1
PROVENANCE = "provenance.json"
CONTENT_TYPE = "application/x-recordio-protobuf"


class ShardEntry(Struct):
    name: str  # below the split's prefix
    records: int
    bytes: int
    sha256: str


class Labels(Struct):
    value_type: str
    width: int
    min: float
    max: float
    mean: float
    counts: dict[str, int] | None  # of each class, where the labels are few whole numbers


class Split(Struct):
    manifest: str
    prefix: str
    records: int
    labels: Labels | None
    shards: list[ShardEntry]
    repacked_from: list[ShardEntry]


class Offsets(Struct):
    journal: str
    topic: str
    partition: int
    start_offset: int
    end_offset: int


class Provenance(Struct):
    format_version: int
    inferlog_version: str
    dataset: str
    snapshot: str
    created: str
    since: str | None
    until: str | None
    content_type: str
    feature_dim: int
    value_type: str
    sparse: bool
    splits: dict[str, Split]
    offsets: list[Offsets]
    idx_sources: list[dict[str, Any]]


class _Versioned(Struct):
    format_version: int


def encode_provenance(provenance: Provenance) -> bytes:
    return msgspec.json.format(msgspec.json.encode(provenance)) + b"\n"


def decode_provenance(data: bytes, name: str) -> Provenance:
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version == FORMAT_VERSION:
            return msgspec.json.decode(data, type=Provenance)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is not a snapshot's provenance: {error}") from None
    raise DataError(f"{name} has format version {version}, and this release reads {FORMAT_VERSION}")


def encode_manifest(split: Split) -> bytes:
    entries = [{"prefix": split.prefix}, *(shard.name for shard in split.shards)]
    return msgspec.json.format(msgspec.json.encode(entries)) + b"\n"


def decode_manifest(data: bytes, name: str) -> tuple[str, list[str]]:
    """Return a manifest's URL prefix, and the names of the shards below it."""
    try:
        entries = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=list[dict[str, str] | str])
        match entries:
            case [{"prefix": str(prefix)}, *names]:
                return prefix, msgspec.convert(names, list[str])
    except ValueError as error:
        raise DataError(f"{name} is not a manifest: {error}") from None
    raise DataError(f'{name} is not a manifest: expected {{"prefix": …}} first')
