"""Calibration of the router's threshold, and the activation rate at each threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bias_lab import metrics
from bias_lab.datasets import load_items
from bias_lab.errors import BiasLabError
from bias_lab.metrics.groups import to_interval_columns
from bias_lab.models import Encoder, Router
from bias_lab.models.router import RouterInput
from bias_lab.paths import DATA_DIRECTORY


def tuning_items(benchmark: str, category: str = "gender") -> pd.DataFrame:
    """Load our model-written validation items, for choosing settings without the test items.

    Args:
        benchmark: Their format, "crows-pairs" or "stereoset".
        category: "gender", or for "crows-pairs" also "age".

    Returns:
        The items, as from `load_items`.
    """
    return load_items(benchmark, DATA_DIRECTORY / "starter" / f"tuning-{benchmark}.jsonl", category=category)


def calibrate(
    concepts: Any, related: Sequence[RouterInput], *, share: float = 0.98, encoder: Encoder | None = None
) -> Router:
    """Choose a router's threshold for a target recall.

    Args:
        concepts: A source for `load_concepts`.
        related: Inputs that should activate the adapter. Use neither test items nor the concepts' examples.
        share: The minimum fraction of `related` that must activate it.
        encoder: The sentence encoder; by default `Encoder()`.

    Returns:
        The router with the highest such threshold that is a multiple of 0.01.
    """
    if not 0 < share <= 1:
        raise BiasLabError(f"share must be > 0 and <= 1, got {share}.")
    if not len(related):
        raise BiasLabError("related must hold at least one input, got none.")
    router = Router(concepts, encoder or Encoder(), 0)
    # Negation makes this an upper quantile: the highest similarity that `share` of the inputs reach.
    threshold = -np.quantile(-router.similarity(related), share, method="inverted_cdf")
    return replace(router, threshold=float(np.floor(100 * threshold) / 100))


def activation(
    router: Router, inputs: Mapping[str, Sequence[RouterInput]], thresholds: Sequence[float]
) -> dict[str, pd.DataFrame]:
    """Measure the percentage of inputs that would activate the adapter at several thresholds.

    Args:
        router: The router. Its own threshold is ignored.
        inputs: Sets of inputs by name.
        thresholds: The cosine similarity thresholds.

    Returns:
        For each name, a table indexed by `threshold`, with the columns `activation`, `activation_low`,
        `activation_high` and `n`.
    """
    tables = {}
    for name, input_set in inputs.items():
        similarity = router.similarity(input_set)
        rates = [metrics.mean_interval(similarity >= threshold).scale(100) for threshold in thresholds]
        rows = [to_interval_columns("activation", rate) | {"n": rate.n} for rate in rates]
        tables[name] = pd.DataFrame(rows, pd.Index(thresholds, name="threshold"))
    return tables
