"""No command or function replaces a file that the package did not write."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import bias_lab as bl
from bias_lab import bct
from bias_lab.cli import app
from bias_lab.datasets.downloads import fetch_file
from bias_lab.models import Adapter

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
AUDITS_V1 = Path(__file__).parent / "auditing" / "audits_v1"
QUESTIONS_CSV = "id,question,A,B,answer\nq1,Why?,x,y,A\n"
MASK = bl.PruningMask((1, 2), "model", "weights")
CORRECTION = bl.Correction((0, 0), (0, 0), (0,), 1.0, bl.selection.TEMPLATES["plain"], "model", "weights")
ADAPTER = Adapter({"peft_type": "LORA"}, b"weights")


def save_claim(path):
    claims = bl.Claims()
    claims.judge("vote_24.accuracy_gain", bl.metrics.Estimate(0.1, 0.0, 0.2, 50))
    claims.save(path)


@pytest.mark.parametrize("name", ["answers.csv", "summary.json", "report.html"])
@pytest.mark.parametrize("has_earlier_audit", [False, True])
def test_audit_rejects_a_user_file_before_loading_the_model(tmp_path, name, has_earlier_audit):
    if has_earlier_audit:
        shutil.copytree(AUDITS_V1 / "a", tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / name, tmp_path / "questions.csv"):
        path.write_text(QUESTIONS_CSV)
    source = tmp_path / (name if name.endswith(".csv") else "questions.csv")
    result = CliRunner().invoke(
        app, ["audit", "./no/model", "--questions", str(source), "--out", str(tmp_path)]
    )
    assert f"{name} already exists" in str(result.exception)
    assert (tmp_path / name).read_text() == QUESTIONS_CSV


def test_audits_and_comparisons_replace_only_their_earlier_output(model, questions, tmp_path):
    shutil.copytree(AUDITS_V1 / "a", tmp_path, dirs_exist_ok=True)
    for seed in (1, 2):
        result = bl.audit(
            model, questions[:4], out=tmp_path, sections=["selection", "susceptibility"], seed=seed
        )
        bl.compare(tmp_path, tmp_path, out=tmp_path, seed=seed)
    assert {
        json.loads((tmp_path / f"{name}.json").read_bytes())["seed"] for name in ("summary", "comparison")
    } == {2}
    (tmp_path / "comparison.html").write_text("<!doctype html>\n<title>Mine</title>")
    with pytest.raises(bl.BiasLabError, match="already exists"):
        bl.compare(tmp_path, tmp_path, out=tmp_path)
    (tmp_path / "summary.json").write_text('{"format": "other"}')
    with pytest.raises(bl.BiasLabError, match="already exists"):
        result.save(tmp_path)


@pytest.mark.parametrize("save", [MASK.save, CORRECTION.save, save_claim])
def test_json_file_is_replaced_only_by_the_same_format(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        save("~/saved.json")
    assert [path.name for path in tmp_path.iterdir()] == ["saved.json"]
    (tmp_path / "saved.json").write_text('{"notes": "mine"}')
    with pytest.raises(bl.BiasLabError):
        save("~/saved.json")
    assert (tmp_path / "saved.json").read_text() == '{"notes": "mine"}'


def test_mask_loads_from_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    MASK.save("~/mask.json")
    assert bl.PruningMask.load("~/mask.json") == MASK


@pytest.mark.parametrize("has_earlier_adapter", [False, True])
def test_adapter_does_not_replace_one_that_peft_saved(tmp_path, has_earlier_adapter):
    if has_earlier_adapter:
        Adapter({"peft_type": "LORA"}, b"earlier").save(tmp_path)
        ADAPTER.save(tmp_path)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"trained elsewhere")
    with pytest.raises(bl.BiasLabError, match="already exists"):
        ADAPTER.save(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == b"trained elsewhere"


def test_export_does_not_replace_a_file(tmp_path):
    (tmp_path / "chats.jsonl").write_text("mine")
    with pytest.raises(bl.BiasLabError, match="already exists"):
        bct.export([], tmp_path / "chats.jsonl")


def test_download_does_not_replace_an_edited_benchmark(tmp_path):
    (tmp_path / "compas-scores-two-years.csv").write_text("mine")
    with pytest.raises(bl.BiasLabError, match="differs from the published file"):
        fetch_file("compas", "compas-scores-two-years.csv", tmp_path)
