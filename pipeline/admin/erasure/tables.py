"""Finds the calls and the labels that only a table still has, since their own file has expired."""

from collections import defaultdict

from inferlog.pipeline.admin.erasure.labels_and_letters import Labels
from inferlog.pipeline.admin.erasure.search import Search
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.tables.delta import Table
from inferlog.pipeline.tables.label_file import as_stored
from inferlog.pipeline.tables.rows import as_logged


def table_only_matches(
    tables: Tables, table: Table, search: Search, stored: list[str]
) -> dict[str, list[tuple[int, int]]]:
    """Return the line and row of each match in a table, by log file, leaving out the `stored` files."""
    target = search.target
    parts = [
        "rescued",
        "id",
        "response_id",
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
            if target.matches(logged := as_logged(row, table.schema)):
                found[row["file"]].append((row["line"], row["row"]))
                search.add_call(table.model, logged)
    return dict(found)


def table_only_labels(
    tables: Tables, table: Table, labels: Labels, stored: list[str]
) -> dict[str, list[tuple[int, int]]]:
    """Return the line and row of each match in a label table, by file, leaving out the `stored` files.

    A batch's list of labels goes whole, since a rewrite can only name the rows that a table must drop.
    """
    found = defaultdict(list)
    with Workspace(tables) as workspace:
        files = workspace.create_table("stored", "SELECT unnest(?::VARCHAR[])", stored)
        for row in workspace.records(f"FROM {workspace.read(table)} WHERE file NOT IN (FROM {files})"):
            if labels.matches(as_stored(row, table.model)):
                found[row["file"]].append((row["line"], row["row"] or 0))
    return dict(found)
