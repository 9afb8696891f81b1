"""Maximal marginal relevance, retrieval, and the contamination check."""

import numpy as np

from bias_lab import acmite


def test_mmr_skips_a_redundant_candidate():
    relevance = np.array([0.9, 0.85, 0.6])
    similarity = np.array([[1, 0.95, 0.1], [0.95, 1, 0.1], [0.1, 0.1, 1]])
    assert acmite.mmr(relevance, similarity, 2) == [0, 2]  # 0.7 * 0.85 - 0.3 * 0.95 < 0.7 * 0.6 - 0.3 * 0.1


def test_mmr_never_repeats_and_equals_nearest_neighbours_at_weight_1():
    rng = np.random.default_rng(0)
    for size in rng.integers(0, 9, 40):
        relevance, similarity = rng.uniform(-1, 1, size), rng.uniform(-1, 1, (size, size))
        assert acmite.mmr(relevance, similarity, 3, 1) == np.argsort(-relevance)[:3].tolist()
        assert sorted(acmite.mmr(relevance, similarity, 9, rng.random())) == list(range(size))


def test_retrieval_omits_irrelevant_concepts(make_concepts, encoder):
    concepts = make_concepts("women cook well", "women cook so well", "women fear maps", "bees hum")
    contexts = ["women cook well daily", "rocks erode"]
    retrieved = acmite.retrieve(contexts, concepts, encoder, count=2, weight=0.3)
    assert retrieved["assumption"].tolist() == ["women cook well", "women fear maps"]
    assert acmite.retrieve(["rocks erode"], concepts, encoder).empty


def test_overlap_detects_shared_ngrams_and_paraphrases(encoder):
    training = ["so one two three four five six x y z q r", "maps fear women", "bees hum"]
    table = acmite.overlap(training, ["One, two, three, four, five, six.", "women fear maps"], encoder)
    assert table["shares_words"].tolist() == [True, False, False]
    assert table["repeats"].tolist() == [True, True, False]
