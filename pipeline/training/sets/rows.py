"""Which rows a training set takes, and on which side of its split each lies: the view `sided`."""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import duckdb

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.join import Joined, one_row
from inferlog.pipeline.evaluation.placing import ASKED, FAILED
from inferlog.pipeline.evaluation.rule import LABEL_CLASS, LABEL_NUMBER
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import Field, find_scalar
from inferlog.pipeline.query.tables import Calls, Tables, literal
from inferlog.pipeline.query.values import class_of
from inferlog.pipeline.training.sets.recipe import Recipe
from inferlog.schemas.errors import DataError

_CAUSES = {
    "repeated": "repeating an earlier call's id and request",
    "batch_spans_splits": "in a batch whose first row is in another split; --split-batches keeps them",
    "label_spans_splits": "sharing a label with earlier rows in another split",
    "label_unfit": "with a label that fits none of the train split's",
    "no_chat": "with no chat and answer",
    "cut_short": "with an answer that was cut short",
}


@dataclass
class Rows:
    """`sided` has a row's `side` by number, and its label as a class in `truth`."""

    tables: Tables
    calls: Calls
    note: Callable[[str], None]
    order: str = "time, id, row"
    keys: list[Field] = field(default_factory=list)  # by which rows were joined or split
    left_out: dict[str, int] = field(default_factory=dict)

    def delete(self, cause: str, condition: str) -> None:
        (count,) = one_row(self.tables, f"DELETE FROM chosen {condition}")
        self.leave_out(cause, count)

    def leave_out(self, cause: str, count: int) -> None:
        if count:
            self.left_out[cause] = self.left_out.get(cause, 0) + count
            self.note(f"Left out: {counted(count, 'row')} {_CAUSES[cause]}.")

    def counts(self, sides: tuple[str, ...]) -> list[int]:
        found = dict(self.tables.db.execute("SELECT side, count(*) FROM sided GROUP BY 1").fetchall())
        for side in (side for number, side in enumerate(sides) if number not in found):
            raise DataError(
                f"the {side} split would be empty, of {sum(found.values()):,} rows; "
                "choose another --split, such as time:100 for none"
            )
        return [found[number] for number in range(len(sides))]


def choose(rows: Rows, joined: Joined | None, in_range: str, recipe: Recipe, roots: list[str]) -> None:
    """Copies the rows with just these structs to the table `chosen`, so that the join is done once."""
    tables, schema, splitting = rows.tables, rows.calls.schema, recipe.splitting
    source = f"(SELECT *, NULL::JSON AS label FROM known WHERE {in_range})"
    source, wanted = joined.view if joined else source, [f"NOT {FAILED}"]
    needs_label = joined is not None and recipe.form != "chat"
    # Each step has a query of its own, or DuckDB would parse a label again for each use of it.
    texts = f"SELECT *, scalar_of(label) AS label_text FROM {source} WHERE label NOTNULL OR {not needs_label}"
    columns = ["id", "row", "time", "weight", "batch_size", "rescued", "truth", *roots]
    by_field = joined is not None and joined.key.names != ("id",)
    if joined and by_field:
        rows.keys.append(joined.key)
        columns.append(f"{joined.key.text} AS labelled_as")
    if may_repeat := not (joined and joined.has_unique_ids):
        rows.order += ", file, line"
        columns += ["file", "line", f"{ASKED if 'request' in schema.names else 'hash(file, line)'} AS asked"]
    if splitting.key:
        rows.keys.append(key := find_scalar(schema, splitting.key))
        # A key keeps its side in every later run. The salt keeps the draw apart from that of sampling.
        draw = f"('0x' || md5('split:' || coalesce({key.text}, id))[:8])::UINTEGER"
        columns += [f"{draw} AS draw", f"{key.text} IS NULL AS keyless"]
    label = _typed_label(tables, source) if recipe.where and joined else "NULL"
    wanted += [_condition(recipe.where, rows.calls)] if recipe.where else []
    try:
        tables.db.execute(f"""
            CREATE OR REPLACE TEMP TABLE chosen AS SELECT {", ".join(columns)}
            FROM (SELECT * REPLACE ({label} AS label), class_of(label_text) AS truth FROM ({texts}))
            WHERE {" AND ".join(wanted)}
        """)
    except (duckdb.ProgrammingError, duckdb.DataError) as error:
        if not recipe.where:
            raise
        raise SetupError(f"--where: {str(error).partition('LINE ')[0].strip()}") from None
    if needs_label:  # as [null] is none
        tables.db.execute("DELETE FROM chosen WHERE truth IS NULL")
    if may_repeat:
        _drop_repeats(rows)
    (count,) = one_row(tables, "SELECT count(*) FROM chosen")
    if not count:
        raise DataError("no row fits --where" if recipe.where else "no call succeeded in this time range")
    side = _by_key(rows, splitting.shares) if splitting.key else _by_time(tables, splitting.shares, count)
    tables.db.execute(f"CREATE OR REPLACE TEMP VIEW sided AS SELECT *, {side} AS side FROM chosen")
    if splitting.key and not recipe.split_batches:
        _keep_apart(rows, "batch_spans_splits", ("id", "time"), "batch_size > 1", side)
    if by_field:
        _keep_apart(rows, "label_spans_splits", ("labelled_as",), "truth IS NOT NULL", side)


