"""An engine's own options: their form on a command line, and what becomes of each.

Each engine has a table of rules. An option without a rule is passed on to the engine.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from fastdeploy_dp.config.keys import ENGINE_KEYS
from fastdeploy_dp.config.settings import (
    ALIASES,
    ALSO_ENGINE_OPTION,
    LAYOUT,
    OURS_WINS,
    ROLE,
    SETTINGS,
    Given,
    default_of,
    flag,
    has_trait,
    settings_with,
)
from fastdeploy_dp.config.sources import merge, read_file
from fastdeploy_dp.errors import Problems
from fastdeploy_dp.ipc.addresses import join_address

HEAD_PORT = 7000  # of the head, if the engine's own flags name only its host
# Flags of ours that vLLM and FastDeploy both have too.
COMMON_OPTIONS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("quantization", "enable_expert_parallel", "reasoning_parser"),
)
_LONG_ABBREVIATION = 8
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)  # so neither -1 nor "-a b" is one


@dataclass(frozen=True)
class Flag:
    """A flag and the words that follow it, as they were written."""

    words: tuple[str, ...]

    @property
    def spelling(self) -> str:
        """Empty for the words before a line's first flag."""
        return self.words[0].partition("=")[0] if _FLAG.fullmatch(self.words[0]) else ""

    @property
    def name(self) -> str:
        """`--a-b` gives "a_b". A short flag keeps its dash."""
        return self.spelling[2:].replace("-", "_") if self.spelling.startswith("--") else self.spelling

    @property
    def value(self) -> str | list[str] | bool:
        """True if it has none."""
        values = [*self.words[0].split("=", 1)[1:], *self.words[1:]]
        return values if values[1:] else values[0] if values else True


def split_flags(arguments: Sequence[str]) -> list[Flag]:
    starts = [index for index, word in enumerate(arguments) if index == 0 or _FLAG.fullmatch(word)]
    return [Flag(tuple(arguments[start:end])) for start, end in zip_longest(starts, starts[1:])]


def as_arguments(options: Mapping[str, object]) -> Iterator[str]:
    """Turns options into flags: {"a_b": 1, "c": False, "d": None, "e": []} gives `--a-b 1 --no-c`."""
    for name, value in options.items():
        if "." in name:  # a member of a JSON option, whose name keeps its underscores
            option, _, member = name.partition(".")
            yield f"{flag(option)}.{member}"
            yield value if isinstance(value, str) else json.dumps(value, default=str)
        elif isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        elif isinstance(value, (list, tuple)):
            yield from (flag(name), *map(_word, value)) if value else ()
        elif value is not None:
            yield from (flag(name), _word(value))


def _word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, (Mapping, list)) else str(value)


def format_ports(*ports: int | None) -> str:
    """A comma-separated list. In a dry run, a port that is not chosen yet is written as "auto"."""
    return ",".join(str(port or "auto") for port in ports)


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


@dataclass(frozen=True)
class EngineOptions:
    """How one engine's options are read. Names have underscores and no leading dashes, as YAML keys do."""

    rules: Mapping[str, Rule] = field(default_factory=dict)
    short_flags: Mapping[str, str] = field(default_factory=dict)  # such as "-tp", with the option's name
    takes_abbreviations: bool = False  # whether its parser reads --tensor-parallel as --tensor-parallel-size
    # Its options without a rule that are also flags of ours. Before `--`, an abbreviation means our flag.
    also_ours: tuple[str, ...] = ()
    adds_up_keys: bool = False  # whether a second --api-key adds a key. Otherwise it replaces the first
    splits_key_variable: bool = True  # whether commas separate several keys in its variable
    # Runs after the rules, for what takes more than one option to decide. Raises ConfigError.
    interpret: Callable[["Draft"], None] = lambda draft: None

    def name_of(self, flag: Flag) -> str:
        """The full name of the option. An abbreviation that could mean several stays as it is."""
        name, own = self.short_flags.get(flag.spelling, flag.name), {*self.rules, *self.also_ours}
        if not self.takes_abbreviations or name in own or name in ENGINE_KEYS or name in SETTINGS:
            return name
        longer = {each for each in own if each.startswith(name)}
        # ENGINE_KEYS has other engines' options too, which must not make a long abbreviation ambiguous.
        if not longer or len(name) < _LONG_ABBREVIATION:
            longer |= {each for each in ENGINE_KEYS if each.startswith(name)}
        return longer.pop() if len(longer) == 1 else name

    def given(self, name: str, options: Mapping[str, Any], arguments: Sequence[str]) -> Any:
        """The value that the engine will see for an option that is passed on, or None."""
        flags = [
            flag for flag in split_flags([*as_arguments(options), *arguments]) if self.name_of(flag) == name
        ]
        return flags[-1].value if flags else None


