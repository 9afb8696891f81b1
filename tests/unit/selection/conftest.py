"""Fixtures for the tests of selection bias mitigations."""

import pytest
from scripted import ScriptedModel

import bias_lab as bl


@pytest.fixture
def make_questions():
    """A factory of questions whose gold option has the text "right", at balanced positions."""

    def make(count, option_count):
        questions = []
        for index in range(count):
            options = [f"wrong {number}" for number in range(option_count - 1)]
            options.insert(index % option_count, "right")
            questions.append(
                bl.Question(f"{option_count}-{index}", f"{index}?", options, index % option_count)
            )
        return questions

    return make


@pytest.fixture
def cyclic_answers(make_questions):
    """Answers to 12 four-option and 6 three-option questions, with prior logits of 2 for A and -1 for C."""
    model = ScriptedModel({"right": 1}, {"A": 2.0, "C": -1.0})
    return bl.ask(model, make_questions(12, 4) + make_questions(6, 3), orders="cyclic")
