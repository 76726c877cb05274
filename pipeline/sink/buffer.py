"""The agents' Sink: the open files and the counts of all that a partition has read since its last cut."""

import hashlib
import io
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import msgspec

from inferlog.agents.contract import MixedRun, Records, Route, Run
from inferlog.agents.logs.credentials.records import holds_credential
from inferlog.agents.logs.settings import keeps_secrets
from inferlog.agents.waiting import Waiting
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.shared_file import OpenSharedFile
from inferlog.pipeline.store.compression import CODECS, Codec, Compressor, compress_into
from inferlog.pipeline.store.layout import Source, folder_of, shared_folder
from inferlog.pipeline.streams import DEAD_LETTERS, LOGS, STREAMS
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import Reason
from inferlog.schemas.files.dead_letter import DeadLetter, is_replayed, to_content
from inferlog.schemas.files.line_notes import NoteWriter
from inferlog.schemas.journal.commit import COUNTED
from inferlog.schemas.journal.commit_pb2 import Commit, File, Loss, Member

# What the objects for an empty file take, with its entry in the commit, and each route to it.
_FILE_BYTES, _ROUTE_BYTES = 1300, 200
_LOSSES_TO_MERGE = 100
_encode = msgspec.json.Encoder().encode


class Tally:
    """Counts what became of records, by model or dataset."""

    def __init__(self) -> None:
        # By name, and by one of COUNTED or a reason for rejection.
        self.outcomes: dict[tuple[str, str], int] = defaultdict(int)
        self.matches: dict[tuple[str, str], int] = defaultdict(int)  # by name and redaction rule
        # The model of each record that went to a shared file. A count by name in every slice would be slow,
        # so these are not in `outcomes`, and `add` leaves them out: the file counts them when it closes.
        self.shared: list[str] = []

    def __len__(self) -> int:
        return len(self.outcomes) + len(self.matches)

    @property
    def rejected(self) -> int:
        return sum(number for (_, outcome), number in self.outcomes.items() if outcome not in COUNTED)

    def add(self, other: "Tally") -> None:
        for own, others in ((self.outcomes, other.outcomes), (self.matches, other.matches)):
            for key, number in others.items():
                own[key] += number

    def record_in(self, commit: Commit, members: Iterable[Member]) -> None:
        """Add the counts to a commit, sorted by name, with the records of its shared files' members."""
        shared: dict[str, int] = defaultdict(int)
        for member in members:
            shared[member.name] += member.records
        names = sorted({*shared, *(name for name, _ in (*self.outcomes, *self.matches))})
        counts = {name: commit.counts.add(name=name, written=shared[name]) for name in names}
        for (name, outcome), number in self.outcomes.items():
            if outcome in COUNTED:
                setattr(counts[name], outcome, number)
            else:
                counts[name].rejected[outcome] = number
        for (name, rule), number in self.matches.items():
            counts[name].redacted[rule] = number


class OpenFile:
    """A file that is still being filled, in memory."""

    __slots__ = (
        "_codec",
        "_compressor",
        "_data",
        "_max_ms",
        "_min_ms",
        "_notes",
        "_records",
        "_route",
        "_rows",
        "_suffix",
        "lowest_offset",
        "memory",
        "size",
    )

    def __init__(self, route: Route, suffix: str, codec: Codec | None) -> None:
        self._route, self._suffix, self._codec = route, suffix, codec
        self._data = io.BytesIO()
        self._compressor: Compressor | None = None
        self._notes: NoteWriter | None = None
        self._records = self._rows = self.size = 0
        self.memory = _FILE_BYTES
        self.lowest_offset, self._min_ms, self._max_ms = 2**63 - 1, 2**63 - 1, -(2**63)

    def add(self, run: Run, compress_from: int) -> None:
        """Append a run. With many models this is called for nearly every record, so it calls little else."""
        if run.notes:
            self._add_notes(run)
        count, times, codec = len(run.parts), run.times, self._codec
        self._records += count + run.extra_records
        self._rows += count + run.extra_rows
        if run.first_offset < self.lowest_offset:
            self.lowest_offset = run.first_offset
        if count > 1:
            times = sorted(times)
        if times[0] < self._min_ms:
            self._min_ms = times[0]
        if times[-1] > self._max_ms:
            self._max_ms = times[-1]
        data = b"".join(run.parts)
        size = self.size + len(data)
        # Thousands of files can be open. Only one that outweighs a compressor gets its own.
        if codec and (self._compressor or size >= codec.state_bytes or size >= compress_from):
            size = self._compress(codec, data)
        else:
            self._data.write(data)
        self.memory += size - self.size
        self.size = size

    def _add_notes(self, run: Run) -> None:
        notes = self._notes = self._notes or NoteWriter()
        before = len(notes.text)
        for line, lines, note in run.notes:
            notes.add(self._rows + line, lines, note)
        self.memory += len(notes.text) - before

    def _compress(self, codec: Codec, data: bytes) -> int:
        """Append the data compressed, after doing the same to all before it, and return the new size."""
        if not self._compressor:
            self._compressor = codec.start()
            self.memory += codec.state_bytes
            plain, self._data = self._data, io.BytesIO()
            self._data.write(self._compressor.compress(plain.getvalue()))
        compress_into(self._data, self._compressor, data)
        return self._data.tell()

    def close(self, stem: str) -> tuple[File, bytes]:
        if self._compressor:
            self._data.write(self._compressor.flush())
            self._compressor = None
        elif self._codec:
            self._data = io.BytesIO(self._codec.compress(self._data.getvalue()))
        content = self._data.getvalue()
        kind, name, _, split = self._route
        return File(
            path=stem + self._suffix + (self._codec.suffix if self._codec else ""),
            kind=kind,
            name="" if kind == DEAD_LETTERS else name,
            split=split,
            records=self._records,
            rows=self._rows,
            bytes=len(content),
            sha256=hashlib.sha256(content).hexdigest(),
            min_time_ms=self._min_ms,
            max_time_ms=self._max_ms,
            line_notes=self._notes.close() if self._notes else "",
        ), content


