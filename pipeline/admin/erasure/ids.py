"""Reads the file that `erase --ids` takes. The ids are personal data, so no message quotes one."""

import io
from collections.abc import Callable

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.cells import IdColumn
from inferlog.schemas.files.csv_reader import CsvReader, column_key


def read_ids(stream: io.BufferedReader, name: str, note: Callable[[str], None]) -> list[str]:
    """Return the ids in a CSV file's column `id`, or in its only column. `note` is told what was skipped."""
    table, ids, empty = None, [], 0
    try:
        table = CsvReader(stream, ["id"])
        names = list(map(column_key, table.names))
        if names.count("id") != 1 and len(names) > 1:
            raise DataError(
                "there are several columns, so a header must name one of them id; "
                f"or quote each id that has {table.separator!r}"
            )
        at = names.index("id") if table.header else 0
        column = IdColumn(table.sample, at)
        for row in table:
            before = column.converted
            ids += [column.read(row[at])] if row[at] else []
            empty += not row[at]
            if column.converted > before:  # a call whose id really is 42.0 must not survive
                ids.append(row[at])
    except DataError as error:
        raise SetupError(f"{name}{table.location() if table else ''}: {error}") from None
    for sentence in table.notes():
        note(sentence)
    if empty:
        note(f"Passed over {counted(empty, 'row')} with no id.")
    if column.converted:
        note(
            f"Searching for {counted(column.converted, 'id')} of the form N.0 both as that text and as N. "
            'To erase only the text, write it as ="N.0".'
        )
    return ids
