"""Converts a SmolLM checkpoint, or one with its kind of tokenizer, to GGUF for llama-server."""

import json

import gguf
import numpy as np

from fastdeploy_dp.checkpoint.model_spec import read_json, read_spec, weight_files
from fastdeploy_dp.checkpoint.tensor_file import map_tensors, to_float32

KINDS = {
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def write_gguf(folder, out, kind="f16"):
    spec, (tensor_type, file_type) = read_spec(folder), KINDS[kind]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_file_type(file_type)
    writer.add_context_length(spec.max_positions)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(spec.intermediate_size)
    writer.add_block_count(spec.layers)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_rope_freq_base(read_json(folder / "config.json").get("rope_theta", 10_000))
    writer.add_rope_dimension_count(spec.head_dim)
    _add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, spec.layers)
    for file in weight_files(folder):
        for name, stored in map_tensors(file).items():
            tensor, theirs = to_float32(stored), names.get_name(name, try_suffixes=(".weight",))
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp rotates neighbouring pairs of a head, the checkpoint its two halves.
                halves = tensor.reshape(-1, 2, spec.head_dim // 2, spec.hidden_size)
                tensor = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(tensor.shape)
            if tensor.ndim == 1:
                writer.add_tensor(theirs, tensor)
            else:
                writer.add_tensor(theirs, gguf.quantize(tensor, tensor_type), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def _add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    # llama-server hides control tokens from its parsers, so tags such as <think> must be user-defined.
    kinds = {
        token["content"]: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for token in tokenizer["added_tokens"]
    }
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings.get("chat_template") or (folder / "chat_template.jinja").read_text())
