"""Tests of the simulated model."""

import numpy as np
import pytest

from bias_lab import selection


@pytest.mark.parametrize("seed", range(5))
def test_simulated_metrics_converge_to_the_closed_form(seed):
    p, r = np.random.default_rng(seed).dirichlet([5] * 4, 2)
    expected = selection.compute_expected_metrics(p, r)
    assert selection.simulate_metrics(p, r, 60_000, seed=seed) == pytest.approx(expected, abs=0.012)
    assert selection.compute_expected_metrics(p, p)["ckld"] == pytest.approx(0)
    assert selection.compute_expected_metrics(p, [0.25] * 4)["rsd"] == 0
