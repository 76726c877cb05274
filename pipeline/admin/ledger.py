"""Which letters of one dead-letter file have been replayed.

A run claims its offsets in `_replays/<file>/<n>` before it sends, and lists those that Kafka took in
`<n>.done` afterwards. A claim is created only if absent, so of two runs at once only one sends.
"""

import uuid

import msgspec

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.store.store import Store
from inferlog.schemas.errors import DataError


class _Entry(msgspec.Struct):
    run: str
    offsets: list[int]


class Ledger:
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
