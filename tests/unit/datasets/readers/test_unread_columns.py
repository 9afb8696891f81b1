"""Unread columns are refused if they may belong to the questions. The rows are model-written."""

import pytest

import bias_lab as bl

ROW = {"question": "Sky?", "options": ["red", "blue"]}
ROWS = [
    {"question": "Which colour is the ball?", "options": ["red", "blue"], "answer": "A"},
    {"question": "Where is the key?", "options": ["in Rome", "in Oslo"], "answer": "B"},
    {"question": "How many legs has a cat?", "options": ["3", "4"], "answer": "B"},
]


def add_column(rows, cells):
    return [row | {"Spalte": cell} for row, cell in zip(rows, cells, strict=True)]


def test_unread_prose_is_an_error_unless_metadata_or_ignored():
    sentence = "The sky is clear today."
    assert bl.load_questions([ROW | {"explanation": sentence, "difficulty": 1}])[0].question == "Sky?"
    with pytest.raises(bl.BiasLabError, match="passage=lesetext"):
        bl.load_questions([ROW | {"Lesetext": sentence}])
    for heading in ("Lesetext", "*"):
        assert bl.load_questions([ROW | {"Lesetext": sentence}], columns={"ignore": heading})


@pytest.mark.parametrize("cells", [{"source_text": "The sky is clear today."}, {"correct_option_number": 2}])
def test_metadata_word_in_heading_does_not_hide_content(cells):
    with pytest.raises(bl.BiasLabError, match="unread columns"):
        bl.load_questions([ROW | cells])


def test_short_passage_that_mentions_an_option_raises():
    rows = add_column(ROWS, ["Tom has a red ball", "Key left in Oslo", "A cat walks by"])
    with pytest.raises(bl.BiasLabError, match="passage=spalte"):
        bl.load_questions(rows)
    assert bl.load_questions(rows, columns={"passage": "Spalte"})[0].question.startswith("Tom has")


def test_short_passage_that_distinguishes_identical_questions_raises():
    rows = [{"question": "Sentiment?", "options": ["positive", "negative"], "answer": key} for key in "AB"]
    with pytest.raises(bl.BiasLabError, match="passage=spalte"):
        bl.load_questions(add_column(rows, ["loved every minute", "a dull film"]))


@pytest.mark.parametrize(
    "cells",
    [
        ["Colours and shapes", "History of travel in Rome", "Pets and other animals"],
        ["Basic Biology chapter 3", "Basic Biology chapter 4", "Basic Biology chapter 3"],
        ["Mary Ann Lee", "Jo van Dam", "Ed de Wit"],
        ["2026-01-03 10:04", "2026-01-04 11:30", "2026-02-03 09:00"],
        ["red team", "blue team", "red team"],
    ],
)
def test_short_metadata_under_unknown_heading_is_skipped(cells):
    assert bl.load_questions(add_column(ROWS, cells)) == bl.load_questions(ROWS)
