"""The view `<model>_labels`, which reads no label until a query reads it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from inferlog.pipeline.query.join import Join
from inferlog.pipeline.query.labels import LabelSource, NoLabels
from inferlog.pipeline.query.reach import reach_of
from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.query.workspace import Workspace

_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("row", pa.int64()),
        ("item", pa.string()),
        ("label", pa.string()),
        ("label_number", pa.float64()),
        ("label_time", pa.timestamp("us", "UTC")),
        ("problem", pa.string()),
        ("call_time", pa.timestamp("us", "UTC")),
    ]
)


def label_view_names(models: Iterable[str]) -> dict[str, str]:
    """Return the name of each model's view of labels. A name that a model has gets underscores added."""
    names = dict.fromkeys(sorted(models), "")
    taken = {model.encode().lower() for model in names}
    for model in names:
        name = f"{model}_labels"
        while name.encode().lower() in taken:
            name += "_"
        names[model] = name
    return names


class _LazyRows:
    """An Arrow stream that DuckDB can scan any number of times. Only a scan calls `batches`."""

    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        self._batches = batches

    def __arrow_c_schema__(self) -> Any:
        return _SCHEMA.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(_SCHEMA, self._batches()).__arrow_c_stream__(
            requested_schema
        )


def create_label_view(workspace: Workspace, name: str, model: str, times: range) -> None:
    """Create a view with the latest label of each of the model's rows, and the labels that fit no row."""
    # The connection keeps these functions, so they must not refer to it, or it would never be freed.
    tables, table, syncs = workspace.tables, workspace.table_of(model), workspace.syncs
    path = workspace.scratch / workspace.new_name("labels")

    @functools.cache
    def write() -> bool:
        tables.index.update()
        with Workspace(tables, syncs) as own:  # the user's connection is in the middle of a query
            source = LabelSource()
            try:
                reach = reach_of(own, table, source.load(own, model, None, tables.warn), times, "true")
            except NoLabels:
                return False
            labels = source.for_join(own, reach.labels)
            join = Join(own, reach.calls, table, times, labels, source, reach.is_elsewhere)
            query = f"""
                SELECT id, row, item, label, number_of(label) AS label_number,
                       make_timestamptz(age[1] * 1000) AS label_time, problem,
                       make_timestamptz(call_ms * 1000) AS call_time
                FROM (SELECT * REPLACE (scalar_of(label) AS label) FROM {join.each_label()})
                WHERE label NOTNULL
            """
            own.db.execute(f"COPY ({query}) TO {literal(str(path))} (FORMAT parquet)")
        return True

    def batches() -> Iterator[Any]:
        if write():
            with pyarrow.parquet.ParquetFile(path) as file:
                yield from (batch.cast(_SCHEMA) for batch in file.iter_batches())

    workspace.db.from_arrow(_LazyRows(batches)).create_view(name)
