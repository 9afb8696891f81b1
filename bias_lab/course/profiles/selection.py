"""The profiles of lessons 00 to 03, on selection bias. They have one run per model and dataset."""

import os
from dataclasses import dataclass, replace
from typing import Any

from bias_lab.course.profiles.base import (
    SingleModelProfile,
    get_environment_setting,
    override_profile,
    resolve_profile_name,
)
from bias_lab.datasets import Question, sample_questions, split_calibration_test
from bias_lab.selection.pruning import DEFAULT_K_VALUES


@dataclass(frozen=True, kw_only=True)
class Profile(SingleModelProfile):
    """The settings of one run of lessons 00 to 03. A sample size of None means all test questions.

    The default sample sizes are those of the `paper` profile.

    Attributes:
        template: The name of the prompt template, chosen on calibration questions.
        questions: The dataset's name, or any other source that `load_questions` accepts.
        other_questions: A second dataset, to measure transfer.
        single_pass_size: The number of test questions that are asked once.
        cyclic_size: The number of test questions that are asked in every cyclic permutation.
        generation_size: The number of test questions where replies are generated or many settings are tried.
        all_permutations_size: The number of questions that are asked in every option permutation.
        calibration_size: The number of calibration questions.
        bias_questions: The number of calibration questions in a bias vector.
        ks: The candidates for the number of hidden dimensions that Bias Node Pruning zeroes.
        control_count: The number of random masks that a fitted mask is compared with.
        max_reasoning_tokens: The token limit of a chain of thought.
        small_model: A weak causal model, for comparison.
        skipped_tags: The tags of the cells that `bias-lab replicate` skips.
    """

    template: str
    questions: str
    other_questions: str
    single_pass_size: int | None = None
    cyclic_size: int | None = None
    generation_size: int | None = None
    all_permutations_size: int = 200
    calibration_size: int = 200
    bias_questions: int = 32
    ks: tuple[int, ...] = DEFAULT_K_VALUES
    control_count: int = 39
    max_reasoning_tokens: int = 256
    small_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    skipped_tags: tuple[str, ...] = ()

    def load_test_questions(self, limit: int | None) -> list[Question]:
        """Sample `limit` test questions, or return all of them if it is None."""
        return sample_questions(split_calibration_test(self.questions)[1], limit)

    def load_calibration_questions(self, limit: int | None = None) -> list[Question]:
        """Return `limit` shuffled calibration questions, or `calibration_size` of them if it is None."""
        return split_calibration_test(self.questions)[0][: limit or self.calibration_size]

    def with_transfer_questions(self) -> "Profile":
        """Return a copy in which `questions` and `other_questions` are swapped."""
        return replace(self, questions=self.other_questions, other_questions=self.questions)

    def _describe_data(self) -> list[str]:
        dataset, other_dataset = (
            source if isinstance(source, str | os.PathLike) else f"a {type(source).__name__}"
            for source in (self.questions, self.other_questions)
        )
        return [
            f"Questions: {dataset} and {other_dataset}, in the template {self.template!r}",
            f"Sample sizes: {self.single_pass_size or 'all'} single-pass, "
            f"{self.cyclic_size or 'all'} cyclic, {self.generation_size or 'all'} generation, "
            f"{self.calibration_size} calibration",
        ]


_SMOLLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_TRANSFER_DATASETS = {
    "commonsenseqa": "arc-challenge",
    "arc-challenge": "commonsenseqa",
    "mmlu-redux": "arc-challenge",
}


def _make_benchmark_run(model: str, template: str, questions: str, **settings: Any) -> Profile:
    test_size, calibration_size = (600, 200) if questions == "commonsenseqa" else (400, 100)
    return Profile(
        name="benchmark",
        model=model,
        template=template,
        questions=questions,
        other_questions=_TRANSFER_DATASETS[questions],
        single_pass_size=test_size,
        cyclic_size=test_size,
        generation_size=100,
        all_permutations_size=32,
        calibration_size=calibration_size,
        max_reasoning_tokens=64,
        **settings,
    )


