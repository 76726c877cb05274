"""A file that is still being filled, in memory."""

import hashlib
import io

from inferlog.agents.contract import Route, Run
from inferlog.pipeline.store.compression import Codec, Compressor
from inferlog.pipeline.streams import DEAD_LETTERS
from inferlog.schemas.files.line_notes import NoteWriter
from inferlog.schemas.journal.commit_pb2 import File

_OBJECT_BYTES = 1500  # these objects, and the file's entry in its commit


class OpenFile:
    __slots__ = (
        "_codec",
        "_compressor",
        "_data",
        "_max_ms",
        "_min_ms",
        "_notes",
        "_records",
        "_route",
        "_rows",
        "_suffix",
        "lowest_offset",
    )

    def __init__(self, route: Route, suffix: str, codec: Codec | None) -> None:
        self._route, self._suffix, self._codec = route, suffix + (codec.suffix if codec else ""), codec
        self._data = io.BytesIO()
        self._compressor: Compressor | None = None
        self._notes = NoteWriter()
        self._records = self._rows = 0
        self.lowest_offset, self._min_ms, self._max_ms = 2**63 - 1, 2**63 - 1, -(2**63)

    @property
    def size(self) -> int:
        return self._data.tell()

    @property
    def memory(self) -> int:
        state = self._codec.state_bytes if self._codec and self._compressor else 0
        return _OBJECT_BYTES + self._data.tell() + len(self._notes.text) + state

    def add(self, run: Run, compress_from: int) -> None:
        for line, lines, note in run.notes:
            self._notes.add(self._rows + line, lines, note)
        self.lowest_offset = min(self.lowest_offset, run.first_offset)
        self._records += len(run.parts) + run.extra_records
        self._rows += len(run.parts) + run.extra_rows
        self._min_ms, self._max_ms = min(self._min_ms, min(run.times)), max(self._max_ms, max(run.times))
        data = b"".join(run.parts)
        self._data.write(self._compressor.compress(data) if self._compressor else data)
        # Thousands of files can be open. Only one that outweighs a compressor gets its own.
        if self._codec and self.size >= min(self._codec.state_bytes, compress_from):
            self._start_compressing()

    def _start_compressing(self) -> None:
        if self._codec and not self._compressor:
            self._compressor = self._codec.start()
            plain, self._data = self._data, io.BytesIO()
            self._data.write(self._compressor.compress(plain.getvalue()))

    def close(self, stem: str) -> tuple[File, bytes]:
        self._start_compressing()
        if self._compressor:
            self._data.write(self._compressor.flush())
            self._compressor = None
        content = self._data.getvalue()
        kind, name, _, split = self._route
        return File(
            path=stem + self._suffix,
            kind=kind,
            name="" if kind == DEAD_LETTERS else name,
            split=split,
            records=self._records,
            rows=self._rows,
            bytes=len(content),
            sha256=hashlib.sha256(content).hexdigest(),
            min_time_ms=self._min_ms,
            max_time_ms=self._max_ms,
            line_notes=self._notes.close(),
        ), content
