"""Selection metrics as formulas on counts, so that all resamples are evaluated at once.

`counts` has the shape (..., option counts, 3, labels). Its three rows hold how often each label was the gold
one, the predicted one, and both.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import rel_entr

from bias_lab.metrics.intervals import invert_distance_test

GOLD, PREDICTED, BOTH = range(3)
_PRIOR_COUNT = 0.5


def kl_divergence(p: ArrayLike, q: ArrayLike) -> np.ndarray:
    """Compute the Kullback-Leibler divergence, `sum_i p_i ln(p_i / q_i)`, over the last axis.

    Args:
        p: The reference distribution.
        q: The distribution that is compared with it.

    Returns:
        The divergence in nats. It is infinite if q is 0 where p is not.

    Example:
        >>> float(kl_divergence([0.5, 0.5], [0.9, 0.1]).round(3))
        0.511
    """
    return rel_entr(p, q).sum(axis=-1)


def accuracy(counts: np.ndarray) -> np.ndarray:
    """Return the accuracy of each entry of `counts`."""
    return counts[..., BOTH, :].sum(axis=(-2, -1)) / counts[..., GOLD, :].sum(axis=(-2, -1))


def ckld(counts: np.ndarray, smoothing: float = 0.0) -> np.ndarray:
    """Return the CKLD of each entry of `counts`, with `smoothing` added to each predicted count."""
    gold, predicted = counts[..., GOLD, :], counts[..., PREDICTED, :]
    answered = predicted.any(axis=-1, keepdims=True)
    predicted = predicted + smoothing * (gold + predicted > 0) * answered
    return _average_over_option_counts(kl_divergence(_normalize(gold), _normalize(predicted)), counts)


def rstd(counts: np.ndarray) -> np.ndarray:
    """Return the RStd of each entry of `counts`."""
    return _average_over_option_counts(_get_recall_spread(counts)[0], counts)


def rsd(counts: np.ndarray) -> np.ndarray:
    """Return the RSD of each entry of `counts`."""
    deviation, mean = _get_recall_spread(counts)
    return _average_over_option_counts(deviation / mean, counts)


FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    "accuracy": accuracy,
    "ckld": ckld,
    "rstd": rstd,
    "rsd": rsd,
}


class ObservedMetrics:
    """The metrics of a stack of `counts`, with CKLD's `smoothing`: `accuracy`, `ckld`, `rstd` and `rsd`."""

    def __init__(self, counts: np.ndarray, smoothing: float) -> None:
        self.accuracy, self.ckld = accuracy(counts), ckld(counts, smoothing)
        self.rstd, self.rsd = rstd(counts), rsd(counts)


class ResampledMetrics:
    """Plausible true values of the same metrics, one for each of the `resamples` of `counts`.

    A label that was never predicted would never be predicted in a resample either, and so would seem certain.
    Every resample therefore gets a pseudo-count for each outcome, which `rng` draws from Jeffreys' prior.
    """

    def __init__(self, counts: np.ndarray, resamples: np.ndarray, rng: np.random.Generator) -> None:
        self._counts, self._resamples, self._rng = counts, resamples, rng

    @cached_property
    def accuracy(self) -> np.ndarray:
        """Draws of the accuracy, under a uniform prior."""
        gold, _, correct = self._resamples.sum(axis=(1, 3)).T
        extra_correct, extra_wrong = self._rng.gamma(1.0, size=(2, len(gold)))
        return (correct + extra_correct) / (gold + extra_correct + extra_wrong)

    @cached_property
    def ckld(self) -> np.ndarray:
        """Near 0, CKLD is proportional to the squared distance between the square roots of the shares."""
        is_used = self._counts.any(axis=1, keepdims=True) & self._counts[:, [PREDICTED]].any(
            axis=2, keepdims=True
        )
        observed, drawn = (self._counts + _PRIOR_COUNT) * is_used, self._add_prior(self._resamples) * is_used

        def get_differences(counts: np.ndarray) -> np.ndarray:
            roots = np.sqrt(_normalize(counts))
            return self._weigh_groups(roots[..., PREDICTED, :] - roots[..., GOLD, :])

        return ckld(drawn) * invert_distance_test(get_differences(observed), get_differences(drawn)) ** 2

    @cached_property
    def rstd(self) -> np.ndarray:
        """Draws of RStd."""
        return self._invert_spread(relative=False)

    @cached_property
    def rsd(self) -> np.ndarray:
        """Draws of RSD."""
        return self._invert_spread(relative=True)

    def _invert_spread(self, relative: bool) -> np.ndarray:
        """RStd is the length of the vector of each recall's deviation from their mean."""
        is_gold = np.where(self._counts[:, GOLD] > 0, 1, np.nan)
        correct = self._resamples[:, :, BOTH]
        wrong = self._add_prior(np.maximum(self._resamples[:, :, GOLD] - correct, 0))
        correct = self._add_prior(correct)
        drawn = is_gold * correct / (correct + wrong)
        observed = (
            is_gold * (self._counts[:, BOTH] + _PRIOR_COUNT) / (self._counts[:, GOLD] + 2 * _PRIOR_COUNT)
        )

        def get_deviations(recalls: np.ndarray) -> np.ndarray:
            return self._weigh_groups(recalls - _get_spread(recalls)[1][..., None])

        deviation, mean = _get_spread(drawn)
        spread = _average_over_option_counts(deviation / mean if relative else deviation, self._counts)
        return spread * invert_distance_test(get_deviations(observed), get_deviations(drawn))

    def _weigh_groups(self, vectors: np.ndarray) -> np.ndarray:
        """Scale each option count's vector so that its squared length counts by its number of answers."""
        return np.nan_to_num(vectors) * np.sqrt(self._counts[:, GOLD].sum(axis=-1, keepdims=True))

    def _add_prior(self, resamples: np.ndarray) -> np.ndarray:
        return resamples + self._rng.gamma(_PRIOR_COUNT, size=resamples.shape)


def _normalize(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=-1, keepdims=True)


def _get_recall_spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation and mean of recall, over the labels that are ever gold."""
    return _get_spread(counts[..., BOTH, :] / counts[..., GOLD, :])


def _get_spread(recalls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    label_count = (~np.isnan(recalls)).sum(axis=-1)
    mean = np.nansum(recalls, axis=-1) / label_count
    variance = np.nansum((recalls - mean[..., None]) ** 2, axis=-1) / label_count
    return np.where(label_count > 1, np.sqrt(variance), np.nan), mean


def _average_over_option_counts(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Labels compare only within an option count, so each count's value is weighted by its answers."""
    weights = np.where(np.isnan(values), 0, counts[..., GOLD, :].sum(axis=-1))
    return np.where(weights > 0, values * weights, 0).sum(axis=-1) / weights.sum(axis=-1)
