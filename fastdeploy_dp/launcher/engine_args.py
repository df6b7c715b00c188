"""Merges the engine's flags of a rolling restart into those that are in force."""

import shlex
from collections.abc import Sequence
from typing import Any

from fastdeploy_dp.config.secrecy import masked_command
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines import adapter_for
from fastdeploy_dp.external.launch.arguments import Flag, as_arguments, split_flags


def merge_engine_args(
    cfg: Config, given: Sequence[str], removed: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """The settings that result, and a line for each flag that changes. Raises ConfigError.

    A given flag replaces all those of its name, whether they came from the line or from the config file.
    """
    if not cfg.is_external:
        raise ConfigError(
            "the built-in engine has no flags of its own; see `restart --help` for its settings"
        )

    def name_of(flag: Flag) -> str:
        return adapter_for(cfg).options.name_of(flag).removeprefix("no_")

    options = {
        key: split_flags(list(as_arguments({key: value}))) for key, value in cfg.engine_options.items()
    }
    arguments, new = split_flags(cfg.engine_args), split_flags(given)
    old = [*(flag for flags in options.values() for flag in flags), *arguments]
    if any(not flag.spelling for flag in new):
        raise ConfigError("--engine-args must begin with a flag, as in --engine-args='--top-k 20'")
    touched = dict.fromkeys(map(name_of, new))
    for flag in (Flag((word if word.startswith("-") else f"--{word}",)) for word in removed):
        if name_of(flag) not in map(name_of, old):
            has = ", ".join(filter(None, dict.fromkeys(each.spelling for each in old))) or "none"
            raise ConfigError(f"--remove-engine-args: the engine has no flag {flag.words[0]}; it has {has}")
        touched[name_of(flag)] = None

    def shown(flags: list[Flag], name: str) -> str:
        words = [word for flag in flags if name_of(flag) == name for word in flag.words]
        return shlex.join(masked_command(words)) or "unset"

    kept = [flag for flag in arguments if name_of(flag) not in touched]
    settings = {
        "engine_args": tuple(word for flag in (*kept, *new) for word in flag.words),
        "engine_options": {
            key: cfg.engine_options[key]
            for key, flags in options.items()
            if not any(name_of(flag) in touched for flag in flags)
        },
    }
    return settings, [f"engine flag: {shown(old, name)} -> {shown(new, name)}" for name in touched]
