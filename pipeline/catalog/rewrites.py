"""The journal of changes to published files: erasures, and `expire` taking members out of shared files.

Rewrite N stages its files, takes `_rewrites/N.json` if that is free, replaces the files in place, and writes
`N.done`. It holds checksums and counts, and nothing of what was erased. The run of `erase` around it writes
`<attempt>.begun` before its first change, and `<attempt>.ended` once tables and old versions are clean too.

A rewrite by `expire` lists no files for good, since the record of expiry tells which members are gone. It
takes a number so that it and an erasure never both change a shared file from the same old content.
"""

import threading
import uuid
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.store.layout import is_shared
from inferlog.pipeline.store.store import Store
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File

REWRITES = "_rewrites"
STAGED = f"{REWRITES}/staged"
FORMAT_VERSION = 1
_BY_EXPIRE = "expire"  # begins the attempt id of such a rewrite
R = TypeVar("R")


def is_deleted(file: File) -> bool:
    """Return whether an erasure has deleted the file. Files of lines or records stay, even when empty."""
    return file.kind == FILES and not file.rows


def file_key(file: "File | Replacement") -> tuple[str, str]:
    """Return what tells a file from all others: its path and, for a member of a shared file, its model."""
    return file.path, file.name if is_shared(file.path) else ""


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


class Replacement(msgspec.Struct, omit_defaults=True):
    path: str
    kind: str
    name: str
    min_time_ms: int
    max_time_ms: int
    staged_path: str  # empty for a member, which is replaced with its shared file
    old: Content
    new: Content
    erased_rows: int
    offset: int | None = None  # of a member, after this rewrite

    def file(self) -> File:
        file = File(path=self.path, kind=self.kind, name=self.name, offset=self.offset)
        file.min_time_ms, file.max_time_ms = self.min_time_ms, self.max_time_ms
        return self.new.applied_to(file)


class Rewrite(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    attempt_id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    committed_ms: int = 0
    field: str = ""  # that was searched
    files: list[Replacement] = []
    # Calls and labels that only a table has, as their file has expired: by model and file, each line and row.
    table_rows: dict[str, dict[str, list[tuple[int, int]]]] = {}
    # A staged JSON object with the staged path of each shared file's new content. It goes when they do.
    shared_list: str = ""

    @classmethod
    def by_expire(cls) -> "Rewrite":
        return cls(attempt_id=_BY_EXPIRE + uuid.uuid4().hex)

    @property
    def is_erasure(self) -> bool:
        return not self.attempt_id.startswith(_BY_EXPIRE)


class Overtaken(Stop):
    """Another rewrite has taken the number, so this one has changed nothing."""


class Rewrites:
    """A store's erasures, read at first use and again on `refresh`. Every method blocks."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.RLock()
        self._all: list[Rewrite] = []
        self._done: int | None = None
        self._latest: dict[tuple[str, str], tuple[int, Replacement]] = {}
        self._paths: set[str] = set()
        self._attempts: dict[str, bool] = {}

    def refresh(self) -> None:
        with self._lock:
            listed = self._store.files(REWRITES)
            while f"{REWRITES}/{len(self._all)}.json" in listed:
                rewrite = self._read(len(self._all))
                self._latest |= {file_key(file): (len(self._all), file) for file in rewrite.files}
                self._paths.update(file.path for file in rewrite.files)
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
    def erasures(self) -> list[Rewrite]:
        """Those among `done` that `erase` made."""
        return [rewrite for rewrite in self.done if rewrite.is_erasure]

    @property
    def pending(self) -> Rewrite | None:
        """The rewrite that is committed but not finished, if any. Only the last one can be."""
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
        pending = self.pending
        return (pending is not None and pending.is_erasure) or not all(self.attempts.values())

    def has_changed(self, path: str) -> bool:
        """Return whether an erasure has changed the file, or any of its members."""
        with self._lock:
            if self._done is None:
                self.refresh()
            return path in self._paths

    def has_leftovers_of_expire(self) -> bool:
        """Return whether a run of `expire` has files staged. Only a later rewrite may delete them."""
        return any(f"-{_BY_EXPIRE}" in path for path in self._store.files(STAGED))

    def marker_path(self, attempt_id: str, has_ended: bool = False) -> str:
        return f"{REWRITES}/{attempt_id}.{'ended' if has_ended else 'begun'}"

    def versions(self, file: File) -> list[File]:
        """Return what the file may hold now: its newest content and, during a rewrite, the one before."""
        with self._lock:
            if self._done is None:
                self.refresh()
            if file.path not in self._paths or file_key(file) not in self._latest:
                return [file]
            number, found = self._latest[file_key(file)]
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
        return f"{STAGED}/{number}-{rewrite.attempt_id}-{uuid.uuid4().hex}"

    def commit(self, rewrite: Rewrite, number: int, shared: Mapping[str, str] | None = None) -> None:
        """Take the number and replace the files, or raise Overtaken.

        `shared` has the staged path of each shared file's new content, by that file's path.
        """
        if shared:
            rewrite.shared_list = self.staging_path(rewrite, number)
            self._store.write(rewrite.shared_list, msgspec.json.encode(shared))
        if not self._store.claim(f"{REWRITES}/{number}.json", msgspec.json.encode(rewrite)):
            staged = [*(file.staged_path for file in rewrite.files), *(shared or {}).values()]
            self._store.each(self._store.delete, filter(None, [*staged, rewrite.shared_list]))
            raise Overtaken(
                "another erasure came first, or `expire` did, so nothing was erased; run this one again"
            )
        self.finish()

    def finish(self) -> None:
        """Replace the files of a pending rewrite, and delete what was staged for numbers that are taken."""
        self.refresh()
        store = self._store
        if rewrite := self.pending:
            number = len(self.done)
            store.each(self._replace, [file for file in rewrite.files if file.staged_path])
            self._replace_shared(rewrite, number)
            store.write(f"{REWRITES}/{number}.done", b"")
            self.refresh()
        staged = {path: path.rpartition("/")[2].partition("-")[0] for path in store.files(STAGED)}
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

    def _replace_shared(self, rewrite: Rewrite, number: int) -> None:
        store = self._store

        def read_staged(path: str) -> bytes | None:
            """Staged files go once the rewrite is done, which another run may have seen to."""
            if (data := store.read(path)) is None and store.size(f"{REWRITES}/{number}.done") is None:
                raise Stop(f"{store.url(path)} is gone, so rewrite {number} can't replace its shared files")
            return data

        def replace(paths: tuple[str, str]) -> None:
            path, staged = paths
            # A file that has expired as a whole since must not come back.
            if store.size(path) is not None and (data := read_staged(staged)) is not None:
                store.replace(path, data, staged)

        if rewrite.shared_list and (listed := read_staged(rewrite.shared_list)):
            store.each(replace, msgspec.json.decode(listed, type=dict[str, str]).items())

    def _read(self, number: int) -> Rewrite:
        path = f"{REWRITES}/{number}.json"
        try:
            rewrite = msgspec.json.decode(self._store.read(path) or b"", type=Rewrite)
        except msgspec.DecodeError as error:
            raise DataError(f"{self._store.url(path)} is damaged: {error}") from None
        if rewrite.format_version != FORMAT_VERSION:
            raise DataError(f"{self._store.url(path)} was written by a later release")
        return rewrite
