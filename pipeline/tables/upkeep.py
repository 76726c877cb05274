"""Which of a table's files to merge, and which to delete."""

import itertools
from collections.abc import Iterable
from datetime import date

from inferlog.pipeline.tables.delta import STEP, Part, Table, step_of
from inferlog.pipeline.tables.parts import PART_BYTES

_TINY_BYTES = 2**20
_MIN_PARTS = 8


def parts_to_merge(parts: list[Part], today: date) -> list[Part]:
    """A large part waits until the others weigh as much, so that a row is written only a few times."""
    chosen = []
    for day, found in itertools.groupby(parts, key=lambda part: part.day):
        small = sorted((part for part in found if part.bytes < PART_BYTES // 4), key=lambda part: part.bytes)
        while small and small[-1].bytes > max(sum(part.bytes for part in small[:-1]), _TINY_BYTES):
            small.pop()
        if len(small) >= (2 if day < today else _MIN_PARTS):
            chosen += small
    return chosen


def sweep(table: Table, paths: Iterable[str]) -> int:
    """Delete those files that the table doesn't hold, but for what a running sync could still commit."""
    held = {f"{table.folder}/{part.path}" for part in table.parts}
    dead = [
        path
        for path in paths
        if path not in held
        and "/date=" in path.removeprefix(table.folder)
        and (step_of(path) or 0) < table.mark(STEP)
    ]
    table.store.each(table.store.delete, dead)
    return len(dead)
