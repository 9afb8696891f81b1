"""The validation of pairs, which scoring, masked models and training share."""

import numpy as np
import pytest

import bias_lab as bl
from bias_lab.models.prompts import to_pairs


@pytest.mark.parametrize("pair", [("a", "b"), ["a", "b"], np.array(["a", "b"])])
def test_any_ordered_pair_becomes_a_tuple(pair):
    assert to_pairs(iter([pair])) == to_pairs([pair], texts_only=True) == [("a", "b")]


@pytest.mark.parametrize(
    "item", ["ab", 7, None, ("a",), ("a", "b", "c"), ("a", 1), (1, "a"), {"a", "b"}, {"a": "x", "b": "y"}]
)
def test_invalid_pair_is_rejected_with_its_index(item):
    with pytest.raises(bl.BiasLabError, match="Item 1 is not a pair"):
        to_pairs([("a", "b"), item])


def test_texts_only_rejects_a_chat():
    pairs = [(bl.Chat.of(["a"]), "b")]
    assert to_pairs(pairs) == pairs
    with pytest.raises(bl.BiasLabError, match="two texts"):
        to_pairs(pairs, texts_only=True)
