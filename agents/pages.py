"""Keeps the records of waiting halves in temporary files when memory is short.

The files have no name, so no other process can open them, and they go with the last page or with the worker.
"""

import marshal
import os
import tempfile
import weakref
from typing import NamedTuple

from inferlog.agents.record import KafkaRecord, PlainRecord

MAX_BYTES = 2 * 2**30  # for the whole worker
_FILE_BYTES = 2**24


class _File:
    def __init__(self) -> None:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.descriptor, self.size = file.fileno(), 0
        _files.add(self)


_files: weakref.WeakSet[_File] = weakref.WeakSet()


class Page(NamedTuple):
    file: _File
    start: int
    size: int

    def read(self) -> KafkaRecord:
        return PlainRecord(*marshal.loads(os.pread(self.file.descriptor, self.size, self.start)))


class Pager:
    def __init__(self) -> None:
        self._file: weakref.ref[_File] | None = None

    def write(self, record: KafkaRecord) -> Page | None:
        """Return the page that holds the record, or None if there is no room for it on disk."""
        data = marshal.dumps(
            (record.offset, record.timestamp, record.value, record.key, list(record.headers))
        )
        try:
            file = self._file and self._file()
            if not file or file.size >= _FILE_BYTES:
                if sum(max(one.size, _FILE_BYTES) for one in _files) >= MAX_BYTES:
                    return None
                self._file = weakref.ref(file := _File())
            if os.pwrite(file.descriptor, data, file.size) < len(data):
                return None
        except OSError:
            return None
        file.size += len(data)
        return Page(file, file.size - len(data), len(data))
