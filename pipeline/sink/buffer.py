"""All that a partition has read since its last cut: the agents' Sink."""

import time
from collections import Counter
from collections.abc import Mapping

import msgspec

from inferlog.agents.contract import KafkaRecord, Route, Run
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.open_file import OpenFile
from inferlog.pipeline.store.compression import CODECS
from inferlog.pipeline.store.layout import Source, folder_of
from inferlog.pipeline.streams import DEAD_LETTERS, STREAMS
from inferlog.schemas.errors import Reason
from inferlog.schemas.files.dead_letter import REPLAY_HEADER, DeadLetter, to_content
from inferlog.schemas.journal.commit_pb2 import Commit, Counts
from inferlog.schemas.limits import MAX_TIME_MS

# By model or dataset, and by "written", "sampled_out", "non_finite" or a reason for rejection.
Tally = Counter[tuple[str, str]]
_encode = msgspec.json.Encoder().encode


class Buffer:
    def __init__(self, source: Source, commit: Commit, settings: Settings) -> None:
        """The commit is filled in as records come."""
        self.topic, self.partition = source.topic, source.partition
        self._source, self._logs = source, settings.logs
        self.commit = commit
        commit.topic, commit.partition = source.topic, source.partition
        self.opened_at = time.monotonic()
        self.oldest_ms: int | None = None
        self.files: dict[tuple[str, str], OpenFile] = {}
        self.records_kept = self.largest = self.file_memory = 0
        self.tally: Tally = Counter()
        self._fresh: Tally = Counter()
        self.matches: Tally = Counter()  # by model and redaction rule

    @property
    def memory(self) -> int:
        return self.file_memory + 400 * len(self.tally)

    def write(self, route: Route, run: Run) -> None:
        self._add(route, run)
        self._fresh[route.name, "written"] += len(run.parts)

    def count(self, name: str, *, sampled_out: int = 0, non_finite: int = 0) -> None:
        if sampled_out:
            self._fresh[name, "sampled_out"] += sampled_out
        if non_finite:
            self._fresh[name, "non_finite"] += non_finite

    def redacted(self, name: str, matches: Mapping[str, int]) -> None:
        for rule, number in matches.items():
            self.matches[name, rule] += number

    def reject(self, record: KafkaRecord, name: str, reason: Reason, detail: str, redact: bool) -> None:
        letter = DeadLetter(
            reason, detail, self.topic, self.partition, record.offset, record.timestamp, None, [], None
        )
        letter.replayed = any(key == REPLAY_HEADER for key, _ in record.headers)
        if redact:
            letter.redacted = True
        else:
            letter.key, letter.value = to_content(record.key), to_content(record.value)
            letter.headers = [(key, to_content(value)) for key, value in record.headers]
        time_ms = min(max(record.timestamp, 0), MAX_TIME_MS)
        route = Route(DEAD_LETTERS, self.topic, time_ms // 3_600_000)
        self._add(route, Run(record.offset, [_encode(letter) + b"\n"], [time_ms]))
        self._fresh[name, reason] += 1

    def expire(self, end: int) -> range:
        """Note that Kafka has deleted all up to `end`, and return those offsets."""
        self.commit.expired.add(start_offset=self.commit.end_offset, end_offset=end)
        return range(self.commit.end_offset, end)

    def advance(self, end: int, records: int) -> Tally:
        """Note that all before `end` has been handed over, and return the counts since the last call."""
        self.commit.end_offset = end
        self.commit.records_read += records
        fresh, self._fresh = self._fresh, Counter()
        self.tally.update(fresh)
        return fresh

    def _add(self, route: Route, run: Run) -> None:
        key = folder_of(route, self._logs.folder), route.name
        file = self.files.get(key)
        if file is None:
            truncations = self.commit.truncations if run.first_offset < self.commit.reused_until else 0
            stem = f"{key[0]}/{self._source.file_stem(run.first_offset, truncations)}"
            if route.kind == DEAD_LETTERS:
                file = OpenFile(route, stem + ".jsonl", CODECS["gzip"])
            else:
                stream = STREAMS[route.kind]
                codec = CODECS[self._logs.compression] if stream.holds_lines else None
                file = OpenFile(route, stem + stream.suffix, codec)
            self.files[key] = file
        else:
            self.file_memory -= file.memory
        file.add(run, compress_from=self._logs.max_bytes)
        self.file_memory += file.memory
        self.records_kept += len(run.parts)
        self.largest = max(self.largest, file.size)

    def close(self) -> tuple[Commit, list[bytes]]:
        """Finish and hash the files. Slow enough to belong off the event loop."""
        counts: dict[str, Counts] = {}
        for (name, outcome), number in sorted(self.tally.items()):
            entry = counts.setdefault(name, Counts(name=name))
            if outcome in ("written", "sampled_out", "non_finite"):
                setattr(entry, outcome, number)
            else:
                entry.rejected[outcome] = number
        closed = [file.close() for file in self.files.values()]
        commit = self.commit
        commit.counts.extend(counts.values())
        commit.files.extend(file for file, _ in closed)
        return commit, [content for _, content in closed]
