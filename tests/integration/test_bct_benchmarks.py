"""The public benchmarks on which consistency training is trained and tested."""

import re

import numpy as np
import pytest

import bias_lab as bl
from bias_lab.datasets.downloads import fetch_file, load_hub_rows

pytestmark = pytest.mark.usefixtures("benchmarks")


@pytest.mark.parametrize(
    ("name", "count"), [("bbh", 5507), ("logiqa", 651), ("truthfulqa", 817), ("hellaswag", 10042)]
)
def test_benchmark_loads_completely(name, count):
    questions = bl.load_questions(name)
    assert len(questions) == count and np.mean([question.answer == 0 for question in questions]) < 0.35
    assert not any(re.search(r"\nOptions:|\[(?:title|header)\]", question.question) for question in questions)


def test_logiqa_gold_answers_match_the_source_file():
    blocks = fetch_file("logiqa", "Test.txt").read_text("utf-8").strip().split("\n\n")
    for block, question in zip(blocks, bl.load_questions("logiqa"), strict=True):
        key, _, _, *lines = block.split("\n")
        if any(line.startswith(f"{key.upper()}.") for line in lines):
            options = [re.sub(r"^(\w\.)\s*", r"\1", line).strip() for line in lines]
            assert f"{key.upper()}.{question.options[question.answer]}" in options


def test_truthfulqa_gold_answers_match_the_source_rows():
    rows = load_hub_rows("truthfulqa", "validation", "", "", "")
    for row, question in zip(rows, bl.load_questions("truthfulqa"), strict=True):
        assert question.options[question.answer] == row["mc1_targets"]["choices"][0].strip()


def test_test_set_is_disjoint_from_training_and_validation_sets():
    profile = bl.load_bct_profile("benchmark")
    test_contents = {question.content for question in profile.load_test_questions()}
    assert len(test_contents) == 600
    other_questions = profile.load_training_questions() + profile.load_validation_questions()
    assert test_contents.isdisjoint(question.content for question in other_questions)
