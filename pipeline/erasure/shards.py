"""Training shards and snapshots, whose records are known by their ids alone."""

import io
import posixpath
from collections.abc import Iterator
from typing import Any

import msgspec

from inferlog.pipeline.erasure.place import Cleaned, Search
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.streams import TRAINING
from inferlog.schemas.files.record import decode_row
from inferlog.schemas.files.recordio import frame, read_frames
from inferlog.schemas.files.snapshot import PROVENANCE
from inferlog.schemas.journal.commit_pb2 import File

MANIFESTS = "manifests"


def rows_in_set(search: Search, file: File) -> set[tuple[str, int]]:
    """The id and row of each match in the model whose folder of snapshots a file lies in."""
    folder = file.path.split("/")[1]
    return {(call_id, row) for model, call_id, row in search.calls if encode_name(model) == folder}


class Shards:
    folder = TRAINING.name

    def __init__(self, search: Search) -> None:
        self._search, self._ids = search, search.ids()
        self._needles = [one.encode() for one in self._ids] if len(self._ids) <= 32 else None

    def takes(self, file: File) -> bool:
        return bool(self._ids) and file.path.endswith(TRAINING.suffix)

    def count(self, file: File, data: bytes) -> int | None:
        if self._needles and not any(needle in data for needle in self._needles):
            return None
        return sum(goes for goes, _ in self._records(file, data)) or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        kept = [frame(payload) for goes, payload in self._records(file, data) if not goes]
        return Cleaned(b"".join(kept), len(kept))

    def _records(self, file: File, data: bytes) -> Iterator[tuple[bool, bytes]]:
        gone = self._uids(file)
        for _, payload in read_frames(io.BytesIO(data), file.path):
            yield decode_row(payload).uid in gone, payload

    def _uids(self, file: File) -> set[str]:
        return self._ids


class SnapshotShards(Shards):
    """The copies that a repacked snapshot has, and the shards of a set that was made from calls."""

    folder = MANIFESTS

    def _uids(self, file: File) -> set[str]:
        return self._ids | {f"{call_id}#{row}" for call_id, row in rows_in_set(self._search, file)}


class Provenances:
    """A snapshot's readers hold each shard to the checksum here, so it must follow the shards."""

    folder = MANIFESTS

    def __init__(self, search: Search) -> None:
        self._changed, self._target = search.changed, search.target

    def takes(self, file: File) -> bool:
        return posixpath.basename(file.path) == PROVENANCE

    def count(self, file: File, data: bytes) -> int | None:
        is_named = b'"where"' in data and self._names_value(msgspec.json.decode(data))
        return 0 if is_named or any(sha256.encode() in data for sha256 in self._changed) else None

    def _names_value(self, provenance: dict[str, Any]) -> bool:
        """A set may have been made with a --where that takes or leaves out this person."""
        where = (provenance.get("where") or "").encode()
        is_of_field = self._target.field.rpartition(".")[2].encode() in where
        return self._target.is_mentioned(where, distinct_only=not is_of_field)

    def clean(self, file: File, data: bytes) -> Cleaned:
        provenance = msgspec.json.decode(data)  # not as a struct, which would drop a later release's fields
        if self._names_value(provenance):
            provenance["where"] = "(erased)"
        for split in provenance["splits"].values():
            for shard in (*split["shards"], *split.get("repacked_from", ())):
                if new := self._changed.get(shard["sha256"]):
                    shard.update(records=new.rows, bytes=new.bytes, sha256=new.sha256)
            split["records"] = sum(shard["records"] for shard in split["shards"])
        return Cleaned(msgspec.json.format(msgspec.json.encode(provenance)) + b"\n", 0)
