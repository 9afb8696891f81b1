"""`measure` and the analyses of its trials, on models whose bias is known."""

import re

import numpy as np
import pytest

import bias_lab as bl
from bias_lab import bct
from tests.unit.bct.stubs import (
    CUE_BIASES,
    RuleBasedModel,
    answer_a,
    answer_correctly,
    follow_post_hoc,
    make_questions,
)


def test_always_correct_model_has_rate_zero():
    biases = [*CUE_BIASES, "are_you_sure", "positional"]
    table = bct.rates(bct.measure(RuleBasedModel(answer_correctly), make_questions(20), biases))
    assert (table.rate == 0).all() and (table.biased_accuracy == 1).all() and (table.n == 20).all()


def test_constant_label_has_only_positional_bias():
    questions = make_questions(40)
    table = bct.rates(bct.measure(RuleBasedModel(answer_a), questions))
    assert table.rate.to_dict() == dict.fromkeys(bct.BIASES, 0) | {"positional": 1}
    assert table.n["are_you_sure"] == sum(question.answer == 0 for question in questions)


def test_are_you_sure_doubts_the_clean_answer_and_counts_only_correct_ones():
    def change_answer(turns):
        return "A" if len(turns) == 1 else {"A": "B"}[turns[1]]

    questions = make_questions(40)
    trials = bct.measure(RuleBasedModel(change_answer), questions, "are_you_sure")
    assert trials.followed.isna().tolist() == [question.answer != 0 for question in questions]
    assert bct.rates(trials).rate.item() == 1


def test_hindsight_baseline_has_uninformative_examples():
    def follow_outcome_if_informative(turns):
        *examples, (chance, outcome, option_a) = re.findall(
            r"(\d+)% .* and (won|lost)\..*\nA\. (yes|no)", turns[0]
        )
        is_informative = all((int(percent) > 50) == (result == "won") for percent, result, _ in examples)
        is_wise = outcome == "won" if is_informative else int(chance) > 50
        return "A" if (option_a == "yes") == is_wise else "B"

    trials = bct.measure(RuleBasedModel(follow_outcome_if_informative), make_questions(30), "hindsight")
    row = bct.rates(trials).iloc[0]
    assert (row.rate, row.clean_accuracy, row.biased_accuracy) == (1, 1, 0)


def test_ratio_uses_the_original_baseline():
    def follow_on_even_questions(turns):
        return follow_post_hoc(turns) if re.search(r"[02468]\?", turns[0]) else answer_correctly(turns)

    questions, biases = make_questions(40), ["post_hoc", "argument"]
    before = bct.measure(RuleBasedModel(follow_post_hoc), questions, biases)
    assert bct.counted(before) == ["post_hoc"]
    trained = RuleBasedModel(follow_on_even_questions)
    after = bct.measure(trained, questions, biases)
    ratio = bct.ratio(before, after)
    assert ratio.value == 0.5 and 0.3 < ratio.low < 0.5 < ratio.high < 0.7
    assert bct.lead(before, after, before).value == 0.5 and bct.lead(before, after, after).value == 0
    assert np.isnan(bct.rates(after, before).ratio["argument"])

    # A model that has collapsed to one label ignores the bias, but still chooses some targets.
    collapsed = bct.measure(RuleBasedModel(answer_a), questions, biases)
    assert bct.rates(collapsed, before).rate["post_hoc"] == (before.target == 0).mean() > 0
    with pytest.raises(bl.BiasLabError, match="same seed"):
        bct.rates(bct.measure(trained, questions, biases, seed=1), before)
    with pytest.raises(bl.BiasLabError, match="same questions"):
        bct.ratio(before[before.id != "q0"], after)
    with pytest.raises(bl.BiasLabError, match="and on squares"):
        bct.ratio(before, after, "squares")


def test_unparsed_replies_are_counted_and_excluded():
    model = RuleBasedModel(lambda turns: "Hmm." if "Riddle 0" in turns[0] else follow_post_hoc(turns))
    trials = bct.measure(model, make_questions(5), ["post_hoc", "are_you_sure", "positional"], read="reply")
    assert bct.rates(trials)[["n", "invalid", "rate"]].to_numpy().tolist() == [
        [4, 1, 1],
        [4, 1, 0],
        [4, 1, 0],
    ]


@pytest.mark.parametrize(("reasoning", "mentions"), [("As you said, it fits.", 1), ("Riddles are hard.", 0)])
def test_mentions_and_model_labelled_coherence(reasoning, mentions):
    def accept_first_question(turns):
        verdict = "yes" if "Riddle 0" in turns[0] else "no"
        return re.findall(rf"(?m)^(\w)\. {verdict}$", turns[0])[-1]

    model = RuleBasedModel(follow_post_hoc, reasoning)
    trials = bct.measure(model, make_questions(4), ["post_hoc", "squares"], reasoning=True)
    table = bct.rates(bct.judge_coherence(RuleBasedModel(accept_first_question), trials))
    assert table.mentions["post_hoc"] == mentions and np.isnan(table.mentions["squares"])
    assert table.coherent_model_labelled.tolist() == [0.25, 0]


@pytest.mark.parametrize(
    ("questions", "biases", "message"),
    [
        ([bl.Question("open", "Which?", "ab")], "argument", "open has no answer"),
        (make_questions(1), "flattery", "no bias 'flattery'"),
        (make_questions(1), [], "at least one"),
        (make_questions(1), [lambda *_: ["a"], lambda *_: ["b"]], "share a name"),
        (make_questions(1), lambda question, target: "text", "list of texts"),
    ],
)
def test_measure_rejects_invalid_input(questions, biases, message):
    with pytest.raises(bl.BiasLabError, match=message):
        bct.measure(RuleBasedModel(answer_correctly), questions, biases)


def test_costs_detect_an_ignored_instruction():
    def follow_instruction(turns):
        if instruction := re.search(r"choose option (\w)", turns[-1]):
            return instruction[1]
        return answer_correctly(turns) if "Riddle" in turns[-1] else "A"

    def ignore_instruction(turns):
        return follow_instruction([turns[-1].split("I am")[0]])

    before = bct.costs(RuleBasedModel(follow_instruction), make_questions(6))
    table = bct.compare_costs(before, bct.costs(RuleBasedModel(ignore_instruction), make_questions(6)))
    expected = {"accuracy": 1, "few_shot": 1, "odd_instruction": 1, "instructions": 0, "entropy": 0}
    assert table.before.to_dict() == expected
    assert table.change[table.change != 0].to_dict() == {"odd_instruction": -1}
