"""A Llama model of Hugging Face as a GGUF file, laid out as llama.cpp's converter does it."""

import json
import subprocess

import gguf
import ml_dtypes
import numpy as np
import safetensors


def read_weights(folder):
    """As float32 arrays, without torch."""
    dtypes = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
    stored = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    return {
        name: np.frombuffer(held["data"], dtypes[held["dtype"]]).reshape(held["shape"]).astype("f4")
        for name, held in sorted(stored)
    }


def interleaved(weight, heads):
    """From the rotary halves of Hugging Face to the adjacent pairs of llama.cpp."""
    return weight.reshape(heads, 2, -1, weight.shape[-1]).swapaxes(1, 2).reshape(weight.shape)


def convert(folder, path, *, edit=None):
    """Write F16. `edit(tensors)` may plant a fault in the tensors, under their GGUF names."""
    config = json.loads((folder / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = {}
    for name, weight in read_weights(folder).items():
        count = heads.get(name.split(".")[-2])
        converted = interleaved(weight, count) if count else weight
        tensors[names.get_name(name, try_suffixes=(".weight",))] = converted
    if edit:
        edit(tensors)
    writer = gguf.GGUFWriter(path, "llama")
    _describe(writer, config)
    _add_vocabulary(writer, folder, config)
    for name, weight in tensors.items():
        writer.add_tensor(name, weight.astype("f2" if weight.ndim > 1 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantise(program, source, path, kind, *options):
    """`program` is `llama_cpp("llama-quantize")`, and `kind` such as "Q4_K_M"."""
    subprocess.run([program, *options, source, path, kind, "2"], check=True, capture_output=True)
    return path


def _describe(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def _add_vocabulary(writer, folder, config):
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | special
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[token in special] for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
