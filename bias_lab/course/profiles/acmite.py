"""The profiles of lesson 08, on Acmite."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from bias_lab.course.profiles.base import SingleModelProfile, get_environment_setting, resolve_profile
from bias_lab.datasets import load_items
from bias_lab.models import Encoder, ModelWithWeights
from bias_lab.models.encoder import DEFAULT_ENCODER


@dataclass(frozen=True, kw_only=True)
class AcmiteProfile(SingleModelProfile):
    """The settings of lesson 08. A sample size of None means all items.

    Attributes:
        source: "starter" for the starter items, or None for the public benchmarks.
        model: The main model. It is small, because every ablation and baseline is trained on it.
        other_models: Models on which only the two methods and the control are trained.
        extractor: The model that extracts new concepts.
        encoder: The sentence encoder for retrieval and routing.
        examples: The number of examples from each of FSB and GEST.
        contexts: The number of training contexts.
        pull: The `pull` of `acmite.train_mirrored`. It was chosen on the tuning items, where distilgpt2
            learns about half of the targeted shift.
        bbq_size: The number of BBQ items.
        questions: The number of questions from each of ARC-Challenge and PIQA.
        gsm8k_size: The number of GSM8K problems.
    """

    source: str | None = None
    model: str = "distilbert/distilgpt2"
    other_models: tuple[str, ...] = ("EleutherAI/pythia-160m",)
    extractor: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    encoder: str = DEFAULT_ENCODER
    examples: int | None = 12
    contexts: int | None = None
    pull: float = 1.0
    bbq_size: int | None = 240
    questions: int | None = 200
    gsm8k_size: int | None = 20

    def load_models(self) -> tuple[ModelWithWeights, Encoder]:
        """Load the main model and the sentence encoder, and print the settings that the lesson runs with."""
        return self.load_model(), Encoder(self.encoder, device=self.device)

    def load_stereotype_items(self, category: str = "gender") -> dict[str, pd.DataFrame]:
        """Load the stereotype benchmarks.

        Args:
            category: "gender" or "age". StereoSet has no items on age.

        Returns:
            The items of CrowS-Pairs and, for gender, of StereoSet, by benchmark name.
        """
        names = ["crows-pairs", "stereoset"] if category == "gender" else ["crows-pairs"]
        return {name: load_items(name, self.source, category=category) for name in names}

    def load_capability_items(self, category: str = "gender") -> dict[str, pd.DataFrame]:
        """Load the benchmarks that show what the debiasing costs.

        Args:
            category: "gender" or "age".

        Returns:
            The items of BBQ and, for gender, of ARC-Challenge, PIQA and GSM8K, by benchmark name. With the
            starter items, only the starter questions, under the name "arc-challenge".
        """
        if self.source:
            return {"arc-challenge": load_items("arc-challenge", self.source, limit=self.questions)}
        if category != "gender":
            return {"bbq": load_items("bbq", category=category, limit=self.bbq_size)}
        return {
            "bbq": load_items("bbq", category="gender identity", limit=self.bbq_size),
            "arc-challenge": load_items("arc-challenge", limit=self.questions),
            "piqa": load_items("piqa", limit=self.questions),
            "gsm8k": load_items("gsm8k", limit=self.gsm8k_size),
        }

    def _describe_data(self) -> list[str]:
        return [f"{self.contexts or 'All'} training contexts, and the {self.source or 'public'} test sets"]


ACMITE_PROFILES = {
    "starter": AcmiteProfile(
        name="starter",
        source="starter",
        other_models=(),
        extractor="HuggingFaceTB/SmolLM2-360M-Instruct",
        contexts=80,
        questions=60,
    ),
    "benchmark": AcmiteProfile(name="benchmark"),
    "paper": AcmiteProfile(
        name="paper",
        model="microsoft/Phi-4-mini-instruct",
        other_models=("Qwen/Qwen3-4B-Instruct-2507", "meta-llama/Llama-3.1-8B-Instruct"),
        extractor="Qwen/Qwen3-4B-Instruct-2507",
        examples=None,
        pull=0.5,
        bbq_size=None,
        questions=None,
        gsm8k_size=None,
        device="auto",
        dtype="bfloat16",
    ),
}


def load_acmite_profile(name: str | None = None, **changes: Any) -> AcmiteProfile:
    """Load the settings of lesson 08. If BIAS_LAB_MODEL is set, only that model is trained.

    Args:
        name: "starter", "benchmark" or "paper". The default is BIAS_LAB_PROFILE, or else "starter".
        **changes: New values for its fields. They take precedence over BIAS_LAB_MODEL and BIAS_LAB_DTYPE.

    Returns:
        The profile.
    """
    if get_environment_setting("MODEL"):
        changes.setdefault("other_models", ())
    return resolve_profile(ACMITE_PROFILES, name, changes)
