"""A place is one kind of file that can hold a person's data. A new kind is a class and a line in PLACES."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from inferlog.pipeline.admin.erasure.target import Target
from inferlog.pipeline.catalog.rewrites import Content
from inferlog.pipeline.store.compression import CODECS
from inferlog.pipeline.tables.log_file import line_blocks
from inferlog.schemas.journal.commit_pb2 import File

MAX_OTHER_FIELDS = 10


@dataclass
class Search:
    """What one erasure knows so far. Places are searched in turn, and each sees what the earlier found."""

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
        """A file that no commit names has no known model."""
        return not (self.models and model) or model in self.models

    def ids(self) -> set[str]:
        given = self.target.texts if self.target.field == "id" else set()
        return given | {call_id for _, call_id, _ in self.calls}


class Cleaned(NamedTuple):
    data: bytes
    rows: int
    line_notes: str = ""


class Place(Protocol):
    folder: str  # at the top of the store

    def __init__(self, search: Search) -> None:
        """Called when the earlier places have been searched."""

    def takes(self, file: File) -> bool:
        """Whether the file must be read. One that no commit names has only a path and a kind."""

    def count(self, file: File, data: bytes) -> int | None:
        """The rows to erase, or None if the file can stay as it is."""

    def clean(self, file: File, data: bytes) -> Cleaned:
        """The file without them."""


def blocks_of(file: File, data: bytes) -> Iterator[bytes]:
    """Whole lines, a megabyte at a time."""
    return line_blocks(data, file.path, 2**20)


def lines_in(file: File, data: bytes) -> Iterator[bytes]:
    return itertools.chain.from_iterable(map(io.BytesIO, blocks_of(file, data)))


def packed(file: File, lines: Iterable[bytes]) -> Cleaned:
    """With the codec that the file's name promises."""
    codec = next((codec for codec in CODECS.values() if codec and file.path.endswith(codec.suffix)), None)
    compressor, data, rows = codec.start() if codec else None, io.BytesIO(), 0
    for line in lines:
        data.write(compressor.compress(line) if compressor else line)
        rows += 1
    data.write(compressor.flush() if compressor else b"")
    return Cleaned(data.getvalue(), rows)
