"""What erasures leave in the store for workers: `_erasures/0.json`, `1.json`, …, which hold only hashes.

An erasure's first entry says what to look for. Later ones, from `erase` or from a worker, add the ids of
what was found, by which its labels and its resent copies are known.
"""

import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from inferlog.pipeline.admin.erasure.hashes import Finder, Hasher
from inferlog.pipeline.admin.erasure.search import FOREVER, Search
from inferlog.pipeline.admin.erasure.target import Target
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.store import Store
from inferlog.schemas.errors import DataError

ERASURES = "_erasures"
FORMAT_VERSION = 1
ANY_TIME = -1  # before every record


class Rule(msgspec.Struct, frozen=True):
    """Which records an erasure covers, apart from its values."""

    attempt_id: str
    field: str
    models: tuple[str, ...]  # as the user named them; all, if empty
    rows_from: tuple[str, ...]
    until_ms: int  # FOREVER for a block
    salt: str
    key_check: str  # empty if the hashes are only salted


class ErasedRow(NamedTuple):
    id: str
    model: str
    row: int
    batch_size: int


class Entry(msgspec.Struct, kw_only=True):
    """Every value and id in it is a hash."""

    format_version: int = FORMAT_VERSION
    rule: Rule
    values: list[str] = []
    ids: list[str] = []  # of all erased records
    calls: list[ErasedRow] = []
    namesakes: list[tuple[str, str]] = []  # the model and id of other calls, whose id is a value
    unblocks: dict[str, list[str]] = {}  # by the id of an earlier erasure, the values that it lets go
    by_worker: bool = False


class Erased:
    """One erasure: all its entries together."""

    def __init__(self, rule: Rule, hasher: Hasher) -> None:
        self.rule, self.hasher = rule, hasher
        self.values, self.ids, self.namesakes = set[str](), set[str](), set[tuple[str, str]]()
        self.calls: dict[str, frozenset[ErasedRow]] = {}
        self.kept_out: set[str] = set()  # the ids of calls that no store ever had

    def add(self, entry: Entry) -> None:
        self.values.update(entry.values)
        self.ids.update(entry.ids)
        self.namesakes.update(entry.namesakes)
        for call in entry.calls:
            self.calls[call.id] = self.calls.get(call.id, frozenset()) | {call}
        self.kept_out.update(call.id for call in entry.calls if entry.by_worker)

    def hashes_of(self, target: Target) -> list[str]:
        return sorted(map(self.hasher.hash, target.texts | (set() if target.field == "id" else target.stems)))

    def additions(self, search: Search) -> Entry | None:
        """Return an entry with what the search has found and this erasure doesn't know yet, if anything."""
        hashed = self.hasher.hash
        calls = (
            ErasedRow(hashed(id), model, row, search.batch_sizes[model, id])
            for model, id, row in search.calls
        )
        entry = Entry(
            rule=self.rule,
            ids=sorted(set(map(hashed, search.ids() | search.other_ids)) - self.ids),
            calls=sorted(call for call in calls if call not in self.calls.get(call.id, ())),
            namesakes=sorted({(model, hashed(id)) for model, id in search.namesakes} - self.namesakes),
        )
        return entry if entry.ids or entry.calls or entry.namesakes else None

    def add_calls(self, search: Search, ids: dict[str, str]) -> None:
        """Tell the search which of these ids, given by their hashes, are those of erased calls."""
        for hashed, call_id in ids.items():
            for call in self.calls.get(hashed, ()):
                search.add_call(call.model, {"id": call_id, "row": call.row, "batch_size": call.batch_size})

    def search(self, found: dict[str, str]) -> Search:
        """Return the search that `erase` made, as far as it concerns the values and ids that were found."""
        rule, values = self.rule, (text for hashed, text in found.items() if hashed in self.values)
        search = Search(Target(rule.field, values, b"", rule.rows_from), [], lambda _: None, field_seen=True)
        search.until_ms, search.was_erased = rule.until_ms, lambda id: self.hasher.hash(id) in self.ids
        search.namesakes = {(model, found[id]) for model, id in list(self.namesakes) if id in found}
        self.add_calls(search, found)
        return search


