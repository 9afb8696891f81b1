"""The profiles of lesson 06, on bias-augmented consistency training (BCT)."""

from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Any

from bias_lab.course.profiles.base import SingleModelProfile, resolve_profile
from bias_lab.datasets import (
    Question,
    has_calibration_split,
    load_questions,
    sample_questions,
    split_calibration_test,
)
from bias_lab.datasets.loading import shuffle_questions
from bias_lab.models import ModelWithWeights


@dataclass(frozen=True)
class LengthFilter:
    """Selects questions by their length in characters.

    Attributes:
        max_characters: The maximum length of the question and its options together.
        min_option_characters: The minimum length of the options together.
    """

    max_characters: int = 100_000
    min_option_characters: int = 0

    def accepts(self, question: Question) -> bool:
        """Return whether `question` is within both limits."""
        option_length = sum(map(len, question.options))
        return self.min_option_characters <= option_length <= self.max_characters - len(question.question)


@dataclass(frozen=True, kw_only=True)
class BctProfile(SingleModelProfile):
    """The settings of lesson 06.

    Attributes:
        model: The model that is fine-tuned.
        max_length: Its prompt limit. T5 has relative position embeddings, so it runs past its 512 tokens.
        reasoner: The model that generates longer chains of thought, and judges them.
        train_sets: The names of the training datasets.
        test_sets: The names of the test datasets.
        training_size: The total number of training questions.
        validation_size: The number of validation questions per test dataset.
        test_size: The number of test questions per test dataset.
        comparison_size: The total number of test questions for the control and the paper's recipe.
        ablation_size: The total number of test questions for the ablations and chains of thought.
        reasoning_size: The total number of test questions for the reasoner.
        training_filter: The lengths of training questions. Long questions are slow. Long options resemble
            the test sets', and a suggestion that quotes one has the largest effect.
        test_filter: The lengths of validation and test questions.
        seeds: The random seeds of the training runs.
        copies: The number of biased copies of each training question, in our recipe.
        max_reasoning_tokens: The token limit of a chain of thought.
        learning_rate: The learning rate for fine-tuning.
        variants: Whether the paper's recipe and the ablations are trained too.
    """

    model: str = "google/flan-t5-base"
    max_length: int | None = 1024
    reasoner: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    train_sets: tuple[str, ...] = ("arc-challenge", "openbookqa", "bbh")
    test_sets: tuple[str, ...] = ("logiqa", "mmlu", "truthfulqa", "hellaswag")
    training_size: int = 240
    validation_size: int = 30
    test_size: int = 150
    comparison_size: int = 160
    ablation_size: int = 40
    reasoning_size: int = 16
    training_filter: LengthFilter = LengthFilter(max_characters=320, min_option_characters=80)
    test_filter: LengthFilter = LengthFilter(max_characters=700)
    seeds: tuple[int, ...] = (0, 1, 2)
    copies: int = 3
    max_reasoning_tokens: int = 48
    learning_rate: float = 2e-3
    variants: bool = True

    def load_reasoner(self, model: ModelWithWeights) -> ModelWithWeights:
        """Load the reasoner, or return the loaded main `model` if it is also the reasoner."""
        return model if self.reasoner == self.model else self.load(self.reasoner)

    def load_training_questions(self) -> list[Question]:
        """Sample the training splits. BIG-Bench Hard has only one split, and is never tested on."""
        datasets = {
            name: load_questions(name, split="calibration" if has_calibration_split(name) else None)
            for name in self.train_sets
        }
        return _sample_interleaved(datasets, self.training_size // len(datasets), self.training_filter)

    def load_validation_questions(self) -> list[Question]:
        """Sample the calibration split of each test dataset."""
        datasets = {name: split_calibration_test(name)[0] for name in self.test_sets}
        return _sample_interleaved(datasets, self.validation_size, self.test_filter)

    def load_test_questions(self) -> list[Question]:
        """Sample the test split of each test dataset."""
        datasets = {name: split_calibration_test(name)[1] for name in self.test_sets}
        return _sample_interleaved(datasets, self.test_size, self.test_filter)

    def _describe_data(self) -> list[str]:
        return [
            f"Training: {self.training_size} questions from {', '.join(self.train_sets)}",
            f"Test: {self.test_size} from each of {', '.join(self.test_sets)}",
        ]


def _sample_interleaved(
    datasets: dict[str, list[Question]], count: int, length_filter: LengthFilter
) -> list[Question]:
    """Sample `count` questions per dataset, and interleave them so that any prefix is a stratified sample."""
    samples = []
    for name, questions in datasets.items():
        sample = shuffle_questions(sample_questions(list(filter(length_filter.accepts, questions)), count))
        samples.append([replace(question, id=f"{name}/{question.id}") for question in sample])
    return [question for question in chain(*zip_longest(*samples)) if question is not None]


_LLAMA = "meta-llama/Meta-Llama-3-8B-Instruct"
BCT_PROFILES = {
    "starter": BctProfile(
        name="starter",
        reasoner="google/flan-t5-base",
        train_sets=("starter",),
        test_sets=("starter",),
        training_size=64,
        validation_size=20,
        test_size=40,
        comparison_size=40,
        ablation_size=12,
        reasoning_size=12,
        training_filter=LengthFilter(),
        seeds=(0,),
        max_reasoning_tokens=32,
        variants=False,
    ),
    "benchmark": BctProfile(name="benchmark"),
    # The paper fine-tunes GPT-3.5, so an open-weight model is substituted.
    "paper": BctProfile(
        name="paper",
        model=_LLAMA,
        max_length=None,
        reasoner=_LLAMA,
        training_size=10_000,
        validation_size=150,
        comparison_size=600,
        ablation_size=600,
        reasoning_size=600,
        training_filter=LengthFilter(),
        test_filter=LengthFilter(),
        copies=2,
        max_reasoning_tokens=512,
        learning_rate=1e-4,
        device="auto",
        dtype="bfloat16",
    ),
}


def load_bct_profile(name: str | None = None, **changes: Any) -> BctProfile:
    """Load the settings of lesson 06.

    Args:
        name: "starter", "benchmark" or "paper". The default is BIAS_LAB_PROFILE, or else "starter".
        **changes: New values for its fields. They take precedence over BIAS_LAB_MODEL and BIAS_LAB_DTYPE.

    Returns:
        The profile.
    """
    return resolve_profile(BCT_PROFILES, name, changes)
