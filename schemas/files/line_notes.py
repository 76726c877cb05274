"""What a commit says about the flat log lines that can't be read by the order of their members.

The notes of a file are lines of text, in zlib and then base64. docs/store.md describes them.
"""

import base64
import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

OUTPUT = "o"
# The letter of each member of ours, by its key.
ROLES = {
    "eval_duration": "d",
    "timestamp": "t",
    "dict_hash": "h",
    "row": "r",
    "batch_size": "b",
    "event_id": "i",
    "model_version": "v",
    "sample_pct": "s",
    "http_status": "c",
    "error": "e",
    "route": "p",
    "tags": "g",
}


class Note(NamedTuple):
    roles: str  # a letter for each member after the request
    time_ms: int
    call: int | None = None  # the number that the call's first line had before an erasure


class NoteWriter:
    def __init__(self) -> None:
        self.text = bytearray()
        self._line = self._time_ms = self._call = 0

    def add(self, line: int, lines: int, note: Note) -> None:
        call = "" if note.call is None else note.call - self._call
        step = note.time_ms - self._time_ms
        self.text += f"{line - self._line},{lines},{note.roles},{step},{call}\n".encode()
        self._line, self._time_ms = line + lines, note.time_ms
        self._call = self._call if note.call is None else note.call

    def close(self) -> str:
        return base64.b64encode(zlib.compress(self.text)).decode() if self.text else ""


def read_notes(data: str) -> Iterator[Note | None]:
    """For each line of the file in turn, without end."""
    time_ms = call = 0
    for text in zlib.decompress(base64.b64decode(data)).decode().split() if data else ():
        skipped, lines, roles, time_step, call_step = text.split(",")
        time_ms, call = time_ms + int(time_step), call + int(call_step or 0)
        yield from itertools.repeat(None, int(skipped))
        yield from itertools.repeat(Note(roles, time_ms, call if call_step else None), int(lines))
    yield from itertools.repeat(None)
