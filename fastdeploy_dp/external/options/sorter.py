"""Applies an engine's rules to the options that the user gave it, in a file, a variable or on the line."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdeploy_dp.config.settings import (
    ALSO_ENGINE_OPTIONS,
    LAYOUT,
    SETTINGS,
    flag,
    parse_setting,
    settings_with,
)
from fastdeploy_dp.config.yaml_file import read_settings
from fastdeploy_dp.errors import Problems
from fastdeploy_dp.external.arguments import Flag, split_flags
from fastdeploy_dp.external.options.rules import (
    Applied,
    EngineOptions,
    Interpreted,
    PassedWithNote,
    Refused,
    Translation,
    Unused,
)

# If an engine's argument contradicts one of these settings, ours wins. Any other contradiction is refused.
OURS_WINS = tuple(name for name in SETTINGS if name.startswith(("cors_", "ssl_", "root_path")))


class Sorter:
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
        for key, value in (self._read_engines_file() | from_file).items():
            name = self._engine.name_of(Flag((flag(key),))) if key.isidentifier() else key
            rule = self._engine.rules.get(name)
            is_overridden = isinstance(rule, Applied) and rule.setting in settings
            is_unset = value is None or (rule and value == "")
            if not is_unset and not is_overridden and not self._take(name, value, key):
                settings["engine_options"].setdefault(name, value)

    def _read_engines_file(self) -> dict[str, Any]:
        """A --config among the engine's arguments. Every other source overrides it. Returns its options."""
        with self._problems.collect():
            if file := self._translation.options.pop("config", None):
                found = read_settings(Path(str(file)).expanduser(), self._problems)
                self._settings.update(found | self._settings)
                return dict(found.get("engine_options", {}))
        return {}

    def _sort_arguments(self, arguments: tuple[str, ...], *, is_of_role: bool = False) -> tuple[str, ...]:
        kept: list[str] = []
        for given in split_flags(arguments):
            name, value = self._engine.name_of(given), given.value
            if name.startswith("no_") and name[3:] in self._engine.rules:
                name, value = name[3:], False
            rule = self._engine.rules.get(name)
            # One role's arguments cannot change what all ranks share. `build_command` checks these.
            stays = (
                is_of_role and isinstance(rule, Applied) and rule.setting in ("model", *settings_with(LAYOUT))
            )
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
                        return self._apply(setting, parse_setting(setting, converted, word), word)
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

    def _apply(self, setting: str, value: Any, word: str) -> bool:
        """An argument that contradicts a setting stays, so that `build_command` compares it with the plan."""
        ours = self._settings.setdefault(setting, value)
        if setting in ALSO_ENGINE_OPTIONS or (isinstance(value, tuple) and value[:1] == (ours,)):
            self._settings[setting] = value  # such as further names after the one that we were given
        elif ours != value and setting in OURS_WINS:
            self._translation.notes.append(f"{word} has no effect: our {flag(setting)} is set")
        else:
            return bool(ours == value)
        return True
