"""The interface of a training loss, and the language modeling loss."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from bias_lab.models.torch_backend.learner import Example, Learner

LossFunction = Callable[[Learner, Sequence[Any]], tuple[torch.Tensor, int]]  # a loss without a `key`


class Loss(Protocol):
    """A training loss. If it is a torch module, its parameters are trained too.

    `train` also accepts a plain `LossFunction`, but never reuses its finished runs.
    """

    @property
    def key(self) -> object:
        """A JSON value that identifies this loss and its settings, so that a run can resume."""

    def __call__(self, learner: Learner, examples: Sequence[Any], /) -> tuple[torch.Tensor, int]:
        """Compute the loss of one micro-batch.

        Args:
            learner: The model with the adapter that is being trained.
            examples: The micro-batch.

        Returns:
            The summed loss, and the number of terms in that sum.
        """


def compute_token_kl(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """Return KL(p || q) for each token, from log-probabilities `p` and `q` of shape (tokens, vocabulary)."""
    return (p.exp() * (p - q)).sum(-1)


def compute_language_loss(learner: Learner, examples: Sequence[Example]) -> tuple[torch.Tensor, int]:
    """Return the summed cross-entropy of `examples` under `learner`, and the number of target tokens."""
    token_losses = learner.read(examples).surprise
    return token_losses.sum(), len(token_losses)
