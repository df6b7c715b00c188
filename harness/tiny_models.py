"""Seeded random checkpoints in the Hugging Face layout, small enough to load in a moment."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import shake_256
from pathlib import Path
from typing import Any

import numpy as np

from fastdeploy_dp.checkpoint.model_spec import weight_files
from fastdeploy_dp.checkpoint.tensor_file import map_tensors, to_float32, write_tensors

AGENT_MODEL = Path(__file__).with_name("agent_model")  # trained, not random; see train_agent_model.py
SPECIAL_TOKENS = {"<|endoftext|>": 256, "<|im_start|>": 257, "<|im_end|>": 258}
EOS = SPECIAL_TOKENS["<|im_end|>"]
VOCAB_SIZE = 259
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@dataclass(frozen=True)
class _Family:
    architecture: str
    model_type: str
    dtype: str
    tied: bool
    shards: int = 1
    biased: tuple[str, ...] = ()
    config: dict[str, Any] = field(default_factory=dict)


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
FAMILIES = {
    "llama": _Family("LlamaForCausalLM", "llama", "bfloat16", tied=True),
    "llama3": _Family(
        "LlamaForCausalLM", "llama", "float16", tied=False, shards=3, config={"rope_scaling": _LLAMA3_ROPE}
    ),
    "yarn": _Family(
        "Qwen2ForCausalLM",
        "qwen2",
        "bfloat16",
        tied=True,
        biased=("q", "k", "v"),
        config={"rope_scaling": _YARN},
    ),
    "smollm3": _Family(
        "SmolLM3ForCausalLM",
        "smollm3",
        "bfloat16",
        tied=True,
        config={"no_rope_layer_interval": 2, "pad_token_id": 0},
    ),
    "gemma3": _Family(
        "Gemma3ForCausalLM",
        "gemma3_text",
        "bfloat16",
        tied=False,
        config={
            "num_hidden_layers": 3,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 96,
            "sliding_window": 19,
            "sliding_window_pattern": 2,
            "rope_theta": 1e6,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "qwen2": _Family(
        "Qwen2ForCausalLM",
        "qwen2",
        "float32",
        tied=True,
        biased=("q", "k", "v"),
        config={"num_key_value_heads": 4},
    ),
    "qwen3": _Family("Qwen3ForCausalLM", "qwen3", "bfloat16", tied=False, shards=2, config={"head_dim": 32}),
    "ernie4_5": _Family(
        "Ernie4_5ForCausalLM",
        "ernie4_5",
        "float16",
        tied=True,
        biased=("q", "k", "v", "o", "gate", "up", "down"),
        config={"use_bias": True, "head_dim": 24, "num_key_value_heads": 1},
    ),
    "granitemoe": _Family(
        "GraniteMoeForCausalLM",
        "granitemoe",
        "bfloat16",
        tied=True,
        config={
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "intermediate_size": 40,
            "embedding_multiplier": 0.7,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.8,
            "logits_scaling": 1.25,
        },
    ),
    "mixtral": _Family(
        "MixtralForCausalLM",
        "mixtral",
        "float32",
        tied=False,
        shards=2,
        config={"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": None},
    ),
    "qwen3_moe": _Family(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        "bfloat16",
        tied=False,
        config={
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 48,
            "norm_topk_prob": False,
        },
    ),
    "ernie4_5_moe": _Family(
        "Ernie4_5_MoeForCausalLM",
        "ernie4_5_moe",
        "float16",
        tied=False,
        biased=("q", "k", "v", "o", "gate", "up", "down", "lm_head"),
        config={
            "use_bias": True,
            "num_hidden_layers": 3,
            "moe_layer_start_index": 1,
            "moe_num_experts": 8,
            "moe_k": 2,
            "moe_intermediate_size": 36,
            "moe_num_shared_experts": 2,
        },
    ),
}
MOE_FAMILIES = ("granitemoe", "mixtral", "qwen3_moe", "ernie4_5_moe")


def write_tiny_model(folder: Path, family: str = "llama", *, seed: int = 0, **overrides: Any) -> Path:
    """Token n is byte n, and the special tokens follow. `overrides` go into config.json."""
    kind = FAMILIES[family]
    config = {
        "architectures": [kind.architecture],
        "model_type": kind.model_type,
        "torch_dtype": kind.dtype,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": kind.tied,
        "bos_token_id": SPECIAL_TOKENS["<|im_start|>"],
        "eos_token_id": EOS,
        **kind.config,
        **overrides,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": CHAT_TEMPLATE, "eos_token": "<|im_end|>"})
    )
    tensors = {name: _narrow(values, kind.dtype) for name, values in _weights(config, kind, seed).items()}
    if kind.model_type == "ernie4_5_moe":  # its routers are saved in float32
        routers = [name for name in tensors if ".mlp.gate." in name or ".moe_statics." in name]
        tensors |= {name: tensors[name].astype(np.float32) for name in routers}
    _write_shards(folder, tensors, kind.shards)
    return folder


def edit_tensors(folder: Path, edit: Callable[[dict[str, np.ndarray]], object]) -> Path:
    """Has `edit` change the checkpoint's tensors, as float32, in place. Saves them as one file."""
    tensors = {n: to_float32(t) for file in weight_files(folder) for n, t in map_tensors(file).items()}
    edit(tensors)
    (folder / "model.safetensors").unlink(missing_ok=True)  # a running rank may have mapped it
    _write_shards(folder, tensors, 1)
    return folder


