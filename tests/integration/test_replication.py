"""Whole lessons under `replicate`, with the `paper` profile's settings on tiny random models."""

import json
from dataclasses import replace

import pytest
from tiny import save_model

import bias_lab as bl
from bias_lab import selection
from bias_lab.course import replicate
from bias_lab.course.profiles import PROFILES
from bias_lab.course.profiles.bct import BCT_PROFILES
from bias_lab.models.torch_backend import head

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
SMALL_SIZES = {
    "single_pass_size": 8,
    "cyclic_size": 8,
    "generation_size": 4,
    "all_permutations_size": 2,
    "calibration_size": 10,
    "bias_questions": 2,
    "max_reasoning_tokens": 3,
    "control_count": 2,
}


def patch_paper_profile(monkeypatch, directory, family, model_name):
    """Reduce the `paper` profile to the run of `model_name`, on a tiny model of `family` in `directory`."""
    model = save_model(directory / family, family, hidden_size=128, max_position_embeddings=2048)
    run = next(run for run in PROFILES["paper"] if model_name in run.model)
    run = replace(
        run, model=str(model), questions="starter", other_questions="starter-everyday", **SMALL_SIZES
    )
    monkeypatch.setitem(PROFILES, "paper", [run])


@pytest.mark.parametrize(
    ("family", "model_name", "lesson", "claim"),
    [
        ("llama", "Llama-3-8B-Instruct", "02", "one_pass.gap_closed"),
        ("mistral", "Mistral-7B-Instruct", "03", "on_dola.ckld_change"),
        ("bloom", "bloomz-7b1", "01", "late_layers.shuffled"),
    ],
)
def test_paper_profile_runs_selection_bias_lessons(monkeypatch, tmp_path, family, model_name, lesson, claim):
    patch_paper_profile(monkeypatch, tmp_path, family, model_name)
    rows = json.loads(replicate(lesson, tmp_path, "paper").read_text())
    assert claim in bl.load_results(lesson, tmp_path).claim.tolist()
    assert {(row["profile"], row["dtype"], row["dataset"]) for row in rows} == {
        ("paper", "bfloat16", "starter")
    }

    profile = bl.load_profile("paper")
    model, template = profile.load_model(), profile.template
    calibration, test = profile.load_calibration_questions(), profile.load_test_questions(4)
    correction = selection.fit_correction(model, calibration, template=template)
    assert selection.ask_corrected(model, test, correction).choice.notna().all()
    edited = model.pruned(selection.automatic_mask(model, calibration, template=template)).with_dola()
    answers = bl.ask(edited, test, auxiliary=True, reasoning=True, max_new_tokens=2, template=template)
    assert answers.choice.notna().all()


def test_paper_profile_runs_every_consistency_training_variant(monkeypatch, tmp_path):
    model = str(save_model(tmp_path / "llama", "llama", num_hidden_layers=1, max_position_embeddings=2048))
    profile = replace(
        BCT_PROFILES["paper"],
        model=model,
        reasoner=model,
        train_sets=("starter",),
        test_sets=("starter",),
        training_size=10,
        validation_size=4,
        test_size=4,
        comparison_size=4,
        ablation_size=4,
        reasoning_size=4,
        max_reasoning_tokens=2,
        seeds=(0, 1),
    )
    monkeypatch.setitem(BCT_PROFILES, "paper", profile)
    rows = json.loads(replicate("06", tmp_path, "paper", dtype="float32").read_text())
    assert {"bct.held_out_ratio", "bct_paper.trained_ratio", "bct_transfer.ratio"} <= {
        row["claim"] for row in rows
    }
    assert {row["dtype"] for row in rows} == {"float32"}


def test_interrupted_replication_resumes_from_cache(monkeypatch, tmp_path, forward_pass_sizes):
    patch_paper_profile(monkeypatch, tmp_path, "llama", "Llama")
    run_forward_pass = head.run_forward_pass

    def interrupt_fifth_pass(*args, **kwargs):
        if len(forward_pass_sizes) == 4:
            raise KeyboardInterrupt
        return run_forward_pass(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(head, "run_forward_pass", interrupt_fifth_pass)
        replicate("1", tmp_path, "paper")
    assert not (tmp_path / "01.json").exists()
    resumed_rows = json.loads(replicate("1", tmp_path, "paper").read_text())
    resumed_token_count = sum(forward_pass_sizes)

    forward_pass_sizes.clear()
    monkeypatch.setenv("BIAS_LAB_CACHE", str(tmp_path / "empty"))
    uninterrupted_rows = json.loads(replicate("1", tmp_path / "uninterrupted", "paper").read_text())
    assert resumed_token_count <= 1.05 * sum(forward_pass_sizes)
    assert [row["n"] for row in resumed_rows] == [row["n"] for row in uninterrupted_rows]
