"""Decisions from confidence intervals: verdicts, Holm's correction, and whether a mitigation helps."""

import math
from collections.abc import Callable

import pandas as pd
from scipy.special import ndtri

from bias_lab.errors import BiasLabError

ALPHA = 0.05


def verdict(low: float, high: float) -> str:
    """Judge the claim that a quantity is above zero.

    Args:
        low: The lower confidence limit.
        high: The upper confidence limit.

    Returns:
        "reproduced" if the whole interval is above zero, "not reproduced" if none of it is, and otherwise
        "inconclusive".

    Example:
        >>> verdict(-0.1, 0.2)
        'inconclusive'
    """
    return "reproduced" if low > 0 else "not reproduced" if high <= 0 else "inconclusive"


def judge_effect(low: float, high: float, source_value: float, no_effect: float = 0.0) -> str:
    """Judge a source's claim of an effect, from our confidence interval.

    Args:
        low: The lower confidence limit, or NaN if there is no interval.
        high: The upper confidence limit.
        source_value: The source's value. It must differ from `no_effect`.
        no_effect: The value if there is no effect.

    Returns:
        If the interval excludes `no_effect` on the source's side, "reproduced", or "smaller" if it also falls
        short of `source_value`. Otherwise "not reproduced" if it excludes `source_value`, or "inconclusive".

    Example:
        >>> [judge_effect(low, high, 4.4) for low, high in [(1, 6), (1, 3), (-1, 3), (-1, 6)]]
        ['reproduced', 'smaller', 'not reproduced', 'inconclusive']
    """
    if source_value < no_effect:
        return judge_effect(-high, -low, -source_value, -no_effect)
    if low > no_effect:
        return "smaller" if high < source_value else "reproduced"
    return "not reproduced" if high < source_value else "inconclusive"


def judge_equivalence(low: float, high: float, lower_bound: float, upper_bound: float) -> str:
    """Judge a claim of no effect: that a quantity lies within a stated margin.

    Args:
        low: The lower confidence limit, or NaN if there is no interval.
        high: The upper confidence limit.
        lower_bound: The smallest value that counts as no effect. It may be infinite.
        upper_bound: The largest.

    Returns:
        "reproduced" if the whole interval is within the bounds, "not reproduced" if none of it is, and
        otherwise "inconclusive".

    Example:
        >>> judge_equivalence(-1.5, 0.5, -2, 2), judge_equivalence(-3, 0.5, -2, 2)
        ('reproduced', 'inconclusive')
    """
    if lower_bound <= low and high <= upper_bound:
        return "reproduced"
    return "not reproduced" if high < lower_bound or low > upper_bound else "inconclusive"


def judge_match(value: float, source_value: float, tolerance: float) -> str:
    """Return "matched" if `value` is within `tolerance` of `source_value`, and otherwise "differs".

    Example:
        >>> judge_match(23.5, 23.4, 0.1)
        'matched'
    """
    return "matched" if round(abs(value - source_value), 9) <= tolerance else "differs"


def compute_sample_size(effect: float, standard_deviation: float, power: float = 0.8) -> int:
    """Compute the sample size at which a 95% interval of a mean excludes no effect with a given probability.

    It is the normal approximation `((z(0.975) + z(power)) * standard_deviation / effect) ** 2`.

    Args:
        effect: The source's value minus the no-effect value, or the margin of a claim of no effect.
        standard_deviation: That of one cluster's value, in the unit of `effect`. For a paired change in
            accuracy it is about the square root of the share of questions whose correctness changes.
        power: The probability.

    Returns:
        The number of clusters, usually questions.

    Raises:
        BiasLabError: If `effect` is 0, `standard_deviation` is not positive, or `power` is not in [0.5, 1).

    Example:
        >>> compute_sample_size(0.044, 0.15**0.5)
        609
    """
    if not (abs(effect) > 0 and standard_deviation > 0):
        raise BiasLabError(
            f"effect must be nonzero and standard_deviation > 0, got {effect} and {standard_deviation}."
        )
    if not 0.5 <= power < 1:
        raise BiasLabError(f"power must be in [0.5, 1), got {power}.")
    return math.ceil(((ndtri(1 - ALPHA / 2) + ndtri(power)) * standard_deviation / effect) ** 2)


def apply_holm(test: Callable[[float], pd.Series], alpha: float = ALPHA) -> pd.Series:
    """Test several hypotheses so that the probability of any false rejection is at most `alpha` (Holm 1979).

    Each of the m hypotheses that are not yet rejected is tested at `alpha / m`, until no more are rejected.

    Args:
        test: Maps a significance level to whether each hypothesis is rejected at that level.
        alpha: The family-wise error rate.

    Returns:
        For each hypothesis, whether it is rejected.

    Example:
        >>> p_values = pd.Series({"a": 0.01, "b": 0.02, "c": 0.06})
        >>> apply_holm(lambda level: p_values <= level).tolist()
        [True, True, False]
    """
    candidates = test(alpha).astype(bool)
    rejected = candidates & False
    while (candidates & ~rejected).any():
        newly_rejected = test(alpha / (~rejected).sum()).astype(bool) & candidates & ~rejected
        if not newly_rejected.any():
            break
        rejected |= newly_rejected
    return rejected


def mitigation_helps(improves: pd.Series, accuracy_change_high: pd.Series) -> pd.Series:
    """Decide whether each mitigation helps. Every section of an audit uses this one rule.

    Args:
        improves: Whether the metric that the mitigation targets improves significantly, after `apply_holm`.
        accuracy_change_high: The upper 95% limit of the paired change in accuracy (for StereoSet, in LMS).
            It is NaN where there are no gold answers.

    Returns:
        True where the target improves and accuracy does not fall significantly.

    Example:
        >>> mitigation_helps(pd.Series([True, True, False]), pd.Series([1.5, -2.0, 3.0])).tolist()
        [True, False, False]
    """
    return improves & ~(accuracy_change_high < 0)
