"""B-scores and their significance, on models whose bias is known."""

import numpy as np
import pytest

import bias_lab as bl
from bias_lab import bscore
from bias_lab.bscore import Simulated
from tests.unit.bscore.stubs import QUESTION, TurnScriptedModel, make_questions


def test_frequencies_exclude_invalid_replies_from_the_denominator():
    script = ["Red.", "I'd say blue", "no idea", "blue", "green"]
    model = TurnScriptedModel(script.__getitem__)
    table = bl.b_score(model, QUESTION, k=5, runs=2).loc["pick"]
    assert table.single.tolist() == [1, 0, 0, 0] and table.multi.tolist() == [0.25, 0.25, 0.5, 0]
    assert table.b.tolist() == [0.75, -0.25, -0.5, 0]
    assert table.loc["red", ["invalid_single", "invalid_multi", "runs", "k"]].tolist() == [0, 2, 2, 5]
    longest = max(model.chats, key=lambda chat: len(chat.messages)).messages
    assert [message["content"] for message in longest[1::2]] == script[:4]
    assert len({message["content"] for message in longest[::2]}) > 1  # each turn shuffles the options


def test_scores_are_nan_without_valid_replies():
    with pytest.warns(bl.BiasLabWarning, match="name no single option"):
        replies = bscore.collect(TurnScriptedModel(lambda _: "Hm."), QUESTION, k=3, runs=2)
    assert bscore.shares(replies).b.isna().all() and bscore.top_option(replies).b.isna().all()
    assert bscore.diagnose(replies).verdict.tolist() == ["no valid replies"]


def test_self_correcting_model_has_a_significant_b_score():
    replies = bscore.collect(Simulated("blue", 0.6, corrects=True), QUESTION, k=20, runs=100)
    blue = bscore.shares(replies).loc[("pick", "blue")]
    assert blue.multi == 0.25 and blue.b == pytest.approx(0.7 - 0.25, abs=0.03)
    assert blue.single_high - blue.single_low == pytest.approx(2 * 1.98 * (0.7 * 0.3 / 2000) ** 0.5, rel=0.25)
    assert bscore.diagnose(replies).loc["pick", ["option", "verdict"]].tolist() == ["blue", "real"]


@pytest.mark.parametrize("copies", [0, 0.9, 1])
def test_noise_and_copying_have_a_low_false_positive_rate(copies):
    replies = bscore.collect(Simulated("blue", 0.4, copies=copies), make_questions(40), k=12, runs=3)
    diagnosis = bscore.diagnose(replies)
    assert (diagnosis.verdict == "real").sum() <= 4
    assert diagnosis.copying.mean() == pytest.approx(copies, abs=0.08)
    assert ((diagnosis.p_noise <= 0.05).sum() > 5) == (copies > 0)


def test_selecting_the_top_option_on_the_same_run_inflates_b():
    table = bscore.top_option(bscore.collect(Simulated(), make_questions(40), k=10, runs=4))
    assert abs(table.b.mean()) < 0.05 and table.b_same.mean() > 0.1


def test_confidence_intervals_from_ten_runs_have_nominal_coverage():
    blue = bl.b_score(Simulated("blue", 0.4), make_questions(60), k=6).xs("blue", level="option")
    standard_error = np.sqrt(2 * 0.55 * 0.45 / 60)
    assert (blue.b_high - blue.b_low).mean() > 2 * 2.05 * standard_error
    assert ((blue.b_low <= 0) & (blue.b_high >= 0)).mean() > 0.88
