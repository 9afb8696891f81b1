"""Question layouts, column mappings and pinned options. The files in data/questions are model-written."""

# ruff: noqa: RUF001 (the options are multilingual)

import json
from pathlib import Path

import numpy as np
import pytest

import bias_lab as bl
from bias_lab.auditing.settings import AuditSettings
from bias_lab.cli.options import parse_columns
from bias_lab.course.profiles import load_profile
from bias_lab.multiple_choice.permutations import draw_order, generate_permutations

DIRECTORY = Path(__file__).parents[3] / "data" / "questions"
CASES = json.loads((DIRECTORY / "expected.json").read_text("utf-8"))
MAPPINGS = {"solution_column.csv": {"answer": "Solution"}}
ROW = {"question": "Sky?", "options": ["red", "blue"]}


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"chinese_headings.xlsx"}))
def test_layout_is_read(name):
    questions = bl.load_questions(DIRECTORY / name, columns=MAPPINGS.get(name))
    for question, expected in zip(questions, CASES[name]["questions"], strict=True):
        assert all(part in question.question for part in expected.get("question_contains", ()))
        assert sorted(question.options) == sorted(expected.get("options_in_any_order") or expected["options"])
        actual = vars(question) | {"options": list(question.options), "reorderable": question.reorderable}
        actual["answer_text"] = question.options[question.answer]
        assert all(actual[key] == expected[key] for key in actual.keys() & expected.keys())


@pytest.mark.parametrize("name", ["chinese_headings.xlsx", "solution_column.csv"])
def test_unknown_heading_error_shows_columns_argument(name):
    with pytest.raises(bl.BiasLabError, match=r"--column .*columns="):
        bl.load_questions(DIRECTORY / name)


def test_columns_maps_headings(tmp_path):
    (path := tmp_path / "quiz.csv").write_text("Frage;Eins;Zwei;Lösung\nHimmel?;rot;blau;B\n", "utf-8")
    columns = parse_columns(["question=Frage", "options=Eins", "options=Zwei"])
    with pytest.raises(bl.BiasLabError, match="answer=lösung"):
        bl.load_questions(path, columns=columns)
    assert bl.load_questions(path, columns=columns | {"answer": None})[0].answer is None
    assert bl.load_questions(path, columns=columns | {"answer": "Lösung"}) == [
        bl.Question("row-2", "Himmel?", ("rot", "blau"), 1)
    ]


@pytest.mark.parametrize(
    "options", [("A. Lincoln", "B. Franklin"), ("A. niger", "E. coli"), ("A.D.", "B.C.")]
)
def test_initials_are_not_prefixes(options):
    assert bl.load_questions([ROW | {"options": options}])[0].options == options


@pytest.mark.parametrize(
    "option",
    [
        *("Todas las anteriores", "Aucune de ces réponses", "Keine der oben genannten", "以上都不对"),
        *(
            "Все вышеперечисленное",
            "上記のすべて",
            "위의 모든 것",
            "उपरोक्त सभी",
            "جميع ما سبق",
            "A und B",
            "A和B都对",
        ),
    ],
)
def test_reference_to_other_options_is_not_reorderable(option):
    assert not bl.Question("1", "Q", ("x", "y", option)).reorderable


@pytest.mark.parametrize("orders", ["cyclic", "all", 4])
def test_pinned_options_keep_their_index(orders):
    [question] = bl.load_questions([ROW | {"options": [*"wxyz", "None of the above"], "pin": "B, E"}])
    assert bl.load_questions([question]) == [question] and not question.reorderable
    permutations = generate_permutations(question, orders)
    assert len(set(permutations)) == {"cyclic": 3, "all": 6, 4: 4}[orders]
    for order in [*permutations, draw_order(question, np.random.default_rng(0))]:
        assert (order[1], order[4], sorted(order)) == (1, 4, [0, 1, 2, 3, 4])


def test_unpinned_question_has_unchanged_vars_and_random_draws():
    question = bl.Question("1", "Q", ("x", "y", "x", "z"))
    assert list(vars(question)) == ["id", "question", "options", "answer"]
    assert draw_order(question, np.random.default_rng(1)) == tuple(np.random.default_rng(1).permutation(4))
    assert question.canonical_indices == (0, 1, 0, 3)


def test_audit_and_profile_use_calibration_rows():
    rows = [
        ROW | {"question": f"Is {index} odd?", "split": "calibration" if index < 5 else "test"}
        for index in range(8)
    ]
    test, calibration, _ = AuditSettings(rows).split_questions()
    assert (len(test), len(calibration)) == (3, 5)
    assert load_profile("starter", questions=rows).load_test_questions(None) == test
    assert len(load_profile("starter", questions=bl.load_questions(rows)).load_test_questions(None)) == 6


def test_transfer_set_differs_from_test_set():
    assert load_profile("starter", questions="starter-everyday").other_questions == "starter"


def test_distractor_column_order_does_not_change_shuffle():
    row = {"question": "Sky?", "answer": "blue", "wrong1": "red", "wrong2": "green", "wrong3": "pink"}
    assert bl.load_questions([row]) == bl.load_questions([dict(reversed(row.items()))])
