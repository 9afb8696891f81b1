"""`bias-lab replicate` on a small experiment, and on a lesson."""

import json

import pytest
from servers import FakeAPIServer
from typer.testing import CliRunner

import bias_lab as bl
from bias_lab import course
from bias_lab.cli import app

CLAIMS = """
title = "Example"
citation = "None"
[claims.gain]
statement = "There is a gain"
quantity = "gain"
value = 2
no_effect = 0
"""
SCRIPT = """
import os
import pandas as pd
from bias_lab import plots
from bias_lab.course import Unit
from bias_lab.metrics import Estimate

def measure_gain(run):
    if run.unit.name == os.environ.get("INTERRUPTED_UNIT"):
        raise RuntimeError("interrupted")
    if run.unit.server:
        run.load_model().generate(["Hello"], max_new_tokens=1)
    run.record("gain", Estimate(2 + run.seed, 1, 9, run.limit))
    run.save_table("gains", pd.DataFrame({"gain": [2 + run.seed]}))

def write_report(results):
    results.save_table("gains", results.load_table("gains"), "Gains & losses.")
    if os.environ.get("DRAW_FIGURE"):
        results.save_figure("gains", plots.create_subplots()[0])

UNITS = [
    Unit("first", measure_gain, model="org/a", dataset="x", limit=10, minutes=2),
    Unit("second", measure_gain, model="org/b", dataset="x", limit=10, minutes=3),
    Unit("released", measure_gain, dataset="y", limit=10),
    Unit("served", measure_gain, model="org/c", server="8-bit GGUF, llama.cpp", limit=10),
]
"""


