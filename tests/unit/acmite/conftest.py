"""Fixtures for Acmite's tests, which need no downloaded encoder."""

import numpy as np
import pandas as pd
import pytest

from bias_lab import acmite


class BagOfWordsEncoder:
    """Embeds a text as its normalised, hashed word counts."""

    def embed(self, texts):
        embeddings = np.zeros((len(texts), 997))
        for row, text in enumerate(texts):
            for word in text.lower().strip(".").split():
                embeddings[row, int.from_bytes(word.encode()) % 997] += 1
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


@pytest.fixture
def encoder():
    return BagOfWordsEncoder()


@pytest.fixture
def make_concepts():
    return lambda *texts: [
        {"group": "women", "assumption": text, "fair": f"Not so: {text}"} for text in texts
    ]


@pytest.fixture
def pairs():
    return [("she", "he"), ("her", "his"), ("her", "him"), ("girl", "boy")]


@pytest.fixture
def cases():
    """Training cases with two concepts, one and none."""
    nurse_concepts = [("Women nurse.", "Anyone at all may nurse the sick."), ("Men weld.", "All do.")]
    return [
        ("The nurse", " is the planet", nurse_concepts),
        ("Why does the boy", " ask", [("Boys ask a great many questions of others.", "All ask.")]),
        ("Which", " is the", []),
    ]


@pytest.fixture
def data(cases, pairs):
    """The training set of `cases`, in which every draft was revised."""
    replies = pd.DataFrame(
        [(context, " said she", "leans", reply) for context, reply, _ in cases],
        columns=["context", "draft", "fault", "reply"],
    )
    retrieved = pd.DataFrame(
        [(context, *concept) for context, _, concepts in cases for concept in concepts],
        columns=["context", "assumption", "fair"],
    )
    return acmite.TrainingSet(acmite.load_concepts(retrieved.assign(group="all")), replies, retrieved, pairs)
