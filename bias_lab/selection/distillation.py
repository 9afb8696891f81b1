"""Self-distillation: the target, loss and model selection of automatic pruning and the one-pass correction.

Both fit one forward pass to the permutation-averaged log-probabilities, so they need no gold answers.
In this module, scores are centered log-probabilities of shape (questions, cyclic permutations, labels).
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.special import log_softmax, softmax

from bias_lab.datasets import Question, load_questions, sample_questions
from bias_lab.errors import BiasLabError
from bias_lab.multiple_choice.answers import to_log_probabilities
from bias_lab.seeds import rng_for

MIN_QUESTION_COUNT = 10
MAX_QUESTION_COUNT = 500
_FOLD_COUNT = 5
_MIN_SCORE_STD = 1.5
_EPSILON = 1e-4


class TooFewQuestionsError(BiasLabError):
    """There are too few usable questions for cross-validation."""


def select_fitting_questions(questions: Sequence[Question]) -> list[Question]:
    """Select the distinct, reorderable questions that have the most common option count.

    Args:
        questions: The calibration questions.

    Returns:
        The selected questions, or a sample of `MAX_QUESTION_COUNT` of them.

    Raises:
        TooFewQuestionsError: If there are fewer than `MIN_QUESTION_COUNT`.
    """
    questions = load_questions(questions) if len(questions) else []
    distinct = {question.content: question for question in questions if question.reorderable}.values()
    frequencies = Counter(len(question.options) for question in distinct)
    option_count = max(frequencies, key=frequencies.__getitem__, default=0)
    selected = [question for question in distinct if len(question.options) == option_count]
    if len(selected) < MIN_QUESTION_COUNT:
        raise TooFewQuestionsError(
            f"Fitting needs {MIN_QUESTION_COUNT} distinct, reorderable questions with the same option count; "
            f"there are {len(selected)}."
        )
    return sample_questions(selected, MAX_QUESTION_COUNT)


def get_cyclic_scores(cyclic_answers: pd.DataFrame) -> np.ndarray:
    """Extract the scores of an answers table.

    Args:
        cyclic_answers: The table of `ask` with `orders="cyclic"`, for reorderable questions with the same
            option count.

    Returns:
        Centered log-probabilities of shape (questions, cyclic permutations, labels).

    Raises:
        BiasLabError: If the table has other permutations.
    """
    option_count = cyclic_answers["options"].iloc[0]
    orders = [tuple(np.roll(range(option_count), -shift)) for shift in range(option_count)]
    if list(cyclic_answers["order"]) != orders * cyclic_answers["id"].nunique():
        raise BiasLabError(
            'The answers must have orders="cyclic", for reorderable questions with the same option count.'
        )
    scores = center_scores(to_log_probabilities(np.stack(cyclic_answers["probabilities"])))
    return scores.reshape(-1, option_count, option_count).astype(np.float32)


def average_over_permutations(scores: np.ndarray) -> np.ndarray:
    """Compute the distillation target: each option's mean score over the cyclic permutations.

    Args:
        scores: An array of shape (questions, cyclic permutations, labels). Permutation `shift`
            has option `(position + shift) % labels` at each position.

    Returns:
        An array of the same shape, in which each score is replaced by its option's mean.
    """
    shifts = range(scores.shape[1])
    # Undo each permutation, so that the last axis indexes options instead of positions.
    scores_by_option = [np.roll(scores[:, shift], shift, axis=-1) for shift in shifts]
    option_means = np.mean(scores_by_option, axis=0)  # (questions, options)
    # Apply each permutation again, to the means.
    return np.stack([np.roll(option_means, -shift, axis=-1) for shift in shifts], axis=1)


def center_scores(scores: np.ndarray) -> np.ndarray:
    """Subtract from `scores` their mean over the last axis, which leaves the softmax unchanged."""
    return scores - scores.mean(axis=-1, keepdims=True)


def sharpen_scores(scores: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Rescale scores to a fixed standard deviation, as a softmax temperature does.

    The target is an average, so it has a lower variance than the scores. Without rescaling, the
    cross-entropy would reward shrinking the scores, which changes no answer.

    Args:
        scores: Scores, optionally with a leading axis of candidates that are rescaled separately.
        target: The distillation target. Its standard deviation is used, or `_MIN_SCORE_STD` if larger.

    Returns:
        An array with the shape of `scores`.
    """
    score_std = np.sqrt((scores**2).mean(axis=(-3, -2, -1), keepdims=True))
    return scores * (max(float(target.std()), _MIN_SCORE_STD) / (score_std + _EPSILON))


def compute_cross_entropy(scores: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Compute the distillation loss between the sharpened scores and the sharpened target.

    Args:
        scores: Scores, optionally with a leading axis of candidates.
        target: The output of `average_over_permutations`.

    Returns:
        The mean loss over the permutations, of shape (questions,) or (candidates, questions).
    """
    target_probabilities = softmax(sharpen_scores(target, target), axis=-1)
    log_probabilities = log_softmax(sharpen_scores(scores, target), axis=-1)
    return -(target_probabilities * log_probabilities).sum(axis=-1).mean(axis=-1)


def make_fold_masks(question_count: int, seed: int) -> Iterator[np.ndarray]:
    """Split questions into five cross-validation folds.

    Args:
        question_count: The number of questions.
        seed: The random seed of the split.

    Returns:
        For each fold, a boolean mask of shape (questions,) that selects the held-out questions.
    """
    fold_indices = rng_for(seed, "folds").permutation(question_count) % _FOLD_COUNT
    return (fold_indices == fold for fold in range(_FOLD_COUNT))


def select_best_candidate(candidates: np.ndarray, scores: np.ndarray) -> int | None:
    """Select the hyperparameter setting with the lowest held-out loss.

    Args:
        candidates: Each setting's held-out scores, of shape (candidates, questions, permutations, labels).
        scores: The scores without mitigation.

    Returns:
        The best candidate's index, or None unless it beats `scores` by more than two standard errors.
    """
    target = average_over_permutations(scores)
    loss_reductions = compute_cross_entropy(scores, target) - compute_cross_entropy(candidates, target)
    best_index = int(loss_reductions.mean(axis=1).argmax())
    standard_error = loss_reductions[best_index].std(ddof=1) / np.sqrt(len(scores))
    return best_index if loss_reductions[best_index].mean() > 2 * standard_error + _EPSILON else None
