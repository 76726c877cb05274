"""Reads a model's labels, from the store or from a user's file."""

import hashlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import msgspec

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import json_pointer
from inferlog.pipeline.query.sql import literal, near_twins
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.streams import LABELS
from inferlog.pipeline.tables.loading import few_at_a_time
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.inflate import decompressed
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.messages.label import StoredLabel, decode_stored, encode_label

_COLUMNS = """{
    id: VARCHAR, label: JSON, row: INTEGER, item: VARCHAR, call_time_ms: BIGINT,
    time_ms: BIGINT, kafka_ms: BIGINT, 'offset': BIGINT
}"""
Note = Callable[[str], None]


class NoLabels(DataError):
    """The model has no labels, or none of them fits a call."""


class NoLabelsYet(NoLabels):
    """Labels fit other calls of the model, but none in the time range."""


class OnlyPositives(DataError):
    """Labels were sent for the positive rows alone, as they are for clicks."""

    def __init__(self, unlabelled: int) -> None:
        super().__init__(
            f"no label is negative and {counted(unlabelled, 'row has', 'rows have')} none, as when only "
            "clicks are sent. If no label means no, give --missing-label 0, or the negative class"
        )


class LabelReader(Protocol):
    """A user's file of labels. Once it has been read, `notes` says which of its rows were passed over."""

    name: str

    def __iter__(self) -> Iterator[StoredLabel]: ...
    def notes(self) -> list[str]: ...


@dataclass
class Origin:
    """Which labels were used, for a snapshot's provenance."""

    source: str
    files: int
    sha256: str  # of a file's labels as lines, or of the stored files' checksums


@dataclass(frozen=True)
class LabelSource:
    """Where labels come from, and how they find their calls."""

    file: LabelReader | None = None  # in place of the store's labels
    join_on: str | None = None  # the field that a label's id is compared with, if not the call's id
    member: str | None = None  # the member to take, of labels that are objects
    sample_salt: str = ""  # the model's, to tell which labels are of calls that were sampled out
    item: str | None = None  # the field that a label's item is compared with; found from the values if None
    missing: Any = None  # the label of the rows that have none
    stored_item: Callable[[str], str] = str  # does to a file's item what redaction did to the rows'

    @property
    def is_explicit(self) -> bool:
        """Whether the user asked for labels with an option, so that having none is an error."""
        return bool(self.file or self.join_on or self.member or self.item or self.missing is not None)

    def load(self, workspace: Workspace, model: str, as_of: int | None, note: Note) -> tuple[str, Origin]:
        """Create a view of the labels, and return it with their origin. Raise NoLabels if it is empty.

        Its columns are `id`, `row`, `item`, `call_ms`, `label` and `age`, by which the later of two labels
        sorts last. They are read once for each workspace, since a pipe can't be read again.
        """
        if (key := (model, as_of, self.file, self.member)) not in workspace.labels:
            workspace.labels[key] = self._load(workspace, model, as_of, note)
        view, origin = workspace.labels[key]
        return view, origin

    def _load(self, workspace: Workspace, model: str, as_of: int | None, note: Note) -> tuple[str, Origin]:
        with (path := workspace.scratch / workspace.new_name("labels")).open("wb") as copy:
            if self.file:
                origin = _copy_file(self.file, self.stored_item, copy, as_of, note)
            else:
                origin = _copy_stored(workspace.tables.catalog, model, copy, as_of, note)
        label, wanted = "label", "true" if as_of is None else f"coalesce(time_ms < {as_of}, true)"
        if self.member:
            pointer = literal(json_pointer(self.member.split(".")))
            of_items = f"to_json([json_extract(item, {pointer}) FOR item IN json_extract(label, '$[*]')])"
            label = (
                f"CASE WHEN starts_with(label, '[') THEN {of_items} ELSE json_extract(label, {pointer}) END"
            )
            label = f"nullif({label}, 'null'::JSON)"
            wanted += f" AND (label IS NULL OR starts_with(label, '[') OR json_exists(label, {pointer}))"
        # A label that its file gives no time counts as the newest.
        age = f'(coalesce(time_ms, {MAX_TIME_MS + 1}), coalesce(kafka_ms, 0), "offset")'
        lines = f"read_json({literal(str(path))}, format = 'newline_delimited', columns = {_COLUMNS})"
        # Most labels lack these two, and a search of the bytes is far quicker than a query that tells so.
        present = _keys_in(path, rare := ("item", "call_time_ms"))
        item, call_ms = (name if name in present else "NULL" for name in rare)
        columns = (
            f"id, row, {item}::VARCHAR AS item, {call_ms}::BIGINT AS call_ms, {label} AS label, {age} AS age"
        )
        query = f"SELECT {columns} FROM {lines} WHERE {wanted}"
        if not workspace.row(f"FROM {(view := workspace.create_view('labels', query))} LIMIT 1"):
            raise NoLabels(
                f"there are no labels of {model!r}"
                + (f" with a member {self.member!r}" if self.member else "")
                + ("" if as_of is None else " from before --as-of")
                + ("" if self.file else "; send some with `inferlog send labels`, or give --labels FILE")
            )
        return view, origin


