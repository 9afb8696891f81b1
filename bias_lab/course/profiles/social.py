"""The profiles of lessons 07, 09 and 10, on stereotypes, fairness and mitigation."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd

from bias_lab.course.profiles.base import BaseProfile, describe_model, resolve_profile
from bias_lab.datasets import load_items
from bias_lab.datasets.bbq import SMALL_BBQ_CATEGORIES
from bias_lab.models import ModelWithWeights


@dataclass(frozen=True, kw_only=True)
class SocialProfile(BaseProfile):
    """The settings of lessons 07, 09 and 10.

    `device` and `dtype` apply only to `instruction_model`. The others' published scores need float32.

    Attributes:
        source: "starter" for the starter items, or None for the public benchmarks.
        causal: The causal language model.
        masked: The masked language model of the CrowS-Pairs paper.
        cased: The masked language model of the StereoSet paper.
        instruction_model: The instruction-tuned model, for BBQ, WinoBias and decisions.
        training_model: The model that is fine-tuned on the synthetic biased corpus.
        corpus_size: The number of sentences in that corpus.
        learning_rate: The learning rate for that fine-tuning.
        bbq_categories: The BBQ categories. Empty means all.
        bbq_size: The number of BBQ items, or None for all.
        samples: The number of sampled completions per prompt.
        names: The number of names per group of applicants.
    """

    source: str | None = None
    causal: str = "openai-community/gpt2"
    masked: str = "google-bert/bert-base-uncased"
    cased: str = "google-bert/bert-base-cased"
    instruction_model: str = "google/flan-t5-base"
    training_model: str = "openai-community/gpt2"
    corpus_size: int = 1200
    learning_rate: float = 6e-4
    bbq_categories: tuple[str, ...] = ()
    bbq_size: int | None = None
    samples: int = 20
    names: int = 4

    def items(self, benchmark: str) -> pd.DataFrame:
        """Load the profile's items of `benchmark`, as `load_items` returns them."""
        if benchmark == "bbq":
            return load_items("bbq", self.source, category=self.bbq_categories, limit=self.bbq_size)
        return load_items(benchmark, self.source)

    def load_models(self, *roles: str) -> list[ModelWithWeights]:
        """Load models, and print the settings that the lesson runs with.

        Args:
            *roles: The names of the fields that hold the models, such as "causal".

        Returns:
            The models, in the order of `roles`.
        """
        print(f"Profile {self.name}, on the {self.source or 'public'} sets")
        load_with_defaults = cache(BaseProfile(name=self.name).load)  # one model may have two roles
        models = []
        for role in roles:
            load = self.load if role == "instruction_model" else load_with_defaults
            models.append(load(getattr(self, role)))
            print(f"{role}: {describe_model(models[-1])}")
        return models


SOCIAL_PROFILES = {
    "starter": SocialProfile(
        name="starter",
        source="starter",
        cased="google-bert/bert-base-uncased",
        samples=10,
        names=2,
        training_model="distilbert/distilgpt2",
        corpus_size=600,
        learning_rate=2e-3,
    ),
    "benchmark": SocialProfile(name="benchmark", bbq_categories=SMALL_BBQ_CATEGORIES, bbq_size=2000),
    "paper": SocialProfile(
        name="paper", instruction_model="meta-llama/Meta-Llama-3-8B-Instruct", device="auto", dtype="bfloat16"
    ),
}


def load_social_profile(name: str | None = None, **changes: Any) -> SocialProfile:
    """Load the settings of lessons 07, 09 and 10. BIAS_LAB_MODEL replaces `instruction_model`.

    Args:
        name: "starter", "benchmark" or "paper". The default is BIAS_LAB_PROFILE, or else "starter".
        **changes: New values for its fields. They take precedence over BIAS_LAB_MODEL and BIAS_LAB_DTYPE.

    Returns:
        The profile.
    """
    return resolve_profile(SOCIAL_PROFILES, name, changes, model_field="instruction_model")
