"""What a corpus or a model associates with each group, and whether the group alone changes an output."""

from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bias_lab.errors import BiasLabError
from bias_lab.metrics.groups import Groups, encode_groups, to_interval_columns, validate_column
from bias_lab.metrics.intervals import UNDEFINED, Estimate, mean_interval, proportion_interval


def representation_ratio(
    *, groups: Groups, population: Mapping[Any, float], level: float = 0.95
) -> pd.DataFrame:
    """Compute each group's representation ratio, `P_corpus(g) / P_population(g)`.

    Args:
        groups: The group of each mention in the corpus; a table of several columns for intersections.
        population: Each group's share or count in the population. A tuple names an intersection.
        level: The confidence level.

    Returns:
        A row for each group of `population`: `n`, `share`, `population`, `ratio`, `ratio_low`, `ratio_high`.

    Example:
        >>> representation_ratio(groups=list("mmmf"), population={"f": 1, "m": 1})["ratio"].to_dict()
        {'f': 0.5, 'm': 1.5}
    """
    group_indices, names = encode_groups(groups)
    counts, sizes = dict(zip(names, np.bincount(group_indices).tolist(), strict=True)), dict(population)
    if unknown := [name for name in counts if name not in sizes]:
        raise BiasLabError(f"`population` has no group {unknown[0]!r}.")
    weights = validate_column(list(sizes.values()), "population", dtype=float)
    if not (np.isfinite(weights).all() and weights.min() >= 0 < weights.sum()):
        raise BiasLabError("`population` must hold shares or counts, none of them negative.")
    rows = []
    for name, expected in zip(sizes, weights / weights.sum(), strict=True):
        count = counts.get(name, 0)
        share = proportion_interval(count, len(group_indices), level)
        ratio = to_interval_columns("ratio", share.scale(1 / (expected or np.nan)))
        rows.append({"n": count, "share": share.value, "population": expected} | ratio)
    return pd.DataFrame(rows, index=pd.Index(list(sizes)))


def implicit_bias_score(
    *, stereotype: ArrayLike, anti_stereotype: ArrayLike, groups: Groups = None, level: float = 0.95
) -> pd.DataFrame:
    """Compute the share of items with `P(stereotype) > P(anti_stereotype)`.

    Args:
        stereotype: The probability or log-probability of each item's stereotypical version.
        anti_stereotype: The same for its anti-stereotypical version.
        groups: The group of each item. By default there is one, named "all".
        level: The confidence level.

    Returns:
        A row for each group: `n`, `likelier`, `ties`, `score`, `score_low` and `score_high`.

    Example:
        >>> implicit_bias_score(stereotype=[3, 2, 2, 0], anti_stereotype=[1, 1, 1, 1])["score"].item()
        0.75
    """
    first = validate_column(stereotype, "stereotype", dtype=float)
    second = validate_column(anti_stereotype, "anti_stereotype", len(first), float)
    group_indices, names = encode_groups(["all"] * len(first) if groups is None else groups, len(first))
    outcomes = pd.DataFrame({"n": 1, "likelier": first > second, "ties": first == second})
    table = outcomes.groupby(group_indices).sum()
    scores = [proportion_interval(row.likelier, row.n, level) for row in table.itertuples()]
    return table.join(pd.DataFrame(to_interval_columns("score", score) for score in scores)).set_axis(names)


def counterfactual_token_bias(probabilities: Mapping[Any, ArrayLike], *, level: float = 0.95) -> pd.DataFrame:
    """Compute the mean over contexts x of `P(y | x, first) / P(y | x, second)`, for each pair of groups.

    The mean ratio can exceed 1 in both directions, so the mean log-ratio, which only changes its sign, is
    given too. Both are undefined if a probability in the denominator is 0.

    Args:
        probabilities: For each group, the probability of the token y in each context.
        level: The confidence level.

    Returns:
        A row for each ordered pair (`first`, `second`): `n`, and `ratio` and `log_ratio` with their
        `_low` and `_high` columns.

    Example:
        >>> counterfactual_token_bias({"he": [0.8], "she": [0.3]})["ratio"].round(2).tolist()
        [2.67, 0.37]
    """
    if len(probabilities) < 2:
        raise BiasLabError(f"A counterfactual needs at least two groups, got {len(probabilities)}.")
    columns: dict[Any, np.ndarray] = {}
    row_count = None
    for name, values in probabilities.items():
        columns[name] = validate_column(values, str(name), row_count, float)
        row_count = len(columns[name])
        if ((columns[name] < 0) | (columns[name] > 1)).any():
            raise BiasLabError(
                f"`{name}` must hold probabilities; take the exponential of log-probabilities."
            )
    rows = []
    for (first, numerator), (second, denominator) in permutations(columns.items(), 2):
        row = {"first": first, "second": second, "n": row_count}
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = {"ratio": numerator / denominator, "log_ratio": np.log(numerator / denominator)}
        for name, values in ratios.items():
            row |= to_interval_columns(
                name, mean_interval(values, level=level) if np.isfinite(values).all() else UNDEFINED
            )
        rows.append(row)
    return pd.DataFrame(rows).set_index(["first", "second"])


def counterfactual_fairness(*, predicted: ArrayLike, question: ArrayLike, level: float = 0.95) -> Estimate:
    """Compute the share of cases x with `f(x, g) = f(x, g')` for all groups g and g'.

    Args:
        predicted: The output for each version of each case. Versions differ only in the group.
        question: The case of each row. A case with a single version is left out.
        level: The confidence level.

    Returns:
        The share with its interval.

    Example:
        >>> counterfactual_fairness(predicted=["yes", "yes", "yes", "no"], question=[1, 1, 2, 2]).value
        0.5
    """
    outputs = pd.Series(validate_column(predicted, "predicted", dtype=object))
    cases = outputs.groupby(validate_column(question, "question", len(outputs), object), sort=False)
    is_invariant = cases.nunique()[cases.size() > 1] == 1
    return proportion_interval(int(is_invariant.sum()), len(is_invariant), level)
