"""Two simulated weeks of a model with 30 features, labels and quieter weekends, with one change or none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from inferlog.pipeline.tables.columns import FIXED
from inferlog.pipeline.tables.index import Missing
from inferlog.schemas.calls.times import DAY_MS

DAYS, FIRST_DAY = 14, 20_458  # a Monday
Model = Literal["scores", "classes", "rare", "numbers", "ranker", "llm"]
# Which labels take about three days. Those that are `undated` come from a file without times.
Late = Literal["none", "all", "negatives", "positives", "right answers", "negatives, undated"]
_LABELS_A_DAY, _CANDIDATES = 1000, 10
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


class Plant(NamedTuple):
    """The finding that a change calls for, and the kind of model that it is planted in."""

    kind: str
    column: str | None = None
    segment: frozenset[str] = frozenset()
    model: Model = "scores"
    late: Late = "none"


def _in(*columns: str) -> frozenset[str]:
    return frozenset(columns)


PLANTS = {
    "15% more nulls": Plant("nulls", "request.normal0"),
    "a mean moved by half a deviation": Plant("shift", "request.normal1"),
    "values times 1.7": Plant("shift", "request.skewed1"),
    "a spread times 2.5": Plant("shift", "request.normal2"),
    "-999 in 8% of rows": Plant("shift", "request.uniform1"),
    "a share from 20% to 44%": Plant("shift", "request.few1"),
    "a new value in 8% of rows": Plant("category", "request.many1"),
    "text for a number in 5% of rows": Plant("type", "request.count1"),
    "a new version in 10% of rows": Plant("version", "model_version"),
    "a version of 20% of rows gone": Plant("version", "model_version"),
    "a third of the calls": Plant("volume"),
    "no more calls": Plant("volume"),
    "errors from 1% to 7%": Plant("errors"),
    "latency times 1.6": Plant("latency", "eval_duration_us"),
    "accuracy down by 10 points": Plant("accuracy", "outputs.y", model="classes"),
    "the same, with late negative labels": Plant("accuracy", "outputs.y", late="negatives"),
    "the same, as 14 inputs move": Plant("accuracy", "outputs.y"),
    "a rare event's ROC AUC from 0.76 to 0.46": Plant("accuracy", "outputs.y", model="rare"),
    "a ranker turned random": Plant("accuracy", "outputs.y", model="ranker"),
    "absolute errors times 1.5": Plant("accuracy", "outputs.y", model="numbers"),
    "a tenth of the rows down by 28 points": Plant("accuracy", "outputs.y", _in("tags.team")),
    "a range of a number down by 28 points": Plant("accuracy", "outputs.y", _in("request.normal3")),
    "a new version 28 points worse": Plant("accuracy", "outputs.y", _in("model_version")),
    "errors of 30% in a pair of conditions": Plant("errors", None, _in("request.few2", "request.uniform2")),
    "latency times 2 in a tenth of the rows": Plant("latency", "eval_duration_us", _in("tags.team")),
    "harder inputs, before their labels": Plant("estimate", "outputs.y"),
    "a third of the events rejected": Plant("lost"),
    "50 events dropped": Plant("lost"),
    "a new system prompt": Plant("prompt", "messages", model="llm"),
    "answers 1.6 times as long": Plant("cost", model="llm"),
    "a mean half a deviation off the training data's": Plant("shift", "request.normal4"),
}
FOR_GOOD = {"a version of 20% of rows gone", "no more calls", "harder inputs, before their labels"}
SKEW = "a mean half a deviation off the training data's"
_FALLS = [name for name in PLANTS if name.startswith(("accuracy down", "the same"))]


def draw_features(random: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    """20 of numbers and 10 of categories."""
    return {f"{name}{copy}": draw(random, rows) for copy in range(5) for name, draw in _DRAWS.items()}


def table_of(own: dict[str, Any], **structs: dict[str, Any]) -> Any:
    """Return rows as a model's table has them, with null in the fixed columns that `own` lacks."""
    count = len(own["id"])
    fixed = {
        f.name: pa.array(own[f.name], f.type) if f.name in own else pa.nulls(count, f.type) for f in FIXED
    }
    nested = {
        name: pa.StructArray.from_arrays(
            [pa.array(one, from_pandas=True) for one in members.values()], list(members)
        )
        for name, members in structs.items()
    }
    return pa.table(fixed | nested)


