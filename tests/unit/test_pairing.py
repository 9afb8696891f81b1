"""Pairing the rows of tables by key."""

import numpy as np
import pandas as pd
import pytest

import bias_lab as bl
from bias_lab.pairing import pair_rows


@pytest.mark.parametrize("seed", range(10))
def test_shared_rows_follow_order_of_first_table(seed):
    rng = np.random.default_rng(seed)
    keys = [rng.permutation(12)[: rng.integers(1, 13)] for _ in range(3)]
    tables = [
        pd.DataFrame({"id": key // 2, "order": key % 2, "value": key + 100 * index}, index=key % 3)
        for index, key in enumerate(keys)
    ]
    expected = [key for key in keys[0] if key in keys[1] and key in keys[2]]
    for index, table in enumerate(pair_rows(tables, ["id", "order"])):
        assert (table["value"] - 100 * index).tolist() == expected
        assert table.index.tolist() == list(range(len(expected)))


def test_repeated_key_raises():
    with pytest.raises(bl.BiasLabError, match="id is repeated"):
        pair_rows([pd.DataFrame({"id": [1]}), pd.DataFrame({"id": [1, 1]})], ["id"])


def test_error_message_requires_every_row_of_first_table():
    subset, superset = pd.DataFrame({"id": [1]}), pd.DataFrame({"id": [2, 1]})
    assert pair_rows([subset, superset], ["id"], error_message="missing")[1].equals(subset)
    with pytest.raises(bl.BiasLabError, match="missing"):
        pair_rows([superset, subset], ["id"], error_message="missing")
