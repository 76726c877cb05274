"""Puts each label beside the row that it is about, and accounts for every label that it doesn't."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb

from inferlog.agents.logs.settings import ModelSettings, settings_of
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation import given, placing
from inferlog.pipeline.evaluation.file import LabelFile
from inferlog.pipeline.evaluation.placing import FAILED
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import MACROS, Field, find_scalar
from inferlog.pipeline.query.tables import ALL_TIMES, Calls, Tables, literal
from inferlog.schemas.errors import DataError

AMBIGUOUS = (
    "A label is ambiguous if calls with different requests share its id, "
    "or if it is for a batch and has neither a row nor a list as long as the batch."
)
# DuckDB moves to disk what doesn't fit, and takes about half as much again beside it.
_MEMORY = "1GiB"
_MAX_THREADS = 4


class NoLabels(DataError):
    """There are none for the model, or none fits a call."""


@dataclass(frozen=True)
class Choice:
    """Which calls and labels are joined, and how."""

    times: range = ALL_TIMES
    file: LabelFile | None = None  # in place of the store's labels
    join_on: str | None = None  # the field that a label's id is compared with, if not the call's id
    label_field: str | None = None  # the member to take, of labels that are objects
    as_of: int | None = None
    models: Mapping[str, ModelSettings] = field(default_factory=dict)  # the settings, for a sample's salt


@dataclass
class Counts:
    matched: int = 0  # rows
    unlabelled: int = 0
    failed: int = 0
    labels: int = 0
    unknown_ids: int = 0
    ambiguous: int = 0
    sampled_out: int | None = 0  # None where calls were sampled and it can't be told which
    of_failed_calls: int = 0
    outside_range: int = 0
    replaced: int = 0  # times that a row's label gave way to a later one

    def sentences(self) -> list[str]:
        others_have = counted(self.unlabelled, "has", "have")
        rows = f"{counted(self.matched, 'row')} matched a label and {others_have} none"
        unfit = f"{self.unknown_ids:,} of {counted(self.labels, 'label')} fit no call"
        if self.sampled_out is None:
            unfit += " (calls were sampled, and it can't be told which of these were sampled out)"
        others = (
            (self.sampled_out, "of calls that were sampled out"),
            (self.ambiguous, "ambiguous"),
            (self.of_failed_calls, "of failed calls"),
            (self.outside_range, "of calls outside the time range"),
            (self.replaced, "replaced by later ones"),
        )
        return [
            rows + (f"; {self.failed:,} of failed calls left out." if self.failed else "."),
            "; ".join([unfit, *(f"{count:,} {which}" for count, which in others if count)]) + ".",
        ]


@dataclass(frozen=True)
class Joined:
    # A view of the chosen rows, with the column `label`, which is JSON, and null for a row without one.
    view: str
    calls: Calls
    key: Field
    counts: Counts
    origin: given.Origin
    has_unique_ids: bool = False  # known for sure: no two calls that succeeded share one


@contextmanager
def workspace(tables: Tables) -> Iterator[Path]:
    """Bounds the connection's memory, with a scratch folder for the rest. A join lasts as long as this."""
    with tempfile.TemporaryDirectory(prefix="inferlog-") as scratch:
        (threads,) = one_row(tables, "SELECT current_setting('threads')")
        tables.db.execute(
            f"SET temp_directory = {literal(scratch)}; SET memory_limit = '{_MEMORY}';"
            f"SET threads = {min(threads, _MAX_THREADS)}; {MACROS}"
        )
        try:
            yield Path(scratch)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise SetupError(f"{str(error).splitlines()[0]}; --since takes fewer calls") from None


def one_row(tables: Tables, sql: str) -> tuple[Any, ...]:
    return next(iter(tables.db.execute(sql).fetchall()), ())


def chosen_calls(tables: Tables, model: str, choice: Choice, sync: bool) -> tuple[Calls, str]:
    """The view `known` of all calls that the store had at `as_of`, and the condition for those in range."""
    calls, late = tables.calls(model, sync=sync, view="all_calls"), []
    if choice.as_of is not None:
        committed = [
            (committed_ms, file)
            for folder, numbers in tables.index.spans(model).items()
            for _, committed_ms, files in tables.index.files(model, folder, numbers)
            for file in files
        ]
        known = {file.path for file in given.known_by(committed, choice.as_of)}
        late = [file.path for _, file in committed if file.path not in known]
    tables.db.execute("CREATE OR REPLACE TEMP TABLE late AS SELECT unnest(?::VARCHAR[]) AS file", [late])
    wanted = ["true" if choice.as_of is None else f"time < make_timestamptz({choice.as_of * 1000})"]
    wanted += ["file NOT IN (FROM late)"] if late else []
    tables.db.execute(f"CREATE OR REPLACE TEMP VIEW known AS FROM {calls.view} WHERE {' AND '.join(wanted)}")
    start, stop = (f"make_timestamptz({ms * 1000})" for ms in (choice.times.start, choice.times.stop))
    return calls, "true" if choice.times == ALL_TIMES else f"(time >= {start} AND time < {stop})"


def join(
    tables: Tables, scratch: Path, model: str, choice: Choice, note: Callable[[str], None], sync: bool = True
) -> Joined:
    """Calls outside the time range take part, since one of them may have used the same id."""
    calls, in_range = chosen_calls(tables, model, choice, sync)
    key = find_scalar(calls.schema, choice.join_on or "id", ("request", "tags") if choice.join_on else ("",))
    if choice.file:
        origin, lines = given.file_lines(choice.file, choice.as_of, note)
    else:
        origin, lines = given.stored_lines(tables, model, choice.as_of, note)
    given.load(tables, lines, scratch, choice.as_of, choice.label_field)
    by_id = key.names == ("id",)
    text = "id" if by_id else key.text
    placing.place(tables.db, text, in_range, by_id, "request" in calls.schema.names)
    counts = Counts(**placing.outcomes(tables.db, text, settings_of(choice.models, model).sample_salt))
    if not counts.labels:
        raise NoLabels(
            f"there are no labels of {model!r}"
            + (f" with a member {choice.label_field!r}" if choice.label_field else "")
            + ("" if choice.as_of is None else " from before --as-of")
            + ("" if choice.file else "; send some with `inferlog send labels`, or give --labels FILE")
        )
    origin.labels, counts.replaced = counts.labels, placing.keep_latest(tables.db)
    placing.view_labelled(tables.db, text, in_range, by_id)
    rows, counts.matched, counts.failed = one_row(
        tables, f"SELECT count(*), count(label), count(*) FILTER (WHERE {FAILED}) FROM labelled"
    )
    counts.unlabelled = rows - counts.matched - counts.failed
    if not rows:
        raise NoLabels(f"{model!r} has no calls in this time range")
    if not counts.matched:
        of_call, of_label = one_row(
            tables, f"SELECT (SELECT min({text}) FROM labelled), (SELECT min(key) FROM placed)"
        )
        if counts.unknown_ids:  # ids of another kind fall outside a sample as often as the calls' own do
            counts.unknown_ids, counts.sampled_out = counts.unknown_ids + (counts.sampled_out or 0), 0
        raise NoLabels(
            f"no label fits a call: a call's {key} is {of_call!r}, and a label's id is {of_label!r}. "
            + counts.sentences()[1]
            + (f" {AMBIGUOUS}" if counts.ambiguous else "")
            + (" --join-on compares the labels' ids with a field of the request." if by_id else "")
        )
    return Joined("labelled", calls, key, counts, origin, by_id and not placing.has_reused_ids(tables.db))
