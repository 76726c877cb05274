"""What an erasure has found so far, and what it asks of each kind of file that can hold a person's data."""

import hashlib
import io
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inferlog.pipeline.admin.erasure.target import DISTINCT, Target
from inferlog.pipeline.catalog.rewrites import Content
from inferlog.pipeline.store.compression import codec_of
from inferlog.pipeline.store.layout import file_origin, is_shared
from inferlog.pipeline.store.lines import line_blocks
from inferlog.schemas.calls.attachments import linked_files
from inferlog.schemas.calls.body import encode
from inferlog.schemas.calls.field_names import names_id, names_row
from inferlog.schemas.calls.ranking import RANK, id_text
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.journal.commit_pb2 import File

MAX_OTHER_FIELDS = 10
FOREVER = MAX_TIME_MS
# The value of any member whose key ends in `id`, less its closing quote.
_find_ids = re.compile(rb"""id_*+": ?("[^"\\]*+(?:\\.[^"\\]*+)*+|[0-9-]++)""").findall


@dataclass
class Search:
    """What one erasure knows so far. Each kind of file sees the matches of those searched before it."""

    target: Target
    models: list[str]  # all, if empty
    read: Callable[[str], bytes | None]  # from the store
    # A worker's search spares the records after this time, unless one with their id was erased.
    until_ms: int = FOREVER
    was_erased: Callable[[str], bool] = frozenset[str]().__contains__
    paths: set[str] = field(default_factory=set)  # of all files that may be searched
    matched: set[str] = field(default_factory=set)  # those that have a match
    staged: dict[str, str] = field(default_factory=dict)  # where their new content waits, once it does
    known_outputs: dict[str, set[str]] = field(default_factory=dict)  # by model
    calls: set[tuple[str, str, int]] = field(default_factory=set)  # the model, id and row of each match
    batch_sizes: dict[tuple[str, str], int] = field(default_factory=dict)  # of those calls, by model and id
    # Of those calls too: the values of their matching rows that a label's item could be.
    items: set[tuple[str, str, str]] = field(default_factory=set)
    namesakes: set[tuple[str, str]] = field(default_factory=set)  # other calls, whose id is a value
    other_ids: set[str] = field(default_factory=set)  # by which the matches are known when sent again
    # By the old SHA-256 of each file that has a match; its new content once that is staged.
    changed: dict[str, Content | None] = field(default_factory=dict)
    files: set[tuple[str, str, str]] = field(default_factory=set)  # the model, path and SHA-256 of theirs
    pairs: set[bytes] = field(default_factory=set)  # the keys of matching halves among the dead letters
    chat_lines: dict[str, set[int]] = field(default_factory=dict)  # to drop, by a file's path less its suffix
    field_seen: bool = False
    looks_hashed: bool = False
    mentions: int = 0  # log lines that stay, and have a value in another field
    other_fields: set[str] = field(default_factory=set)  # the first of those fields
    near_matches: int = 0  # rows that stay, and whose field has a value but for case or outer spaces
    expired: int = 0  # log files that were committed and are no longer there

    def add_call(self, model: str, row: Mapping[str, Any]) -> None:
        self.calls.add((model, str(row["id"]), row["row"]))
        self.batch_sizes[model, str(row["id"])] = row.get("batch_size") or 1
        self.files.update((model, *link) for link in linked_files([row.get("request"), row.get("outputs")]))
        if (row.get("batch_size") or 1) > 1:
            self._add_items(model, row)
        if response_id := row.get("response_id"):
            self.other_ids |= {response_id, _fingerprint(model, response_id)}

    def _add_items(self, model: str, row: Mapping[str, Any]) -> None:
        """Note the values that could be the row's item. Its ids are kept for labels that come later, too."""
        has_rank = RANK in (row.get("outputs") or {})
        values = [*_values(row.get("request")), *_values(row.get("outputs"))]
        ids = {text for name, text in values if names_row(name)}
        lasting = ids or {text for name, text in values if names_id(name) or (has_rank and name != RANK)}
        self.other_ids.update(_fingerprint(model, str(row["id"]), text) for text in lasting)
        # A short value may be another row's item by chance, so it counts only where no name says better.
        others = {text for _, text in values if len(text) >= DISTINCT or not lasting}
        self.items.update((model, str(row["id"]), text) for text in others | lasting)

    def has_item(self, model: str, call_id: str, item: str) -> bool:
        """Return whether an item is that of a matching row of this call."""
        return (model, call_id, item) in self.items or self.was_erased(_fingerprint(model, call_id, item))

    def has_response(self, model: str, response_id: str) -> bool:
        """Return whether this is the `response_id` of a matching call."""
        return (known := _fingerprint(model, response_id)) in self.other_ids or self.was_erased(known)

    def covers(self, model: str) -> bool:
        """Return whether a model is searched. The empty name, of a file that no commit names, always is."""
        return not (self.models and model) or model in self.models

    def reaches(self, time_ms: int, record_id: str, context: object) -> bool:
        """Return whether a matching record goes: it is from before the erasure, or a copy of one that went.

        A short id, such as 17, may be used again for something else, so its `context` must be the same too.
        """
        return time_ms <= self.until_ms or self.was_erased(_identity(record_id, context))

    def note(self, record_id: str, context: object) -> None:
        """Note a record that goes, so that `reaches` will know a copy of it."""
        self.other_ids |= {record_id, _identity(record_id, context)}

    def ids(self) -> set[str]:
        """Return the ids of the calls that match, and those that the user gave."""
        named = self.target.texts if self.target.field == "id" else set()
        return named | {call_id for _, call_id, _ in self.calls}


