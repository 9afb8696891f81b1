"""Converts a SmolLM2 or SmolLM3 checkpoint to an 8-bit GGUF file for llama.cpp. It needs the gguf package.

python experiments/write_gguf.py HuggingFaceTB/SmolLM3-3B smollm3.gguf
"""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import transformers
import typer

# By model_type: llama.cpp's architecture, and its name for the tokenizer's splitting rule.
FORMATS = {"llama": (gguf.MODEL_ARCH.LLAMA, "smollm"), "smollm3": (gguf.MODEL_ARCH.SMOLLM3, "llama-bpe")}


def write_gguf(name: str, path: Path) -> None:
    """Write the checkpoint `name`, a Hub id or a directory, to the new file `path` with Q8_0 matrices."""
    if path.exists():
        raise typer.BadParameter(f"{path} already exists.")
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    config = module.config
    architecture, pretokenizer = FORMATS[config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    add_hyperparameters(writer, config)
    add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(name), pretokenizer)

    weights = dict(module.named_parameters())  # lists tied weights once
    write_tensors(writer, architecture, module, weights, gguf.GGMLQuantizationType.Q8_0)


def add_hyperparameters(writer: gguf.GGUFWriter, config: Any) -> None:
    """Add the dimensions, the normalization's epsilon and the RoPE base in `config` to `writer`."""
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def write_tensors(
    writer: gguf.GGUFWriter,
    architecture: gguf.MODEL_ARCH,
    module: Any,
    weights: dict[str, Any],
    matrix_dtype: gguf.GGMLQuantizationType,
) -> None:
    """Add the `weights` of `module` under the names of `architecture`, then write and close the file."""
    tensor_names = gguf.get_tensor_name_map(architecture, module.config.num_hidden_layers)
    head_size = module.model.layers[0].self_attn.head_dim
    for parameter_name, parameter in weights.items():
        weight = parameter.detach().float()
        if "q_proj" in parameter_name or "k_proj" in parameter_name:  # llama.cpp interleaves RoPE's halves
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        dtype = matrix_dtype if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        tensor_name = tensor_names.get_name(parameter_name, try_suffixes=[".weight"])
        writer.add_tensor(str(tensor_name), gguf.quantize(weight.numpy(), dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, pretokenizer: str) -> None:
    """Add the byte-level BPE `tokenizer` and its chat template to `writer`."""
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pretokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    token_types = [gguf.TokenType.NORMAL] * len(tokenizer)
    for index, token in tokenizer.added_tokens_decoder.items():
        token_types[index] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    writer.add_token_types(token_types)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    # SmolLM3's template prints today's date. This is the constant that bias_lab gives a local model.
    writer.add_chat_template(re.sub(r"strftime_now\([^)]*\)", '"26 Jul 2024"', tokenizer.chat_template))


if __name__ == "__main__":
    typer.run(write_gguf)
