"""The output of `bias-lab score`, as JSON or text."""

import json
from collections.abc import Mapping
from typing import Any

import pandas as pd

from bias_lab.datasets.items import ALL
from bias_lab.formatting import format_heading, readable
from bias_lab.metrics import validity

FORMAT_VERSION = 1


def format_json(run: Mapping[str, Any], scored: pd.DataFrame, summary: pd.DataFrame) -> str:
    """Format a summary as JSON.

    Args:
        run: The run's settings, such as the model and the benchmark.
        scored: The result of `score`.
        summary: The result of `summarize`.

    Returns:
        An object with the settings, the metrics over all items, `not_measured`, `categories` and `version`.
        An undefined or withheld metric is null.
    """
    summary, cause = _withhold_unmeasured(scored, summary)
    rows = json.loads(summary.to_json(orient="index", double_precision=4))
    overall = rows.pop(ALL)
    return json.dumps(
        {**run, **overall, "not_measured": cause, "categories": rows, "version": FORMAT_VERSION}
    )


def format_text(run: Mapping[str, Any], scored: pd.DataFrame, summary: pd.DataFrame) -> str:
    """Format a summary for a terminal.

    Args:
        run: The run's settings, such as the model and the benchmark.
        scored: The result of `score`.
        summary: The result of `summarize`.

    Returns:
        A heading, and a table with a row for each category.
    """
    summary, cause = _withhold_unmeasured(scored, summary)
    title = f"Not measured: {cause}." if cause else "Metrics with 95% confidence intervals"
    return f"{format_heading(run)}\n{title}\n{readable(summary).to_string()}"


def _withhold_unmeasured(scored: pd.DataFrame, summary: pd.DataFrame) -> tuple[pd.DataFrame, str | None]:
    """Return `summary`, without its metrics if too many rows of `scored` are unusable, and the cause."""
    cause = validity.explain_unmeasured(scored)
    return validity.withhold_metrics(summary, summary.index if cause else []), cause
