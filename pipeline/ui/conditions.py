"""Turns a URL's filter into SQL, and into the commands that take the same rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.fields import Field, fields_of, find_field, find_scalar, narrowed
from inferlog.pipeline.query.selection import label_equals, with_label_json
from inferlog.pipeline.query.sql import ALL_TIMES, literal, number_literal, number_of
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import shell_word
from inferlog.pipeline.report.llm_checks import SYSTEM_PROMPT
from inferlog.pipeline.report.profiles import Feature, feature_with_key
from inferlog.pipeline.report.row_choice import SIGNS, FieldTest
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.ui.address import JUDGING, LABEL_OPTIONS, Address, bad_request
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.times import DAY_MS, iso_time, moment_of

COST = Field(("cost",), ("cost",), pa.float64(), may_be_rescued=False)
_NOT_OFFERED = ("time", "date", "model", "rescued", "file", "line", "form", "dict_hash", "weight")
_HAS_LABEL = {"labelled": "label_json IS NOT NULL", "unlabelled": "label_json IS NULL"}


@dataclass(frozen=True)
class Conditions:
    """A filter in SQL, as `--where` takes it."""

    of_calls: list[str]
    of_labels: list[str]
    needed_label: str | None  # as in a `Pager`

    @classmethod
    def of(cls, address: Address, workspace: Workspace, is_wrong: str | None) -> "Conditions":
        """Return the address's conditions, all but its times. `is_wrong` is the report's rule."""
        table = workspace.table_of(address.model)

        def narrow(field: Field) -> Field:
            return narrowed(workspace, workspace.read(table, address.times()), [field])[0]

        of_calls = [{"yes": FAILED, "no": f"NOT {FAILED}"}[address.failed]] if address.failed else []
        if address.id:
            of_calls.append(f"(id = {literal(address.id)} OR response_id = {literal(address.id)})")
        if address.version:
            of_calls.append(f"model_version = {literal(address.version)}")
        alternatives = defaultdict(list)
        for at, test in enumerate(address.tests):
            alternatives[test.field if test.operator == "is" else at].append(
                _sql_of(test, table.schema, narrow)
            )
        of_calls += (
            some[0] if len(some) == 1 else f"({' OR '.join(some)})" for some in alternatives.values()
        )
        of_labels = [with_label_json(label_equals(address.label))] if address.label else []
        if address.answers in _HAS_LABEL:
            of_labels.append(_HAS_LABEL[address.answers])
        elif address.answers:
            assert is_wrong
            of_labels.append("NOT " * (address.answers == "right") + with_label_json(is_wrong))
        any_label = None if address.answers in ("", "unlabelled") else "true"
        return cls(of_calls, of_labels, label_equals(address.label) if address.label else any_label)


def offered_fields(schema: Any) -> list[Field]:
    """Return the fields that the filter's form lists, the outputs and the request first."""
    fields = (one for one in fields_of(schema) if not pa.types.is_struct(one.type))
    ranks = {"outputs": 0, "request": 1, "tags": 2}
    offered = (one for one in fields if str(one) not in _NOT_OFFERED)
    return [*sorted(offered, key=lambda one: ranks.get(one.names[0], 3)), COST]


