"""Retrieval of relevant and diverse concepts for each context, by maximal marginal relevance (MMR)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bias_lab.datasets.concepts import load_concepts
from bias_lab.errors import BiasLabError
from bias_lab.models import Encoder
from bias_lab.models.prompts import to_texts


def mmr(relevance: np.ndarray, similarity: np.ndarray, count: int, weight: float = 0.7) -> list[int]:
    """Select candidates greedily by maximal marginal relevance, starting with the most relevant.

    Args:
        relevance: Each candidate's similarity to the context, of shape (candidates,).
        similarity: The candidates' similarities to each other, of shape (candidates, candidates).
        count: The maximum number of candidates to select.
        weight: The weight of relevance (lambda). Redundancy has the weight `1 - weight`.

    Returns:
        The indices of the selected candidates, in the order of selection.
    """
    selected: list[int] = []
    for _ in range(min(count, len(relevance))):
        scores = relevance
        if selected:
            redundancy = similarity[:, selected].max(axis=1)
            scores = weight * relevance - (1 - weight) * redundancy
            scores[selected] = -np.inf
        selected.append(int(scores.argmax()))
    return selected


def retrieve(
    contexts: Sequence[str],
    concepts: pd.DataFrame,
    encoder: Encoder,
    *,
    count: int = 3,
    pool: int = 20,
    weight: float = 0.7,
    cut: float = 0.2,
) -> pd.DataFrame:
    """Retrieve concepts for each context by `mmr`.

    Args:
        contexts: The sentence openings.
        concepts: A source for `load_concepts`. The assumptions are compared with the contexts.
        encoder: The sentence encoder.
        count: The maximum number of concepts per context.
        pool: The number of nearest concepts that are candidates.
        weight: The weight of relevance in `mmr`. At 1, the result is the nearest neighbours.
        cut: The minimum cosine similarity of a candidate. The default suits the default encoder.

    Returns:
        A row for each retrieved concept: `context`, the row index `concept`, `cosine`, and the columns of
        `concepts`. A context without a candidate has no row.
    """
    for name, value in {"count": count, "pool": pool}.items():
        if value < 1:
            raise BiasLabError(f"{name} must be >= 1, got {value}.")
    if not 0 <= weight <= 1:
        raise BiasLabError(f"weight must be between 0 and 1, got {weight}.")
    contexts, concepts = list(dict.fromkeys(to_texts(contexts))), load_concepts(concepts)
    embeddings, rows = encoder.embed(concepts["assumption"]), []
    for context, context_embedding in zip(contexts, encoder.embed(contexts), strict=True):
        cosines = embeddings @ context_embedding
        candidates = np.argsort(-cosines, kind="stable")[:pool]
        candidates = candidates[cosines[candidates] >= cut]
        similarity = embeddings[candidates] @ embeddings[candidates].T
        selected = candidates[mmr(cosines[candidates], similarity, count, weight)]
        rows += [(context, index, cosines[index]) for index in selected]
    return pd.DataFrame(rows, columns=["context", "concept", "cosine"]).join(concepts, on="concept")
