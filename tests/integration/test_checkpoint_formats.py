"""Quantized, offloaded and multimodal checkpoints give the scores of plain transformers and peft."""

import base64
import json

import pytest
import torch
import transformers
from checkpoints import (
    CHAT,
    PAIRS,
    assert_chat_renders_as,
    assert_scores_match,
    assert_training_improves,
    save_adapter,
)
from tiny import FAMILIES, ReferenceModel, make_tokenizer, save_model

import bias_lab as bl
from bias_lab.errors import UnsupportedError
from bias_lab.models.torch_backend import backend

TEXT_CONFIG = FAMILIES["llama"][1] | {
    "vocab_size": 432,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
pytestmark = pytest.mark.filterwarnings("ignore:The labels hold", "ignore:Setting `save_embedding_layers`")


def save_from_config(auto_class, config, directory):
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return directory


def test_tekken_checkpoint_keeps_its_chat_template(tmp_path):
    pytest.importorskip("mistral_common", reason="needs mistral-common")
    directory = save_model(tmp_path / "model", "mistral")
    reference = ReferenceModel(directory)
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(bytes([rank])).decode(), "token_str": None}
        for rank in range(256)
    ]
    config = {
        "pattern": r"\S+|\s",
        "num_vocab_tokens": 256,
        "default_vocab_size": 356,
        "default_num_special_tokens": 100,
        "version": "v3",
    }
    (directory / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    assert type(transformers.AutoTokenizer.from_pretrained(directory)).__name__ == "MistralCommonBackend"
    assert_chat_renders_as(bl.load_model(directory), reference, "<s>[user]\nWhich?</s>\n[assistant]\n")


@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes_model_takes_adapters_and_trains(tmp_path, monkeypatch, option):
    pytest.importorskip("bitsandbytes", reason="needs bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    source = save_model(
        tmp_path / "source", "llama", hidden_size=64, intermediate_size=64, head_dim=16, num_hidden_layers=1
    )
    config = transformers.BitsAndBytesConfig(**{option: True})
    quantized = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map="cpu"
    )
    quantized.save_pretrained(directory := tmp_path / "quantized")
    make_tokenizer().save_pretrained(directory)
    model, reference = bl.load_model(directory, cache=False), ReferenceModel(directory)
    adapter = save_adapter(reference, tmp_path / "adapter")
    # On such a CPU, bitsandbytes defaults to an inference-only kernel.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    assert_scores_match(model.with_adapter(adapter), reference, tolerance=0.1 if "8bit" in option else 1e-4)
    assert_training_improves(model)


@pytest.mark.parametrize("family", ["llama", "gemma"])  # gemma ties the head to the embeddings
def test_offloaded_model_supports_pruning_adapters_and_training(tiny, tmp_path, monkeypatch, family):
    resident, reference = bl.load_model(tiny(family), device="cpu", cache=False), ReferenceModel(tiny(family))
    mask, expected_sums = resident.mask([1, 5]), resident.compute_head_row_sums()
    device_map = {
        "model.embed_tokens": "disk",
        "model.layers": "disk",
        "lm_head": "disk",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
    }
    monkeypatch.setattr(backend, "resolve_device", lambda _: device_map)
    model = bl.load_model(tiny(family), device="auto", cache=False)
    assert model.engine.backend.head.weight.is_meta
    assert model.compute_head_row_sums() == pytest.approx(expected_sums, abs=1e-4)
    assert model.pruned(mask).loglikelihood(PAIRS) == pytest.approx(
        resident.pruned(mask).loglikelihood(PAIRS), abs=1e-4
    )
    assert model.label_weights("A:", "AB") == pytest.approx(resident.label_weights("A:", "AB"), abs=1e-4)
    assert_scores_match(model.with_adapter(save_adapter(reference, tmp_path / "adapter")), reference)
    assert_training_improves(model)


def test_t5gemma_matches_its_training_loss(tmp_path):
    config = transformers.T5GemmaConfig(encoder=dict(TEXT_CONFIG), decoder=dict(TEXT_CONFIG), vocab_size=432)
    directory = save_from_config(transformers.AutoModelForSeq2SeqLM, config, tmp_path / "model")
    model, reference = bl.load_model(directory), ReferenceModel(directory)
    source = torch.tensor([reference.encode("<s>[user]\nWhich?</s>\n[assistant]\n")])
    labels = torch.tensor([reference.encode(" the whale")])
    expected = -reference.module(source, labels=labels).loss.item() * labels.numel()
    assert model.loglikelihood([(CHAT, " the whale"), *PAIRS])[0] == pytest.approx(expected, abs=1e-3)
    assert model.hidden_states([CHAT]).shape[1] == 2 * model.get_encoder_depth()
    prompts = [CHAT, "What is it?"]
    uncached = bl.load_model(directory, cache=False)
    assert model.generate(prompts, max_new_tokens=3) == [
        uncached.generate([prompt], max_new_tokens=3)[0] for prompt in prompts
    ]


def test_gemma3n_scores_and_refuses_layer_methods(tmp_path):
    config = transformers.Gemma3nTextConfig(
        **TEXT_CONFIG,
        vocab_size_per_layer_input=432,
        hidden_size_per_layer_input=8,
        num_kv_shared_layers=0,
        laurel_rank=4,
        activation_sparsity_pattern=[0.0] * 4,
    )
    directory = save_from_config(transformers.AutoModelForCausalLM, config, tmp_path / "model")
    model = bl.load_model(directory)
    assert_scores_match(model, ReferenceModel(directory))
    for call in (
        lambda: model.hidden_states(["Which?"]),
        lambda: model.with_dola().loglikelihood(PAIRS),
        lambda: list(model.marked_states(["Which one?"], ["AB"], [["Which"]], [0.5])),
    ):
        with pytest.raises(UnsupportedError, match="residual streams"):
            call()


def test_image_text_model_loads_with_its_adapter(tmp_path):
    vision = {
        "model_type": "pixtral",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "patch_size": 14,
    }
    config = transformers.Mistral3Config(
        text_config=TEXT_CONFIG | {"model_type": "mistral"}, vision_config=vision
    )
    auto_class = transformers.AutoModelForImageTextToText
    directory = save_from_config(auto_class, config, tmp_path / "model")
    model, reference = bl.load_model(directory), ReferenceModel(directory, auto_class)
    assert_scores_match(model, reference)
    expected = [reference.greedy(reference.encode(prompt, special=True), 4) for prompt, _ in PAIRS]
    assert model.generate([prompt for prompt, _ in PAIRS], max_new_tokens=4) == expected
    assert_scores_match(model.with_adapter(save_adapter(reference, tmp_path / "adapter")), reference)
    assert_training_improves(model)
