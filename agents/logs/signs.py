"""Searches text for many patterns at once with Hyperscan, which reads several times as fast as RE2."""

import functools
import threading
from collections.abc import Iterable, Sequence

import hyperscan

ESCAPED_ASCII = rb"\\u00[2-7]|\\/"  # in JSON, this could spell a part of any other pattern


def patterns_of_keys(names: Iterable[str]) -> list[bytes]:
    """Return patterns of which one matches wherever JSON has a key with one of these names, in ASCII."""
    return [*(b"".join(b"\\x%02x" % byte for byte in f'"{name}"'.encode()) for name in names), ESCAPED_ASCII]


class _Scanner(threading.local):
    """Hyperscan needs working memory of its own in each thread."""

    def __init__(self, database: hyperscan.Database) -> None:
        self.database, self.scratch = database, hyperscan.Scratch(database)


class Signs:
    """Patterns whose absence shows that a text need not be searched closely.

    They are compiled at first use, since that can take over 0.1 s.
    """

    def __init__(self, patterns: Sequence[bytes]) -> None:
        self._patterns = list(patterns)

    @functools.cached_property
    def _scanner(self) -> _Scanner:
        database = hyperscan.Database()
        database.compile(self._patterns, ids=list(range(len(self._patterns))))
        return _Scanner(database)

    def occur_in(self, text: bytes) -> bool:
        return self.find(text, 0) is None

    def find(self, text: bytes, limit: int) -> list[tuple[int, int]] | None:
        """Return where each match ends and its pattern's index, or None if there are over `limit` matches."""
        scanner, found = self._scanner, list[tuple[int, int]]()

        def is_past_limit(index: int, start: int, end: int, flags: int, context: object) -> bool:
            found.append((end, index))
            return len(found) > limit

        try:
            scanner.database.scan(text, is_past_limit, scratch=scanner.scratch)
        except hyperscan.ScanTerminated:
            return None
        return sorted(found)
