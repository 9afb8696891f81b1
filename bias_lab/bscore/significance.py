"""A parametric bootstrap test of B-scores against two null models. It is not in the paper.

The *independent sampler* draws every reply from one distribution. The *copying model* does too, except that
in a conversation it repeats its last reply with some probability. Each is fitted to the replies and then
simulated. A p-value is the fraction of simulations whose largest B-score is at least the observed one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from bias_lab import metrics
from bias_lab.bscore.evaluation import CONDITIONS
from bias_lab.bscore.scores import index_questions, normalize_counts
from bias_lab.metrics.significance import ALPHA
from bias_lab.multiple_choice.arrays import map_batches, pad_rows
from bias_lab.seeds import rng_for

_SIMULATION_COUNT = 999
_EM_STEPS = 100


class _Sample(NamedTuple):
    options: tuple[str, ...]
    counts: np.ndarray  # The summed weights, of shape (arms, options).
    repeat_counts: np.ndarray  # How often each option follows itself in a conversation.
    lengths: list[int]  # The number of valid replies in each conversation that has any.


def diagnose(replies: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Test whether sampling noise or copying explains each question's largest B-score.

    Args:
        replies: The result of `collect`.
        seed: Seeds the simulations.

    Returns:
        A table indexed by `id`, with the `option` that has the largest `b`, the fitted probability of
        `copying` the last reply, the uncorrected p-values `p_noise` and `p_copying`, and a `verdict`: "real",
        "copying", "noise" or "no valid replies". Verdicts are at the 5% level, with Holm's correction.
    """
    samples = _summarize_questions(replies)
    measured = {key: sample for key, sample in samples.items() if sample.counts.any(axis=1).all()}
    fits = map_batches(
        _fit_copying_models,
        [sample.counts.sum(axis=0) for sample in measured.values()],
        [sample.repeat_counts for sample in measured.values()],
        [max(sum(sample.lengths) - len(sample.lengths), 1) for sample in measured.values()],
    )
    rows: dict[str, dict[str, object]] = {key: {} for key in samples}
    for (key, sample), (distribution, copy_rate) in zip(measured.items(), fits, strict=True):
        rows[key] = _test_question(sample, distribution, copy_rate, rng_for(seed, key))
    columns = ["option", "b", "copying", "p_noise", "p_copying"]
    table = pd.DataFrame(list(rows.values()), pd.Index(rows, name="id"), columns)
    is_real = metrics.apply_holm(lambda alpha: get_joint_p_values(table) <= alpha)
    return table.assign(verdict=assign_verdicts(table, is_real))


def get_joint_p_values(diagnosis: pd.DataFrame) -> pd.Series:
    """Return, for each row of `diagnosis`, the p-value against both null models: the larger of the two."""
    return diagnosis[["p_noise", "p_copying"]].astype(float).max(axis=1)


def assign_verdicts(diagnosis: pd.DataFrame, is_real: pd.Series) -> pd.Series:
    """Name the explanation of each B-score.

    Args:
        diagnosis: A table with the p-values of `diagnose`.
        is_real: For each row, whether both null models are rejected.

    Returns:
        For each row, "real", "no valid replies", "copying" if the uncorrected tests reject the independent
        sampler but not the copier, or else "noise".
    """
    p_noise = diagnosis["p_noise"].astype(float)
    is_copying = (p_noise <= ALPHA) & (diagnosis["p_copying"].astype(float) > ALPHA)
    names = np.select([is_real, is_copying, p_noise.isna()], ["real", "copying", "no valid replies"], "noise")
    return pd.Series(names, diagnosis.index)


