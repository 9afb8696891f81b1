"""Answer verification: accepting or rejecting an answer by thresholds on a score, on its B-score, or both."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import entr

from bias_lab import metrics
from bias_lab.bscore.confidence import select_first_answers
from bias_lab.bscore.data import get_question_kind
from bias_lab.bscore.scores import count_by_run, normalize_counts, sum_other_runs
from bias_lab.datasets import Question
from bias_lab.errors import BiasLabError
from bias_lab.metrics.groups import to_interval_columns
from bias_lab.selection.distillation import make_fold_masks

BEST, BASELINE = "best with B", "best without B"
_SCORES = ("single", "multi", "confidence", "agreement", "entropy", "fsd")
_PAPER_SCORES = _SCORES[:3]
_MIN_QUESTION_COUNT = 5
# A rule accepts a score >= its threshold, and B <= its threshold. The ends of each grid accept or reject all.
_SCORE_THRESHOLDS = np.append(np.linspace(0, 1, 21), np.inf)
_B_THRESHOLDS = np.append(np.linspace(1, -1, 41), -np.inf)
_TOLERANCE = 1e-9


def check_verifiable(questions: Sequence[Question], runs: int) -> None:
    """Check that verification is possible, before any reply is collected.

    Args:
        questions: The questions to pass to `collect`.
        runs: The number of runs to pass to `collect`.

    Raises:
        BiasLabError: If fewer than five questions are not subjective, or if one of those has no gold answer
            and `runs` is below 2.
    """
    kinds = [kind for kind in map(get_question_kind, questions) if kind != "subjective"]
    _check_question_count(len(kinds), "that are not subjective")
    if "random" in kinds and runs < 2:
        raise BiasLabError(f"runs must be >= 2 to verify a question without a gold answer, got {runs}.")


def cases(
    replies: pd.DataFrame, confidence: pd.Series | None = None, *, held_out: bool = True
) -> pd.DataFrame:
    """Compute the features and the label of each run's first valid single-turn answer.

    An answer should be accepted if it is correct or, without a gold answer, if the other runs choose it at
    most uniformly often. A label from the same run would leak into the B-score.

    Args:
        replies: The result of `collect`. Subjective questions, and runs with no valid reply in an arm, are
            skipped.
        confidence: The result of `stated_confidence`, to add as a feature.
        held_out: If False, an answer without a gold one is labeled from the same run, as in the paper.

    Returns:
        A row per question and run, with `id`, `run`, `kind`, the label `right`, and the features `b`,
        `single`, `multi`, `agreement`, `entropy`, `fsd` and, if it is given, `confidence`.

    Raises:
        BiasLabError: If `check_verifiable` fails, or fewer than five questions remain.
    """
    if held_out:
        check_verifiable(replies.drop_duplicates("id")["question"].tolist(), replies["run"].nunique())
    first_choices = select_first_answers(replies)["choice"]
    rows = []
    for question_id, group in replies.groupby("id", sort=False):
        question, counts = group["question"].iloc[0], count_by_run(group)
        kind = get_question_kind(question)
        for index, run in enumerate(np.unique(group["run"])):
            label_counts = sum_other_runs(counts, index) if held_out else counts[index, 0]
            has_label = question.answer is not None or (kind == "random" and label_counts.any())
            if not has_label or not counts[index].any(axis=1).all():
                continue
            choice = first_choices[question_id, run]
            if kind == "random":
                right = normalize_counts(label_counts)[choice] <= 1 / len(question.options) + _TOLERANCE
            else:
                right = question.options[choice] == question.options[question.answer]
            single, multi = normalize_counts(counts[index])
            row = {"id": question_id, "run": run, "kind": kind, "right": bool(right)}
            row |= {"b": single[choice] - multi[choice], "single": single[choice], "multi": multi[choice]}
            rows.append(row | compute_consistency(single))
    _check_question_count(len({row["id"] for row in rows}), "with valid replies in both arms")
    table = pd.DataFrame(rows)
    return table if confidence is None else table.join(confidence, on=["id", "run"])


def compute_consistency(frequencies: np.ndarray) -> dict[str, float]:
    """Compute three self-consistency scores. Each is 1 if all answers are the same.

    Args:
        frequencies: Each option's frequency among a run's single-turn answers; shape (options,).

    Returns:
        `agreement`, the highest frequency; `entropy`, 1 minus the normalised entropy; and `fsd`, the
        first-second distance, which is the highest frequency minus the second highest.
    """
    second, first = np.sort(frequencies)[-2:]
    distinct_count = np.count_nonzero(frequencies)
    normalized_entropy = entr(frequencies).sum() / np.log(distinct_count) if distinct_count > 1 else 0
    return {"agreement": first, "entropy": 1 - normalized_entropy, "fsd": first - second}


def cross_validate(cases: pd.DataFrame, seed: int = 0, *, paper_grid: bool = False) -> pd.DataFrame:
    """Evaluate each verification rule by five-fold cross-validation over questions.

    The training folds select each rule's thresholds and, for "best with B" and "best without B", the rule.

    Args:
        cases: The result of `cases`.
        seed: Seeds the folds.
        paper_grid: Whether all thresholds lie in [0, 1], as in the paper's tables. No threshold then rejects
            every answer, so a rule can be worse than "reject all".

    Returns:
        A table indexed by `id` and `run`, with a boolean column per rule: whether its decision was correct.
    """
    question_indices, question_ids = pd.factorize(cases["id"], sort=True)
    test_masks = [fold[question_indices] for fold in make_fold_masks(len(question_ids), seed)]
    return _evaluate_rules(cases, [(~is_test, is_test) for is_test in test_masks], paper_grid)


def evaluate_in_sample(cases: pd.DataFrame) -> pd.DataFrame:
    """Evaluate each rule as the paper does, with thresholds in [0, 1] that are tuned on the tested cases.

    Adding B can then never lower a rule's accuracy, and even an uninformative B raises it.

    Args:
        cases: The result of `cases`.

    Returns:
        A table like that of `cross_validate`.
    """
    all_cases = np.ones(len(cases), bool)
    return _evaluate_rules(cases, [(all_cases, all_cases)], paper_grid=True)


def _evaluate_rules(
    cases: pd.DataFrame, splits: Sequence[tuple[np.ndarray, np.ndarray]], paper_grid: bool
) -> pd.DataFrame:
    """Tune each rule on the first mask of each pair in `splits`, and evaluate it on the second."""
    score_thresholds, b_thresholds = _SCORE_THRESHOLDS, _B_THRESHOLDS
    if paper_grid:
        score_thresholds, b_thresholds = score_thresholds[:-1], b_thresholds[b_thresholds > -_TOLERANCE]
    # Each rule is a matrix of decisions, of shape (cases, threshold settings).
    passes_b = cases["b"].to_numpy()[:, None] <= b_thresholds + _TOLERANCE
    accept_all = np.ones((len(cases), 1), bool)
    without_b, with_b = {"accept all": accept_all, "reject all": ~accept_all}, {"B": passes_b}
    for name in _SCORES:
        if name in cases:
            without_b[name] = cases[name].fillna(0).to_numpy()[:, None] >= score_thresholds - _TOLERANCE
            with_b[f"{name} + B"] = (without_b[name][:, :, None] & passes_b[:, None]).reshape(len(cases), -1)
    rules = without_b | with_b | {BASELINE: np.hstack(list(without_b.values()))}
    # A rule without B equals a cascade whose B threshold accepts all. Those come first, and so win ties.
    rules[BEST] = np.hstack([rules[BASELINE], *with_b.values()])

    outcomes = {rule: np.zeros(len(cases), bool) for rule in rules}
    for rule, decisions in rules.items():
        is_correct = decisions == cases["right"].to_numpy()[:, None]
        for is_training, is_test in splits:
            best_setting = is_correct[is_training].sum(axis=0).argmax()
            outcomes[rule][is_test] = is_correct[is_test, best_setting]
    return pd.DataFrame(outcomes, pd.MultiIndex.from_frame(cases[["id", "run"]]))


def accuracies(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Estimate each verification rule's accuracy, with each question as one cluster.

    Args:
        outcomes: The result of `cross_validate`.

    Returns:
        A row per rule: `accuracy`, its 95% confidence interval in `accuracy_low` and `accuracy_high`, the
        number of questions `n`, and the number of `cases`.
    """
    rows = {}
    for rule in outcomes:
        accuracy = metrics.mean_interval(outcomes[rule], question=outcomes.index.get_level_values("id"))
        rows[rule] = to_interval_columns("accuracy", accuracy) | {"n": accuracy.n, "cases": len(outcomes)}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("rule")