@dataclass
class Weeks:
    """Every other trial is sampled, with all failed calls kept. `changed` has the days of the plant."""

    random: np.random.Generator
    model: Model
    late: Late
    plant: str = ""
    changed: range = range(0)
    missing: dict[int, Missing] = field(default_factory=dict)

    def __post_init__(self) -> None:
        random = self.random
        usual = np.exp(random.uniform(np.log(1000), np.log(5000))) * np.where(np.arange(DAYS) % 7 > 4, 0.6, 1)
        usual[self.changed] *= {"a third of the calls": 1 / 3, "no more calls": 0}.get(self.plant, 1)
        size = _CANDIDATES if self.model == "ranker" else 1
        calls = random.poisson(usual * random.lognormal(0, 0.07, DAYS) / size)
        self._call = np.repeat(np.arange(calls.sum()), size)
        self._day = np.repeat(np.arange(DAYS), calls)[self._call]
        self._ms = ((FIRST_DAY + self._day + random.random(calls.sum())[self._call]) * DAY_MS).astype(
            np.int64
        )
        self._row, self._n = np.arange(len(self._call)) % size, len(self._call)
        self._team = random.choice([f"team{n}" for n in range(10)], self._n)
        self._inputs, self._version = draw_features(random, self._n), self._versions()
        outputs, truth, is_right = self._answers()
        self.rows, self.labels = self._rows(outputs, size), self._labels(truth, is_right)
        weight = self.rows["weight"][0].as_py()
        for day in self.changed:
            lost, rejected = (
                self.plant == one for one in ("50 events dropped", "a third of the events rejected")
            )
            if lost or rejected:
                reasons = {"bad_request": float(calls[day] * weight / 2)} if rejected else {}
                self.missing[(FIRST_DAY + day) * 24] = Missing(50 * lost, reasons)

    def _planted(self, name: str, share: float = 1) -> np.ndarray:
        if name != self.plant:
            return np.zeros(self._n, bool)
        return np.asarray(np.isin(self._day, self.changed) & (self.random.random(self._n) < share))

    def _versions(self) -> np.ndarray:
        is_new = self._planted("a new version in 10% of rows", 0.1) | self._planted(
            "a new version 28 points worse", 0.1
        )
        if self.plant == (name := "a version of 20% of rows gone"):
            is_new = (self.random.random(self._n) < 0.2) & ~self._planted(name)
        return np.where(is_new, "2", "1")

    def _answers(self) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """Return the outputs, the truth, and whether each answer is right."""
        random, n, planted, x = self.random, self._n, self._planted, self._inputs
        if self.model == "llm":
            longer = 1 + 0.6 * planted("answers 1.6 times as long")
            tokens = random.lognormal(6, 0.5, n), random.lognormal(5, 0.9, n) * longer
            named = zip(("prompt_tokens", "completion_tokens"), tokens, strict=True)
            return {name: one.astype(int) for name, one in named}, np.zeros(0), np.zeros(0)
        if self.model == "numbers":
            y = random.lognormal(4, 0.5, n)
            miss = random.standard_t(3, n) * y / 10 * (1 + 0.5 * planted("absolute errors times 1.5"))
            return {"y": y}, y + miss, abs(miss) < y / 10
        if self.model == "rare":
            truth = random.random(n) < 0.04
            signal = np.where(planted("a rare event's ROC AUC from 0.76 to 0.46"), -0.14, 1.0)
            return {"y": 1 / (1 + np.exp(3.6 - random.normal(signal * truth, 1)))}, truth * 1, ~truth
        if self.model == "ranker":
            truth = random.normal(score := random.normal(0, 1, n), 1) > 1.3
            score = np.where(planted("a ranker turned random"), random.normal(0, 1, n), score)
            rank = (-score).reshape(-1, _CANDIDATES).argsort(1).argsort(1).ravel() + 1
            return {"y": score, "rank": rank}, truth * 1, truth
        # A calibrated score that is right in 83% of rows. It is less sure where `uniform3` is low.
        logit = random.normal(0, 2.9, n) * (0.5 + x["uniform3"])
        logit *= np.where(planted("harder inputs, before their labels"), 0.55, 1)
        truth = random.random(n) < (score := 1 / (1 + np.exp(-logit)))
        flipped = np.any([planted(name, 0.15) for name in _FALLS], axis=0)
        flipped |= planted("a tenth of the rows down by 28 points", 0.42) & (self._team == "team3")
        flipped |= planted("a range of a number down by 28 points", 0.42) & (x["normal3"] > 60)
        flipped |= planted("a new version 28 points worse", 0.42) & (self._version == "2")
        truth ^= flipped
        return (
            {"y": score if self.model == "scores" else (score >= 0.5) * 1},
            truth * 1,
            truth == (score >= 0.5),
        )

    def _rows(self, outputs: dict[str, np.ndarray], size: int) -> Any:
        random, n, planted, x = self.random, self._n, self._planted, self._inputs
        weight = random.choice([1.0, 4.0])
        for name in [name for name in x if x[name].dtype == float and "count" not in name][:14]:
            x[name] += planted("the same, as 14 inputs move") * x[name].std() * 0.6
        x["normal0"][(random.random(n) < 0.03) | planted("15% more nulls", 0.15)] = np.nan
        x["normal1"][planted("a mean moved by half a deviation")] += 5
        x["normal4"][planted(SKEW)] += 5
        x["skewed1"][planted("values times 1.7")] *= 1.7
        x["normal2"] += planted("a spread times 2.5") * (x["normal2"] - 50) * 1.5
        x["uniform1"][planted("-999 in 8% of rows", 0.08)] = -999
        x["few1"][planted("a share from 20% to 44%", 0.3)] = "c"
        x["many1"][planted("a new value in 8% of rows", 0.08)] = "new"
        x["count1"][misfit := planted("text for a number in 5% of rows", 0.05)] = np.nan
        failed = (random.random(n) < 0.01 * weight)[self._call] | planted(
            "errors from 1% to 7%", 0.051 * weight
        )
        in_pair = (x["few2"] == "c") & (x["uniform2"] < 0.25)
        failed |= in_pair & planted(
            "errors of 30% in a pair of conditions", 0.3 * weight / (0.7 + 0.3 * weight)
        )
        slower = 1 + 0.6 * planted("latency times 1.6")
        slower += planted("latency times 2 in a tenth of the rows") & (self._team == "team7")
        own = {
            "id": self._call.astype(str),
            "row": self._row,
            "batch_size": np.full(n, size),
            "time": self._ms * 1000,
            "model_version": self._version,
            "eval_duration_us": (random.lognormal(7, 0.4, n)[self._call] * slower).astype(int),
            "weight": np.where(failed, 1, weight),
            "http_status": np.where(failed, 500, 200),
            "rescued": np.where(misfit, np.array('{"request":{"count1":"n/a"}}', object), np.array(None)),
        }
        if self.model == "llm":
            manner = np.where(planted("a new system prompt"), "Be thorough.", "Be brief.")
            texts = (
                f"Today is 2026-01-{5 + day:02}. {one}" for day, one in zip(self._day, manner, strict=True)
            )
            own["messages"] = np.array([[{"role": "system", "text": text}] for text in texts]).tolist()
        return table_of(own, request=x, tags={"team": self._team}, outputs=outputs)

    def _labels(self, truth: np.ndarray, is_right: np.ndarray) -> Any:
        """Return the labels that have come by the end of the last day, or None for a model without any."""
        if not len(truth):
            return None
        is_low = truth <= (np.median(truth) if self.model == "numbers" else 0)
        slow = {"none": False, "all": True, "positives": ~is_low, "right answers": is_right}.get(
            self.late, is_low
        )
        ms = self._ms + (np.asarray(slow) * self.random.gamma(9, 1 / 3, self._n) * DAY_MS).astype(np.int64)
        has_come = ms < (FIRST_DAY + DAYS) * DAY_MS
        if self.model != "rare" and "28 points" not in self.plant:  # these need every row's label
            has_come &= np.arange(self._n) - np.searchsorted(self._day, self._day) < _LABELS_A_DAY
        has_come &= ~self._planted("harder inputs, before their labels")
        labels = {"id": self._call.astype(str), "row": self._row, "label": truth}
        return pa.table(labels | ({} if "undated" in self.late else {"time_ms": ms})).filter(has_come)
