"""Text and JSON output."""

import json

import numpy as np
import pandas as pd

from bias_lab.formatting import format_json, format_text, readable

TABLE = pd.DataFrame(
    {"rate": [0.5, 0.2, np.nan], "rate_low": [0.25, None, 0.0], "rate_high": [0.75, None, 1.0], "n": 8},
    index=pd.Index(["a", "b", "c"], name="bias"),
)


def test_readable_merges_estimate_columns_without_modifying_input():
    original = TABLE.copy()
    assert readable(TABLE).to_dict("list") == {
        "rate": ["0.50 (0.25 to 0.75)", "0.20", "undefined"],
        "n": [8, 8, 8],
    }
    assert TABLE.equals(original) and TABLE.index.name == "bias"


def test_readable_accepts_none_as_missing_value():
    table = pd.DataFrame({"rate": [None, 3], "rate_low": None, "rate_high": None}, dtype=object)
    assert readable(table, digits=0)["rate"].tolist() == ["undefined", "3"]


def test_text_and_json_report_unmeasured_results():
    arguments = {"model": "m", "split": None}, {"biases": TABLE}, {"c": "no reply was parsed"}
    text = format_text(*arguments)
    assert text.startswith("model: m\n") and text.endswith("Not measured: in c, no reply was parsed.")
    parsed = json.loads(format_json(*arguments))
    assert parsed["biases"][2] == {"bias": "c", "rate": None, "rate_low": 0, "rate_high": 1, "n": 8}
    assert parsed["not_measured"] == arguments[2] and parsed["version"] == 1
