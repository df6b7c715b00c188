"""Turns the `models` list into a Config for each model."""

from collections import Counter
from dataclasses import replace
from typing import Any

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError


def model_configs(cfg: Config) -> list[Config]:
    """Without a list, that is `cfg` itself. Raises ConfigError."""
    if not cfg.models:
        return [cfg]
    if cfg.models[1:] and (cfg.head or cfg.nnodes > 1):
        raise ConfigError("several models cannot be combined with --head; give each model a deployment")
    configs = [_entry_config(cfg, entry) for entry in cfg.models]
    name, count = Counter(name for each in configs for name in each.names).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"models: {count} entries are named {name}; give each its own served_model_name")
    return configs


def _entry_config(cfg: Config, entry: dict[str, Any]) -> Config:
    """Settings outside the list are defaults for each entry, except for those that identify a model."""
    not_inherited = dict.fromkeys(
        ["models", "revision", "served_model_name", "model_aliases", "min_ready_ranks"]
    )
    options = cfg.engine_options | entry.get("engine_options", {})
    model = Config(**{**vars(cfg), **not_inherited, **entry, "engine_options": options})
    # One rank, so that adding a model never changes the size of another.
    return replace(model, dp=1) if model.dp == "auto" and not (model.attach or model.prefill) else model


def may_use_accelerators(cfg: Config) -> bool:
    return any(model.device != "cpu" for model in model_configs(cfg))
