"""What can become of an engine's option. Each engine has a table of these rules.

An option without a rule is passed on to the engine.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fastdeploy_dp.config.keys import ENGINE_KEYS
from fastdeploy_dp.config.settings import ALIASES, SETTINGS, default_of
from fastdeploy_dp.external.arguments import Flag, split_flags
from fastdeploy_dp.host.survey import survey
from fastdeploy_dp.ipc.addresses import join_address

HEAD_PORT = 7000  # of the head, if the engine's own flags name only its host
_SHORTEST_ABBREVIATION = 8


@dataclass(frozen=True)
class Applied:
    """It becomes our setting, because it concerns the public endpoint, the layout or the weights."""

    setting: str
    convert: Callable[[Any], object] = lambda value: value


@dataclass(frozen=True)
class Interpreted:
    """It is moved to `engine_options`, where the engine's own code decides what it means for the plan."""


@dataclass(frozen=True)
class Unused:
    """It is dropped, and the start says why."""

    reason: str


@dataclass(frozen=True)
class PassedWithNote:
    """It is passed on, but does less than it would without us."""

    note: str


@dataclass(frozen=True)
class Refused:
    remedy: str


Rule = Applied | Interpreted | Unused | PassedWithNote | Refused


def same_settings(*names: str) -> dict[str, Rule]:
    """Rules for options that are also settings of ours, or aliases of one."""
    return {name: Applied(ALIASES.get(name, name)) for name in names}


def json_list(value: object) -> object:
    """vLLM takes some lists as one word of JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) or None if isinstance(value, str) else value
    return value


@dataclass
class Translation:
    """One model's settings, while its engine's options are turned into ours."""

    settings: dict[str, Any]  # only those that were given
    environ: Mapping[str, str]
    is_engine_line: bool  # whether the model was a positional argument, as in `vllm serve MODEL`
    may_download: bool  # false in a dry run
    # Whether dp was written for the engine, which may mean more by it than we do.
    has_engines_dp: bool = False
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return self.settings.get(name, default_of(name))

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = self.settings["engine_options"]
        return options

    @cached_property
    def gpu_count(self) -> int:
        return len(self["device_ids"] or survey(accelerators=self["device"] != "cpu").accelerators)

    def default_head(self, host: object) -> None:
        if host and self["nnodes"] > 1:
            self.settings.setdefault("head", join_address(str(host), HEAD_PORT))


@dataclass(frozen=True)
class EngineOptions:
    """How one engine's options are read. Names have underscores and no leading dashes, as YAML keys do."""

    rules: Mapping[str, Rule] = field(default_factory=dict)
    short_flags: Mapping[str, str] = field(default_factory=dict)  # such as "-tp", with the option's name
    takes_abbreviations: bool = False  # whether its parser reads --tensor-parallel as --tensor-parallel-size
    adds_up_keys: bool = False  # whether a second --api-key adds a key. Otherwise it replaces the first
    # Runs after the rules, for what takes more than one option to decide. Raises ConfigError.
    interpret: Callable[[Translation], None] = lambda translation: None

    def name_of(self, flag: Flag) -> str:
        if flag.spelling in self.short_flags:
            return self.short_flags[flag.spelling]
        name = flag.name
        is_known = name in self.rules or name in ENGINE_KEYS or name in SETTINGS
        if self.takes_abbreviations and not is_known and len(name) >= _SHORTEST_ABBREVIATION:
            longer = [each for each in self.rules if each.startswith(name)]
            return longer[0] if len(longer) == 1 else name
        return name

    def given(self, name: str, options: Mapping[str, Any], arguments: tuple[str, ...]) -> Any:
        """The value that the engine will see for an option that is passed on, or None."""
        flags = [flag for flag in split_flags(arguments) if self.name_of(flag) == name]
        return flags[-1].value if flags else options.get(name)
