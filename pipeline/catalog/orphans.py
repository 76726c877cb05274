"""Files that their journal doesn't know, because segments were deleted. Going on would double them."""

import threading
import time
from collections.abc import Iterable

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.store.layout import DATA_FOLDERS, Source, file_origin, file_truncations
from inferlog.schemas.journal.commit_pb2 import Commit, File


def position(path: str) -> tuple[int, int]:
    """Return a key that sorts one partition's files in the order that they were written."""
    return file_truncations(path), (file_origin(path) or ("", 0, 0))[2]


def is_after(path: str, last: Commit | None) -> bool:
    """Return whether a partition's file must come from a later commit than `last`."""
    if last is None:
        return True
    truncations, offset = position(path)
    if truncations > last.truncations:
        return True
    is_renamed = offset < last.reused_until or bool(truncations)
    has_ended = offset < last.end_offset and offset not in last.waiting
    return not has_ended and (not is_renamed or truncations == last.truncations)


class Orphans:
    """Stops a worker that would store records again. Every method blocks."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._lock = catalog, threading.Lock()
        self._latest: dict[tuple[str, int, bool], str] = {}
        self._listed_at = float("-inf")

    def refuse_among(self, source: Source, slot: int, files: Iterable[File]) -> None:
        """Raise Stop if one of these files exists: a repeated commit has the same offset, and so name."""
        store, paths = self._catalog.store, [file.path for file in files]
        sizes = store.each(store.size, paths)
        self._refuse(
            source, slot, [path for path, size in zip(paths, sizes, strict=True) if size is not None]
        )

    def refuse_any(self, source: Source, slot: int, last: Commit | None, recovered_at: float) -> None:
        """Raise Stop if any file is from after `last`. One listing serves many partitions."""
        with self._lock:
            if self._listed_at < recovered_at:
                started = time.monotonic()
                self._latest, self._listed_at = self._list(), started
        latest = (self._latest.get((source.name, source.partition, renamed)) for renamed in (False, True))
        self._refuse(source, slot, [path for path in latest if path and is_after(path, last)])

    def _list(self) -> dict[tuple[str, int, bool], str]:
        latest: dict[tuple[str, int, bool], str] = {}
        for folder in (folder for top in DATA_FOLDERS for folder in self._catalog.store.folders(top)):
            for path in self._catalog.stored_files([folder]):
                if origin := file_origin(path):
                    key = *origin[:2], bool(file_truncations(path))
                    latest[key] = max(latest.get(key, path), path, key=position)
        return latest

    def _refuse(self, source: Source, slot: int, paths: list[str]) -> None:
        store, journal = self._catalog.store, self._catalog.journal(source)
        # With the slot taken they are another worker's, and the commit will be fenced.
        if paths and store.size(journal.path(slot)) is None:
            raise Stop(
                f"{store.url(paths[0])} holds records that the journal of {source} doesn't know, so "
                f"{store.url(journal.path(slot))} must have been deleted, and going on would double them. "
                "Stop the workers. Restore the segments, or run `inferlog mend STORE`."
            )