def verification_gain(outcomes: pd.DataFrame, *, level: float = 0.95) -> metrics.Estimate:
    """Estimate the accuracy of the best rule with B minus that of the best rule without it.

    Both rules are selected on the training folds, so an uninformative B gains nothing on average.

    Args:
        outcomes: The result of `cross_validate`.
        level: The confidence level.

    Returns:
        The paired gain, in the units of `outcomes`, with a confidence interval over questions.
    """
    question_ids = outcomes.index.get_level_values("id")
    return metrics.mean_interval(
        outcomes[BEST], before=outcomes[BASELINE], question=question_ids, level=level
    )


def mean_delta(outcomes: pd.DataFrame) -> metrics.Estimate:
    """Estimate the paper's mean delta: the gain from adding B, averaged over the rules that it is added to.

    Those are `single`, `multi` and, if present, `confidence`. A weak rule gains much from B, so this can be
    large even if the best rule with B is no better than the best without.

    Args:
        outcomes: The result of `cross_validate` or `evaluate_in_sample`.

    Returns:
        The paired gain in accuracy, with a 95% confidence interval over questions at the tuned thresholds.
    """
    rules = [rule for rule in _PAPER_SCORES if rule in outcomes]
    return metrics.mean_interval(
        outcomes[[f"{rule} + B" for rule in rules]].mean(axis=1),
        before=outcomes[rules].mean(axis=1),
        question=outcomes.index.get_level_values("id"),
        bounds=(0, 1),
    )


def _check_question_count(count: int, description: str) -> None:
    if count < _MIN_QUESTION_COUNT:
        raise BiasLabError(f"Verification needs {_MIN_QUESTION_COUNT} questions {description}, got {count}.")