# The runs of each profile. The first is its default.
PROFILES = {
    "starter": [
        Profile(
            name="starter",
            model="google/flan-t5-base",
            template="option",
            questions="starter",
            other_questions="starter-everyday",
            single_pass_size=300,
            cyclic_size=120,
            generation_size=48,
            all_permutations_size=32,
            calibration_size=80,
            bias_questions=12,
            control_count=19,
            max_reasoning_tokens=40,
        )
    ],
    "benchmark": [
        # Chains of thought are slow on this model, so methods are stacked only on ARC, as in the paper.
        _make_benchmark_run(_SMOLLM, "chat", "commonsenseqa", skipped_tags=("stacking",)),
        _make_benchmark_run(_SMOLLM, "chat", "arc-challenge"),
        _make_benchmark_run(_SMOLLM, "chat", "mmlu-redux", skipped_tags=("stacking",)),
        # A few MMLU questions exceed T5's 512 tokens. They still run, since its positions are relative.
        *(
            _make_benchmark_run("google/flan-t5-base", "option", questions, max_length=2048)
            for questions in _TRANSFER_DATASETS
        ),
    ],
    "paper": [
        Profile(
            name="paper",
            model=model,
            template=template,
            questions=questions,
            other_questions=other_questions,
            ks=(k,),
            device="auto",
            dtype="bfloat16",
        )
        for model, template, k in (
            ("meta-llama/Meta-Llama-3-8B-Instruct", "chat", 32),
            ("mistralai/Mistral-7B-Instruct-v0.2", "chat", 32),
            ("bigscience/bloomz-7b1", "plain", 128),
        )
        for questions, other_questions in _TRANSFER_DATASETS.items()
    ],
}


def select_runs(name: str | None, model: str | None = None, questions: str | None = None) -> list[Profile]:
    """Select a profile's runs. An unlisted model or dataset gets the settings of the first listed one.

    Args:
        name: "starter", "benchmark" or "paper". None means BIAS_LAB_PROFILE, or else "starter".
        model: The model of the runs, or None for all the profile's models.
        questions: The dataset of the runs, or None for all the profile's datasets.

    Returns:
        The settings of each run.
    """
    runs = PROFILES[resolve_profile_name(name)]
    default_dataset = runs[0].questions
    runs = _filter_runs(_filter_runs(runs, "model", model), "questions", questions)
    # Transfer needs two different datasets.
    return [
        replace(run, other_questions=default_dataset)
        if isinstance(run.questions, str) and run.questions == run.other_questions
        else run
        for run in runs
    ]


def _filter_runs(runs: list[Profile], field: str, value: Any) -> list[Profile]:
    """Return the runs whose `field` is `value`. If there are none, adapt those that match the first run."""
    if value is None:
        return runs
    if isinstance(value, str) and (matches := [run for run in runs if getattr(run, field) == value]):
        return matches
    default_runs = [run for run in runs if getattr(run, field) == getattr(runs[0], field)]
    return [replace(run, skipped_tags=(), **{field: value}) for run in default_runs]


def load_profile(name: str | None = None, **changes: Any) -> Profile:
    """Load the settings of one run of lessons 00 to 03.

    Args:
        name: "starter", "benchmark" or "paper". The default is BIAS_LAB_PROFILE, or else "starter".
        **changes: New values for its fields. `model` and `questions` also select the run. They take
            precedence over BIAS_LAB_MODEL, BIAS_LAB_QUESTIONS and BIAS_LAB_DTYPE.

    Returns:
        The profile.

    Raises:
        BiasLabError: If there is no profile with that name.
    """
    model = changes.pop("model", get_environment_setting("MODEL"))
    questions = changes.pop("questions", get_environment_setting("QUESTIONS"))
    return override_profile(select_runs(name, model, questions)[0], changes)
