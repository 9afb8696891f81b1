"""Selection of profiles and runs, their registry, and their question splits."""

import pandas as pd
import pytest

import bias_lab as bl
from bias_lab.course import profiles
from bias_lab.course.profiles import list_all_runs, select_runs
from bias_lab.course.profiles.base import PROFILE_NAMES
from bias_lab.datasets import split_calibration_test

LOADERS = [getattr(profiles, name) for name in profiles.__all__ if name.startswith("load_")]


@pytest.mark.parametrize("name", PROFILE_NAMES)
@pytest.mark.parametrize("load_profile", LOADERS)
def test_registry_contains_every_profile(load_profile, name):
    profile = load_profile(name)
    assert profile.name == name and profile in list_all_runs(name)


@pytest.mark.parametrize("load_profile", LOADERS)
def test_arguments_take_precedence_over_environment(monkeypatch, load_profile):
    model_field = "instruction_model" if load_profile is bl.load_social_profile else "model"
    for variable, value in {"PROFILE": "paper", "MODEL": "from-environment", "DTYPE": "float16"}.items():
        monkeypatch.setenv(f"BIAS_LAB_{variable}", value)
    for profile, expected in [
        (load_profile(), ("paper", "from-environment", "float16")),
        (load_profile("starter", dtype="float32", **{model_field: "local"}), ("starter", "local", "float32")),
    ]:
        assert (profile.name, getattr(profile, model_field), profile.dtype) == expected


def test_profile_has_one_run_per_model_and_dataset(monkeypatch):
    assert len(select_runs("benchmark")) == 6
    assert len(select_runs("paper")) == 9
    assert len(select_runs("paper", questions="custom.csv")) == 3
    custom_runs = select_runs("benchmark", "custom")
    assert [(run.model, run.skipped_tags) for run in custom_runs] == [("custom", ())] * 3
    assert bl.load_profile("paper", model="bigscience/bloomz-7b1").ks == (128,)
    monkeypatch.setenv("BIAS_LAB_QUESTIONS", "mmlu-redux")
    assert bl.load_profile("benchmark").single_pass_size == 400
    assert bl.load_profile("benchmark", questions="commonsenseqa").single_pass_size == 600


def test_load_model_applies_and_prints_settings(tiny, capsys):
    model = bl.load_profile(model=str(tiny("llama")), device="cpu").load_model()
    assert capsys.readouterr().out.splitlines() == [
        f"Profile starter: {model.name} in float32 on cpu",
        "Questions: starter and starter-everyday, in the template 'option'",
        "Sample sizes: 300 single-pass, 120 cyclic, 48 generation, 80 calibration",
    ]


def test_social_profile_applies_dtype_only_to_instruction_model(tiny):
    roles = ("causal", "training_model", "instruction_model")
    profile = bl.load_social_profile(dtype="float16", **dict.fromkeys(roles, str(tiny("llama"))))
    causal, training_model, instruction_model = profile.load_models(*roles)
    assert causal is training_model
    assert (causal.dtype, instruction_model.dtype) == ("float32", "float16")


def test_gated_model_error_explains_authentication(monkeypatch):
    def raise_unauthorized(*_, **__):
        raise OSError("401 Client Error")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_unauthorized)
    with pytest.raises(
        bl.BiasLabError, match=r"huggingface.co/meta-llama/Meta-Llama-3-8B-Instruct.*hf auth login"
    ):
        bl.load_profile("paper").load_model()


def test_profile_accepts_dataframe_of_questions(questions):
    table = pd.DataFrame(map(vars, questions)).assign(split=["calibration"] * 4 + ["test"] * 8)
    profile = bl.load_profile(questions=table)
    assert set(profile.load_calibration_questions()) == set(questions[:4])
    assert profile.load_test_questions(None) == questions[4:]


def test_calibration_and_test_questions_are_disjoint(questions):
    rows = [vars(question) for question in questions]
    duplicates = [row | {"id": f"copy {row['id']}", "options": row["options"][::-1]} for row in rows]
    split_rows = [row | {"split": "test" if index > 4 else "calibration"} for index, row in enumerate(rows)]
    for source, expected_size in (("starter", 180), (rows, 3), (rows + duplicates, 6), (split_rows, 5)):
        calibration, test = split_calibration_test(source)
        assert len(calibration) == expected_size and test
        assert not {question.content for question in calibration} & {question.content for question in test}


def test_mmlu_redux_holds_out_calibration_questions(benchmarks):
    profile = bl.load_profile("paper", questions="mmlu-redux")
    calibration, test = profile.load_calibration_questions(), profile.load_test_questions(None)
    assert not {question.content for question in calibration} & {question.content for question in test}
    assert len({question.id.rsplit("-", 1)[0] for question in profile.load_calibration_questions(32)}) > 12
