"""Finds the calls that only a table still has, since their log file has expired."""

from collections import defaultdict

from inferlog.pipeline.admin.erasure.search import Search
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.tables.delta import Table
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
