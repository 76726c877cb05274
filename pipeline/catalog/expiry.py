"""The record of what `inferlog expire` has deleted, so that no reader takes those files for lost.

The record is one JSON object. Each change claims the next number in `_rewrites/expiry/`, and the highest
number counts.
"""

import re
import threading
from collections.abc import Callable, Iterable

import msgspec

from inferlog.pipeline.catalog.rewrites import REWRITES
from inferlog.pipeline.store.layout import folder_day
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.streams import DEAD_LETTERS, LABELS, LOGS
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.calls.times import DAY_MS, MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.journal.members import member_file

EXPIRY = f"{REWRITES}/expiry"
EXPIRING_FOLDERS = (LOGS.name, LABELS.name, DEAD_LETTERS, FILES)
FORMAT_VERSION = 1


def first_kept_day(keep_days: int, now: float) -> int:
    """Return the first of `keep_days` days that end with today, in UTC, as a number of days since 1970."""
    return max(int(now * 1000) // DAY_MS - keep_days + 1, 0)


def last_day(file: File) -> int:
    """Return the day of the latest thing in a file.

    A label is filed under the day on which it arrived, and that counts too: whatever time a label gives
    itself, it may be of any call that was made before it arrived.
    """
    day, filed = file.max_time_ms // DAY_MS, folder_day(file.path)
    if filed is None:
        return day
    if file.max_time_ms == MAX_TIME_MS:  # `mend` has adopted it, without its times
        return filed
    return max(day, filed)


class Rule(msgspec.Struct):
    """The files that were committed when `expire` ran, and that hold nothing from `first_day` on."""

    model: str | None  # None for all models, and for dead letters, which have none
    first_day: int  # since 1970
    segments: dict[str, int]  # the length of each journal

    def applies_to(self, file: File) -> bool:
        return file.kind in EXPIRING_FOLDERS and self.model in (None, file.name)

    def covers(self, journal: str, segment: int, file: File) -> bool:
        is_committed = segment < self.segments.get(journal, 0)
        return is_committed and self.applies_to(file) and last_day(file) < self.first_day

    def includes(self, other: "Rule") -> bool:
        """Return whether this rule covers every file that the other does."""
        is_later = all(self.segments.get(journal, 0) >= end for journal, end in other.segments.items())
        return is_later and self.model in (None, other.model) and self.first_day >= other.first_day


def members_covered(rules: Iterable[Rule], journal: str, segment: int, file: File) -> list[File]:
    """Return the members of a shared file that any of the rules covers."""
    by_model: dict[str | None, list[Rule]] = {None: []}
    for rule in rules:
        if segment < rule.segments.get(journal, 0) and file.min_time_ms // DAY_MS < rule.first_day:
            by_model.setdefault(rule.model, []).append(rule)
    members = [member_file(file, one) for one in file.members if by_model[None] or one.name in by_model]
    return [
        member
        for member in members
        if any(
            rule.covers(journal, segment, member) for rule in by_model[None] + by_model.get(member.name, [])
        )
    ]


class Record(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    rules: list[Rule] = []
    unfinished: list[str] = []  # folders that may still hold expired files, or old versions of them

    def begin(self, rule: Rule, folders: set[str]) -> "Record":
        """Return the record with a new rule, and with the folders that it is about to delete from."""
        rules = self.rules
        if not any(one.includes(rule) for one in rules):
            rules = [*(one for one in rules if not rule.includes(one)), rule]
        return Record(rules=rules, unfinished=sorted({*self.unfinished, *folders}))

    def finish(self, folders: set[str]) -> "Record":
        return Record(rules=self.rules, unfinished=sorted(set(self.unfinished) - folders))


class Expiry:
    """A store's record of expired files, read at first use and again on `refresh`. Every method blocks."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.RLock()
        self._record: Record | None = None
        self._numbers: list[int] = []

    @property
    def record(self) -> Record:
        with self._lock:
            return self._record or self.refresh()

    def refresh(self) -> Record:
        with self._lock:
            names = (re.fullmatch(rf"{EXPIRY}/([0-9]+)\.json", path) for path in self._store.files(EXPIRY))
            numbers = sorted(int(found[1]) for found in names if found)
            if self._record is None or numbers != self._numbers:
                record = self._read(numbers[-1]) if numbers else Record()
                if record is None:  # a later one has just replaced it
                    return self.refresh()
                self._record, self._numbers = record, numbers
            return self._record

    def covers(self, journal: str, segment: int, file: File) -> bool:
        """Return whether a file that this segment of a journal names has expired."""
        return any(rule.covers(journal, segment, file) for rule in self.record.rules)

    def members_covered(self, journal: str, segment: int, file: File) -> list[File]:
        """Return the members of a shared file that have expired."""
        return members_covered(self.record.rules, journal, segment, file)

    def first_day(self, model: str | None) -> int:
        """Return the day since 1970 before which a model's data has expired, or with None all models'."""
        return max((rule.first_day for rule in self.record.rules if rule.model in (None, model)), default=0)

    def update(self, change: Callable[[Record], Record]) -> None:
        """Store a change, which is tried again until the latest record has it, as others may write too."""
        while (changed := change(record := self.refresh())) != record:
            self._store.claim(self._path(max(self._numbers, default=-1) + 1), msgspec.json.encode(changed))
        # The one before the latest stays, for a listing that ran while the latest was written.
        self._store.each(self._store.delete, map(self._path, self._numbers[:-2]))

    def _path(self, number: int) -> str:
        return f"{EXPIRY}/{number}.json"

    def _read(self, number: int) -> Record | None:
        url, data = self._store.url(self._path(number)), self._store.read(self._path(number))
        try:
            record = None if data is None else msgspec.json.decode(data, type=Record)
        except msgspec.DecodeError as error:
            raise DataError(f"{url} is damaged: {error}. Delete it, and run `expire` again.") from None
        if record and record.format_version != FORMAT_VERSION:
            raise DataError(f"{url} was written by a later release")
        return record
