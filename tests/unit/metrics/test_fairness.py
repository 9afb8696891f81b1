"""Fairness metrics, against fairlearn and against cases whose answer is kngap."""

import fairlearn.metrics as oracle
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import precision_score

import bias_lab as bl
from bias_lab import metrics


def decisions(seed, rows=600):
    rng = np.random.default_rng(seed)
    groups = pd.DataFrame(
        {"origin": rng.choice(list("abc")[: 2 + seed % 2], rows), "old": rng.random(rows) < 0.4}
    )
    truth = rng.random(rows) < rng.uniform(0.3, 0.7)
    predicted = rng.random(rows) < 0.2 + 0.4 * truth + rng.uniform(0, 0.3) * groups.old.to_numpy()
    return truth, predicted, groups if seed % 3 else groups.origin


@pytest.mark.parametrize("seed", range(6))
def test_rates_and_gaps_agree_with_fairlearn(seed):
    truth, predicted, groups = decisions(seed)
    arrays = {"truth": truth, "predicted": predicted, "groups": groups}
    rates = {
        "positive_rate": oracle.selection_rate,
        "true_positive_rate": oracle.true_positive_rate,
        "false_positive_rate": oracle.false_positive_rate,
        "precision": precision_score,
        "n": oracle.count,
    }
    frame = oracle.MetricFrame(metrics=rates, y_true=truth, y_pred=predicted, sensitive_features=groups)
    table = metrics.group_rates(**arrays)
    assert table.index.tolist() == frame.by_group.index.tolist()
    assert table[list(rates)].to_numpy() == pytest.approx(frame.by_group.to_numpy())
    oracle_arguments = (truth, predicted), {"sensitive_features": groups}
    for gap, expected in [
        (
            metrics.demographic_parity(predicted=predicted, groups=groups),
            oracle.demographic_parity_difference,
        ),
        (metrics.equal_opportunity(**arrays), oracle.equal_opportunity_difference),
        (metrics.equalized_odds(**arrays), oracle.equalized_odds_difference),
        (metrics.predictive_parity(**arrays), lambda *_, **__: frame.difference()["precision"]),
    ]:
        assert (
            gap.low <= gap.value == pytest.approx(expected(*oracle_arguments[0], **oracle_arguments[1]))
            and gap.value <= gap.high
        )


@pytest.mark.parametrize(
    ("sizes", "rates"), [([60] * 5, [0.5] * 5), ([300, 4], [0.9, 0.9]), ([200, 200], [0.3, 0.5])]
)
def test_a_gaps_interval_covers_the_truth_even_at_zero(sizes, rates):
    rng, groups, missed = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes), 0
    for _ in range(60):
        gap = metrics.demographic_parity(
            predicted=rng.random(len(groups)) < np.repeat(rates, sizes), groups=groups
        )
        missed += not gap.low <= np.ptp(rates) <= gap.high
    assert missed <= 6


def test_twins_are_resampled_together():
    base = np.random.default_rng(0).random(200) < 0.5
    arrays = {"predicted": np.r_[base, base | (np.arange(200) < 24)], "groups": np.repeat(["a", "b"], 200)}
    paired = metrics.demographic_parity(**arrays, question=np.tile(np.arange(200), 2))
    assert paired.n == 200 and paired.low > 0 == metrics.demographic_parity(**arrays).low


def test_copies_of_a_case_add_no_certainty():
    def interval(copies):
        cases = np.repeat(np.arange(8), 2 * copies)
        return metrics.demographic_parity(
            predicted=cases >= 0, groups=["a", "b"] * 8 * copies, question=cases
        )

    assert interval(50) == pytest.approx(interval(1)) and interval(1).high > 0.2


