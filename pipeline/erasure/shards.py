"""Training shards and snapshots, whose records are known by their ids alone."""

import io
import posixpath
from collections.abc import Iterator

import msgspec

from inferlog.pipeline.erasure.place import Cleaned, Search
from inferlog.pipeline.streams import TRAINING
from inferlog.schemas.files.record import decode_row
from inferlog.schemas.files.recordio import frame, read_frames
from inferlog.schemas.files.snapshot import PROVENANCE
from inferlog.schemas.journal.commit_pb2 import File

_MANIFESTS = "manifests"


class Shards:
    folder = TRAINING.name

    def __init__(self, search: Search) -> None:
        self._ids = search.ids()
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
        for _, payload in read_frames(io.BytesIO(data), file.path):
            yield decode_row(payload).uid in self._ids, payload


class SnapshotShards(Shards):
    """The copies that a repacked snapshot has."""

    folder = _MANIFESTS


class Provenances:
    """A snapshot's readers hold each shard to the checksum here, so it must follow the shards."""

    folder = _MANIFESTS

    def __init__(self, search: Search) -> None:
        self._changed = search.changed

    def takes(self, file: File) -> bool:
        return bool(self._changed) and posixpath.basename(file.path) == PROVENANCE

    def count(self, file: File, data: bytes) -> int | None:
        return 0 if any(sha256.encode() in data for sha256 in self._changed) else None

    def clean(self, file: File, data: bytes) -> Cleaned:
        provenance = msgspec.json.decode(data)  # not as a struct, which would drop a later release's fields
        for split in provenance["splits"].values():
            for shard in (*split["shards"], *split.get("repacked_from", ())):
                if new := self._changed.get(shard["sha256"]):
                    shard.update(records=new.rows, bytes=new.bytes, sha256=new.sha256)
            split["records"] = sum(shard["records"] for shard in split["shards"])
        return Cleaned(msgspec.json.format(msgspec.json.encode(provenance)) + b"\n", 0)
