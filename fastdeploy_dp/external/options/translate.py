"""Applies an engine's rules to the options that the user gave it, in a file, a variable or on the line."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastdeploy_dp.config.settings import (
    ALSO_ENGINE_OPTIONS,
    LAYOUT_SETTINGS,
    MODEL_SETTINGS,
    SETTINGS,
    Config,
    default_of,
    parse_setting,
)
from fastdeploy_dp.config.sources import LoadedConfig, Sources, config_from
from fastdeploy_dp.errors import Problems
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS, installed_engine
from fastdeploy_dp.external.launch.arguments import split_flags
from fastdeploy_dp.external.options.rules import (
    Applied,
    EngineOptions,
    Interpreted,
    PassedWithNote,
    Refused,
    Translation,
    Unused,
)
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
        _Sorter(translation, adapter.options, problems).sort()
    if translation.is_engine_line:
        if not settings.keys() & set(_SET_THE_RANK_COUNT):
            settings["dp"] = 1
        _keep_engines_key(translation, adapter.key_variables if adapter else (), problems)
    if adapter:
        with problems.collect():
            adapter.options.interpret(translation)


def _keep_engines_key(translation: Translation, variables: tuple[str, ...], problems: Problems) -> None:
    """An endpoint that VLLM_API_KEY protected must not become open."""
    if variables and translation.environ.get(variables[0]) and not translation["api_key"]:
        with problems.collect():
            key = translation.environ[variables[0]]
            translation.settings["api_key"] = parse_setting("api_key", key, variables[0])


class _Sorter:
    """Takes the options that have a rule out of `engine_args` and `engine_options`."""

    def __init__(self, translation: Translation, engine: EngineOptions, problems: Problems) -> None:
        self._translation = translation
        self._settings = translation.settings
        self._engine = engine
        self._problems = problems

    def sort(self) -> None:
        settings, from_file = self._settings, self._translation["engine_options"]
        settings["engine_options"] = {}
        if "engine_args" in settings:
            settings["engine_args"] = self._sort_arguments(settings["engine_args"])
        for role in filter(settings.get, ("prefill", "decode")):
            arguments = self._sort_arguments(settings[role].engine_args, is_of_role=True)
            settings[role] = replace(settings[role], engine_args=arguments)
        for name, value in from_file.items():
            rule = self._engine.rules.get(name)
            is_overridden = isinstance(rule, Applied) and rule.setting in settings
            if value is not None and not is_overridden and not self._take(name, value, name):
                settings["engine_options"].setdefault(name, value)

    def _sort_arguments(self, arguments: tuple[str, ...], *, is_of_role: bool = False) -> tuple[str, ...]:
        kept: list[str] = []
        for given in split_flags(arguments):
            name, value = self._engine.name_of(given), given.value
            if name.startswith("no_") and name[3:] in self._engine.rules:
                name, value = name[3:], False
            rule = self._engine.rules.get(name)
            # One role's arguments cannot change what all ranks share. `build_command` checks these.
            stays = is_of_role and isinstance(rule, Applied) and rule.setting in ("model", *LAYOUT_SETTINGS)
            if stays or not self._take(name, value, given.spelling):
                if isinstance(rule, Interpreted):
                    self._translation.options[name] = value
                else:
                    kept += given.words
        return tuple(kept)

    def _take(self, name: str, value: object, word: str) -> bool:
        """Whether the option is dealt with. If not, it remains one of the engine's."""
        match self._engine.rules.get(name):
            case Applied(setting, convert):
                with self._problems.collect():
                    if value is True and SETTINGS[setting].type is not bool:
                        self._problems.add(f"{word} needs a value")
                    elif (converted := convert(value)) is not None:
                        return self._apply(setting, parse_setting(setting, converted, word))
            case Unused(reason):
                if value is not False:
                    self._translation.notes.append(f"{word} has no effect: {reason}")
            case Refused(remedy):
                if value is not False:
                    self._problems.add(f"{word} cannot be used here; {remedy}")
            case PassedWithNote(note):
                self._translation.notes.append(f"{word} goes to the engine, {note}")
                return False
            case _:
                return False
        return True

    def _apply(self, setting: str, value: object) -> bool:
        """An argument that contradicts a setting stays, so that `build_command` compares it with the plan."""
        if setting in ALSO_ENGINE_OPTIONS:
            self._settings[setting] = value
        return bool(self._settings.setdefault(setting, value) == value)