def _weights(config: dict[str, Any], kind: _Family, seed: int) -> dict[str, np.ndarray]:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    weights = {}

    def add(name: str, shape: tuple[int, ...], spread: float, centre: float = 0.0) -> None:
        # A hash, since numpy's generators may change between its versions.
        noise = np.frombuffer(shake_256(f"{seed} {name}".encode()).digest(2 * math.prod(shape)), "<i2")
        weights[name] = (centre + spread * noise.reshape(shape) / 32768).astype(np.float32)

    add("model.embed_tokens.weight", (config["vocab_size"], hidden), 0.5)
    add("model.norm.weight", (hidden,), 0.3, 1.0)
    if not config["tie_word_embeddings"]:
        add("lm_head.weight", (config["vocab_size"], hidden), 0.5)
        if "lm_head" in kind.biased:
            add("lm_head.bias", (config["vocab_size"],), 0.3)
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        add(f"{prefix}.input_layernorm.weight", (hidden,), 0.3, 1.0)
        add(f"{prefix}.post_attention_layernorm.weight", (hidden,), 0.3, 1.0)
        shapes = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
        shapes |= _expert_shapes(config, kind, layer) or _mlp_shapes("mlp", hidden, inner)
        for name, shape in shapes.items():
            # Large enough that the layers outweigh the embedding, or a tied model would repeat one token.
            add(f"{prefix}.{name}.weight", shape, 3 / math.sqrt(shape[-1]))
            if ".experts." not in name and name.endswith(tuple(f".{part}_proj" for part in kind.biased)):
                add(f"{prefix}.{name}.bias", shape[:1], 0.3)
        if kind.model_type == "ernie4_5_moe" and "mlp.gate" in shapes:
            add(f"{prefix}.mlp.moe_statics.e_score_correction_bias", (1, config["moe_num_experts"]), 0.1)
        for place in ("pre", "post") if kind.model_type == "gemma3_text" else ():
            add(f"{prefix}.{place}_feedforward_layernorm.weight", (hidden,), 0.3)
        if kind.model_type.startswith(("qwen3", "gemma3")):
            add(f"{prefix}.self_attn.q_norm.weight", (head,), 0.5, 1.5)
            add(f"{prefix}.self_attn.k_norm.weight", (head,), 0.5, 1.5)
    return weights


def _mlp_shapes(prefix: str, hidden: int, inner: int, names=("gate_proj", "up_proj", "down_proj")) -> dict:
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    return {f"{prefix}.{name}": shape for name, shape in zip(names, shapes, strict=True)}


def _expert_shapes(config: dict[str, Any], kind: _Family, layer: int) -> dict[str, tuple[int, ...]]:
    """The matrices of a layer's router and experts. A dense layer has none."""
    dense = layer in config.get("mlp_only_layers", ()) or layer < config.get("moe_layer_start_index", 0)
    if kind.model_type not in MOE_FAMILIES or dense:
        return {}
    count = config.get("num_local_experts") or config.get("num_experts") or config["moe_num_experts"]
    hidden, width = config["hidden_size"], config.get("moe_intermediate_size", config["intermediate_size"])
    if kind.model_type == "granitemoe":
        return {
            "block_sparse_moe.router.layer": (count, hidden),
            "block_sparse_moe.input_linear": (count, 2 * width, hidden),
            "block_sparse_moe.output_linear": (count, hidden, width),
        }
    block, names = "mlp", ("gate_proj", "up_proj", "down_proj")
    if kind.model_type == "mixtral":
        block, names = "block_sparse_moe", ("w1", "w3", "w2")
    shapes = {f"{block}.gate": (count, hidden)}
    for expert in range(count):
        shapes |= _mlp_shapes(f"{block}.experts.{expert}", hidden, width, names)
    if shared := config.get("moe_num_shared_experts"):
        shapes |= _mlp_shapes("mlp.shared_experts", hidden, shared * width)
    return shapes


def _narrow(values: np.ndarray, dtype: str) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype(np.uint16) if dtype == "bfloat16" else values.astype(dtype)


def _write_shards(folder: Path, tensors: dict[str, np.ndarray], shards: int) -> None:
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    if shards == 1:
        files = ["model.safetensors"]
    weight_map = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        with (folder / file).open("wb") as stream:
            write_tensors(stream, {name: (t.dtype, t.shape) for name, t in part.items()}, part.values())
    if shards > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _tokenizer() -> dict[str, Any]:
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": id, "content": text, **flags} for text, id in SPECIAL_TOKENS.items()],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab | SPECIAL_TOKENS, "merges": []},
    }
