"""What sets each architecture apart. To add one that is built of the same parts, add an entry here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

ModelConfig = Mapping[str, Any]  # config.json without its nulls, over the architecture's defaults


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
    """Names in the checkpoint, after `model.layers.N.`. Those of matrices lack their `.weight`."""

    router: str = "mlp.gate"
    # Gate, up and down, with {} for the expert's number. Two names mean that all experts are stacked in
    # two tensors: [experts, gate and up, hidden] and [experts, hidden, width].
    projections: tuple[str, ...] = tuple(f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
    selection_bias: str | None = None  # added to the probabilities to choose experts, but not to weight them
    shared: str = "mlp.shared_experts"


@dataclass(frozen=True)
class Architecture:
    title: str
    classes: tuple[str, ...]  # its names under "architectures" in config.json
    defaults: ModelConfig = field(default_factory=dict)  # where they differ from Llama's
    head_norm: bool = False  # RMS norm on each query and key head
    interleaved_rope: bool = False  # rotates features (2i, 2i + 1) together, not (i, i + head_dim / 2)
    window_key: str | None = None  # the setting that, if present, limits how far back attention looks
    multipliers: Callable[[ModelConfig], Multipliers] = lambda config: Multipliers()
    experts: Callable[[ModelConfig], ExpertSpec | None] = lambda config: None
    expert_tensors: ExpertTensors = field(default_factory=ExpertTensors)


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


_ERNIE_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 500_000, "tie_word_embeddings": True}

# Keyed by the "model_type" in config.json.
ARCHITECTURES = {
    "llama": Architecture("Llama", ("LlamaForCausalLM",)),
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
    ),
    "mixtral": Architecture(
        "Mixtral",
        ("MixtralForCausalLM",),
        {"rms_norm_eps": 1e-5, "rope_theta": 1_000_000},
        window_key="sliding_window",
        experts=_mixtral_experts,
        expert_tensors=ExpertTensors(
            "block_sparse_moe.gate", tuple(f"block_sparse_moe.experts.{{}}.w{n}" for n in (1, 3, 2))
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
            ("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),
        ),
    ),
}
