"""The ridge regression of the one-pass correction.

It predicts the residual: the permutation-averaged score minus the score of one forward pass.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from bias_lab.selection.distillation import average_over_permutations

RIDGE_PENALTIES = (0.3, 3.0, 30.0)  # Per row of the design matrix, whose features are standardized.


def fit_ridge(
    scores: np.ndarray, states: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit the correction's coefficients.

    Args:
        scores: Centered log-probabilities, of shape (questions, cyclic permutations, labels).
        states: Each option's hidden state, of shape (questions, cyclic permutations, labels, hidden_size).
        penalty: The L2 penalty per row.

    Returns:
        The offsets and slopes, of shape (labels,), and the readout, of shape (hidden_size,).
    """
    features, state_means, feature_scales = _build_features(scores, states)
    residuals = _compute_residuals(scores)
    coefficients = _solve_ridge(features.T @ features, features.T @ residuals, penalty * len(residuals))
    label_count = scores.shape[-1]
    offsets, slopes, readout = np.split(coefficients / feature_scales, [label_count, 2 * label_count])
    return offsets - state_means @ readout, slopes, readout


def cross_validate_scores(scores: np.ndarray, states: np.ndarray, folds: Sequence[np.ndarray]) -> np.ndarray:
    """Correct each question's scores with a fit on the other folds, for each of `RIDGE_PENALTIES`.

    Args:
        scores: Centered log-probabilities, of shape (questions, cyclic permutations, labels).
        states: Each option's hidden state, of shape (questions, cyclic permutations, labels, hidden_size).
        folds: For each fold, a boolean mask of the held-out questions.

    Returns:
        The held-out scores, of shape (penalties, questions, cyclic permutations, labels).
    """
    features, _, _ = _build_features(scores, states)
    residuals = _compute_residuals(scores)
    gram, moments = features.T @ features, features.T @ residuals
    predictions = np.zeros((len(RIDGE_PENALTIES), scores.size))
    for fold in folds:
        held_out = np.repeat(fold, scores[0].size)  # From questions to rows.
        test_features = features[held_out]
        # Subtracting the held-out rows is faster than multiplying the training rows again.
        train_gram = gram - test_features.T @ test_features
        train_moments = moments - test_features.T @ residuals[held_out]
        for index, penalty in enumerate(RIDGE_PENALTIES):
            coefficients = _solve_ridge(train_gram, train_moments, penalty * (~held_out).sum())
            predictions[index, held_out] = test_features @ coefficients
    return scores + predictions.reshape(-1, *scores.shape)


def _compute_residuals(scores: np.ndarray) -> np.ndarray:
    return (average_over_permutations(scores) - scores).ravel()


def _solve_ridge(gram: np.ndarray, moments: np.ndarray, penalty: float) -> np.ndarray:
    """Return the w that minimizes |X w - y|^2 + penalty |w|^2, given `gram` = X'X and `moments` = X'y."""
    regularized = gram.copy(order="F")  # LAPACK would copy a row-major array again.
    regularized[np.diag_indices_from(gram)] += penalty
    factorization = cho_factor(regularized, overwrite_a=True, check_finite=False)
    return cho_solve(factorization, moments, check_finite=False)


def _build_features(scores: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the design matrix, each position's mean hidden state, and the divisor of each column.

    There is one row per score. The columns are the one-hot position, its product with the score, and the
    option's hidden state.
    """
    label_count = scores.shape[-1]
    states = states.astype(np.float32)
    state_means = states.mean(axis=(0, 1))
    positions = np.broadcast_to(np.eye(label_count), (*scores.shape, label_count))
    blocks = [positions, positions * scores[..., None], states - state_means]
    features = np.concatenate(blocks, axis=-1, dtype=np.float32)
    features -= features.mean(axis=2, keepdims=True)  # A term that all options share changes no answer.
    features = features.reshape(scores.size, -1)
    feature_scales = features.std(axis=0) + 1e-3
    feature_scales[: 2 * label_count] /= 100  # Offsets and slopes are too few to overfit: penalize them less.
    return features / feature_scales, state_means, feature_scales
