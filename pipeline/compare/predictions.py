"""Reads a candidate's answers from the file of a batch job: CSV, Parquet or JSONL."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from inferlog.pipeline.compare.answers import Answers
from inferlog.pipeline.compare.calls import WARNING, Calls
from inferlog.pipeline.imports.table import TableOptions, open_table, table_files, vector_as_list
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.query.fields import fields_of, members_of
from inferlog.pipeline.query.items import item_text
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import REQUEST_HASH, number_of, text_of
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import lines_of, open_input, without_secrets
from inferlog.schemas.calls.times import moment_of
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import time_of
from inferlog.schemas.files.column_types import Role
from inferlog.schemas.files.csv_reader import column_key
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.files.log_line import Row, decode_line
from inferlog.schemas.json_text import check_text, null_non_finite
from inferlog.schemas.limits import MAX_ROWS

# A job that scores a set of `dataset` may well keep these columns.
_NO_OUTPUTS = {"id", "row", "item", "time", "date", "weight", "label", "model", "model_version"}
_NEEDS_ID = "--id-column names the column that has each call's id"
_ROLES: dict[str, Role] = {"id": "id", "row": "any", "item": "any", "time": "time"}


@dataclass(frozen=True)
class PredictionsFile:
    url: str
    storage: StorageSettings
    options: TableOptions
    output: str | None  # the column, if the user has named it

    @property
    def name(self) -> str:
        return without_secrets(self.url)


class Predictions:
    """A file's predictions. Making this reads the file, and leaves out the calls that it doesn't cover."""

    def __init__(self, calls: Calls, file: PredictionsFile) -> None:
        self._calls, self._file, self._answers = calls, file, Answers(calls.workspace)
        self._item = calls.selected.join.item if calls.selected.join else None
        # The calls whose id other requests have too. Only their time tells them apart.
        differ = (
            f"min({REQUEST_HASH}) <> max({REQUEST_HASH})"
            if "request" in calls.selected.schema.names
            else "false"
        )
        self._shared = calls.workspace.create_table(
            "shared", f"SELECT DISTINCT id FROM {calls.view} GROUP BY id, row HAVING {differ}"
        )
        self._notes: dict[str, None] = {}
        for url in table_files(file.url, file.storage):
            with open_input(url, file.storage) as stream:
                for row in (self._jsonl if kind_of(stream.peek()) is Kind.JSONL else self._table)(stream):
                    self._answers.add(
                        row, 8 * sum(len(one) for one in row["outputs"].values() if type(one) is list)
                    )
        for text in self._notes:
            calls.note(text)
        try:
            self._matched = self._match(self._answers.view())
        except DataError as error:
            raise DataError(f"{file.name}: {error}") from None
        calls.leave_out("shared_id", f"SELECT call FROM {self._matched} WHERE is_ambiguous")
        calls.leave_out(
            "not_in_file", f"SELECT call FROM {calls.view} ANTI JOIN {self._matched} USING (call)"
        )
        lacking = f"SELECT count(*) FROM {calls.view} ANTI JOIN {self._matched} USING (call, row)"
        if count := calls.workspace.row(lacking)[0]:
            calls.note(f"The file has no prediction for {counted(count, 'row')} of the batches that it has.")

    def beside_calls(self, is_ranking: bool) -> SelectedRows:
        """Return the calls with the file's predictions as their outputs.

        A row that the file lacks is left out, but in a ranking it counts as not returned.
        """
        join = "LEFT JOIN" if is_ranking else "JOIN"
        return self._answers.beside(
            self._calls, f"{self._calls.view} calls {join} {self._matched} answers USING (call, row)"
        )

    def _columns(self, names: list[str]) -> "_Columns":
        """Return what the columns with these names are for."""
        by_key, options = {column_key(name): name for name in names}, self._file.options
        wanted = {"id": [options.id or "id"], "row": ["row"]}
        wanted |= {"item": ["item", self._item.keys[-1]]} if self._item else {}
        if self._calls.workspace.row(f"FROM {self._shared} LIMIT 1"):
            wanted["time"] = [options.time or "time"]
        keys = {
            key: by_key[one] for key, some in wanted.items() for one in map(column_key, some) if one in by_key
        }
        if "id" not in keys:
            raise DataError(f"no column is named {options.id or 'id'!r}; {_NEEDS_ID}")
        others = [name for name in names if name not in keys.values()]
        return _Columns(keys, self._outputs_among(others) if others else {}, options.time_format)

    def _outputs_among(self, names: list[str]) -> dict[str, str | list[str]]:
        """Return by output the column that holds it, or the columns that hold the items of its list."""
        schema, named = self._calls.selected.schema, self._file.output
        logged = {column_key(one.keys[-1]): one for one in members_of(schema, ("outputs",))}
        inputs = {
            column_key(".".join(one.keys[1:])) for one in fields_of(schema) if one.names[0] == "request"
        }
        found = [name for name in names if column_key(name) in logged]
        rest = [name for name in names if column_key(name) not in {*_NO_OUTPUTS, *inputs, *logged}]
        # A job may have added its answer beside the logged one, or beside the true label.
        rivals = [
            name
            for name in rest
            if any(one == "label" or one in column_key(name) for one in map(column_key, found))
        ]
        if named:
            wanted = column_key(named.removeprefix("outputs.").partition(".")[0])
            found = [name for name in names if column_key(name) == wanted]
        elif rivals and not (len(found) > 1 and "label" in map(column_key, found)):
            choices = listed(map(repr, found + rivals), 10)
            raise DataError(f"the candidate's output could be {choices}; name it with --candidate-output")
        elif found and rest:
            used, unused = (listed(map(repr, some), 5) for some in (found, rest))
            self._notes[f"{WARNING} took {used} for the candidate's answers, and not {unused}."] = None
        elif len(rest) > 1:
            for one in (one for one in logged.values() if one.depth and one.holds_numbers):
                if self._calls.workspace.row(f"SELECT max(len({one.items})) FROM {self._calls.view}") == (
                    len(rest),
                ):
                    self._notes[f"Read the columns {listed(map(repr, rest), 5)} as the list {one}."] = None
                    return {one.keys[-1]: rest}
        if not (found := found if named else found or rest):
            raise DataError(f"no column holds a prediction; there are {listed(map(repr, names), 20)}")
        return {name: name for name in found}

    def _table(self, stream: io.BufferedReader) -> Iterator[Row]:
        options = self._file.options
        with open_table(stream, self._file.name, options, {options.id or "id": _NEEDS_ID}) as table:
            columns = self._columns([table.names[at] for at in table.others(())])
            roles: dict[str, Role] = {name: _ROLES[key] for key, name in columns.keys.items()}
            for own in columns.outputs.values():
                roles |= dict.fromkeys([own] if isinstance(own, str) else own, "result")
            for values in table.rows({table.names.index(name): role for name, role in roles.items()}):
                yield columns.row(dict(zip(roles, values, strict=True)))
        self._notes |= dict.fromkeys(table.notes)

    def _jsonl(self, stream: io.BufferedReader) -> Iterator[Row]:
        known: dict[tuple[str, ...], _Columns] = {}
        for number, line in lines_of(stream, self._file.name):
            try:
                check_text(line)
                members = decode_line(null_non_finite(line)[0])
                if (keys := tuple(members)) not in known:
                    known[keys] = self._columns(list(keys))
                yield known[keys].row(members)
            except (DataError, msgspec.DecodeError) as error:
                raise DataError(f"{self._file.name}, line {number}: {error}") from None

    def _match(self, view: str) -> str:
        """Create a table of the predictions by the `call` and `row` that each is of, and return its name."""
        calls, workspace, schema = self._calls, self._calls.workspace, self._answers.columns.schema()
        if "outputs" not in schema.names:
            raise DataError("every prediction is empty")
        place, own_place = "calls.row::VARCHAR", "coalesce(row, 0)::VARCHAR"
        if self._item and "tags" in schema.names:  # which says more than a row's number, and can't be off
            place, own_place = item_text(calls.selected.schema, self._item), "tags.item"
        else:
            self._check_rows(view)
        own = f"SELECT id, {own_place} AS place, time AS own_time, outputs, rescued FROM {view}"
        is_shared = f"id IN (FROM {self._shared}) AS is_shared"
        rows = f"SELECT call, row, id, time, {place} AS place, {is_shared} FROM {calls.view} calls"
        query = f"""
            SELECT DISTINCT call, row, id, outputs, rescued,
                   is_shared AND epoch(own_time) = 0 AS is_ambiguous,
                   NULL::VARCHAR AS error, NULL::BIGINT AS http_status, NULL::BIGINT AS eval_duration_us,
                   NULL::VARCHAR AS model_version
            FROM ({rows}) JOIN ({own}) USING (id, place)
            WHERE NOT is_shared OR epoch(own_time) = 0 OR own_time = time
        """
        matched = workspace.create_table("predictions", query)
        if not workspace.row(f"FROM {matched} LIMIT 1"):
            of_file, of_calls = workspace.row(
                f"SELECT (SELECT min(id) FROM {view}), min(id) FROM {calls.view}"
            )
            raise DataError(
                "no prediction fits a call that is compared: "
                f"a call's id is {of_calls[:40]!r}, and one in the file is {of_file[:40]!r}"
            )
        twice = f"SELECT min(id) FROM {matched} WHERE NOT is_ambiguous GROUP BY call, row HAVING count(*) > 1"
        if found := workspace.row(f"{twice} ORDER BY 1 LIMIT 1"):
            raise DataError(f"a row of the call {found[0][:40]!r} has two different predictions")
        if unused := workspace.row(f"SELECT count(*) FROM {view} ANTI JOIN {calls.selected.view} USING (id)")[
            0
        ]:
            calls.note(f"Not used: {counted(unused, 'prediction')} whose id none of the selected calls has.")
        return matched

    def _check_rows(self, view: str) -> None:
        calls, workspace = self._calls, self._calls.workspace
        rowless = f"batch_size > 1 AND id IN (SELECT id FROM {view} WHERE row IS NULL)"
        if found := workspace.row(f"SELECT id FROM {calls.view} WHERE {rowless} LIMIT 1"):
            raise DataError(f"the call {found[0][:40]!r} is a batch, so the file needs the column row")
        sizes = f"SELECT id, max(coalesce(batch_size, 1)) AS size FROM {calls.view} GROUP BY id"
        if found := workspace.row(
            f"SELECT id, row FROM {view} JOIN ({sizes}) USING (id) WHERE row >= size LIMIT 1"
        ):
            raise DataError(f"the call {found[0][:40]!r} has no row {found[1]}; rows are counted from 0")


@dataclass(frozen=True)
class _Columns:
    """The names of a file's columns by what they hold."""

    keys: dict[str, str]  # id, and maybe row, item and time
    outputs: dict[str, str | list[str]]
    time_format: str | None

    def row(self, cells: Row) -> Row:
        """Return one of the file's rows with an envelope's members."""
        own = {key: cells[name] for key, name in self.keys.items() if cells[name] is not None}
        if not (id := text_of(own.get("id"))):
            raise DataError("the row has no id")
        outputs = {
            key: _finite(cells[name]) if isinstance(name, str) else [_finite(cells[one]) for one in name]
            for key, name in self.outputs.items()
        }
        row: Row = {"id": id, "outputs": outputs}
        if "row" in own:
            if (
                (number := number_of(own["row"])) is None
                or not number.is_integer()
                or not 0 <= number < MAX_ROWS
            ):
                raise DataError("`row` is not a whole number from 0 on")
            row["row"] = int(number)
        if "item" in own:
            row["tags"] = {"item": text_of(own["item"])}
        if "time" in own:
            row["time"] = moment_of(time_of(own["time"], self.time_format))
        return row


def _finite(value: Any) -> Any:
    """Return a cell's value, with null for infinity as in a log line."""
    return (value if math.isfinite(value) else None) if type(value) is float else vector_as_list(value)
