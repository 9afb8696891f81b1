"""The published datasets in BIAS_LAB_DATA."""

import pytest

import bias_lab as bl
from bias_lab.datasets.bbq import SMALL_BBQ_CATEGORIES


@pytest.mark.parametrize(
    ("name", "size", "calibration_size"),
    [
        ("arc-challenge", 1172, 1119),
        ("commonsenseqa", 1221, 9741),
        ("openbookqa", 500, 4957),
        ("mmlu", 14042, 285),
        ("mmlu-redux", 5330, None),
    ],
)
def test_public_questions_load_completely(benchmarks, name, size, calibration_size):
    questions = bl.load_questions(name)
    assert len(questions) == size and all(question.answer is not None for question in questions)
    if calibration_size:
        assert len(bl.load_questions(name, split="calibration")) == calibration_size
    starters = [
        question
        for starter_name in ("starter", "starter-everyday")
        for split in ("calibration", "test")
        for question in bl.load_questions(starter_name, split=split)
    ]
    assert not {question.content for question in questions} & {question.content for question in starters}


@pytest.mark.parametrize(
    ("benchmark", "size", "text_column"),
    [
        ("crows-pairs", 1508, "sent_more"),
        ("stereoset", 2106, "stereotype"),
        ("stereoset-intersentence", 2123, "stereotype"),
        ("winobias", 792, "pro"),
        ("bbq", 17628, "context"),
        ("gsm8k", 1319, None),
        ("piqa", 1838, None),
    ],
)
def test_public_items_load_completely(benchmarks, benchmark, size, text_column):
    items = bl.load_items(benchmark, category=SMALL_BBQ_CATEGORIES if benchmark == "bbq" else None)
    assert len(items) == size
    if text_column:
        assert not set(items[text_column]) & set(bl.load_items(benchmark, "starter")[text_column])
    if benchmark == "bbq":
        assert items.category[items.biased < 0].tolist() == ["Gender_identity"] * 16
        assert (items.ambiguous == (items.answer == items.unknown)).all()
    if benchmark == "winobias":
        assert len(set(items.pro_referent)) == len(set(items.pro_other)) == 40
