"""Turns a CSV or Parquet file of past predictions into an event for each row, and its label if it has one.

A request that could pass for a batch, such as one with a column `batch_size`, is sent inside
`dataframe_records`, so that it stays one row.
"""

import hashlib
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import msgspec

from inferlog.client.messages import label_key
from inferlog.pipeline.imports.scratch import Scratch
from inferlog.pipeline.imports.table import Table, TableOptions, open_table, vector_as_list
from inferlog.pipeline.kafka.connection import check_topic, run_loop
from inferlog.pipeline.kafka.send import Message, send_all, stamped
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import open_input, without_secrets
from inferlog.schemas.calls.body import RESPONSE, encode, holds_object, raw
from inferlog.schemas.calls.protocols import MARKS
from inferlog.schemas.calls.rows import SIGNS_OF_ROWS
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import time_of
from inferlog.schemas.files.column_types import IMPORT_TAG, Role, meaning_of
from inferlog.schemas.files.csv_reader import column_key
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_TENSORS
from inferlog.schemas.messages.label import decode_label

_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_WHOLE = re.compile(rb"\.0(?=[,}\]])")
_WIDEST_FEATURES = 4096  # a wider vector, such as hashed words, is mostly zeros and stays sparse
_USUAL_NAMES = {"id": "id", "time": "time", "timestamp": "time", "label": "label"}


class Predictions:
    """A file that has been read and checked to its end. Making one raises DataError at a wrong row."""

    def __init__(
        self, url: str, storage: StorageSettings, model: str, outputs: Sequence[str], options: TableOptions
    ) -> None:
        self._model, self._outputs, self._options = model, outputs, options
        # Each row's place, its id, the event without an id, and its label's id and text if it has one.
        # Where the file has no ids, each of the two is a hash of the row and its number among equal rows.
        self._rows: Scratch[tuple[str, str, bytes, str, bytes | None]] = Scratch()
        # Two checksums of the calls, without their labels. The hash depends on the rows' order, and is for
        # the stamps. The sum doesn't, and is for the ids.
        self._calls_hash, self._calls_sum = hashlib.sha256(), 0
        self.label_count = 0
        self._chosen = {"id": options.id, "time": options.time, "label": options.label}
        named = [(name, f"--{flag}-column") for flag, name in self._chosen.items() if name]
        named += [(name, "--outputs") for name in outputs]
        if len(outputs) > MAX_TENSORS:
            raise DataError(f"there are more outputs than the limit of {MAX_TENSORS}")
        with (
            open_input(url, storage) as stream,
            open_table(stream, without_secrets(url), options, {n: f"see {f}" for n, f in named}) as table,
            closing(_Sightings()) as sightings,
        ):
            columns = [table.require(name, f"see {flag}") for name, flag in named]
            if twice := [table.names[at] for at in columns if columns.count(at) > 1]:
                raise DataError(f"the column {twice[0]!r} is given twice; each can serve one purpose")
            self._read(table, columns, sightings)
        self.notes = table.notes

    def _read(self, table: Table, columns: list[int], sightings: "_Sightings") -> None:
        fields = [field for field, name in self._chosen.items() if name]
        roles: dict[int, Role] = dict.fromkeys(columns, "result")
        roles |= {
            at: "id" if f == "id" else "time" for at, f in zip(columns, fields, strict=False) if f != "label"
        }
        others = table.others(columns)
        version = [at for at in others if column_key(table.names[at]) == "model_version"][:1]
        others = [at for at in others if at not in version]
        names = [table.names[at] for at in others]
        for name in names:
            if (field := _USUAL_NAMES.get(column_key(name))) and field not in fields:
                table.notes.append(
                    f"The column {name!r} is part of the request, as --{field}-column is not given."
                )
        roles |= {at: "text" if at in version else "any" for at in (*others, *version)}
        for row in table.rows(roles):
            own = dict(zip(fields, row, strict=False))
            features = (vector_as_list(one, _WIDEST_FEATURES) for one in row[len(columns) :])
            request = _one_request(dict(zip(names, features, strict=False)))
            outputs = dict(zip(self._outputs, map(vector_as_list, row[len(fields) :]), strict=False))
            event: dict[str, Any] = {
                "model": self._model,
                "request": request,
                "outputs": _one_answer(outputs),
            }
            if "time" in own:
                event["time_ms"] = self._time(own["time"])
            if version and row[-1] not in (None, ""):
                event["model_version"] = _text(row[-1])
            check_text(encode(event))
            key = own.get("id")
            label = self._label(vector_as_list(own.get("label")), event.get("time_ms") if key else None)
            if key and "label" in own:
                # With no request, nothing shows that two calls are the same.
                content = (encode(request) if names else table.place.encode()) + (label or b"")
                sightings.check_label(f"{key} {event.get('time_ms')}", content, table.place)
            self._add(table, key, event, label, sightings)
        if "label" in fields and (empty := len(self._rows) - self.label_count):
            table.notes.append(f"{counted(empty, 'row has', 'rows have')} no label.")

    def _add(
        self,
        table: Table,
        key: str | None,
        event: dict[str, Any],
        label: bytes | None,
        sightings: "_Sightings",
    ) -> None:
        """Keep a row for sending, with what tells it from the equal rows before it."""
        # A spreadsheet saves 1.0 as 1.
        content = _WHOLE.sub(b"", _encode_sorted([key, event]))
        self._calls_hash.update(content)
        self._calls_sum += int.from_bytes(digest := _digest(content))
        if key is None:
            own_id = f"{digest.hex()}-{sightings.count('', content)}"
            # Labels go to the first of equal rows, so that each finds the same call in any order of the rows.
            label_id = f"{digest.hex()}-{sightings.count('label', content)}" if label else ""
            return self._rows.append((table.place, own_id, encode(event), label_id, label))
        tags: dict[str, Any] = {}
        if "time_ms" in event:
            tags[IMPORT_TAG] = table.notation
            sides = {side: meaning_of(event[side], table.notation) for side in ("request", "outputs")}
            content = _encode_sorted(event | sides)
        # A table takes calls with one id, time and content for one call that was sent twice.
        if (count := sightings.count(key, content)) > 1:
            tags["occurrence"] = count
        self._rows.append((table.place, key, encode(event | {"tags": tags} if tags else event), key, label))

    def _time(self, value: Any) -> int:
        if value is None:
            raise DataError("the row has no time")
        # As text, a small number such as a spreadsheet's count of days is refused, and is no time in 1970.
        return time_of(_text(value), self._options.time_format)

    def _label(self, value: Any, call_time_ms: int | None) -> bytes | None:
        if value == "" or encode(value) == b"null":  # as infinity is too, which would withdraw a label
            return None
        # With a row, a list is one label, and not a label for each row of a batch.
        label = {"model": self._model, "label": value} | ({"row": 0} if type(value) is list else {})
        # An id such as a customer's comes again at other times, in this file or in another.
        text = encode(label if call_time_ms is None else label | {"call_time_ms": call_time_ms})
        decode_label(_with_id(text, "unknown"))
        self.label_count += 1
        return text

    def _id(self, key: str) -> str:
        """Return the file's own id, or else make one from the row's content and that of the whole file.

        A hash of the row alone would merge equal rows of two files, and let a redacted field be guessed.
        """
        return key if self._options.id else _digest(f"{self._calls_sum} {key}".encode()).hex()

    def events(self) -> Iterator[Message]:
        """Yield the events, each with an id."""
        return (Message(place, _with_id(event, self._id(key))) for place, key, event, _, _ in self._rows)

    def labels(self) -> Iterator[Message]:
        """Yield the labels, which have the ids of their events."""
        for place, _, _, key, label in self._rows:
            if label:
                yield Message(place, _with_id(label, call_id := self._id(key)), label_key(call_id))

    def send(self, settings: Settings, again: bool) -> str:
        """Send the events and then the labels, and return a sentence that says how many."""
        topic, events = settings.logs.topics[0], self.events()
        if self.label_count:
            run_loop(check_topic(settings, settings.labels.topics[0]))  # before any event is sent
        if not again:
            events = stamped(settings, topic, events, self._calls_hash.hexdigest(), every=True)
        sent = f"Sent {counted(send_all(settings, topic, events), 'event')} to {topic}"
        if self.label_count:
            # Labels get no stamp. The latest counts, so one that is sent again may be undoing a correction.
            topic = settings.labels.topics[0]
            sent += f" and {counted(send_all(settings, topic, self.labels()), 'label')} to {topic}"
        return f"{sent}."


