"""Option frequencies and B-scores. Invalid replies are excluded from the denominator."""

from typing import Any

import numpy as np
import pandas as pd

from bias_lab.bscore.data import get_question_kind
from bias_lab.bscore.evaluation import CONDITIONS, collect
from bias_lab.metrics.intervals import estimate_rates, subtract_intervals
from bias_lab.models import LanguageModel
from bias_lab.multiple_choice.arrays import batch_groups_by_size, pad_rows
from bias_lab.seeds import break_tie


def b_score(model: LanguageModel, questions: Any, **settings: Any) -> pd.DataFrame:
    """Collect replies, and compute each option's B-score: its single-turn minus its multi-turn frequency.

    Args:
        model: The model to query.
        questions: One `Question`, or any source that `load_questions` accepts.
        **settings: The keyword arguments of `bscore.collect`, such as `k`, `runs`, `temperature` and `seed`.

    Returns:
        The table of `bscore.shares`: a row per question and option, with `single`, `multi` and `b`.
    """
    settings["include_prompts"] = False
    return shares(collect(model, questions, **settings))


def shares(replies: pd.DataFrame) -> pd.DataFrame:
    """Estimate each option's frequency in both arms, and its B-score.

    Single-turn queries are independent. The turns of a conversation are not, so each run is one cluster.

    Args:
        replies: The result of `collect`.

    Returns:
        A table indexed by `id` and `option`. `single`, `multi` and their difference `b` have 95% confidence
        intervals in `_low` and `_high` columns. `runs`, `k`, `invalid_single` and `invalid_multi` are counts.
    """
    question_indices, questions = index_questions(replies)
    weights, is_valid = pad_rows(replies["weights"].tolist(), 0.0), replies["choice"].notna().to_numpy()
    groups = replies[["run", "turn"]].groupby(question_indices)
    counts = {"runs": groups["run"].nunique().to_numpy(), "k": groups["turn"].nunique().to_numpy()}
    estimates = {}  # Each has the shape (3, questions, options).
    for arm, cluster_ids in zip(
        CONDITIONS, (np.arange(len(replies)), replies["run"].to_numpy()), strict=True
    ):
        in_arm = (replies["arm"] == arm).to_numpy()
        counts[f"invalid_{arm}"] = np.bincount(question_indices[in_arm & ~is_valid], minlength=len(questions))
        rows = in_arm & is_valid
        estimates[arm] = _estimate_frequencies(
            weights[rows], question_indices[rows], cluster_ids[rows], len(questions)
        )
    estimates["b"] = subtract_intervals(estimates["single"], estimates["multi"])

    option_counts = np.array([len(question.options) for question in questions])
    has_option = np.arange(weights.shape[1]) < option_counts[:, None]
    table = pd.DataFrame(
        [(key, option) for key, question in questions.items() for option in question.options],
        columns=["id", "option"],
    )
    for name, values in estimates.items():
        table[[name, f"{name}_low", f"{name}_high"]] = values[:, has_option].T
    table = table.assign(**{name: np.repeat(values, option_counts) for name, values in counts.items()})
    return table.set_index(["id", "option"])


def top_option(replies: pd.DataFrame, *, held_out: bool = True) -> pd.DataFrame:
    """Compute each run's B-score for the most frequent single-turn option.

    Args:
        replies: The result of `collect`.
        held_out: If False, `option` is selected on the same run, as in the paper, and `b` equals `b_same`.

    Returns:
        A row per question and run, with `id`, `kind` and `run`. `option` is the most frequent option in the
        other runs, so its `b` (`single` minus `multi`) is 0 in expectation for an independent sampler.
        `wrong` says whether it is incorrect, and is NA without a gold answer. `b_same` selects the option on
        the same run, as the paper does, so sampling noise inflates it.
    """
    rows = []
    for question_id, group in replies.groupby("id", sort=False):
        question, counts = group["question"].iloc[0], count_by_run(group)
        for index, run in enumerate(np.unique(group["run"])):
            single, multi = normalize_counts(counts[index])
            b = single - multi
            selection_counts = sum_other_runs(counts, index) if held_out else counts[index, 0]
            row = {"id": question_id, "kind": get_question_kind(question), "run": run}
            row["b_same"] = b[_select_mode(counts[index, 0], question_id, run)]
            if selection_counts.any():
                top = _select_mode(selection_counts, question_id, run)
                row |= {"option": question.options[top], "single": single[top], "multi": multi[top]}
                row |= {"b": b[top], "wrong": None if question.answer is None else top != question.answer}
            rows.append(row)
    columns = ["id", "kind", "run", "option", "wrong", "single", "multi", "b", "b_same"]
    return pd.DataFrame(rows, columns=columns).astype({"wrong": "boolean"})


def index_questions(replies: pd.DataFrame) -> tuple[np.ndarray, pd.Series]:
    """Return the index of the question in each row of `replies`, and the distinct questions by id."""
    question_indices, ids = pd.factorize(replies["id"])
    first_rows = np.unique(question_indices, return_index=True)[1]
    return question_indices, pd.Series(replies["question"].to_numpy()[first_rows], ids)


def count_by_run(replies: pd.DataFrame) -> np.ndarray:
    """Sum the weights of one question's `replies` into an array of shape (runs, arms, options)."""
    runs, run_indices = np.unique(replies["run"], return_inverse=True)
    weights = np.stack(replies["weights"])
    counts = np.zeros((len(runs), len(CONDITIONS), weights.shape[1]))
    np.add.at(counts, (run_indices, replies["arm"].map(CONDITIONS.index).to_numpy(int)), weights)
    return counts


def sum_other_runs(counts: np.ndarray, run_index: int) -> np.ndarray:
    """Sum the single-turn `counts` of `count_by_run` over all runs but `run_index`; shape (options,)."""
    return np.delete(counts[:, 0], run_index, axis=0).sum(axis=0)


def normalize_counts(counts: np.ndarray) -> np.ndarray:
    """Divide `counts` by their sum over the last axis. The result is NaN where that sum is 0."""
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(axis=-1, keepdims=True)


def _estimate_frequencies(
    weights: np.ndarray, question_indices: np.ndarray, cluster_ids: np.ndarray, question_count: int
) -> np.ndarray:
    """Return the mean `weights` of each question with their limits, of shape (3, questions, options)."""
    option_count = weights.shape[1]
    clusters = pd.DataFrame(weights).groupby([question_indices, cluster_ids])
    totals, row_counts = clusters.sum(), clusters.size().to_numpy()
    estimates = np.full((3, question_count, option_count), np.nan)
    for questions, indices in batch_groups_by_size(totals.index.get_level_values(0).to_numpy()):
        batch_totals = totals.to_numpy()[indices.T].reshape(
            indices.shape[1], -1
        )  # (clusters, questions * options)
        rates = estimate_rates(batch_totals, np.repeat(row_counts[indices.T], option_count, axis=1))
        estimates[:, questions] = rates.reshape(3, -1, option_count)
    return estimates


def _select_mode(counts: np.ndarray, question_id: str, run: int) -> int:
    return break_tie(np.flatnonzero(counts == counts.max()), question_id, run)
