"""Reads a candidate's answers from the file of a batch job: CSV, Parquet or JSONL."""

import io
from collections.abc import Iterator
from typing import Any

import msgspec

from inferlog.pipeline.compare.answers import Answers
from inferlog.pipeline.compare.calls import Calls, Note
from inferlog.pipeline.imports.table import TableOptions, open_table, vector_as_list
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.query.fields import fields_of, members_of
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import REQUEST_HASH, number_of, text_of
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import lines_of, open_input, without_secrets
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import DecimalMark
from inferlog.schemas.files.column_types import Role
from inferlog.schemas.files.csv_reader import column_key
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.files.log_line import Row, decode_line
from inferlog.schemas.json_text import check_text, null_non_finite
from inferlog.schemas.limits import MAX_ROWS

# A job that scores a set of `dataset` may well keep these columns.
_NO_OUTPUTS = {"id", "row", "time", "date", "weight", "label", "model", "model_version"}
_NEEDS_ID = "the file needs the column id, with each call's id"


class Predictions:
    """A file's predictions. Making this reads the file, and leaves out the calls that it doesn't cover."""

    def __init__(
        self,
        calls: Calls,
        url: str,
        storage: StorageSettings,
        output: str | None,
        decimal: DecimalMark | None,
    ) -> None:
        self._calls, self._name, self._output = calls, without_secrets(url), output
        self._answers, schema = Answers(calls.workspace), calls.selected.schema
        self._logged = {column_key(one.keys[-1]) for one in members_of(schema, ("outputs",))}
        inputs = (one for one in fields_of(schema) if one.names[0] == "request")
        self._others = _NO_OUTPUTS | {column_key(".".join(one.keys[1:])) for one in inputs}
        with open_input(url, storage) as stream:
            is_jsonl = kind_of(stream.peek()) is Kind.JSONL
            for row in self._jsonl(stream) if is_jsonl else self._table(stream, decimal, calls.note):
                self._answers.add(
                    row, 8 * sum(len(one) for one in row["outputs"].values() if type(one) is list)
                )
        self._view = self._distinct(self._answers.view())
        self._match()

    def beside_calls(self) -> SelectedRows:
        """Return the calls that the file has rows of, with its predictions as their outputs."""
        joined = f"{self._calls.view} calls JOIN {self._view} answers USING (id, row)"
        return self._answers.beside(self._calls, joined)

    def _outputs_among(self, names: list[str]) -> list[str]:
        """Return the columns that are named like a logged output, or else all that may hold one."""
        if self._output:
            wanted = column_key(self._output.removeprefix("outputs.").partition(".")[0])
            found = [name for name in names if column_key(name) == wanted]
        else:
            found = [name for name in names if column_key(name) in self._logged - {"id", "row"}]
            # A column `label` is as likely to be the truth, which the job has kept beside its output.
            rest = [name for name in names if column_key(name) not in self._others]
            if rest and set(map(column_key, found)) == {"label"}:
                raise DataError(
                    f"the model's output could be {listed(map(repr, found + rest), 10)}; "
                    "name it with --candidate-output"
                )
            found = found or rest
        if not found:
            raise DataError(f"no column holds a prediction; there are {listed(map(repr, names), 20)}")
        return found

    def _table(self, stream: io.BufferedReader, decimal: DecimalMark | None, note: Note) -> Iterator[Row]:
        with open_table(stream, self._name, TableOptions(decimal=decimal), {"id": _NEEDS_ID}) as table:
            id_at, row_at = table.require("id", _NEEDS_ID), table.find("row")
            names = self._outputs_among([table.names[at] for at in table.others((id_at, row_at))])
            roles: dict[int, Role] = {id_at: "id", **{table.names.index(name): "result" for name in names}}
            for id, *values in table.rows(roles if row_at is None else roles | {row_at: "any"}):
                outputs = dict(zip(names, map(vector_as_list, values), strict=False))
                yield _row(id, None if row_at is None else values[-1], outputs)
        for text in table.notes:
            note(text)

    def _jsonl(self, stream: io.BufferedReader) -> Iterator[Row]:
        keys, names = list[str](), list[str]()
        for number, line in lines_of(stream, self._name):
            try:
                check_text(line)
                members = decode_line(null_non_finite(line)[0])
                if list(members) != keys:
                    keys = list(members)
                    has_more = any(column_key(key) not in ("id", "row") for key in keys)
                    names = self._outputs_among(keys) if has_more else []
                own = {column_key(key): value for key, value in members.items()}
                if not (id := text_of(own.get("id"))):
                    raise DataError(_NEEDS_ID)
                yield _row(id, own.get("row"), {name: members[name] for name in names})
            except (DataError, msgspec.DecodeError) as error:
                raise DataError(f"{self._name}, line {number}: {error}") from None

    def _distinct(self, view: str) -> str:
        """Return a table with one row for each id and row, and `has_row`. Refuse two that disagree."""
        workspace = self._calls.workspace
        if "outputs" not in self._answers.columns.schema().names:
            raise DataError(f"{self._name}: every prediction is empty")
        own = "id, coalesce(row, 0) AS row, row NOTNULL AS has_row, outputs, rescued"
        table = workspace.create_table("predictions", f"SELECT DISTINCT {own} FROM {view}")
        nulls = "NULL::VARCHAR AS error, NULL::BIGINT AS http_status, NULL::BIGINT AS eval_duration_us"
        return workspace.create_view(
            "predictions", f"SELECT *, {nulls}, NULL::VARCHAR AS model_version FROM {table}"
        )

    def _match(self) -> None:
        calls, workspace, view = self._calls, self._calls.workspace, self._view
        of_file, of_calls = workspace.row(f"SELECT (SELECT min(id) FROM {view}), min(id) FROM {calls.view}")
        rowless = f"SELECT id FROM {view} WHERE NOT has_row"
        if found := workspace.row(
            f"SELECT id FROM {calls.view} WHERE batch_size > 1 AND id IN ({rowless}) LIMIT 1"
        ):
            raise DataError(
                f"{self._name}: the call {found[0][:40]!r} is a batch, so the file needs the column row"
            )
        if not workspace.row(f"SELECT 1 FROM {calls.view} SEMI JOIN {view} USING (id, row) LIMIT 1"):
            raise DataError(
                f"{self._name}: no prediction fits a call that is compared: "
                f"a call's id is {of_calls[:40]!r}, and one in the file is {of_file[:40]!r}"
            )
        (unused,) = workspace.row(f"SELECT count(*) FROM {view} ANTI JOIN {calls.view} USING (id, row)")
        if unused:
            calls.note(f"Not used: {counted(unused, 'prediction')} that fit none of these calls.")
        calls.leave_out("not_in_file", f"SELECT call FROM {calls.view} ANTI JOIN {view} USING (id)")
        if "request" in calls.selected.schema.names:
            differ = f"min({REQUEST_HASH}) <> max({REQUEST_HASH})"
            shared = f"SELECT id FROM {calls.view} GROUP BY id, row HAVING {differ}"
            calls.leave_out("shared_id", f"SELECT call FROM {calls.view} WHERE id IN ({shared})")
        used = f"{view} SEMI JOIN {calls.view} USING (id, row)"
        if twice := workspace.row(f"SELECT id FROM {used} GROUP BY id, row HAVING count(*) > 1 LIMIT 1"):
            raise DataError(
                f"{self._name}: a row of the call {twice[0][:40]!r} has two different predictions"
            )
        (lacking,) = workspace.row(f"SELECT count(*) FROM {calls.view} ANTI JOIN {view} USING (id, row)")
        if lacking:
            calls.note(
                f"Left out: {counted(lacking, 'row')} of batches that the file has only other rows of."
            )


def _row(id: str, number: Any, outputs: Row) -> Row:
    if number is None:
        return {"id": id, "outputs": outputs}
    if (row := number_of(number)) is None or not row.is_integer() or not 0 <= row < MAX_ROWS:
        raise DataError("`row` is not a whole number from 0 on")
    return {"id": id, "row": int(row), "outputs": outputs}
