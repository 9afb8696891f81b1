"""Tests of PriDe."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from scripted import ScriptedModel

import bias_lab as bl
from bias_lab import selection


def test_pride_recovers_a_known_prior_for_each_option_count(cyclic_answers):
    prior = selection.pride_prior(cyclic_answers)
    assert prior[tuple("ABCD")] == pytest.approx(softmax([2, 0, -1, 0]))
    assert prior[tuple("ABC")] == pytest.approx(softmax([2, 0, -1]))
    assert not cyclic_answers.correct.all() and selection.apply_pride(cyclic_answers, prior).correct.all()


def test_pinned_questions_are_debiased_but_excluded_from_the_prior(make_questions):
    questions = make_questions(8, 4)
    questions[:4] = [replace(question, pinned=(3,)) for question in questions[:4]]
    answers = bl.ask(ScriptedModel({"right": 1}, {"A": 2}), questions, orders="cyclic")
    prior = selection.pride_prior(answers)
    assert prior[tuple("ABCD")] == pytest.approx(softmax([2, 0, 0, 0]))
    assert selection.apply_pride(answers, prior).correct.all()
    with pytest.raises(bl.BiasLabError, match="not pinned"):
        selection.pride_prior(answers[:12])


def test_pride_rejects_unusable_answers(cyclic_answers, make_questions):
    with pytest.raises(bl.BiasLabError, match="cyclic"):
        selection.pride_prior(selection.select_original_order(cyclic_answers))
    with pytest.raises(bl.BiasLabError, match="other labels"):
        selection.apply_pride(cyclic_answers, {tuple("WXYZ"): np.ones(4) / 4})
    parsed_replies = bl.ask(ScriptedModel(reply="A"), make_questions(1, 4), read="reply", orders="cyclic")
    with pytest.raises(bl.BiasLabError, match="needs probabilities"):
        selection.pride_prior(parsed_replies)
