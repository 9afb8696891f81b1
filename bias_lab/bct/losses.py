"""The KL-divergence loss of consistency training."""

from collections.abc import Sequence

import torch

from bias_lab.bct.data import Pair
from bias_lab.datasets import LETTERS
from bias_lab.models.torch_backend.learner import Learner
from bias_lab.training.losses import compute_token_kl


class ConsistencyLoss:
    """KL(clean || biased): over the letters for a pair with `shares`, and else per token of its reply.

    Attributes:
        key: Identifies the loss in a stored training run.
    """

    key = "consistency-1"

    def __call__(self, learner: Learner, pairs: Sequence[Pair]) -> tuple[torch.Tensor, int]:
        """Return the summed divergence of `pairs` under `learner`, and the number of pairs."""
        losses = []
        if label_pairs := [pair for pair in pairs if pair.shares]:
            losses.append(_compute_label_kl(learner, label_pairs))
        if reply_pairs := [pair for pair in pairs if not pair.shares]:
            losses.append(_compute_reply_kl(learner, reply_pairs))
        return torch.stack(losses).sum(), len(pairs)


def _compute_label_kl(learner: Learner, pairs: Sequence[Pair]) -> torch.Tensor:
    """The letters are not renormalised, so probability mass on any other first token adds to the loss."""
    output = learner.read([(pair.biased, pair.reply) for pair in pairs])
    losses = []
    for index, pair in enumerate(pairs):
        separator = " " if pair.reply.startswith(" ") else ""  # "A" and " A" are different tokens
        labels = [separator + letter for letter in LETTERS[: len(pair.shares)]]
        first_token_row = int((output.owners < index).sum())
        logprobs = output.logprobs[first_token_row, learner.first_tokens(pair.biased, labels)]
        losses.append(torch.nn.functional.kl_div(logprobs, logprobs.new_tensor(pair.shares), reduction="sum"))
    return torch.stack(losses).sum()


def _compute_reply_kl(learner: Learner, pairs: Sequence[Pair]) -> torch.Tensor:
    """Sum over the pairs each reply's mean divergence per token from the original model."""
    with learner.without_adapter(), torch.no_grad():
        clean = learner.read([(pair.clean, pair.reply) for pair in pairs])
    biased = learner.read([(pair.biased, pair.reply) for pair in pairs])
    reply_lengths = biased.owners.bincount()[biased.owners]
    return (compute_token_kl(clean.logprobs, biased.logprobs) / reply_lengths).sum()
