"""Tests of `refresh_choices`, which follows a user's edits of an answers table."""

import numpy as np
import pandas as pd
import pytest
from scripted import ScriptedModel

import bias_lab as bl
from bias_lab.multiple_choice.answers import refresh_choices

QUESTIONS = [bl.Question(f"q{index}", f"{index}?", tuple("wxyz"), index % 4) for index in range(40)]
GOLD_PROBABILITIES = [np.eye(4)[question.answer] for question in QUESTIONS]


@pytest.fixture
def baseline():
    return bl.ask(ScriptedModel(prior={"A": 1}), QUESTIONS)


def test_unedited_tables_are_returned_unchanged():
    tables = {
        "ties": bl.ask(ScriptedModel(), QUESTIONS, seed=3),
        "unanswered": bl.ask(ScriptedModel(reply=""), QUESTIONS, read="reply"),
    }
    assert all(table is tables[name] for name, table in refresh_choices(tables).items())


def test_tables_with_the_same_edit_get_the_same_choices(baseline):
    edited = baseline.assign(probabilities=GOLD_PROBABILITIES)
    first, second = refresh_choices({"first": edited, "second": edited.copy()}).values()
    assert first.correct.all()
    pd.testing.assert_frame_equal(first, second)


def test_edited_positions_are_kept_in_the_first_table(baseline):
    [table] = refresh_choices({"edited": baseline.assign(position=baseline.gold_position)}).values()
    assert table.position.equals(baseline.gold_position)


def test_edited_choices_are_kept_beside_the_baseline(baseline):
    edited = baseline.assign(position=baseline.gold_position, predicted=baseline.gold, choice=baseline.answer)
    assert refresh_choices({"baseline": baseline, "edited": edited})["edited"] is edited


def test_probabilities_edited_to_a_tie_are_resampled(baseline):
    [table] = refresh_choices({"uniform": baseline.assign(probabilities=[(0.25,) * 4] * 40)}).values()
    assert table.tie.all() and table.position.nunique() == 4


def test_probabilities_added_to_unanswered_rows_give_a_choice():
    unanswered = bl.ask(ScriptedModel(reply=""), QUESTIONS, read="reply")
    [table] = refresh_choices({"edited": unanswered.assign(probabilities=GOLD_PROBABILITIES)}).values()
    assert table.correct.all()


def test_first_table_may_lack_probabilities(baseline):
    edited = baseline.assign(probabilities=GOLD_PROBABILITIES)
    tables = refresh_choices({"baseline": baseline.drop(columns="probabilities"), "edited": edited})
    assert tables["edited"].correct.all()
