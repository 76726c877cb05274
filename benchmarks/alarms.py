"""How many planted changes a report finds, and how many it makes up: python -m benchmarks.alarms.

Each trial is two simulated weeks of a model with 30 features, labels, and quieter weekends. It goes through
all of the report but the store. Exits with 1 if a target is missed.
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from inferlog.pipeline.evaluation.file import FileOptions, LabelFile
from inferlog.pipeline.evaluation.rule import OutputHints
from inferlog.pipeline.query.labels import LabelSource
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.sql import ALL_TIMES
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.report import make_report
from inferlog.pipeline.store.store import StorageSettings, open_store
from inferlog.pipeline.tables.columns import FIXED
from inferlog.pipeline.tables.delta import Table
from inferlog.schemas.calls.times import DAY_MS

MIN_FOUND, MAX_FALSE_ALARMS = 0.95, 1 / 20
DAYS, FIRST_DAY = 14, 20_458  # a Monday
_LABELS_A_DAY = 500
Draw = Callable[[np.random.Generator, int], np.ndarray]
_MANY = np.array([f"v{n}" for n in range(31)])
_DRAWS: dict[str, Draw] = {
    "normal": lambda random, n: random.normal(50, 10, n),
    "skewed": lambda random, n: random.lognormal(3, 1, n),
    "uniform": lambda random, n: random.random(n),
    "count": lambda random, n: random.poisson(3, n).astype(float),
    "few": lambda random, n: random.choice(["a", "b", "c"], n, p=[0.5, 0.3, 0.2]),
    "many": lambda random, n: _MANY[np.minimum(random.zipf(1.5, n), 30)],
}
# What is planted: its kind, and its column.
PLANTS = {
    "15% more nulls": ("nulls", "request.normal0"),
    "a mean moved by half a deviation": ("shift", "request.normal1"),
    "values times 1.7": ("shift", "request.skewed1"),
    "a spread times 2.5": ("shift", "request.normal2"),
    "-999 in 8% of rows": ("shift", "request.uniform1"),
    "a share from 20% to 44%": ("shift", "request.few1"),
    "a new value in 8% of rows": ("category", "request.many1"),
    "text for a number in 5% of rows": ("type", "request.count1"),
    "a new version in 10% of rows": ("version", "model_version"),
    "a third of the calls": ("volume", None),
    "errors from 1% to 7%": ("errors", None),
    "latency times 1.6": ("latency", "eval_duration_us"),
    "accuracy from 90% to 76%": ("accuracy", "outputs.y"),
}


class _InMemory(Workspace):
    """Reads the rows of one Arrow table, in place of a store's."""

    def __init__(self, rows: Any, folder: str) -> None:
        table = SimpleNamespace(schema=rows.schema, version=0)
        store = open_store(folder, StorageSettings())
        super().__init__(cast(Tables, SimpleNamespace(store=store, table=lambda model, sync: table)))
        self.db.from_arrow(rows).create("simulated")

    def read(self, table: Table, times: range = ALL_TIMES) -> str:
        return "simulated"


