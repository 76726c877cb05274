"""Reads a line of libsvm, the format of SVMlight and XGBoost too: `label qid:7 index:value … # note`."""

import re
from typing import NamedTuple

from inferlog.schemas.errors import DataError

_NUMBER = rb"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?|nan|inf(?:inity)?)"
_LABELS = rb"%b(?:,%b)*+" % (_NUMBER, _NUMBER)
_PAIR = rb"[0-9]{1,19}:%b(?!\S)" % _NUMBER
_HEAD = re.compile(rb"\s*+(%b)(?::(%b))?(?!\S)" % (_LABELS, _NUMBER), re.IGNORECASE)
_QUERY = re.compile(rb"\s*+qid:([0-9]{1,19})(?!\S)")
_PAIRS = re.compile(rb"(?:\s*+%b)*+\s*+" % _PAIR, re.IGNORECASE)
_INDENTED_PAIR = re.compile(rb"\s++[0-9]++:")  # how scikit-learn writes a row that has none of the classes
_FEATURELESS_LINE = rb"[ \t]*+(?:%b[ \t]*+)?(?:#[^\n]*+)?\r?\n" % _LABELS
# How a file starts: comments and rows without features, and then a row with one.
START = rb"(?i:(?:%b)*+[ \t]*+(?:%b(?::\S++)?[ \t]++)?(?:qid:[0-9]|%b))" % (_FEATURELESS_LINE, _LABELS, _PAIR)


class SparseRow(NamedTuple):
    labels: list[float]
    weight: float | None
    query: int | None
    indices: list[int]  # as they are written, but sorted
    values: list[float]


def read_row(line: bytes, has_label: bool = True) -> SparseRow | None:
    """Return the line's row, or None for a comment. Raises DataError, which quotes nothing."""
    if b"\r" in line:  # a comment would swallow the rows that follow it
        raise DataError("lines end with CR alone; save the file with LF or CRLF")
    line = line.partition(b"#")[0]
    if not line.strip():
        return None
    labels, weight, query, at = [], None, None, 0
    if has_label and not _INDENTED_PAIR.match(line):
        if not (head := _HEAD.match(line)):
            raise DataError("the line doesn't start with a number as its label")
        labels, at = list(map(float, head[1].split(b","))), head.end()
        weight = float(head[2]) if head[2] else None
    if found := _QUERY.match(line, at):
        query, at = int(found[1]), found.end()
    if (pairs := _PAIRS.match(line, at)) and pairs.end() < len(line):
        raise DataError(f"expected index:value at character {pairs.end() + 1}")
    words = line[at:].replace(b":", b" ").split()
    entries = dict(zip(map(int, words[::2]), map(float, words[1::2]), strict=True))
    if 2 * len(entries) < len(words):
        raise DataError("an index is repeated")
    indices = sorted(entries)
    return SparseRow(labels, weight, query, indices, list(map(entries.__getitem__, indices)))
