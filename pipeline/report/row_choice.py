"""Which of its periods' rows a finding is about, as SQL and as comparisons that a URL can hold."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from inferlog.pipeline.query.sql import literal

Operator = Literal["is", "not", "contains", "from", "above", "below", "null", "present", "misfit"]
SIGNS = {"from": ">=", "above": ">", "below": "<"}


class FieldTest(NamedTuple):
    """One comparison, such as ("request.age", "from", "30"). Several `is` on one field are alternatives."""

    field: str  # a column, or a feature's key such as size(request.items)
    operator: Operator
    value: str = ""


@dataclass(frozen=True)
class RowChoice:
    """A condition on rows. The empty one chooses all."""

    sql: str = ""  # as a user would write it
    tests: tuple[FieldTest, ...] = ()  # the same, unless it is about a call's time or its failure

    @classmethod
    def among(cls, field: str, sql: str, values: list[str]) -> Self:
        """Return the rows in which a field, which `sql` reads, has one of these values."""
        if len(values) == 1:
            return cls.comparing(field, sql, "is", values[0])
        tests = tuple(FieldTest(field, "is", value) for value in values)
        return cls(f"{sql} IN ({', '.join(map(literal, values))})", tests) if values else cls()

    @classmethod
    def comparing(cls, field: str, sql: str, operator: Operator, value: str | float) -> Self:
        """Return the rows in which a field, which `sql` reads, equals a value or lies on one side of it."""
        written = literal(value) if isinstance(value, str) else repr(value)
        return cls(f"{sql} {SIGNS.get(operator, '=')} {written}", (FieldTest(field, operator, str(value)),))

    @classmethod
    def all_of(cls, choices: Iterable[Self]) -> Self:
        choices = list(choices)
        return cls(" AND ".join(one.sql for one in choices), sum((one.tests for one in choices), ()))


ALL_ROWS = RowChoice()
