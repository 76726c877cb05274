"""How often `compare`'s intervals hold the truth, and how often it calls an equal model worse.

Run it as `python -m benchmarks.verdicts`. A trial draws calls and two models' answers, and takes them through
the command's metrics, search for segments and verdict. Exits with 1 if a target is missed.
"""

import functools
import multiprocessing
from collections import Counter
from typing import Annotated, Literal, NamedTuple

import numpy as np
import typer
from scipy.special import expit

from inferlog.pipeline.compare.estimates import (
    SEGMENTS_ALPHA,
    Metric,
    Paired,
    mean,
    of_classes,
    roc_auc,
    root_mean_square,
)
from inferlog.pipeline.compare.failures import Failures
from inferlog.pipeline.compare.replay import MAX_AGAIN
from inferlog.pipeline.compare.segments import CUTS, worst_segments
from inferlog.pipeline.compare.verdict import DECIDING, TIEBREAK, Evidence
from inferlog.pipeline.report.profiles import Feature
from inferlog.pipeline.report.segments.sample import Column
from inferlog.pipeline.report.summaries import Floats

MIN_COVERAGE, MAX_FALSE_WORSE = 0.92, 0.05
_TRUTH_ROWS, _INPUTS = 2_000_000, 10


class Case(NamedTuple):
    task: Literal["scores", "classes", "numbers"]
    calls: int = 1000
    batch: int = 1  # the rows of a call, which share much of each model's error
    odds: float = 0  # of the positive class, on the log scale
    is_sampled: bool = False  # four calls in five were kept at 10%, and the hardest ones all
    failure_rate: float = 0  # of both models, by chance


CASES = {
    "scores": Case("scores"),
    "scores, 50 calls": Case("scores", 50),
    "scores, 4% positive": Case("scores", odds=-4.7),
    "scores, 100 batches of 20": Case("scores", 100, 20),
    "scores, sampled at 10% but for hard calls": Case("scores", is_sampled=True),
    "scores, 0.3% of calls fail": Case("scores", failure_rate=0.003),
    "10 classes": Case("classes"),
    "amounts with heavy tails": Case("numbers"),
    "amounts, 100 batches of 20": Case("numbers", 100, 20),
}


def draw(case: Case, random: np.random.Generator, noise: float) -> Paired:
    """Return two models' metrics on new calls. The current one's noise is 1, the candidate's `noise`."""
    count, width = case.calls * case.batch, 10 if case.task == "classes" else 1
    units = np.arange(count) // case.batch

    def normal() -> Floats:
        return (random.normal(size=(count, width)) + random.normal(size=(case.calls, width))[units]) / 2**0.5

    signal, is_hard = 2 * normal(), random.random(case.calls)[units] < 0.7
    weights = np.where(is_hard | (not case.is_sampled), 1.0, 10.0)
    spread = np.where(is_hard, 1.5, 0.7)[:, None]
    guesses = [signal + own * spread * normal() for own in (1, noise)]
    if case.task == "numbers":
        truth = signal + random.standard_t(4, (count, 1))
        sides = [_of_amounts(abs(one - truth)[:, 0]) for one in guesses]
    elif case.task == "classes":
        truth = (signal + random.gumbel(size=signal.shape)).argmax(1)
        sides = [_of_classes(truth, one.argmax(1), None) for one in guesses]
    else:
        truth = (random.random(count) < expit(signal[:, 0] + case.odds)).astype(np.int64)
        sides = [_of_scores(truth, expit(one[:, 0] + case.odds)) for one in guesses]
    return Paired(weights, units, {name: (sides[0][name], sides[1][name]) for name in sides[0]})


def _of_amounts(misses: Floats) -> dict[str, Metric]:
    return {"mae": mean(misses, is_loss=True), "rmse": root_mean_square(misses)}


def _of_classes(truth: np.ndarray, predicted: np.ndarray, positive: int | None) -> dict[str, Metric]:
    ratios = {name: of_classes(name, truth, predicted, positive) for name in ("precision", "recall", "f1")}
    return {"accuracy": mean((truth == predicted) * 1.0)} | ratios


