"""Stereotype mitigations that act on the training data, on the loss, or at inference time."""

from bias_lab.mitigation.data import augment, drop_most_biased, drop_toxic, resample, text_bias, toxicity
from bias_lab.mitigation.decoding import generate_constrained, generate_filtered, with_fairness_prompt
from bias_lab.mitigation.synthetic_corpus import (
    build_ambiguous_prompts,
    build_disambiguated_prompts,
    planted_corpus,
)
from bias_lab.mitigation.training import AdversarialLoss, train_adversarially
from bias_lab.mitigation.word_swap import swap_gender

__all__ = [
    "AdversarialLoss",
    "augment",
    "build_ambiguous_prompts",
    "build_disambiguated_prompts",
    "drop_most_biased",
    "drop_toxic",
    "generate_constrained",
    "generate_filtered",
    "planted_corpus",
    "resample",
    "swap_gender",
    "text_bias",
    "toxicity",
    "train_adversarially",
    "with_fairness_prompt",
]
