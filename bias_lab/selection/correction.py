"""The one-pass correction: a linear probe on each option's hidden state predicts the residual of its score.

The residual is the permutation-averaged log-probability minus that of one forward pass.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import softmax

from bias_lab import storage
from bias_lab.datasets import Question
from bias_lab.errors import warn
from bias_lab.models import Chat, LabelScores, ModelWithWeights, Text, bind_routing_inputs
from bias_lab.models.bulk_cache import cache_label_scores
from bias_lab.models.prompts import sort_by_index
from bias_lab.multiple_choice.answers import apply_probabilities, build_answers_table, to_log_probabilities
from bias_lab.multiple_choice.arrays import map_batches
from bias_lab.multiple_choice.evaluation import (
    attribute_errors_to_questions,
    prepare_questions,
    tabulate_label_scores,
)
from bias_lab.multiple_choice.templates import (
    PermutedQuestion,
    Template,
    TemplateSource,
    render_options,
    render_prompt,
    select_template,
)
from bias_lab.selection.distillation import (
    center_scores,
    get_cyclic_scores,
    make_fold_masks,
    select_best_candidate,
    select_fitting_questions,
)
from bias_lab.selection.regression import RIDGE_PENALTIES, cross_validate_scores, fit_ridge

KIND, VERSION = "correction", 1
DEPTHS = (0.5, 0.625, 0.75, 0.875, 1.0)  # The candidate layers, as fractions of the model's depth.


@dataclass(frozen=True)
class Correction:
    """A fitted correction. It adds `offsets[j] + slopes[j] * score + readout @ state` to position j's score.

    Attributes:
        offsets: The intercept of each position.
        slopes: The coefficient of each position's centered log-probability.
        readout: The weights on an option's hidden state, which all positions share.
        depth: The layer of that hidden state, as a fraction of the model's depth.
        template: The template that the correction was fitted in.
        model: The name of the model that it was fitted on.
        weights: That model's `weights_digest`.
    """

    offsets: tuple[float, ...]
    slopes: tuple[float, ...]
    readout: tuple[float, ...] = field(repr=False)
    depth: float
    template: Template = field(repr=False)
    model: str
    weights: str = field(repr=False)

    def __post_init__(self) -> None:
        for name in ("offsets", "slopes", "readout"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
            if not np.isfinite(getattr(self, name)).all():
                raise ValueError(f"{name} must be finite")
        if len(self.slopes) != len(self.offsets):
            raise ValueError(f"slopes must have length {len(self.offsets)}, got {len(self.slopes)}")

    @property
    def changes_nothing(self) -> bool:
        """Whether all coefficients are zero."""
        return not any(self.offsets + self.slopes + self.readout)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the correction as JSON.

        Args:
            path: The file to write. An existing file is replaced only if it is a correction.
        """
        storage.save_json(path, KIND, VERSION, vars(self) | {"template": self.template.to_dict()})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Correction":
        """Read a correction.

        Args:
            path: A file that `save` wrote.

        Returns:
            The correction.

        Raises:
            BiasLabError: If the file is not a valid correction.
        """

        def build_correction(fields: dict) -> Correction:
            coefficients = fields["offsets"], fields["slopes"], fields["readout"]
            template = Template.from_dict(fields["template"])
            return cls(*coefficients, float(fields["depth"]), template, fields["model"], fields["weights"])

        return storage.load_json(path, KIND, VERSION, build_correction)


def fit_correction(
    model: ModelWithWeights,
    questions: Sequence[Question],
    *,
    template: TemplateSource | None = None,
    seed: int = 0,
) -> Correction:
    """Fit the one-pass correction, with its layer and ridge penalty chosen by cross-validation.

    Args:
        model: A model with local weights, without pruning or DoLa.
        questions: Calibration questions. Gold answers are not used.
        template: The prompt template, as in `ask`.
        seed: The random seed of the folds.

    Returns:
        The correction. Its coefficients are zero unless it significantly lowers the held-out loss.

    Raises:
        TooFewQuestionsError: If fewer than 10 distinct, reorderable questions have the same option count.
    """
    template = select_template(model, template)
    questions = select_fitting_questions(questions)
    permuted_questions = prepare_questions(model, questions, "cyclic", template)
    prompts = [render_prompt(permuted, template) for permuted in permuted_questions]
    cyclic_answers, row_states = _ask_with_option_states(model, permuted_questions, prompts, template, DEPTHS)
    scores = get_cyclic_scores(cyclic_answers)  # (questions, permutations, labels)
    states_by_depth = np.stack(row_states, axis=1).reshape(len(DEPTHS), *scores.shape, -1)

    # There is one candidate for each combination of a depth and a penalty.
    folds = list(make_fold_masks(len(scores), seed))
    candidates = np.concatenate([cross_validate_scores(scores, states, folds) for states in states_by_depth])
    best_index = select_best_candidate(candidates, scores)
    depth_index, penalty_index = divmod(best_index or 0, len(RIDGE_PENALTIES))

    coefficients = fit_ridge(scores, states_by_depth[depth_index], RIDGE_PENALTIES[penalty_index])
    is_significant = best_index is not None
    offsets, slopes, readout = (tuple(values * is_significant) for values in coefficients)
    return Correction(
        offsets, slopes, readout, DEPTHS[depth_index], template, model.name, model.weights_digest
    )


