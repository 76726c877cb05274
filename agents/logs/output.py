"""Collects what the logs agent makes of one slice of records, and hands it to the sink in a few calls."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from inferlog.agents.contract import KafkaRecord, Route, Run, Sink, explain
from inferlog.agents.logs.credentials.masking import LABEL, Masker
from inferlog.agents.logs.credentials.screening import may_hold_credential, suspects
from inferlog.agents.logs.files import KeptFile
from inferlog.agents.logs.layouts.lines import Lines
from inferlog.agents.logs.models import Models
from inferlog.agents.logs.simple_events import Written
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.times import HOUR_MS
from inferlog.schemas.files.line_notes import Note
from inferlog.schemas.messages.event import model_named_in
from inferlog.schemas.messages.wrapping import INTAKE_HEADER

_FEW_RUNS = 8


@functools.lru_cache(maxsize=2**14)
def _route(key: tuple[str, int]) -> Route:
    return Route("logs", *key)


class Output:
    def __init__(self, sink: Sink, redacts_letters: bool) -> None:
        self.sink, self._redacts_letters = sink, redacts_letters
        self.taken = self.halves_read = self.pieces = 0  # records
        self.size = 0  # bytes that may be far more than their records had
        self.runs: dict[tuple[str, int], Run] = {}
        # All by model.
        self.sampled_out: dict[str, int] = defaultdict(int)  # events
        self.halves: dict[tuple[str, str], int] = defaultdict(int)  # also by how they ended
        self.matches: dict[str, list[str]] = defaultdict(list)  # the label of a redaction rule for each

    def add(
        self,
        model: str,
        time_ms: int,
        offset: int,
        text: bytes,
        notes: Sequence[Note | None] | None = None,
        halves: int = 0,
        rows: int = 1,
    ) -> None:
        """Add a call's text, which has `rows` lines. `halves` is 0 for an event, and else 1 or 2."""
        run = self.runs.get(key := (model, time_ms // HOUR_MS))
        if run is None:
            run = self.runs[key] = Run(offset)
        if notes:
            line = len(run.parts) + run.extra_rows
            for note, alike in itertools.groupby(notes):
                count = len(list(alike))
                if note:
                    run.notes.append((line, count, note))
                line += count
        run.parts.append(text)
        run.times.append(time_ms)
        run.extra_rows += rows - 1
        if halves:
            self.halves[model, "paired" if halves > 1 else "unpaired"] += halves
            run.extra_records += halves - 1
            run.first_offset = min(offset, run.first_offset)

    def add_events(self, records: Sequence[KafkaRecord], written: Written) -> None:
        """Do what `add` does for each of these records, which are all simple events."""
        lines, events, matches = written.lines, written.events, written.matches
        names, times = [event.model for event in events], [event.time_ms for event in events]
        if names.count(names[0]) == len(names) and min(times) // HOUR_MS == max(times) // HOUR_MS:
            only = self.runs.setdefault((names[0], times[0] // HOUR_MS), Run(records[0].offset))
            only.parts += lines
            only.times += times
            if matches:
                self.matches[names[0]] += itertools.chain.from_iterable(matches)
            return
        for name, labels in zip(names, matches, strict=False):
            self.matches[name] += labels
        runs = self.runs
        for record, name, time_ms, line in zip(records, names, times, lines, strict=True):
            if (run := runs.get(key := (name, time_ms // HOUR_MS))) is None:
                runs[key] = Run(record.offset, [line], [time_ms])
            else:
                run.parts.append(line)
                run.times.append(time_ms)

    def add_pair(self, model: str, time_ms: int, offset: int, line: bytes) -> None:
        """Do what `add` does for the one line of a call that has both its halves."""
        if (run := self.runs.get(key := (model, time_ms // HOUR_MS))) is None:
            run = self.runs[key] = Run(offset)
        elif offset < run.first_offset:
            run.first_offset = offset
        run.parts.append(line)
        run.times.append(time_ms)
        run.extra_records += 1
        self.size += len(line)  # its response may have been compressed
        self.halves[model, "paired"] += 2

    def add_call(
        self,
        call: Call,
        lines: Lines,
        matches: list[str] | None,
        records: Sequence[KafkaRecord],
        non_finite: int,
    ) -> None:
        """Add any call's lines, and count its rules' matches and the values that became null."""
        halves = len(records) * call.is_captured
        self.add(call.model, call.time_ms, records[0].offset, lines.text, lines.notes, halves, lines.size)
        self.size += len(lines.text)
        if matches is not None:
            self.matches[call.model] += matches
        if non_finite := non_finite + call.request.non_finite + call.outputs.non_finite:
            self.sink.count(call.model, non_finite=non_finite)

    def add_files(self, files: Sequence[KeptFile], time_ms: int) -> None:
        for route, path, data in files:
            self.sink.write_file(route, path, data, time_ms)
            self.size += len(data)

    def sample_out(self, model: str, halves: int = 0) -> None:
        if halves:
            self.halves[model, "sampled_out"] += halves
        else:
            self.sampled_out[model] += 1

    def reject(self, records: Sequence[KafkaRecord], model: str, error: Exception) -> None:
        """Make dead letters of an event, or of the halves of one call."""
        reason, detail = explain(error, "bad_event")
        if not model and (origin := dict(records[0].headers).get(INTAKE_HEADER)):
            detail = f"an intake could not read {origin[:600].decode(errors='replace')}"
        model = model or model_named_in(records[0].value)
        self.sink.reject(records, model, reason, detail, self._redacts_letters)
        self.size += sum(len(record.value or b"") for record in records)

    def mask_credentials(self, models: Models) -> None:
        """Mask the finished lines, which covers every layout and fast path."""
        # With many models a run has a line or two, and a search of each would cost more than its lines did.
        lines = itertools.chain.from_iterable(run.parts for run in self.runs.values())
        if len(self.runs) > _FEW_RUNS and not may_hold_credential(b"\n".join(lines)):
            return
        for (name, _), run in self.runs.items():
            if masker := models[name].line_masker:
                for index in suspects(run.parts):
                    self._mask(masker, name, run.parts, index)

    def _mask(self, masker: Masker, name: str, parts: list[bytes], index: int) -> None:
        parts[index], count = masker.masked_lines(parts[index])
        if count:
            self.matches[name] += [LABEL] * count

    def _calls_by_model(self) -> Counter[str]:
        calls: Counter[str] = Counter()
        for (model, _), run in self.runs.items():
            calls[model] += len(run.parts)
        return calls

    def hand_over(self, models: Models) -> None:
        write = self.sink.write
        for key, run in self.runs.items():
            write(_route(key), run)
        calls = self._calls_by_model() if self.matches else {}
        for model, count in self.sampled_out.items():
            self.sink.count(model, sampled_out=count)
        for model, labels in self.matches.items():
            self.sink.redacted(model, models.count_matches(model, calls[model], labels))
        if self.pieces:
            self.sink.count_pieces(self.pieces)
        if self.halves_read or self.halves:
            self.sink.count_halves(self.halves_read, self.halves)
