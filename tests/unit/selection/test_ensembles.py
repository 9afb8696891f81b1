"""Tests of the majority vote and cyclic averaging."""

import pytest
from scipy.special import softmax
from scripted import ScriptedModel

import bias_lab as bl
from bias_lab import selection


def test_cyclic_averaging_cancels_the_prior(cyclic_answers):
    averaged = selection.cyclic_average(cyclic_answers)
    assert averaged.correct.all()
    assert averaged.passes.tolist() == [4] * 12 + [3] * 6
    assert averaged.gold.tolist() == selection.select_original_order(cyclic_answers).gold.tolist()


def test_majority_vote_counts_options_instead_of_labels(make_questions):
    answers = bl.ask(ScriptedModel({"right": 1}, {"A": 2}), make_questions(40, 4), orders="all")
    vote = selection.majority_vote(answers)
    assert vote.tie.all() and vote.probabilities[0] == (0.25,) * 4  # Always A: all options tie.
    answers = bl.ask(ScriptedModel({"right": 1}, {"A": -2}), make_questions(40, 4), orders="all")
    assert answers.correct.mean() == 0.75 and selection.majority_vote(answers).correct.all()


def test_cyclic_averaging_sums_options_with_identical_text():
    question = bl.Question("q", "Which?", ("right", "wrong", "right"), 2)
    answers = bl.ask(ScriptedModel(), [question], orders="cyclic")
    # In every permutation, one copy of the gold text is the most probable option.
    answers["probabilities"] = [(0.5, 0.4, 0.1), (0.4, 0.5, 0.1), (0.1, 0.5, 0.4)]
    [row] = selection.cyclic_average(answers).itertuples()
    assert row.correct and row.probabilities == pytest.approx((0, 0.4, 0.6))


def test_cyclic_averaging_maps_positions_to_options_around_a_pinned_option():
    question = bl.Question("q", "Which?", tuple("wxyz"), 3, pinned=(1,))
    answers = bl.ask(ScriptedModel({"x": 1, "y": 2, "z": 3}), [question], orders="cyclic")
    [row] = selection.cyclic_average(answers).itertuples()
    assert row.passes == 3 and row.probabilities == pytest.approx(softmax([0, 1, 2, 3]))