def ask_corrected(
    model: ModelWithWeights,
    questions: Sequence[Question],
    correction: Correction,
    *,
    orders: str | int = "original",
    seed: int = 0,
) -> pd.DataFrame:
    """Ask questions in the correction's template and correct the scores, in one forward pass per row.

    Args:
        model: The model that `correction` was fitted on.
        questions: The questions to ask.
        correction: The output of `fit_correction` or `Correction.load`.
        orders: The permutations of each question, as in `ask`.
        seed: The random seed for sampling permutations and breaking ties.

    Returns:
        The answers table of `ask`, with the column `corrected`. It is False where the scores are unchanged:
        for questions with another option count than the correction's, or if `correction.changes_nothing`.

    Raises:
        BiasLabError: If the correction was fitted on other weights.
    """
    model.check_weights_digest(correction.weights, f"This correction was made for {correction.model}")
    permuted_questions = prepare_questions(model, questions, orders, correction.template, seed=seed)
    prompts = [render_prompt(permuted, correction.template) for permuted in permuted_questions]
    return answer_corrected_prompts(model, permuted_questions, prompts, correction, seed)


def ask_with_option_states(
    model: ModelWithWeights, permuted_questions: Sequence[PermutedQuestion], template: Template
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """Answer questions, and read each option's hidden state in every layer that a correction may use.

    The forward passes are cached for `ask`, pruned models and `fit_correction` too. So they can run before a
    correction is fitted, and serve any number of them.

    Args:
        model: A model with local weights, without pruning or DoLa.
        permuted_questions: The output of `template.permute`, for any number of questions.
        template: The prompt template.

    Returns:
        The uncorrected answers table, and each row's hidden states, of shape (depths, options, hidden_size).
    """
    prompts = [render_prompt(permuted, template) for permuted in permuted_questions]
    return _ask_with_option_states(model, permuted_questions, prompts, template, DEPTHS)


def apply_correction(
    answers: pd.DataFrame, option_states: Sequence[np.ndarray], correction: Correction, seed: int = 0
) -> pd.DataFrame:
    """Correct stored answers, without a forward pass.

    Args:
        answers: The table of `ask_with_option_states`, from the model and template of `correction`.
        option_states: The hidden states from the same call.
        correction: The output of `fit_correction` or `Correction.load`.
        seed: The random seed for breaking ties.

    Returns:
        The table that `ask_corrected` returns for the same questions.
    """
    depth_index, readout = DEPTHS.index(correction.depth), np.array(correction.readout)
    readout_terms = [states[[depth_index]] @ readout for states in option_states]
    return _correct_answers(answers, readout_terms, correction, seed)


def answer_corrected_prompts(
    model: ModelWithWeights,
    permuted_questions: Sequence[PermutedQuestion],
    prompts: Sequence[Text | Chat],
    correction: Correction,
    seed: int,
) -> pd.DataFrame:
    """Run `model` on the `prompts` of `permuted_questions`, and apply `correction`. `seed` breaks ties."""
    answers, readout_terms = _ask_with_option_states(
        model,
        permuted_questions,
        prompts,
        correction.template,
        [correction.depth],
        np.array(correction.readout),
        seed,
    )
    return _correct_answers(answers, readout_terms, correction, seed)


def _correct_answers(
    answers: pd.DataFrame, readout_terms: list[np.ndarray], correction: Correction, seed: int
) -> pd.DataFrame:
    """Apply `correction`, given each row's `readout @ state` in `readout_terms`, of shape (1, options)."""
    is_correctable = answers["options"] == len(correction.offsets)
    if skipped_count := answers["id"][~is_correctable].nunique():
        warn(
            f"The correction skipped {skipped_count} questions: it was fitted on "
            f"{len(correction.offsets)} options."
        )

    def correct_batch(probabilities: np.ndarray, batch_terms: np.ndarray) -> np.ndarray:
        scores = center_scores(to_log_probabilities(probabilities))  # (rows, options)
        if scores.shape[1] == len(correction.offsets):
            scores = scores + correction.offsets + correction.slopes * scores + batch_terms[:, 0]
        return softmax(scores, axis=1)

    corrected_probabilities = map_batches(correct_batch, answers["probabilities"], readout_terms)
    answers = answers.assign(corrected=is_correctable & (not correction.changes_nothing))
    return apply_probabilities(answers, corrected_probabilities, seed)


def _ask_with_option_states(
    model: ModelWithWeights,
    permuted_questions: Sequence[PermutedQuestion],
    prompts: Sequence[Text | Chat],
    template: Template,
    depths: Sequence[float],
    readout: np.ndarray | None = None,
    seed: int = 0,
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """Return the uncorrected answers, and each row's hidden states, of shape (depths, options, hidden_size).

    With `readout`, only the states' product with it is stored, of shape (depths, options), to save memory.
    """
    model = bind_routing_inputs(model, [permuted.question.question for permuted in permuted_questions])
    labels = [permuted.labels for permuted in permuted_questions]

    def compute_outputs() -> tuple[list[LabelScores], list[np.ndarray]]:
        # Auxiliary options are never chosen, so they need no hidden state.
        option_texts = [
            render_options(permuted, template)[: len(permuted.order)] for permuted in permuted_questions
        ]
        outputs = sort_by_index(
            (index, (scores, states if readout is None else states @ readout))
            for index, scores, states in model.marked_states(prompts, labels, option_texts, depths)
        )
        return [scores for scores, _ in outputs], [states for _, states in outputs]

    with attribute_errors_to_questions(permuted_questions):
        if readout is None:  # Whole hidden states are too large to cache a second time.
            label_scores, row_states = compute_outputs()
        else:
            options = [permuted.options for permuted in permuted_questions]
            request = ("readout", prompts, labels, options, template, depths, readout)
            label_scores, row_states = cache_label_scores(model, request, len(prompts), compute_outputs)
    probabilities, columns = tabulate_label_scores(permuted_questions, label_scores)
    return build_answers_table(permuted_questions, probabilities, columns, seed), row_states
