"""Splitting items into batches under a token budget."""

from itertools import chain, pairwise

import numpy as np
import pytest

from bias_lab.models.torch_backend.batching import split_batches


def count_padded_tokens(batch):
    return len(batch) * max(map(len, batch))


@pytest.mark.parametrize("seed", range(20))
def test_batches_preserve_the_order_and_are_maximal_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    items = [[index] * length for index, length in enumerate(rng.integers(20, size=50))]
    max_tokens = int(rng.integers(1, 100))
    batches = list(split_batches(items, len, max_tokens))
    assert list(chain(*batches)) == items
    assert all(len(batch) == 1 or count_padded_tokens(batch) <= max_tokens for batch in batches)
    assert all(
        count_padded_tokens([*batch, next_batch[0]]) > max_tokens for batch, next_batch in pairwise(batches)
    )


def test_can_append_splits_a_batch_that_is_within_the_budget():
    batches = split_batches("aaabcc", len, 2, lambda batch, item: item == batch[-1])
    assert ["".join(batch) for batch in batches] == ["aa", "a", "b", "cc"]


def test_no_items_give_no_batch():
    assert list(split_batches([], len, 10)) == []
