"""How a model's files say that it should generate: its sampling defaults and its end tokens."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from fastdeploy_dp.checkpoint.model_spec import ModelSpec, read_json
from fastdeploy_dp.errors import ConfigError

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


class SamplingFields(msgspec.Struct, kw_only=True):
    """With our own defaults. A request has the same fields."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] = 0
    min_p: Fraction = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0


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
