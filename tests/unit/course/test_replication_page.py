"""docs/replication.py, and the page that it generates."""

import runpy
from pathlib import Path

import pandas as pd
import pytest

from bias_lab import plots
from bias_lab.course import Experiment, Results, Unit
from bias_lab.course.sources import load_source
from bias_lab.metrics import Estimate
from bias_lab.paths import EXPERIMENT_DIRECTORY

HEADLINE_RUN = {"model": "google/flan-t5-base", "dataset": "test"}


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[3] / "docs/replication.py"))


@pytest.fixture
def source():
    return load_source(EXPERIMENT_DIRECTORY / "chua_2024.toml")


def save_ratio(source, directory, **settings):
    unit = Unit("ratio", lambda run: run.record("bct.trained_ratio", Estimate(0.5, 0.4, 0.6, 77)), **settings)
    Experiment(source, {}, None).run_unit(unit, directory)


def find_lines(page):
    """Return the summary's line and the details' line of the claim `bct.trained_ratio`."""
    return [line for line in page.splitlines() if "the trained bias" in line or "`bct.trained_ratio`" in line]


def test_page_is_current(script):
    assert script["PAGE_PATH"].read_text("utf-8") == script["render_page"](), "run python docs/replication.py"


def test_every_listed_lesson_claim_has_rows(script):
    for path in EXPERIMENT_DIRECTORY.glob("*.toml"):
        names = {row["claim"] for row in script["load_lesson_rows"](load_source(path))}
        assert names == set(script["LESSON_RUNS"].get(path.stem, ()))


def test_new_row_supersedes_the_lesson_row(script, source, tmp_path):
    for line in find_lines(script["render_page"](tmp_path)):
        assert "†" in line and "not reproduced" in line
    save_ratio(source, tmp_path / source.name, **HEADLINE_RUN)
    summary, details = find_lines(script["render_page"](tmp_path))
    assert summary.endswith("| 0.14 | 0.50 (0.40 to 0.60, n = 77) | flan-t5-base, test | smaller |")
    assert "†" not in details


@pytest.mark.parametrize(
    ("subdirectory", "settings"), [("variants/seed-1_0a", {"seed": 1}), ("", {"model": "org/other"})]
)
def test_other_runs_are_listed_but_never_the_headline(script, source, tmp_path, subdirectory, settings):
    save_ratio(source, tmp_path / source.name / subdirectory, **HEADLINE_RUN | settings)
    summary, details = find_lines(script["render_page"](tmp_path))
    assert "n = 160" in summary and "n = 77" not in summary and "n = 77" in details


def test_claim_without_rows_is_not_run(script, source):
    assert script["format_headline"](source.claims["bct.trained_ratio"], [])["Verdict"] == "not run"


def test_page_includes_the_report(script, source, tmp_path):
    results = Results(source, tmp_path / source.name)
    results.save_table("gains", pd.DataFrame({"x": [1], "x_low": [0], "x_high": [2]}), "The gains.", digits=1)
    results.save_figure("curve", plots.create_subplots()[0], "The curve.")
    results.write_files()
    page = script["render_page"](tmp_path)
    assert all(text in page for text in ("The gains.", "| 1.0 (0.0 to 2.0) |", "curve.png)", "The curve."))
