"""Completes the settings with what follows from the engine: which one `auto` means, and its own options."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastdeploy_dp.config.changes import differences
from fastdeploy_dp.config.settings import (
    ALSO_ENGINE_OPTIONS,
    ENGINE_SETTINGS,
    MODEL_SETTINGS,
    SETTINGS,
    Config,
    default_of,
    flag,
    parse_setting,
)
from fastdeploy_dp.config.sources import LoadedConfig, Sources, config_from
from fastdeploy_dp.errors import ConfigError, Problems
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS, installed_engine
from fastdeploy_dp.external.engines.base import EngineAdapter
from fastdeploy_dp.external.options.rules import Translation
from fastdeploy_dp.external.options.sorter import OURS_WINS, Sorter
from fastdeploy_dp.known_engines import AUTO_ENGINE, BUILTIN_ENGINE

# With any of these, a line that names no dp does not mean one rank.
_SET_THE_RANK_COUNT = ("dp", "prefill", "ports", "attach", "models")


def load_sources(
    sources: Sources, from_file: Mapping[str, Any], problems: Problems, *, may_download: bool = True
) -> tuple[LoadedConfig, list[str]]:
    """The settings, and notes for the user. Raises ConfigError with all problems, the earlier ones too."""
    whole = Translation(sources.merged_with(from_file), os.environ, sources.is_engine_line, may_download)
    _translate_models(whole, problems)
    problems.raise_any()
    return LoadedConfig.of(sources, from_file, config_from(whole.settings)), list(dict.fromkeys(whole.notes))


def translate_config(cfg: Config) -> tuple[Config, list[str]]:
    """The same for a Config that a program has made."""
    given = {name: value for name, value in vars(cfg).items() if value != default_of(name)}
    whole, problems = Translation(given, os.environ, is_engine_line=False, may_download=True), Problems()
    _translate_models(whole, problems)
    problems.raise_any()
    return Config(**whole.settings), list(dict.fromkeys(whole.notes))


def translate_for_restart(cfg: Config) -> tuple[Config, list[str]]:
    """For a running deployment, whose `engine_args` a rolling restart may have replaced."""
    new, notes = translate_config(cfg)
    fixed = differences(
        cfg, new, SETTINGS.keys() - {*ENGINE_SETTINGS, *ALSO_ENGINE_OPTIONS, "prefill", "decode"}
    )
    if refused := sorted(fixed.keys() - set(OURS_WINS)):
        raise ConfigError(
            f"the engine's arguments would change {', '.join(map(flag, refused))}, which a rolling restart "
            "cannot; drop them, or stop the launcher and start it again"
        )
    notes += [f"a rolling restart does not change {flag(name)}; use `reload`" for name in fixed]
    return replace(new, **{name: getattr(cfg, name) for name in fixed}), notes


def _translate_models(whole: Translation, problems: Problems) -> None:
    if not whole["models"]:
        _translate(whole, problems)
        return
    # Each entry gets its own copy of the shared options, since their meaning depends on its engine.
    options, arguments = whole.settings.pop("engine_options", {}), whole.settings.pop("engine_args", ())
    entries = []
    for entry in whole["models"]:
        inherited = {
            name: value for name, value in whole.settings.items() if name not in ("revision", "models")
        }
        settings = {**inherited, "engine_args": arguments, **entry}
        settings["engine_options"] = options | entry.get("engine_options", {})
        _translate(replace(whole, settings=settings, is_engine_line=False), problems)
        news = {name: value for name, value in settings.items() if value != inherited.get(name)}
        entries.append(entry | {name: value for name, value in news.items() if name in MODEL_SETTINGS})
        whole.settings |= {name: value for name, value in news.items() if name not in MODEL_SETTINGS}
    whole.settings["models"] = tuple(entries)
    if whole["engine"] == AUTO_ENGINE:
        del whole.settings["engine"]  # each entry now names its own


def _translate(translation: Translation, problems: Problems) -> None:
    settings = translation.settings
    if translation["engine"] == AUTO_ENGINE:
        has_gpus = translation["device"] != "cpu" and replace(translation, settings={}).gpu_count
        settings["engine"] = (has_gpus and installed_engine(translation["engine_bin"])) or BUILTIN_ENGINE
        translation.notes.append(f"--engine auto chose {settings['engine']}")
    adapter = None if translation["attach"] else ENGINE_ADAPTERS.get(translation["engine"])
    if adapter:
        had_dp = "dp" in settings
        Sorter(translation, adapter.options, problems).sort()
        # A dp among the engine's arguments means what it does to the engine, as do the flags beside it.
        translation.has_engines_dp = translation.is_engine_line or ("dp" in settings and not had_dp)
        if translation.has_engines_dp and adapter.options.given(
            "enable_expert_parallel", translation.options, translation["engine_args"]
        ):
            settings.setdefault("enable_expert_parallel", True)
    if translation.is_engine_line:
        if not settings.keys() & set(_SET_THE_RANK_COUNT):
            settings["dp"] = 1
        if adapter:
            _keep_engines_key(translation, adapter, problems)
    if adapter:
        with problems.collect():
            adapter.options.interpret(translation)


def _keep_engines_key(translation: Translation, adapter: EngineAdapter, problems: Problems) -> None:
    """An endpoint that VLLM_API_KEY protected must not become open."""
    variable = adapter.key_variables[0]
    if (key := translation.environ.get(variable)) and not translation["api_key"]:
        with problems.collect():
            keys = key.split(",") if adapter.options.adds_up_keys else key
            translation.settings["api_key"] = parse_setting("api_key", keys, variable)