def _text(value: Any) -> str:
    """Return a value as text. A whole number has no .0, which pandas adds in a column that has a gap."""
    return str(value).removesuffix(".0") if type(value) is float else str(value)


def _with_id(message: bytes, key: str) -> bytes:
    return b'{"id":%b,%b' % (encode(key), message[1:])


def _one_request(request: dict[str, Any]) -> dict[str, Any]:
    """Return a request that a worker reads as this one row, whatever the names of its columns."""
    signs = SIGNS_OF_ROWS & request.keys()
    if "batch_size" in signs or any(type(request[name]) in (list, dict) for name in signs):
        return {"dataframe_records": [request]}
    return request


def _one_answer(outputs: dict[str, Any]) -> dict[str, Any]:
    """Return outputs that a worker reads as this one row, also where they look like a server's response."""
    if not MARKS[RESPONSE].isdisjoint(outputs) and any(holds_object(raw(one)) for one in outputs.values()):
        return {"predictions": [outputs]}
    return {name: _one_output(value) for name, value in outputs.items()}


def _one_output(value: Any) -> Any:
    """Return an output as a tensor of one row. A worker takes a row that has one value for that value."""
    if type(value) is not list:
        return value
    return [[value]] if len(value) == 1 and type(value[0]) is not dict else [value]


class _Sightings:
    """Remembers the rows. It is a temporary database, so that memory doesn't grow."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE calls (id, content, count, PRIMARY KEY (id, content)) WITHOUT ROWID")
        self._db.execute("CREATE TABLE labels (id PRIMARY KEY, content, place) WITHOUT ROWID")

    def count(self, key: str, event: bytes) -> int:
        """Return how often this event has come with this id, this time included."""
        add = "INSERT INTO calls VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
        return int(self._db.execute(add, (key, _digest(event))).fetchone()[0])

    def check_label(self, key: str, content: bytes, place: str) -> None:
        """Raise DataError if the id has come with another request or label, as no label could then match."""
        add = "INSERT INTO labels VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET id = id RETURNING content, place"
        first, first_place = self._db.execute(add, (key, digest := _digest(content), place)).fetchone()
        if first != digest:
            raise DataError(
                f"the row has the id of {first_place}, so a label can't tell the two apart; "
                "leave out --id-column, and each row gets an id of its own"
            )

    def close(self) -> None:
        self._db.close()


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=12).digest()