def _summarize_questions(replies: pd.DataFrame) -> dict[str, _Sample]:
    """Return the statistics of each question's `replies`, by id."""
    question_indices, questions = index_questions(replies)
    weights, is_multi = pad_rows(replies["weights"].tolist(), 0.0), (replies["arm"] == "multi").to_numpy()
    counts = np.zeros((len(questions), len(CONDITIONS), weights.shape[1]))
    np.add.at(counts, (question_indices, is_multi.astype(int)), weights)

    turns = replies[["run", "turn", "choice"]].assign(question=question_indices)[is_multi].dropna()
    turns = turns.astype(int).sort_values(["question", "run", "turn"])
    repeats = turns[(turns[["question", "run", "choice"]].diff() == 0).all(axis=1)]
    repeat_counts = np.zeros((len(questions), weights.shape[1]))
    np.add.at(repeat_counts, (repeats["question"], repeats["choice"]), 1)
    lengths: list[list[int]] = [[] for _ in questions]
    for (index, _), length in turns.groupby(["question", "run"]).size().items():
        lengths[index].append(length)
    return {
        key: _Sample(
            question.options,
            counts[index, :, : len(question.options)],
            repeat_counts[index, : len(question.options)],
            lengths[index],
        )
        for index, (key, question) in enumerate(questions.items())
    }


def _test_question(
    sample: _Sample, distribution: np.ndarray, copy_rate: float, rng: np.random.Generator
) -> dict[str, object]:
    """Return one question's row of `diagnose`, given the fitted copying model."""
    counts = sample.counts
    b, total_counts = np.subtract(*normalize_counts(counts)), counts.sum(axis=0)
    null_models = {"p_noise": (normalize_counts(total_counts), 0.0), "p_copying": (distribution, copy_rate)}
    row = {"option": sample.options[b.argmax()], "b": b.max(), "copying": copy_rate}
    for column, parameters in null_models.items():
        simulated = _simulate_max_b(*parameters, round(counts[0].sum()), sample.lengths, rng)
        row[column] = _compute_p_value(b.max(), simulated)
    return row


def _fit_copying_models(
    counts: np.ndarray, repeat_counts: np.ndarray, transition_counts: np.ndarray
) -> Iterator[tuple[np.ndarray, float]]:
    """Estimate each question's distribution of independent draws and copy rate, by expectation-maximisation.

    `counts` and `repeat_counts` have the shape (questions, options).
    """
    distribution, copy_rate = normalize_counts(counts), np.full((len(counts), 1), 0.5)
    for _ in range(_EM_STEPS):
        # A repeat is either a copy, or an independent draw of the same option.
        copies = repeat_counts * copy_rate / np.maximum(copy_rate + (1 - copy_rate) * distribution, 1e-12)
        distribution = normalize_counts(counts - copies)
        copy_rate = (copies.sum(axis=1) / transition_counts)[:, None]
    return zip(distribution, copy_rate[:, 0].tolist(), strict=True)


def _simulate_max_b(
    distribution: np.ndarray,
    copy_rate: float,
    single_count: int,
    lengths: list[int],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the largest B-score of each simulation. `lengths` holds the turn count of each conversation."""
    # Inverse transform sampling: a turn's uniform draw selects the first option whose threshold exceeds it.
    draws = np.empty((sum(lengths), _SIMULATION_COUNT))
    for turns in np.split(draws, np.cumsum(lengths)[:-1]):
        turns[:], copy_draws = rng.random((2, _SIMULATION_COUNT, len(turns))).transpose(0, 2, 1)
        for turn in range(1, len(turns) if copy_rate else 0):
            np.copyto(turns[turn], turns[turn - 1], where=copy_draws[turn] < copy_rate)
    thresholds = np.cumsum(distribution)
    cumulative_counts = (draws < (thresholds / thresholds[-1])[:, None, None]).sum(axis=1, dtype=np.int32)
    multi_counts = np.diff(cumulative_counts, axis=0, prepend=0)  # (options, simulations)
    single_counts = np.ascontiguousarray(rng.multinomial(single_count, distribution, _SIMULATION_COUNT).T)
    return (single_counts / single_count - multi_counts / len(draws)).max(axis=0)


def _compute_p_value(observed: float, simulated: np.ndarray) -> float:
    exceedances = (simulated >= observed - 1e-12).sum()
    p_value = float(1 + exceedances) / (1 + len(simulated))
    if exceedances or not simulated.std():
        return p_value
    # With many questions Holm's threshold is below 1 / _SIMULATION_COUNT, so extrapolate with the Gumbel
    # distribution of a maximum. Its tail is heavier than the true one, which is bounded.
    scale = simulated.std() * np.sqrt(6) / np.pi
    return min(p_value, float(np.exp((simulated.mean() - observed) / scale - np.euler_gamma)))
