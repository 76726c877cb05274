"""Chooses which of the current model's outputs are compared, and finds each in the candidate's answers."""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.rule import predictions_of
from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.query.fields import Field, fields_of, find_field, members_of
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.report.profiles import snake_case
from inferlog.schemas.calls.field_names import names_class, names_id
from inferlog.schemas.calls.field_path import FieldPath
from inferlog.schemas.files.csv_reader import column_key

# What a server says of the call, and would say otherwise a moment later with the same model.
_BOOKKEEPING = re.compile(
    r"(.*_)?(time|timestamp|ts|latency|duration|elapsed|took|tokens|ms|us|at|version|trace|host|hostname|pod)"
    r"|model(_name)?|extra|created|cached|served_by"
)


def is_bookkeeping(output: Field) -> bool:
    """Return whether an output's name is that of an id, a time or a version."""
    name = output.keys[-1]
    return bool(_BOOKKEEPING.fullmatch(snake_case(name))) or (names_id(name) and not names_class(name))


def varies(rows: SelectedRows, value: str) -> bool:
    """Return whether an SQL expression has more than one value in these rows."""
    return bool(rows.workspace.row(f"SELECT min({value}) <> max({value}) FROM {rows.view}")[0])


def comparable_outputs(schema: Any, ignored: Sequence[str] = ()) -> list[Field]:
    """Return the outputs that are compared unless the user names one: all that say what the model thinks."""
    found = predictions_of(schema)
    while nested := [one for one in found if pa.types.is_struct(one.type) and not score_members(schema, one)]:
        found = [one for one in found if one not in nested]
        for one in (one for one in nested if one.keys[-1] != "extra"):
            # Of a file, the checksum says all.
            found += (
                own
                for own in members_of(schema, one.names)
                if own.keys[-1] == "sha256" or not one.holds_files
            )
    paths = [FieldPath(f"outputs.{name.removeprefix('outputs.')}") for name in ignored]
    found = [
        one
        for one in found
        if not any(
            path.matches(one.names[:end]) or path.matches(one.keys[:end])
            for path in paths
            for end in range(2, len(one.keys) + 1)
        )
    ] or found
    return [one for one in found if not is_bookkeeping(one)] or found


def namesakes(own: list[Field], schema: Any) -> list[tuple[Field, Field]]:
    """Return those of the outputs that `schema` has too, each with the one that it has."""
    by_name = {column_key(str(one)): one for one in fields_of(schema)}
    return [(one, by_name[key]) for one in own if (key := column_key(str(one))) in by_name]


def counterparts(own: list[Field], current: Any, schema: Any, named: str | None) -> list[tuple[Field, Field]]:
    """Return some outputs of the `current` schema, each with its counterpart in the candidate's `schema`."""
    if named:
        if len(own) > 1:
            raise SetupError(
                f"--candidate-output needs --output, as the calls have {listed(map(str, own), 10)}"
            )
        try:
            return [(own[0], find_field(schema, named, ("outputs",)))]
        except SetupError as error:
            raise SetupError(
                f"--candidate-output: {str(error).replace('the calls', 'its answers', 1)}"
            ) from None
    if pairs := namesakes(own, schema):
        return pairs
    theirs = comparable_outputs(schema)
    if len(own) == len(free := [one for one in theirs if not namesakes([one], current)]) == 1:
        return [(own[0], free[0])]
    raise SetupError(
        f"the current model has {listed(map(str, own), 10)}, and the candidate "
        f"{listed(map(str, theirs), 10)}; say which to compare, with --output and --candidate-output"
    )


def score_members(schema: Any, struct: Field) -> list[Field]:
    """Return the members of an object of scores by their names, or none for any other object."""
    members = sorted(members_of(schema, struct.names), key=lambda one: one.keys)
    return members if len(members) > 1 and all(one.holds_numbers and not one.depth for one in members) else []
