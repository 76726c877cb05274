"""Which rows a command works on."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import duckdb

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.cost import with_cost
from inferlog.pipeline.query.fields import find_scalar
from inferlog.pipeline.query.join import Join
from inferlog.pipeline.query.label_view import create_label_view, label_view_names
from inferlog.pipeline.query.labels import LabelSource, NoLabels, Note, Origin, known_at
from inferlog.pipeline.query.matching import CALL_COLUMNS, OWN_COLUMNS
from inferlog.pipeline.query.reach import reach_of
from inferlog.pipeline.query.sql import (
    ALL_TIMES,
    LABEL_CLASS,
    LABEL_NUMBER,
    class_of,
    literal,
    quoted,
)
from inferlog.pipeline.query.tables import NoTable
from inferlog.pipeline.query.unsplit import unsplit_warning
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.delta import Table
from inferlog.schemas.calls.call import FAILED

_OTHER_COLUMNS = f"* EXCLUDE ({', '.join([*CALL_COLUMNS, *OWN_COLUMNS])})"


@dataclass(frozen=True)
class SelectedRows:
    """The result of a selection, which can be queried for as long as its workspace is open."""

    workspace: Workspace
    model: str
    view: str  # has the table's columns and, with labels, `label`: JSON, or null where a row has none
    schema: Any  # Arrow's, of the table
    table_version: int
    join: Join | None  # how the labels fared, before `where` and `skip_failed` were applied
    label_origin: Origin | None

    def with_only(self, columns: Sequence[str]) -> Self:
        """Return the rows with only these columns, which are as in SELECT, beside those that a join keeps."""
        kept = ", ".join([*CALL_COLUMNS, *columns, *(["label", "label_ms"] if self.join else [])])
        return replace(self, view=self.workspace.create_view("narrowed", f"SELECT {kept} FROM {self.view}"))


@dataclass(frozen=True)
class Selection:
    """Some of one model's rows, with or without their labels."""

    model: str
    times: range = ALL_TIMES  # of the calls, in milliseconds: from `since` up to `until`
    where: str | None = None  # FIELD=VALUE, or a condition in SQL on the table's columns and `label`
    labels: LabelSource | None = None
    as_of: int | None = None  # ignore calls and labels that are dated, or were stored, after this time
    skip_failed: bool = False
    # If the caller needs only some columns, as for `SelectedRows.with_only`. A join then runs in tasks.
    columns: tuple[str, ...] = ()

    def run(self, workspace: Workspace, note: Note | None = None) -> SelectedRows:
        """Create the view of these rows, and return it. `note` is told of labels that were not used."""
        table, join, origin = workspace.table_of(self.model), None, None
        late = None if self.as_of is None else workspace.tables.stored_after(table, self.as_of)
        known = known_at(workspace, self.as_of, late)
        if self.labels:
            join, origin = self._join(workspace, table, self.labels, known, note or workspace.tables.warn)
            view = join.view
        else:
            view = workspace.create_view("known", f"FROM {workspace.read(table, self.times)} WHERE {known}")
            view = with_cost(workspace, view, table.schema, self.model)
        if self.skip_failed:
            view = workspace.create_view("succeeded", f"FROM {view} WHERE NOT {FAILED}")
        if self.where:
            view = self._filtered(workspace, view, condition_of(self.where, table.schema))
        rows = SelectedRows(workspace, self.model, view, table.schema, table.version, join, origin)
        return rows.with_only(self.columns) if self.columns and self.where and join else rows

    def _join(
        self, workspace: Workspace, table: Table, source: LabelSource, known: str, note: Note
    ) -> tuple[Join, Origin]:
        stored = source.load(workspace, self.model, self.as_of, note)
        # A label for a field's value, such as a customer, is for calls of any time, and no index has those.
        reach = reach_of(workspace, table, stored, ALL_TIMES if source.join_on else self.times, known)
        labels = source.for_join(workspace, reach.labels)
        if not workspace.row(f"FROM {labels} LIMIT 1"):
            lack_member = workspace.row(f"FROM {reach.labels} LIMIT 1")
            if lack_member or not reach.has_earlier_labels:
                raise source.none_found(self.model, self.as_of)
        calls = with_cost(workspace, reach.calls, table.schema, self.model)
        # The condition may name any column.
        columns = (_OTHER_COLUMNS,) if self.columns and self.where else self.columns
        join = Join(workspace, calls, table, self.times, labels, source, reach.is_elsewhere, columns)
        if warning := unsplit_warning(workspace, reach.calls, table.schema):
            note(warning)
        join.check()
        for text in join.notes:
            note(text)
        if not join.counts.matched:
            where = "in this time range" if self.times != ALL_TIMES else "left after erasure or expiry"
            raise NoLabels(f"{self.model!r} has no calls {where}")
        return join, stored.origin(reach.labels)

    def _filtered(self, workspace: Workspace, view: str, condition: str) -> str:
        query = f"FROM {view} WHERE {condition}"
        if self.labels:
            # The condition sees a number or text in place of JSON, so both label > 3 and label = 'good' work.
            (has_text,) = workspace.row(
                f"SELECT bool_or({LABEL_NUMBER} IS NULL) FROM {view} WHERE label NOTNULL"
            )
            query = f"""
                SELECT * EXCLUDE (label, label_json), label_json AS label
                FROM (SELECT * REPLACE ({LABEL_CLASS if has_text else LABEL_NUMBER} AS label),
                             label AS label_json FROM {view})
                WHERE {condition}
            """
        try:
            view = workspace.create_view("filtered", query)
            workspace.row(f"SELECT count(*) FROM {view}")  # so that a cast fails here, not mid-command
        except (duckdb.ProgrammingError, duckdb.DataError) as error:
            raise SetupError(f"--where: {str(error).partition('LINE ')[0].strip()}") from None
        return view


