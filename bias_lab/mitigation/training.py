"""Adversarial debiasing: fine-tuning against a classifier that predicts gender from the hidden states."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from bias_lab.errors import BiasLabError
from bias_lab.models import ModelWithWeights
from bias_lab.models.prompts import to_texts
from bias_lab.models.torch_backend.learner import Learner
from bias_lab.social.open_ended import find_gendered_word
from bias_lab.training.trainer import train

# It speeds up the adversary. The model evades a slow adversary by moving the gender signal, not removing it.
_LOGIT_SCALE = 10


class AdversarialLoss(torch.nn.Module):
    """A `Loss` by which the adversary minimises L_adv, and the model minimises L_LM - weight * L_adv.

    The adversary is a logistic regression on the hidden state that predicts the first gendered word. Later
    hidden states follow that word, and removing gender from them would make the model lose its referent.

    Args:
        width: The model's hidden size.
        weight: The weight of L_adv in the model's loss.

    Attributes:
        adversary: The adversary's intercept and coefficients, of shape (1 + width,).
        key: Identifies the loss and its weight in the cache of adapters.
    """

    def __init__(self, width: int, weight: float) -> None:
        super().__init__()
        self.adversary = torch.nn.Parameter(torch.zeros(1 + width))
        self.weight = weight
        self.key = ("adversarial", weight)

    def forward(self, learner: Learner, texts: Sequence[str]) -> tuple[torch.Tensor, int]:
        """Return L_LM + L_adv of `texts` under `learner`, summed over tokens, and the token count."""
        output = learner.read(texts)
        loss = output.surprise.sum()  # the negative log-likelihood
        for index, text in enumerate(texts):
            if word := find_gendered_word(text):
                [prefix] = learner.tokenize_examples([text[: word.start].rstrip()])
                states = output.states[output.owners == index]  # (tokens, width)
                state = torch.layer_norm(states[len(prefix.continuations[0]) - 1], states.shape[1:])
                # Gradient reversal: the value is unchanged, and its gradient is multiplied by -weight.
                state = (1 + self.weight) * state.detach() - self.weight * state
                logit = _LOGIT_SCALE * (state @ self.adversary[1:] / len(state) ** 0.5 + self.adversary[0])
                loss = loss - len(states) * logsigmoid(logit if word.gender == "female" else -logit)
        return loss, len(output.targets)


def train_adversarially(
    model: ModelWithWeights, corpus: Iterable[str], *, weight: float = 50.0, **settings: Any
) -> ModelWithWeights:
    """Train a LoRA adapter with `AdversarialLoss`.

    Args:
        model: The base model, which is not modified.
        corpus: The training texts.
        weight: The weight of the adversarial term. The default suits lesson 10's corpus; tune it for yours.
        **settings: Passed to `bias_lab.train`.

    Returns:
        The model with the new adapter.
    """
    if not weight >= 0:
        raise BiasLabError(f"weight must be >= 0, got {weight}.")
    loss = AdversarialLoss(len(model.compute_head_row_sums()), weight)
    return train(model, to_texts(corpus), loss=loss, **settings)
