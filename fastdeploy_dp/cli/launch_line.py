"""The line of a command that starts a deployment: our flags, an engine's and the model, in any order."""

import argparse
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from fastdeploy_dp.cli.parser import Parser, add_setting, given_settings, warn, with_dashes
from fastdeploy_dp.config import values
from fastdeploy_dp.config.keys import ENGINE_KEYS, canonical, misspelt
from fastdeploy_dp.config.settings import (
    COMMON,
    NO_FLAG,
    SETTINGS,
    SEVERAL,
    Config,
    Given,
    flag,
    has_trait,
    parse_setting,
    settings_with,
)
from fastdeploy_dp.config.sources import LoadedConfig, Presets, gather_sources, unused_settings
from fastdeploy_dp.errors import ConfigError, Problems
from fastdeploy_dp.external.options import EngineOptions, Flag, split_flags
from fastdeploy_dp.external.settings import BUILTIN_OPTIONS, load_sources

# An engine's flags with such names take no value, so a word after one can be the model.
_ENGINE_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce)[-_][\w-]+|--headless|-ep")
_SHORT_FLAG = re.compile(r"-\w{1,4}")


class LaunchLine:
    """Which flags are an engine's depends on the engine, which a file may name. So there are two steps.

    Making one adds the deployment's flags to `parser`, and parses those. `load` reads the rest. `batch` has
    its own positional argument, and so it takes no model, and the engine's flags only after `--`.
    """

    def __init__(
        self, parser: Parser, argv: list[str], *, takes_model: bool = True, from_env: bool = False
    ) -> None:
        self.parser, self.argv, self.problems = parser, argv, Problems()
        self._takes_model = takes_model
        self._model: str | None = None  # if it was a positional argument
        self._others: list[Flag] = []  # the flags that are not ours
        self._keys: list[str] = []  # of every --api-key
        self._add_flags(from_env)
        end = argv.index("--") if "--" in argv else len(argv)
        self.args = args = self._read_our_flags(argv[:end]) if takes_model else parser.read(argv[:end])
        if engine_args := argv[end + 1 :]:
            args.engine_args = (*parse_setting("engine_args", getattr(args, "engine_args", ())), *engine_args)
        if self._model is not None and vars(args).setdefault("model", self._model) != self._model:
            self.problems.add(
                "there is both a --model and a word that belongs to no flag; remove one of them"
            )

    @property
    def is_for_engine(self) -> bool:
        """Whether it seems to have been written for the engine itself."""
        return self._model is not None or bool(self._others)

    def load(self, presets: Presets | None = None) -> LoadedConfig:
        """Merges all sources, and warns about unused settings. Raises one ConfigError for all problems."""
        args, problems = self.args, self.problems
        flags = {name: value for name, value in given_settings(args).items() if name != "engine_args"}
        sources = gather_sources(
            flags, os.environ, problems, args.config, from_env=args.from_env, presets=presets
        )
        sources = replace(sources, is_engine_line=self._model is not None)
        may_download = not getattr(args, "dry_run", False)
        loaded, notes = load_sources(sources, problems, self._read_engine_flags, may_download=may_download)
        if self._takes_model and "model" not in loaded.given:
            self._check_model_is_not_hidden(loaded.cfg)
        warn(*unused_settings(loaded.cfg, os.environ), *notes)
        if any(each.name == "api_key" and each.origin.startswith("-") for each in loaded.sources.overrides):
            warn("other users can read --api-key in the process list; set FD_DP_API_KEY instead")
        return loaded

    def _add_flags(self, from_env: bool) -> None:
        parser, is_brief = self.parser, "--help" in self.argv or "-h" in self.argv
        parser.epilog = (
            "Every flag can also be set by an environment variable FD_DP_<FLAG>, and every deployment "
            "setting by a key in the --config file. Flags override variables, and variables override the "
            "file. To turn a switch off, use --no-SWITCH or --SWITCH=false. Give the API's key as "
            "FD_DP_API_KEY."
        )
        parser.add_argument("--help-all", action="help", help="show the less common flags too")
        parser.option_or_variable(
            "config", str, "YAML file of settings, with flag names as keys", metavar="FILE"
        )
        about = "also read the variables that vLLM images use: MODEL_NAME, PORT, ..."
        parser.switch_or_variable("from_env", about, from_env)
        names = [name for name in SETTINGS if not has_trait(name, NO_FLAG)]
        for heading, section in groupby(names, lambda name: SETTINGS[name].metadata["section"]):
            group = parser if is_brief else parser.add_argument_group(heading)
            for name in section:
                several = self._takes_model and has_trait(name, SEVERAL)
                add_setting(group, name, is_hidden=is_brief and not has_trait(name, COMMON), several=several)

    def _read_our_flags(self, argv: list[str]) -> argparse.Namespace:
        """One at a time, so that all their problems are found."""
        args, position = self.parser.parse_known_args([])[0], 0
        for given in self._split(argv):
            count = self._words_taken(given)
            if self._action_of(given):
                with self.problems.collect():
                    self.parser.parse_known_args([with_dashes(given.words[0]), *given.words[1:count]], args)
                    self._keys += args.api_key if given.name == "api_key" else ()
            elif given.spelling:
                self._others.append(Flag(given.words[:count]))
            for number, word in enumerate(given.words[count:], position + count + 1):
                if self._model is None and not word.startswith("-"):
                    self._model = word
                else:  # not quoted, since it may be a secret
                    self.problems.add(
                        f"argument {number} is neither a flag, a flag's value nor the one model"
                    )
            position += len(given.words)
        return self.parser.add_variables(args)

    def _split(self, argv: list[str]) -> list[Flag]:
        """As in argparse, a word with a space is a value, as in `--engine-args "--dtype=half --seed=1"`."""
        flags: list[Flag] = []
        for given in split_flags(argv):
            action = self._action_of(flags[-1]) if flags and flags[-1].value is True else None
            if action and action.nargs is None and " " in given.words[0] and not self._action_of(given):
                given = Flag(flags.pop().words + given.words)
            flags.append(given)
        return flags

    def _action_of(self, given: Flag) -> argparse.Action | None:
        """None if the flag is not ours."""
        return self.parser.action_of(with_dashes(given.spelling))

    def _words_taken(self, given: Flag) -> int:
        """How many of its words are the flag and its values. The others are positional."""
        if not given.spelling:
            return 0
        if "=" in given.words[0]:
            return 1
        if not (action := self._action_of(given)):
            is_switch = _ENGINE_SWITCH.fullmatch(given.spelling) and "/" in given.words[-1]
            return 1 if is_switch and self._model is None else len(given.words)
        if action.nargs == "?":
            return 1 + (len(given.words) > 1 and given.words[1].strip().lower() in values.SWITCH_WORDS)
        return len(given.words) if action.nargs == "+" else 1 if action.nargs == 0 else 2

    def _read_engine_flags(self, engine: EngineOptions) -> Iterator[Given]:
        """A short form of one of our flags gives that setting. Any other flag is an engine's argument."""
        for given in self._others:
            name = engine.name_of(given)
            with self.problems.collect():
                if name != given.name and canonical(name) in SETTINGS:
                    yield Given(canonical(name), given.value, given.spelling)
                    continue
                if name == given.name and name.removeprefix("no_") not in engine.rules:
                    self._check_spelling(given, is_builtin=engine is BUILTIN_OPTIONS)
                yield Given("engine_args", given.words, given.spelling)
        if "engine_args" in self.args:
            yield Given("engine_args", self.args.engine_args, "--engine-args")
        if engine.adds_up_keys and self._keys:
            yield Given("api_key", self._keys, "--api-key")

    def _check_spelling(self, given: Flag, *, is_builtin: bool) -> None:
        """We do not know all of an external engine's flags, so only a likely misspelling is refused."""
        name = canonical(given.spelling)
        if is_builtin and name in ENGINE_KEYS:
            raise ConfigError(
                f"{given.spelling} is for external engines; add --engine vllm or the like, or drop it"
            )
        if is_builtin or given.spelling.startswith("--api-key"):  # perhaps with the key right behind it
            raise self.parser.unknown_flag(given.spelling)
        if name in ENGINE_KEYS or "." in name or _SHORT_FLAG.fullmatch(given.spelling):
            return
        if name in SETTINGS and not self.parser.meant_by(given.spelling):
            raise ConfigError(
                f"{given.spelling} is not a flag; set FD_DP_{name.upper()}, or {name} in the file"
            )
        if meant := self.parser.meant_by(given.spelling) or ((key := misspelt(name)) and flag(key)):
            raise ConfigError(
                f"unknown flag {given.spelling}; did you mean {meant}? "
                "If your engine knows it as written, put it after --"
            )

    def _check_model_is_not_hidden(self, cfg: Config) -> None:
        """A flag that takes several words may have taken the model, and the default one would be served."""
        has_list = any(len(getattr(self.args, name, ())) > 1 for name in settings_with(SEVERAL))
        may_hide_it = (self._others or has_list) if cfg.is_external else has_list and cfg.more_api_keys
        needs_none = cfg.attach or cfg.models or cfg.engine_traits.accepts_any_model_name
        if may_hide_it and not needs_none and cfg.model == Config.model:
            raise ConfigError(
                "no model is named; put it before all flags, as in `serve MODEL`, or give --model"
            )
