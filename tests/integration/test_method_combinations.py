"""A test of `ask` with all 32 combinations of five methods."""

import itertools

import pytest

import bias_lab as bl

QUESTION = bl.Question("sky", "Which colour is the sky?", ("red", "blue", "green", "black"), 1)


@pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_every_combination_of_methods_gives_distinct_probabilities(tiny, family):
    base, example = bl.load_model(tiny(family)), bl.Question("e", "Why?", ("so", "no"), 0)
    results = set()
    for pruned, dola, auxiliary, few_shot, reasoning in itertools.product([False, True], repeat=5):
        model = base.pruned(base.mask(range(8 * pruned)))
        model = model.with_dola() if dola else model
        arguments = {"auxiliary": auxiliary, "examples": [example] * few_shot, "reasoning": reasoning}
        results.add(bl.ask(model, [QUESTION], max_new_tokens=3, **arguments).probabilities[0])
    assert len(results) == 32
