"""Stops a worker that would overwrite records or store them twice.

That can happen in two ways. A topic that is deleted and made again reuses its offsets, and only its id
tells it from the old one. And where segments were deleted, the journal doesn't know its latest files.

A new generation is refused while the topic's id is unchanged, because everything would be stored twice. It is
also refused while another generation has files but no journal. With no journal and no files, but offsets in
the group, the worker warns that this may be the wrong store and starts at the beginning.
"""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from inferlog.pipeline.catalog.catalog import Catalog, topic_journals
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.store.layout import (
    DATA_FOLDERS,
    JOURNALS,
    Source,
    file_origin,
    file_truncations,
    source_named,
    topic_id_path,
)
from inferlog.pipeline.store.store import Store, StoreError
from inferlog.schemas.journal.commit_pb2 import Commit, File


class TopicGone(Stop):
    """A topic is deleted or closed to us. Kafka may have lost what is buffered, so it is committed first."""


class TopicReplaced(TopicGone):
    def __init__(self, source: Source, sign: str) -> None:
        super().__init__(
            f"the topic {source.topic} is not the one that the journal describes: {sign}. "
            f'To go on without overwriting anything, set "{source.topic}" = {source.generation + 1} '
            "under [generations] for every worker."
        )


def claim_topic(store: Store, source: Source, topic_id: str) -> None:
    """Tie a generation's journals to one topic id, also for partitions that have no commit yet."""
    _refuse_a_lost_generation(store, source)
    if not topic_id:
        return
    _refuse_a_second_reading(store, source, topic_id)
    path = topic_id_path(source.name)
    claim = _claim(store, source) or topic_id
    with suppress(StoreError):
        store.create(path, claim.encode())
    known = _written_claim(store, source)
    if known is None:
        raise StoreError(f"can't create {store.url(path)}")
    if known != topic_id:
        raise TopicReplaced(source, "it was deleted and made again, or this is another cluster")


def _claim(store: Store, source: Source) -> str | None:
    """Return a generation's topic id: from its file, or from a commit if a lifecycle rule took that."""
    if (known := _written_claim(store, source)) is not None:
        return known
    for journal in topic_journals(store, source):
        for number in journal.numbers()[-1:]:
            for commit in journal.commits(number):
                if commit.topic_id:
                    return commit.topic_id
    return None


def _written_claim(store: Store, source: Source) -> str | None:
    known = store.read(topic_id_path(source.name))
    return None if known is None else known.strip().decode(errors="replace")


def _refuse_a_second_reading(store: Store, source: Source, topic_id: str) -> None:
    """Refuse a new generation for a topic that was not recreated, which would store it all twice."""
    same: dict[int, bool] = {}
    for folder in store.folders(JOURNALS):
        other = source_named(folder.rpartition("/")[2], 0)
        if other.name == Source(source.topic, 0, other.generation).name and _claim(store, other) == topic_id:
            same[other.generation] = bool(store.folders(folder))
    in_use = max((number for number in same if same[number]), default=min(same, default=source.generation))
    if in_use != source.generation:
        setting = f'set "{source.topic}" = {in_use}' if in_use > 1 else f'remove "{source.topic}"'
        raise SetupError(
            f"the topic {source.topic} is still the one that generation {in_use} reads, so generation "
            f"{source.generation} would store all its records a second time. Under [generations], {setting}."
        )


def _refuse_a_lost_generation(store: Store, source: Source) -> None:
    """Refuse to begin a generation while another has files but no journal to tell which topic it read."""

    def has_begun(generation: Source) -> bool:
        if _written_claim(store, generation) is not None:
            return True
        return any(journal.numbers() for journal in topic_journals(store, generation))

    if has_begun(source):
        return
    names = {origin[0] for origin in map(file_origin, Catalog(store).stored_files()) if origin}
    for other in (source_named(name, 0) for name in sorted(names - {source.name})):
        if other.name == Source(source.topic, 0, other.generation).name and not has_begun(other):
            raise Stop(
                f"{store.url()} has files of generation {other.generation} of {source.topic}, but not their "
                f"journal, so generation {source.generation} might store the same records again. Restore "
                f"{JOURNALS}/{other.name}, or run `inferlog mend STORE`. Then go on with generation "
                f"{other.generation}, unless the topic was deleted and made again."
            )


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
    """Looks for published files that their journal doesn't know. Every method blocks."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._lock = catalog, threading.Lock()
        self._latest: dict[tuple[str, int, bool], str] = {}
        self._listed_at = float("-inf")

    def refuse_among(self, source: Source, slot: int, files: Iterable[File]) -> None:
        """Raise Stop if one of these files exists, as it does if the same offsets were committed before."""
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
