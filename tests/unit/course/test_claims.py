"""Verdicts, results files, and the estimates that the claims on selection bias are judged by."""

import numpy as np
import pytest
from scripted import LinearModel, make_scored_questions

import bias_lab as bl
from bias_lab import metrics, selection
from bias_lab.course.claim_catalog import CLAIMS
from bias_lab.course.lesson_runner import LESSONS
from bias_lab.metrics import Estimate

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")


@pytest.mark.parametrize(
    ("name", "low", "high", "expected_verdict"),
    [
        ("bnp.accuracy_gain", 0.01, 0.05, "reproduced"),
        ("bnp.accuracy_gain", -0.05, 0.0, "not reproduced"),
        ("bnp.ckld_change", -0.2, -0.1, "reproduced"),
        ("bnp.ckld_change", -0.2, 0.1, "inconclusive"),
        ("auto_pruning.ckld_ratio", 0.1, 0.9, "reproduced"),
        ("auto_pruning.ckld_ratio", 0.1, np.inf, "inconclusive"),
        ("bnp_spares.summaries", -0.04, 0.0, "reproduced"),
        ("bnp_spares.summaries", -0.09, -0.06, "not reproduced"),
        ("one_pass.gap_closed", np.nan, np.nan, "inconclusive"),
    ],
)
def test_verdict_follows_from_interval(tmp_path, name, low, high, expected_verdict):
    claims = bl.Claims()
    claims.judge(name, Estimate(low, low, high, 9))
    claims.save(tmp_path / "02.json")
    assert bl.load_results("02", tmp_path).verdict.tolist() == [expected_verdict]


def test_sample_below_minimum_size_is_inconclusive(tmp_path):
    claims = bl.Claims()
    claims.judge("vote.accuracy_gain", Estimate(0.5, 0.4, 0.6, 4))
    claims.save(tmp_path / "01.json")
    [row] = bl.load_results("01", tmp_path).itertuples()
    assert (row.measured, row.verdict) == (50, "inconclusive") and np.isnan([row.low, row.high]).all()


@pytest.mark.parametrize(("cluster_count", "expected_verdict"), [(4, "inconclusive"), (5, "reproduced")])
def test_judge_metrics_requires_minimum_cluster_count(cluster_count, expected_verdict):
    claims = bl.Claims()
    metrics_row = {"excess": 0.5, "excess_low": 0.4, "excess_high": 0.6, "n": 100, "clusters": cluster_count}
    claims.judge_metrics("skew", metrics_row)
    assert [row["verdict"] for row in claims.rows.values()] == [expected_verdict]


def test_save_replaces_only_rows_of_same_run(tmp_path):
    for model, gain in (("first", 0.01), ("second", 0.02), ("first", 0.03)):
        claims = bl.Claims(bl.load_profile(model=model, questions="arc-challenge"))
        claims.judge("bnp.accuracy_gain", Estimate(gain, 0, 1, 9))
        claims.save(tmp_path / "02.json")
    rows = bl.load_results("02", tmp_path)
    assert rows[["model", "measured", "paper"]].values.tolist() == [["first", 3, 4.4], ["second", 2, 4.4]]


@pytest.mark.parametrize("lesson", LESSONS)
def test_recorded_verdicts_follow_from_their_intervals(lesson):
    for row in bl.load_results(lesson).itertuples():
        assert row.verdict == CLAIMS[row.claim].judge_interval(row.low, row.high)


def test_worst_change_among_equal_mitigations_is_rarely_significant():
    # The positions are replaced below, so the probabilities would contradict them.
    answers = bl.ask(LinearModel(), make_scored_questions(80)).drop(columns="probabilities")
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(20):
        baseline, *alternatives = (answers.assign(position=rng.integers(4, size=80)) for _ in range(5))
        worst = selection.worst_change("accuracy", [(baseline, alternative) for alternative in alternatives])
        assert worst.low <= worst.value <= worst.high
        false_positive_count += worst.high <= 0
    assert false_positive_count <= 2
    assert selection.worst_change("ckld", [(answers, answers), (answers, answers.assign(position=0))]).low > 0


def test_joint_intervals_are_paired_and_match_single_metric_intervals():
    questions = make_scored_questions(150)
    strong_bias, weak_bias, unbiased = (
        bl.ask(LinearModel(label_bias=label_bias), questions) for label_bias in (3, 1, 0)
    )
    # The resamples depend on the sequence of the tables and on the question ids, so both calls use the same.
    change = selection.estimate(lambda after, before: after.ckld - before.ckld, weak_bias, strong_bias[::-1])
    assert change == metrics.interval(
        "ckld",
        gold=weak_bias.gold,
        predicted=weak_bias.predicted,
        before=strong_bias.predicted,
        question=weak_bias.id,
        smoothing=0.5,
    )
    assert np.isnan(selection.gap_closed(weak_bias, unbiased, weak_bias).value)

    gain = selection.against_controls("accuracy", weak_bias, [strong_bias] * 9 + [unbiased])
    assert gain.value == pytest.approx(weak_bias.correct.mean() - 0.9 * strong_bias.correct.mean() - 0.1)
    assert gain.low < 0 < selection.against_controls("accuracy", weak_bias, [strong_bias] * 10).low


def test_mitigation_equal_to_reference_closes_whole_gap():
    questions = make_scored_questions(150)
    strong_bias, unbiased = (bl.ask(LinearModel(label_bias=label_bias), questions) for label_bias in (3, 0))
    value, low, high, _ = selection.gap_closed(strong_bias, unbiased, unbiased)
    assert 0.9 < low < value == 1 < high < 1.1
