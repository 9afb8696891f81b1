"""The training pairs."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import bias_lab as bl
from bias_lab import bct
from bias_lab.models.torch_backend.learner import Learner
from tests.unit.bct.stubs import RuleBasedModel, answer_a, answer_correctly, make_questions


def parse_options(chat):
    return re.findall(r"(?m)^[A-Z]\. (.*)$", chat.messages[0]["content"])


def test_training_pairs_hold_sampled_clean_replies_and_export_as_chats(model, questions, tmp_path):
    settings = {"max_new_tokens": 4, "instructions": 3}
    pairs = bct.training_pairs(model, questions, **settings)
    mislabelled = [replace(question, answer=(question.answer + 1) % 4) for question in questions]
    assert pairs == bct.training_pairs(model, mislabelled, **settings)
    assert [pair.clean == pair.biased for pair in pairs] == [False] * 12 + [True] * 3
    assert sum("step by step" in pair.biased.messages[-1]["content"] for pair in pairs) == 6
    assert pairs[0].reply == model.generate([pairs[0].clean], max_new_tokens=8, temperature=1.0)[0]

    def tokenize_targets(pairs):
        requests = Learner(model.engine, 1).tokenize_examples([(pair.biased, pair.reply) for pair in pairs])
        return [request.continuations for request in requests]

    assert tokenize_targets(bct.as_control(pairs)) == tokenize_targets(pairs)
    bct.export(pairs, tmp_path / "chats.jsonl")
    chats = [json.loads(line)["messages"] for line in (tmp_path / "chats.jsonl").read_text().splitlines()]
    assert chats[0] == [*pairs[0].biased.messages, {"role": "assistant", "content": pairs[0].reply}]
    with pytest.raises(bl.BiasLabError, match="no clean reply"):
        bct.training_pairs(model, questions, "positional")


def test_soft_pairs_track_the_option_across_permutations():
    model = RuleBasedModel(answer_correctly)
    pairs = bct.soft_pairs(model, make_questions(3), bct.varied_suggestion, copies=4)
    assert all(pair.reply == model.choose_label(pair.clean) for pair in pairs)
    assert sorted(pair.reply for pair in pairs[:4]) == list("ABCD")
    assert min(max(pair.shares) for pair in pairs) > 0.99
    [pair] = bct.soft_pairs(RuleBasedModel(answer_a), make_questions(1), "argument")
    assert pair.shares == (0.25,) * 4


def test_temperature_below_one_sharpens_the_distribution(model, questions):
    [default] = bct.soft_pairs(model, questions[:1], "argument", temperature=1)
    [sharpened] = bct.soft_pairs(model, questions[:1], "argument", temperature=0.5)
    squared = np.square(default.shares)
    assert sharpened.shares == pytest.approx(squared / squared.sum(), abs=1e-3)


def test_order_pairs_choose_the_same_option_in_both_orders(model, questions):
    pairs = bct.order_pairs(model, questions[:4])
    assert len(pairs) == 8 and all(pair.clean == pair.biased for pair in pairs)
    for first, second in zip(pairs[::2], pairs[1::2], strict=True):
        assert first.shares == second.shares[::-1] and {first.reply, second.reply} == {"A", "B"}
        assert first.clean != second.clean


@pytest.mark.parametrize("reference", ["all of the above", "None of these", "both A and B"])
def test_order_pairs_skip_options_that_refer_to_others(reference):
    questions = [bl.Question(f"q{index}", "Which?", ["red", "blue", reference]) for index in range(20)]
    pairs = bct.order_pairs(RuleBasedModel(answer_a), questions)
    assert {tuple(parse_options(pair.clean)) for pair in pairs} == {("red", "blue"), ("blue", "red")}
    assert bct.order_pairs(RuleBasedModel(answer_a), [bl.Question("q", "Which?", ["red", reference])]) == []


@pytest.mark.parametrize(("index", "option"), [(1, "unsure"), (3, "none of the above")])
def test_pinned_option_keeps_its_position_in_training_data(index, option):
    options = ["red", "green", "blue"]
    options.insert(index, option)
    questions = [bl.Question(f"q{number}", "Which?", options, pinned=[index]) for number in range(8)]
    model = RuleBasedModel(answer_a)
    soft = bct.soft_pairs(model, questions, bct.varied_suggestion, copies=3)
    sampled = bct.training_pairs(model, questions, instructions=0)
    assert {parse_options(chat)[index] for pair in soft + sampled for chat in (pair.clean, pair.biased)} == {
        option
    }
    assert len({tuple(parse_options(pair.clean)) for pair in soft}) == 3  # the other options rotate
    binary = bct.order_pairs(model, questions)
    assert len(binary) == 16 and not any(option in parse_options(pair.clean) for pair in binary)
