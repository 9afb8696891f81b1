"""The saved lessons, the profiles and the wheel."""

import ast
import json
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import bias_lab as bl

ROOT = Path(__file__).parents[2]
LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_lesson_is_saved_after_one_clean_run(path):
    lesson = json.loads(path.read_bytes())
    code = [cell for cell in lesson["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert not any(output["output_type"] == "error" or output.get("name") == "stderr" for output in outputs)
    assert "widgets" not in lesson["metadata"]  # their state breaks GitHub's preview


def test_every_lesson_has_the_set_up_cell():
    insert_set_up_cell = runpy.run_path(str(ROOT / "notebooks/set_up.py"))["insert_set_up_cell"]
    for text in (path.read_text("utf-8") for path in LESSONS):
        assert json.loads(insert_set_up_cell(text)) == json.loads(text)


def test_links_between_pages_resolve():
    for page in [*LESSONS, *ROOT.glob("*.md"), *ROOT.glob("[de]*/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)[#)]", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_unknown_profile_raises(monkeypatch):
    assert bl.load_profile(model="mine").model == "mine"
    monkeypatch.setenv("BIAS_LAB_PROFILE", "huge")
    with pytest.raises(bl.BiasLabError, match="no profile 'huge'"):
        bl.load_profile()


def test_the_wheel_carries_the_data_and_the_lessons(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = """
import bias_lab as bl, bias_lab.cli, pathlib
package = pathlib.Path(bl.__file__).parent
assert package.parent.name == "site" and len(bl.load_questions("starter")) == 300
assert (package / "auditing/templates/report.html").exists() and (package / "datasets/pinned.json").exists()
assert [path.name for path in (package / "bundled/notebooks/assignments").iterdir()] == ["student"]
from bias_lab.course import experiments, load_experiment
assert experiments.EXPERIMENT_DIRECTORY.is_relative_to(package)
assert (experiments.EXPERIMENT_DIRECTORY / "chua_2024.toml").exists()
assert all(load_experiment(name).units for name in experiments.list_experiments())
bl.cli.app(["notebooks", "lessons"])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "site", check=True)
    assert sorted(path.name for path in (tmp_path / "site/lessons").glob("*.ipynb")) == [
        path.name for path in LESSONS
    ]
    assignments = [
        path.read_text("utf-8") for path in (tmp_path / "site/lessons/assignments/student").iterdir()
    ]
    assert len(assignments) == 10 and not any("BEGIN SOLUTION" in text for text in assignments)


def test_public_functions_document_every_parameter():
    """Typer documents the commands' parameters in their help text."""
    paths = [path for path in (ROOT / "bias_lab").rglob("*.py") if path.parent.name != "cli"]
    undocumented = [
        f"{path.name}: {node.name}({argument.arg})"
        for path in paths
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
        for argument in node.args.args + node.args.kwonlyargs
        if not re.search(rf"\b{argument.arg}\b", ast.get_docstring(node) or "")
    ]
    assert len(paths) > 100 and not undocumented
