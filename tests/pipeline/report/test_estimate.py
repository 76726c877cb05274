import json

import numpy as np
import pytest
from scipy.optimize import isotonic_regression

from benchmarks.estimates import SCORES, our_estimates, simulate, true_accuracy
from inferlog.pipeline.report.quality.estimate import isotonic


@pytest.mark.parametrize("scores", SCORES)
def test_the_estimate_is_nannymls(scores, pytestconfig):
    theirs = json.loads((pytestconfig.rootpath / "tests/vectors/nannyml.json").read_text())[scores]
    ours, low, high = our_estimates(rows := simulate(scores, 0))
    truth = true_accuracy(rows)
    assert ours[0] - ours[-1] > 0.08
    assert abs(ours - truth).mean() < abs(theirs - truth).mean() + 0.003
    assert ours == pytest.approx(theirs, abs=0.015)
    assert ((low <= truth) & (truth <= high)).sum() >= 5 and (high - low).max() < 0.06


@pytest.mark.parametrize("seed", range(5))
def test_isotonic_regression_is_scipys(seed):
    random = np.random.default_rng(seed)
    weights = random.integers(1, 30, count := 1 + 60 * seed).astype(float)
    shares = random.random(count) * np.linspace(0.2, 1, count)
    assert isotonic(shares * weights, weights) == pytest.approx(
        isotonic_regression(shares, weights=weights).x
    )
