"""What all layouts share: their result, and a quick way to write the many lines of a batch."""

import functools
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from msgspec import Raw

from inferlog.schemas.calls.body import Rows, encode, merged
from inferlog.schemas.files.line_notes import Note
from inferlog.schemas.json_text import on_one_line

HOLE = Raw(b"\0")  # marks what differs between the lines of a batch; no JSON has this byte


class Lines(NamedTuple):
    text: bytes
    size: int = 1  # the number of lines
    notes: Sequence[Note | None] = ()  # one for each line, or none at all


def template(rows: Rows) -> tuple[Any, list[Iterable[bytes | Raw]]]:
    """Return a row with a HOLE wherever the rows differ, and each hole's JSON for every row."""
    if rows.records:
        return HOLE, [map(encode, rows.each())]
    cells: list[Any] = [
        column if type(column[0]) is Raw else map(encode, column) for column in rows.columns.values()
    ]
    return merged(dict.fromkeys(rows.columns, HOLE), rows.shared), cells


@functools.lru_cache(maxsize=16)
def row_numbers(count: int) -> list[bytes]:
    return list(map(encode, range(count)))


def filled(line: bytes, count: int, holes: Iterable[Iterable[bytes | Raw]]) -> bytes:
    """Return so many lines from one that has holes, so that what they have in common is encoded only once."""
    *common, end = line.rstrip(b"\n").split(bytes(HOLE))
    parts: list[Iterable[Any]] = []
    for same, own in zip(common, holes, strict=True):
        parts += repeat(same, count), own
    text = b"".join(map(b"".join, zip(*parts, repeat(end + bytes(HOLE), count), strict=True)))
    return on_one_line(text).replace(bytes(HOLE), b"\n")  # only now, as raw JSON can have line breaks
