"""Sends dead letters back to their topic, each at most once unless asked.

Before it sends, a run claims its letters in `_replays/<topic>/dt=<date>/<file>/<n>`, so the second of two
simultaneous runs stops. It then lists those that Kafka took in `<n>.done`. Both files are JSON with `run` and
`offsets`. The dead-letter files are never changed.
"""

import asyncio
import uuid
from collections import Counter
from collections.abc import Collection, Container, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from enum import StrEnum
from typing import cast

import msgspec
from aiokafka import TopicPartition

from inferlog.agents.record import KafkaRecord, PlainRecord
from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.kafka.connection import connected_consumer
from inferlog.pipeline.kafka.offsets import offset_ranges
from inferlog.pipeline.kafka.protocol import ClientInternals
from inferlog.pipeline.kafka.send import Message, Upload
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.layout import file_origin, topic_id_path
from inferlog.pipeline.store.store import Store
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.dead_letter import REPLAY_HEADER, DeadLetter, from_content
from inferlog.schemas.inflate import decompressed
from inferlog.schemas.messages.pieces import contents_of, without_contents

_FETCH_SECONDS = 60


class _Entry(msgspec.Struct):
    run: str
    offsets: list[int]


class Ledger:
    """Records which letters of one dead-letter file have been replayed.

    A run claims its offsets in `_replays/<file>/<n>` before it sends, and lists those that Kafka took in
    `<n>.done` afterwards. A claim is created only if absent, so of two runs at once only one sends.
    """

    def __init__(self, store: Store, letters_path: str) -> None:
        self._store, self._run = store, uuid.uuid4().hex
        self._folder = "_replays/" + letters_path.partition("/")[2]
        self._next = 0
        self.sent: set[int] = set()
        self.unsure: set[int] = set()  # claimed by a run that did not finish
        while claim := self._read(str(self._next)):
            if done := self._read(f"{self._next}.done"):
                self.sent.update(done.offsets)
            else:
                self.unsure.update(claim.offsets)
            self._next += 1

    def claim(self, offsets: list[int]) -> None:
        """Record that this run will send these offsets, or raise Stop if another run came first."""
        if not self._store.claim(f"{self._folder}/{self._next}", self._entry(offsets)):
            raise Stop("another replay is at work on this store; run this one when it has ended")

    def finish(self, sent: list[int]) -> None:
        self._store.write(f"{self._folder}/{self._next}.done", self._entry(sent))

    def _entry(self, offsets: list[int]) -> bytes:
        return msgspec.json.encode(_Entry(self._run, offsets))

    def _read(self, name: str) -> _Entry | None:
        path = f"{self._folder}/{name}"
        data = self._store.read(path)
        try:
            return None if data is None else msgspec.json.decode(data, type=_Entry)
        except msgspec.DecodeError as error:
            raise DataError(f"{self._store.url(path)} is damaged: {error}") from None


class Outcome(StrEnum):
    SENT = "sent"
    WOULD_SEND = "would be sent"
    SENT_BEFORE = "skipped: sent before"
    TOMBSTONE = "skipped: no value to send"
    RETURNED = "skipped: rejected again after a replay; --again sends these"
    UNSURE = "not sent: a replay that was cut off may have sent them; --again sends these"
    GONE = "not sent: redacted, and no longer in Kafka"
    TOO_LARGE = "not sent: too large for the topic"

    @property
    def failed(self) -> bool:
        return self.startswith("not sent")


@dataclass
class LetterFilter:
    reasons: Collection[str]
    times: range
    again: bool


