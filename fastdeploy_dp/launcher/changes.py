"""The changes that rolling restarts make to a model's settings: adding to them, and applying them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from fastdeploy_dp.config.secrecy import masked_command
from fastdeploy_dp.config.settings import ALSO_ENGINE_OPTIONS, ROLLED_SETTINGS, Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines import adapter_for
from fastdeploy_dp.external.options import Flag, as_arguments, split_flags
from fastdeploy_dp.ipc.cluster import Changes


def changed(cfg: Config, settings: Mapping[str, Any]) -> Config:
    """Raises ConfigError."""
    return Config(**{**vars(cfg), **settings}) if settings else cfg


def combine(earlier: Changes, later: Changes) -> Changes:
    """The values are made plain JSON, so that they compare equal on every node."""
    flags = {} if "engine_args" in later.settings else earlier.engine_flags
    flags = {name: words for name, words in flags.items() if name not in later.settings}
    settings = msgspec.json.decode(msgspec.json.encode(earlier.settings | later.settings))
    keeps_update = not later.settings.keys() & {"model", "revision"}
    return Changes(
        settings, flags | later.engine_flags, later.update or (earlier.update if keeps_update else None)
    )


def undoing(old: Changes, new: Changes, old_cfg: Config) -> Changes:
    """What leads from `new` back to `old`, under which the settings were `old_cfg`."""
    names = {name for name, value in new.settings.items() if (name, value) not in old.settings.items()}
    names |= {"model"} if new.update and not old.update else set()  # which drops the update
    flags = (name for name, words in new.engine_flags.items() if old.engine_flags.get(name) != words)
    return Changes(
        msgspec.json.decode(msgspec.json.encode({name: getattr(old_cfg, name) for name in names})),
        {name: _words_of(old_cfg, _flags_in_force(old_cfg), name) for name in flags},
        old.update,
    )


def apply_changes(cfg: Config, changes: Changes) -> Config:
    """An engine's flag replaces all of its name, from the line or from the file. Raises ConfigError."""
    cfg, flags = changed(cfg, changes.settings), changes.engine_flags
    if not flags:
        return cfg
    kept = [flag.words for flag in split_flags(cfg.engine_args) if _name_of(cfg, flag) not in flags]
    options = {
        key: cfg.engine_options[key]
        for key, as_flags in _options_as_flags(cfg).items()
        if not any(_name_of(cfg, flag) in flags for flag in as_flags)
    }
    arguments = tuple(word for words in (*kept, *flags.values()) for word in words)
    return changed(cfg, {"engine_args": arguments, "engine_options": options})


def rolled_settings(asked: Config, changes: Changes) -> dict[str, Any]:
    """Those that a release decides. A reload may meanwhile have changed the others, the name among them."""
    names = {*ROLLED_SETTINGS, *(ALSO_ENGINE_OPTIONS if asked.is_external else ())}
    if "served_model_name" not in changes.settings:
        names.remove("served_model_name")
    return {name: getattr(asked, name) for name in names}


def read_engine_flags(
    cfg: Config, given: Sequence[str], removed: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """For --engine-args and --remove-engine-args. Raises ConfigError."""
    if not cfg.is_external:
        raise ConfigError(
            "the built-in engine has no flags of its own; see `restart --help` for its settings"
        )
    new, old = split_flags(given), _flags_in_force(cfg)
    if any(not flag.spelling for flag in new):
        raise ConfigError("--engine-args must begin with a flag, as in --engine-args='--top-k 20'")
    flags: dict[str, tuple[str, ...]] = {}
    for flag in (Flag((word if word.startswith("-") else f"--{word}",)) for word in removed):
        if not _words_of(cfg, old, name := _name_of(cfg, flag)):
            has = ", ".join(filter(None, dict.fromkeys(each.spelling for each in old))) or "none"
            raise ConfigError(f"--remove-engine-args: the engine has no flag {flag.words[0]}; it has {has}")
        flags[name] = ()
    return flags | {_name_of(cfg, flag): _words_of(cfg, new, _name_of(cfg, flag)) for flag in new}


def describe_engine_flags(cfg: Config, flags: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
    for name, words in flags.items():
        old, new = (
            shlex.join(masked_command(each)) for each in (_words_of(cfg, _flags_in_force(cfg), name), words)
        )
        yield f"engine flag: {old or 'unset'} -> {new or 'unset'}"


def _name_of(cfg: Config, flag: Flag) -> str:
    return adapter_for(cfg).options.name_of(flag).removeprefix("no_")


def _words_of(cfg: Config, flags: list[Flag], name: str) -> tuple[str, ...]:
    return tuple(word for flag in flags if _name_of(cfg, flag) == name for word in flag.words)


def _options_as_flags(cfg: Config) -> dict[str, list[Flag]]:
    return {key: split_flags(list(as_arguments({key: value}))) for key, value in cfg.engine_options.items()}


def _flags_in_force(cfg: Config) -> list[Flag]:
    return [
        *(flag for flags in _options_as_flags(cfg).values() for flag in flags),
        *split_flags(cfg.engine_args),
    ]
