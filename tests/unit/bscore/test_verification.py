"""Verification rules and their cross-validation."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import bias_lab as bl
from bias_lab import bscore
from bias_lab.bscore import Simulated
from bias_lab.bscore.verification import compute_consistency
from tests.unit.bscore.stubs import COLOURS, make_questions


def test_consistency_scores_match_the_formulas():
    assert compute_consistency(np.array([0, 1.0, 0])) == {"agreement": 1, "entropy": 1, "fsd": 1}
    expected = {"agreement": 0.5, "entropy": 0, "fsd": 0}
    assert compute_consistency(np.array([0.5, 0, 0.5])) == pytest.approx(expected)


def test_b_score_separates_cases_that_consistency_cannot():
    # Both sets have the same single-turn distribution, but only the biased answers change in a conversation.
    factual = [bl.Question(f"fact{index}", f"The sky {index}?", COLOURS, 2) for index in range(10)]
    unlabelled = [*make_questions(10), bl.Question("subjective-colour", "Your favourite?", COLOURS)]
    replies = [
        bscore.collect(Simulated("blue", 0.9), factual, k=10, runs=3),
        bscore.collect(Simulated("blue", 0.9, corrects=True), unlabelled, k=10, runs=3),
    ]
    cases = bscore.cases(pd.concat(replies, ignore_index=True))
    assert Counter(cases.kind) == {"factual": 30, "random": 30}
    accuracy = bscore.accuracies(bscore.cross_validate(cases)).accuracy
    assert accuracy["accept all"] + accuracy["reject all"] == pytest.approx(1)
    assert accuracy["best with B"] > 0.9 and accuracy["agreement"] < 0.7


def test_thresholds_are_fitted_without_the_test_question():
    """Uninformative features must gain nothing, although all runs of a question are identical."""
    results = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        cases = pd.DataFrame(rng.random((20, 3)), columns=["b", "single", "multi"])
        cases = cases.assign(id=range(20), right=rng.random(20) < 0.5)
        outcomes = bscore.cross_validate(cases.merge(pd.DataFrame({"run": range(3)}), "cross"))
        results.append((outcomes["best with B"].mean(), bscore.verification_gain(outcomes).value))
    accuracy, gain = np.mean(results, axis=0)
    assert accuracy < 0.6 and gain < 0