def _identity(record_id: str, context: object) -> str:
    return record_id if len(record_id) >= DISTINCT else _fingerprint(record_id, context)


def _fingerprint(*parts: object) -> str:
    return hashlib.sha256(encode(parts)).hexdigest()


def _values(members: Any) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each value that could be an id, also in the objects inside."""
    for name, value in members.items() if type(members) is dict else ():
        if (text := id_text(value)) is not None:
            yield name, text
        yield from _values(value)


class Cleaned(NamedTuple):
    data: bytes
    rows: int
    line_notes: str = ""


class FileKind(ABC):
    """A kind of stored file that can hold a person's data. A new one is a subclass, named in FILE_KINDS."""

    folder: str  # at the top of the store

    def __init__(self, search: Search) -> None:
        """An instance is made once the earlier kinds have been searched, so it can use their matches."""
        self._search, self._target = search, search.target

    def takes(self, file: File) -> bool:
        """Return whether the file must be read. One that no commit names has only a path and a kind."""
        return self._search.covers(file.name) and file_origin(file.path) is not None

    @abstractmethod
    def count(self, file: File, data: bytes) -> int | None:
        """Return the number of rows to erase, or None if the file can stay as it is."""

    @abstractmethod
    def clean(self, file: File, data: bytes) -> Cleaned:
        """Return the file's content without those rows."""


class StreamKind(FileKind):
    """A kind of file that workers write. They know only hashes, so they first look for what has those."""

    @staticmethod
    def ids(file: File, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield, for some records at a time, the oldest one's time and a text that has all their ids."""
        return ((file.min_time_ms, ids_in(block)) for block in blocks_of(file, data))

    @staticmethod
    def texts(file: File, data: bytes) -> Iterator[bytes]:
        """Yield all the text in which `count` could find a value."""
        return blocks_of(file, data)


def ids_in(text: bytes) -> bytes:
    """Return the ids in JSON, and perhaps other values, far more quickly than parsing it would."""
    return b" ".join(_find_ids(text))


def blocks_of(file: File, data: bytes) -> Iterator[bytes]:
    """Yield the file's decompressed lines in blocks of about a megabyte."""
    return line_blocks(data, file.path, 2**20)


def lines_in(file: File, data: bytes) -> Iterator[bytes]:
    return itertools.chain.from_iterable(map(io.BytesIO, blocks_of(file, data)))


def compressed(file: File, lines: Iterable[bytes]) -> Cleaned:
    """Return the lines as a file's content, compressed as the suffix of its name says."""
    codec = codec_of(file.path)
    compressor, data, rows = codec.start() if codec else None, io.BytesIO(), 0
    for line in lines:
        data.write(compressor.compress(line) if compressor else line)
        rows += 1
    data.write(compressor.flush() if compressor else b"")
    # A member with no lines would not name its model, so it leaves its shared file altogether.
    return Cleaned(data.getvalue() if rows or not is_shared(file.path) else b"", rows)
