"""What sets each architecture apart. To add one that is built of the same parts, add an entry here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

ModelConfig = Mapping[str, Any]  # config.json without its nulls, over the architecture's defaults
RopeParameters = Mapping[str, Any]
Activation = Literal["silu", "gelu_pytorch_tanh"]


@dataclass(frozen=True)
class ExpertSpec:
    """The experts of a mixture-of-experts model.

    The router takes a softmax over all experts, and gives a token the `per_token` most probable ones. Their
    probabilities weight their outputs.
    """

    layers: tuple[int, ...]  # the layers that have experts in place of a dense MLP
    count: int  # in each of those layers
    per_token: int
    width: int  # an expert's intermediate size
    renormalize: bool = True  # whether a token's weights are divided by max(their sum, `min_weight_sum`)
    min_weight_sum: float = 0.0
    shared_width: int = 0  # the intermediate size of an MLP that every token also passes through

    def __post_init__(self) -> None:
        if not 1 <= self.per_token <= self.count:
            raise ValueError(f"a token cannot use {self.per_token} of {self.count} experts")
        if self.width < 1 or self.shared_width < 0:
            raise ValueError("every size must be positive")


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    attention: float | None = None  # replaces 1 / sqrt(head_dim)
    residual: float = 1.0  # applies to what attention and the MLP add to the hidden state
    logits: float = 1.0


@dataclass(frozen=True)
class ExpertTensors:
    """Names in the checkpoint, after `model.layers.N.`. The router and `shared` lack their `.weight`."""

    router: str = "mlp.gate"
    # Gate, up and down, with {} for the expert's number. Two names mean that all experts are stacked in
    # two tensors: [experts, gate and up, hidden] and [experts, hidden, width].
    projections: tuple[str, ...] = tuple(
        f"mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down")
    )
    selection_bias: str | None = None  # added to the probabilities to choose experts, but not to weight them
    shared: str = "mlp.shared_experts"


def _fused(block: str) -> tuple[str, str]:
    return f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"


def _rope(config: ModelConfig, layer: int) -> RopeParameters | None:
    """transformers 5 writes rope_parameters; earlier versions write rope_theta and rope_scaling."""
    usual = {"rope_theta": config.get("rope_theta", 10_000)}
    return {**usual, **config.get("rope_scaling", {}), **config.get("rope_parameters", {})}


@dataclass(frozen=True)
class Architecture:
    title: str
    classes: tuple[str, ...]  # its names under "architectures" in config.json
    defaults: ModelConfig = field(default_factory=dict)  # where they differ from Llama's
    head_norm: bool = False  # RMS norm on each query and key head
    interleaved_rope: bool = False  # rotates features (2i, 2i + 1) together, not (i, i + head_dim / 2)
    sandwich_norms: bool = False  # RMS norm also on what attention and the MLP add to the hidden state
    gain_offset: float = 0.0  # added to the gains of every norm
    rope: Callable[[ModelConfig, int], RopeParameters | None] = _rope  # of a layer
    slides: Callable[[ModelConfig, int], bool] = lambda config, layer: False  # within `sliding_window`
    multipliers: Callable[[ModelConfig], Multipliers] = lambda config: Multipliers()
    experts: Callable[[ModelConfig], ExpertSpec | None] = lambda config: None
    expert_tensors: ExpertTensors = field(default_factory=ExpertTensors)
    # As transformers 5 holds them, and saves them with `save_original_format=False`.
    fused_tensors: ExpertTensors = field(default=ExpertTensors(projections=_fused("mlp")))


def _layers(config: ModelConfig) -> range:
    return range(int(config["num_hidden_layers"]))


def _mixtral_experts(config: ModelConfig) -> ExpertSpec:
    return ExpertSpec(
        layers=tuple(_layers(config)),
        count=int(config["num_local_experts"]),
        per_token=int(config["num_experts_per_tok"]),
        width=int(config["intermediate_size"]),
    )


def _qwen3_experts(config: ModelConfig) -> ExpertSpec:
    dense, step = set(map(int, config.get("mlp_only_layers", ()))), int(config.get("decoder_sparse_step", 1))
    return ExpertSpec(
        layers=tuple(n for n in _layers(config) if n not in dense and (n + 1) % step == 0),
        count=int(config.get("num_local_experts") or config["num_experts"]),
        per_token=int(config["num_experts_per_tok"]),
        width=int(config["moe_intermediate_size"]),
        renormalize=bool(config.get("norm_topk_prob", False)),
    )


def _ernie_experts(config: ModelConfig) -> ExpertSpec:
    first, last = int(config.get("moe_layer_start_index", 1)), int(config.get("moe_layer_end_index", -1))
    layers = _layers(config)[first : None if last == -1 else last + 1]
    width = int(config["moe_intermediate_size"])
    return ExpertSpec(
        layers=tuple(n for n in layers if (n + 1) % int(config.get("moe_layer_interval", 1)) == 0),
        count=int(config["moe_num_experts"]),
        per_token=int(config["moe_k"]),
        width=width,
        min_weight_sum=float(config.get("moe_norm_min", 1e-12)),
        shared_width=width * int(config.get("moe_num_shared_experts", 2)),
    )


def _granite_multipliers(config: ModelConfig) -> Multipliers:
    return Multipliers(
        embedding=float(config.get("embedding_multiplier", 1)),
        attention=float(config.get("attention_multiplier", 1)),
        residual=float(config.get("residual_multiplier", 1)),
        logits=1 / float(config.get("logits_scaling", 1)),
    )


def _smollm3_rope(config: ModelConfig, layer: int) -> RopeParameters | None:
    flags = config.get("no_rope_layers")  # despite the name, 1 means that it has rope
    has_rope = flags[layer] if flags else (layer + 1) % int(config.get("no_rope_layer_interval", 4))
    return _rope(config, layer) if has_rope else None


def _gemma3_slides(config: ModelConfig, layer: int) -> bool:
    if kinds := config.get("layer_types"):
        return bool(kinds[layer] == "sliding_attention")
    return (layer + 1) % int(config.get("sliding_window_pattern", 6)) != 0


def _gemma3_rope(config: ModelConfig, layer: int) -> RopeParameters:
    by_kind = config.get("rope_parameters", {})
    if _gemma3_slides(config, layer):
        return {
            "rope_theta": config.get("rope_local_base_freq", 10_000),
            **by_kind.get("sliding_attention", {}),
        }
    usual = {"rope_theta": config.get("rope_theta", 1_000_000)}
    return {**usual, **by_kind.get("full_attention", {}), **config.get("rope_scaling", {})}


def _gemma3_multipliers(config: ModelConfig) -> Multipliers:
    return Multipliers(float(config["hidden_size"]) ** 0.5, float(config["query_pre_attn_scalar"]) ** -0.5)


# Its checkpoints that also see images leave these out.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_ERNIE_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 500_000, "tie_word_embeddings": True}

# Keyed by the "model_type" in config.json.
ARCHITECTURES = {
    "llama": Architecture("Llama", ("LlamaForCausalLM",)),
    "smollm3": Architecture(
        "SmolLM3",
        ("SmolLM3ForCausalLM",),
        {"rope_theta": 2_000_000, "num_key_value_heads": 4, "tie_word_embeddings": True},
        rope=_smollm3_rope,
    ),
    "gemma3_text": Architecture(
        "Gemma 3",
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        _GEMMA3_DEFAULTS,
        head_norm=True,
        sandwich_norms=True,
        gain_offset=1.0,
        rope=_gemma3_rope,
        slides=_gemma3_slides,
        multipliers=_gemma3_multipliers,
    ),
    "qwen2": Architecture("Qwen2", ("Qwen2ForCausalLM",)),
    "qwen3": Architecture("Qwen3", ("Qwen3ForCausalLM",), {"head_dim": 128}, head_norm=True),
    "qwen3_moe": Architecture("Qwen3-MoE", ("Qwen3MoeForCausalLM",), head_norm=True, experts=_qwen3_experts),
    "ernie4_5": Architecture(
        "ERNIE 4.5",
        ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"),
        {**_ERNIE_DEFAULTS, "head_dim": 128},
        interleaved_rope=True,
    ),
    "ernie4_5_moe": Architecture(
        "ERNIE 4.5 MoE",
        ("Ernie4_5_MoeForCausalLM",),
        _ERNIE_DEFAULTS,
        interleaved_rope=True,
        experts=_ernie_experts,
        expert_tensors=ExpertTensors(selection_bias="mlp.moe_statics.e_score_correction_bias"),
        fused_tensors=ExpertTensors(
            "mlp.gate", _fused("mlp"), "mlp.gate.moe_statics.e_score_correction_bias"
        ),
    ),
    "mixtral": Architecture(
        "Mixtral",
        ("MixtralForCausalLM",),
        {"rms_norm_eps": 1e-5, "rope_theta": 1_000_000},
        slides=lambda config, layer: "sliding_window" in config,
        experts=_mixtral_experts,
        expert_tensors=ExpertTensors(
            "block_sparse_moe.gate", tuple(f"block_sparse_moe.experts.{{}}.w{n}.weight" for n in (1, 3, 2))
        ),
    ),
    # Granite takes a softmax over the chosen experts' logits, which equals renormalizing.
    "granitemoe": Architecture(
        "GraniteMoe",
        ("GraniteMoeForCausalLM",),
        multipliers=_granite_multipliers,
        experts=_mixtral_experts,
        expert_tensors=ExpertTensors(
            "block_sparse_moe.router.layer",
            ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        ),
        fused_tensors=ExpertTensors("block_sparse_moe.router", _fused("block_sparse_moe")),
    ),
}
