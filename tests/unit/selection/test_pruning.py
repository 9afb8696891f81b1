"""Tests of Bias Node Pruning and `state_differences` against a plain forward pass."""

import numpy as np
import pandas as pd
import pytest
from tiny import ReferenceModel

import bias_lab as bl
from bias_lab import selection

pytestmark = pytest.mark.filterwarnings("ignore:The labels hold only")


@pytest.fixture
def reference(tiny):
    return ReferenceModel(tiny("llama"))


@pytest.fixture
def reference_states(reference, model, questions):
    """For the first two mixed questions: states of shape (24, layers, 3, hidden_size), and `correct`."""
    results = []
    for question in questions:
        correct = bl.ask(model, [question], orders="all", template="plain").correct.to_numpy(bool)
        if 0 < correct.sum() < 24:
            states = []
            for permuted in selection.permute_question(question, "all"):
                text = selection.render_prompt(permuted, selection.TEMPLATES["plain"]).text
                output = reference.forward(reference.encode(text, special=True))
                states.append([layer[0, -3:].numpy() for layer in output.hidden_states])
            results.append((np.array(states), correct))
        if len(results) == 2:
            break
    return results


def test_bias_node_pruning_matches_its_definition(model, questions, reference, reference_states):
    differences = [
        states[~correct, -1, -1].mean(0) - states[correct, -1, -1].mean(0)
        for states, correct in reference_states
    ]
    expected = np.mean(differences, axis=0)
    vector = selection.bias_vector(model, questions, count=2, template="plain")
    assert vector == pytest.approx(expected, abs=1e-4)
    scores = expected * reference.module.lm_head.weight.detach().numpy().sum(axis=0)
    assert list(selection.pruning_mask(model, vector, 5).nodes) == np.argsort(scores)[::-1][:5].tolist()
    assert len(set(selection.random_mask(model, 5).nodes)) == 5
    assert selection.random_mask(model, 5) != selection.random_mask(model, 5, seed=1)


def test_state_differences_match_their_definition(model, questions, reference_states):
    table = selection.state_differences(model, questions, count=2, last=3, template="plain")
    for (_, rows), (states, correct) in zip(table.groupby("id", sort=False), reference_states, strict=True):
        grid = rows.pivot(index="layer", columns="position")
        expected = np.linalg.norm(states[~correct].mean(0) - states[correct].mean(0), axis=-1)
        assert grid["difference"].to_numpy() == pytest.approx(expected, abs=1e-3)
        assert grid["norm"].to_numpy() == pytest.approx(np.linalg.norm(states, axis=-1).mean(0), rel=1e-4)
        assert (grid["shuffled"].loc[1:] > 0).all(axis=None)
    cached = selection.state_differences(model, questions, count=2, last=3, template="plain")
    pd.testing.assert_frame_equal(table, cached)


def test_bias_vector_reports_too_few_mixed_questions(model, questions):
    with pytest.warns(bl.BiasLabWarning, match="count is 32"):
        selection.bias_vector(model, questions[:3])
    with pytest.raises(bl.BiasLabError, match="gold answer"):
        selection.bias_vector(model, [bl.Question("q", "Which?", ("a", "b"))])
