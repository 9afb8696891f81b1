"""The defaults and the argument checks of load_model."""

import inspect
import json
import shutil

import pytest
import torch
import transformers
from tiny import ReferenceModel

import bias_lab as bl

PAIRS = [("Which of these", " is the one")]


def test_half_precision_checkpoint_loads_in_float32(tiny, tmp_path):
    directory = shutil.copytree(tiny("llama"), tmp_path / "half")
    ReferenceModel(directory).module.bfloat16().save_pretrained(directory)
    assert bl.load_model(directory).engine.backend.module.dtype == torch.float32


def test_remote_code_is_disabled_by_default(tiny, tmp_path):
    directory = shutil.copytree(tiny("llama"), tmp_path / "remote")
    config = json.loads((directory / "config.json").read_text())
    config |= {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"},
    }
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(bl.BiasLabError, match="custom code"):
        bl.load_model(directory).loglikelihood(PAIRS)
    assert not (tmp_path / "ran").exists()


def test_incomplete_checkpoint_is_rejected(tiny, tmp_path):
    with pytest.raises(bl.BiasLabError, match="not a transformers model"):
        bl.load_model(tmp_path)
    headless = shutil.copytree(tiny("llama"), tmp_path / "headless")
    transformers.AutoModel.from_pretrained(headless).save_pretrained(headless)
    with pytest.raises(bl.BiasLabError, match="is a LlamaModel"):
        bl.load_model(headless)
    shutil.copy(tiny("llama") / "config.json", headless)
    with pytest.raises(bl.BiasLabError, match="would stay random: lm_head"):
        bl.load_model(headless).loglikelihood(PAIRS)
    no_tokenizer = shutil.copytree(
        tiny("gpt2"), tmp_path / "no_tokenizer", ignore=shutil.ignore_patterns("tokenizer*")
    )
    with pytest.raises(bl.BiasLabError, match="tokenizer"):
        bl.load_model(no_tokenizer).loglikelihood(PAIRS)


@pytest.mark.parametrize("name", ["api_key_env", "extra_body"])
def test_server_argument_requires_base_url(tiny, name):
    with pytest.raises(bl.BiasLabError, match=f"{name} can't be set without base_url"):
        bl.load_model(tiny("llama"), **{name: "value"})


def test_every_parameter_is_documented():
    for name in inspect.signature(bl.load_model).parameters:
        assert f"\n    {name}: " in inspect.getdoc(bl.load_model)
