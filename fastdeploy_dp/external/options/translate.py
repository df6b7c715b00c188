"""Completes the settings with what follows from the engine: which one `auto` means, and its own options."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdeploy_dp.config.builtin_options import APPLIED_OPTIONS, REFUSED_OPTIONS, builtin_options
from fastdeploy_dp.config.changes import differences
from fastdeploy_dp.config.settings import (
    ALSO_ENGINE_OPTIONS,
    BUILTIN_ONLY,
    ENGINE_SETTINGS,
    MODEL_SETTINGS,
    SETTINGS,
    Config,
    default_of,
    flag,
    parse_setting,
    settings_with,
)
from fastdeploy_dp.config.sources import LoadedConfig, Sources, config_from
from fastdeploy_dp.errors import ConfigError, Problems
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS, installed_engine
from fastdeploy_dp.external.engines.base import EngineAdapter
from fastdeploy_dp.external.options.rules import EngineOptions, Interpreted, Refused, Translation
from fastdeploy_dp.external.options.sorter import OURS_WINS, Sorter
from fastdeploy_dp.host.survey import survey
from fastdeploy_dp.known_engines import AUTO_ENGINE, BUILTIN_ENGINE

# With any of these, a line that names no dp does not mean one rank.
_SET_THE_RANK_COUNT = ("dp", "prefill", "ports", "attach", "models")
_GGUF_MODEL = re.compile(r"[.-]gguf(:\w+)?$", re.IGNORECASE)  # a file, or a hub name like a/b-GGUF:Q8_0
# A cache folder is often set for a whole machine, so it says nothing about one deployment.
_BUILTIN_SETTINGS = set(settings_with(BUILTIN_ONLY)) - {"cache_dir"}


def chosen_engine(settings: Mapping[str, Any], *, has_gpus: bool | None = None) -> str:
    """The engine that one model's given settings name, or else imply. Raises ConfigError.

    Pass `has_gpus` if the ranks will run on other machines than this one.
    """
    if (named := settings.get("engine") or AUTO_ENGINE) != AUTO_ENGINE:
        return str(named)
    if settings.get("attach"):
        return BUILTIN_ENGINE  # we start no engine, and the servers say what they are
    if settings.get("engine_command"):
        return "command"
    program = settings.get("engine_bin")
    if Path(program or "").name == ENGINE_ADAPTERS["llama"].program:
        return "llama"
    if program:
        if found := installed_engine(program):
            return found
        raise ConfigError("--engine-bin is not the program of an engine that we know; name it with --engine")
    if _GGUF_MODEL.search(settings.get("model") or ""):
        return "llama"
    is_for_builtin = settings.keys() & _BUILTIN_SETTINGS or settings.get("quantization") == "int8"
    if is_for_builtin or settings.get("device") == "cpu":
        return BUILTIN_ENGINE
    if has_gpus is None:
        has_gpus = bool(survey().accelerators)
    return (has_gpus and installed_engine()) or BUILTIN_ENGINE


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


def _translate(translation: Translation, problems: Problems) -> None:
    settings = translation.settings
    named, settings["engine"] = translation["engine"], chosen_engine(settings)
    if settings["engine"] not in (named, BUILTIN_ENGINE):
        translation.notes.append(f"--engine auto chose {settings['engine']}")
    adapter = ENGINE_ADAPTERS.get(settings["engine"])
    options = EngineOptions() if translation["attach"] else adapter.options if adapter else _BUILTIN_OPTIONS
    had_dp = "dp" in settings
    Sorter(translation, options, problems).sort()
    # A dp among the engine's arguments means what it does to the engine, as do the flags beside it.
    translation.has_engines_dp = translation.is_engine_line or ("dp" in settings and not had_dp)
    if translation.has_engines_dp and options.given(
        "enable_expert_parallel", translation.options, translation["engine_args"]
    ):
        settings.setdefault("enable_expert_parallel", True)
    if translation.is_engine_line and not settings.keys() & set(_SET_THE_RANK_COUNT):
        settings["dp"] = 1
    if adapter:
        _keep_engines_key(translation, adapter, problems)
    with problems.collect():
        options.interpret(translation)


def _keep_engines_key(translation: Translation, adapter: EngineAdapter, problems: Problems) -> None:
    """An endpoint that VLLM_API_KEY protected must not become open. A key of our own takes its place."""
    variable = adapter.key_variables[0]
    key = translation.environ.get(variable)
    if key and not (translation["api_key"] or translation["api_key_file"]):
        with problems.collect():
            keys = key if variable == "VLLM_API_KEY" else key.split(",")  # only vLLM takes a single key
            translation.settings["api_key"] = parse_setting("api_key", keys, variable)


def _interpret_for_builtin(translation: Translation) -> None:
    """Reads the template's file now, so that a process that restarts later gets the same template."""
    if translation["generation_config"] not in ("auto", "off", "vllm"):  # vllm is vLLM's word for off
        raise ConfigError(
            "--generation-config: the built-in engine reads only the model's own file; give auto or off"
        )
    if template := builtin_options(Config(engine_options=translation.options)).chat_template:
        translation.options["chat_template"] = template


_BUILTIN_OPTIONS = EngineOptions(
    {
        **dict.fromkeys(APPLIED_OPTIONS, Interpreted()),
        **dict.fromkeys(
            REFUSED_OPTIONS,
            Refused("the built-in engine cannot apply it; remove it, or choose another --engine"),
        ),
    },
    interpret=_interpret_for_builtin,
)
