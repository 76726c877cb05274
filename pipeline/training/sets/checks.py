"""Says what the encoding does to the rows of all splits, and stops where it would falsify them."""

import numpy as np

from inferlog.pipeline.evaluation.join import one_row
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import Field
from inferlog.pipeline.query.tables import literal
from inferlog.pipeline.training.sets.features import Feature, Features
from inferlog.pipeline.training.sets.rows import Rows
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.snapshot import Labels

_COUNTED_CLASSES = 1000


def listed(values: list[str | None]) -> str:
    """SQL for a list of text, in which any character can stand."""
    items = (
        "NULL" if one is None else " || chr(0) || ".join(map(literal, one.split("\0"))) for one in values
    )
    return f"[{', '.join(items)}]::VARCHAR[]"


def label_sql(features: Features) -> str:
    """Null where a label has no encoding."""
    if features.classes is not None:
        return f"list_position({listed(features.classes)}, truth) - 1"
    if features.label_width == 1:
        return "number_of(truth)"
    numbers = "[finite(x) FOR x IN try_cast(truth AS DOUBLE[])]"
    whole = f"len({numbers}) = {features.label_width} AND list_count({numbers}) = {features.label_width}"
    return f"CASE WHEN starts_with(truth, '[') THEN CASE WHEN {whole} THEN {numbers} END END"


def check_labels(rows: Rows, features: Features, value_type: str) -> dict[int, Labels]:
    """Drops the rows whose label has no encoding, and sums up the others by side."""
    rows.delete("label_unfit", f"WHERE ({label_sql(features)}) IS NULL")
    value = f"unnest({label_sql(features)})" if features.label_width > 1 else label_sql(features)
    values, found = f"(SELECT side, ({value})::DOUBLE AS x FROM sided)", {}
    figures = f"SELECT side, min(x), max(x), favg(x), bool_and(x % 1 = 0), {_large('x', value_type)}"
    for side, low, high, mean, are_whole, *large in rows.tables.db.execute(
        f"{figures} FROM {values} GROUP BY 1 ORDER BY 1"
    ).fetchall():
        counts = None
        if are_whole and features.label_width == 1 and high - low < _COUNTED_CLASSES:
            counted = f"SELECT x, count(*) FROM {values} WHERE side = {side} GROUP BY 1 ORDER BY 1"
            counts = {str(int(x)): count for x, count in rows.tables.db.execute(counted).fetchall()}
        found[side] = Labels(value_type, features.label_width, low, high, mean, counts)
        _check_size(rows, "the label", value_type, *large)
        if side == 0 and low == high:
            rows.note("Warning: all rows of the train split have the same label.")
    return found


def check_features(rows: Rows, features: Features, fields: list[Field], value_type: str) -> None:
    for feature, field in zip(features.features, fields, strict=True):
        present = f"{field.sql} IS NOT NULL OR {field.rescued} IS NOT NULL"
        fits, largest = _fitting(feature, field)
        given, unfit, *large = one_row(
            rows.tables,
            f"""SELECT count(*), count(*) FILTER (WHERE NOT coalesce(fits, false)), {_large("x", value_type)}
                FROM (SELECT {fits} AS fits, ({largest})::DOUBLE AS x FROM chosen WHERE {present})""",
        )
        _check_size(rows, feature.name, value_type, *large)
        if not given:
            rows.note(f"Warning: {feature.name} has no value in any row.")
        if unfit:
            what = {
                "category": "a value outside the vocabulary, so 0 in all its columns",
                "number": "a value that is no number, so NaN",
                "vector": f"a value that is no list of {feature.width} numbers, so NaN",
            }[feature.kind]
            rows.note(f"{feature.name}: {counted(unfit, 'row has', 'rows have')} {what}.")


def _fitting(feature: Feature, field: Field) -> tuple[str, str]:
    """Whether a value has an encoding, and its largest number."""
    if feature.kind == "category":
        return f"{field.text} IN (SELECT unnest({listed(feature.vocabulary)}))", "NULL"
    if feature.kind == "number":
        return f"{field.number} IS NOT NULL", field.number
    numbers = field.numbers
    return f"len({numbers}) = {feature.width}", f"greatest(list_max({numbers}), -list_min({numbers}))"


def _large(x: str, value_type: str) -> str:
    exact = 2 ** (np.finfo(value_type).nmant + 1)
    rounded = f"try_cast({x} AS FLOAT)::DOUBLE <> {x}" if value_type == "float32" else "true"
    return f"max(abs({x})), count(*) FILTER (WHERE abs({x}) > {exact} AND {rounded})"


def _check_size(rows: Rows, name: str, value_type: str, largest: float | None, rounded: int) -> None:
    advice = "; --value-type float64 keeps them" if value_type == "float32" else ""
    if (largest or 0) > float(np.finfo(value_type).max):
        raise DataError(f"{name} has numbers that float32 would make infinite{advice}")
    if rounded:
        some = counted(rounded, "row")
        rows.note(f"Warning: {name} is so large in {some} that {value_type} loses units{advice}.")
