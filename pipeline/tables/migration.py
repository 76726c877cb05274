"""Tables from before format version 3, which lack some columns, and may have whole data frames or chats."""

import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from inferlog.pipeline.tables.chats import may_be_llm_rows
from inferlog.pipeline.tables.columns import Columns, key_of, may_hold_rows
from inferlog.pipeline.tables.delta import FORMAT, Table
from inferlog.pipeline.tables.rows import as_logged, typed_rows, with_derived_columns
from inferlog.schemas.calls.body import REQUEST, RESPONSE
from inferlog.schemas.calls.protocols import MARKS
from inferlog.schemas.files.log_line import Row, split_further, with_answer

FORMAT_VERSION = 3


def is_outdated(table: Table) -> bool:
    """Return whether some rows of the table would have other columns if they were read today."""
    if table.mark(FORMAT) >= FORMAT_VERSION:
        return False
    request, outputs = (
        list(table.schema.field(name).type) if name in table.schema.names else []
        for name in ("request", "outputs")
    )
    return (
        any(may_hold_rows(field, REQUEST) for field in request)
        or any(may_hold_rows(field, RESPONSE) for field in outputs)
        or may_be_llm_rows(set(map(key_of, request)), set(map(key_of, outputs)))
    )


def migrated(rows: Any, table: Table, columns: Columns) -> Iterator[Any]:
    """Yield rows of the table again in the new columns. This is for rows whose log file has expired."""
    for batch in rows.drop_columns(["date", "weight"]).to_batches(4096):
        logged = (as_logged(row, table.schema) for row in batch.to_pylist())
        for path, own in itertools.groupby(logged, itemgetter("file")):
            numbered = []
            for row in own:
                line, _ = row.pop("line"), row.pop("file")
                numbered += [(line, with_answer(one)) for one in split_further(row, _is_whole(row, columns))]
            yield from (with_derived_columns(one, table.model, path) for one in typed_rows(numbered, columns))


def _is_whole(row: Row, columns: Columns) -> bool:
    """Return whether the row's list of instances is nested deeper than in the rows that were read again."""
    request = columns.roots["request"]
    known = MARKS[REQUEST] & request.members.keys()
    _, misfits = request.split({key: value for key, value in row.get("request", {}).items() if key in known})
    return bool(misfits)
