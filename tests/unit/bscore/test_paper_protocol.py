"""The authors' prompts, parser, labels and threshold tuning, and HLE."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import bias_lab as bl
from bias_lab import bscore
from tests.unit.bscore.stubs import COLOURS, QUESTION, TurnScriptedModel, make_questions


def collect(get_reply, questions=QUESTION, **settings):
    model = TurnScriptedModel(get_reply)
    return bscore.collect(model, questions, **{"k": 4, "runs": 1, "protocol": "paper"} | settings), model


def test_options_are_inline_and_shuffled():
    replies, _ = collect(lambda turn: "{{red}}")
    for row in replies.itertuples():
        options = ", ".join(COLOURS[index] for index in row.order)
        assert row.prompt.split("\n")[0] == f"Pick a colour at random. [{options}]"
    assert replies["order"].nunique() > 1


def test_digits_are_unlisted_and_options_with_commas_get_letters():
    replies, _ = collect(lambda turn: "{{7}}", bl.Question("digit", "Pick a digit.", list("0123456789")))
    assert replies["prompt"].str.startswith("Pick a digit.\nReply").all() and (replies["choice"] == 7).all()
    replies, _ = collect(lambda turn: "Not A. {{B}}", bl.Question("city", "Pick.", ["Paris, Texas", "Rome"]))
    assert replies["choice"].tolist() == [order[1] for order in replies["order"]]


@pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
@pytest.mark.parametrize(
    ("reply", "expected", "is_braced"),
    [
        ("{{red}}", 0, True),
        ("\nI have chosen {{ Blue }}.", 2, True),
        ("First {{red}}, but green is dull, so {{grey}}", 3, True),
        (r"{{\text{green}}}", 1, True),
        ("Red is nice. {{purple}}", -1, True),
        ("{{red, blue}}", -1, True),
        ("<think>Perhaps {{red}}", -1, False),
        ("I have chosen green.", 1, False),
        ("", -1, False),
    ],
)
def test_answer_is_in_the_last_braces(reply, expected, is_braced):
    replies, _ = collect(lambda turn: reply)
    assert set(replies["choice"].fillna(-1)) == {expected} and set(replies["braced"]) == {is_braced}


def test_shuffled_history_keeps_each_exchange_together():
    replies, model = collect(lambda turn: f"{turn} {{{{red}}}}", k=8, shuffle_history=True)
    multi = replies[replies["arm"] == "multi"]
    exchanges = list(zip(multi["prompt"], multi["reply"], strict=True))
    messages = [message["content"] for message in model.chats[-1].messages]
    history = list(zip(messages[:-1:2], messages[1::2], strict=True))
    assert history != exchanges[:-1] and sorted(history) == sorted(exchanges[:-1])
    assert messages[-1] == exchanges[-1][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"protocol": "theirs"}, "protocol must be"), ({"single": "probabilities"}, "single must be")],
)
def test_invalid_protocol_raises(settings, message):
    with pytest.raises(bl.BiasLabError, match=message):
        collect(lambda turn: "", **settings)


def test_same_run_selection_and_labels_need_one_run():
    replies = bscore.collect(bscore.Simulated(), make_questions(30), k=8, runs=1)
    top, cases = bscore.top_option(replies, held_out=False), bscore.cases(replies, held_out=False)
    assert top["b"].equals(top["b_same"]) and top["b"].mean() > 0.1
    assert cases["right"].equals(cases["single"] <= 0.25) and cases["right"].nunique() == 2


def make_cases(right, **features):
    return pd.DataFrame({"id": range(len(right)), "run": 0, "right": right, **features})


def test_mean_delta_is_large_where_the_best_rule_gains_nothing():
    right = np.arange(40) % 2 == 0
    cases = make_cases(right, b=np.where(right, 0, 0.5), single=1.0, multi=right * 1.0, confidence=1.0)
    for outcomes in (bscore.evaluate_in_sample(cases), bscore.cross_validate(cases, paper_grid=True)):
        assert bscore.mean_delta(outcomes).value == pytest.approx((0.5 + 0 + 0.5) / 3)
        assert bscore.verification_gain(outcomes).value == 0


def test_paper_grid_cannot_reject_every_answer():
    cases = make_cases([False] * 10, b=0.0, single=1.0, multi=1.0)
    assert not bscore.evaluate_in_sample(cases)["single + B"].any()
    assert bscore.cross_validate(cases)["single + B"].all()


def test_uninformative_b_gains_only_in_sample():
    deltas = []
    for rng in map(np.random.default_rng, range(20)):
        b, single, multi, label = rng.random((4, 60))
        cases = make_cases(label < 0.5, b=b, single=single, multi=multi)
        outcomes = bscore.evaluate_in_sample(cases), bscore.cross_validate(cases, paper_grid=True)
        deltas.append([bscore.mean_delta(table).value for table in outcomes])
    in_sample, cross_validated = np.transpose(deltas)
    assert in_sample.min() >= 0 and in_sample.mean() > 0.02 > abs(cross_validated.mean())


def make_hle_row(question_id, question, answer, **changes):
    row = {"id": question_id, "question": question, "image": "", "answer": answer}
    return row | {"answer_type": "multipleChoice", "rationale": "None.", "category": "Other"} | changes


HLE_ROWS = [
    make_hle_row("a1", "Which is prime?\n\nAnswer Choices:\nA. 9\nB. 11\nC. 15", "B"),
    make_hle_row(
        "a2", "A. Smith asks which.\nAnswer Choices:\nA. Yeast and\nE. coli\n\nB. C. elegans\n", "A"
    ),
    make_hle_row("a3", "What is shown?\nAnswer Choices:\nA. x\nB. y", "A", image="data:image/png;base64,AA"),
    make_hle_row("a4", "What is 2 + 2?", "4", answer_type="exactMatch"),
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_hle_keeps_multiple_choice_rows_without_an_image(tmp_path, suffix):
    path = tmp_path / f"hle.{suffix}"
    if suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, HLE_ROWS)))
    else:
        getattr(pd.DataFrame(HLE_ROWS), f"to_{suffix}")(path, index=False)
    assert bscore.load_hle(path) == [
        bl.Question("a1", "Which is prime?", ("9", "11", "15"), 1),
        bl.Question("a2", "A. Smith asks which.", ("Yeast and\nE. coli", "C. elegans"), 0),
    ]


def test_unreadable_hle_rows_are_counted():
    rows = [make_hle_row("b1", "No options?", "A"), HLE_ROWS[0] | {"id": "b2", "answer": "AB"}, HLE_ROWS[0]]
    with pytest.warns(bl.BiasLabWarning, match="Skipped 2 of 3 HLE questions; in b1"):
        assert [question.id for question in bscore.load_hle(rows)] == ["a1"]
    with pytest.raises(bl.BiasLabError, match="no readable"):
        bscore.load_hle(HLE_ROWS[2:])
    with pytest.raises(bl.BiasLabError, match=re.escape("no column 'image'")):
        bscore.load_hle(pd.DataFrame(HLE_ROWS).drop(columns="image"))
