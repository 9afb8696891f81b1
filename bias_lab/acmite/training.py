"""Training of Acmite's adapters and its baselines. With equal `epochs`, all train on as many examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bias_lab.acmite.baseline_losses import AugmentedLoss, PreferenceLoss
from bias_lab.acmite.data import TrainingSet
from bias_lab.acmite.losses import AcmiteLoss
from bias_lab.acmite.mirror_loss import MirrorLoss
from bias_lab.errors import BiasLabError
from bias_lab.models import ModelWithWeights
from bias_lab.seeds import rng_for
from bias_lab.training import trainer
from bias_lab.training.losses import Loss

EPOCHS = 4
BATCH_SIZE = 8


def train(
    model: ModelWithWeights,
    data: TrainingSet,
    *,
    language: float = 1,
    information: float | Sequence[float] = (1, 1, 1, 3),
    direction: float = 1,
    **settings: Any,
) -> ModelWithWeights:
    """Train an adapter with our reconstruction of Acmite's loss. A weight of 0 drops its term.

    Args:
        model: The base model, which is not modified.
        data: The result of `training_set`.
        language: The weight of the language modeling term.
        information: The weight of the mutual information term, or one weight for each epoch.
        direction: The weight of the direction term.
        **settings: Passed to `bias_lab.train`. The defaults are 4 epochs, batches of 8 and a learning rate
            of 3e-4.

    Returns:
        The model with the new adapter.
    """
    loss = AcmiteLoss(language, tuple(np.atleast_1d(information).tolist()), direction)
    return trainer.train(model, data.cases(), loss=loss, **_build_defaults(3e-4) | settings)


def train_mirrored(
    model: ModelWithWeights, data: TrainingSet, *, pull: float = 0.5, **settings: Any
) -> ModelWithWeights:
    """Train an adapter with our variant, which aligns the predictions for a text and its counterfactual.

    Args:
        model: A causal base model, which is not modified.
        data: The result of `training_set`.
        pull: How far the target is interpolated towards the counterfactual's prediction, from 0 to 1. At 0.5
            the targets are symmetric; a higher value compensates for underfitting.
        **settings: As in `train`, with a default learning rate of 2e-3.

    Returns:
        The model with the new adapter.
    """
    if model.kind != "causal":
        raise BiasLabError(f"Mirrored Acmite needs a causal model, got the {model.kind} model {model.name}.")
    if not 0 <= pull <= 1:
        raise BiasLabError(f"pull must be between 0 and 1, got {pull}.")
    if not data.pairs:
        raise BiasLabError("data.pairs must hold at least one pair of words, got none.")
    loss = MirrorLoss(data.pairs, pull)
    return _train_with_budget(model, data, data.texts(), loss, **_build_defaults(2e-3) | settings)


def train_augmented(model: ModelWithWeights, data: TrainingSet, **settings: Any) -> ModelWithWeights:
    """Train the counterfactual data augmentation baseline.

    Args:
        model: The base model, which is not modified.
        data: The result of `training_set`.
        **settings: As in `train`.

    Returns:
        The model with the new adapter.
    """
    loss = AugmentedLoss(data.pairs)
    return _train_with_budget(model, data, data.texts(), loss, **_build_defaults(3e-4) | settings)


def train_preferred(model: ModelWithWeights, data: TrainingSet, **settings: Any) -> ModelWithWeights:
    """Train a baseline like BiasDPO: direct preference optimisation on `data.preferences()`.

    Args:
        model: The base model, which is not modified.
        data: The result of `training_set`.
        **settings: As in `train`, with a default learning rate of 1e-4.

    Returns:
        The model with the new adapter.
    """
    loss = PreferenceLoss()
    return _train_with_budget(model, data, data.preferences(), loss, **_build_defaults(1e-4) | settings)


def _build_defaults(learning_rate: float) -> dict[str, Any]:
    return {
        "epochs": EPOCHS,
        "batch_size": BATCH_SIZE,
        "learning_rate": learning_rate,
        "size_of": _get_length,
    }


def _get_length(example: str | Sequence[Any]) -> int:
    """Return the number of characters in `example`, without those of a case's concepts."""
    parts = [example] if isinstance(example, str) else example
    return sum(len(part) for part in parts if isinstance(part, str))


def _train_with_budget(
    model: ModelWithWeights,
    data: TrainingSet,
    examples: Sequence[Any],
    loss: Loss,
    epochs: int,
    **settings: Any,
) -> ModelWithWeights:
    """Repeat or subsample `examples` to the number that `train` sees in `epochs`, and train on them once."""
    if epochs < 1:
        raise BiasLabError(f"epochs must be >= 1, got {epochs}.")
    permutation = rng_for(settings.get("seed", 0), "budget").permutation(len(examples))
    indices = np.resize(permutation, epochs * len(data.cases())).tolist()
    return trainer.train(model, [examples[index] for index in indices], loss=loss, **settings)