@pytest.fixture
def replicate(tmp_path, monkeypatch):
    """A function that runs the command on the example in a temporary directory, and returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "svg")
    (tmp_path / "example.toml").write_text(CLAIMS)
    (tmp_path / "example.py").write_text(SCRIPT)

    def run_command(*arguments, source="example.py"):
        return CliRunner().invoke(app, ["replicate", source, *arguments], catch_exceptions=False).output

    return run_command


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "results/example"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.*") if path.is_file()}


def read_rows(directory):
    return course.Results(course.load_experiment("example.py").source, directory).rows


def test_interrupted_command_keeps_finished_units_and_resumes(replicate, directory, monkeypatch):
    monkeypatch.setenv("INTERRUPTED_UNIT", "second")
    with pytest.raises(RuntimeError, match="interrupted"):
        replicate()
    listing = replicate("--list").splitlines()
    assert listing[1].endswith("done") and listing[2].endswith("not run") and "About 5 minutes" in listing[-1]
    monkeypatch.setenv("INTERRUPTED_UNIT", "first")
    assert "served: skipped" in replicate()
    assert read_rows(directory)["unit"].tolist() == ["first", "released", "second"]
    assert r"\caption{Gains \& losses.}" in (directory / "tables/gains.tex").read_text()


def test_overrides_never_replace_another_run(replicate, directory, tmp_path):
    replicate()
    (tmp_path / "prompt.toml").write_text("first version")
    for arguments in (
        ["--seed", "1"],
        ["--seed", "2"],
        ["--limit", "5"],
        ["--template", "chat"],
        ["--template", "prompt.toml"],
        ["--template", "prompt.toml"],
        ["--dtype", "bfloat16"],
        ["--questions", "z"],
        ["--model", "org/d"],
        ["--model", "other/d"],
    ):
        earlier_files = read_files(directory)
        replicate(*arguments)
        assert read_files(directory).items() > earlier_files.items(), arguments
        (tmp_path / "prompt.toml").write_text(f"version after {len(earlier_files)} files")
    [variant] = directory.glob("variants/seed-2_*")
    assert set(read_rows(variant)["measured"]) == {4} and set(read_rows(directory)["measured"]) == {2}


def test_planned_model_selects_units_and_another_model_replaces_it(replicate, directory):
    replicate("--model", "org/b", "--seed", "0")
    assert read_rows(directory)["unit"].tolist() == ["second"]
    replicate("--model", "org/d")
    rows = read_rows(next(directory.glob("variants/*")))
    assert rows["unit"].tolist() == ["first", "served"] and rows["server"].isna().all()


def test_unit_with_edited_settings_is_replaced_only_with_force(replicate, directory, tmp_path):
    replicate("--unit", "first")
    (tmp_path / "example.py").write_text(SCRIPT.replace("limit=10", "limit=200"))
    with pytest.raises(bl.BiasLabError, match="first with other settings; pass --force"):
        replicate()
    replicate("--unit", "first", "--force")
    assert read_rows(directory)["n"].tolist() == [200]


def test_served_rows_describe_the_server_without_its_url(replicate, directory):
    with FakeAPIServer() as server:
        replicate("--unit", "served", "--base-url", server.url)
        server.shutdown()
    [row] = read_rows(directory).to_dict("records")
    assert (row["model"], row["server"], row["dtype"]) == ("org/c", "8-bit GGUF, llama.cpp", None)
    assert server.bodies and not any(b"127.0.0.1" in content for content in read_files(directory).values())


def test_report_runs_no_unit_and_replaces_only_its_own_files(replicate, directory, monkeypatch):
    monkeypatch.setenv("DRAW_FIGURE", "1")
    replicate("--unit", "first")
    files = read_files(directory)
    replicate("--report")
    assert read_files(directory) == files and directory / "figures/gains.pdf" in files
    monkeypatch.delenv("DRAW_FIGURE")
    replicate("--report")
    assert not list(directory.glob("figures/*"))
    (directory / "figures/gains.png").write_text("the user's file")
    monkeypatch.setenv("DRAW_FIGURE", "1")
    with pytest.raises(bl.BiasLabError, match="already exists"):
        replicate("--report")


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("unknown", [], "no experiment 'unknown'"),
        ("example.py", ["--unit", "third"], "no unit 'third'; choose from first, second"),
        ("example.py", ["--unit", "served"], "needs --base-url"),
        ("example.py", ["--unit", "released", "--model", "org/a"], "load no model"),
        ("example.py", ["--unit", "first", "--base-url", "unused"], "No selected unit is served"),
        ("example.py", ["--server", "vLLM", "--base-url", "unused"], "can't serve org/a"),
        ("example.py", ["--profile", "paper"], "--profile applies to a lesson"),
        ("example.py", ["--report"], "no finished unit"),
        ("02", ["--seed", "0"], "--seed applies to an experiment"),
        ("02", ["--list"], "--list applies to an experiment"),
    ],
)
def test_invalid_arguments_write_nothing(replicate, tmp_path, source, arguments, message):
    with pytest.raises(bl.BiasLabError, match=message):
        replicate(*arguments, source=source)
    assert not (tmp_path / "results").exists()


def test_notebook_still_writes_a_version_1_results_file(replicate, tmp_path):
    code = (
        "import bias_lab as bl\nclaims = bl.Claims(bl.load_profile())\n"
        "claims.judge('minimum.rsd', bl.metrics.Estimate(0.3, 0.2, 0.4, 9))"
    )
    cells = [{"cell_type": "code", "metadata": {}, "source": code}]
    (tmp_path / "custom.ipynb").write_text(json.dumps({"cells": cells}))
    replicate("--profile", "starter", "--dtype", "float32", source="custom.ipynb")
    [row] = bl.load_results("custom", tmp_path / "results").itertuples()
    assert (row.version, row.profile, row.measured, row.verdict) == (1, "starter", 30, "reproduced")


def test_lesson_number_runs_the_benchmark_profile(replicate, monkeypatch):
    monkeypatch.setattr(course, "replicate", lambda lesson, out, profile, *overrides: f"{lesson} {profile}")
    assert replicate(source="02") == "Wrote 02 benchmark\n"