def condition_of(where: str, schema: Any) -> str:
    """Return `where` as SQL. In FIELD=VALUE the value needs no quotes, and 1, 1.0 and true are the same."""
    if found := re.fullmatch(r"""([\w.]+)=(?!(?:request|outputs|tags)\.)([^\s'"()]+)""", where):
        path, value = found.groups()
        if path == "label":
            return with_label_json(label_equals(value))
        with suppress(SetupError):
            return find_scalar(schema, path).equals(value)
    return f"({where}\n)"  # the line break ends a comment


def label_equals(value: str) -> str:
    """Return SQL for whether the JSON in `label` is of the same class as this value."""
    return f"{LABEL_CLASS} = {literal(class_of(value) or '')}"


def with_label_json(condition: str) -> str:
    """Return a condition on `LABEL_CLASS` as `where` takes it, in which the label's JSON is `label_json`."""
    return condition.replace(LABEL_CLASS, "class_of(scalar_of(label_json))")


def select_each(workspace: Workspace, models: list[str], times: range) -> list[SelectedRows]:
    """Return each model's rows in a time range. One without a table is left out, unless none has a table."""
    selected, missing = [], []
    for model in models:
        try:
            selected.append(Selection(model, times).run(workspace))
        except NoTable as error:
            missing.append(error)
    if missing and not selected:
        raise missing[0]
    for cause in missing:
        workspace.tables.warn(f"Left out: {cause}.")
    return selected


def create_model_views(workspace: Workspace, models: list[str], times: range) -> None:
    """Create a view of each model's rows under the model's own name, and one of its labels, for SQL."""
    uses = Counter(model.encode().lower() for model in models)  # DuckDB ignores case only in ASCII
    distinct = [model for model in models if uses[model.encode().lower()] == 1 and "\0" not in model]
    for model in models:
        if model not in distinct:
            workspace.tables.warn(
                f"{model!r} has no view, since SQL ignores case; choose one model by its name."
            )
    of_labels = label_view_names(workspace.tables.models())
    for rows in select_each(workspace, distinct, times):
        create_label_view(workspace, of_labels[rows.model], rows.model, times)
        workspace.db.execute(f"CREATE VIEW main.{quoted(rows.model)} AS FROM {rows.view}")