@dataclass
class Draft:
    """One model's settings, while its engine's options are turned into ours."""

    settings: dict[str, Any]  # only those that were given
    problems: Problems
    is_engine_line: bool = False  # whether the model was a positional argument, as in `vllm serve MODEL`
    may_download: bool = True  # false in a dry run
    # Whether dp was written for the engine, which may mean more by it than we do.
    has_engines_dp: bool = False
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return self.settings.get(name, default_of(name))

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = self.settings["engine_options"]
        return options

    def default_head(self, host: object) -> None:
        if host and self["nnodes"] > 1:
            self.settings.setdefault("head", join_address(str(host), HEAD_PORT))

    def apply_rules(self, engine: EngineOptions) -> None:
        """Takes the options that have a rule out of `engine_args` and `engine_options`."""
        settings, options = self.settings, self["engine_options"]
        settings["engine_options"] = {}
        if "engine_args" in settings:
            settings["engine_args"] = self._remaining_arguments(engine, settings["engine_args"])
        for role in filter(settings.get, settings_with(ROLE)):
            arguments = self._remaining_arguments(engine, settings[role].engine_args, is_of_role=True)
            settings[role] = replace(settings[role], engine_args=arguments)
        if file := self.options.pop("config", None):  # the engine's own, which every other source overrides
            found = merge(read_file(str(file), self.problems), self.problems)
            options = found.get("engine_options", {}) | options
            settings.update(found | settings)
        for key, value in options.items():
            name = engine.name_of(Flag((flag(key),))) if key.isidentifier() else key
            rule = engine.rules.get(name)
            is_overridden = isinstance(rule, Applied) and rule.setting in settings
            is_unset = value is None or (rule and value == "")
            if not is_unset and not is_overridden and not self._consume(rule, value, key):
                self.options.setdefault(name if rule else key, value)

    def _remaining_arguments(
        self, engine: EngineOptions, arguments: tuple[str, ...], *, is_of_role: bool = False
    ) -> tuple[str, ...]:
        kept: list[str] = []
        for given in split_flags(arguments):
            name, value = engine.name_of(given), given.value
            if name.startswith("no_") and name[3:] in engine.rules:
                name, value = name[3:], False
            rule = engine.rules.get(name)
            is_shared = isinstance(rule, Applied) and (
                rule.setting == "model" or has_trait(rule.setting, LAYOUT)
            )
            if isinstance(rule, Interpreted):
                self.options[name] = value
            # One role's arguments cannot change what all ranks share. `build_command` checks these.
            elif (is_of_role and is_shared) or not self._consume(rule, value, given.spelling):
                kept += given.words
        return tuple(kept)

    def _consume(self, rule: Rule | None, value: object, origin: str) -> bool:
        """Whether the option is dealt with. If not, it remains one of the engine's."""
        match rule:
            case Applied(setting, convert):
                with self.problems.collect():
                    if (converted := value if value is True else convert(value)) is not None:
                        return self._set(setting, Given(setting, converted, origin).parsed(), origin)
            case Unused(reason) if value is not False:
                self.notes.append(f"{origin} has no effect: {reason}")
            case Refused(remedy) if value is not False:
                self.problems.add(f"{origin} cannot be used here; {remedy}")
            case PassedWithNote(note):
                self.notes.append(f"{origin} goes to the engine, {note}")
        return isinstance(rule, (Applied, Unused, Refused))

    def _set(self, setting: str, value: Any, origin: str) -> bool:
        """An argument that contradicts a setting stays, so that `build_command` compares it with the plan."""
        ours = self.settings.setdefault(setting, value)
        if has_trait(setting, ALSO_ENGINE_OPTION) or (isinstance(value, tuple) and value[:1] == (ours,)):
            self.settings[setting] = value  # such as further names after the one that we were given
        elif ours != value and has_trait(setting, OURS_WINS):
            self.notes.append(f"{origin} has no effect: our {flag(setting)} is set")
        else:
            return bool(ours == value)
        return True
