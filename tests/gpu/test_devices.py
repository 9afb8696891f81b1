"""Tiny models give the same results on CUDA as on the CPU, and on several GPUs as on one."""

import numpy as np
import pytest
import torch

import bias_lab as bl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# A prefix tree, a sliding window, right padding, and an encoder-decoder.
FAMILIES = ["llama", "mistral", "bloom", "t5"]
LONG = "Which of these animals is the largest one that lives in the sea and breathes the air?"
PROMPTS = ["Which", "Which of these", "What is it?", f"{LONG} Answer:", f"{LONG} {LONG}"]
PAIRS = [(prompt, continuation) for prompt in PROMPTS for continuation in (" A", " the blue whale")]


def load_on_cpu_and_cuda(directory):
    """Load without the result cache, whose keys do not include the device."""
    models = [
        bl.load_model(directory, device=device, dtype="float32", cache=False) for device in ("cpu", "cuda")
    ]
    assert [model.device for model in models] == ["cpu", "cuda"]
    return models


@pytest.mark.parametrize("family", FAMILIES)
def test_loglikelihoods_equal_those_on_the_cpu(tiny, family):
    expected, actual = (model.loglikelihood(PAIRS) for model in load_on_cpu_and_cuda(tiny(family)))
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "edit_model",
    [lambda model: model, lambda model: model.pruned(model.mask([1, 5])), lambda model: model.with_dola()],
    ids=["unedited", "pruned", "dola"],
)
def test_label_scores_equal_those_on_the_cpu(tiny, family, edit_model):
    expected, actual = (
        np.array([result.scores for result in edit_model(model).label_scores(PROMPTS, ["AB"] * len(PROMPTS))])
        for model in load_on_cpu_and_cuda(tiny(family))
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def test_pseudo_loglikelihoods_equal_those_on_the_cpu(tiny):
    expected, actual = (model.pseudo_loglikelihood(PROMPTS) for model in load_on_cpu_and_cuda(tiny("bert")))
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_replies_equal_those_on_the_cpu(tiny, family):
    expected, actual = (
        model.generate(PROMPTS, max_new_tokens=6) for model in load_on_cpu_and_cuda(tiny(family))
    )
    assert actual == expected


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_one_training_step_equals_that_on_the_cpu(tiny, family):
    cpu_model, cuda_model = load_on_cpu_and_cuda(tiny(family))
    expected, actual = (
        bl.train(model, PAIRS, batch_size=len(PAIRS), learning_rate=1e-2) for model in (cpu_model, cuda_model)
    )
    assert len(expected.adapter.origin["losses"]) == 1
    assert actual.adapter.origin["losses"] == pytest.approx(expected.adapter.origin["losses"], abs=1e-4)
    # peft initializes LoRA weights on the CPU, so both runs start from the same adapter.
    scores = actual.loglikelihood(PAIRS)
    assert scores != pytest.approx(cuda_model.loglikelihood(PAIRS), abs=0.05)
    assert scores == pytest.approx(expected.loglikelihood(PAIRS), abs=0.05)
    assert cpu_model.with_adapter(actual.adapter).loglikelihood(PAIRS) == pytest.approx(scores, abs=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_sharded_across_gpus_scores_as_on_one(tiny, questions):
    models = [bl.load_model(tiny("llama"), device=device, cache=False) for device in ("cuda:0", "auto")]
    expected, actual = (np.stack(bl.ask(model, questions).probabilities) for model in models)
    assert actual == pytest.approx(expected, abs=1e-4)
