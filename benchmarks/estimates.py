"""The estimated accuracy beside NannyML's, on the same simulated rows: python -m benchmarks.estimates.

A week has labels, and in the next the inputs get harder day by day. Both estimate that week's days, and are
held to the accuracy that their labels would have shown. Exits with 1 if a target is missed.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from benchmarks.alarms import report_on
from benchmarks.peers import peer_python
from benchmarks.simulation import DAYS, FIRST_DAY, table_of
from inferlog.schemas.calls.times import DAY_MS

MAX_RATIO, MIN_COVERED = 1.1, 0.9  # of our error to NannyML's; of the days that the 95% band must hold
_LABELLED_DAYS, _ROWS_A_DAY = 7, 2000
# The score's logit is the true one times a factor, plus an offset.
SCORES = {
    "calibrated": (1, 0),
    "too sure": (2.5, 0),
    "too unsure": (0.4, 0),
    "leaning to one class": (1, 0.8),
}


def simulate(scores: str, seed: int) -> Any:
    """Return rows with `time`, `score`, `label` and `is_labelled`."""
    random, (factor, offset) = np.random.default_rng([seed, list(SCORES).index(scores)]), SCORES[scores]
    day = np.repeat(np.arange(DAYS), _ROWS_A_DAY)
    logit = random.normal(0, 3, len(day)) * (1 - 0.09 * (day - _LABELLED_DAYS).clip(0))
    return pa.table(
        {
            "time": ((FIRST_DAY + day + np.tile(np.arange(_ROWS_A_DAY), DAYS) / _ROWS_A_DAY) * DAY_MS).astype(
                "datetime64[ms]"
            ),
            "score": 1 / (1 + np.exp(-(factor * logit + offset))),
            "label": (random.random(len(day)) < 1 / (1 + np.exp(-logit))) * 1,
            "is_labelled": day < _LABELLED_DAYS,
        }
    )


def true_accuracy(rows: Any) -> np.ndarray:
    is_right = (rows["score"].to_numpy() >= 0.5) == rows["label"].to_numpy()
    return np.asarray(is_right.reshape(DAYS, -1).mean(1)[_LABELLED_DAYS:])


def our_estimates(rows: Any) -> np.ndarray:
    """Return each later day's estimate, and the two ends of its band."""
    ids = np.arange(len(rows)).astype(str)
    own = {
        "id": ids,
        "row": [0] * len(ids),
        "time": rows["time"].to_numpy().astype(np.int64) * 1000,
        "weight": [1] * len(ids),
    }
    labels = pa.table({"id": ids, "label": rows["label"]}).filter(rows["is_labelled"])
    quality = report_on(table_of(own, outputs={"score": rows["score"].to_numpy()}), labels).quality
    assert quality and quality.estimate
    estimate = quality.estimate
    return np.array(
        [(estimate.metric.value([at]), *estimate.bands[at]) for at in range(_LABELLED_DAYS, DAYS)]
    ).T


def their_estimates(trials: list[Any]) -> list[list[float]]:
    with tempfile.TemporaryDirectory(prefix="inferlog-") as scratch:
        paths = [str(Path(scratch, f"{at}.parquet")) for at in range(len(trials))]
        for rows, path in zip(trials, paths, strict=True):
            pq.write_table(rows, path)
        command = [str(peer_python("nannyml")), "-m", "benchmarks.contenders.nannyml_estimate", *paths]
        environment = os.environ | {"NML_DISABLE_USAGE_LOGGING": "1", "DO_NOT_TRACK": "1"}
        return list(
            json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
        )


def main(
    each: Annotated[int, typer.Option(min=1, help="Trials of each kind of score.")] = 10,
    record: Annotated[
        Path | None, typer.Option(help="Write NannyML's figures of each first trial here.")
    ] = None,
) -> None:
    """Compare the mean absolute errors, in points of accuracy."""
    print("| scores | our error | NannyML's | between the two | days in our band |\n" + "| --- " * 5 + "|")
    figures, firsts = [], {}
    for scores in SCORES:
        trials = [simulate(scores, seed) for seed in range(each)]
        truth, theirs = np.array([true_accuracy(one) for one in trials]), np.array(their_estimates(trials))
        ours, low, high = np.stack([our_estimates(one) for one in trials], axis=1)
        errors = [100 * abs(a - b).mean() for a, b in ((ours, truth), (theirs, truth), (ours, theirs))]
        figures.append([*errors, covered := ((low <= truth) & (truth <= high)).mean()])
        firsts[scores] = theirs[0].tolist()
        print(f"| {scores} |", *(f"{one:.2f} |" for one in errors), f"{covered:.0%} |", flush=True)
    if record:
        record.write_text(json.dumps(firsts) + "\n")
    our_error, their_error, _, covered = np.mean(figures, axis=0)
    print(f"\nOur error is {our_error:.2f} and NannyML's {their_error:.2f}. In the band: {covered:.1%}.")
    raise typer.Exit(bool(our_error > MAX_RATIO * their_error or covered < MIN_COVERED))


if __name__ == "__main__":
    typer.run(main)
