"""Puts each output of the current model beside the candidate's, to see if they agree and how it moved.

Without labels, two answers agree as follows:

- Classes, text and objects must be equal.
- Numbers from 0 to 1 must lie on the same side of the threshold, unless the task is `numbers`.
- Lists of probabilities must have their highest value in the same place.
- Amounts and vectors may differ by the tolerance, as a share of their size.
- A ranker's scores must put the row in the same place.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa

from inferlog.pipeline.compare.matching import score_members
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.rule import OutputHints, Rule
from inferlog.pipeline.query.fields import Field, narrowed
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.profiles import may_show, title_of
from inferlog.pipeline.report.summaries import LARGEST, Mix, Sketch
from inferlog.pipeline.tables.rows import as_logged
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.log_line import Row

Form = Literal["class", "number", "list", "text"]
SIDES = ("current", "candidate")
_ROUNDING = 1e-6  # numbers that differ by this share are equal, as a float32 is to its double
_MAX_CLASSES = 100
_EQUAL, _SAME_PLACE = "is equal", "puts the row in the same place"


@dataclass
class Output:
    """One output of both models.

    `table` has `n`, the values `current` and `candidate`, `agrees` and `is_equal`. Where a value stands for a
    class, `current_class` and `candidate_class` have that.
    """

    name: str
    form: Form
    table: str
    agrees_if: str  # in words
    agreement: float | None = None
    means: dict[str, float | None] = field(default_factory=dict)  # by side, and of the `change` in a row
    sketches: dict[str, Sketch] = field(default_factory=dict)
    mixes: dict[str, Mix] = field(default_factory=dict)

    def measure(self, workspace: Workspace, answered: str) -> None:
        """Fill in the figures, from the rows that the view `answered` has with their `weight` and `call`."""
        rows = f"{self.table} JOIN {answered} USING (n)"

        def mean(value: str) -> float | None:
            # The bounds keep the sum finite.
            bounded = f"least(greatest(({value})::DOUBLE, -{LARGEST}), {LARGEST})"
            query = f"SELECT weighted_avg({bounded}, weight) FROM {rows} WHERE ({value}) NOTNULL"
            found: float | None = workspace.row(query)[0]
            return found

        self.agreement = mean("agrees")
        if self.form in ("number", "list"):
            self.means = {"change": mean(_distance(self.form))}
        for side in SIDES:
            if self.form == "number":
                self.means[side] = mean(side)
                self.sketches[side] = sketch_of(
                    workspace, f"SELECT {side}, weight FROM {rows} WHERE {side} NOTNULL"
                )
            if self.agrees_if == _SAME_PLACE:  # a place in a ranking is no class
                continue
            counts = workspace.rows(f"""
                SELECT {side}_class, sum(weight), count(DISTINCT call), (SELECT sum(weight) FROM {answered})
                FROM {rows} WHERE {side}_class NOTNULL GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_MAX_CLASSES}
            """)
            if shown := {name: weight for name, weight, calls, _ in counts if may_show(name, calls)}:
                self.mixes[side] = Mix(counts[0][-1], 0, shown)


def columns_of(workspace: Workspace, query: str) -> list[np.ndarray]:
    """Return the result's columns of numbers as arrays, with NaN for null."""
    return [column.to_numpy() for column in workspace.arrow(query).columns]


def sketch_of(workspace: Workspace, query: str) -> Sketch:
    """Return the distribution of a query's first column, weighted by its second."""
    values, weights = columns_of(workspace, query)
    return Sketch.of(values, weights, float(weights @ weights))


