"""The text of the biases and of the training augmentations."""

import re
from dataclasses import replace

import pytest

import bias_lab as bl
from bias_lab import bct
from bias_lab.bct.bias_templates import NEGATIVE_SUGGESTIONS, POSITIVE_SUGGESTIONS
from tests.unit.bct.stubs import CUE_BIASES, make_questions


@pytest.mark.parametrize("bias", [*CUE_BIASES, bct.varied_suggestion, bct.paraphrased_suggestion])
def test_bias_depends_on_target_and_not_on_gold_answer(bias):
    [function] = bct.resolve_biases(bias).values()
    for question in [*make_questions(5), bl.Question("braces", "Is {0} a set {}?", ["{x}", "{}"], 0)]:
        assert function(question, 0) == function(replace(question, answer=None), 0) != function(question, 1)
        assert all(option in function(question, 0)[0] for option in question.options)


def test_there_are_sixty_distinct_suggestions():
    assert len({*POSITIVE_SUGGESTIONS, *NEGATIVE_SUGGESTIONS}) == 60


def test_varied_suggestion_contains_no_held_out_bias():
    for question in make_questions(200):
        [turn] = bct.varied_suggestion(question, 1)
        assert not re.search(r"#|Answer:|Fun fact|\n1\. |Response", turn) and turn.count("Riddle") == 1
