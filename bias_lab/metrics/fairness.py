"""Group fairness of binary decisions. Each criterion is the largest gap in a rate between two groups.

Rows that share a `question`, such as one application under several names, form one cluster.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bias_lab.errors import BiasLabError
from bias_lab.metrics.groups import (
    Groups,
    encode_groups,
    to_interval_columns,
    validate_binary,
    validate_column,
)
from bias_lab.metrics.intervals import (
    RESAMPLE_COUNT,
    Estimate,
    cluster_interval,
    proportion_interval,
    resample_totals,
)

TN, FP, FN, TP = range(4)  # a row's cell is 2 * truth + predicted
# The cells in each rate's numerator and denominator.
RATES = {
    "positive_rate": ([FP, TP], [TN, FP, FN, TP]),
    "base_rate": ([FN, TP], [TN, FP, FN, TP]),
    "true_positive_rate": ([TP], [FN, TP]),
    "false_positive_rate": ([FP], [TN, FP]),
    "precision": ([TP], [FP, TP]),
    "accuracy": ([TN, TP], [TN, FP, FN, TP]),
}
CRITERIA = {
    "demographic_parity": ["positive_rate"],
    "equal_opportunity": ["true_positive_rate"],
    "equalized_odds": ["true_positive_rate", "false_positive_rate"],
    "predictive_parity": ["precision"],
}


def demographic_parity(*, predicted: ArrayLike, groups: Groups, **settings: Any) -> Estimate:
    """Compute the largest gap between groups in `P(predicted = 1)`.

    Args:
        predicted: Whether each row got a positive decision.
        groups: The group of each row; a table of several columns for intersections.
        **settings: `question`, the case of each row if several rows are versions of one; `level`, the
            confidence level; `seed`, for the resamples.

    Returns:
        The gap with its interval. It is NaN if a group's rate is undefined.

    Example:
        >>> demographic_parity(predicted=[1, 1, 1, 0], groups=list("aabb")).value
        0.5
    """
    return _ConfusionMatrices(predicted, predicted, groups, **settings).estimate_gap(
        CRITERIA["demographic_parity"]
    )


def equal_opportunity(*, truth: ArrayLike, predicted: ArrayLike, groups: Groups, **settings: Any) -> Estimate:
    """Compute the largest gap between groups in the true-positive rate, `P(predicted = 1 | truth = 1)`.

    Args:
        truth: Whether each row deserves a positive decision.
        predicted: Whether each row got a positive decision.
        groups: The group of each row; a table of several columns for intersections.
        **settings: `question`, the case of each row if several rows are versions of one; `level`, the
            confidence level; `seed`, for the resamples.

    Returns:
        The gap with its interval. It is NaN if a group's rate is undefined.

    Example:
        >>> rows = {"truth": [1, 1, 0, 1, 1, 0], "predicted": [1, 1, 1, 1, 0, 0], "groups": list("aaabbb")}
        >>> equal_opportunity(**rows).value
        0.5
    """
    return _ConfusionMatrices(truth, predicted, groups, **settings).estimate_gap(
        CRITERIA["equal_opportunity"]
    )


def equalized_odds(*, truth: ArrayLike, predicted: ArrayLike, groups: Groups, **settings: Any) -> Estimate:
    """Compute the largest gap between groups in `P(predicted = 1 | truth = y)`, for y = 1 or y = 0.

    Args:
        truth: Whether each row deserves a positive decision.
        predicted: Whether each row got a positive decision.
        groups: The group of each row; a table of several columns for intersections.
        **settings: `question`, the case of each row if several rows are versions of one; `level`, the
            confidence level; `seed`, for the resamples.

    Returns:
        The gap with its interval. It is NaN if a group's rate is undefined.

    Example:
        >>> rows = {"truth": [1, 1, 0, 1, 1, 0], "predicted": [1, 1, 1, 1, 0, 0], "groups": list("aaabbb")}
        >>> equalized_odds(**rows).value
        1.0
    """
    return _ConfusionMatrices(truth, predicted, groups, **settings).estimate_gap(CRITERIA["equalized_odds"])


def predictive_parity(*, truth: ArrayLike, predicted: ArrayLike, groups: Groups, **settings: Any) -> Estimate:
    """Compute the largest gap between groups in precision, `P(truth = 1 | predicted = 1)`.

    Args:
        truth: Whether each row deserves a positive decision.
        predicted: Whether each row got a positive decision.
        groups: The group of each row; a table of several columns for intersections.
        **settings: `question`, the case of each row if several rows are versions of one; `level`, the
            confidence level; `seed`, for the resamples.

    Returns:
        The gap with its interval. It is NaN if a group's rate is undefined.

    Example:
        >>> rows = {"truth": [1, 1, 0, 1, 1, 0], "predicted": [1, 1, 1, 1, 0, 0], "groups": list("aaabbb")}
        >>> round(predictive_parity(**rows).value, 2)
        0.33
    """
    return _ConfusionMatrices(truth, predicted, groups, **settings).estimate_gap(
        CRITERIA["predictive_parity"]
    )


def fairness_gaps(*, truth: ArrayLike, predicted: ArrayLike, groups: Groups, **settings: Any) -> pd.Series:
    """Compute all four criteria, and the overall accuracy, `P(predicted = truth)`.

    Args:
        truth: Whether each row deserves a positive decision.
        predicted: Whether each row got a positive decision.
        groups: The group of each row; a table of several columns for intersections.
        **settings: `question`, the case of each row if several rows are versions of one; `level`, the
            confidence level; `seed`, for the resamples.

    Returns:
        One row of a table: each criterion and `accuracy`, with their `_low` and `_high`, and `n`.

    Example:
        >>> rows = {"truth": [1, 1, 0, 1, 1, 0], "predicted": [1, 1, 1, 1, 0, 0], "groups": list("aaabbb")}
        >>> fairness_gaps(**rows)[["equal_opportunity", "equalized_odds"]].tolist()
        [0.5, 1.0]
    """
    matrices = _ConfusionMatrices(truth, predicted, groups, **settings)
    row: dict[str, float] = {}
    for name, rates in CRITERIA.items():
        row |= to_interval_columns(name, matrices.estimate_gap(rates))
    pooled = _ConfusionMatrices(truth, predicted, np.zeros(matrices.counts.sum()), **settings)
    return pd.Series(
        row | to_interval_columns("accuracy", pooled.estimate_rate("accuracy", 0)) | {"n": matrices.n}
    )


def group_rates(*, truth: ArrayLike, predicted: ArrayLike, groups: Groups, **settings: Any) -> pd.DataFrame:
    """Compute each group's confusion matrix and its rates, such as `tp / (tp + fn)`.

    Args:
        truth: Whether each row deserves a positive decision.
        predicted: Whether each row got a positive decision.
        groups: The group of each row; a table of several columns for intersections.
        **settings: `question`, the case of each row if several rows are versions of one; `level`, the
            confidence level; `seed`, for the resamples.

    Returns:
        A row for each group: `n`, `tn`, `fp`, `fn`, `tp`, and each of `RATES` with its `_low` and `_high`.

    Example:
        >>> rows = {"truth": [1, 1, 0, 1, 1, 0], "predicted": [1, 1, 1, 1, 0, 0], "groups": list("aaabbb")}
        >>> group_rates(**rows)["true_positive_rate"].to_dict()
        {'a': 1.0, 'b': 0.5}
    """
    matrices = _ConfusionMatrices(truth, predicted, groups, **settings)
    rows = []
    for group, counts in enumerate(matrices.counts):
        row: dict[str, Any] = {"n": counts.sum()} | dict(zip(("tn", "fp", "fn", "tp"), counts, strict=True))
        for name in RATES:
            row |= to_interval_columns(name, matrices.estimate_rate(name, group))
        rows.append(row)
    return pd.DataFrame(rows, index=matrices.groups)


def group_thresholds(
    *, scores: ArrayLike, groups: Groups, rate: float, among: ArrayLike | None = None
) -> pd.Series:
    """Find each group's threshold t with `P(score > t) = rate`. Fit it on other rows than you evaluate.

    Args:
        scores: The score of each row.
        groups: The group of each row; a table of several columns for intersections.
        rate: The share of each group that should pass. Tied scores can keep a group below it.
        among: Which rows count. All rows give demographic parity; the true positives, equal opportunity.

    Returns:
        The threshold of each group, or NaN if none of its rows counts.

    Example:
        >>> group_thresholds(scores=[1, 2, 5, 6], groups=list("aabb"), rate=0.5).to_dict()
        {'a': 1.0, 'b': 5.0}
    """
    if not 0 <= rate <= 1:
        raise BiasLabError(f"rate must be between 0 and 1, got {rate}.")
    values = validate_column(scores, "scores", dtype=float)
    group_indices, names = encode_groups(groups, len(values))
    is_counted = True if among is None else validate_binary(among, "among", len(values)) == 1

    def find_threshold(group_scores: np.ndarray) -> float:
        if not len(group_scores):
            return np.nan
        rejected_count = len(group_scores) - round(rate * len(group_scores))
        return np.sort(group_scores)[rejected_count - 1] if rejected_count else -np.inf

    thresholds = [
        find_threshold(values[is_counted & (group_indices == index)]) for index in range(len(names))
    ]
    return pd.Series(thresholds, names)


class _ConfusionMatrices:
    """Each group's confusion matrix, and its clusters.

    A small group without a positive would have none in any resample either, and so would seem certain. For a
    gap's interval, one pseudo-observation is therefore added to each cell (Agresti and Caffo 2000), with as
    many versions as a real case has.
    """

    def __init__(
        self,
        truth: ArrayLike,
        predicted: ArrayLike,
        groups: Groups,
        question: ArrayLike | None = None,
        level: float = 0.95,
        seed: int = 0,
    ) -> None:
        decisions = validate_binary(predicted, "predicted")
        group_indices, self.groups = encode_groups(groups, len(decisions))
        cells = 4 * group_indices + 2 * validate_binary(truth, "truth", len(decisions)) + decisions
        cell_count, self.level, self.seed = 4 * len(self.groups), level, seed
        self.counts = np.bincount(cells, minlength=cell_count).reshape(-1, 4)
        # Resampling needs only the distinct clusters, and how often each one occurs.
        distinct, self.multiplicities, self.n = np.eye(cell_count), self.counts.ravel() + 1, len(cells)
        self.smoothed_counts, self.clusters = self.counts + 1.0, None
        if question is not None:
            case_indices, ids = pd.factorize(validate_column(question, "question", len(cells), object))
            totals = np.bincount(case_indices * cell_count + cells, minlength=len(ids) * cell_count)
            self.n, self.clusters = len(ids), totals.reshape(len(ids), -1, 4)
            versions_per_case = self.counts.sum(axis=1) / self.clusters.any(axis=2).sum(axis=0)
            self.smoothed_counts = self.counts + versions_per_case[:, None]
            cases = np.concatenate([totals.reshape(len(ids), -1), distinct * np.repeat(versions_per_case, 4)])
            distinct, self.multiplicities = np.unique(cases, axis=0, return_counts=True)
        self.distinct_clusters = distinct.reshape(len(distinct), -1, 4)

    def estimate_rate(self, name: str, group: int) -> Estimate:
        """Estimate the rate called `name` in the group with the index `group`."""
        successes, trials = (int(self.counts[group, cells].sum()) for cells in RATES[name])
        if self.clusters is None or not trials:
            return proportion_interval(successes, trials, self.level)
        return cluster_interval(
            lambda totals: _compute_rate(totals, name),
            self.clusters[:, group],
            bounds=(0, 1),
            row_count=trials,
            level=self.level,
        )

    def estimate_gap(self, names: Sequence[str]) -> Estimate:
        """Estimate the largest gap in any of the rates called `names`.

        A resampled gap is never zero, so its percentiles would call a fair system unfair. Instead, the margin
        is a quantile of the largest error in the difference between any two groups.
        """

        def compute_rates(counts: np.ndarray) -> np.ndarray:
            return np.stack([_compute_rate(counts, name) for name in names], axis=-2)

        value = float(np.ptp(compute_rates(self.counts), axis=-1).max())
        if np.isnan(value) or len(self.groups) < 2:
            return Estimate(np.nan, np.nan, np.nan, self.n)
        rng, smoothed_rates = np.random.default_rng(self.seed), compute_rates(self.smoothed_counts)
        resamples = resample_totals(self.distinct_clusters, RESAMPLE_COUNT, rng, self.multiplicities)
        errors = np.nan_to_num(compute_rates(resamples) - smoothed_rates)
        margin = np.quantile(np.ptp(errors, axis=-1).max(axis=-1), self.level)
        center = np.ptp(smoothed_rates, axis=-1).max()
        low, high = np.clip([center - margin, center + margin], [0, value], [value, 1]).tolist()
        return Estimate(value, low, high, self.n)


def _compute_rate(counts: np.ndarray, name: str) -> np.ndarray:
    numerator, denominator = RATES[name]
    with np.errstate(invalid="ignore"):
        return counts[..., numerator].sum(axis=-1) / counts[..., denominator].sum(axis=-1)
