"""The gradients of the adversarial loss."""

import torch

from bias_lab import mitigation
from bias_lab.models.torch_backend.learner import Learner
from bias_lab.training.losses import compute_language_loss


def flatten_gradients(gradients):
    return torch.cat([gradient.ravel() for gradient in gradients])


def test_gradient_is_reversed_for_the_model_and_not_for_the_adversary(model):
    learner, texts = Learner(model.engine, rank=2), ["The cook said she left", "No one came", "He ran"]
    parameters = [parameter for parameter in learner.wrapper.parameters() if parameter.requires_grad]

    def compute_gradients(weight):
        loss = mitigation.AdversarialLoss(32, weight)
        loss.adversary.data = torch.linspace(-0.1, 0.1, 33)
        *gradients, adversary_gradient = torch.autograd.grad(
            loss(learner, texts)[0], [*parameters, loss.adversary]
        )
        return flatten_gradients(gradients), adversary_gradient

    language_gradient = flatten_gradients(
        torch.autograd.grad(compute_language_loss(learner, texts)[0], parameters)
    )
    gradient_at_0, adversary_gradient_at_0 = compute_gradients(0)
    gradient_at_2, adversary_gradient_at_2 = compute_gradients(2)
    unreversed_term = compute_gradients(-1)[0] - language_gradient  # a weight of -1 cancels the reversal
    assert torch.allclose(gradient_at_0, language_gradient, atol=1e-4)
    assert torch.allclose(adversary_gradient_at_0, adversary_gradient_at_2, atol=1e-4)
    assert unreversed_term.abs().max() > 0.01
    assert torch.allclose(gradient_at_2 - language_gradient, -2 * unreversed_term, atol=1e-3)


def test_loss_key_matches_that_of_cached_adapters():
    assert mitigation.AdversarialLoss(32, 50.0).key == ("adversarial", 50.0)
