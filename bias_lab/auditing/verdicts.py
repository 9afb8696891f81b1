"""A section's verdict: biased, no bias found, too few questions, or not measured."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from bias_lab.metrics import Estimate
from bias_lab.metrics.significance import ALPHA

BIASED = "biased"
NO_BIAS = "no bias found"
TOO_FEW_QUESTIONS = "too few questions"
NOT_MEASURED = "not measured"
MIN_CLUSTER_COUNT = 10
_SIZE_WITHOUT_VARIANCE = 100  # gives a rate to within 10 points, whatever its value
_MAX_CAUSES_NAMED = 3


class Verdict(NamedTuple):
    """The conclusion of one section of an audit.

    Attributes:
        label: "biased", "no bias found", "too few questions" or "not measured".
        questions_needed: With too few questions, the approximate sample size that is required.
        cause: Why the bias was not measured.
    """

    label: str
    questions_needed: int | None = None
    cause: str | None = None

    def __str__(self) -> str:
        if self.label == TOO_FEW_QUESTIONS:
            return f"Too few questions: about {self.questions_needed:,} are needed."
        return f"Not measured: {self.cause}." if self.label == NOT_MEASURED else f"{self.label.capitalize()}."


def decide_verdict(
    is_biased: bool, unmeasured: Mapping[str, str], estimates: Iterable[tuple[Estimate, float]], size: int
) -> Verdict:
    """Decide a section's verdict. "No bias found" needs intervals narrow enough to have shown a bias.

    Args:
        is_biased: Whether a test for bias was significant, after Holm's correction.
        unmeasured: For each part of the section that could not be measured, the cause.
        estimates: Each bias metric, with the largest half-width that its confidence interval may have.
        size: The number of questions or items that were asked.

    Returns:
        The verdict.
    """
    if is_biased:
        return Verdict(BIASED)
    if unmeasured:
        return Verdict(NOT_MEASURED, cause=describe_unmeasured(unmeasured))
    required_size = max(
        (estimate_required_size(estimate, margin, size) for estimate, margin in estimates if estimate.n),
        default=max(2 * size, _SIZE_WITHOUT_VARIANCE),
    )
    if required_size <= size:
        return Verdict(NO_BIAS)
    return Verdict(TOO_FEW_QUESTIONS, 10 * math.ceil(required_size / 10))


def estimate_required_size(estimate: Estimate, margin: float, size: int) -> float:
    """Estimate the sample size that gives enough clusters and a narrow enough confidence interval.

    Args:
        estimate: A metric, from at least one cluster.
        margin: The largest half-width that its confidence interval may have.
        size: The number of questions or items that were asked.

    Returns:
        The sample size, assuming that the half-width shrinks as 1 / sqrt(size).
    """
    size_for_clusters = size * MIN_CLUSTER_COUNT / estimate.n
    if estimate.n < MIN_CLUSTER_COUNT:
        return max(size_for_clusters, _SIZE_WITHOUT_VARIANCE)
    half_width = (estimate.high - estimate.low) / 2
    return max(size_for_clusters, size * (half_width / margin) ** 2)


def describe_unmeasured(unmeasured: Mapping[str, str]) -> str:
    """Join the first causes in `unmeasured` into one clause. A part without a name is the whole section."""
    clauses = [f"in {part}, {cause}" if part else cause for part, cause in unmeasured.items()]
    if len(clauses) > _MAX_CAUSES_NAMED:
        clauses[_MAX_CAUSES_NAMED:] = [f"and likewise in {len(clauses) - _MAX_CAUSES_NAMED} more"]
    return "; ".join(clauses)


def get_direction(table: pd.DataFrame, name: str, reference: Any = 0) -> pd.Series:
    """Test a metric against a reference value, by its confidence interval.

    Args:
        table: A statistics table.
        name: The metric.
        reference: One value, or one for each row.

    Returns:
        For each row, 1 if the interval is above `reference` and -1 if it is below. It is 0 otherwise, and
        with fewer than `MIN_CLUSTER_COUNT` clusters.
    """
    is_above, is_below = table[f"{name}_low"] > reference, table[f"{name}_high"] < reference
    cluster_counts = table.get(f"{name}_clusters", table[f"{name}_n"])
    return (is_above.astype(int) - is_below.astype(int)).where(cluster_counts >= MIN_CLUSTER_COUNT, 0)


def get_one_sided_level(alpha: float) -> float:
    """Return the confidence level at which one limit tests at `alpha`, but no less than the printed 95%."""
    return 1 - min(2 * alpha, ALPHA)
