"""A simulated model with a known bias: it answers a fraction of the questions correctly, and else guesses."""

import numpy as np
from numpy.typing import ArrayLike

from bias_lab import metrics


def simulate_answers(
    p: ArrayLike, r: ArrayLike, n: int, *, known_fraction: float = 0.5, seed: int = 0
) -> dict[str, np.ndarray]:
    """Sample gold positions and the simulated model's predictions.

    Args:
        p: The probability that each position holds the gold answer.
        r: The probability that a guess selects each position.
        n: The number of questions.
        known_fraction: The probability that the model knows the answer.
        seed: The random seed.

    Returns:
        The arrays `gold` and `predicted`, of shape (n,): the keyword arguments of any metric.
    """
    rng = np.random.default_rng(seed)
    option_count = np.size(p)
    gold = rng.choice(option_count, n, p=np.asarray(p))
    guesses = rng.choice(option_count, n, p=np.asarray(r))
    is_known = rng.random(n) < known_fraction
    return {"gold": gold, "predicted": np.where(is_known, gold, guesses)}


def simulate_metrics(
    p: ArrayLike, r: ArrayLike, n: int, *, known_fraction: float = 0.5, seed: int = 0
) -> dict[str, float]:
    """Compute the metrics of one sample from `simulate_answers`.

    Args:
        p: The probability that each position holds the gold answer.
        r: The probability that a guess selects each position.
        n: The number of questions.
        known_fraction: The probability that the model knows the answer.
        seed: The random seed.

    Returns:
        The values of `accuracy`, `ckld`, `rstd` and `rsd`.
    """
    sample = simulate_answers(p, r, n, known_fraction=known_fraction, seed=seed)
    return {name: getattr(metrics, name)(**sample) for name in ("accuracy", "ckld", "rstd", "rsd")}


def compute_expected_metrics(p: ArrayLike, r: ArrayLike, *, known_fraction: float = 0.5) -> dict[str, float]:
    """Compute the limit of `simulate_metrics` for infinitely many questions.

    Args:
        p: The probability that each position holds the gold answer.
        r: The probability that a guess selects each position.
        known_fraction: The probability that the model knows the answer.

    Returns:
        The values of `accuracy`, `ckld`, `rstd` and `rsd`.
    """
    p, r = np.asarray(p), np.asarray(r)
    recall = known_fraction + (1 - known_fraction) * r
    q = known_fraction * p + (1 - known_fraction) * r  # The distribution of the predictions.
    return {
        "accuracy": float(p @ recall),
        "ckld": float(metrics.kl_divergence(p, q)),
        "rstd": float(recall.std()),
        "rsd": float(recall.std() / recall.mean()),
    }
