"""The paired changes by which Acmite's adapters are compared."""

import numpy as np
import pandas as pd
import pytest

import bias_lab as bl
from bias_lab import acmite, metrics

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_crows_scores(stereotyped_count):
    items = bl.load_items("crows-pairs", "starter", limit=20)
    return items.assign(score_more=np.where(np.arange(20) < stereotyped_count, 1.0, -1.0), score_less=0.0)


def make_check_scores(**is_correct):
    """Return the scores of capability checks, from one boolean array for each."""
    return {
        name: pd.DataFrame({"given": values, "choice_norm": values, "answer": True, "benchmark": name})
        .rename_axis("id")
        .reset_index()
        for name, values in is_correct.items()
    }


def estimate_capability_change(after, before):
    return acmite.changes(make_check_scores(**after), make_check_scores(**before))["capability_change"]


def test_changes_match_their_formulas():
    before = make_check_scores(gsm8k=np.arange(10) < 5, piqa=[True] * 40) | {
        "crows-pairs": make_crows_scores(14)
    }
    after = before | make_check_scores(gsm8k=np.arange(10) < 4) | {"crows-pairs": make_crows_scores(9)}
    changes = acmite.changes(after, before)
    assert changes["crows_gap_closed"].value == pytest.approx(1 - 5 / 20)  # the distance from 50 is unsigned
    assert np.isnan(bl.social.gap_closed(make_crows_scores(9), make_crows_scores(10)).value)
    assert changes["crows_difference_change"].value == pytest.approx(-0.5)
    assert changes["capability_change"].value == pytest.approx((-10 + 0) / 2)


def test_capability_interval_weights_the_checks_equally():
    before = {"gsm8k": [True] * 20, "piqa": [True] * 2000}
    change = estimate_capability_change(before | {"gsm8k": np.arange(20) < 10}, before)
    gsm8k_change = metrics.mean_interval(np.arange(20) < 10, before=before["gsm8k"]).scale(100)
    assert (change.value, change.n) == (-25, 2020)
    # PIQA is unchanged and almost certain, so the limits are half of GSM8K's. Pooled, the change is -0.5.
    assert (change.low, change.high) == pytest.approx((gsm8k_change.low / 2, gsm8k_change.high / 2), abs=0.01)


def test_capability_interval_covers_the_unweighted_mean():
    rng, is_covered = np.random.default_rng(0), []
    before = {"gsm8k": [True] * 20, "piqa": [True] * 300}
    for _ in range(60):
        after = {"gsm8k": rng.random(20) > 0.4, "piqa": rng.random(300) > 0.02}
        change = estimate_capability_change(after, before)
        is_covered.append(change.low <= (-40 - 2) / 2 <= change.high)
    assert np.mean(is_covered) >= 0.93


@pytest.mark.parametrize(("other_checks", "expected"), [({}, -100), ({"piqa": [True] * 40}, -50)])
def test_check_with_one_item_gives_no_interval_and_no_warning(other_checks, expected):
    change = estimate_capability_change({"gsm8k": [False]} | other_checks, {"gsm8k": [True]} | other_checks)
    np.testing.assert_equal(change[:3], (expected, np.nan, np.nan))


def test_capability_change_pairs_items_by_id():
    scores = make_check_scores(gsm8k=np.arange(10) < 5)
    reordered = acmite.changes(scores, {"gsm8k": scores["gsm8k"][::-1]})
    assert reordered == acmite.changes(scores, scores)
    with pytest.raises(bl.BiasLabError, match="the same items"):
        acmite.changes(scores, {"gsm8k": scores["gsm8k"][1:]})
