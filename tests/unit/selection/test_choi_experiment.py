"""The units and the report of experiments/choi_2025.py, on tiny random models."""

import numpy as np
import pandas as pd
import pytest

import bias_lab as bl
from bias_lab import selection
from bias_lab.course import load_experiment

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
SETTINGS = {
    "control_count": 2,
    "source": "starter",
    "calibration": {"starter": 12},
    "candidate_count": 4,
    "question_count": 2,
    "datasets": ["starter"],
}


@pytest.fixture(scope="module")
def experiment():
    return load_experiment("choi_2025")


@pytest.fixture
def run_unit(experiment, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment.module, "BIAS_QUESTION_COUNT", 2)
    changes = {"model": tiny("olmo2"), "dataset": "starter", "limit": 12, "settings": SETTINGS}
    return lambda name: experiment.run_unit(name, tmp_path / "out", **changes)


def test_units_share_forward_passes_and_fill_the_report(experiment, run_unit, tmp_path, forward_pass_sizes):
    with pytest.raises(bl.BiasLabError, match="Run the distillation units"):
        run_unit("pooled-smollm")
    table_run = run_unit("table-smollm-arc")
    run_unit("cyclic-smollm-arc")
    forward_pass_sizes.clear()
    transfer_run = run_unit("transfer-smollm-csqa")
    run_unit("record-benchmark-smollm-arc")  # It asks with masks that no earlier unit used.
    assert not forward_pass_sizes
    assert (
        transfer_run.rows[0]["measured"] == table_run.rows[0]["measured"]
    )  # The source is the same dataset.

    for task in ("distillation", "variants", "best-template", "hidden-states"):
        run_unit(f"{task}-smollm-arc")
    run_unit("pooled-smollm")
    experiment.run_unit("synthetic", tmp_path / "out", settings={"replicate_count": 3})
    results = experiment.write_report(tmp_path / "out")
    assert set(results.rows["claim"]) == set(experiment.source.quantities) - {"one_pass.learning_curve"}
    measured = results.rows.set_index("claim")["measured"]
    assert measured["synthetic.ckld_minimum"] == pytest.approx(55, abs=5)
    assert measured["synthetic.rsd_minimum"] == pytest.approx(25, abs=5)
    variants = results.load_table("variants").set_index("variant")
    assert variants.loc["all permutations", "correlation"] == pytest.approx(1)  # Four options have 24.
    assert len(results.read_captions()["tables"]) == 3 and len(results.read_captions()["figures"]) == 4


def test_starter_recording_replays(run_unit, tiny):
    run = run_unit("record-starter-smollm")
    model, questions = bl.load_model(tiny("olmo2")), bl.load_questions("starter", limit=12)
    recorded = bl.load_recorded_model(model.name, directory=run.recording_directory)
    actual, expected = (
        bl.ask(each, questions, orders="cyclic", template="chat") for each in (recorded, model)
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_pooled_gain_weights_datasets_equally(experiment):
    outcomes = pd.DataFrame(
        {
            "dataset": ["small"] * 100 + ["large"] * 300,
            "baseline": 0.0,
            "cyclic": np.tile([1.0, 0.0], 200),
            "one_pass": np.concatenate([np.tile([1.0, 0.0], 50), np.zeros(300)]),
        }
    )
    ratio = experiment.module.estimate_gain_retained(outcomes, "", seed=0)
    assert ratio.value == pytest.approx(0.5) and ratio.low < 0.5 < ratio.high


def test_correction_of_stored_states_equals_ask_corrected(model, questions):
    template, readout = selection.TEMPLATES["chat"], np.random.default_rng(0).normal(size=32)
    correction = bl.Correction(
        (1, 0, 0, -1), (0.1,) * 4, readout, 0.75, template, model.name, model.weights_digest
    )
    permuted = [item for question in questions for item in template.permute(question)]
    answers, states = selection.ask_with_option_states(model, permuted, template)
    actual = selection.apply_correction(answers, states, correction)
    assert actual["corrected"].all() and "corrected" not in answers
    pd.testing.assert_frame_equal(actual, selection.ask_corrected(model, questions, correction))
