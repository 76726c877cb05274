"""What the journals say of a range of commit times, per model and dataset."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.journal import Journal
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.streams import DEAD_LETTERS
from inferlog.schemas.journal.commit import COUNTED, records_ended
from inferlog.schemas.journal.commit_pb2 import Commit

STEPS = 24
_JOURNALS_AT_ONCE = 8


@dataclass
class Totals:
    """The counts of one model or dataset. The name is empty for records too broken to have one."""

    agent: str
    name: str
    read: int = 0
    written: int = 0
    sampled_out: int = 0
    rejected: Counter[str] = field(default_factory=Counter)
    non_finite: int = 0
    paired: int = 0
    unpaired: int = 0
    repeated: int = 0
    redacted: Counter[str] = field(default_factory=Counter)
    files: int = 0
    bytes: int = 0
    last_commit_ms: int = 0
    read_by_step: Counter[int] = field(default_factory=Counter)


class Status:
    """Each `refresh` reads only the segments that are new since the one before."""

    def __init__(self, store: Store, times: range) -> None:
        self.store, self.since_ms, self._until_ms = store, times.start, times.stop
        self.end_ms = min(times.stop, _now_ms())
        self.step_ms = max(round((self.end_ms - self.since_ms) / STEPS / 1000), 1) * 1000
        # Steps count back from the end, so that the last one is whole and doesn't look like a drop.
        self._origin_ms = self.end_ms
        self.commits = self.expired_offsets = self.journal_gaps = 0
        self.totals: dict[tuple[str, str], Totals] = {}
        self.last_commits: dict[str, Commit] = {}  # by journal, whatever their time
        self._lengths: dict[str, int] = {}
        self._lock = threading.Lock()

    def refresh(self, on_commit: Callable[[], None] = lambda: None) -> None:
        self.end_ms = min(self._until_ms, _now_ms()) if self._lengths else self.end_ms
        # Not the store's own pool, which each reader waits for; and Ctrl-C needn't wait for these threads.
        with ThreadPool(_JOURNALS_AT_ONCE) as pool:
            pool.map(
                lambda journal: self._read(journal, on_commit), Catalog(self.store).required_journals(), 1
            )

    @property
    def waiting(self) -> int:
        """The number of halves that waited at each partition's latest commit, summed."""
        return sum(len(commit.waiting) for commit in self.last_commits.values())

    def volume(self, totals: Totals) -> list[int]:
        """Return the number of records read in each of the latest 24 steps of time, oldest first."""
        last = self._step(self.end_ms)
        return [totals.read_by_step[step] for step in range(last - STEPS + 1, last + 1)]

    def _step(self, time_ms: int) -> int:
        return (min(time_ms, self.end_ms - 1) - self._origin_ms) // self.step_ms

    def _read(self, journal: Journal, on_commit: Callable[[], None]) -> None:
        known, length = self._lengths.get(journal.folder), journal.length()
        if length == known:
            return
        if known is None:
            commits = journal.between(self.since_ms, self._until_ms, length)
        else:
            commits = (commit for number in range(known, length) for commit in journal.commits(number))
        for commit in commits:
            if self.since_ms <= commit.committed_ms < self._until_ms:
                with self._lock:
                    self._add(commit)
                on_commit()
        self._lengths[journal.folder] = length
        if last := journal.last_commit(length):
            self.last_commits[journal.folder] = last

    def _add(self, commit: Commit) -> None:
        self.commits += 1
        self.journal_gaps += bool(commit.lost_segments)
        self.expired_offsets += sum(gap.end_offset - gap.start_offset for gap in commit.expired)
        for counts in commit.counts:
            totals = self._totals(commit.agent, counts.name)
            read = records_ended(counts)
            totals.read += read
            for name in COUNTED:
                setattr(totals, name, getattr(totals, name) + getattr(counts, name))
            totals.rejected.update(dict(counts.rejected))
            totals.redacted.update(dict(counts.redacted))
            totals.last_commit_ms = max(totals.last_commit_ms, commit.committed_ms)
            totals.read_by_step[self._step(commit.committed_ms)] += read
        for file in commit.files:
            if file.kind != DEAD_LETTERS:  # those are a topic's, not a model's
                totals = self._totals(commit.agent, file.name)
                totals.last_commit_ms = max(totals.last_commit_ms, commit.committed_ms)  # a gap has no counts
                totals.files += 1
                totals.bytes += file.bytes

    def _totals(self, agent: str, name: str) -> Totals:
        if (agent, name) not in self.totals:
            self.totals[agent, name] = Totals(agent, name)
        return self.totals[agent, name]


def _now_ms() -> int:
    return int(time.time() * 1000)
