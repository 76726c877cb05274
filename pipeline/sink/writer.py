"""The commit protocol, which stores each Kafka record exactly once.

Each partition's journal is the only record of its progress. The group's offsets in Kafka are committed
afterwards, for lag monitors and autoscalers, and never decide where a worker reads.

1. Recover. Find the last segment, in about 2 log2(n) requests, publish its files, and continue at its end
   offset. With no journal, start at the earliest offset.
2. Cut. All of the partition's open files close together.
3. Stage them under names unique to this attempt, without the rows that an erasure covers. Then look for new
   erasures. An erasure that cannot wait for this commit takes its number with an empty segment.
4. Commit. Create the next segment, only if it is absent. This is the single commit point. Of two workers that
   read the same journal, one fails here and is fenced.
5. After any error in step 4, read the segment back. If it has our attempt id, we won. If it has another, drop
   everything and recover. If it is absent, try again.
6. Publish. Copy each staged file to its final name, only if that is absent, and then delete it. This ends
   before the next commit starts.

A staged file is swept only when another attempt has taken its segment, never by age. Segments are never
deleted, because a paused worker could take the free number again.

What follows a crash or a freeze:

- Before the commit, the next owner reads the records again. It sweeps any staged files after its first
  commit.
- If the commit's reply is lost, whoever reads the journal next sees whether the segment exists.
- After the commit, the next owner publishes the files that are still staged, and leaves the others alone.
- Before Kafka's offset is committed, the group's lag looks too high until the next owner starts.
- A frozen worker that wakes before its commit is fenced, deletes what it staged, and recovers.
- A frozen worker that wakes after its commit finds its files published, and copies nothing.
- If the store refuses, times out or is full, the step is retried forever. Only that partition pauses.
"""

import logging
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from inferlog.pipeline.catalog.catalog import Journal
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.store.layout import JOURNALS, STAGING, Source
from inferlog.pipeline.store.store import Exists, Store, StoreError
from inferlog.schemas.journal.commit import LATEST_VERSION, encode_segment
from inferlog.schemas.journal.commit_pb2 import Commit, File

log = logging.getLogger(__name__)
R = TypeVar("R")


class Retry(Protocol):
    def __call__(self, step: Callable[..., R], /, *args: Any) -> R:
        """Call the step until it ends without a StoreError."""


class Fenced(Exception):
    """Another writer has taken the slot. What this one has buffered must go."""


class Writer:
    """Commits for one partition, from one recovery until it is fenced. Every method blocks."""

    def __init__(self, store: Store, source: Source, retry: Retry) -> None:
        self._store, self._retry = store, retry
        self._staging = source.folder(STAGING)
        self.journal = Journal(store, source.folder(JOURNALS))
        self.slot = 0  # every segment below is published
        self.recovered: Commit | None = None
        self._last_ms = 0
        self._swept_own_slot = False

    def recover(self) -> int | None:
        """Finish what the last writer left, and return the offset to go on at, if there is a journal."""
        length = self._retry(self.journal.length)
        last = self.recovered = self._retry(self.journal.last_commit, length)
        if last:
            self._publish(last, length - 1)
            self._last_ms = last.committed_ms
        self.slot = length
        self._retry(self._sweep)
        return last.end_offset if last else None

    def commit(
        self, commit: Commit, contents: Sequence[bytes], revise: Callable[[], bool] = lambda: False
    ) -> None:
        """Stage the files, create the next segment and publish them. Raise Fenced if it is taken.

        `revise` is called once the files are staged. It applies new erasures to the commit and the contents,
        and returns whether it changed them. An erasure that comes after that finds the staged files.
        """
        while True:
            commit.format_version, commit.attempt_id = LATEST_VERSION, uuid.uuid4().hex
            self._stage(commit, contents)
            staged = [file.staged_path for file in commit.files]
            if not (staged and revise()):
                break
            self._discard(staged)
            with suppress(StoreError):  # a worker may lack the right; the next erasure deletes them then
                self._store.delete_old_versions(self._staging)
        if not self._retry(self._take_slot, commit):
            self._discard(staged)
            raise Fenced
        self._publish(commit, self.slot)
        self.slot += 1
        if not self._swept_own_slot:  # a writer that crashed before us has staged for that slot too
            self._retry(self._sweep)
            self._swept_own_slot = True

    def _stage(self, commit: Commit, contents: Sequence[bytes]) -> None:
        for number, file in enumerate(commit.files):
            file.staged_path = f"{self._staging}/{self.slot}-{commit.attempt_id}-{number}"
        pairs = zip([file.staged_path for file in commit.files], contents, strict=True)
        self._store.each(lambda pair: self._retry(self._store.stage, *pair), pairs)
        if contents:
            self._retry(self._store.settle, self._staging)

    def _discard(self, staged: list[str]) -> None:
        self._store.each(lambda path: self._retry(self._store.delete, path), staged)

    def _take_slot(self, commit: Commit) -> bool:
        """Create the next segment, and return whether it holds our commit and not another writer's."""
        commit.committed_ms = self._last_ms = max(self._last_ms, int(time.time() * 1000))
        try:
            self._store.create(self.journal.path(self.slot), encode_segment(commit))
        except StoreError:
            # Even a conflict may be with our own earlier request, whose reply was lost.
            found = self.journal.read(self.slot)
            if found is None:
                raise
            return any(other.attempt_id == commit.attempt_id for other in found)
        return True

    def _publish(self, commit: Commit, slot: int) -> None:
        self._store.each(lambda file: self._retry(self._publish_file, file, slot), commit.files)

    def _publish_file(self, file: File, slot: int) -> None:
        store = self._store
        try:
            store.copy(file.staged_path, file.path)
        except Exists:
            # Once the staged file is gone this one was published, whatever has become of it since.
            if (staged := store.read(file.staged_path)) is not None and staged != (
                found := store.read(file.path)
            ):
                if found is None:
                    raise
                raise Stop(
                    f"{store.url(file.path)} exists with other contents than were committed for it; "
                    "move it away, and start the worker again"
                ) from None
        except StoreError:
            # A staged file goes only once it is published. A store that is starting up can say
            # "not found" of everything, so that answer counts only beside a segment that it does find.
            if store.size(self.journal.path(slot)) is None or store.size(file.staged_path) is not None:
                raise
            if store.size(file.path) is None:
                log.warning(
                    "%s was committed, but has been deleted or has expired since", store.url(file.path)
                )
            return
        store.delete(file.staged_path)

    def _sweep(self) -> None:
        """Delete what was staged for a slot that another attempt has taken. Age proves nothing."""
        staged: dict[int, list[str]] = defaultdict(list)
        for path in self._store.files(self._staging):
            found = re.match(r"[0-9]+(?=-\w+-)", path.rpartition("/")[2])
            if found and int(found[0]) < self.slot:
                staged[int(found[0])].append(path)
        for slot, paths in staged.items():
            if (commits := self.journal.read(slot)) is None:
                continue
            winners = {file.staged_path: file for commit in commits for file in commit.files}
            self._store.each(self._store.delete, [path for path in paths if path not in winners])
            for path in filter(winners.__contains__, paths):  # a write that timed out, and arrived after all
                self._publish_file(winners[path], slot)
