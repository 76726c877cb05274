"""Which rows a command works on."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import duckdb

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.cost import with_cost
from inferlog.pipeline.query.fields import find_scalar
from inferlog.pipeline.query.join import Join
from inferlog.pipeline.query.label_view import create_label_view, label_view_names
from inferlog.pipeline.query.labels import LabelSource, NoLabels, Origin, committed_before
from inferlog.pipeline.query.sql import (
    ALL_TIMES,
    LABEL_CLASS,
    LABEL_NUMBER,
    class_of,
    during,
    literal,
    quoted,
)
from inferlog.pipeline.query.tables import NoTable
from inferlog.pipeline.query.workspace import Workspace
from inferlog.schemas.calls.call import FAILED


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


@dataclass(frozen=True)
class Selection:
    """Some of one model's rows, with or without their labels."""

    model: str
    times: range = ALL_TIMES  # of the calls, in milliseconds: from `since` up to `until`
    where: str | None = None  # FIELD=VALUE, or a condition in SQL on the table's columns and `label`
    labels: LabelSource | None = None
    as_of: int | None = None  # ignore calls and labels that are dated, or were stored, after this time
    skip_failed: bool = False

    def run(self, workspace: Workspace, note: Callable[[str], None] | None = None) -> SelectedRows:
        """Create the view of these rows, and return it. `note` is told of labels that were not used."""
        table, join, origin = workspace.table_of(self.model), None, None
        # A join looks at calls outside the time range too, since one of them may have used the same id.
        view = workspace.read(table, ALL_TIMES if self.labels else self.times)
        view = with_cost(workspace, view, table.schema, self.model)
        if self.as_of is not None:
            view = self._known_at(workspace, view, self.as_of)
        if self.labels:
            note = note or workspace.tables.warn
            labels, origin = self.labels.load(workspace, self.model, self.as_of, note)
            join = Join(workspace, view, table.schema, self.times, labels, self.labels)
            join.check()
            for text in join.notes:
                note(text)
            if not join.counts.matched:
                where = "in this time range" if self.times != ALL_TIMES else "left after erasure or expiry"
                raise NoLabels(f"{self.model!r} has no calls {where}")
            view = join.view
        if self.skip_failed:
            view = workspace.create_view("succeeded", f"FROM {view} WHERE NOT {FAILED}")
        if self.where:
            view = self._filtered(workspace, view, condition_of(self.where, table.schema))
        return SelectedRows(workspace, self.model, view, table.schema, table.version, join, origin)

    def _known_at(self, workspace: Workspace, view: str, as_of: int) -> str:
        committed = list(workspace.tables.log_files(self.model))
        known = {file.path for file in committed_before(committed, as_of)}
        condition = during(range(as_of))
        if late := [file.path for _, file in committed if file.path not in known]:
            condition += f" AND file NOT IN (FROM {workspace.create_table('late', 'SELECT unnest(?)', late)})"
        return workspace.create_view("known", f"FROM {view} WHERE {condition}")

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
        as_class = literal(class_of(value) or "")
        if path == "label":
            return f"class_of(scalar_of(label_json)) = {as_class}"
        with suppress(SetupError):
            field = find_scalar(schema, path)
            if field.holds_numbers:
                return f"{field.as_class} = {as_class}"
            return f"{field.text} = {literal(value)}"
    return f"({where}\n)"  # the line break ends a comment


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
