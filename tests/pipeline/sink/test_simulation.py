"""The protocol holds in every schedule, and each way of breaking it is caught."""

from collections import Counter
from contextlib import suppress

import pytest

from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.store import Exists
from inferlog.schemas.journal.commit import encode_segment
from tests.pipeline.sink.simulation import (
    RECORDS,
    SOURCE,
    Conflict,
    SimulatedStore,
    Violation,
    commits,
    retry,
    simulate,
)


@pytest.mark.parametrize("first", range(0, 4000, 1000))
def test_nothing_is_lost_or_doubled(first):
    faults, fenced = Counter(), 0
    for seed in range(first, first + 1000):
        store, fencings = simulate(seed)
        faults += store.faults
        fenced += len(fencings)
        journal = commits(store)
        assert [c.start_offset for c in journal] + [RECORDS] == [0] + [c.end_offset for c in journal], seed
        assert set(store.seen) == {file.path for commit in journal for file in commit.files}, seed
        Writer(store, SOURCE, retry).recover()
        assert store.files("_staging") == {}, seed
    assert fenced > 500 and len(faults) == 6 and min(faults.values()) > 500


class StoreIgnoresTheCondition(SimulatedStore):
    create = SimulatedStore.write


class RecoveryDoesNotPublish(Writer):
    own = ()

    def commit(self, commit, contents):
        self.own = commit.files
        super().commit(commit, contents)

    def _publish_file(self, file, slot):
        if file in self.own:
            super()._publish_file(file, slot)


class ConflictIsBelieved(Writer):
    def _take_slot(self, commit):
        try:
            self._store.create(self.journal.path(self.slot), encode_segment(commit))
        except Conflict:
            return False
        return True


class StagingIsSweptByAge(Writer):
    def _sweep(self):
        store = self._store
        for path in store.files(self._staging):
            if store.now - store.written_at[path] > 30:
                store.delete(path)


class FinalNamesComeBeforeTheCommit(Writer):
    def _stage(self, commit, contents):
        super()._stage(commit, contents)
        for file, content in zip(commit.files, contents, strict=True):
            retry(self._store.write, file.path, content)


class OldSegmentsAreDeleted(Writer):
    """As a design that deleted them would, it finds the journal's end by a listing."""

    def recover(self):
        self.journal.length = lambda: max(self.journal.numbers(), default=-1) + 1
        self.journal.last_commit = lambda n: n and (self.journal.read(n - 1) or [None])[-1]
        return super().recover()

    def commit(self, commit, contents):
        super().commit(commit, contents)
        if self.slot > 1:
            retry(self._store.delete, self.journal.path(self.slot - 2))

    def _publish_file(self, file, slot):
        if self._store.size(file.staged_path) is not None:
            with suppress(Exists):
                self._store.copy(file.staged_path, file.path)
            self._store.delete(file.staged_path)


@pytest.mark.parametrize(
    "broken",
    [
        StoreIgnoresTheCondition,
        RecoveryDoesNotPublish,
        ConflictIsBelieved,
        StagingIsSweptByAge,
        FinalNamesComeBeforeTheCommit,
        OldSegmentsAreDeleted,
    ],
)
def test_a_broken_protocol_is_caught(broken):
    part = {"writer_type" if issubclass(broken, Writer) else "store_type": broken}
    with pytest.raises(Violation, match=r"lost or doubled|changed after"):
        for seed in range(1000):
            simulate(seed, **part)
