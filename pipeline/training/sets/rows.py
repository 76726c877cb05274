"""The options of a training set, and a copy of its rows in which each has its split."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import Field, find_scalar
from inferlog.pipeline.query.labels import OnlyPositives
from inferlog.pipeline.query.matching import CALL_COLUMNS
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import REQUEST_HASH, during, literal, quoted, salted_hash
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.tables.repeats import has_imports
from inferlog.pipeline.tasks import in_groups
from inferlog.pipeline.training.sets.features import Features, FloatType
from inferlog.schemas.calls.times import MINUTE_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.column_types import IMPORT_TAG

Format = Literal["recordio", "parquet", "chat"]
_SPLITS = ("train", "validation", "test")
_SORTED_ROWS = 1_000_000
_CAUSES = {
    "repeated": "repeating an earlier call's id and request",
    "batch_spans_splits": "in a batch whose first row is in another split; --split-batches keeps them",
    "label_spans_splits": "sharing a label with earlier rows in another split",
    "label_unfit": "with a label that fits none of the train split's",
    "no_file": "whose file was not kept, is gone, or was sent as text",
    "odd_file": "with a file where most rows have other values",
    "no_chat": "with no chat and answer",
    "cut_short": "with an answer that was cut short",
    "not_whole": "whose chat is partly stored by the provider, or has a part that OpenAI's format lacks",
    "invalid_chat": "whose chat OpenAI would refuse, as for an empty message or a tool call with no result",
}


@dataclass(frozen=True)
class Splitting:
    """The option --split, such as key:user_id:80/20."""

    text: str
    key: str | None  # None to split by time
    shares: tuple[float, ...]  # in percent

    @classmethod
    def parse(cls, text: str) -> "Splitting":
        share = r"[0-9]+(?:\.[0-9]+)?"
        found = re.fullmatch(rf"(?:time|key:(.+)):({share}(?:/{share}){{0,2}})", text)
        shares = tuple(map(float, found[2].split("/"))) if found else ()
        if not found or not math.isclose(sum(shares), 100) or 0 in shares:
            raise SetupError("--split is time:80/20 or key:FIELD:80/20, with 1 to 3 shares that make 100")
        return cls(text, found[1], shares)

    @property
    def names(self) -> tuple[str, ...]:
        return _SPLITS[: len(self.shares)]


@dataclass(frozen=True)
class Recipe:
    """How the selected rows become a training set. Options that contradict each other are refused."""

    form: Format
    splitting: Splitting
    shard_bytes: int
    rows_from: str | None = None  # the model's setting, which a server needs to find a batch's rows
    fields: tuple[str, ...] = ()  # all of the request, if empty
    features: Features | None = None  # an earlier run's, to use in place of learning them
    label_type: Literal["number", "classes"] | None = None
    value_type: FloatType | None = None
    no_labels: bool = False
    split_batches: bool = False

    def __post_init__(self) -> None:
        learning = {
            "--features": self.fields,
            "--label-type": self.label_type,
            "--value-type": self.value_type,
        }
        for flag, value in (learning | {"--features-from": self.features}).items():
            if value and self.form == "chat":
                raise SetupError(f"{flag} does nothing with --format chat")
            if value and self.features and flag in learning:
                raise SetupError(f"{flag} does nothing with --features-from, which settles it")
        if self.label_type and self.no_labels:
            raise SetupError("--label-type does nothing with --no-labels")
        if self.split_batches and not self.splitting.key:
            raise SetupError("--split-batches does nothing in a split by time")


def columns_read(schema: Any, recipe: Recipe) -> tuple[str, ...]:
    """Return the columns that a set and its search for incidents read, beside those that every join keeps."""
    names = {"weight", "rescued", "file", "line", "model_version", *GROWING}
    if recipe.splitting.key:
        names.add(find_scalar(schema, recipe.splitting.key).names[0])
    return tuple(quoted(name) for name in schema.names if name in names and name not in CALL_COLUMNS)


class SetRows:
    """The rows of a training set, copied to `table` so that the join runs only once.

    The table has the structs named in `roots`, and each row's label as a class in `truth`. `view` adds
    `split`, the number of the row's split, where 0 is train.
    """

    def __init__(self, selected: SelectedRows, recipe: Recipe, roots: list[str]) -> None:
        self.workspace, self.schema, self._recipe = selected.workspace, selected.schema, recipe
        self.note = selected.workspace.tables.warn
        self.left_out: dict[str, int] = {}  # by cause
        self.keys: list[Field] = []  # by which the rows are joined or split
        self._order = "time, id, row"
        join, splitting = selected.join, recipe.splitting
        columns = ["id, row, time, weight, batch_size, rescued, class_of(label_text) AS truth", *roots]
        columns += ["response_id"] * (recipe.form == "chat")
        self._is_joined_by_field = bool(join and not join.is_by_id)
        if join and self._is_joined_by_field:
            self.keys.append(join.key)
            columns.append(f"{join.key.text} AS label_id")
        if may_repeat := not (join and join.has_unique_ids):
            self._order += ", file, line"
            request_hash = REQUEST_HASH if "request" in self.schema.names else "hash(file, line)"
            if has_imports(self.schema):  # a file's rows with other times are no retries
                request_hash = f"hash({request_hash}, CASE WHEN tags.{IMPORT_TAG} NOTNULL THEN time END)"
            columns += ["file", "line", f"{request_hash} AS request_hash"]
        if splitting.key:
            self.keys.append(key := find_scalar(self.schema, splitting.key))
            # A key keeps its split in every later run. The salt makes the hash independent of sampling's.
            key_hash = salted_hash("split", f"coalesce({key.text}, id)")
            columns += [f"{key_hash} AS key_hash", f"{key.text} IS NULL AS keyless"]
        # In a query of its own, or DuckDB would parse a label again for each use of its text.
        source = (
            f"SELECT *, {'scalar_of(label)' if join else 'NULL::VARCHAR'} AS label_text FROM {selected.view}"
        )
        needs_label = join and recipe.form != "chat"
        if join and needs_label and not recipe.features and join.has_only_positives():
            raise OnlyPositives(join.counts.unlabelled)
        source += " WHERE label NOTNULL" if needs_label else ""
        self.table = self.workspace.create_table("set", f"SELECT {', '.join(columns)} FROM ({source})")
        if needs_label:  # [null] is no label either
            self.workspace.db.execute(f"DELETE FROM {self.table} WHERE truth IS NULL")
        if may_repeat:
            self._delete_repeats()
        (self.count,) = self.workspace.row(f"SELECT count(*) FROM {self.table}")

    def assign_splits(self) -> None:
        """Create `view` and `train`, leaving out rows that would put one call or label in two splits."""
        splitting = self._recipe.splitting
        cuts = list(itertools.accumulate(splitting.shares[:-1]))
        is_past = self._cuts_by_key(cuts) if splitting.key else list(map(self._cut_by_time, cuts))
        split = " + ".join(["0", *(f"({condition})::INTEGER" for condition in is_past)])
        self.view = self.workspace.create_view("splits", f"SELECT *, {split} AS split FROM {self.table}")
        self.train = f"{self.view} WHERE split = 0"
        if splitting.key and not self._recipe.split_batches:
            self._keep_together("batch_spans_splits", ("id", "time"), "batch_size > 1", split)
        if self._is_joined_by_field:
            self._keep_together("label_spans_splits", ("label_id",), "truth IS NOT NULL", split)

    def batches(self, split: int, columns: list[str], size: int) -> Iterator[Any]:
        """Yield a split's rows as Arrow batches, in an order that is the same in every run.

        They are sorted some minutes at a time, since sorting more than fits in memory costs twice as much.
        """
        rows = f"{self.view} WHERE split = {split}"
        for minutes in in_groups(self._count_by_minute(rows), lambda minute: minute[1] / _SORTED_ROWS):
            times = during(range(minutes[0][0], minutes[-1][0] + MINUTE_MS))
            query = f"SELECT {', '.join(columns)} FROM {rows} AND {times} ORDER BY {self._order}"
            yield from self.workspace.batches(query, size)

    def delete(self, cause: str, condition: str) -> None:
        """Delete the rows that fit the end of a DELETE statement, and report them under `cause`."""
        self.leave_out(cause, *self.workspace.row(f"DELETE FROM {self.table} {condition}"))

    def leave_out(self, cause: str, count: int) -> None:
        """Tell the user and the provenance that so many rows are not in the set."""
        if count:
            self.left_out[cause] = self.left_out.get(cause, 0) + count
            self.note(f"Left out: {counted(count, 'row')} {_CAUSES[cause]}.")

    def split_sizes(self) -> dict[str, int]:
        """Return the number of rows in each split, or raise DataError if one is empty."""
        found = dict(self.workspace.rows(f"SELECT split, count(*) FROM {self.view} GROUP BY 1"))
        for number, name in enumerate(self._recipe.splitting.names):
            if number not in found:
                raise DataError(
                    f"the {name} split would be empty, of {sum(found.values()):,} rows; "
                    "choose another --split, such as time:100 for none"
                )
        return {name: found[number] for number, name in enumerate(self._recipe.splitting.names)}

    def _delete_repeats(self) -> None:
        """Only selected rows count, so a shadow version's calls stay if they alone were selected."""
        self.delete(
            "repeated",
            f"""WHERE rowid IN (
                SELECT rowid FROM {self.table}
                WHERE id IN (SELECT id FROM {self.table} GROUP BY id, row HAVING count(*) > 1)
                QUALIFY row_number() OVER (PARTITION BY id, row, request_hash ORDER BY {self._order}) > 1)""",
        )

    def _cut_by_time(self, percent: float) -> str:
        """Return the condition that a row is past the first `percent` of rows, by time and then by id."""
        row, rank = self.workspace.row, min(round(self.count * percent / 100), self.count - 1)
        minutes, counts = zip(*self._count_by_minute(self.table), strict=True)
        at = bisect.bisect_right(list(itertools.accumulate(counts)), rank)
        minute = during(range(minutes[at], minutes[at] + MINUTE_MS))
        us, first = row(f"""
            SELECT epoch_us(time), id FROM {self.table} WHERE {minute}
            ORDER BY time, id LIMIT 1 OFFSET {rank - sum(counts[:at])}
        """)
        moment = f"make_timestamptz({us})"
        return f"time > {moment} OR (time = {moment} AND id >= {literal(first)})"

    def _count_by_minute(self, rows: str) -> list[tuple[Any, ...]]:
        """Return the start of each minute that has some of these rows, in order, with their number."""
        minute = f"epoch_ms(time) // {MINUTE_MS} * {MINUTE_MS}"
        return self.workspace.rows(f"SELECT {minute}, count(*) FROM {rows} GROUP BY 1 ORDER BY 1")

    def _cuts_by_key(self, percents: list[float]) -> list[str]:
        """Return, for each percentage, the condition that the hash of a row's key is past it."""
        (keyless,) = self.workspace.row(f"SELECT count_if(keyless) FROM {self.table}")
        if keyless == self.count:
            raise DataError(f"{self.keys[-1]} is null in every row, so it can't split them")
        if keyless:
            self.note(
                f"{counted(keyless, 'row has', 'rows have')} no {self.keys[-1]}; the call's id decides."
            )
        return [f"key_hash >= {round(percent / 100 * 2**32)}" for percent in percents]

    def _keep_together(self, cause: str, columns: tuple[str, ...], among: str, split: str) -> None:
        """Of rows that agree in `columns`, keep only those that are in the same split as the first."""
        renamed = ", ".join(f"{column} AS its_{column}" for column in columns)
        same = " AND ".join(f"{column} = its_{column}" for column in columns)
        self.delete(
            cause,
            f"""USING (
                SELECT {renamed}, arg_min(split, (epoch_ms(time), row, split)) AS first
                FROM {self.view} WHERE {among} GROUP BY ALL HAVING min(split) <> max(split)
            ) WHERE {same} AND {split} <> first""",
        )
