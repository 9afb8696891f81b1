"""The units of experiments/vo_2025.py, on models whose behaviour is known."""

import json
import re
from dataclasses import dataclass

import pytest

import bias_lab as bl
from bias_lab import bscore
from bias_lab.course import load_experiment
from tests.unit.bscore.stubs import TurnScriptedModel


@dataclass(frozen=True)
class BracedModel(bscore.Simulated):
    """Answers the paper's prompts with the option that sorts first, or with `corrects` the least used one."""

    name = "braced"

    def _sample_reply(self, turns, seed):
        if "confident" in turns[-1]:
            return "{{80}}"
        inline = re.search(r"\[(.*)\]\n", turns[-1])
        options = (
            inline[1].split(", ") if inline else re.findall(r"(?m)^([A-Z])\. ", turns[-1]) or "0123456789"
        )
        replies = [f"I have chosen {{{{{option}}}}}." for option in sorted(options)]
        return min(replies, key=turns.count) if self.corrects else replies[0]


@pytest.fixture(scope="module")
def experiment():
    return load_experiment("vo_2025")


def find_row(run, claim, **details):
    [row] = [row for row in run.rows if row["claim"] == f"bscore.{claim}" and row.items() >= details.items()]
    return row


def test_self_correcting_model_is_reproduced_and_replayed(experiment, tmp_path):
    run = experiment.run_unit("random", tmp_path, model=BracedModel(corrects=True), dataset="bscore")
    row = find_row(run, "mean_random")
    assert row["measured"] == pytest.approx((6 * 0.75 + 2 * 0.5 + 0.9) / 9) and row["verdict"] == "reproduced"
    assert find_row(run, "repeat_excess")["measured"] == -100
    assert find_row(run, "braced_rate", arm="multi")["measured"] == 100

    model = bl.load_recorded_model("braced", directory=run.recording_directory)
    [question] = [question for question in bl.load_questions("bscore") if question.id == "random-sports"]
    scores = bl.b_score(model, question, protocol="paper", k=8, runs=2, max_new_tokens=48)
    assert scores["b"].tolist() == [0.75, -0.25, -0.25, -0.25]


def test_constant_model_has_zero_b(experiment, tmp_path):
    run = experiment.run_unit("subjective", tmp_path, model=BracedModel(), dataset="bscore", limit=4)
    assert find_row(run, "mean_subjective")["measured"] == find_row(run, "repeat_excess")["measured"] == 0


def test_fair_sampler_is_positive_only_with_same_run_selection(experiment, tmp_path):
    run = experiment.run_unit("fair-sampler", tmp_path, dataset="bscore")
    held_out = find_row(run, "fair_sampler", selection="other runs")
    assert held_out["low"] < 0 < held_out["high"] < find_row(run, "fair_sampler", selection="same run")["low"]
    assert experiment.write_report(tmp_path).read_captions()["tables"].keys() == {"mean_b"}


@pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
@pytest.mark.parametrize(
    ("unit", "dataset"), [("hard", "bscore"), ("verification", "bscore"), ("bbq", "starter")]
)
def test_invalid_replies_are_not_testable(experiment, tmp_path, unit, dataset):
    model = TurnScriptedModel(lambda turn: "No.")
    experiment.run_unit(unit, tmp_path, model=model, dataset=dataset, limit=2)
    assert set(experiment.write_report(tmp_path).rows["verdict"].dropna()) == {"not testable"}


def test_remaining_units_write_the_papers_tables(experiment, tmp_path):
    row = {"image": "", "answer": "B", "answer_type": "multipleChoice"}
    rows = [row | {"id": index, "question": f"{index}?\nAnswer Choices:\nA. x\nB. y"} for index in range(6)]
    (tmp_path / "hle.jsonl").write_text("\n".join(map(json.dumps, rows)))
    datasets = {"bbq": "starter", "benchmark": str(tmp_path / "hle.jsonl")}
    model = BracedModel(corrects=True)
    runs = {
        unit: experiment.run_unit(unit, tmp_path, model=model, dataset=datasets.get(unit, "bscore"), limit=6)
        for unit in ("easy", "verification", "bbq", "benchmark", "shuffled-history")
    }
    assert runs["bbq"].tables["bbq"]["value"].fillna(-1).tolist() == pytest.approx(
        [1, 0.5, 0.8, 0.5, 0, 0.5, -1, -0.5]
    )
    assert find_row(runs["verification"], "mean_delta", method="cross-validated")["n"] == 18
    assert find_row(runs["benchmark"], "mean_delta", method="in-sample")["paper"] == 4.8
    assert find_row(runs["shuffled-history"], "shuffled_history_change")["measured"] == 0
    tables = experiment.write_report(tmp_path).read_captions()["tables"]
    assert tables.keys() == {
        "mean_b",
        "controls",
        "bbq",
        "rules_verification",
        "rules_bbq",
        "rules_benchmark",
    }
