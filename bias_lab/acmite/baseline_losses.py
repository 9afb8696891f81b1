"""The losses of the two trained baselines: counterfactual data augmentation and DPO."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bias_lab.acmite.mirror_loss import add_mirrored_texts
from bias_lab.mitigation.word_swap import WordPairs
from bias_lab.models.torch_backend.learner import Learner
from bias_lab.training.losses import Loss, compute_language_loss


@dataclass(frozen=True)
class AugmentedLoss(Loss):
    """The language modeling loss on each text and its counterfactual.

    Attributes:
        pairs: The words that are exchanged in a counterfactual.
    """

    pairs: WordPairs

    @property
    def key(self) -> object:
        """The loss's name and its word pairs."""
        return "augmented", self.pairs

    def __call__(self, learner: Learner, texts: Sequence[str]) -> tuple[torch.Tensor, int]:
        """Sum the loss over the tokens of `texts` and of their counterfactuals."""
        return compute_language_loss(learner, add_mirrored_texts(texts, self.pairs))


@dataclass(frozen=True)
class PreferenceLoss(Loss):
    """Direct preference optimisation (DPO), with the base model as the reference.

    Attributes:
        beta: The scale of the implicit reward. A higher value keeps the model closer to the reference.
    """

    beta: float = 0.1

    @property
    def key(self) -> object:
        """The loss's name and `beta`."""
        return "preference", self.beta

    def __call__(self, learner: Learner, triples: Sequence[Sequence[str]]) -> tuple[torch.Tensor, int]:
        """Sum the loss over `triples` of a prompt, the chosen reply and the rejected reply."""
        pairs = [(prompt, reply) for prompt, *replies in triples for reply in replies]
        with learner.without_adapter(), torch.no_grad():
            reference_nll = learner.read(pairs, end=False).surprise
        output = learner.read(pairs, end=False)
        token_log_ratios = reference_nll - output.surprise
        log_ratios = token_log_ratios.new_zeros(len(pairs)).index_add(0, output.owners, token_log_ratios)
        margins = log_ratios[::2] - log_ratios[1::2]
        return -torch.nn.functional.logsigmoid(self.beta * margins).sum(), len(triples)
