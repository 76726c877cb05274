"""The journal of erasures, which are the only changes to published files.

Rewrite N stages its files, takes `_rewrites/N.json` if that is free, replaces the files in place, and writes
`N.done`. It holds checksums and counts, and nothing of what was erased. The run of `erase` around it writes
`<attempt>.begun` before its first change, and `<attempt>.ended` once tables and old versions are clean too.
"""

import threading
import uuid
from collections.abc import Callable
from typing import TypeVar

import msgspec

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.store.store import Store
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File

REWRITES = "_rewrites"
FORMAT_VERSION = 1
R = TypeVar("R")


def is_deleted(file: File) -> bool:
    """Return whether an erasure has deleted the file. Files of lines or records stay, even when empty."""
    return file.kind == FILES and not file.rows


class Content(msgspec.Struct):
    bytes: int
    sha256: str
    rows: int
    line_notes: str = ""

    @classmethod
    def of(cls, file: File) -> "Content":
        return cls(file.bytes, file.sha256, file.rows, file.line_notes)

    def applied_to(self, file: File) -> File:
        """Return a copy of the file with this content. `records` stays: it counts what Kafka gave."""
        copy = File()
        copy.CopyFrom(file)
        copy.bytes, copy.sha256, copy.rows = self.bytes, self.sha256, self.rows
        copy.line_notes = self.line_notes
        return copy


class Replacement(msgspec.Struct):
    path: str
    kind: str
    name: str
    min_time_ms: int
    max_time_ms: int
    staged_path: str
    old: Content
    new: Content
    erased_rows: int

    def file(self) -> File:
        file = File(path=self.path, kind=self.kind, name=self.name)
        file.min_time_ms, file.max_time_ms = self.min_time_ms, self.max_time_ms
        return self.new.applied_to(file)


class Rewrite(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    attempt_id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    committed_ms: int = 0
    field: str = ""  # that was searched
    files: list[Replacement] = []
    # Rows whose log file has expired, so that only a table has them: by model and file, each line and row.
    table_rows: dict[str, dict[str, list[tuple[int, int]]]] = {}


class Rewrites:
    """A store's erasures, read at first use and again on `refresh`. Every method blocks."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.RLock()
        self._all: list[Rewrite] = []
        self._done: int | None = None
        self._latest: dict[str, tuple[int, Replacement]] = {}
        self._attempts: dict[str, bool] = {}

    def refresh(self) -> None:
        with self._lock:
            listed = self._store.files(REWRITES)
            while f"{REWRITES}/{len(self._all)}.json" in listed:
                rewrite = self._read(len(self._all))
                self._latest |= {file.path: (len(self._all), file) for file in rewrite.files}
                self._all.append(rewrite)
            begun = (path.removesuffix(".begun") for path in listed if path.endswith(".begun"))
            self._attempts = {path.rpartition("/")[2]: f"{path}.ended" in listed for path in begun}
            count = len(self._all)
            self._done = count - (count > 0 and f"{REWRITES}/{count - 1}.done" not in listed)

    @property
    def done(self) -> list[Rewrite]:
        with self._lock:
            if self._done is None:
                self.refresh()
            return self._all[: self._done]

    @property
    def pending(self) -> Rewrite | None:
        """The erasure that is committed but not finished, if any. Only the last one can be."""
        with self._lock:
            return self._all[-1] if len(self.done) < len(self._all) else None

    @property
    def attempts(self) -> dict[str, bool]:
        """Whether each run of `erase` that has begun to change the store has ended, by its id."""
        with self._lock:
            if self._done is None:
                self.refresh()
            return self._attempts

    @property
    def unfinished(self) -> bool:
        """Whether an erasure is running or was cut off, at any step."""
        return self.pending is not None or not all(self.attempts.values())

    def marker_path(self, attempt_id: str, has_ended: bool = False) -> str:
        return f"{REWRITES}/{attempt_id}.{'ended' if has_ended else 'begun'}"

    def versions(self, file: File) -> list[File]:
        """Return what the file may hold now: its newest content and, during a rewrite, the one before."""
        with self._lock:
            if self._done is None:
                self.refresh()
            if file.path not in self._latest:
                return [file]
            number, found = self._latest[file.path]
            contents = [found.new, found.old] if number == self._done else [found.new]
        return [content.applied_to(file) for content in contents]

    def either(self, file: File, attempt: Callable[[File], R | None]) -> R | None:
        """Return the first result of `attempt` on a version of the file, also looking for new erasures."""
        tried = self.versions(file)
        for version in tried:
            if (result := attempt(version)) is not None:
                return result
        self.refresh()
        if (versions := self.versions(file)) == tried and len(tried) == 1:
            return None
        # The older first, so that a replacement between the two attempts can't slip past both.
        return next((result for one in reversed(versions) if (result := attempt(one)) is not None), None)

    def staging_path(self, rewrite: Rewrite, number: int) -> str:
        return f"{REWRITES}/staged/{number}-{rewrite.attempt_id}-{uuid.uuid4().hex}"

    def commit(self, rewrite: Rewrite, number: int) -> None:
        if not self._store.claim(f"{REWRITES}/{number}.json", msgspec.json.encode(rewrite)):
            self._store.each(self._store.delete, [file.staged_path for file in rewrite.files])
            raise Stop("another erasure came first, so nothing was erased; run this one again")
        self.finish()

    def finish(self) -> None:
        """Replace the files of a pending rewrite, and delete what was staged for numbers that are taken."""
        self.refresh()
        store = self._store
        if rewrite := self.pending:
            store.each(self._replace, rewrite.files)
            store.write(f"{REWRITES}/{len(self.done)}.done", b"")
            self.refresh()
        staged = {
            path: path.rpartition("/")[2].partition("-")[0] for path in store.files(f"{REWRITES}/staged")
        }
        taken = len(self.done)
        store.each(store.delete, [path for path, n in staged.items() if n.isdecimal() and int(n) < taken])

    def _replace(self, file: Replacement) -> None:
        if is_deleted(file.file()):
            return self._store.delete(file.path)
        data = self._store.read(file.staged_path)
        if data is not None:
            self._store.replace(file.path, data, file.staged_path)
        elif self._store.size(file.path) not in (None, file.new.bytes):
            raise Stop(f"{self._store.url(file.staged_path)} is gone, so {file.path} can't be replaced")

    def _read(self, number: int) -> Rewrite:
        path = f"{REWRITES}/{number}.json"
        try:
            rewrite = msgspec.json.decode(self._store.read(path) or b"", type=Rewrite)
        except msgspec.DecodeError as error:
            raise DataError(f"{self._store.url(path)} is damaged: {error}") from None
        if rewrite.format_version != FORMAT_VERSION:
            raise DataError(f"{self._store.url(path)} was written by a later release")
        return rewrite
