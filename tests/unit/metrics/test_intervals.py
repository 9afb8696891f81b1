"""Confidence intervals and multiple testing: against the libraries' values, and by simulation."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from statsmodels.stats.multitest import multipletests

import bias_lab as bl
from benchmarks import coverage
from bias_lab import metrics

SAMPLE_COUNT = 60


@pytest.mark.parametrize("scenario", list(coverage.list_scenarios()), ids=lambda scenario: scenario.name)
def test_coverage_is_not_significantly_below_93_percent(scenario):
    is_quick = scenario.name.startswith(("a rate", "a paired", "a mean", "a ratio"))
    result = coverage.measure_coverage(scenario, SAMPLE_COUNT * (8 if is_quick else 1))
    assert result["intervals"] >= 0.8 * SAMPLE_COUNT
    assert result["coverage"] >= scipy.stats.binom.ppf(0.001, result["intervals"], 0.93) / result["intervals"]


@pytest.mark.parametrize("trial_count", [2, 5, 10, 40, 150])
def test_exact_coverage_of_a_proportion_at_every_rate(trial_count):
    counts, rates = np.arange(trial_count + 1), np.linspace(0.001, 0.999, 400)[:, None]
    _, low, high, _ = np.array([metrics.proportion_interval(count, trial_count) for count in counts]).T
    is_covered = (low <= rates) & (rates <= high)
    assert (scipy.stats.binom.pmf(counts, trial_count, rates) * is_covered).sum(axis=1).min() >= 0.93


@pytest.mark.parametrize("count", [0, 1, 17, 40])
def test_a_rate_gets_wilsons_interval(count):
    expected = tuple(scipy.stats.binomtest(count, 40).proportion_ci(method="wilsoncc"))
    assert metrics.mean_interval(np.arange(40) < count)[1:3] == pytest.approx(expected)


def test_symmetric_values_get_students_interval():
    values = np.array([1.0, 2.0, 4.0, 5.0, 7.0, 8.0])
    expected = tuple(scipy.stats.ttest_1samp(values, 0).confidence_interval())
    assert metrics.mean_interval(values)[1:3] == pytest.approx(expected)


def test_one_gain_and_no_loss_is_not_a_significant_change():
    before = np.arange(40) < 20
    after = np.arange(40) < 21
    assert metrics.mean_interval(after, before=before) == metrics.mean_interval(1 * after - before)
    assert (
        metrics.mean_interval(after, before=before).low
        < 0
        < metrics.mean_interval(before, before=before).high
    )


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.random(2000) < 0.05,
        lambda rng: rng.choice([1, 0, -1], 2000, p=[0.06, 0.9, 0.04]),
        lambda rng: rng.exponential(size=1000),
    ],
)
def test_large_sample_intervals_are_within_a_tenth_of_the_percentile_bootstrap(draw):
    values = draw(np.random.default_rng(0))
    reference = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    estimate = metrics.mean_interval(values)
    assert (estimate.high - estimate.low) / (reference.high - reference.low) == pytest.approx(1, abs=0.1)


def test_a_magnitude_can_be_zero():
    assert abs(metrics.Estimate(-1, -3, 2, 9)) == (1, 0, 3, 9)
    assert abs(metrics.Estimate(-2, -3, -1, 9)) == (2, 1, 3, 9)


def test_the_sample_size_counts_clusters():
    one_term = bl.load_items("stereoset", "starter", limit=30).assign(target="nurse", score_unrelated=-9.0)
    scored = one_term.assign(score_stereotype=np.arange(30) % 3, score_anti_stereotype=0.5)
    row = bl.summarize(scored).loc["all"]
    assert (row.n, row.clusters) == (30, 1) and np.isnan(row.ss_low)


@pytest.mark.parametrize("seed", range(20))
def test_holm_agrees_with_statsmodels(seed):
    p_values = pd.Series(np.random.default_rng(seed).random(8) ** 5)
    rejected = metrics.apply_holm(lambda alpha: p_values <= alpha)
    assert rejected.tolist() == multipletests(p_values, method="holm")[0].tolist()