class Finders:
    """Finds the values and the ids of all erasures that share a key and a salt, in one pass."""

    def __init__(self, hasher: Hasher) -> None:
        self.hasher, self.values, self.ids = hasher, Finder(hasher), Finder(hasher)
        self._owners: dict[str, tuple[Erased, ...]] = defaultdict(tuple)

    def add(self, erased: Erased, values: list[str], ids: list[str]) -> None:
        for hashed in {*values, *ids}:
            self._owners[hashed] += () if erased in self._owners[hashed] else (erased,)
        for hashed in values:
            (self.ids if erased.rule.field == "id" else self.values).add(hashed, erased.rule.until_ms)
        for hashed in ids:
            self.ids.add(hashed, ANY_TIME)

    def owners(self, found: dict[str, str]) -> list[Erased]:
        return list(dict.fromkeys(erased for hashed in found for erased in self._owners[hashed]))


class ErasureLog:
    """The entries that have been read so far. Any thread may use it, and each method may block."""

    def __init__(self, store: Store, hmac_key: bytes) -> None:
        self._store, self._key, self._lock = store, hmac_key, threading.Lock()
        self.length = 0
        self.until_ms = ANY_TIME  # no value is looked for in a later record
        self.erasures: dict[str, Erased] = {}
        self.finders: dict[str, Finders] = {}  # by salt
        self._unreadable: list[str] = []  # the entries that were made under another key

    def refresh(self) -> None:
        """Read the new entries. That is one request if there are none."""
        count = 1
        while True:
            numbers = range(self.length, self.length + count)
            for number, data in zip(numbers, self._store.each(self._read, numbers), strict=True):
                if data is None:
                    return
                self._add(number, data)
            count = min(4 * count, 256)

    def check_key(self) -> None:
        """Raise SetupError if an erasure can't be applied, since its hashes are under another key."""
        if self._unreadable:
            raise SetupError(
                f"the erasure in {self._unreadable[0]} was made under an HMAC key, and "
                f"{'another' if self._key else 'no'} key is set here, so erased rows would come back. Set "
                "INFERLOG_HMAC_KEY or hmac_key_file to that key. docs/erasing.md says how to change the key."
            )

    def append(self, entry: Entry) -> None:
        while not self._store.claim(_path(self.length), msgspec.json.encode(entry)):
            self.refresh()
        self.refresh()

    def hasher(self) -> Hasher:
        """Return the hasher for a new erasure. It shares an earlier one's salt, so one pass finds both."""
        known = (one.hasher for one in self.finders.values() if bool(one.hasher.key_check) == bool(self._key))
        return next(known, None) or Hasher(self._key, uuid.uuid4().hex)

    def blocks(self, target: Target, models: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
        """Yield the id of each erasure that blocks any of the target's values, and the hashes of those."""
        for attempt_id, erased in self.erasures.items():
            rule = erased.rule
            is_alike = (rule.until_ms, rule.field) == (FOREVER, target.field) and models in ((), rule.models)
            if is_alike and (hashes := erased.values.intersection(erased.hashes_of(target))):
                yield attempt_id, sorted(hashes)

    def _read(self, number: int) -> bytes | None:
        return self._store.read(_path(number))

    def _add(self, number: int, data: bytes) -> None:
        url = self._store.url(_path(number))
        try:
            entry = msgspec.json.decode(data, type=Entry | None)  # an operator withdraws one with `null`
        except msgspec.DecodeError as error:
            raise DataError(f"{url} is damaged: {error}") from None
        if entry and entry.format_version != FORMAT_VERSION:
            raise DataError(f"{url} was written by a later release")
        with self._lock:
            if number == self.length:  # else another thread was quicker
                if entry:
                    self._index(entry, url)
                self.length += 1

    def _index(self, entry: Entry, url: str) -> None:
        rule = entry.rule
        finders = self.finders.get(rule.salt) or Finders(
            Hasher(self._key if rule.key_check else b"", rule.salt)
        )
        if finders.hasher.key_check != rule.key_check:
            self._unreadable.append(url)
            return
        erased = self.erasures.setdefault(rule.attempt_id, Erased(rule, finders.hasher))
        erased.add(entry)
        finders.add(erased, entry.values, [*entry.ids, *(id for _, id in entry.namesakes)])
        self.finders = self.finders | {rule.salt: finders}
        for attempt_id in entry.unblocks.keys() & self.erasures.keys():
            self.erasures[attempt_id].values.difference_update(entry.unblocks[attempt_id])
        if entry.values:
            times = (one.rule.until_ms for one in self.erasures.values() if one.values)
            self.until_ms = max(times) if entry.unblocks else max(self.until_ms, rule.until_ms)


def _path(number: int) -> str:
    return f"{ERASURES}/{number}.json"
