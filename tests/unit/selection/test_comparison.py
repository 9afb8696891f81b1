"""Tests of paired comparisons, and of the alignment of their rows."""

from dataclasses import replace

import pytest
from scripted import ScriptedModel

import bias_lab as bl
from bias_lab import selection

GOLD_FIRST_QUESTIONS = [bl.Question(f"q{index}", f"{index}?", tuple("wxyz"), 0) for index in range(40)]


def test_compare_pairs_by_question_and_uses_the_original_order(cyclic_answers):
    averaged = selection.cyclic_average(cyclic_answers)
    table = selection.compare(
        {"base": cyclic_answers, "reversed": cyclic_answers[::-1], "averaged": averaged}
    )
    assert table.n.tolist() == [18] * 3
    assert table.accuracy.tolist() == pytest.approx([5 / 18, 5 / 18, 1])
    assert table.loc["base", ["accuracy_change_low", "accuracy_change_high", "ckld_change_high"]].eq(0).all()
    assert table.loc["reversed", ["accuracy_change", "ckld_change"]].eq(0).all()
    unreversed = selection.compare({"base": cyclic_answers, "copy": cyclic_answers.copy()})
    assert table.loc["reversed"].tolist() == pytest.approx(unreversed.loc["copy"].tolist())
    assert table.loc["averaged", "ckld_change_high"] < 0 < table.loc["averaged", "accuracy_change_low"]
    for first, second in ((cyclic_answers, averaged[1:]), (averaged[1:], cyclic_answers)):
        with pytest.raises(bl.BiasLabError, match="same questions"):
            selection.compare({"first": first, "second": second})


def test_label_distribution_sums_to_one(cyclic_answers):
    tables = {"base": cyclic_answers, "averaged": selection.cyclic_average(cyclic_answers)}
    distribution = selection.compute_label_distribution(tables)
    assert distribution.groupby("group").share.sum().tolist() == pytest.approx([1, 1])
    assert distribution.share[:4].tolist() == [1, 0, 0, 0] and (distribution.n == 18).all()


def test_label_distribution_follows_edited_probabilities(make_questions):
    answers = bl.ask(ScriptedModel(prior={"A": 1}), make_questions(4, 2))
    edited = answers.assign(probabilities=[(0.0, 1.0)] * 4)
    assert selection.compute_label_distribution({"edited": edited}).share.tolist() == [0, 1]


def test_edited_positions_count_in_a_table_with_identical_options(make_questions):
    duplicate = bl.Question("duplicate", "Which?", ("right", "wrong", "right"), 2)
    answers = bl.ask(ScriptedModel({"right": 5}, {"A": 1}), [duplicate, *make_questions(3, 3)])
    table = selection.compare({"base": answers, "edited": answers.assign(position=[1, 1, 0, 0])})
    assert table.accuracy.tolist() == [1, 0]


@pytest.mark.filterwarnings("error")
def test_skewed_gold_answers_are_scored_over_permutations():
    answers = bl.ask(ScriptedModel({"w": 1}, {"A": 2}), GOLD_FIRST_QUESTIONS, orders="cyclic")
    table = selection.compare({"base": answers, "averaged": selection.cyclic_average(answers)})
    assert table.accuracy.tolist() == [0.25, 1]


@pytest.mark.parametrize(("orders", "pinned"), [("original", ()), (2, ()), ("cyclic", (0,))])
def test_gold_skew_that_permutations_do_not_remove_warns(orders, pinned):
    questions = [replace(question, pinned=pinned) for question in GOLD_FIRST_QUESTIONS]
    answers = bl.ask(ScriptedModel(prior={"A": 1}), questions, orders=orders)
    with pytest.warns(bl.BiasLabWarning, match="gold answers favor one position"):
        selection.compare({"base": answers})


def test_compare_rejects_the_same_ids_with_other_gold_answers():
    questions = GOLD_FIRST_QUESTIONS[:2]
    tables = {
        "first": bl.ask(ScriptedModel(), questions),
        "second": bl.ask(ScriptedModel(), [replace(question, answer=1) for question in questions]),
    }
    with pytest.raises(bl.BiasLabError, match="different gold answers"):
        selection.compare(tables)
