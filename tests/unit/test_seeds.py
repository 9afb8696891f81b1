"""Digests and tie-breaking."""

from collections import Counter

import numpy as np

from bias_lab.seeds import break_tie, digest


def test_numpy_values_hash_like_python_values():
    assert digest(np.int64(1), np.array([2, 3])) == digest(1, [2, 3]) != digest([1, 2], 3)


def test_ties_break_uniformly_and_reproducibly():
    candidates = np.array([1, 3, 4])
    choices = [break_tie(candidates, "test", index) for index in range(900)]
    assert choices == [break_tie(candidates, "test", index) for index in range(900)]
    counts = Counter(choices)
    assert set(counts) == {1, 3, 4} and min(counts.values()) > 250
