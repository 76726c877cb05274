"""Sums up the journals over a range of commit times, per model and dataset, as tables or as JSON.

It costs one request per commit in the range, and a binary search per partition. The files of a mended gap are
counted, but their records are not.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from multiprocessing.pool import ThreadPool

import msgspec
from rich import box
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from inferlog.pipeline.catalog.catalog import Catalog, Journal
from inferlog.pipeline.kafka.offsets import Lag
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.streams import DEAD_LETTERS, LABELS, LOGS, STREAMS, TRAINING
from inferlog.schemas.journal.commit import COUNTED, records_ended
from inferlog.schemas.journal.commit_pb2 import Commit

STEPS = 24
_JOURNALS_AT_ONCE = 8
_BARS = " ▁▂▃▄▅▆▇█"
_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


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
    erased: int = 0
    lost: int = 0
    redacted: Counter[str] = field(default_factory=Counter)
    files: int = 0
    bytes: int = 0
    last_commit_ms: int = 0
    read_by_step: Counter[int] = field(default_factory=Counter)


class Status:
    """The totals of a range of commit times. Each `refresh` reads only the segments that are new."""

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

    @property
    def lost(self) -> int:
        """The number of calls, labels and examples that their senders had to drop."""
        return sum(totals.lost for totals in self.totals.values())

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
        for loss in commit.lost:
            totals = self._totals(commit.agent, loss.name)
            totals.lost += loss.count
            totals.last_commit_ms = max(totals.last_commit_ms, commit.committed_ms)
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


def json_text(status: Status, lags: list[Lag] | None) -> str:
    def row(totals: Totals) -> dict[str, object]:
        fields = {name: value for name, value in vars(totals).items() if name != "read_by_step"}
        by_key = {name: dict(sorted(fields[name].items())) for name in ("rejected", "redacted")}
        return fields | by_key | {"volume": status.volume(totals)}

    return msgspec.json.encode(
        {
            "store": status.store.url(),
            "since_ms": status.since_ms,
            "until_ms": status.end_ms,
            "step_ms": status.step_ms,
            "commits": status.commits,
            "expired_offsets": status.expired_offsets,
            "lost": status.lost,
            "journal_gaps": status.journal_gaps,
            "waiting": status.waiting,
            "models": [row(totals) for totals in _of(status, LOGS.name)],
            "datasets": [row(totals) for totals in _of(status, TRAINING.name)],
            "labels": [row(totals) for totals in _of(status, LABELS.name)],
            "lag": None if lags is None else [asdict(lag) for lag in lags],
        }
    ).decode()


def as_tables(status: Status, lags: list[Lag] | None, width: int) -> Group:
    span = f"{_moment(status.since_ms)} to {_moment(status.end_ms)} UTC"
    parts: list[RenderableType] = [
        Text(f"{_shown(status.store.url())}, {span}: {counted(status.commits, 'commit')}")
    ]
    for stream in STREAMS.values():
        if rows := _of(status, stream.name):
            heading = f"labels of {stream.subject}" if stream is LABELS else stream.subject
            parts.append(_totals_table(status, heading, rows, width))
    if any(totals.rejected for totals in status.totals.values()):
        parts.append(_rejects_table(status))
    if any(totals.redacted for totals in status.totals.values()):
        parts.append(_rules_table(status))
    if captured := [one for one in _of(status, LOGS.name) if one.paired or one.unpaired]:
        parts.append(_halves_table(captured))
        parts.append(Text("A captured call counts as two above: its request and its response."))
    if any(totals.repeated or totals.erased or totals.lost for totals in status.totals.values()):
        parts.append(_left_out_table(status))
    if status.waiting:
        parts.append(
            Text(f"{counted(status.waiting, 'half of a call waits', 'halves of calls wait')} for the other.")
        )
    if lags is not None:
        parts.append(_lag_table(lags))
    if status.expired_offsets:
        parts.append(Text(f"Kafka deleted {status.expired_offsets:,} offsets before they were read.", "red"))
    if status.lost:
        parts.append(Text(f"Senders lost {status.lost:,} before Kafka; `verify` says when and why.", "red"))
    if status.journal_gaps:
        parts.append(Text("These counts leave out commits that were lost; `verify` shows the gaps.", "red"))
    if not status.commits and status.last_commits:
        latest = max(commit.committed_ms for commit in status.last_commits.values())
        parts.append(Text(f"The latest commit was at {_moment(latest)} UTC; --since widens the range."))
    return Group(parts[0], *(Group(Text(), part) for part in parts[1:]))


def _of(status: Status, agent: str) -> list[Totals]:
    return [totals for key, totals in sorted(status.totals.items()) if key[0] == agent]


def _table(names: list[str], figures: list[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in names]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def _totals_table(status: Status, heading: str, rows: list[Totals], width: int) -> Table:
    table = _table([heading], ["written", "sampled out", "rejected", "files", "size", "last commit"])
    merged = 1 if width >= 110 else 3  # steps to a bar
    table.add_column(f"per {_duration(status.step_ms * merged / 1000)}", no_wrap=True, style="cyan")
    for totals in rows:
        volume = status.volume(totals)
        bars = [sum(volume[start : start + merged]) for start in range(0, len(volume), merged)]
        counts = (totals.written, totals.sampled_out, totals.rejected.total(), totals.files)
        table.add_row(
            _name(totals),
            *(f"{count:,}" for count in counts),
            decimal(totals.bytes),
            f"{_duration(max(time.time() - totals.last_commit_ms / 1000, 0))} ago",
            "".join(_BARS[math.ceil(8 * bar / (max(bars) or 1))] for bar in bars),
        )
    return table


def _rejects_table(status: Status) -> Table:
    table = _table(["rejected from", "reason"], ["records"])
    for _, totals in sorted(status.totals.items()):
        for reason, count in totals.rejected.most_common():
            table.add_row(_name(totals), Text(_shown(reason)), f"{count:,}")
    return table


def _rules_table(status: Status) -> Table:
    table = _table(["redacted in", "rule"], ["matches"])
    for _, totals in sorted(status.totals.items()):
        for rule, count in sorted(totals.redacted.items()):
            table.add_row(
                _name(totals), Text(_shown(rule)), f"{count:,}" if count else Text("never matched", "red")
            )
    return table


def _halves_table(rows: list[Totals]) -> Table:
    table = _table(["halves of"], ["paired", "unpaired"])
    for totals in rows:
        table.add_row(_name(totals), *(f"{n:,}" for n in (totals.paired, totals.unpaired)))
    return table


def _left_out_table(status: Status) -> Table:
    table = _table(["not stored of", "agent"], ["repeated", "erased", "lost"])
    for _, totals in sorted(status.totals.items()):
        if any(counts := (totals.repeated, totals.erased, totals.lost)):
            table.add_row(_name(totals), totals.agent, *(f"{count:,}" for count in counts))
    return table


def _lag_table(lags: list[Lag]) -> Table:
    table = _table(["topic"], ["partition", "committed", "end", "behind"])
    for lag in lags:
        numbers = (lag.partition, lag.committed_offset, lag.end_offset, lag.behind)
        table.add_row(Text(_shown(lag.topic)), *("-" if n is None else f"{n:,}" for n in numbers))
    return table


def _name(totals: Totals) -> Text:
    return Text(_shown(totals.name)) if totals.name else Text("(no name)", "dim")


def _shown(text: str) -> str:
    """Return the text with control characters escaped, so that a terminal doesn't obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _moment(time_ms: int) -> str:
    return datetime.fromtimestamp(time_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M")


def _duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= size), ("s", 1))
    return f"{round(seconds / size, 1 if size > 1 else 0):g}{unit}"
