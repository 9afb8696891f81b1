"""The sections' tables. A statistics table has the columns `x`, `x_low`, `x_high` and `x_n` per metric."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from bias_lab import metrics
from bias_lab.datasets import Question
from bias_lab.metrics.groups import to_interval_columns
from bias_lab.metrics.intervals import Bounds, format_estimate
from bias_lab.seeds import digest

type Tables = Mapping[str, pd.DataFrame]  # by the name of their CSV file


def to_statistic_columns(name: str, estimate: metrics.Estimate) -> dict[str, float]:
    """Return the four columns of the metric `name`, from its `estimate`."""
    return to_interval_columns(name, estimate) | {f"{name}_n": estimate.n}


def to_statistics_table(rows: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """Return `rows`, which maps each row's title to its columns, as a table."""
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("row")


def get_estimate(row: pd.Series, name: str) -> metrics.Estimate:
    """Return the metric `name` of `row`. Its sample size is the cluster count, if the row has one."""
    n = row.get(f"{name}_clusters", row[f"{name}_n"])
    return metrics.Estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], int(n))


def format_statistic(row: pd.Series, name: str, spec: str = ".0f") -> str:
    """Return the metric `name` of `row` with its confidence interval, in the number format `spec`."""
    return format_estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], spec)


def estimate_means(
    table: pd.DataFrame, columns: Mapping[str, Bounds], before: pd.DataFrame | None, level: float
) -> dict[str, float]:
    """Estimate the means of several columns, with the rows of one question as a cluster.

    Args:
        table: The rows, with their question's `id`.
        columns: The smallest and largest possible value of each column to average.
        before: Other values under the same index. The estimates are then paired changes from them.
        level: The confidence level.

    Returns:
        One row of a statistics table.
    """
    row: dict[str, float] = {}
    for name, bounds in columns.items():
        values_before = None if before is None else before[name].loc[table.index]
        estimate = metrics.mean_interval(
            table[name], before=values_before, question=table["id"], bounds=bounds, level=level
        )
        row |= to_statistic_columns(name, estimate)
    return row


def compute_short_digest(*content: object) -> str:
    """Return a digest of `content`. Pairing needs it, since ids such as row-1 recur in every file."""
    return digest(*content)[:16]


def digest_questions(questions: Iterable[Question]) -> dict[str, str]:
    """Return the digest of each of `questions`, by id."""
    return {
        question.id: compute_short_digest(question.question, question.options, question.answer)
        for question in questions
    }


def get_question_texts(questions: Iterable[Question]) -> pd.Series:
    """Return the text of each of `questions`, by id. A router sees nothing else of a question."""
    return pd.Series({question.id: question.question for question in questions})
