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
        "memory",
        "size",
    )

    def __init__(self, route: Route, suffix: str, codec: Codec | None) -> None:
        self._route, self._suffix, self._codec = route, suffix + (codec.suffix if codec else ""), codec
        self._data = io.BytesIO()
        self._compressor: Compressor | None = None
        self._notes = NoteWriter()
        self._records = self._rows = self.size = self.memory = 0
        self.lowest_offset, self._min_ms, self._max_ms = 2**63 - 1, 2**63 - 1, -(2**63)

    def add(self, run: Run, compress_from: int) -> None:
        """With many models this is called for nearly every record, so it calls little else."""
        parts, codec = run.parts, self._codec
        for line, lines, note in run.notes:
            self._notes.add(self._rows + line, lines, note)
        self._records += len(parts) + run.extra_records
        self._rows += len(parts) + run.extra_rows
        if run.first_offset < self.lowest_offset:
            self.lowest_offset = run.first_offset
        times = sorted(run.times)
        if times[0] < self._min_ms:
            self._min_ms = times[0]
        if times[-1] > self._max_ms:
            self._max_ms = times[-1]
        data = b"".join(parts)
        self.size += self._data.write(self._compressor.compress(data) if self._compressor else data)
        # Thousands of files can be open. Only one that outweighs a compressor gets its own.
        if codec and (self.size >= codec.state_bytes or self.size >= compress_from):
            self._start_compressing()
        state = codec.state_bytes if codec and self._compressor else 0
        self.memory = _OBJECT_BYTES + self.size + len(self._notes.text) + state

    def _start_compressing(self) -> None:
        if self._codec and not self._compressor:
            self._compressor = self._codec.start()
            plain, self._data = self._data, io.BytesIO()
            self.size = self._data.write(self._compressor.compress(plain.getvalue()))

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
