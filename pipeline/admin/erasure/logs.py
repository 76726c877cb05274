"""Log files. Lines that stay keep their bytes, their time and their id."""

import io
import itertools
import re
from collections.abc import Iterator

import msgspec

from inferlog.pipeline.admin.erasure.place import (
    MAX_OTHER_FIELDS,
    Cleaned,
    Search,
    blocks_of,
    lines_in,
    packed,
)
from inferlog.pipeline.store.layout import file_origin
from inferlog.pipeline.streams import LOGS
from inferlog.pipeline.tables.log_file import line_reader
from inferlog.schemas.files.line_notes import OUTPUT, ROLES, Note, NoteWriter, read_notes
from inferlog.schemas.files.log_line import LineReader, Row, decode_line, is_flat
from inferlog.schemas.journal.commit_pb2 import File

_SAMPLED_LINES = 200


class Logs:
    folder = LOGS.name

    def __init__(self, search: Search) -> None:
        self._search, self._target = search, search.target
        self._sampled = False
        by_id = search.target.field == "id"
        # Ids that a table gave to calls which had none are not in their lines.
        self._prefixes = {value.rpartition("+")[0] + "+" for value in search.target.values if by_id}

    def takes(self, file: File) -> bool:
        return self._search.covers(file.name) and file_origin(file.path) is not None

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
                    rows = reader.rows(decode_line(line), number, note)
                    found = [row for row in rows if self._matches(row)]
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
        return packed(file, self._kept(file, data, notes))._replace(line_notes=notes.close())

    def _reader(self, file: File) -> LineReader:
        return line_reader(file, self._search.known_outputs.get(file.name, ()))

    def _matches(self, row: Row) -> bool:
        search, values = self._search, self._target.found_in(row)
        self._sampled |= any(one is not None for one in values)
        search.field_seen |= bool(values)
        search.looks_hashed |= any(type(one) is str and re.fullmatch("[0-9a-f]{64}", one) for one in values)
        is_match = sum(map(self._target.is_value, values)) > 0  # so that each is noted as seen
        search.near_matches += not is_match and any(map(self._target.is_near, values))
        return is_match

    def _kept(self, file: File, data: bytes, notes: NoteWriter) -> Iterator[bytes]:
        reader, written = self._reader(file), 0
        lines = lines_in(file, data)
        for number, (line, old) in enumerate(zip(lines, read_notes(file.line_notes), strict=False)):
            members = decode_line(line)
            rows = reader.rows(members, number, old)
            kept = [row for row in rows if not self._target.matches(row)]
            if not kept:
                continue
            note, texts = old, [line]
            if is_flat(members):
                full = old or reader.note(members)
                if "i" not in full.roles and (old or written != number or len(kept) < len(rows)):
                    note = full = full._replace(call=int(kept[0]["id"].rpartition("+")[2]))
                if len(kept) < len(rows):
                    note, texts = _as_rows(members, full, kept)
            if note:
                notes.add(written, len(texts), note)
            written += len(texts)
            yield from texts


def _as_rows(members: Row, note: Note, kept: list[Row]) -> tuple[Note, list[bytes]]:
    """What stays of a batch in the mly layout, in the rows layout, so that rows keep their numbers."""
    ours = list(zip(list(members)[len(members) - len(note.roles) :], note.roles, strict=True))
    row_key = next(key for n in itertools.count() if (key := "row" + "_" * n) not in members)
    ours.insert(len(re.findall("^d?t?h?o*", note.roles)[0]), (row_key, ROLES["row"]))
    lines = []
    for row in kept:
        outputs, line = iter(row["outputs"].values()), dict(row["request"])
        for key, role in ours:
            line[key] = next(outputs) if role == OUTPUT else members.get(key, row["row"])
        lines.append(msgspec.json.encode(line) + b"\n")
    return note._replace(roles="".join(role for _, role in ours)), lines
