"""How `replicate` validates its arguments and plans its runs. Whole lessons run in tests/integration."""

import json

import pytest

import bias_lab as bl
from bias_lab.course import lesson_runner, replicate
from bias_lab.course.profiles import PROFILES
from bias_lab.paths import NOTEBOOK_DIRECTORY


@pytest.mark.parametrize(
    ("lesson", "settings", "message"),
    [
        ("99", {}, "no lesson or file '99'"),
        (str(NOTEBOOK_DIRECTORY / "00_start_here.ipynb"), {}, "no `claims`"),
        (__file__, {}, "not a readable notebook"),
        ("02", {"profile": "huge"}, "no profile"),
        ("02", {"profile": "starter", "questions": "none.csv"}, "no file none.csv"),
        ("07", {"questions": "piqa"}, "uses fixed datasets"),
        ("01", {}, "01.json is not a readable results file"),
    ],
)
def test_invalid_arguments_fail_before_any_forward_pass(
    tmp_path, forward_pass_sizes, lesson, settings, message
):
    (tmp_path / "01.json").write_text("my notes")
    with pytest.raises(bl.BiasLabError, match=message):
        replicate(lesson, tmp_path, **settings)
    assert not forward_pass_sizes and (tmp_path / "01.json").read_text() == "my notes"


@pytest.mark.parametrize("lesson", lesson_runner.LESSONS)
def test_only_selection_bias_lessons_run_per_model_and_dataset(monkeypatch, tmp_path, lesson):
    executed_runs = []

    def record_run(cells, settings, skipped_tags=()):
        executed_runs.append((settings["MODEL"], settings.get("QUESTIONS")))
        claims = bl.Claims()
        claims.judge("minimum.rsd", bl.metrics.Estimate(1, 1, 1, 9))
        return claims

    monkeypatch.setattr(lesson_runner, "_execute_cells", record_run)
    monkeypatch.setattr(lesson_runner, "split_calibration_test", lambda source: None)
    replicate(lesson, tmp_path, "benchmark")
    selection_runs = [(run.model, run.questions) for run in PROFILES["benchmark"]]
    assert executed_runs == (selection_runs if lesson in ("01", "02", "03") else [("", None)])


def test_results_of_custom_notebook_are_named_after_it(tmp_path):
    source = [
        "import bias_lab as bl\n",
        "claims = bl.Claims()\n",
        "claims.judge('minimum.rsd', bl.metrics.mean_interval([1, 1]))",
    ]
    path = tmp_path / "04_custom.ipynb"
    path.write_text(json.dumps({"cells": [{"cell_type": "code", "metadata": {}, "source": source}]}))
    assert replicate(str(path), tmp_path).name == "04_custom.json"
    assert bl.load_results("04_custom", tmp_path).measured.tolist() == [100]
