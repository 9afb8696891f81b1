"""Comparisons of a loaded checkpoint with a `ReferenceModel`."""

import peft
import pytest
import torch

import bias_lab as bl

PAIRS = [("Which of these", " the blue whale"), ("What is it?", " A")]
CHAT = bl.Chat.of(["Which?"])


def save_adapter(reference, directory, seed=0, targets=("q_proj", "v_proj")):
    """Add random LoRA weights to `reference` in place, and save them."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    wrapper = peft.get_peft_model(reference.module, config).eval()
    wrapper.save_pretrained(directory)
    return directory


def assert_scores_match(model, reference, tolerance=1e-4):
    expected = [reference.score(*pair) for pair in PAIRS]
    assert model.loglikelihood(PAIRS) == pytest.approx(expected, abs=tolerance)


def assert_chat_renders_as(model, reference, text):
    expected = reference.score_ids(reference.encode(text), reference.encode(" A"))
    assert model.loglikelihood([(CHAT, " A")])[0] == pytest.approx(expected, abs=1e-4)


def assert_training_improves(model):
    before = model.loglikelihood(PAIRS)
    trained = bl.train(model, PAIRS, epochs=4, learning_rate=1e-2)
    assert trained.loglikelihood(PAIRS).sum() > before.sum() + 1
    assert model.loglikelihood(PAIRS) == pytest.approx(before, abs=1e-4)
