"""Erases examples from the training agent's shards."""

import io
from collections.abc import Callable, Iterator

from inferlog.pipeline.admin.erasure.search import Cleaned, Search, StreamKind
from inferlog.pipeline.streams import TRAINING
from inferlog.schemas.files.record import decode_row
from inferlog.schemas.files.record_block import scan
from inferlog.schemas.files.recordio import frame, read_blocks, read_frames
from inferlog.schemas.journal.commit_pb2 import File


class Shards(StreamKind):
    """Records are matched by their ids alone."""

    folder = TRAINING.name

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        self._ids = search.ids()
        self._needles = [one.encode() for one in self._ids] if len(self._ids) <= 32 else None

    @staticmethod
    def ids(file: File, data: bytes) -> Iterator[tuple[int, bytes]]:
        for frames in read_blocks(io.BytesIO(data), file.path):
            found = scan(frames, file.path)
            yield file.min_time_ms, b" ".join(found.uid.pieces(found.data))

    @staticmethod
    def texts(file: File, data: bytes) -> Iterator[bytes]:
        return iter(())

    def takes(self, file: File) -> bool:
        return bool(self._ids) and file.path.endswith(TRAINING.suffix)

    def count(self, file: File, data: bytes) -> int | None:
        if self._needles and not any(needle in data for needle in self._needles):
            return None
        return sum(is_erased for is_erased, _ in self._records(file, data)) or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        kept = [frame(payload) for is_erased, payload in self._records(file, data) if not is_erased]
        return Cleaned(b"".join(kept), len(kept))

    def _records(self, file: File, data: bytes) -> Iterator[tuple[bool, bytes]]:
        is_erased = self._erases(file)
        for _, payload in read_frames(io.BytesIO(data), file.path):
            yield is_erased(decode_row(payload).uid or ""), payload

    def _erases(self, file: File) -> Callable[[str], bool]:
        def is_erased(uid: str) -> bool:
            if goes := uid in self._ids and self._search.reaches(file.min_time_ms, uid, file.name):
                self._search.note(uid, file.name)
            return goes

        return is_erased