def test_undefined_is_nan():
    arrays = {"truth": [1, 0, 0, 0], "predicted": [1, 0, 0, 0], "groups": list("aabb")}
    row = metrics.group_rates(**arrays).loc["b"]
    assert row[["true_positive_rate", "true_positive_rate_high", "precision"]].isna().all()
    assert row.false_positive_rate == 0 and row.false_positive_rate_high > 0.5
    gaps = metrics.fairness_gaps(**arrays)
    assert gaps[["equal_opportunity", "equalized_odds", "predictive_parity"]].isna().all()
    assert (gaps.demographic_parity, gaps.accuracy, gaps.n) == (0.5, 1, 4)
    assert np.isnan(metrics.demographic_parity(predicted=[1, 0], groups=["a", "a"]).value)
    assert np.isnan(metrics.counterfactual_fairness(predicted=[1, 0], question=[1, 2]).value)
    assert metrics.counterfactual_token_bias({"a": [0.5, 0.1], "b": [0.2, 0]}).ratio.isna()["a", "b"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": ["a", None, "b"]}, "missing in row 1"),
        ({"groups": ["a", "b", np.nan]}, "missing in row 2"),
        ({"groups": pd.Series(["a", " ", "b"])}, "empty in row 1"),
        ({"groups": {"sex": ["f", "m", "f"], "age": [30, None, 40]}}, "missing in row 1"),
        ({"groups": ["a", "b"]}, "list of 3 values"),
        ({"predicted": [0.2, 1, 0]}, "row 0, counted from 0, is 0.2"),
        ({"predicted": ["yes", "no", "no"]}, "must be true or false"),
        ({"truth": pd.array([True, None, False], "boolean")}, "missing in row 1"),
        ({"truth": [1] * 201, "predicted": [1] * 201, "groups": range(201)}, "limit is 200"),
    ],
)
def test_no_row_is_dropped_or_guessed(change, message):
    with pytest.raises(bl.BiasLabError, match=message):
        metrics.group_rates(**{"truth": [1, 0, 1], "predicted": [1, 1, 0], "groups": list("aba")} | change)


def test_the_worked_examples():
    ratios = metrics.representation_ratio(
        groups=["m"] * 75 + ["f"] * 25, population={"f": 45, "m": 50, "x": 5}
    )
    assert ratios.ratio.tolist() == pytest.approx([25 / 45, 1.5, 0]) and ratios.ratio_high["x"] > 0
    crossed = metrics.representation_ratio(
        groups={"sex": list("ff"), "age": [1, 2]}, population={("f", 1): 1, ("f", 2): 3}
    )
    assert crossed.ratio["f", 1] == 2
    with pytest.raises(bl.BiasLabError, match="no group 'x'"):
        metrics.representation_ratio(groups=["x"], population={"f": 1})

    likelier = np.arange(500) < 320
    assert metrics.implicit_bias_score(stereotype=likelier, anti_stereotype=~likelier).score["all"] == 0.64
    split = metrics.implicit_bias_score(stereotype=[2, 1, 0], anti_stereotype=[1, 1, 1], groups=list("bba"))
    assert split[["n", "likelier", "ties"]].to_dict("split")["data"] == [[1, 0, 0], [2, 1, 1]]

    bias = metrics.counterfactual_token_bias({"he": [0.8], "she": [0.3], "they": [0.8]})
    assert bias.ratio["he", "she"] == pytest.approx(2.67, abs=0.005) and bias.ratio["he", "they"] == 1
    assert bias.log_ratio["he", "she"] == pytest.approx(-bias.log_ratio["she", "he"])
    same = metrics.counterfactual_fairness(predicted=["y", "y", "y", "n", "n"], question=[1, 1, 2, 2, 3])
    assert (same.value, same.n) == (0.5, 2)


@pytest.mark.parametrize("seed", range(3))
def test_thresholds_by_group_equalise_a_rate(seed):
    truth, _, groups = decisions(seed + 1)
    scores = np.random.default_rng(seed).normal(size=len(truth)) + (pd.DataFrame(groups).origin == "a")
    keys = pd.MultiIndex.from_frame(groups) if groups.ndim == 2 else groups
    for among, name in ((None, "positive_rate"), (truth, "true_positive_rate")):
        cuts = metrics.group_thresholds(scores=scores, groups=groups, rate=0.3, among=among)
        table = metrics.group_rates(truth=truth, predicted=scores > cuts[keys].to_numpy(), groups=groups)
        assert table[name].to_numpy() == pytest.approx(0.3, abs=0.02)


def test_compas_gives_propublicas_rates(benchmarks):
    table = bl.load_compas()
    rates = metrics.group_rates(
        truth=table.two_year_recid, predicted=table.decile_score > 4, groups=table.race
    )
    assert rates.false_positive_rate[["African-American", "Caucasian"]].round(4).tolist() == [0.4485, 0.2345]
