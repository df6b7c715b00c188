"""The sampling settings that a model's generation_config.json may recommend."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from fastdeploy_dp.checkpoint.model_spec import read_json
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


def recommended_sampling(folder: Path) -> dict[str, float]:
    """The model's settings that differ from our defaults. Raises ConfigError for a bad value."""
    path = folder / "generation_config.json"
    given = {name: value for name, value in read_json(path, required=False).items() if value is not None}
    try:
        theirs = msgspec.structs.asdict(msgspec.convert(given, SamplingFields, strict=False))
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} has a bad value: {error}; fix it, or drop --generation-config") from None
    ours = SamplingFields()
    return {name: value for name, value in theirs.items() if value != getattr(ours, name)}
