"""What a model's JSON files say: its shape, its weight files, its sampling defaults and its end tokens."""

import json
import shlex
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from fastdeploy_dp.checkpoint.architectures import (
    ARCHITECTURES,
    Activation,
    Architecture,
    ExpertSpec,
    Multipliers,
)
from fastdeploy_dp.checkpoint.rope import SCALINGS, Rope, read_rope, scaling_of
from fastdeploy_dp.errors import ConfigError

_NO_MULTIPLIERS = Multipliers()
_UNSUPPORTED_SETTINGS = (
    "use_sliding_window",
    "use_bidirectional_attention",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


@dataclass(frozen=True)
class LayerAttention:
    rope: int  # an index in the model's `ropes`
    window: int | None = None  # a token sees this many, itself among them


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    ropes: tuple[Rope, ...]
    attention: tuple[LayerAttention, ...]  # by layer
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]
    multipliers: Multipliers = _NO_MULTIPLIERS
    experts: ExpertSpec | None = None  # None for a dense model
    activation: Activation = "silu"

    def __post_init__(self) -> None:
        widths = (self.vocab_size, self.hidden_size, self.intermediate_size, self.head_dim)
        if min(*widths, self.layers, self.heads, self.kv_heads, self.max_positions) < 1:
            raise ValueError("every size must be positive")
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")
        if any(layer.window is not None and layer.window < 1 for layer in self.attention):
            raise ValueError("sliding_window must be positive")

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.family]

    @property
    def attention_scale(self) -> float:
        return self.head_dim**-0.5 if self.multipliers.attention is None else self.multipliers.attention

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * 4


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """Reads a JSON object. A missing file that is not required gives {}. Raises ConfigError."""
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(
            f"cannot read {path}: {cause}; --model must be a complete Hugging Face model"
        ) from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object; fetch the model again")
    return content


