"""Completes the settings with what follows from the engine: which one `auto` means, and its own options."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdeploy_dp.config.builtin_options import APPLIED_OPTIONS, REFUSED_OPTIONS, builtin_options
from fastdeploy_dp.config.changes import differences
from fastdeploy_dp.config.settings import (
    ALSO_ENGINE_OPTION,
    BUILTIN_ONLY,
    ENGINE,
    MODEL_SETTINGS,
    NOT_INHERITED,
    OURS_WINS,
    RANK_COUNT,
    ROLE,
    SETTINGS,
    Config,
    Given,
    default_of,
    flag,
    has_trait,
    parse_setting,
    settings_with,
)
from fastdeploy_dp.config.sources import LoadedConfig, Sources, read_file
from fastdeploy_dp.errors import ConfigError, Problems
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS, installed_engine
from fastdeploy_dp.external.options import Draft, EngineOptions, Interpreted, Refused
from fastdeploy_dp.host import visible_gpus
from fastdeploy_dp.known_engines import AUTO_ENGINE, BUILTIN_ENGINE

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
        has_gpus = bool(visible_gpus().ids)
    return (has_gpus and installed_engine()) or BUILTIN_ENGINE


def load_sources(
    sources: Sources,
    problems: Problems,
    engine_flags: Callable[[EngineOptions], Iterable[Given]] = lambda engine: (),
    *,
    may_download: bool = True,
) -> tuple[LoadedConfig, list[str]]:
    """The settings, and notes for the user. Raises ConfigError with all problems, the earlier ones too.

    `engine_flags` is the last source. It can be read only when the others have said which engine runs.
    """
    from_file = read_file(sources.file, problems)
    engines = _engine_of_each_model(sources.merged_with(from_file, problems))
    table = next(
        (ENGINE_ADAPTERS[name].options for name in engines if name != BUILTIN_ENGINE), BUILTIN_OPTIONS
    )
    sources = replace(sources, overrides=(*sources.overrides, *engine_flags(table)))
    settings = sources.merged_with(from_file, problems)
    cfg, notes = _complete(Draft({**settings}, problems, sources.is_engine_line, may_download), engines)
    masked = {each.name: repr(each.value) for each in from_file if sources.masking(each.name)}
    return LoadedConfig(sources, cfg, frozenset(settings), masked), notes


def translate_config(cfg: Config) -> tuple[Config, list[str]]:
    """The same for a Config that a program has made."""
    given = {name: value for name, value in vars(cfg).items() if value != default_of(name)}
    return _complete(Draft(given, Problems()), _engine_of_each_model(given))


def translate_for_restart(cfg: Config) -> tuple[Config, list[str]]:
    """For a running deployment, whose `engine_args` a rolling restart may have replaced."""
    new, notes = translate_config(cfg)
    fixed = differences(cfg, new, SETTINGS.keys() - settings_with(ENGINE | ALSO_ENGINE_OPTION | ROLE))
    if refused := sorted(fixed.keys() - settings_with(OURS_WINS)):
        raise ConfigError(
            f"the engine's arguments would change {', '.join(map(flag, refused))}, which a rolling restart "
            "cannot; drop them, or stop the launcher and start it again"
        )
    notes += [f"a rolling restart does not change {flag(name)}; use `reload`" for name in fixed]
    return replace(new, **{name: getattr(cfg, name) for name in fixed}), notes


def _engine_of_each_model(settings: dict[str, Any]) -> list[str]:
    return [chosen_engine(settings | entry) for entry in settings.get("models") or [{}]]


def _complete(whole: Draft, engines: list[str]) -> tuple[Config, list[str]]:
    if whole["models"]:
        _complete_entries(whole, engines)
    else:
        _complete_model(whole, engines[0])
    whole.problems.raise_any()
    return Config(**whole.settings), list(dict.fromkeys(whole.notes))


def _complete_entries(whole: Draft, engines: list[str]) -> None:
    """Each entry gets its own copy of the shared options, since their meaning depends on its engine."""
    options, arguments = whole.settings.pop("engine_options", {}), whole.settings.pop("engine_args", ())
    entries = []
    for entry, engine in zip(whole["models"], engines, strict=True):
        inherited = {
            name: value for name, value in whole.settings.items() if not has_trait(name, NOT_INHERITED)
        }
        settings = {**inherited, "engine_args": arguments, **entry}
        settings["engine_options"] = options | entry.get("engine_options", {})
        _complete_model(replace(whole, settings=settings, is_engine_line=False), engine)
        news = {name: value for name, value in settings.items() if value != inherited.get(name)}
        entries.append(entry | {name: value for name, value in news.items() if name in MODEL_SETTINGS})
        whole.settings |= {name: value for name, value in news.items() if name not in MODEL_SETTINGS}
    whole.settings["models"] = tuple(entries)


def _complete_model(draft: Draft, engine: str) -> None:
    settings, adapter = draft.settings, ENGINE_ADAPTERS.get(engine)
    if engine not in (draft["engine"], BUILTIN_ENGINE):
        draft.notes.append(f"--engine auto chose {engine}")
    settings["engine"], had_dp = engine, "dp" in settings
    table = EngineOptions() if draft["attach"] else adapter.options if adapter else BUILTIN_OPTIONS
    draft.apply_rules(table)
    # A dp among the engine's arguments means what it does to the engine, as do the flags beside it.
    draft.has_engines_dp = draft.is_engine_line or ("dp" in settings and not had_dp)
    if draft.has_engines_dp and table.given("enable_expert_parallel", draft.options, draft["engine_args"]):
        settings.setdefault("enable_expert_parallel", True)
    if draft.is_engine_line and not settings.keys() & settings_with(RANK_COUNT):
        settings["dp"] = 1
    with draft.problems.collect():
        # An endpoint that the engine's variable protected must not become open. Our own key takes its place.
        has_key = draft["api_key"] or draft["api_key_file"]
        if adapter and not has_key and (key := os.environ.get(variable := adapter.key_variables[0])):
            keys = key.split(",") if adapter.options.splits_key_variable else key
            settings["api_key"] = parse_setting("api_key", keys, variable)
    with draft.problems.collect():
        table.interpret(draft)


def _interpret_for_builtin(draft: Draft) -> None:
    """Reads the template's file now, so that a process that restarts later gets the same template."""
    if draft["generation_config"] not in ("auto", "off", "vllm"):  # vllm is vLLM's word for off
        raise ConfigError(
            "--generation-config: the built-in engine reads only the model's own file; give auto or off"
        )
    if template := builtin_options(Config(engine_options=draft.options)).chat_template:
        draft.options["chat_template"] = template


_NOT_BUILT_IN = Refused("the built-in engine cannot apply it, so remove it or choose another --engine")
BUILTIN_OPTIONS = EngineOptions(
    {**dict.fromkeys(APPLIED_OPTIONS, Interpreted()), **dict.fromkeys(REFUSED_OPTIONS, _NOT_BUILT_IN)},
    interpret=_interpret_for_builtin,
)
