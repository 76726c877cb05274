"""What an erasure has found so far, and what it asks of each kind of file that can hold a person's data."""

import io
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inferlog.pipeline.admin.erasure.target import Target
from inferlog.pipeline.catalog.rewrites import Content
from inferlog.pipeline.store.compression import CODECS
from inferlog.pipeline.store.layout import file_origin
from inferlog.pipeline.tables.log_file import line_blocks
from inferlog.schemas.journal.commit_pb2 import File

MAX_OTHER_FIELDS = 10


@dataclass
class Search:
    """What one erasure knows so far. Each kind of file sees the matches of those searched before it."""

    target: Target
    models: list[str]  # all, if empty
    read: Callable[[str], bytes | None]  # from the store
    paths: set[str] = field(default_factory=set)  # of all files that may be searched
    matched: set[str] = field(default_factory=set)  # those that have a match
    staged: dict[str, str] = field(default_factory=dict)  # where their new content waits, once it does
    known_outputs: dict[str, set[str]] = field(default_factory=dict)  # by model
    calls: set[tuple[str, str, int]] = field(default_factory=set)  # the model, id and row of each match
    batch_sizes: dict[tuple[str, str], int] = field(default_factory=dict)  # of those calls, by model and id
    namesakes: set[tuple[str, str]] = field(default_factory=set)  # other calls, whose id is a value
    # By the old SHA-256 of each file that has a match; its new content once that is staged.
    changed: dict[str, Content | None] = field(default_factory=dict)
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

    def covers(self, model: str) -> bool:
        """Return whether a model is searched. The empty name, of a file that no commit names, always is."""
        return not (self.models and model) or model in self.models

    def ids(self) -> set[str]:
        """Return the ids of the calls that match, and those that the user gave."""
        named = self.target.texts if self.target.field == "id" else set()
        return named | {call_id for _, call_id, _ in self.calls}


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


def blocks_of(file: File, data: bytes) -> Iterator[bytes]:
    """Yield the file's decompressed lines in blocks of about a megabyte."""
    return line_blocks(data, file.path, 2**20)


def lines_in(file: File, data: bytes) -> Iterator[bytes]:
    return itertools.chain.from_iterable(map(io.BytesIO, blocks_of(file, data)))


def compressed(file: File, lines: Iterable[bytes]) -> Cleaned:
    """Return the lines as a file's content, compressed as the suffix of its name says."""
    codec = next((codec for codec in CODECS.values() if codec and file.path.endswith(codec.suffix)), None)
    compressor, data, rows = codec.start() if codec else None, io.BytesIO(), 0
    for line in lines:
        data.write(compressor.compress(line) if compressor else line)
        rows += 1
    data.write(compressor.flush() if compressor else b"")
    return Cleaned(data.getvalue(), rows)
