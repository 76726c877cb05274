"""What a commit says about the flat log lines that would not give their call back by themselves.

The notes of a file are lines of text, in zlib and then base64. docs/store.md describes them.
"""

import base64
import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import UNSET, UnsetType

# A member's role in a flat line is one letter. An output has this one, and each of our own has another.
OUTPUT = "o"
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
# The order of a line's members never tells `response_id`, so a line that has it always has a note.
NOTED_ROLES = ROLES | {"response_id": "a"}
OUTCOME_KEYS = ("http_status", "error", "route", "tags")  # the last members of a line


class Hints(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a reader needs to find a call's rows, and the line does not show."""

    is_split: bool = False  # the outputs are rows already, and in a line that has a `row` so is the request
    batch_size: int | UnsetType | None = UNSET  # in place of the one in the line
    rows_from: str | None = None  # the model's setting
    empty: tuple[str, ...] = ()  # outputs that have no rows, and so are not in the line
    one_row: tuple[str, ...] = ()  # outputs whose list is one row, and not a value for each row
    form: str | None = None  # as JSON: of a row, or in the mly layout what the request's members don't show


NO_HINTS = Hints()


class Note(NamedTuple):
    roles: str  # a letter for each member after the request
    time_ms: int
    call: int | None = None  # the number that the call's first line had before an erasure
    hints: Hints = NO_HINTS


class NoteWriter:
    def __init__(self) -> None:
        self.text = bytearray()
        self._line = self._time_ms = self._call = 0

    def add(self, line: int, lines: int, note: Note) -> None:
        """Add the note for so many lines, from this one on. Notes must be added in the lines' order."""
        call = "" if note.call is None else note.call - self._call
        step = note.time_ms - self._time_ms
        hints = (
            "" if note.hints == NO_HINTS else "," + base64.b64encode(msgspec.json.encode(note.hints)).decode()
        )
        self.text += f"{line - self._line},{lines},{note.roles},{step},{call}{hints}\n".encode()
        self._line, self._time_ms = line + lines, note.time_ms
        self._call = self._call if note.call is None else note.call

    def close(self) -> str:
        return base64.b64encode(zlib.compress(self.text)).decode() if self.text else ""


def read_notes(data: str) -> Iterator[Note | None]:
    """Yield the note of each line of the file, or None for a line without one. It never ends."""
    time_ms = call = 0
    for text in zlib.decompress(base64.b64decode(data)).decode().split() if data else ():
        skipped, lines, roles, time_step, call_step, *hints = text.split(",")
        time_ms, call = time_ms + int(time_step), call + int(call_step or 0)
        yield from itertools.repeat(None, int(skipped))
        yield from itertools.repeat(
            Note(roles, time_ms, call if call_step else None, _hints(*hints)), int(lines)
        )
    yield from itertools.repeat(None)


@functools.lru_cache(maxsize=256)
def _hints(text: str = "") -> Hints:
    return msgspec.json.decode(base64.b64decode(text), type=Hints) if text else NO_HINTS
