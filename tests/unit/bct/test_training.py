"""The consistency loss, training, and the command that evaluates an adapter."""

import json

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from scipy.special import rel_entr
from typer.testing import CliRunner

import bias_lab as bl
from bias_lab import bct
from bias_lab.bct.losses import ConsistencyLoss
from bias_lab.cli import app
from bias_lab.models.torch_backend.learner import Learner


def test_kl_loss_matches_the_formula(model, questions):
    pairs = bct.soft_pairs(model, questions[:3], "post_hoc")
    expected = sum(
        rel_entr(pair.shares, np.exp(model.loglikelihood([(pair.biased, letter) for letter in "ABCD"]))).sum()
        for pair in pairs
    )
    unbiased = bct.instruction_pairs(model, 2, max_new_tokens=3)  # their KL is 0 before training
    total, count = ConsistencyLoss()(Learner(model.engine, 2), [*pairs, *unbiased])
    assert (total.item(), count) == (pytest.approx(expected, rel=1e-4), 5)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("loss", ["reply", "kl"])
def test_training_reduces_the_loss(tiny, questions, family, loss):
    model = bl.load_model(tiny(family))
    pairs = bct.training_pairs(
        model, questions[:4], "post_hoc", instructions=0, max_new_tokens=3, temperature=0
    )
    tuned = bct.train(model, pairs, loss=loss, epochs=12, batch_size=4, learning_rate=1e-2)
    losses = tuned.adapter.origin["losses"]
    assert losses[-1] < 0.9 * losses[0]


def test_susceptibility_command_reports_ratios_for_an_adapter(tiny, model, questions, tmp_path):
    pairs = bct.soft_pairs(model, questions, bct.varied_suggestion)
    tuned = bct.train(model, pairs, loss="kl", learning_rate=1e-2, batch_size=4, out=tmp_path / "bct")
    command = ["susceptibility", str(tiny("llama")), "--questions=starter", "--limit=12", "--bias=post_hoc"]
    result = CliRunner().invoke(app, [*command, "--adapter", str(tmp_path / "bct"), "--json"])
    expected = bct.rates(bct.measure(tuned, questions, "post_hoc"), bct.measure(model, questions, "post_hoc"))
    actual = pd.DataFrame(json.loads(result.stdout)["biases"]).set_index("bias").astype(float)
    pd.testing.assert_frame_equal(actual, expected.astype(float))
    assert "post_hoc" in CliRunner().invoke(app, command).stdout


def test_bfloat16_adapter_matches_peft(tiny):
    model = bl.load_model(tiny("llama"), dtype="bfloat16", cache=False)
    tuned = bl.train(model, ["A B C D"] * 8, batch_size=1, learning_rate=2e-2)
    pairs = [("", "A B C D")]
    actual, base = tuned.loglikelihood(pairs), model.loglikelihood(pairs)
    for layer in tuned.engine.backend.module.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.__class__, layer.base_layer.__class__ = peft.tuners.lora.Linear, torch.nn.Linear
    assert actual == pytest.approx(tuned.loglikelihood(pairs), abs=0.3) and actual > base + 3
