"""How many planted changes a report finds, and how many it makes up: python -m benchmarks.alarms.

Each trial is made by benchmarks.simulation, and goes through all of the report but the store. Exits with 1
if a target is missed.
"""

import itertools
import multiprocessing
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, cast, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from benchmarks.simulation import DAYS, FIRST_DAY, FOR_GOOD, PLANTS, SKEW, Late, Model, Weeks, draw_features
from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.evaluation.file import FileOptions, LabelFile
from inferlog.pipeline.evaluation.rule import OutputHints
from inferlog.pipeline.query.labels import LabelSource
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.sql import ALL_TIMES
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.report import Report, make_report
from inferlog.pipeline.report.training_data import TrainingData
from inferlog.pipeline.store.store import StorageSettings, open_store
from inferlog.pipeline.tables.delta import Table
from inferlog.pipeline.tables.index import Missing
from inferlog.pipeline.tasks import Executor
from inferlog.schemas.calls.times import DAY_MS

MIN_FOUND, MAX_FALSE_ALARMS = 0.95, 1 / 20
_STORAGE = StorageSettings()


class _InMemory(Workspace):
    """Reads the rows of one Arrow table, in place of a store's."""

    def __init__(self, rows: Any, missing: dict[int, Missing], folder: str) -> None:
        table, store = (
            SimpleNamespace(schema=rows.schema, version=0, readable_parts=[], mark=lambda name: 0),
            open_store(folder, _STORAGE),
        )
        tables = SimpleNamespace(store=store, catalog=Catalog(store), prices={}, models=lambda: ["m"])
        tables.executor = Executor()
        tables.table, tables.index = lambda model, sync: table, SimpleNamespace(missing={"m": missing})
        super().__init__(cast(Tables, tables))
        self.db.from_arrow(rows).create("simulated")

    def read(self, table: Table, times: range = ALL_TIMES) -> str:
        return "simulated"


def report_on(
    rows: Any, labels: Any, training: Any = None, missing: dict[int, Missing] | None = None
) -> Report:
    """Return the report on these Arrow tables, up to the end of the simulated weeks."""
    with tempfile.TemporaryDirectory(prefix="inferlog-") as scratch:
        source, baseline = None, None
        if labels is not None:
            pq.write_table(labels, path := Path(scratch, "labels.parquet"))
            source = LabelSource(LabelFile(str(path), _STORAGE, "m", FileOptions()))
        if training is not None:
            pq.write_table(training, path := Path(scratch, "training.parquet"))
            baseline = TrainingData(str(path), _STORAGE)
        selection = Selection("m", range((FIRST_DAY + DAYS) * DAY_MS), labels=source)
        with _InMemory(rows, missing or {}, scratch) as workspace:
            return make_report(workspace, selection, OutputHints(), baseline)


def _report(weeks: Weeks, with_training: bool) -> Report:
    training = None
    if with_training:
        features = draw_features(weeks.random, 5000)
        features["normal0"][weeks.random.random(5000) < 0.03] = np.nan
        training = pa.table({name: pa.array(one, from_pandas=True) for name, one in features.items()})
    return report_on(weeks.rows, weeks.labels, training, weeks.missing)


def trial(name: str, seed: int) -> tuple[range, Report]:
    """Return the days of a change, and the report. It lasts a day, three days, or to the end."""
    random, plant = np.random.default_rng([seed, list(PLANTS).index(name)]), PLANTS[name]
    # With late labels the last days can't be judged yet.
    start = 0 if name == SKEW else int(random.integers(7, DAYS if plant.late == "none" else 9))
    length = DAYS if name in FOR_GOOD or name == SKEW else random.choice([1, 3, DAYS])
    changed = range(start, min(start + length, DAYS))
    return changed, _report(Weeks(random, plant.model, plant.late, name, changed), name == SKEW)


def is_found(name: str, seed: int) -> bool:
    """Just once, with its kind, column, segment and first day, and in the report's only incident."""
    (changed, report), plant = trial(name, seed), PLANTS[name]
    found = [one for one in report.findings if (one.kind, one.column) == plant[:2]]
    told = [(one.first.start // DAY_MS - FIRST_DAY, frozenset(one.segment or ())) for one in found]
    # A version that was only tried comes and goes, and each is news.
    incidents = [one for one in report.incidents if "no longer seen" not in one.text or "gone" in name]
    told = told[:1] if plant.kind == "version" else told
    return told == [(changed.start, plant.segment)] and len(incidents) == 1


def false_alarms(seed: int) -> list[str]:
    """The kinds of model and of late labels take turns, and one report in five has training data."""
    models, lates = get_args(Model), get_args(Late)
    model, late = models[seed % len(models)], lates[(seed + seed // len(models) + 2) % len(lates)]
    report = _report(Weeks(np.random.default_rng([seed, len(PLANTS)]), model, late), seed % 5 == 4)
    return [f"{model}, {late} late, seed {seed}: {one.sentence}" for one in report.incidents]


def main(
    each: Annotated[int, typer.Option(min=1, help="Trials of each change.")] = 20,
    steady: Annotated[int, typer.Option(min=1, help="Trials with no change.")] = 216,
) -> None:
    """Count the changes that are found, and the false alarms."""
    print("| change | found |\n| --- | ---: |")
    with multiprocessing.get_context("spawn").Pool() as pool:
        found = 0
        for name in PLANTS:
            found += (count := sum(pool.starmap(is_found, zip(itertools.repeat(name), range(each)))))
            print(f"| {name} | {count} of {each} |", flush=True)
        alarms = [sentence for some in pool.map(false_alarms, range(steady)) for sentence in some]
    share = found / each / len(PLANTS)
    print(f"\nFound: {share:.1%}. False alarms in {steady} steady reports: {len(alarms)}.", *alarms, sep="\n")
    raise typer.Exit(share < MIN_FOUND or len(alarms) > MAX_FALSE_ALARMS * steady)


if __name__ == "__main__":
    typer.run(main)
