"""Tables from before format version 3, in which a data frame or its like could be left whole in one row."""

import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from inferlog.pipeline.tables.columns import Columns, may_hold_rows
from inferlog.pipeline.tables.delta import FORMAT, Table
from inferlog.pipeline.tables.rows import as_logged, typed_rows, with_derived_columns
from inferlog.schemas.calls.body import REQUEST, RESPONSE
from inferlog.schemas.calls.protocols import MARKS
from inferlog.schemas.files.log_line import Row, split_further

FORMAT_VERSION = 3


def is_outdated(table: Table) -> bool:
    """Return whether some rows of the table would have other columns if they were read today."""
    return table.mark(FORMAT) < FORMAT_VERSION and any(
        may_hold_rows(field, side)
        for name, side in (("request", REQUEST), ("outputs", RESPONSE))
        for field in (table.schema.field(name).type if name in table.schema.names else ())
    )


def migrated(rows: Any, table: Table, columns: Columns) -> Iterator[Any]:
    """Yield rows of the table again in the new columns. This is for rows whose log file has expired."""
    for batch in rows.drop_columns(["date", "weight"]).to_batches(4096):
        logged = (as_logged(row, table.schema) for row in batch.to_pylist())
        for path, own in itertools.groupby(logged, itemgetter("file")):
            numbered = []
            for row in own:
                line, _ = row.pop("line"), row.pop("file")
                numbered += [(line, one) for one in split_further(row, _is_whole(row, columns))]
            yield from (with_derived_columns(one, table.model, path) for one in typed_rows(numbered, columns))


def _is_whole(row: Row, columns: Columns) -> bool:
    """Return whether the row's list of instances is nested deeper than in the rows that were read again."""
    request = columns.roots["request"]
    known = MARKS[REQUEST] & request.members.keys()
    _, misfits = request.split({key: value for key, value in row.get("request", {}).items() if key in known})
    return bool(misfits)
