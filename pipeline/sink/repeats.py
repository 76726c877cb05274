"""Tells the records that a partition has read before, so that what is sent twice is stored once.

Our own senders stamp their records, and a commit holds each one's highest number. Of other senders' halves
and CloudEvents, a hash is kept for `logs.pair_timeout`. The next owner fetches those records again for it.
"""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from inferlog.agents.record import KafkaRecord
from inferlog.client.stamps import ID_END, LOSSES, NUMBER_END, ONCE, STAMP, WELL_FORMED, stamp_header
from inferlog.schemas.files.dead_letter import REPLAY_HEADER
from inferlog.schemas.journal.commit_pb2 import Commit
from inferlog.schemas.messages.half import is_half
from inferlog.schemas.messages.pieces import PIECE

MAX_RECENT = 200_000
_RECENT_BYTES = 100  # for each hash
_GROUP_SIZE, _GROUPS_PER_TIMEOUT = 4096, 16
# A sender is forgotten once it has been idle for so many minutes and there are more than so many senders.
_SENDER_LIMITS = ((7 * 24 * 60, 0), (60, 256), (0, 20_000))
_are_usual, _name = frozenset({REPLAY_HEADER, LOSSES, ONCE}).isdisjoint, itemgetter(0)


class Scan(NamedTuple):
    """What remembering the first `size` records of a slice would add."""

    size: int
    stamps: dict[bytes, bytes]  # the latest, by sender
    hashes: dict[int, KafkaRecord]


@dataclass
class _Group:
    """Hashes that are forgotten together."""

    offset: int
    first_ms: int
    last_ms: int
    hashes: list[int] = field(default_factory=list)


