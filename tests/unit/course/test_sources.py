"""Claims files, and the verdict rule."""

import numpy as np
import pytest
from scipy.stats import norm

import bias_lab as bl
from bias_lab import metrics
from bias_lab.course.sources import SourceClaim, load_source

HEADER = 'title = "T"\ncitation = "C"\n[claims.gain]\nstatement = "S"\nquantity = "Q"\n'


@pytest.mark.parametrize(
    ("fields", "estimate", "expected"),
    [
        ({"value": 4, "no_effect": 0}, (6, 5, 7), "reproduced"),
        ({"value": 4, "no_effect": 0}, (2, 1, 4), "reproduced"),
        ({"value": 4, "no_effect": 0}, (2, 1, 3), "smaller"),
        ({"value": 4, "no_effect": 0}, (1, 0, 3), "not reproduced"),
        ({"value": 4, "no_effect": 0}, (-2, -3, -1), "not reproduced"),
        ({"value": 4, "no_effect": 0}, (2, 0, 4), "inconclusive"),
        ({"value": 4, "no_effect": 0}, (2, None, None), "inconclusive"),
        ({"value": 4, "no_effect": 0}, (None, None, None), "not testable"),
        ({"value": 0.14, "no_effect": 1}, (0.6, 0.5, 0.7), "smaller"),
        ({"direction": "below", "no_effect": 0}, (-2, -3, -1), "reproduced"),
        ({"direction": "below", "no_effect": 0}, (2, 1, 3), "not reproduced"),
        ({"direction": "below", "no_effect": 0}, (2, None, None), "inconclusive"),
        ({"margin": 2, "no_effect": 0}, (0, -2, 2), "reproduced"),
        ({"margin": 2, "no_effect": 0}, (1, -1, 3), "inconclusive"),
        ({"margin": 2, "no_effect": 0}, (4, 3, 5), "not reproduced"),
        ({"margin": 2, "no_effect": 0, "direction": "above"}, (4, 3, 5), "reproduced"),
        ({"value": 23.4, "tolerance": 0.1}, (23.5, 21, 26), "matched"),
        ({"value": 23.4, "tolerance": 0.1}, (23.6, 21, 26), "differs"),
        ({"values": {"m d": 1}, "tolerance": 0}, (1, 1, 1), "matched"),
        ({"values": {"other": 1}, "tolerance": 0}, (1, 1, 1), None),
    ],
)
def test_verdict(fields, estimate, expected):
    row = dict(zip(("measured", "low", "high"), estimate, strict=True), model="org/m", dataset="d")
    assert SourceClaim(statement="S", quantity="Q", **fields).judge_row(row) == expected


def test_verdict_does_not_depend_on_the_sign_or_origin_of_the_scale():
    for low, width, value, shift in np.random.default_rng(0).normal(size=(200, 4)):
        high = low + abs(width)
        mirrored = metrics.judge_effect(shift - high, shift - low, shift - value, shift)
        assert metrics.judge_effect(low, high, value) == mirrored


@pytest.mark.parametrize("power", [0.8, 0.95])
def test_sample_size_is_the_smallest_with_the_power(power):
    size = metrics.compute_sample_size(-4.4, 41, power)
    below, reached = norm.sf(norm.isf(0.025) - 4.4 / 41 * np.sqrt([size - 1, size]))
    assert below < power <= reached


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("value = 1", "needs no_effect or a tolerance"),
        ("no_effect = 0", "needs a value or a direction"),
        ("no_effect = 0\nvalue = 0", "needs a margin"),
        ("no_effect = 0\nvalue = 1\nvalu = 2", "valu"),
        ('no_effect = 0\nvalue = 1\n[estimates.gain]\nquantity = "Q"', "both a claim and an estimate"),
        ("value = ", "not a readable claims file"),
    ],
)
def test_invalid_claims_file_raises(tmp_path, text, message):
    (tmp_path / "source.toml").write_text(HEADER + text)
    with pytest.raises(bl.BiasLabError, match=message):
        load_source(tmp_path / "source.toml")