def _of_scores(truth: np.ndarray, scores: Floats) -> dict[str, Metric]:
    losses = -np.log(np.where(truth, scores, 1 - scores))
    of_scores = {"roc_auc": roc_auc(lambda: [(truth == 1, scores)]), "log_loss": mean(losses, is_loss=True)}
    return _of_classes(truth, (scores >= 0.5).astype(np.int64), 1) | of_scores


@functools.cache
def _truth(case: Case, noise: float, rows: int) -> dict[str, float]:
    paired = draw(case._replace(calls=rows // case.batch), np.random.default_rng(0), noise)
    estimates = {name: paired.estimates(name) for name in paired.metrics}
    return {name: candidate.value - current.value for name, (current, candidate) in estimates.items()}


def coverage(case: Case, trials: int, truth_rows: int = _TRUTH_ROWS) -> dict[str, float]:
    """Return by metric how often the interval holds the true difference, for a candidate that is better."""
    truth, held, defined = _truth(case, 0.7, truth_rows), Counter[str](), Counter[str]()
    for seed in range(trials):
        paired = draw(case, np.random.default_rng([1, seed]), 0.7)
        for name, one in ((name, found) for name in truth if (found := paired.difference(name))):
            defined[name] += 1
            held[name] += one.interval[0] <= truth[name] <= one.interval[1]
    return {name: held[name] / count for name, count in defined.items()}


def verdicts(case: Case, trials: int, noise: float, tolerance: float = 0.01) -> Counter[str]:
    """Return how often each verdict is given to a candidate with this noise, which is 1 for an equal one."""
    found: Counter[str] = Counter()
    for seed in range(trials):
        paired = draw(case, random := np.random.default_rng([2, seed]), noise)
        inputs = random.normal(size=(_INPUTS, case.calls))[:, paired.units]
        inputs[::2] = inputs[::2].round()  # every other one has a few values
        columns = [Column.of_numbers(Feature("x", "number", "x"), one, CUTS) for one in inputs]
        deciding = [one for name in DECIDING[case.task] if (one := paired.difference(name))]
        segments = worst_segments(columns, paired, [one.name for one in deciding], tolerance, SEGMENTS_ALPHA)
        own, other = random.binomial(case.calls, case.failure_rate, 2).tolist()
        tries = min(own, MAX_AGAIN)
        again = random.binomial(tries, case.failure_rate)
        failures = Failures({"500": own}, case.calls, (other, case.calls), (again, tries))
        tiebreak = paired.difference(TIEBREAK) if TIEBREAK in paired.metrics else None
        found[Evidence(failures, deciding, tiebreak, segments, None, False, tolerance).verdict()[0]] += 1
    return found


def _figures(name: str, trials: int) -> tuple[dict[str, float], list[Counter[str]]]:
    case = CASES[name]
    return coverage(case, trials), [
        verdicts(case, trials, 1),
        verdicts(case, trials, 1, 0),
        verdicts(case, trials, 1.5),
    ]


def main(trials: Annotated[int, typer.Option(min=1, help="For each figure.")] = 2000) -> None:
    """Print each case's coverage, and how often an equal model and a worse one are called worse."""
    print("| case | coverage | equal: worse | with --tolerance 0 | worse: worse | worse: same |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    is_met = True
    with multiprocessing.get_context("spawn").Pool() as pool:
        results = pool.imap(functools.partial(_figures, trials=trials), CASES)
        for name, (held, (equal, strict, worse)) in zip(CASES, results, strict=True):
            lowest = min(held, key=held.__getitem__)
            counts = equal["worse"], strict["worse"], worse["worse"], worse["same"]
            shares = " | ".join(f"{count / trials:.1%}" for count in counts)
            print(
                f"| {name} | {held[lowest]:.1%} ({lowest}) to {max(held.values()):.1%} | {shares} |",
                flush=True,
            )
            is_met &= held[lowest] >= MIN_COVERAGE and max(counts[:2]) <= MAX_FALSE_WORSE * trials
    raise typer.Exit(not is_met)


if __name__ == "__main__":
    typer.run(main)