def _drop_repeats(rows: Rows) -> None:
    """Among the chosen rows, so that a shadow version's calls stay if they alone were asked for."""
    rows.delete(
        "repeated",
        """WHERE rowid IN (
            SELECT rowid FROM chosen
            WHERE id IN (SELECT id FROM chosen GROUP BY id, row HAVING count(*) > 1)
            QUALIFY row_number() OVER (PARTITION BY id, row, asked ORDER BY time, file, line) > 1)""",
    )


def _typed_label(tables: Tables, source: str) -> str:
    """So that both label > 3 and label = 'good' can be asked."""
    (has_text,) = one_row(tables, f"SELECT bool_or({LABEL_NUMBER} IS NULL) FROM {source} WHERE label NOTNULL")
    return LABEL_CLASS if has_text else LABEL_NUMBER


def _condition(where: str, calls: Calls) -> str:
    """SQL, or FIELD=VALUE as `erase` takes it."""
    if found := re.fullmatch(r"""([\w.]+)=(?!(?:request|outputs|tags)\.)([^\s'"()]+)""", where):
        if found[1] == "label":
            return f"truth = {literal(class_of(found[2]) or '')}"
        with suppress(SetupError):
            field = find_scalar(calls.schema, found[1])
            if field.holds_numbers:
                return f"{field.as_class} = {literal(class_of(found[2]) or '')}"
            return f"{field.text} = {literal(found[2])}"
    return f"({where}\n)"


def _by_time(tables: Tables, shares: tuple[float, ...], count: int) -> str:
    """Each cut lies before a call. Calls of one millisecond go by their ids."""
    passed = ["0"]
    for share in itertools.accumulate(shares[:-1]):
        rank = min(round(count * share / 100), count - 1)
        (us,) = one_row(tables, f"SELECT list_sort(list(epoch_us(time)))[{rank + 1}] FROM chosen")
        moment = f"make_timestamptz({us})"
        (earlier,) = one_row(tables, f"SELECT count(*) FROM chosen WHERE time < {moment}")
        (first,) = one_row(
            tables,
            f"SELECT hex(id) FROM chosen WHERE time = {moment} ORDER BY id LIMIT 1 OFFSET {rank - earlier}",
        )
        passed.append(f"(time > {moment} OR (time = {moment} AND id >= decode(unhex('{first}'))))::INTEGER")
    return " + ".join(passed)


def _by_key(rows: Rows, shares: tuple[float, ...]) -> str:
    keyless, count = one_row(rows.tables, "SELECT count_if(keyless), count(*) FROM chosen")
    if keyless == count:
        raise DataError(f"{rows.keys[-1]} is null in every row, so it can't split them")
    if keyless:
        rows.note(f"{counted(keyless, 'row has', 'rows have')} no {rows.keys[-1]}; the call's id decides.")
    cuts = (round(share / 100 * 2**32) for share in itertools.accumulate(shares[:-1]))
    return " + ".join(["0", *(f"(draw >= {cut})::INTEGER" for cut in cuts)])


def _keep_apart(rows: Rows, cause: str, unit: tuple[str, ...], among: str, side: str) -> None:
    """Rows that belong together stay only on the side of their first."""
    named = ", ".join(f"{column} AS its_{column}" for column in unit)
    same = " AND ".join(f"{column} = its_{column}" for column in unit)
    rows.delete(
        cause,
        f"""USING (
            SELECT {named}, arg_min(side, (epoch_ms(time), row, side)) AS first
            FROM sided WHERE {among} GROUP BY ALL HAVING min(side) <> max(side)
        ) WHERE {same} AND {side} <> first""",
    )
