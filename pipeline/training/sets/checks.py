"""Warns where encoding changes a value in any split, and refuses numbers that would become infinite."""

import numpy as np

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import Field
from inferlog.pipeline.query.sql import literals
from inferlog.pipeline.training.sets.features import Features
from inferlog.pipeline.training.sets.formats import label_sql, value_sql
from inferlog.pipeline.training.sets.rows import SetRows
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.snapshot import Labels

_COUNTED_CLASSES = 1000


def check_labels(rows: SetRows, features: Features, value_type: str) -> dict[int, Labels]:
    """Delete the rows whose label has no encoding, and return a summary of each split's labels."""
    rows.delete("label_unfit", f"WHERE ({label_sql(features)}) IS NULL")
    value = f"unnest({label_sql(features)})" if features.label_width > 1 else label_sql(features)
    values, found = f"(SELECT split, ({value})::DOUBLE AS x FROM {rows.view})", {}
    # Scaling by a power of two changes no digit, and keeps the sum of the largest doubles finite.
    figures = (
        f"min(x), max(x), favg(x / 2 ** 64) * 2 ** 64, bool_and(x % 1 = 0), {_size_figures('x', value_type)}"
    )
    by_split = rows.workspace.rows(f"SELECT split, {figures} FROM {values} GROUP BY 1 ORDER BY 1")
    for split, low, high, mean, are_whole, *large in by_split:
        counts = None
        if are_whole and features.label_width == 1 and high - low < _COUNTED_CLASSES:
            query = f"SELECT x, count(*) FROM {values} WHERE split = {split} GROUP BY 1 ORDER BY 1"
            counts = {str(int(x)): count for x, count in rows.workspace.rows(query)}
        found[split] = Labels(value_type, features.label_width, low, high, mean, counts)
        _check_size(rows, "the label", value_type, *large)
        if split == 0 and low == high:
            rows.note("Warning: all rows of the train split have the same label.")
    return found


def check_features(rows: SetRows, features: Features, fields: list[Field], value_type: str) -> None:
    """Tell the user of values that become NaN or 0, or lose digits. Raise DataError if one would overflow."""
    for feature, field in zip(features.features, fields, strict=True):
        fits, largest = "value NOTNULL", "value"
        if feature.kind == "category":
            fits, largest = f"value IN (SELECT unnest({literals(feature.vocabulary)}))", "NULL::DOUBLE"
        elif feature.kind == "vector":
            largest = "greatest(list_max(value), -list_min(value))"
        present, unfit, *large = rows.workspace.row(f"""
            SELECT count(*), count(*) FILTER (WHERE NOT coalesce({fits}, false)),
                   {_size_figures(largest, value_type)}
            FROM (SELECT {value_sql(feature, field)} AS value FROM {rows.table}
                  WHERE {field.sql} NOTNULL OR {field.rescued} NOTNULL)
        """)
        _check_size(rows, feature.name, value_type, *large)
        if not present:
            rows.note(f"Warning: {feature.name} has no value in any row.")
        if unfit:
            what = {
                "category": "a value outside the vocabulary, so 0 in all its columns",
                "number": "a value that is no number, so NaN",
                "vector": f"a value that is no list of {feature.width} numbers, so NaN",
            }[feature.kind]
            rows.note(f"{feature.name}: {counted(unfit, 'row has', 'rows have')} {what}.")


def _size_figures(x: str, value_type: str) -> str:
    """Return SQL for the largest magnitude of `x`, and for how many values `value_type` would round."""
    exact = 2 ** (np.finfo(value_type).nmant + 1)
    rounded = f"try_cast({x} AS FLOAT)::DOUBLE <> {x}" if value_type == "float32" else "true"
    return f"max(abs({x})), count(*) FILTER (WHERE abs({x}) > {exact} AND {rounded})"


def _check_size(rows: SetRows, name: str, value_type: str, largest: float | None, rounded: int) -> None:
    advice = "; --value-type float64 keeps them" if value_type == "float32" else ""
    if (largest or 0) > float(np.finfo(value_type).max):
        raise DataError(f"{name} has numbers that float32 would make infinite{advice}")
    if rounded:
        some = counted(rounded, "row")
        rows.note(f"Warning: {name} is so large in {some} that {value_type} loses units{advice}.")