def read_spec(folder: Path) -> ModelSpec:
    """Raises ConfigError for a model that the built-in engine cannot run correctly."""
    config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json", required=False)
    try:
        return _spec(config, generation)
    except _Unsupported as what:
        titles = ", ".join(kind.title for kind in ARCHITECTURES.values())
        command = f"fastdeploy-dp serve --engine vllm --model {shlex.quote(_given_name(folder))}"
        raise ConfigError(
            f"the built-in engine does not run {what}. It runs unquantized {titles}. This model needs an "
            f"external engine: install vLLM, and run `{command}`"
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ConfigError(f"{folder / 'config.json'} has a missing or bad value: {error}") from None


class _Unsupported(Exception):
    pass


def _given_name(folder: Path) -> str:
    """The hub's name for a model in its cache."""
    repository = folder.parent.parent.name
    is_cached = folder.parent.name == "snapshots" and repository.startswith("models--")
    return repository.removeprefix("models--").replace("--", "/") if is_cached else str(folder)


def _spec(config: dict[str, Any], generation: dict[str, Any]) -> ModelSpec:
    class_name = (config.get("architectures") or [None])[0]
    family_of_class = {name: family for family, kind in ARCHITECTURES.items() for name in kind.classes}
    family = family_of_class.get(class_name) if class_name else config.get("model_type")
    if family not in ARCHITECTURES:
        raise _Unsupported(f"the architecture {class_name or family}")
    architecture = ARCHITECTURES[family]
    given = (each for part in (config.get("text_config") or {}, config) for each in part.items())
    config = {**architecture.defaults, **{key: value for key, value in given if value is not None}}
    if "quantization_config" in config:
        raise _Unsupported("quantized checkpoints")
    for name in _UNSUPPORTED_SETTINGS:
        if config.get(name):
            raise _Unsupported(f"a model with {name}")
    activation, experts = (
        config.get("hidden_activation", config.get("hidden_act", "silu")),
        architecture.experts(config),
    )
    if activation not in (("silu",) if experts else get_args(Activation)):
        raise _Unsupported(f"the activation {activation}")

    hidden, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    head_dim, positions = int(config.get("head_dim", hidden // heads)), int(config["max_position_embeddings"])
    ropes: dict[Rope, int] = {}
    attention, longest = [], positions
    for layer in range(int(config["num_hidden_layers"])):
        if parameters := architecture.rope(config, layer):
            if (scaling := scaling_of(parameters)) not in SCALINGS:
                raise _Unsupported(f"{scaling} rope scaling")
            parameters = {"original_max_position_embeddings": positions, **parameters}
            if scaling == "yarn":  # people add it to a config, and leave the length as it was
                extended = float(parameters["original_max_position_embeddings"]) * float(parameters["factor"])
                longest = max(longest, int(extended))
        rope = ropes.setdefault(read_rope(parameters, head_dim), len(ropes))
        window = int(config["sliding_window"]) if architecture.slides(config, layer) else None
        attention.append(LayerAttention(rope, window))
    eos = [source.get("eos_token_id") for source in (config, generation)]
    eos = [token for entry in eos for token in (entry if isinstance(entry, list) else [entry])]
    return ModelSpec(
        family=str(family),
        vocab_size=int(config["vocab_size"]),
        hidden_size=hidden,
        intermediate_size=int(config["intermediate_size"]),
        layers=int(config["num_hidden_layers"]),
        heads=heads,
        kv_heads=int(config.get("num_key_value_heads", heads)),
        head_dim=head_dim,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        max_positions=longest,
        ropes=tuple(ropes),
        attention=tuple(attention),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        eos_token_ids=tuple(sorted({int(token) for token in eos if token is not None})),
        multipliers=architecture.multipliers(config),
        experts=experts if experts and experts.layers else None,
        activation=activation,
    )


def weight_files(folder: Path) -> list[Path]:
    """The model's safetensors files. Raises ConfigError if one is missing."""
    files = [folder / "model.safetensors"]
    if not files[0].exists():  # as in transformers, it wins over an index that an earlier save has left
        index = read_json(folder / "model.safetensors.index.json", required=False)
        files = [folder / name for name in sorted(set(index.get("weight_map", {}).values()))] or files
    for file in files:
        if not file.is_file():
            raise ConfigError(f"{file} is missing; the built-in engine needs all weights as safetensors")
    return files


def files_fingerprint(folder: Path) -> str:
    """A hash of config.json and the weight files' paths, sizes and times, which keys the weight cache."""
    digest = blake2b((folder / "config.json").read_bytes(), digest_size=8)
    for file in weight_files(folder):
        status = file.stat()
        digest.update(f"{file.resolve()} {status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()


class SamplingFields(msgspec.Struct, kw_only=True):
    """With our own defaults. A request has the same fields."""

    temperature: Annotated[
        float, Meta(ge=0, le=100, description="0 always takes the likeliest token. Higher is more varied.")
    ] = 1.0
    top_p: Annotated[
        Fraction, Meta(description="Samples from the likeliest tokens whose probabilities add up to this.")
    ] = 1.0
    top_k: Annotated[
        int, Meta(ge=-1, le=2**31, description="Samples from this many tokens. 0 and -1 turn it off.")
    ] = 0
    min_p: Annotated[
        Fraction, Meta(description="Leaves out tokens below this share of the likeliest one's probability.")
    ] = 0.0
    presence_penalty: Annotated[
        Penalty, Meta(description="Above 0, discourages each token that the answer already has.")
    ] = 0.0
    frequency_penalty: Annotated[
        Penalty, Meta(description="Above 0, discourages a token the more often the answer has it.")
    ] = 0.0
    repetition_penalty: Annotated[
        float, Meta(gt=0, le=100, description="Above 1, discourages the tokens of the prompt and the answer.")
    ] = 1.0


class _GenerationConfig(SamplingFields, kw_only=True):
    do_sample: bool = True
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


def recommended_sampling(folder: Path) -> dict[str, Any]:
    """The defaults of SamplingFields, and `max_new_tokens`. Raises ConfigError for a bad value."""
    path = folder / "generation_config.json"
    given = {name: value for name, value in read_json(path, required=False).items() if value is not None}
    try:
        defaults = msgspec.structs.asdict(msgspec.convert(given, _GenerationConfig, strict=False))
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"{path} has a bad value: {error}; fix it, or pass --generation-config off"
        ) from None
    return defaults if defaults.pop("do_sample") else defaults | {"temperature": 0.0}


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    """The one field of tokenizer.json that is needed. Its vocabulary, megabytes long, is skipped."""

    added_tokens: list[_AddedToken] = []


def eos_token_ids(folder: Path, spec: ModelSpec) -> frozenset[int]:
    """The config's end tokens plus the tokenizer's. Some chat models name theirs only in the latter."""
    token = read_json(folder / "tokenizer_config.json", required=False).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    try:
        added = msgspec.json.decode(
            (folder / "tokenizer.json").read_bytes(), type=_TokenizerFile
        ).added_tokens
    except (OSError, msgspec.DecodeError):
        added = []  # the engine works on token ids, so it can run without a tokenizer
    return frozenset(spec.eos_token_ids) | {entry.id for entry in added if entry.content == text}
