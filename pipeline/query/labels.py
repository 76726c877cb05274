"""Reads a model's labels, from the store or from a user's file."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any, Protocol

import pyarrow.parquet as pq

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import Field, find_scalar, json_pointer
from inferlog.pipeline.query.sql import literal, near_twins
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.delta import Part, Table
from inferlog.pipeline.tables.label_file import LABEL_COLUMNS, as_stored, label_rows
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.messages.label import StoredLabel, encode_label

_BLOCK_BYTES = 2**23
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
class FileLabels:
    """The labels of a user's file, all of which every join reads."""

    view: str  # with the columns of a label table
    file_origin: Origin

    def since(self, day: date) -> tuple[str, list[Part]]:
        return self.view, []

    def origin(self, rows: str) -> Origin:
        return self.file_origin


@dataclass(frozen=True)
class TableLabels:
    """The labels in a model's label table that meet the condition `known`."""

    workspace: Workspace
    table: Table
    known: str = "true"

    def since(self, day: date) -> tuple[str, list[Part]]:
        """Return a view of the labels from this day on, and the parts that hold the earlier ones."""
        parts = self.table.readable_parts
        recent = self.workspace.read_parts(self.table, [one for one in parts if one.day >= day], self.known)
        return recent, [one for one in parts if one.day < day]

    def with_ids(self, ids: str, parts: list[Part]) -> str:
        """Create a view of the labels in these parts whose id the table `ids` has."""
        found = self.workspace.id_index(self.table).find(self.workspace.hashes(ids), parts)
        return self.workspace.read_parts(self.table, list(found), f"id IN (FROM {ids}) AND {self.known}")

    def origin(self, rows: str) -> Origin:
        """Return the origin of the labels in a view."""
        files = self.workspace.rows(f"SELECT DISTINCT file, file_sha256 FROM {rows}")
        checksums = "".join(sha256 for _, sha256 in sorted(files))
        return Origin("store", len(files), hashlib.sha256(checksums.encode()).hexdigest())


LabelRows = FileLabels | TableLabels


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

    def key_field(self, schema: Any) -> Field:
        """Return the field of the calls that a label's id is compared with."""
        return find_scalar(schema, self.join_on or "id", ("request", "tags") if self.join_on else ("",))

    def load(self, workspace: Workspace, model: str, as_of: int | None, note: Note) -> LabelRows:
        """Return the labels that were known at `as_of`. Raise NoLabels if the store has never had any.

        They are loaded once for each workspace, since a pipe can't be read again.
        """
        if (key := (model, as_of, self.file)) not in workspace.labels:
            if self.file:
                workspace.labels[key] = _load_file(workspace, self.file, self.stored_item, as_of, note)
            else:
                workspace.labels[key] = _load_table(workspace, model, as_of, note)
        labels: LabelRows | None = workspace.labels[key]
        if labels is None:
            raise self.none_found(model, as_of)
        return labels

    def for_join(self, workspace: Workspace, rows: str) -> str:
        """Create a view of rows of a label table as a join takes them.

        Its columns are `id`, `row`, `item`, `call_ms`, `label` and `age`, by which the later of two labels
        sorts last.
        """
        label, wanted = "label", "true"
        if self.member:
            pointer = literal(json_pointer(self.member.split(".")))
            of_items = f"to_json([json_extract(item, {pointer}) FOR item IN json_extract(label, '$[*]')])"
            label = (
                f"CASE WHEN starts_with(label, '[') THEN {of_items} ELSE json_extract(label, {pointer}) END"
            )
            label = f"nullif({label}, 'null'::JSON)"
            wanted = f"label IS NULL OR starts_with(label, '[') OR json_exists(label, {pointer})"
        # A label that its file gives no time counts as the newest.
        age = f'(coalesce(epoch_ms(time), {MAX_TIME_MS + 1}), coalesce(epoch_ms(kafka_time), 0), "offset")'
        query = f"""
            SELECT id, row::INTEGER AS row, item, epoch_ms(call_time) AS call_ms, ({label})::JSON AS label,
                   {age} AS age
            FROM {rows} WHERE {wanted}
        """
        return workspace.create_view("labels", query)

    def none_found(self, model: str, as_of: int | None) -> NoLabels:
        """Return the error for a model that has no labels of this source."""
        return NoLabels(
            f"there are no labels of {model!r}"
            + (f" with a member {self.member!r}" if self.member else "")
            + ("" if as_of is None else " from before --as-of")
            + ("" if self.file else "; send some with `inferlog send labels`, or give --labels FILE")
        )