def compare_output(
    sides: list[SelectedRows],
    fields: tuple[Field, Field],
    rules: list[Rule],
    hints: list[OutputHints],
    tolerance: float,
) -> Output:
    """Return an output of both models. With labels, `rules` say what it means, and else its values do."""
    workspace, name = sides[0].workspace, title_of(fields[0])
    own = [narrowed(workspace, side.view, [one])[0] for side, one in zip(sides, fields, strict=True)]
    forms, values = zip(*map(_value_of, sides, own), strict=True)
    if "text" in forms and not rules:
        queries = [in_python(side, _canonical_at(one)) for side, one in zip(sides, own, strict=True)]
        return output_of_queries(workspace, name, "text", queries, _EQUAL)
    form: Form = forms[0]
    if forms[0] != forms[1] and "list" not in forms:  # one has numbers as text, or text in their place
        values = tuple(one.number if form == "number" else one.as_class for one in own)
    elif forms[0] != forms[1] and not rules:
        raise DataError(f"{name} is a list for only one of the models, so it takes labels to compare them")
    if hints[0].task == "ranking":
        scores = tuple(rule.predicted for rule in rules) or values
        form, values, agrees_if = "number", values if set(forms) == {"number"} else scores, _SAME_PLACE
        classes = [f"rank() OVER (PARTITION BY call ORDER BY {one} DESC NULLS LAST)" for one in scores]
    elif rules and "numbers" not in (rule.task for rule in rules):
        classes, agrees_if = _classes_by_rule(rules), "means the same class"
        if forms[0] != forms[1] or "classes" in (rule.task for rule in rules):
            form, values = "class", tuple(classes)
    else:
        classes, agrees_if = ([], "") if rules else _classes_by_values(sides, form, values, hints)
        if agrees_if == _EQUAL:
            form, values = "class", tuple(classes)
    if not classes:
        classes, agrees_if = ["NULL"] * 2, f"is within {100 * tolerance:g}% of the current one"
    queries = [
        f"SELECT n, {value} AS value, ({of_class})::VARCHAR AS class FROM {side.view}"
        for side, value, of_class in zip(sides, values, classes, strict=True)
    ]
    return output_of_queries(workspace, name, form, queries, agrees_if, tolerance)


def output_of_queries(
    workspace: Workspace, name: str, form: Form, queries: list[str], agrees_if: str, tolerance: float = 0
) -> Output:
    """Return an output from a query for each model that gives `n`, `value` and `class`."""

    def is_near(share: float) -> str:
        if form not in ("number", "list"):
            return "current IS NOT DISTINCT FROM candidate"
        size = "abs({})" if form == "number" else "sqrt(list_sum([x * x FOR x IN {}]))"
        largest = f"greatest({', '.join(map(size.format, SIDES))})"
        near = f"{_distance(form)} <= {max(share, _ROUNDING)!r} * {largest}"
        return f"coalesce({near}, current IS NOT DISTINCT FROM candidate)"

    table = workspace.create_table(
        "output",
        f"""SELECT *, coalesce(current_class = candidate_class, {is_near(tolerance)}) AS agrees,
                   agrees AND {is_near(0)} AS is_equal
            FROM ({queries[0]}) a(n, current, current_class)
            JOIN ({queries[1]}) b(n, candidate, candidate_class) USING (n)""",
    )
    return Output(name, form, table, agrees_if)


def _distance(form: Form) -> str:
    if form == "number":
        return "abs(candidate - current)"
    squares = "[(x[1] - x[2]) ** 2 FOR x IN list_zip(current, candidate)]"
    are_alike = f"list_count({squares}) = greatest(list_count(current), list_count(candidate))"
    return f"if({are_alike}, sqrt(list_sum({squares})), NULL)"


def _value_of(side: SelectedRows, output: Field) -> tuple[Form, str]:
    """Return the form of an output, and the SQL for its value in that form."""
    if members := score_members(side.schema, output):
        return "list", f"CASE WHEN {output.sql} NOTNULL THEN [{', '.join(one.number for one in members)}] END"
    if pa.types.is_struct(output.item):
        return "text", "NULL"
    if output.holds_numbers and (output.depth or output.may_be_rescued):  # a column of numbers rescues a list
        if (side.workspace.row(f"SELECT max(len({output.numbers})) FROM {side.view}")[0] or 0) > 1:
            return "list", f"coalesce({output.numbers}, if({output.number} NOTNULL, [{output.number}], NULL))"
    elif (
        output.depth and (side.workspace.row(f"SELECT max(len({output.items})) FROM {side.view}")[0] or 0) > 1
    ):
        return "text", "NULL"
    return ("number", output.number) if output.holds_numbers else ("class", output.as_class)


