"""Erases calls from log files, and finds those that only a table still has since their file expired."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from inferlog.agents.logs.layouts.flat import row_line
from inferlog.pipeline.admin.erasure.search import (
    MAX_OTHER_FIELDS,
    Cleaned,
    FileKind,
    Search,
    blocks_of,
    compressed,
    lines_in,
)
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.streams import LOGS
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.tables.delta import Table
from inferlog.pipeline.tables.log_file import line_reader
from inferlog.pipeline.tables.rows import as_logged
from inferlog.schemas.calls.body import Body, decode_members, encode
from inferlog.schemas.calls.call import Call
from inferlog.schemas.files.line_notes import Note, NoteWriter, read_notes
from inferlog.schemas.files.log_line import LineReader, Row, flat_parts, is_flat
from inferlog.schemas.journal.commit_pb2 import File

_SAMPLED_LINES = 200


class Logs(FileKind):
    """The lines that stay keep their bytes, their time and their id."""

    folder = LOGS.name

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        self._sampled = False
        by_id = search.target.field == "id"
        # Ids that a table gave to calls which had none are not in their lines.
        self._prefixes = {value.rpartition("+")[0] + "+" for value in search.target.values if by_id}

    def count(self, file: File, data: bytes) -> int | None:
        search, target, reader = self._search, self._target, self._reader(file)
        notes, number, count = read_notes(file.line_notes), 0, 0
        every = reader.id_prefix in self._prefixes
        for block in blocks_of(file, data):
            self._sampled = False
            for at, (line, note) in enumerate(zip(io.BytesIO(block), notes, strict=False)):
                # A block's first line that has the field shows whether it has come to be hashed.
                samples = not self._sampled and (at < _SAMPLED_LINES or not search.field_seen)
                if every or samples or target.may_be_in(line):
                    rows = reader.rows(line, number, note)
                    found = self._matching(rows, reader, line, note, self._matches)
                    for row in found:
                        search.add_call(file.name, row)
                    if rows and not found and str(rows[0]["id"]) in target.texts:
                        search.namesakes.add((file.name, str(rows[0]["id"])))
                    if not found and target.is_mentioned(line):
                        search.mentions += 1
                        if len(search.other_fields) < MAX_OTHER_FIELDS:
                            search.other_fields.update(*map(target.mentioning_fields, rows))
                    count += len(found)
                number += 1
        return count or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        notes = NoteWriter()
        return compressed(file, self._kept(file, data, notes))._replace(line_notes=notes.close())

    def _reader(self, file: File) -> LineReader:
        return line_reader(file, self._search.known_outputs.get(file.name, ()))

    def _matching(
        self,
        rows: list[Row],
        reader: LineReader,
        line: bytes,
        note: Note | None,
        matches: Callable[[Row], bool],
    ) -> list[Row]:
        """Return the rows to erase. All go if the value is in a part of the line that no row has."""
        found = list(filter(matches, rows))
        if self._target.is_hidden_in(line):
            return rows
        if not found and is_flat(members := decode_members(line)):
            request, outputs, fields = flat_parts(members, (note or reader.note(members)).roles)
            values = (
                [] if "row" in fields else self._target.found_in({"request": request, "outputs": outputs})
            )
            self._search.field_seen |= bool(values)
            if any(map(self._target.is_value, values)):
                return rows
        return found

    def _matches(self, row: Row) -> bool:
        """Return whether the row matches, and note what else it shows for the receipt."""
        search, values = self._search, self._target.found_in(row)
        self._sampled |= any(one is not None for one in values)
        search.field_seen |= bool(values)
        search.looks_hashed |= any(type(one) is str and re.fullmatch("[0-9a-f]{64}", one) for one in values)
        is_match = sum(map(self._target.is_value, values)) > 0  # so that each is noted as seen
        search.near_matches += not is_match and any(map(self._target.is_near, values))
        return is_match

    def _kept(self, file: File, data: bytes, notes: NoteWriter) -> Iterator[bytes]:
        reader, target, written = self._reader(file), self._target, 0
        for number, (line, old) in enumerate(
            zip(lines_in(file, data), read_notes(file.line_notes), strict=False)
        ):
            rows = reader.rows(line, number, old)
            gone = {row["row"] for row in self._matching(rows, reader, line, old, target.matches)}
            if not (kept := [row for row in rows if row["row"] not in gone]):
                continue
            lines = [(line, old)]
            if is_flat(members := decode_members(line)):
                note = old or reader.note(members)
                request, outputs, fields = flat_parts(members, note.roles)
                # Before format version 3, the rows layout repeated a data frame whole in each line.
                if gone or target.matches({"request": request, "outputs": outputs}):
                    lines = [_row_line(row, fields, note.time_ms) for row in kept]
                if "id" not in fields and (old or written != number or lines[0][0] is not line):
                    first = int(kept[0]["id"].rpartition("+")[2])  # the line's number is part of its id
                    lines = [
                        (text, (own or reader.note(decode_members(text)))._replace(call=first))
                        for text, own in lines
                    ]
            for text, own in lines:
                if own:
                    notes.add(written, 1, own)
                written += 1
                yield text


def _row_line(row: Row, fields: Row, time_ms: int) -> tuple[bytes, Note | None]:
    """Write a row that stays of a batch in the rows layout, so that it keeps its number."""
    fields = {key: value for key, value in fields.items() if key not in ("row", "batch_size", "tags")}
    tags = decode_members(encode(row.get("tags", {})))
    call = Call(request=Body({}), outputs=Body({}), time_ms=time_ms, tags=tags, **fields)
    return row_line(call, row["request"], row["outputs"], row.get("batch_size"), row["row"])


def table_only_matches(
    tables: Tables, table: Table, search: Search, stored: list[str]
) -> dict[str, list[tuple[int, int]]]:
    """Return the line and row of each match in a table, by log file, leaving out the `stored` files."""
    target = search.target
    parts = [
        "rescued",
        "id",
        "error",
        "route",
        *(f"to_json({root})" for root in GROWING if root in table.schema.names),
    ]
    text = f"concat({', '.join(parts)})"
    needles = [needle.decode() for needle in (*(target.needles or [b""]), target.escape)]
    hints = " OR ".join([f"contains({text}, ?)"] * len(needles))
    found = defaultdict(list)
    with Workspace(tables) as workspace:
        files = workspace.create_table("stored", "SELECT unnest(?::VARCHAR[])", stored)
        rows = f"SELECT * EXCLUDE (time) FROM {workspace.read(table)} WHERE file NOT IN (FROM {files})"
        for row in workspace.records(f"{rows} AND ({hints})", *needles):
            if target.matches(as_logged(row, table.schema)):
                found[row["file"]].append((row["line"], row["row"]))
                search.add_call(table.model, row)
    return dict(found)
