"""Tests of the hidden states and output weights that the self-distillation methods read from a model."""

import numpy as np
import pytest
import torch
from tiny import FAMILIES, ReferenceModel

import bias_lab as bl
from bias_lab.selection.distillation import center_scores


@pytest.mark.parametrize("family", FAMILIES)
def test_marked_states_equal_a_plain_forward_pass(tiny, family, forward_pass_sizes):
    model, reference = bl.load_model(tiny(family)), ReferenceModel(tiny(family))
    model.engine.backend.max_batch_tokens = 48  # Forces several batches that share prefixes.
    pieces = [[" A. sun", " B. moon"], [" A. sun", " B. wind"], [" A. moon", " B. sun"]] * 2
    stems = ["Which of these is the hottest?"] * 3 + ["Why?"] * 3
    prompts = [stem + "".join(options) + "\nAnswer:" for stem, options in zip(stems, pieces, strict=True)]
    labels = ["AB"] * 6
    results = list(model.marked_states(prompts, labels, pieces, [0.5, 1]))
    forward_pass_sizes.clear()
    cached = model.label_scores(prompts, labels)
    assert len(results) == 6 and not forward_pass_sizes
    uncached = bl.load_model(tiny(family), cache=False).label_scores(prompts, labels)

    for index, result, states in results:
        assert result.scores == pytest.approx(uncached[index].scores, abs=1e-4)
        assert result.scores == pytest.approx(cached[index].scores)
        output = reference.forward(reference.encode(prompts[index], special=True))
        layers = output.encoder_hidden_states if reference.seq2seq else output.hidden_states
        selected_layers = torch.stack([layers[round((len(layers) - 1) / 2)], layers[-1]])
        for piece_count in (1, 2):
            prefix = stems[index] + "".join(pieces[index][:piece_count])
            end = len(reference.encode(prefix, special=not reference.seq2seq))
            boundary_states = selected_layers[:, 0, end - 1 : end + 1]
            expected = (boundary_states / boundary_states.square().mean(-1, keepdim=True).sqrt()).mean(1)
            assert states[:, piece_count - 1] == pytest.approx(expected.numpy(), abs=3e-3)


@pytest.mark.parametrize("family", ["llama", "granite", "cohere", "phi", "t5", "bart"])
def test_label_weights_predict_the_effect_of_pruning(tiny, family):
    """With one token per label, the prediction is exact for any logit scale or output bias."""
    model, prompt, labels, nodes = bl.load_model(tiny(family)), "Answer:", ("x", "y", "z"), [2, 9]
    tokenizer = model.engine.backend.prompt_tokenizer
    tokenizer._encode_label_variants = lambda *_: ([tokenizer.encode(label) for label in labels], [0, 1, 2])
    [before] = model.label_scores([prompt], [labels])
    [after] = model.pruned(model.mask(nodes)).label_scores([prompt], [labels])
    expected = model.final_states([prompt], [labels])[0, nodes] @ model.label_weights(prompt, labels)[nodes]
    assert center_scores(before.scores - after.scores) == pytest.approx(expected, abs=1e-4)
    assert np.abs(expected).max() > 1e-3
