"""A larger model's recorded scores, final hidden states and replies, to study without running it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax

from bias_lab.bscore.evaluation import add_choices
from bias_lab.datasets import LETTERS, Question, load_questions
from bias_lab.errors import BiasLabError
from bias_lab.models import PruningMask
from bias_lab.multiple_choice.answers import (
    apply_probabilities,
    build_answers_table,
    select_original_order,
    to_log_probabilities,
)
from bias_lab.multiple_choice.templates import PermutedQuestion
from bias_lab.paths import RECORDING_DIRECTORY

REPLIES_PATH = RECORDING_DIRECTORY / "digits.jsonl"


@dataclass(frozen=True, repr=False)
class Recording:
    """One model's outputs on one multiple-choice benchmark. It holds none of the benchmark's text.

    Attributes:
        model: The model's Hub id.
        weights: The digest of its weights.
        calibration: The answers table of the calibration questions, in every cyclic permutation.
        calibration_states: The final hidden states of those rows, of shape (rows, hidden_size).
        test: The answers table of the test questions, in every cyclic permutation.
        test_states: Their final hidden states in the original order, of shape (questions, hidden_size).
        corrected: The `test` table after the one-pass correction.
        label_weights: The result of `model.label_weights`, of shape (hidden_size, labels).
        node_scores: The Bias Node Pruning score of each hidden dimension, of shape (hidden_size,).
    """

    model: str
    weights: str
    calibration: pd.DataFrame
    calibration_states: np.ndarray
    test: pd.DataFrame
    test_states: np.ndarray
    corrected: pd.DataFrame
    label_weights: np.ndarray
    node_scores: np.ndarray

    def __repr__(self) -> str:
        return f"<Recording of {self.model}: {len(self.test_states)} test questions>"

    def pruned(self, nodes: Iterable[int]) -> pd.DataFrame:
        """Compute the test answers of the pruned model, approximating each label by one token.

        Args:
            nodes: The indices of the hidden dimensions to zero.

        Returns:
            The answers table of the test questions, in the original option order.

        Raises:
            BiasLabError: If an index is out of range.
        """
        nodes, hidden_size = sorted(set(nodes)), len(self.label_weights)
        for node in nodes:
            if not 0 <= node < hidden_size:
                raise BiasLabError(f"nodes must lie between 0 and {hidden_size - 1}, got {node}.")
        answers = select_original_order(self.test)
        contributions = self.test_states[:, nodes] @ self.label_weights[nodes]  # (questions, labels)
        pruned_probabilities = [
            softmax(to_log_probabilities(probabilities) - contribution[: len(probabilities)])
            for probabilities, contribution in zip(answers["probabilities"], contributions, strict=True)
        ]
        return apply_probabilities(answers, pruned_probabilities)

    def mask(self, nodes: Iterable[int]) -> PruningMask:
        """Return a pruning mask for the real model that zeroes the hidden dimensions with indices `nodes`."""
        return PruningMask(tuple(nodes), self.model, self.weights)


def load_recording(questions: str = "commonsenseqa") -> Recording:
    """Load SmolLM2-1.7B-Instruct's outputs on a benchmark, under the `benchmark` profile.

    Args:
        questions: "commonsenseqa" or "arc-challenge".

    Returns:
        The recording.

    Raises:
        BiasLabError: If there is no recording of that benchmark.
    """
    available = sorted(path.stem for path in RECORDING_DIRECTORY.glob("*.npz"))
    if questions not in available:
        raise BiasLabError(f"There is no recording of {questions!r}; there are {', '.join(available)}.")
    with np.load(RECORDING_DIRECTORY / f"{questions}.npz") as arrays:
        return Recording(
            model=str(arrays["model"]),
            weights=str(arrays["weights"]),
            calibration=_deserialize_answers("calibration", arrays),
            calibration_states=arrays["calibration_states"].astype(np.float32),
            test=_deserialize_answers("test", arrays),
            test_states=arrays["test_states"].astype(np.float32),
            corrected=_deserialize_answers("corrected", arrays),
            label_weights=arrays["label_weights"],
            node_scores=arrays["node_scores"],
        )


def load_recorded_replies(listed: bool = True) -> pd.DataFrame:
    """Load SmolLM2-1.7B-Instruct's replies to the random-digit question.

    Args:
        listed: Whether the prompts listed the ten digits as options.

    Returns:
        The table of `bscore.collect` without the prompts. Its columns are `id`, `run`, `arm`, `turn`,
        `order`, `reply`, `choice`, `question` and `weights`.
    """
    rows = pd.read_json(REPLIES_PATH, lines=True, dtype={"reply": str})
    rows = rows[rows.pop("listed") == listed].reset_index(drop=True)
    questions = {question.id: question for question in load_questions("bscore")}
    rows = rows.assign(question=rows["id"].map(questions), order=rows["order"].map(tuple))
    return add_choices(rows, rows["choice"].astype("Int64").tolist())


def serialize_answers(prefix: str, answers: pd.DataFrame) -> dict[str, np.ndarray]:
    """Convert an answers table to the arrays of a recording, without its text.

    Args:
        prefix: The prefix of the arrays' names, such as "test".
        answers: The answers table.

    Returns:
        One-dimensional arrays by name. The rows' permutations and probabilities are concatenated.
    """
    return {
        f"{prefix}_id": answers["id"].to_numpy(str),
        f"{prefix}_answer": answers["answer"].to_numpy(np.int8),
        f"{prefix}_options": answers["options"].to_numpy(np.int8),
        f"{prefix}_order": np.concatenate(answers["order"].tolist()).astype(np.int8),
        f"{prefix}_probabilities": np.concatenate(answers["probabilities"].tolist()).astype(np.float32),
    }


def _deserialize_answers(prefix: str, arrays: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Invert `serialize_answers`. Ids and labels are placeholders for the questions' and options' text."""
    row_offsets = arrays[f"{prefix}_options"].cumsum()[:-1]
    orders = np.split(arrays[f"{prefix}_order"], row_offsets)
    probabilities = np.split(arrays[f"{prefix}_probabilities"].astype(float), row_offsets)
    permuted_questions = []
    for question_id, answer, order in zip(
        arrays[f"{prefix}_id"].tolist(), arrays[f"{prefix}_answer"].tolist(), orders, strict=True
    ):
        labels = tuple(LETTERS[: len(order)])
        question = Question(question_id, question_id, labels, answer)
        permuted_questions.append(PermutedQuestion(question, tuple(order.tolist()), labels))
    return build_answers_table(permuted_questions, probabilities, {})
