"""Reads a line on which our flags, an engine's own flags and the model may stand in any order."""

import argparse
import re
from dataclasses import dataclass, field
from typing import Any

from fastdeploy_dp.cli.parser import Parser, with_dashes
from fastdeploy_dp.config import values
from fastdeploy_dp.config.builtin_options import APPLIED_OPTIONS
from fastdeploy_dp.config.keys import ENGINE_KEYS, canonical, misspelt
from fastdeploy_dp.config.settings import SETTINGS, Config, flag
from fastdeploy_dp.errors import ConfigError, Problems
from fastdeploy_dp.external.arguments import Flag, split_flags
from fastdeploy_dp.external.options.rules import EngineOptions

# An engine's flags with such names take no value, so a word after one can be the model.
_ENGINE_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce)[-_][\w-]+|--headless|-ep")
_SHORT_FLAG = re.compile(r"-\w{1,4}")


@dataclass
class LaunchLine:
    """Which flags are an engine's depends on the engine, which a file may name. So there are two steps."""

    parser: Parser
    argv: list[str]
    takes_model: bool  # false for `batch`, whose positional argument is its input
    args: argparse.Namespace = field(default_factory=argparse.Namespace)
    problems: Problems = field(default_factory=Problems)
    model: str | None = None  # if it was a positional argument
    others: list[Flag] = field(default_factory=list)  # the flags that are not ours
    keys: list[str] = field(default_factory=list)  # of every --api-key
    given_settings: set[str] = field(default_factory=set)  # by any source, once all have been read

    @property
    def is_for_engine(self) -> bool:
        """Whether it seems to have been written for the engine itself."""
        return self.model is not None or bool(self.others)

    def read_our_flags(self, argv: list[str]) -> None:
        self.parser.parse_known_args([], self.args)
        position = 0
        for given in self._split(argv):
            count = self._words_taken(given)
            if self._is_ours(given):
                self._parse(given.words[:count])
            elif given.spelling:
                self.others.append(Flag(given.words[:count]))
            for offset, word in enumerate(given.words[count:], count + 1):
                self._take_positional(word, position + offset)
            position += len(given.words)

    def read_other_flags(self, engine: EngineOptions | None) -> tuple[dict[str, Any], list[str]]:
        """Returns those that are short for a setting of ours, and the words to give to the engine."""
        settings: dict[str, Any] = {}
        words: list[str] = []
        for given in self.others:
            with self.problems.collect():
                if engine is None:
                    if given.name.removeprefix("no_") not in APPLIED_OPTIONS:
                        raise self._refusal_without_engine(given)
                    words += given.words
                    continue
                name = engine.name_of(given)
                if given.spelling in engine.short_flags and canonical(name) in SETTINGS:
                    settings[canonical(name)] = given.value
                    continue
                if name.removeprefix("no_") not in engine.rules:
                    self._check_spelling(given)
                words += given.words
        if engine and engine.adds_up_keys and self.keys:
            settings["api_key"] = self.keys
        return settings, words

    def check_model_is_named(self, cfg: Config) -> None:
        """A flag that takes several words may have taken the model, and the default one would be served."""
        has_list = any(len(getattr(self.args, name, ())) > 1 for name in ("api_key", "served_model_name"))
        may_hide_it = (self.others or has_list) if cfg.is_external else has_list and cfg.more_api_keys
        needs_none = cfg.attach or cfg.models or cfg.engine_traits.accepts_any_model_name
        if (
            may_hide_it
            and not needs_none
            and cfg.model == Config.model
            and "model" not in self.given_settings
        ):
            raise ConfigError(
                "no model is named; put it before all flags, as in `serve MODEL`, or give --model"
            )

    def _split(self, argv: list[str]) -> list[Flag]:
        """As in argparse, a word with a space is a value, as in `--engine-args "--dtype=half --seed=1"`."""
        flags: list[Flag] = []
        for given in split_flags(argv):
            before = flags[-1] if flags else None
            awaits_value = (
                before
                and before.words == (before.spelling,)
                and self._words_taken(before) == 2
                and self._is_ours(before)
            )
            if awaits_value and " " in given.words[0] and not self._is_ours(given):
                given = Flag(flags.pop().words + given.words)
            flags.append(given)
        return flags

    def _is_ours(self, given: Flag) -> bool:
        return self.parser.action_of(with_dashes(given.spelling)) is not None

    def _words_taken(self, given: Flag) -> int:
        """How many of its words are the flag and its values. The others are positional."""
        if not given.spelling:
            return 0
        if "=" in given.words[0]:
            return 1
        if not (action := self.parser.action_of(with_dashes(given.spelling))):
            is_switch = (
                self.model is None and _ENGINE_SWITCH.fullmatch(given.spelling) and "/" in given.words[-1]
            )
            return 1 if is_switch else len(given.words)
        if action.nargs == "?":
            return 1 + (len(given.words) > 1 and given.words[1].strip().lower() in values.SWITCH_WORDS)
        return len(given.words) if action.nargs == "+" else 1 if action.nargs == 0 else 2

    def _parse(self, words: tuple[str, ...]) -> None:
        with self.problems.collect():
            self.parser.parse_known_args([with_dashes(words[0]), *words[1:]], self.args)
            if canonical(Flag(words).spelling) == "api_key":
                self.keys += self.args.api_key

    def _take_positional(self, word: str, number: int) -> None:
        """The word is not quoted, since it may be a secret."""
        if self.model is None and not word.startswith("-"):
            self.model = word
        else:
            self.problems.add(f"argument {number} is neither a flag, a flag's value nor the one model")

    def _refusal_without_engine(self, given: Flag) -> ConfigError:
        if canonical(given.spelling) in ENGINE_KEYS:
            return ConfigError(
                f"{given.spelling} is for external engines; add --engine vllm or the like, or drop it"
            )
        return self.parser.unknown_flag(given.spelling)

    def _check_spelling(self, given: Flag) -> None:
        name = canonical(given.spelling)
        if name in ENGINE_KEYS or "." in name or _SHORT_FLAG.fullmatch(given.spelling):
            return
        if name in SETTINGS and not self.parser.meant_by(given.spelling):
            raise ConfigError(
                f"{given.spelling} is not a flag; set FD_DP_{name.upper()}, or {name} in the file"
            )
        if given.spelling.startswith("--api-key"):  # perhaps with the key right behind it
            raise self.parser.unknown_flag(given.spelling)
        if meant := self.parser.meant_by(given.spelling) or ((key := misspelt(name)) and flag(key)):
            raise ConfigError(
                f"unknown flag {given.spelling}; did you mean {meant}? "
                "If your engine knows it as written, put it after --"
            )
