import numpy as np
import pytest
from scipy import stats
from scipy.spatial import distance

from inferlog.pipeline.report import measures
from inferlog.pipeline.report.runs import Scale
from inferlog.pipeline.report.summaries import POINTS, Mix, Share, Sketch

pytestmark = pytest.mark.parametrize("seed", range(5))


def sketch(values, weights=None):
    weights = np.ones(len(values)) if weights is None else weights.astype(float)
    return Sketch.of(values.astype(float), weights, float(np.square(weights).sum()))


def test_ks_is_scipys_on_small_samples_with_ties_and_weights(seed):
    random = np.random.default_rng(seed)
    one, other, weights = random.poisson(9, 200), random.poisson(10, 90), random.integers(1, 9, 200)
    expected = stats.ks_2samp(np.repeat(one, weights), other).statistic
    assert measures.ks_distance(sketch(one, weights), sketch(other)) == pytest.approx(expected)


def test_pooled_sketches_stay_near_scipy_on_large_samples(seed):
    random = np.random.default_rng(seed)
    days = [random.lognormal(day / 10, 1, 5000 * day) for day in range(1, 6)]
    other, weights = random.lognormal(0, 2, 20_000), random.integers(1, 4, 20_000)
    pooled = Sketch.pooled([sketch(day) for day in days]).thinned()
    expected = stats.ks_2samp(np.concatenate(days), np.repeat(other, weights)).statistic
    assert measures.ks_distance(pooled, sketch(other, weights)) == pytest.approx(expected, abs=1.5 / POINTS)
    assert stats.percentileofscore(np.concatenate(days), pooled.quantile(0.5)) == pytest.approx(50, abs=0.6)


def test_the_floor_is_kolmogorovs_critical_value(seed):
    n, m, alpha = 100 + 500 * seed, 3000, 10.0 ** -(seed + 2)
    expected = stats.kstwobign.isf(alpha) * np.sqrt(1 / n + 1 / m)
    assert measures.chance_gap(Share(n, n, 0), Share(m, m, 0), alpha) == pytest.approx(expected, rel=1e-5)
    assert measures.critical_z(alpha) == pytest.approx(stats.norm.isf(alpha / 2))


def test_total_variation_is_half_the_city_block_distance(seed):
    counts = np.random.default_rng(seed).integers(1, 100, (2, 6))
    mixes = [Mix(row.sum(), row.sum(), dict(zip("abcde", row, strict=False))) for row in counts]
    expected = distance.cityblock(*(counts / counts.sum(axis=1, keepdims=True))) / 2
    assert measures.total_variation(*mixes) == pytest.approx(expected)


def test_shares(seed):
    table = np.random.default_rng(seed).integers(1, 100, (2, 2)) * [[seed > 0, 1], [1, 1]]
    one, other = (Share(row.sum(), row.sum(), row[0]) for row in table)
    expected = stats.chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic
    assert measures.g_statistic(one.value, one.n, other.value, other.n) == pytest.approx(expected)
    angles = np.pi * stats.arcsine.cdf([one.value, other.value])
    assert measures.cohens_h(one, other) == pytest.approx(abs(angles[0] - angles[1]))


def test_the_z_of_two_means_is_close_to_welchs(seed):
    random = np.random.default_rng(seed)
    sides = random.normal(5.3, 1, 400), random.normal(5, 1, 900)
    gap, z = Scale("logs", 0).compare(*(np.array([len(x), len(x), x.sum(), x @ x]) for x in sides))
    assert gap == pytest.approx(sides[0].mean() - sides[1].mean())
    assert 0.9 < z / stats.ttest_ind(*sides, equal_var=False).statistic <= 1


def test_a_slight_gap_never_counts_and_a_large_one_needs_rows(seed):
    def effect(n, gap):
        random = np.random.default_rng(seed)
        return measures.of_numbers(
            sketch(random.normal(gap, 1, n)), sketch(random.normal(0, 1, n)), 0.1, 1e-4
        )

    assert [effect(*case).is_change for case in ((200_000, 0.1), (8, 1), (500, 1))] == [False, False, True]