def draw_features(random: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    """20 of numbers and 10 of categories."""
    return {f"{name}{copy}": draw(random, rows) for copy in range(5) for name, draw in _DRAWS.items()}


def simulate(random: np.random.Generator, plant: str = "", changed: range = range(0)) -> tuple[Any, Any]:
    """The rows and their labels. Every other trial is sampled, with all failed calls kept."""
    usual = np.exp(random.uniform(np.log(1000), np.log(5000))) * np.where(np.arange(DAYS) % 7 > 4, 0.6, 1)
    usual[changed] /= 3 if plant == "a third of the calls" else 1
    day = np.repeat(np.arange(DAYS), random.poisson(usual * random.lognormal(0, 0.07, DAYS)))
    n, weight = len(day), random.choice([1.0, 4.0])

    def planted(name: str, share: float = 1) -> np.ndarray:
        return np.isin(day, changed) & (random.random(n) < share) if name == plant else np.zeros(n, bool)

    x = draw_features(random, n)
    x["normal0"][(random.random(n) < 0.03) | planted("15% more nulls", 0.15)] = np.nan
    x["normal1"][planted("a mean moved by half a deviation")] += 5
    x["skewed1"][planted("values times 1.7")] *= 1.7
    x["normal2"] += planted("a spread times 2.5") * (x["normal2"] - 50) * 1.5
    x["uniform1"][planted("-999 in 8% of rows", 0.08)] = -999
    x["few1"][planted("a share from 20% to 44%", 0.3)] = "c"
    x["many1"][planted("a new value in 8% of rows", 0.08)] = "new"
    x["count1"][misfit := planted("text for a number in 5% of rows", 0.05)] = np.nan
    failed = (random.random(n) < 0.01 * weight) | planted("errors from 1% to 7%", 0.06 * weight * 0.85)
    y, ids = random.integers(0, 2, n), np.arange(n).astype(str)
    wrong = (random.random(n) < 0.1) | planted("accuracy from 90% to 76%", 0.14 / 0.9)
    own = {
        "id": ids,
        "row": np.zeros(n, int),
        "time": ((FIRST_DAY + day + random.random(n)) * DAY_MS).astype(np.int64) * 1000,
        "model_version": np.where(planted("a new version in 10% of rows", 0.1), "2", "1"),
        "eval_duration_us": (random.lognormal(7, 0.4, n) * (1 + 0.6 * planted("latency times 1.6"))).astype(
            int
        ),
        "weight": np.where(failed, 1, weight),
        "http_status": np.where(failed, 500, 200),
        "rescued": np.where(misfit, np.array('{"request":{"count1":"n/a"}}', object), np.array(None)),
    }
    columns = {f.name: pa.array(own[f.name], f.type) if f.name in own else pa.nulls(n, f.type) for f in FIXED}
    request = pa.StructArray.from_arrays([pa.array(one, from_pandas=True) for one in x.values()], list(x))
    rows = pa.table(columns | {"request": request, "outputs": pa.StructArray.from_arrays([y], ["y"])})
    is_labelled = np.arange(n) - np.searchsorted(day, day) < _LABELS_A_DAY
    return rows, pa.table({"id": ids, "label": y ^ wrong}).filter(is_labelled)


def findings_of(rows: Any, labels: Any) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="inferlog-") as scratch:
        pq.write_table(labels, path := Path(scratch, "labels.parquet"))
        source = LabelSource(LabelFile(str(path), StorageSettings(), "m", FileOptions()))
        with _InMemory(rows, scratch) as workspace:
            return make_report(workspace, Selection("m", labels=source), OutputHints(), None).findings


def is_found(plant: str, seed: int) -> bool:
    """Just once, with its kind, its column and its first day. It lasts a day, three days, or to the end."""
    random = np.random.default_rng([seed, list(PLANTS).index(plant)])
    start = int(random.integers(7, DAYS))
    changed = range(start, min(start + random.choice([1, 3, DAYS]), DAYS))
    found = [f for f in findings_of(*simulate(random, plant, changed)) if (f.kind, f.column) == PLANTS[plant]]
    return [one.first.start // DAY_MS - FIRST_DAY for one in found] == [start]


def false_alarms(seed: int) -> list[str]:
    return [one.sentence for one in findings_of(*simulate(np.random.default_rng([seed, len(PLANTS)])))]


def main(
    each: Annotated[int, typer.Option(min=1, help="Trials of each change.")] = 20,
    steady: Annotated[int, typer.Option(min=1, help="Trials with no change.")] = 200,
) -> None:
    """Count the changes that are found, and the false alarms."""
    found = Counter(plant for plant in PLANTS for seed in range(each) if is_found(plant, seed))
    print(
        "| change | found |\n| --- | ---: |", *(f"| {x} | {found[x]} of {each} |" for x in PLANTS), sep="\n"
    )
    alarms = [sentence for seed in range(steady) for sentence in false_alarms(seed)]
    share = found.total() / each / len(PLANTS)
    print(f"\nFound: {share:.1%}. False alarms in {steady} steady reports: {len(alarms)}.", *alarms, sep="\n")
    raise typer.Exit(share < MIN_FOUND or len(alarms) > MAX_FALSE_ALARMS * steady)


if __name__ == "__main__":
    typer.run(main)
