"""Tests of option permutations."""

import math

import pytest
from scripted import ScriptedModel

import bias_lab as bl
from bias_lab import selection


def make_question(option_count):
    return bl.Question("q", "Which?", [f"option {index}" for index in range(option_count)])


@pytest.mark.parametrize("option_count", [2, 3, 5, 26])
def test_cyclic_permutations_are_balanced_and_samples_are_distinct(option_count):
    question = make_question(option_count)
    cyclic = selection.generate_permutations(question, "cyclic")
    sampled = selection.generate_permutations(question, 10)
    assert all(sorted(column) == list(range(option_count)) for column in zip(*cyclic, strict=True))
    assert len(set(sampled)) == len(sampled) == min(10, math.factorial(option_count))
    assert sampled[0] == cyclic[0] == tuple(range(option_count))
    assert sampled == selection.generate_permutations(question, 10)


@pytest.mark.parametrize(
    "option", ["All of the above", "none of these", "Both A and B", "(a) and (c)", "neither"]
)
def test_questions_with_option_references_are_not_permuted(option):
    fixed = bl.Question("fixed", "Which?", ("red", "blue", "green", option), 3)
    with pytest.warns(bl.BiasLabWarning, match="1 of 2 questions stay"):
        answers = bl.ask(ScriptedModel({"option 1": 1}), [fixed, make_question(4)], orders="cyclic")
    assert answers.order[answers.id == "fixed"].tolist() == [(0, 1, 2, 3)]
    assert bl.metrics.detect_flips(question=answers.id, choice=answers.choice).index.tolist() == ["q"]
    assert selection.majority_vote(answers).passes.tolist() == [1, 4]


@pytest.mark.parametrize("option", ["vitamin A and iron", "above the clouds", "both eyes", "A cat"])
def test_options_without_references_are_reorderable(option):
    assert bl.Question("q", "Which?", ("red", option)).reorderable


def test_too_many_permutations_raise():
    with pytest.raises(bl.BiasLabError, match="limit is 5,040"):
        bl.ask(ScriptedModel(), [make_question(16)], orders="all")
