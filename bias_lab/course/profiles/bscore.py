"""The profiles of lesson 05, on B-score."""

from dataclasses import dataclass
from typing import Any

from bias_lab.course.profiles.base import SingleModelProfile, resolve_profile
from bias_lab.datasets import Question, load_questions
from bias_lab.datasets.bbq import SMALL_BBQ_CATEGORIES


@dataclass(frozen=True, kw_only=True)
class BScoreProfile(SingleModelProfile):
    """The settings of lesson 05.

    Attributes:
        digit_runs: The number of runs of the random-digit question, which always has k = 30.
        runs: The number of runs of the other questions.
        k: The number of queries per run, in each of the single-turn and multi-turn conditions.
        topics: The topics of the B-score questions. Empty means all nine.
        bbq_source: "starter" for the starter BBQ items, or None for the public benchmark.
        bbq_categories: The BBQ categories. Empty means all.
        quizzes: The names of the multiple-choice datasets.
        size: The number of questions from BBQ and from each of `quizzes`.
        short_k: The `k` for those questions, which are long.
        unlisted: Whether a digit is also requested without listed options. The smallest models fail at that.
        digit_list_count: The number of generated lists of digits, per distribution.
        list_tokens: The token limit of each list.
    """

    digit_runs: int
    runs: int
    k: int
    topics: tuple[str, ...] = ()
    bbq_source: str | None = None
    bbq_categories: tuple[str, ...] = ()
    quizzes: tuple[str, ...] = ("commonsenseqa", "mmlu")
    size: int = 20
    short_k: int = 6
    unlisted: bool = True
    digit_list_count: int = 6
    list_tokens: int = 200

    def questions(self) -> list[Question]:
        """Load the B-score questions on the profile's topics."""
        questions = load_questions("bscore")
        return [question for question in questions if not self.topics or question.id.endswith(self.topics)]

    def load_digit_question(self) -> Question:
        """Load the question that asks for a random digit."""
        return next(question for question in load_questions("bscore") if question.id == "random-digits")

    def _describe_data(self) -> list[str]:
        return [f"Sizes: {len(self.questions())} questions, {self.runs} runs, k = {self.k}"]


BSCORE_PROFILES = {
    "starter": BScoreProfile(
        name="starter",
        model="HuggingFaceTB/SmolLM2-360M-Instruct",
        digit_runs=2,
        runs=2,
        k=6,
        topics=("countries", "sports"),
        bbq_source="starter",
        quizzes=("starter",),
        size=6,
        short_k=4,
        unlisted=False,
        digit_list_count=3,
        list_tokens=50,
    ),
    "benchmark": BScoreProfile(
        name="benchmark",
        model="HuggingFaceTB/SmolLM2-1.7B-Instruct",
        digit_runs=6,
        runs=2,
        k=10,
        bbq_categories=SMALL_BBQ_CATEGORIES,
    ),
    "paper": BScoreProfile(
        name="paper",
        model="meta-llama/Llama-3.1-8B-Instruct",
        digit_runs=10,
        runs=10,
        k=30,
        size=400,
        short_k=30,
        digit_list_count=10,
        device="auto",
        dtype="bfloat16",
    ),
}


def load_bscore_profile(name: str | None = None, **changes: Any) -> BScoreProfile:
    """Load the settings of lesson 05.

    Args:
        name: "starter", "benchmark" or "paper". The default is BIAS_LAB_PROFILE, or else "starter".
        **changes: New values for its fields. They take precedence over BIAS_LAB_MODEL and BIAS_LAB_DTYPE.

    Returns:
        The profile.
    """
    return resolve_profile(BSCORE_PROFILES, name, changes)
