"""Erases calls from log files."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterator

from inferlog.agents.logs.layouts.flat import row_line
from inferlog.pipeline.admin.erasure.search import (
    MAX_OTHER_FIELDS,
    Cleaned,
    Search,
    StreamKind,
    blocks_of,
    compressed,
    lines_in,
)
from inferlog.pipeline.catalog.rewrites import file_key
from inferlog.pipeline.store.lines import line_reader
from inferlog.pipeline.streams import LOGS
from inferlog.schemas.calls.body import Body, decode_members, encode
from inferlog.schemas.calls.call import Call
from inferlog.schemas.files.line_notes import ROLES, Note, NoteWriter, read_notes
from inferlog.schemas.files.log_line import LineReader, Row, flat_parts, is_flat
from inferlog.schemas.journal.commit_pb2 import File

_SAMPLED_LINES = 200
_Line = tuple[bytes, Note | None]


class Logs(StreamKind):
    """The lines that stay keep their bytes, their time and their id."""

    folder = LOGS.name

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        self._sampled = False
        self._matched_lines: dict[tuple[str, str], set[int]] = {}  # by file
        self._rows_gone: Counter[tuple[str, int]] = Counter()  # by the id and the size of their batch
        by_id = search.target.field == "id"
        # Ids that a table gave to calls which had none are not in their lines.
        self._prefixes = {value.rpartition("+")[0] + "+" for value in search.target.values if by_id}

    @property
    def whole_calls(self) -> int:
        """The number of calls of which every row has matched."""
        return sum(rows // size for (_, size), rows in self._rows_gone.items())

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
                        search.note(*_id_and_content(row))
                        self._matched_lines.setdefault(file_key(file), set()).add(number)
                        self._rows_gone[row["id"], row.get("batch_size") or 1] += 1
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
        time_ms = round(rows[0]["time"].timestamp() * 1000) if rows else 0
        if not any(self._search.reaches(time_ms, *_id_and_content(row)) for row in rows):
            return []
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
        matched = self._matched_lines[file_key(file)]
        for number, (line, old) in enumerate(
            zip(lines_in(file, data), read_notes(file.line_notes), strict=False)
        ):
            lines = [(line, old)]
            if number in matched or target.may_be_in(line):
                lines = self._cleaned_line(reader, line, number, old)
            if lines and (old or written != number or lines[0][0] is not line):
                lines = _keeping_id(reader, lines, line, number, old)
            for text, own in lines:
                if own:
                    notes.add(written, 1, own)
                written += 1
                yield text

    def _cleaned_line(self, reader: LineReader, line: bytes, number: int, old: Note | None) -> list[_Line]:
        """Return the lines that take the place of one that may have a value."""
        rows, target = reader.rows(line, number, old), self._target
        gone = {row["row"] for row in self._matching(rows, reader, line, old, target.matches)}
        if not (kept := [row for row in rows if row["row"] not in gone]):
            return []
        if is_flat(members := decode_members(line)):
            note = old or reader.note(members)
            request, outputs, fields = flat_parts(members, note.roles)
            # Before format version 3, the rows layout repeated a data frame whole in each line.
            is_row = "row" in fields and note.time_ms <= self._search.until_ms
            if gone or (is_row and target.matches({"request": request, "outputs": outputs})):
                return [_row_line(row, fields, note.time_ms) for row in kept]
        return [(line, old)]


def _id_and_content(row: Row) -> tuple[str, object]:
    return str(row["id"]), [row.get("request"), row.get("outputs")]


def _keeping_id(
    reader: LineReader, lines: list[_Line], line: bytes, number: int, old: Note | None
) -> list[_Line]:
    """Return the lines that `line` became. A call with no id goes by its line's number, so note that."""
    if not is_flat(members := decode_members(line)):
        return lines
    note = old or reader.note(members)
    if ROLES["event_id"] in note.roles:
        return lines
    first = number - flat_parts(members, note.roles)[2].get("row", 0) if note.call is None else note.call
    return [(text, (own or reader.note(decode_members(text)))._replace(call=first)) for text, own in lines]


def _row_line(row: Row, fields: Row, time_ms: int) -> _Line:
    """Write a row that stays of a batch in the rows layout, so that it keeps its number."""
    fields = {key: value for key, value in fields.items() if key not in ("row", "batch_size", "tags")}
    tags = decode_members(encode(row.get("tags", {})))
    call = Call(request=Body({}), outputs=Body({}), time_ms=time_ms, tags=tags, **fields)
    return row_line(call, row["request"], row["outputs"], row.get("batch_size"), row["row"], row.get("form"))
