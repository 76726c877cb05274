"""Turns a CSV or Parquet file of past predictions into an event for each row, and its label if it has one."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.client.messages import label_key
from inferlog.pipeline.imports.scratch import Scratch
from inferlog.pipeline.imports.table import Table, TableOptions, open_table
from inferlog.pipeline.kafka.connection import check_topic, run_loop
from inferlog.pipeline.kafka.send import Message, send_all, stamped
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import open_input, without_secrets
from inferlog.schemas.calls.body import RESPONSE, holds_object, raw
from inferlog.schemas.calls.protocols import MARKS
from inferlog.schemas.calls.rows import SIGNS_OF_ROWS
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import time_of
from inferlog.schemas.files.column_types import Role
from inferlog.schemas.files.csv_reader import column_key
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_TENSORS
from inferlog.schemas.messages.label import decode_label

_encode = msgspec.json.Encoder().encode
_USUAL_NAMES = {"id": "id", "time": "time", "timestamp": "time", "label": "label"}


class Predictions:
    """A file that has been read and checked to its end. Making one raises DataError at a wrong row."""

    def __init__(
        self, url: str, storage: StorageSettings, model: str, outputs: Sequence[str], options: TableOptions
    ) -> None:
        self._model, self._outputs, self._options = model, outputs, options
        # Each row's place, its id if it has one, the event without its id, and its label if it has one.
        self._rows: Scratch[tuple[str, str | None, bytes, bytes | None]] = Scratch()
        # These follow from the values, and so are the same however the file was saved. Labels are apart,
        # so that a file which has gained labels still stands for the same calls.
        self._calls_hash, self._labels_hash = hashlib.sha256(), hashlib.sha256()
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
        names = [table.names[at] for at in others]
        for name in names:
            if (field := _USUAL_NAMES.get(column_key(name))) and field not in fields:
                table.notes.append(
                    f"The column {name!r} is part of the request, as --{field}-column is not given."
                )
        for row in table.rows(roles | dict.fromkeys(others, "any")):
            own = dict(zip(fields, row, strict=False))
            request = _encode(_one_request(dict(zip(names, row[len(columns) :], strict=True))))
            event: dict[str, Any] = {"model": self._model, "request": Raw(request)}
            event["outputs"] = _one_answer(dict(zip(self._outputs, row[len(fields) :], strict=False)))
            if "time" in own:
                event["time_ms"] = self._time(own["time"])
            check_text(text := _encode(event))
            label = self._label(own.get("label"))
            if key := own.get("id"):
                if "label" in own:
                    # With no request, nothing shows that two calls are the same.
                    content = (request if names else table.place.encode()) + (label or b"")
                    sightings.check_label(key, content, table.place)
                # A table takes calls with one id, time and content for one call that was sent twice.
                if (count := sightings.count(key, text)) > 1:
                    text = _encode(event | {"tags": {"occurrence": count}})
            self._rows.append((table.place, key, text, label))
            # A spreadsheet saves 1.0 as 1.
            self._calls_hash.update(_encode(key) + text.replace(b".0,", b",").replace(b".0}", b"}"))
            self._labels_hash.update((label or b"") + b"\n")
        if "label" in fields and (empty := len(self._rows) - self.label_count):
            table.notes.append(f"{counted(empty, 'row has', 'rows have')} no label.")

    def _time(self, value: Any) -> int:
        if value is None:
            raise DataError("the row has no time")
        # As text, a small number such as a spreadsheet's count of days is refused, and is no time in 1970.
        return time_of(str(value), self._options.time_format)

    def _label(self, value: Any) -> bytes | None:
        if value == "" or _encode(value) == b"null":  # as infinity is too, which would withdraw a label
            return None
        # With a row, a list is one label, and not a label for each row of a batch.
        text = _encode({"model": self._model, "label": value} | ({"row": 0} if type(value) is list else {}))
        decode_label(_with_id(text, "unknown"))
        self.label_count += 1
        return text

    def _identified(self) -> Iterator[tuple[str, str, bytes, bytes | None]]:
        prefix = self._calls_hash.hexdigest()[:16]
        for number, (place, key, event, label) in enumerate(self._rows, 1):
            yield place, key or f"{prefix}-{number}", event, label

    def events(self) -> Iterator[Message]:
        """Yield the events. A row without an id gets one from the file's content and the row's number."""
        return (Message(place, _with_id(event, key)) for place, key, event, _ in self._identified())

    def labels(self) -> Iterator[Message]:
        """Yield the labels, which have the ids of their events."""
        rows = self._identified()
        return (
            Message(place, _with_id(label, key), label_key(key)) for place, key, _, label in rows if label
        )

    def send(self, settings: Settings, again: bool) -> str:
        """Send the events and then the labels, and return a sentence that says how many."""
        origin = self._calls_hash.hexdigest()
        parts = [("event", settings.logs.topics[0], self.events(), origin)]
        if self.label_count:
            parts += [
                ("label", settings.labels.topics[0], self.labels(), origin + self._labels_hash.hexdigest())
            ]
            run_loop(check_topic(settings, settings.labels.topics[0]))  # before any event is sent
        sent = []
        for kind, topic, messages, content in parts:
            messages = messages if again else stamped(settings, topic, messages, content, every=True)
            sent.append(f"{counted(send_all(settings, topic, messages), kind)} to {topic}")
        return f"Sent {' and '.join(sent)}."


def _with_id(message: bytes, key: str) -> bytes:
    return b'{"id":%b,%b' % (_encode(key), message[1:])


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
    """Remembers the rows that have an id. It is a temporary database, so that memory doesn't grow."""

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