def _sql_of(test: FieldTest, schema: Any, narrow: Callable[[Field], Field]) -> str:
    """Return SQL for a comparison. `narrow` finds out whether any of a field's values were rescued."""
    operator, value = test.operator, test.value
    field = _named(test.field.strip(), schema, may_be_object=operator in ("null", "present", "misfit"))
    if operator in ("is", "not"):
        equals = field.equals(value) if isinstance(field, Field) else _feature_equals(field, value)
        if isinstance(field, Field) and value.startswith(("[", "{")):  # as the table shows such a value
            equals = f"{field.shown} = {literal(value)}"
        return equals if operator == "is" else f"({equals}) IS NOT TRUE"
    own, rescued = field.plain_sql, "NULL"
    if isinstance(field, Field) and field.names[0] in GROWING:
        rescued = field.rescued
    if operator == "misfit":
        return f"{rescued} IS NOT NULL"
    if operator in ("null", "present"):
        is_null = f"{own} IS NULL" + f" AND {rescued} IS NULL" * (rescued != "NULL")
        return is_null if operator == "null" else f"NOT ({is_null})"
    if operator == "contains":
        text = field.shown if isinstance(field, Field) else f"({own})::VARCHAR"
        return f"contains(lower({text}), lower({literal(value)}))"
    if number_of(value.strip()) is None:
        raise bad_request(f"{test.field} can only be compared by size with a number, such as 0.5.")
    bound = f"{SIGNS[operator]} {number_literal(value.strip())}"
    if isinstance(field, Feature):
        return f"{own if field.form == 'number' else f'number_of(({own})::VARCHAR)'} {bound}"
    if field.depth:  # any of its items
        return f"list_{'min' if operator == 'below' else 'max'}({field.numbers}) {bound}"
    if field.item not in (pa.int64(), pa.float64()):
        return f"{field.number} {bound}"
    if rescued == "NULL" or not narrow(field).may_be_rescued:
        return f"{own} {bound}"  # which lets DuckDB skip most of a file
    return f"({own} {bound} OR number_in({rescued}) {bound})"


def _named(name: str, schema: Any, may_be_object: bool) -> Field | Feature:
    """Return the field with this name, or else what a report measured under it, such as a list's size."""
    own: dict[str, Field | Feature] = {str(one): one for one in offered_fields(schema)}
    if found := (own | {SYSTEM_PROMPT.key: SYSTEM_PROMPT}).get(name) or feature_with_key(schema, name):
        return found
    try:
        return (find_field if may_be_object else find_scalar)(schema, name)
    except SetupError as error:
        raise bad_request(str(error)) from None


def _feature_equals(feature: Feature, value: str) -> str:
    if feature.form != "number":
        return f"({feature.plain_sql})::VARCHAR = {literal(value)}"
    return "false" if number_of(value) is None else f"{feature.plain_sql} = {number_literal(value)}"


def calls_of(finding: Finding, report: Address, has_classes: bool) -> Address:
    """Return the filter for a finding's rows. Of a drop in accuracy or a rise in errors, the bad ones."""
    times = finding.times
    column = finding.column or ""
    return replace(
        report.of_model,
        judged_since=report.since if has_classes else "",
        judged_until=report.until if has_classes else "",
        since=time_text(times.start),
        until=time_text(times.stop),
        tests=finding.rows.tests,
        failed="yes" if finding.kind == "errors" else "",
        answers="wrong" if finding.kind == "accuracy" and has_classes else "",
        show=column.partition("[")[0] if column.startswith(GROWING) else "",
    )


def time_text(time_ms: int) -> str:
    """Return a time as briefly as `--since` takes it."""
    text = iso_time(moment_of(time_ms))
    return text.replace(".000Z", "Z") if time_ms % DAY_MS else text[:10]


def commands(
    store: tuple[str, ...], address: Address, times: range, conditions: Conditions, needs: tuple[str, ...]
) -> Iterator[str]:
    """Yield the `dataset` and `compare` commands for the same rows. `needs` are flags for `dataset` alone."""

    def options(names: tuple[str, ...]) -> list[str]:
        pairs = address.only(*names).parameters()
        return [word for name, value in pairs for word in (f"--{name.replace('_', '-')}", value)]

    rows = ["--since", time_text(times.start)] if times.start else []
    rows += ["--until", time_text(times.stop)] if times.stop < ALL_TIMES.stop else []
    if where := [*conditions.of_calls, *conditions.of_labels]:
        rows += ["--where", " AND ".join(where)]
    url, *config = store
    for command, own in (
        ("dataset", ["--name", f"set-{datetime.now(UTC):%Y%m%d-%H%M%S}", *needs, *options(LABEL_OPTIONS)]),
        ("compare", ["--candidate", "http://127.0.0.1:8081", *options(JUDGING)]),
    ):
        names, flags = [url, address.model], [*own, *config, *rows]
        words = [*flags, "--", *names] if address.model.startswith("-") else [*names, *flags]
        yield " ".join(["inferlog", command, *map(shell_word, words)])
