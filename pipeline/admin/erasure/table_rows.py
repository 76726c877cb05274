"""Rows that only a table still has, since their log file has expired."""

from collections import defaultdict

import pyarrow as pa

from inferlog.pipeline.admin.erasure.place import Search
from inferlog.pipeline.query.tables import ALL_TIMES, Tables
from inferlog.pipeline.tables.delta import Table
from inferlog.pipeline.tables.rows import as_logged


def lone_matches(
    tables: Tables, table: Table, search: Search, stored: list[str]
) -> dict[str, list[tuple[int, int]]]:
    """By log file, the line and row of each."""
    target, view = search.target, tables.view(table, ALL_TIMES, "searched").view
    tables.db.register("stored", pa.table({"path": pa.array(stored, pa.string())}))
    rows = f"SELECT * EXCLUDE (time) FROM {view} WHERE file NOT IN (FROM stored)"
    text = f"concat(rescued, to_json({target.root}))" if target.root in table.schema.names else "rescued"
    needles = [needle.decode() for needle in (*(target.needles or [b""]), target.escape)]
    hints = " OR ".join([f"contains({text}, ?)"] * len(needles))
    found = defaultdict(list)
    for row in tables.fetch(f"{rows} AND ({hints})", needles):
        if target.matches(as_logged(row, table.schema)):
            found[row["file"]].append((row["line"], row["row"]))
            search.add_call(table.model, row)
    return dict(found)
