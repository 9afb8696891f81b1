"""Units, their stored rows and tables, and reports."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bias_lab as bl
from bias_lab.course import Unit, load_experiment
from bias_lab.metrics import Estimate

README = Path(__file__).parents[3] / "experiments/README.md"


@pytest.fixture
def experiment(tmp_path):
    """The example of experiments/README.md."""
    for language, suffix in (("toml", "toml"), ("python", "py")):
        code = re.search(f"```{language}\n(.*?)```", README.read_text("utf-8"), re.DOTALL)[1]
        (tmp_path / f"example.{suffix}").write_text(code)
    return load_experiment(tmp_path / "example.py")


def test_documented_example_runs_and_stores_no_local_path(experiment, tiny, tmp_path):
    directory = tmp_path / "out"
    experiment.run_unit("flan-arc", directory, model=tiny("llama"), dataset="starter", limit=8, seed=3)
    [row] = experiment.write_report(directory).records
    expected = {"model": Path(tiny("llama")).name, "dtype": "float32", "seed": 3, "limit": 8, "n": 8}
    assert row.items() >= expected.items() and row["verdict"] is None
    assert {path.name for path in (directory / "tables").iterdir()} == {
        f"accuracy.{suffix}" for suffix in ("md", "csv", "tex")
    }
    stored = "".join(path.read_text() for path in directory.rglob("*.*"))
    assert str(Path(tiny("llama")).parent) not in stored


def test_tables_and_rows_keep_their_values(experiment, tmp_path):
    table = pd.DataFrame(
        {"ckld": [np.inf, np.nan, 0.25], "k": [1, 2, 3], "label": ["None", "01", "=A"], "kept": [True] * 3},
        index=pd.Index(["a", "b", "c"], name="method"),
    )

    def measure_constants(run):
        run.save_table("values", table)
        run.record("aoi.accuracy_gain", Estimate(np.inf, 1, np.inf, np.int64(9)), k=np.int64(4), model="m")
        run.record("aoi.accuracy_gain", Estimate(1, 0.5, 1.5, 9), dataset="commonsenseqa")
        run.record("aoi.accuracy_gain", Estimate(9, 8, 10, 9), "chance accuracy")

    experiment.run_unit(Unit("constants", measure_constants), tmp_path)
    results = experiment.write_report(tmp_path)
    loaded = results.load_table("values")
    pd.testing.assert_frame_equal(loaded.set_index("method")[table.columns], table)
    assert set(loaded["unit"]) == {"constants"} and results.load_table("missing").empty
    assert results.rows["verdict"].tolist() == ["reproduced", "smaller", "not testable"]
    assert results.rows["paper"].tolist() == [8.4, 2.0, 8.4]
    assert results.rows["measured"][0] == np.inf and results.rows["k"][0] == 4
    json.loads((tmp_path / "runs/constants.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("name", "details", "message"),
    [("unknown", {}, "no claim or estimate 'unknown'"), ("baseline.accuracy", {"n": 3}, "'n' is a computed")],
)
def test_invalid_row_raises(experiment, tmp_path, name, details, message):
    unit = Unit("invalid", lambda run: run.record(name, Estimate(1, 0, 2, 9), **details))
    with pytest.raises(bl.BiasLabError, match=message):
        experiment.run_unit(unit, tmp_path)