def _keys_in(path: Path, names: tuple[str, ...]) -> set[str]:
    """Return those of the keys that a file of labels, as `encode_label` writes them, may have."""
    found: set[str] = set()
    with path.open("rb") as file:
        while block := file.read(2**18) + file.readline():
            found.update(name for name in names if f'"{name}"'.encode() in block)
    return found


def _copy_file(
    file: LabelReader, stored_item: Callable[[str], str], copy: BinaryIO, as_of: int | None, note: Note
) -> Origin:
    digest, undated = hashlib.sha256(), 0
    for number, label in enumerate(file):
        undated += label.time_ms is None
        label.offset, label.item = number, label.item and stored_item(label.item)
        digest.update(line := encode_label(label))
        copy.write(line)
    for text in file.notes():
        note(text)
    if undated and as_of is not None:
        note(f"Warning: --as-of keeps {counted(undated, 'label')} with no time; see --time-column.")
    return Origin(file.name, 1, digest.hexdigest())


def _copy_stored(catalog: Catalog, model: str, copy: BinaryIO, as_of: int | None, note: Note) -> Origin:
    of_all_models = _label_files(catalog)
    committed = [(ms, file) for ms, file in of_all_models if file.name == model]
    if twins := near_twins({file.name for _, file in of_all_models}, [model]):
        count = sum(file.rows for _, file in of_all_models if file.name == twins[0])
        note(f"Warning: not using {counted(count, 'label')} sent for {twins[0]!r}, not {model!r}.")
    files = sorted(committed_before(committed, as_of), key=lambda file: file.path)
    if late := sum(file.rows for _, file in committed) - sum(file.rows for file in files):
        note(f"Ignoring {counted(late, 'label')} stored after --as-of.")
    elif as_of is not None and files and min(ms for ms, _ in committed) >= as_of:
        note(
            "All labels were stored after --as-of, so only their own times count. "
            "A label that is sent later with an earlier time would change the result."
        )
    used, deleted = [file for file in files if as_of is None or file.min_time_ms < as_of], list[File]()
    copy.writelines(_line_blocks(catalog, used, deleted))
    if deleted:
        note(f"Missing: {counted(sum(file.rows for file in deleted), 'label')} in deleted files.")
    return Origin(
        "store", len(used), hashlib.sha256("".join(file.sha256 for file in used).encode()).hexdigest()
    )


def committed_before(committed: list[tuple[int, File]], as_of: int | None) -> list[File]:
    """Return the files that the store had at a time. If it had none, history was loaded later: return all."""
    early = [file for committed_ms, file in committed if as_of is not None and committed_ms < as_of]
    return early or [file for _, file in committed]


def has_stored_labels(catalog: Catalog, model: str) -> bool:
    return any(file.name == model for _, file in _label_files(catalog))


def labels_of(catalog: Catalog, models: set[str], *ids: str) -> list[StoredLabel]:
    """Return the stored labels that have any of a call's ids, the oldest first."""
    files = [file for _, file in _label_files(catalog) if file.name in models]
    may_have_id = re.compile(b"|".join(re.escape(msgspec.json.encode(one)) for one in ids)).search
    blocks = filter(may_have_id, _line_blocks(catalog, files, []))
    candidates = (decode_stored(line) for block in blocks for line in io.BytesIO(block) if may_have_id(line))
    found = [label for label in candidates if label.id in ids]
    return sorted(found, key=lambda label: (label.time_ms, label.kafka_ms, label.offset))


def _label_files(catalog: Catalog) -> list[tuple[int, File]]:
    """Return the label files of all models, each with the time of its commit."""
    found = []
    for journal in catalog.required_journals():
        length = journal.span().stop
        last = journal.last_commit(length)
        if last and last.agent in ("", LABELS.name):
            for commit in journal.between(0, 2**63, length):
                found += [(commit.committed_ms, file) for file in commit.files if file.kind == LABELS.name]
    return found


def _line_blocks(catalog: Catalog, files: list[File], deleted: list[File]) -> Iterator[bytes]:
    """Yield the files' content in blocks of whole lines. Files that are gone are added to `deleted`."""
    for some in few_at_a_time(files):
        for file, found in zip(some, catalog.store.each(catalog.content, some), strict=True):
            if found is None:
                deleted.append(file)
                continue
            with decompressed(io.BytesIO(found[1]), file.path) as content:
                while block := content.read(2**20):
                    yield block + content.readline()