def known_at(workspace: Workspace, as_of: int | None, late: list[File] | None = None) -> str:
    """Return the condition that a call or a label is not dated after `as_of`, nor in a `late` file."""
    if as_of is None:
        return "true"
    condition = f"(time IS NULL OR time < make_timestamptz({as_of * 1000}))"
    if late:
        paths = workspace.create_table("late", "SELECT unnest(?)", [file.path for file in late])
        condition += f" AND file NOT IN (FROM {paths})"
    return condition


def _load_file(
    workspace: Workspace, file: LabelReader, stored_item: Callable[[str], str], as_of: int | None, note: Note
) -> FileLabels:
    digest, undated, block = hashlib.sha256(), 0, bytearray()
    path = workspace.scratch / workspace.new_name("labels")
    with pq.ParquetWriter(path, LABEL_COLUMNS) as writer:
        for number, label in enumerate(file):
            undated += label.time_ms is None
            label.offset, label.item = number, label.item and stored_item(label.item)
            digest.update(line := encode_label(label))
            block += line
            if len(block) >= _BLOCK_BYTES:
                writer.write_table(label_rows(bytes(block), File(), 0))
                block.clear()
        writer.write_table(label_rows(bytes(block), File(), 0))
    for text in file.notes():
        note(text)
    if undated and as_of is not None:
        note(f"Warning: --as-of keeps {counted(undated, 'label')} with no time; see --time-column.")
    view = workspace.read_parquet([str(path)], LABEL_COLUMNS, known_at(workspace, as_of))
    return FileLabels(view, Origin(file.name, 1, digest.hexdigest()))


def _load_table(workspace: Workspace, model: str, as_of: int | None, note: Note) -> TableLabels | None:
    twins = near_twins(workspace.tables.index.labelled_models, [model])
    if twins and (count := _count_stored(workspace, twins[0])):
        note(f"Warning: not using {counted(count, 'label')} sent for {twins[0]!r}, not {model!r}.")
    if (table := workspace.label_table_of(model)) is None:
        return None
    late = [] if as_of is None else workspace.tables.stored_after(table, as_of)
    if late is None:
        note(
            "All labels were stored after --as-of, so only their own times count. "
            "A label that is sent later with an earlier time would change the result."
        )
    elif count := sum(file.rows for file in late):
        note(f"Ignoring {counted(count, 'label')} stored after --as-of.")
    return TableLabels(workspace, table, known_at(workspace, as_of, late))


def _count_stored(workspace: Workspace, model: str) -> int:
    table = workspace.label_table_of(model)
    return sum(part.rows for part in table.readable_parts) if table else 0


def has_stored_labels(workspace: Workspace, model: str) -> bool:
    return _count_stored(workspace, model) > 0


def labels_of(workspace: Workspace, models: set[str], *ids: str) -> list[StoredLabel]:
    """Return the stored labels that have any of a call's ids, the oldest first."""
    wanted, found = workspace.create_table("ids", "SELECT unnest(?) AS id", list(ids)), list[StoredLabel]()
    for table in filter(None, map(workspace.label_table_of, sorted(models))):
        view = TableLabels(workspace, table).with_ids(wanted, table.readable_parts)
        found += (as_stored(row, table.model) for row in workspace.records(f"FROM {view}"))
    return sorted(found, key=lambda label: (label.time_ms, label.kafka_ms, label.offset))