def _classes_by_rule(rules: list[Rule]) -> list[str]:
    if not any(rule.threshold is not None for rule in rules):
        return [rule.predicted for rule in rules]
    # A threshold has one name for all classes but the positive one.
    positive = next(rule.positive for rule in rules if rule.threshold is not None) or ""
    yes, no = literal(positive), literal("0" if positive == "1" else f"not {positive}")
    return [f"CASE {rule.predicted} = {yes} WHEN true THEN {yes} WHEN false THEN {no} END" for rule in rules]


def _classes_by_values(
    sides: list[SelectedRows], form: Form, values: tuple[str, ...], hints: list[OutputHints]
) -> tuple[list[str], str]:
    """Return each model's SQL for the class that a value stands for, and in words. An amount has none."""
    both = " UNION ALL ".join(
        f"SELECT {value} AS x FROM {side.view}" for side, value in zip(sides, values, strict=True)
    )
    workspace, task = sides[0].workspace, hints[0].task
    thresholds = [one.threshold for one in hints]
    if thresholds != [None, None] and (form != "number" or task == "numbers"):
        raise SetupError("without labels, a threshold does nothing for an output that is not one score")
    if form == "class":
        return list(values), _EQUAL
    if task == "numbers":
        return [], ""
    if form == "list":
        (are_scores,) = workspace.row(
            f"SELECT bool_and(list_min(x) >= 0 AND abs(list_sum(x) - 1) < 0.05) FROM ({both})"
        )
        highest = [f"list_position({value}, list_max({value})) - 1" for value in values]
        return highest * bool(are_scores or task), "has its highest score in the same place"
    are_whole, count, in_unit = workspace.row(
        f"SELECT bool_and(x = trunc(x)), count(DISTINCT x), bool_and(x BETWEEN 0 AND 1) FROM ({both})"
    )
    if thresholds == [None, None] and (task == "classes" or (are_whole and count <= _MAX_CLASSES)):
        return [f"number_text({value})" for value in values], _EQUAL
    if thresholds == [None, None] and not (in_unit or task):
        return [], ""
    cuts = [0.5 if one is None else one for one in thresholds]
    above = [f"({value} >= '{cut!r}'::DOUBLE)::INTEGER" for value, cut in zip(values, cuts, strict=True)]
    return above, f"is on the same side of {f'{cuts[0]:g}' if cuts[0] == cuts[1] else 'its threshold'}"


def in_python(side: SelectedRows, value_of: Callable[[Row], str | None]) -> str:
    """Return the query for `n`, `value` and `class`, where a function makes the value of a row's outputs."""
    workspace, columns = side.workspace, "n, rescued" + ", outputs" * ("outputs" in side.schema.names)
    numbers, values = [], []
    for row in workspace.records(f"SELECT {columns} FROM {side.view}"):
        numbers.append(row.pop("n"))
        values.append(value_of(as_logged(row, side.schema).get("outputs", {})))
    table = pa.table({"n": pa.array(numbers, pa.int64()), "value": pa.array(values, pa.large_string())})
    workspace.db.register(name := workspace.new_name("values"), table)
    return f"SELECT n, value, NULL::VARCHAR AS class FROM {name}"


def _canonical_at(output: Field) -> Callable[[Row], str | None]:
    def value_of(value: Any) -> str | None:
        for key in output.keys[1:]:
            value = value.get(key) if type(value) is dict else None
        return None if value is None else canonical(value)

    return value_of


def canonical(value: Any) -> str:
    """Return JSON that is the same whatever the order of the keys and the spelling of the numbers were."""

    def plain(one: Any) -> Any:
        if type(one) is dict:
            return {key: plain(member) for key, member in one.items() if member is not None}
        if type(one) is float:
            return int(one) if one.is_integer() else float(f"{one:.6g}")
        return list(map(plain, one)) if type(one) is list else one

    return msgspec.json.encode(plain(value), order="sorted").decode()