class Repeats:
    def __init__(self, last: Commit, timeout_ms: int) -> None:
        self._timeout_ms = timeout_ms
        # Both by sender. The stamps are in order, the longest idle first.
        self._stamps: dict[bytes, bytes] = {}
        self._minutes: dict[bytes, int] = {}
        for one in last.senders:
            self._note_stamp(stamp_header(one.id, one.number, one.source_ms)[1], one.seen_minute * 60_000)
        self._recent: set[int] = set()
        self._groups: deque[_Group] = deque()
        # The records from here to the last commit's end are still to be fetched again.
        self._wanted = range(last.end_offset - last.recent_offsets, last.end_offset)

    @property
    def memory(self) -> int:
        return len(self._recent) * _RECENT_BYTES

    @property
    def first_wanted(self) -> int | None:
        return self._wanted.start if self._wanted else None

    def scan(self, records: Sequence[KafkaRecord]) -> Scan:
        """Look at records up to the first that is a repeat or a notice of losses. This changes nothing."""
        known, recent = self._stamps, self._recent
        stamps: dict[bytes, bytes] = {}
        hashes: dict[int, KafkaRecord] = {}
        sender = last = past_sender = b""
        for count, record in enumerate(records):
            if not (headers := record.headers):
                continue
            # The usual record ends with the next stamp of the same sender as the record before it.
            name, stamp = headers[-1]
            if (
                name == STAMP
                and stamp
                and last < stamp < past_sender
                and len(stamp) == NUMBER_END
                and (len(headers) == 1 or (headers[0] != PIECE and _are_usual(map(_name, headers))))
            ):
                stamps[sender] = last = stamp
                continue
            past_sender = b""
            if REPLAY_HEADER in (named := dict(headers)):
                continue
            if stamp := named.get(STAMP):
                latest = stamps.get(sender := stamp[:ID_END]) or known.get(sender, b"")
                if len(stamp) > NUMBER_END:
                    if _was_copied(stamp, latest):
                        return Scan(count, stamps, hashes)
                    stamp = stamp[:NUMBER_END] + max(stamp[NUMBER_END:], latest[NUMBER_END:], key=_by_value)
                elif stamp <= latest:
                    return Scan(count, stamps, hashes)
            if LOSSES in named:
                return Scan(count, stamps, hashes)
            if (not stamp or ONCE in named) and (identity := _identity(record, named)) is not None:
                if identity in recent or identity in hashes:
                    return Scan(count, stamps, hashes)
                if headers[0] != PIECE:
                    hashes[identity] = record
            if stamp and headers[0] != PIECE:  # a piece has the marks of its record, which is to come
                stamps[sender] = last = stamp
                past_sender = sender + b"\xff" if len(stamp) == NUMBER_END else b""
        return Scan(len(records), stamps, hashes)

    def remember(self, scan: Scan, time_ms: int) -> None:
        """Note that the scanned records have been taken. `time_ms` is the timestamp of the last."""
        for stamp in scan.stamps.values():
            self._note_stamp(stamp, time_ms)
        for identity, record in scan.hashes.items():
            self._note_hash(identity, record)
        self.advance(time_ms)

    def is_new_notice(self, record: KafkaRecord) -> bool:
        """Take the record at which a scan stopped. Return True if it tells of losses for the first time."""
        named = dict(record.headers)
        stamp = named.get(STAMP) or b""
        if is_later := len(stamp) == NUMBER_END and stamp > self._stamps.get(stamp[:ID_END], b""):
            self._note_stamp(stamp, record.timestamp)
        return LOSSES in named and (is_later or not stamp)

    def advance(self, time_ms: int) -> None:
        """Forget the hashes that are older than the time-out, by the partition's clock."""
        oldest_ms = min(time_ms, _now_ms()) - self._timeout_ms
        while self._groups and (self._groups[0].last_ms < oldest_ms or len(self._recent) > MAX_RECENT):
            self.forget_oldest()

    def forget_oldest(self) -> None:
        self._recent.difference_update(self._groups.popleft().hashes)

    def restore(self, records: Iterable[KafkaRecord], end: int = 0) -> None:
        """Take the hashes of records that were fetched again. Kafka has no others before offset `end`."""
        for record in records:
            if record.offset in self._wanted and PIECE not in record.headers:
                named, end = dict(record.headers), record.offset + 1
                if (STAMP not in named or ONCE in named) and (
                    identity := _identity(record, named)
                ) is not None:
                    self._note_hash(identity, record)
        self._wanted = range(max(self._wanted.start, end), self._wanted.stop)

    def go_back(self, offset: int) -> None:
        """Kafka's log was cut back to this offset. What it has lost is stored, so it stays known."""
        self._wanted = range(self._wanted.start, min(self._wanted.stop, offset))
        for group in self._groups:
            group.offset = min(group.offset, offset)

    def complete(self, commit: Commit) -> None:
        """Add what the next owner needs, and forget the senders that have been idle for long."""
        offsets = [group.offset for group in self._groups] + [*self._wanted[:1]]
        commit.recent_offsets = max(commit.end_offset - min(offsets, default=commit.end_offset), 0)
        # An intake has one sender for each of its partitions, which may come again after any time.
        ours = deque(sender for sender, stamp in self._stamps.items() if len(stamp) == NUMBER_END)
        latest = max(self._minutes.values(), default=0)
        for minutes, most in _SENDER_LIMITS:
            while len(ours) > most and self._minutes[ours[0]] <= latest - minutes:
                del self._stamps[ours[0]], self._minutes[ours.popleft()]
        for sender, stamp in self._stamps.items():
            number, source_ms = int(stamp[ID_END:NUMBER_END], 16), int(stamp[NUMBER_END:] or b"0", 16)
            minute = self._minutes[sender]
            commit.senders.add(id=int(sender, 16), number=number, seen_minute=minute, source_ms=source_ms)

    def _note_stamp(self, stamp: bytes, time_ms: int) -> None:
        if WELL_FORMED.fullmatch(stamp):
            self._stamps.pop(sender := stamp[:ID_END], None)
            self._stamps[sender] = stamp
            self._minutes[sender] = max(min(time_ms, _now_ms()), 0) // 60_000

    def _note_hash(self, identity: int, record: KafkaRecord) -> None:
        group, time_ms = self._groups[-1] if self._groups else None, record.timestamp
        if (
            group is None
            or len(group.hashes) >= _GROUP_SIZE
            or (time_ms - group.first_ms) * _GROUPS_PER_TIMEOUT > self._timeout_ms
        ):
            self._groups.append(group := _Group(record.offset, time_ms, 0))
        if time_ms > group.last_ms:
            group.last_ms = min(time_ms, _now_ms())
        group.hashes.append(identity)
        self._recent.add(identity)


def _identity(record: KafkaRecord, named: dict[str, bytes | None]) -> int | None:
    """Return a hash that only a repeat of this record has, or None for a record that may well come twice."""
    if once := named.get(ONCE):
        return hash(once)
    if is_half(record.headers):
        return hash((named.get("ce_id"), named["ce_type"], named.get("ce_call"), record.value))
    return None


def _was_copied(stamp: bytes, latest: bytes) -> bool:
    """An intake's number is an offset. One that comes again with a later time is of a log that was cut."""
    return stamp[:NUMBER_END] <= latest[:NUMBER_END] and _by_value(stamp[NUMBER_END:]) <= _by_value(
        latest[NUMBER_END:]
    )


def _by_value(digits: bytes) -> tuple[int, bytes]:
    return len(digits), digits


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
