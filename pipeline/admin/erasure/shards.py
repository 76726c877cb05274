"""Training shards and snapshots, whose records are known by their ids alone."""

import io
import re
from collections.abc import Callable, Iterator

from inferlog.pipeline.admin.erasure.place import Cleaned, Search
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.streams import TRAINING
from inferlog.schemas.files.record import decode_row
from inferlog.schemas.files.recordio import frame, read_frames
from inferlog.schemas.journal.commit_pb2 import File

MANIFESTS = "manifests"
_REPACKED = re.compile(rf"^{MANIFESTS}/[^/]+/[^/]+/shards-")  # copies of examples, whose ids name no row


class SetRows:
    """What goes from the training sets of the model in whose folder a file lies. They outlive the logs."""

    def __init__(self, search: Search, file: File) -> None:
        folder, target = file.path.split("/")[1], search.target
        self.is_searched = not search.models or folder in map(encode_name, search.models)
        self._ids = target.texts if target.field == "id" and self.is_searched else set()
        models = {model for model in {call[0] for call in search.calls} if encode_name(model) == folder}
        self._rows = {(call_id, row) for model, call_id, row in search.calls if model in models}

    def __bool__(self) -> bool:
        return bool(self._ids or self._rows)

    def has(self, call_id: str, row: int) -> bool:
        return call_id in self._ids or (call_id, row) in self._rows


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
        goes = self._test(file)
        for _, payload in read_frames(io.BytesIO(data), file.path):
            yield goes(decode_row(payload).uid or ""), payload

    def _test(self, file: File) -> Callable[[str], bool]:
        return self._ids.__contains__


class SnapshotShards(Shards):
    """The copies that a repacked snapshot has, and the shards of a set that was made from calls."""

    folder = MANIFESTS

    def _test(self, file: File) -> Callable[[str], bool]:
        if _REPACKED.search(file.path):
            return super()._test(file)
        gone = SetRows(self._search, file)

        def goes(uid: str) -> bool:
            call_id, _, row = uid.rpartition("#")
            return uid in self._ids or (row.isdecimal() and gone.has(call_id, int(row)))

        return goes
