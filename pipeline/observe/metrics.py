"""Every metric of a worker. They are updated once per slice of a batch, or when they are scraped."""

import collections
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from inferlog.pipeline.streams import DEAD_LETTERS, STREAMS
from inferlog.schemas.journal.commit import ENDS
from inferlog.schemas.journal.commit_pb2 import Commit

MAX_NAMES = 200
_MAX_UNCOUNTED_NAMES = 2**14
OTHER = "(other)"
_SHAPING_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)
_COMMIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_ByName = Mapping[tuple[str, str], int]


class _BeforeScrape(Collector):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def collect(self) -> list[Metric]:
        self._call()
        return []


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        registry.register(_BeforeScrape(self._count_written))  # first, so that it runs before the counters
        ProcessCollector(registry=registry)
        self._written = {name: collections.Counter[str]() for name in STREAMS}  # in no series yet
        self._names: dict[str, set[str]] = {name: set() for name in STREAMS}
        self.stalled: dict[str, float] = {}  # by agent, up to when its wait is counted
        self._waiters = dict.fromkeys(self._names, 0)
        self._series = functools.cache(self._find_series)  # bounded, as the labels are
        self.processed_at = dict.fromkeys(self._names, 0.0)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "inferlog", registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, "inferlog", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, ["agent"], "inferlog", registry=registry, buckets=buckets)

        named, placed = ("agent", "name"), ("topic", "partition")
        self._read = counter("records_read", "Records read from Kafka.", *named)
        self._outcomes = {
            "written": counter("records_written", "Records put into a file's buffer.", *named),
            "sampled_out": counter("records_sampled_out", "Events left out by sampling.", *named),
            "non_finite": counter("non_finite_values", "NaN and infinities written as null.", *named),
            "paired": counter("halves_paired", "Halves written with their other half.", *named),
            "unpaired": counter("halves_unpaired", "Halves written alone.", *named),
            "repeated": counter("halves_repeated", "Records left out, as they came before.", *named),
        }
        self._erased = counter("records_erased", "Records left out at a commit, for an erasure.", *named)
        self._lost = counter("lost", "Calls, labels and examples that senders had to drop.", *named)
        self._rejected = counter("records_rejected", "Dead letters.", *named, "reason")
        self._redacted = counter("redaction_matches", "Matches of a redaction rule.", *named, "rule")
        self._files = counter("files", "Files published.", *named, "kind")
        self._bytes = counter("file_bytes", "Bytes published.", *named, "kind")
        self._shaping = histogram("shaping_seconds", "Time to shape a slice of a batch.", _SHAPING_BUCKETS)
        self.commit_seconds = histogram(
            "commit_seconds", "Time to stage, commit and publish.", _COMMIT_BUCKETS
        )
        self.store_errors = counter("store_errors", "Failed store calls, all tried again.", "agent")
        self.fencings = counter("fencings", "Commits lost to another worker.", "agent")
        self.rebalances = counter("rebalances", "Assignments received.", "agent")
        self._waited = counter("backpressure_seconds", "Time spent waiting for the store.", "agent")
        self.expired = counter(
            "expired_offsets", "Offsets that Kafka deleted before they were read.", "topic"
        )
        self.truncations = counter("truncations", "Times that Kafka's log was found cut back.", "topic")
        self.intake = counter("intake_records", "Records moved to the events topic.", "intake", "outcome")
        self.notices = counter("notices", "Notices delivered.")
        self.notice_errors = counter("notice_errors", "Failed notices, all tried again.")
        self.buffer_bytes = gauge("buffer_bytes", "Memory held by files and halves.", "state")
        self.budget_bytes = gauge("memory_budget_bytes", "The memory setting.")
        self.ready = gauge("ready", "1 when /readyz would answer 200.")
        self.unread = gauge("lag_unread_offsets", "Offsets in Kafka that are not read yet.", *placed)
        self.uncommitted = gauge(
            "lag_uncommitted_offsets", "Offsets not committed yet, read or not.", *placed
        )
        self.waiting = gauge("halves_waiting", "Halves that wait for their other half.", *placed)
        self.stalled_seconds = gauge("stalled_seconds", "Time for which it could not be read.", *placed)
        self.oldest = gauge("oldest_uncommitted_seconds", "Age of the oldest buffered record.", *placed)

    def start(self, agent: str, topics: list[str]) -> None:
        """Create an agent's series at zero: Prometheus sees no increase in one that starts above it."""
        for counter in (self.store_errors, self.fencings, self.rebalances, self._waited):
            counter.labels(agent)
        self.commit_seconds.labels(agent)
        for topic in topics:
            self.expired.labels(topic)
            self.truncations.labels(topic)
            self._published(agent, topic, DEAD_LETTERS, 0, 0)

    def start_intake(self, name: str, topics: list[str]) -> None:
        for outcome in ("forwarded", "unreadable"):
            self.intake.labels(name, outcome)
        for topic in topics:
            self.expired.labels(topic)
            self.truncations.labels(topic)

    def processed(self, agent: str, outcomes: _ByName, matches: _ByName, seconds: float) -> None:
        """Count one slice of records, which took `seconds`."""
        self.processed_at[agent] = time.monotonic()
        self._shaping.labels(agent).observe(seconds)
        self._count(agent, outcomes)
        for (name, rule), count in matches.items():
            self._redacted.labels(agent, self._label(agent, name), rule).inc(count)

    def written(self, agent: str, names: Sequence[str]) -> None:
        """Count a written record for each of these names. The series catch up when they are scraped."""
        if names:
            self._written[agent].update(names)
            if len(self._written[agent]) > _MAX_UNCOUNTED_NAMES:
                self._count_written()

    def _count_written(self) -> None:
        for agent, counts in self._written.items():
            self._count(agent, {(name, "written"): count for name, count in counts.items()})
            counts.clear()

    def _count(self, agent: str, outcomes: _ByName) -> None:
        # With many models a slice has as many names as records, and most of them share a label.
        labelled: dict[tuple[str, str], int] = defaultdict(int)
        for (name, outcome), count in outcomes.items():
            labelled[self._label(agent, name), outcome] += count
        for (label, outcome), count in labelled.items():
            for series in self._series(agent, label, outcome):
                series.inc(count)

    def committed(self, agent: str, commit: Commit) -> None:
        for loss in commit.lost:
            self._lost.labels(agent, self._label(agent, loss.name)).inc(loss.count)
        for counts in (counts for counts in commit.counts if counts.erased):
            self._erased.labels(agent, self._label(agent, counts.name)).inc(counts.erased)
        for file in commit.files:
            # Dead letters are named for their topic, which is a setting and needs no cap.
            name = file.name if file.kind == DEAD_LETTERS else self._label(agent, file.name)
            self._published(agent, name, file.kind, 1, 0 if file.members else file.bytes)
            # A shared file counts under the empty name, and its bytes under its members' models.
            sizes: dict[str, int] = defaultdict(int)
            for member in file.members:
                sizes[self._label(agent, member.name)] += member.size
            for label, size in sizes.items():
                self._bytes.labels(agent, label, file.kind).inc(size)

    @contextmanager
    def waiting_for_store(self, agent: str) -> Iterator[None]:
        self.stalled.setdefault(agent, time.monotonic())
        self._waiters[agent] += 1
        try:
            yield
        finally:
            self.count_waits()
            self._waiters[agent] -= 1
            if not self._waiters[agent]:
                del self.stalled[agent]

    def count_waits(self) -> None:
        """Add the time of waits that are going on. A scrape calls this, so an outage shows while it lasts."""
        now = time.monotonic()
        for agent, since in self.stalled.items():
            self._waited.labels(agent).inc(now - since)
            self.stalled[agent] = now

    def _find_series(self, agent: str, label: str, outcome: str) -> list[Counter]:
        """Return the series that count an outcome."""
        if outcome not in self._outcomes:
            return [self._rejected.labels(agent, label, outcome), self._read.labels(agent, label)]
        own = self._outcomes[outcome].labels(agent, label)
        return [own, self._read.labels(agent, label)] if outcome in ENDS else [own]

    def _published(self, agent: str, name: str, kind: str, files: int, size: int) -> None:
        self._files.labels(agent, name, kind).inc(files)
        self._bytes.labels(agent, name, kind).inc(size)

    def _label(self, agent: str, name: str) -> str:
        names = self._names[agent]
        if name not in names:
            if len(names) >= MAX_NAMES:
                return OTHER
            names.add(name)
            for counter in (*self._outcomes.values(), self._erased, self._lost):
                counter.labels(agent, name)
            for reason in STREAMS[agent].reasons:
                self._rejected.labels(agent, name, reason)
            self._published(agent, name, agent, 0, 0)
        return name