class Replay:
    """One run of `inferlog replay`. Afterwards, `outcomes` counts what became of the letters."""

    def __init__(self, settings: Settings, store: Store, selection: LetterFilter) -> None:
        self._settings, self._store, self._selection = settings, store, selection
        self.outcomes: Counter[tuple[str, str, Outcome]] = Counter()  # by topic and reason

    async def run(self, dry_run: bool) -> None:
        catalog = Catalog(self._store)
        catalog.required_journals()
        async with AsyncExitStack() as stack:
            if not dry_run:
                self._consumer = await stack.enter_async_context(connected_consumer(self._settings, []))
            bar = stack.enter_context(progress("files"))
            paths = catalog.dead_letter_files(self._selection.times)
            for path in bar.track(paths, description="dead letters"):
                ledger = Ledger(self._store, path)
                chosen: dict[int, str] = {}
                for letter in self._selected(path):
                    if (outcome := self._reason_to_skip(letter, ledger)) or dry_run:
                        self.outcomes[letter.topic, letter.reason, outcome or Outcome.WOULD_SEND] += 1
                    else:
                        chosen[letter.offset] = letter.reason
                if chosen:
                    await self._send(path, TopicPartition(letter.topic, letter.partition), chosen, ledger)

    def _letters(self, path: str) -> Iterator[DeadLetter]:
        url = self._store.url(path)
        with self._store.open(path) as file, decompressed(file, url) as lines:
            for number, line in enumerate(lines, 1):
                try:
                    yield msgspec.json.decode(line, type=DeadLetter)
                except msgspec.DecodeError as error:
                    raise DataError(f"{url}: line {number} is not a dead letter: {error}") from None

    def _selected(self, path: str) -> Iterator[DeadLetter]:
        """Yield the letters that pass the filter. The second half of a call goes where the first goes."""
        previous, selected = None, False
        for letter in self._letters(path):
            if previous is None or letter.other_half != previous:
                selected = self._is_selected(letter)
            previous = letter.offset
            if selected:
                yield letter

    def _is_selected(self, letter: DeadLetter) -> bool:
        reasons = self._selection.reasons
        in_time = max(letter.timestamp_ms, 0) in self._selection.times
        return in_time and (not reasons or letter.reason in reasons)

    def _reason_to_skip(self, letter: DeadLetter, ledger: Ledger) -> Outcome | None:
        if letter.offset in ledger.sent:
            return Outcome.SENT_BEFORE
        # On a compacted topic it would delete the key.
        if letter.value is None and not letter.redacted and letter.other_half is None:
            return Outcome.TOMBSTONE
        if self._selection.again:
            return None
        if letter.offset in ledger.unsure:
            return Outcome.UNSURE
        return Outcome.RETURNED if letter.replayed else None

    async def _send(self, path: str, key: TopicPartition, reasons: dict[int, str], ledger: Ledger) -> None:
        topic = (await ClientInternals(self._consumer).topics([key.topic]))[key.topic]
        if topic.problem:
            raise SetupError(f"the topic {key.topic} {topic.problem} at {self._settings.broker}")
        stream = (file_origin(path) or ("",))[0]
        same_topic = (self._store.read(topic_id_path(stream)) or b"").strip().decode() == topic.id
        held = (await offset_ranges(self._consumer, [key.topic])).get(key, ()) if same_topic else ()
        outcomes = dict.fromkeys(reasons, Outcome.SENT)
        with Upload(self._settings, key.topic, any(one.pieces for one in self._letters(path))) as upload:
            ledger.claim(list(reasons))  # only now that the producer is connected
            for letter in self._letters(path):
                if letter.offset not in reasons:
                    continue
                if not letter.redacted:
                    record_key, value = from_content(letter.key), from_content(letter.value)
                    headers = [(name, from_content(content)) for name, content in letter.headers]
                elif record := await self._whole(key, letter, held):
                    record_key, value, headers = record.key, record.value, list(record.headers)
                else:
                    outcomes[letter.offset] = Outcome.GONE
                    continue
                if value is None and letter.other_half is None:
                    outcomes[letter.offset] = Outcome.TOMBSTONE
                    continue
                headers.append((REPLAY_HEADER, f"{key.partition}/{letter.offset}".encode()))
                # The old timestamp, because it is the time of an event that has no time_ms.
                name, time_ms = str(letter.offset), letter.timestamp_ms
                upload.put(Message(name, value or b"", record_key, key.partition, time_ms, headers))
        outcomes |= dict.fromkeys(map(int, upload.too_large), Outcome.TOO_LARGE)
        ledger.finish([offset for offset, outcome in outcomes.items() if outcome is Outcome.SENT])
        self.outcomes.update((key.topic, reasons[offset], outcome) for offset, outcome in outcomes.items())

    async def _whole(
        self, key: TopicPartition, letter: DeadLetter, held: Container[int]
    ) -> KafkaRecord | None:
        """Return a letter's record from Kafka, which holds these offsets, or None if it has been removed."""
        offsets = *letter.pieces, letter.offset
        *pieces, record = [await self._fetch(key, at) if at in held else None for at in offsets]
        if record is None or record.timestamp != letter.timestamp_ms:
            return None
        if not (pieces and (contents := contents_of(record.headers))):
            return record
        value = contents.joined([piece.value for piece in pieces if piece])
        return PlainRecord(0, 0, value, record.key, without_contents(record.headers)) if value else None

    async def _fetch(self, key: TopicPartition, offset: int) -> KafkaRecord | None:
        consumer = self._consumer
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                if consumer.assignment() != {key}:
                    consumer.assign([key])
                    consumer.seek(key, offset)
                elif not 0 <= offset - await consumer.position(key) < 1000:  # else it is fetched already
                    consumer.seek(key, offset)
                while await consumer.position(key) <= offset:
                    for record in (await consumer.getmany(timeout_ms=500, max_records=1)).get(key, ()):
                        if record.offset == offset:
                            return cast(KafkaRecord, record)
        except TimeoutError:
            raise Stop(f"Kafka did not hand over offset {offset} of {key.topic}/{key.partition}") from None
        return None
