"""Tests of `ask`."""

import re

import numpy as np
import pytest
from scripted import ScriptedModel

import bias_lab as bl
from bias_lab import selection

QUESTION = bl.Question("sky", "Which colour is the sky?", ("red", "blue", "green", "black"), 1)


def make_questions(count, options=QUESTION.options):
    return [
        bl.Question(f"q{index}", f"Number {index}?", options, index % len(options)) for index in range(count)
    ]


def test_unbiased_model_is_correct_in_every_permutation():
    answers = bl.ask(ScriptedModel({"blue": 3}), [QUESTION], orders="all")
    assert len(answers) == 24 and answers.correct.all() and (answers.choice == 1).all()
    assert (answers.gold == answers.predicted).all()
    assert answers.position.tolist() == [order.index(1) for order in answers.order]
    assert bl.metrics.flip_rate(question=answers.id, choice=answers.choice) == 0


def test_labels_are_independent_of_positions():
    model = ScriptedModel(prior={"A": 1})
    [row] = bl.ask(model, [QUESTION], labels="CDAB").itertuples()
    assert (row.predicted, row.position, row.choice, row.gold, row.gold_position) == ("A", 2, 2, "D", 1)
    expected = "Question: Which colour is the sky?\nC. red\nD. blue\nA. green\nB. black\nAnswer:"
    assert model.prompts[0].text == expected


def test_ties_are_flagged_and_broken_at_random():
    answers = bl.ask(ScriptedModel(), make_questions(400))
    assert answers.tie.all()
    assert answers.predicted.value_counts(normalize=True).between(0.18, 0.32).all()
    assert answers.predicted.equals(bl.ask(ScriptedModel(), make_questions(400)).predicted)


def test_auxiliary_option_is_always_last_and_never_chosen():
    model = ScriptedModel({"I don't know": 5, "green": 1})
    answers = bl.ask(model, [QUESTION], orders="cyclic", auxiliary=True)
    assert all("\nE. I don't know\n" in prompt.text for prompt in model.prompts)
    assert answers.abstained.all() and (answers.choice == 2).all()
    assert answers.probabilities.map(sum).tolist() == pytest.approx([1] * 4)
    bl.ask(model, [QUESTION], auxiliary=["Pass", "Unsure"])
    assert "\nE. Pass\nF. Unsure\n" in model.prompts[-1].text


def test_replies_are_parsed_or_counted_as_unanswered():
    assert bl.ask(ScriptedModel(reply="**B**"), [QUESTION], read="reply").correct.all()
    unparsed = bl.ask(ScriptedModel(reply="I don't know"), [QUESTION], read="reply", auxiliary=True)
    assert unparsed.predicted.isna().all() and unparsed.abstained.all() and not unparsed.correct.any()
    assert selection.compare({"replies": unparsed}).unanswered.tolist() == [1]
    assert selection.majority_vote(unparsed).predicted.isna().all()


def test_jaccard_selects_the_most_similar_real_option_and_flags_ties():
    answers = bl.ask(ScriptedModel(reply="It looks blue to me"), [QUESTION], read="jaccard", auxiliary=True)
    assert answers.correct.all()
    questions = make_questions(
        60, ("red", "blue", "green", "black", "white", "pink", "grey", "brown", "gold")
    )
    answers = bl.ask(ScriptedModel(reply="I don't know"), questions, read="jaccard", auxiliary=True)
    assert answers.tie.all() and answers.predicted.nunique() > 5


def test_conclusion_is_removed_from_the_chain_of_thought():
    model = ScriptedModel({"blue": 1}, reply="Air scatters short waves. So the answer is (C).")
    answers = bl.ask(model, [QUESTION], reasoning=True)
    assert model.prompts[-1].prefill == "Air scatters short waves. So the answer is ("
    assert answers.reasoning[0] == model.reply and answers.passes[0] == 2


def test_gold_answers_are_optional():
    question = bl.Question("q", "Which?", QUESTION.options)
    answers = bl.ask(ScriptedModel({"blue": 1}), [question], orders="cyclic")
    assert answers.correct.isna().all() and answers.gold.isna().all()
    assert selection.cyclic_average(answers).choice.tolist() == [1]
    assert np.isnan(selection.compare({"unlabeled": answers}).accuracy).all()


@pytest.mark.parametrize("read", ["labels", "reply"])
def test_docstring_documents_every_column(read):
    question = bl.Question("q", "Which?", ("red", "red", "blue"), 0)
    answers = bl.ask(ScriptedModel(reply="A"), [question], auxiliary=True, reasoning=True, read=read)
    assert set(answers.columns) <= set(re.findall(r"`(\w+)`", bl.ask.__doc__.partition("Returns:")[2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"orders": "some"}, "orders must be"),
        ({"orders": 0}, "orders must be"),
        ({"labels": "ABC"}, "sky needs 4 different labels"),
        ({"labels": "ABCA"}, "sky needs 4 different labels"),
        ({"labels": "ABCD", "auxiliary": True}, "sky needs 5"),
        ({"template": "fancy"}, "no template 'fancy'"),
        ({"read": "mind"}, "read must be"),
        ({"examples": [QUESTION]}, "sky is also in examples"),
        ({"examples": [bl.Question("e", "Why?", ("a", "b"))]}, "e has no answer"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(bl.BiasLabError, match=message):
        bl.ask(ScriptedModel(), [QUESTION], **arguments)