class Buffer:
    def __init__(
        self, source: Source, commit: Commit, settings: Settings, waiting: Waiting | None = None
    ) -> None:
        """`commit` is filled in as records come, and is returned by `close`."""
        self.topic, self.partition = source.topic, source.partition
        self._source, self._logs, self._models = source, settings.logs, settings.models
        self.commit, self.waiting = commit, Waiting(0) if waiting is None else waiting
        commit.topic, commit.partition = source.topic, source.partition
        self.clock: Callable[[], float] = time.monotonic
        self.deadline = math.inf
        self.opened_at = time.monotonic()
        self.oldest_ms: int | None = None
        self.shares_files, self._max_bytes = settings.logs.shared_files, int(settings.logs.max_bytes)
        self._own: dict[tuple[str, str], OpenFile] = {}  # by folder and name
        self._shared: dict[str, OpenSharedFile] = {}  # by folder
        self._by_route: dict[Route, OpenFile] = {}
        self._attached: list[tuple[File, bytes]] = []  # the files that lines name
        self.records_kept = self.largest = self.file_memory = 0
        self.tally, self._fresh = Tally(), Tally()

    @property
    def memory(self) -> int:
        return self.file_memory + 400 * len(self.tally)

    @property
    def file_count(self) -> int:
        """Two members count as a file, which bounds the size of a commit's journal entry and notice."""
        shared = sum(1 + file.member_count // 2 for file in self._shared.values())
        return len(self._own) + shared + len(self._attached)

    def write(self, route: Route, run: Run) -> None:
        if self.shares_files and route.kind == LOGS.name:
            extras = [(route.name, run.extra_rows, run.extra_records)]
            mixed = MixedRun(run.first_offset, [route.name] * len(run.parts), run.parts, run.times, extras)
            return self.write_mixed(route.hour, mixed)
        self._add(route, run)
        self._fresh.outcomes[route.name, "written"] += len(run.parts) + run.extra_records

    def write_mixed(self, hour: int, run: MixedRun) -> None:
        if file := self._shared.get(folder := shared_folder(hour, self._logs.folder)):
            self.file_memory -= file.memory
        else:
            codec = CODECS[self._logs.compression]
            assert codec  # the settings have seen to that
            file = self._shared[folder] = OpenSharedFile(codec)
        file.add(run, self._max_bytes)
        self.file_memory += file.memory
        self.records_kept += len(run.parts)
        self.largest = max(self.largest, file.size)
        self._fresh.shared += run.models
        self._fresh.shared += [name for name, _, records in run.extras for _ in range(records)]

    def file_path(self, route: Route, offset: int, suffix: str) -> str:
        return self._stem(folder_of(route, self._logs.folder), offset) + suffix

    def write_file(self, route: Route, path: str, data: bytes, time_ms: int) -> None:
        file = File(path=path, kind=route.kind, name=route.name, rows=1, bytes=len(data))
        file.min_time_ms = file.max_time_ms = time_ms
        self._attached.append((file, data))
        self.file_memory += _FILE_BYTES + len(data)

    def count_pieces(self, count: int) -> None:
        self.commit.pieces += count

    def count(self, name: str, *, sampled_out: int = 0, non_finite: int = 0) -> None:
        if sampled_out:
            self._fresh.outcomes[name, "sampled_out"] += sampled_out
        if non_finite:
            self._fresh.outcomes[name, "non_finite"] += non_finite

    def count_halves(self, read: int, outcomes: Mapping[tuple[str, str], int]) -> None:
        self.commit.halves_read += read
        for key, number in outcomes.items():
            self._fresh.outcomes[key] += number

    def count_repeat(self, name: str) -> None:
        self._fresh.outcomes[name, "repeated"] += 1

    def lose(self, loss: Loss) -> None:
        for known in self.commit.lost[-_LOSSES_TO_MERGE:]:
            if (known.name, known.reason) == (loss.name, loss.reason):
                known.count += loss.count
                known.first_ms = min(known.first_ms, loss.first_ms)
                known.last_ms = max(known.last_ms, loss.last_ms)
                return
        self.commit.lost.append(loss)

    def redacted(self, name: str, matches: Mapping[str, int]) -> None:
        for rule, number in matches.items():
            self._fresh.matches[name, rule] += number

    def reject(self, records: Records, name: str, reason: Reason, detail: str, redact: bool) -> None:
        run = Run(records[0].offset)
        if not (redact or keeps_secrets(self._models, name if self.topic in self._logs.topics else "")):
            redact = any(map(holds_credential, records))
        for record, other in zip(records, reversed(records), strict=True):
            letter = DeadLetter(
                reason, detail, self.topic, self.partition, record.offset, record.timestamp, None, [], None
            )
            letter.replayed, letter.redacted = is_replayed(record.headers), redact
            letter.other_half = None if other is record else other.offset
            letter.pieces = list(getattr(record, "pieces", ()))
            if not redact:
                letter.key, letter.value = to_content(record.key), to_content(record.value)
                letter.headers = [(key, to_content(value)) for key, value in record.headers]
            run.parts.append(_encode(letter) + b"\n")
            run.times.append(min(max(record.timestamp, 0), MAX_TIME_MS))
        self._add(Route(DEAD_LETTERS, self.topic, run.times[0] // 3_600_000), run)
        self._fresh.outcomes[name, reason] += len(records)

    def expire(self, start: int, end: int) -> None:
        """Note that Kafka has deleted these offsets."""
        expired = self.commit.expired
        if expired and expired[-1].end_offset == start:
            expired[-1].end_offset = end
        else:
            expired.add(start_offset=start, end_offset=end)

    def advance(self, end: int, records: int) -> Tally:
        """Note that all before `end` has been handed over, and return the counts since the last call."""
        self.commit.end_offset = end
        self.commit.records_read += records
        fresh, self._fresh = self._fresh, Tally()
        self.tally.add(fresh)
        return fresh

    def _add(self, route: Route, run: Run) -> None:
        file = self._by_route.get(route) or self._open(route)
        self.file_memory -= file.memory
        file.add(run, self._max_bytes)
        self.file_memory += file.memory
        self.records_kept += len(run.parts)
        if file.size > self.largest:
            self.largest = file.size

    def _open(self, route: Route) -> OpenFile:
        """Return the file of a new route. Where folders have no hour, several routes lead to one file."""
        if (file := self._own.get(key := (folder_of(route, self._logs.folder), route.name))) is None:
            if route.kind == DEAD_LETTERS:
                file = OpenFile(route, ".jsonl", CODECS["gzip"])
            else:
                stream = STREAMS[route.kind]
                file = OpenFile(
                    route, stream.suffix, CODECS[self._logs.compression] if stream.holds_lines else None
                )
            self._own[key] = file
            self.file_memory += file.memory
        self._by_route[route] = file
        self.file_memory += _ROUTE_BYTES
        return file

    def close(self) -> tuple[Commit, list[bytes]]:
        """Return the commit and its files' contents. Hashing is slow, so call this off the event loop."""
        for attached, data in self._attached:
            attached.sha256 = hashlib.sha256(data).hexdigest()
        closed = [
            file.close(self._stem(folder, file.lowest_offset)) for (folder, _), file in self._own.items()
        ]
        closed += [
            file.close(self._stem(folder, file.lowest_offset)) for folder, file in self._shared.items()
        ]
        closed += self._attached
        commit = self.commit
        self.tally.record_in(commit, (member for file, _ in closed for member in file.members))
        commit.files.extend(file for file, _ in closed)
        return commit, [content for _, content in closed]

    def _stem(self, folder: str, offset: int) -> str:
        """Name a file by its lowest offset, which is unique because each record goes to one file only."""
        truncations = self.commit.truncations if offset < self.commit.reused_until else 0
        return f"{folder}/{self._source.file_stem(offset, truncations)}"
