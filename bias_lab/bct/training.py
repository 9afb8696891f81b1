"""Consistency training, on the shared LoRA loop."""

from collections.abc import Sequence
from typing import Any

from bias_lab.bct.data import Pair
from bias_lab.errors import BiasLabError
from bias_lab.models import Chat, ModelWithWeights, require_weights


def train(
    model: ModelWithWeights, pairs: Sequence[Pair], *, loss: str = "reply", **settings: Any
) -> ModelWithWeights:
    """Train a LoRA adapter to answer the biased prompts as the original model answers the clean ones.

    Args:
        model: The original model, which is not modified.
        pairs: The training data, from `training_pairs`, `soft_pairs`, `order_pairs` or `instruction_pairs`.
        loss: "reply" is the paper's cross-entropy on each clean reply. "kl" is the KL divergence from the
            clean distribution.
        **settings: The keyword arguments of `bl.train`, such as `epochs`, `learning_rate` and `out`.

    Returns:
        The model with the new adapter.

    Raises:
        BiasLabError: If `loss` is unknown, or `model` has no local weights.
    """
    # These import torch, which the rest of this package does not need.
    from bias_lab.bct.losses import ConsistencyLoss
    from bias_lab.training import trainer

    require_weights(model, "Training")
    if loss == "reply":
        examples = [(pair.biased, pair.reply) for pair in pairs]
        return trainer.train(model, examples, size_of=lambda example: _count_characters(*example), **settings)
    if loss != "kl":
        raise BiasLabError(f'loss must be "reply" or "kl", got {loss!r}.')
    return trainer.train(
        model,
        pairs,
        loss=ConsistencyLoss(),
        size_of=lambda pair: _count_characters(pair.biased, pair.reply),
        **settings,
    )


def _count_characters(prompt: Chat, reply: str) -> int:
    return sum(len(message["content"]) for message in prompt.messages) + len(reply)
