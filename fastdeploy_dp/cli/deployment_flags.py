"""The flags of every command that starts a deployment."""

import argparse
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from fastdeploy_dp.cli.launch_line import LaunchLine
from fastdeploy_dp.cli.parser import Parser, add_setting, add_switch, given_settings, is_on, variable
from fastdeploy_dp.config.settings import COMMON, NO_FLAG, SETTINGS, flag, parse_setting
from fastdeploy_dp.config.sources import LoadedConfig, Presets, Sources, gather_sources, unused_settings
from fastdeploy_dp.errors import Problems
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.options.rules import EngineOptions
from fastdeploy_dp.external.options.translate import chosen_engine, load_sources


def read_deployment_flags(
    parser: Parser, argv: list[str], *, is_launch_line: bool = False
) -> argparse.Namespace:
    """Adds the deployment's flags to `parser`, and parses `argv`.

    A launch line may also have the model and the engine's own flags, and `deployment_config` reports its
    problems. For any other line, this raises ConfigError.
    """
    several = ("served_model_name", "api_key") if is_launch_line else ()
    _add_flags(parser, several, is_brief="--help" in argv or "-h" in argv)
    split = argv.index("--") if "--" in argv else len(argv)
    line = LaunchLine(parser, argv, takes_model=is_launch_line)
    if is_launch_line:
        line.read_our_flags(argv[:split])
    else:
        line.args = parser.read(argv[:split])
    args = line.args
    if engine_args := argv[split + 1 :]:
        args.engine_args = (*parse_setting("engine_args", getattr(args, "engine_args", ())), *engine_args)
    if line.model is not None and vars(args).setdefault("model", line.model) != line.model:
        line.problems.add("there is both a --model and a word that belongs to no flag; remove one of them")
    args.line = line
    return args


def _add_flags(parser: Parser, several: tuple[str, ...], *, is_brief: bool) -> None:
    parser.epilog = (
        "Every flag can also be set by an environment variable FD_DP_<FLAG>, and every deployment setting by "
        "a key in the --config file. Flags override variables, and variables override the file. To turn a "
        "switch off, use --no-SWITCH or --SWITCH=false. Give the API's key as FD_DP_API_KEY."
    )
    parser.add_argument("--help-all", action="help", help="show the less common flags too")
    parser.add_argument("--config", metavar="FILE", help="YAML file of settings, with flag names as keys")
    add_switch(parser, "from_env", "also read the variables that vLLM images use: MODEL_NAME, PORT, ...")
    for heading, settings in groupby(SETTINGS.values(), lambda setting: setting.metadata["section"]):
        group = parser.add_argument_group(heading)
        for setting in settings:
            traits = setting.metadata["traits"]
            if not traits & NO_FLAG:
                add_setting(group, setting.name, several=setting.name in several)
            if (
                is_brief
                and not traits & (COMMON | NO_FLAG)
                and (action := parser.action_of(flag(setting.name)))
            ):
                action.help = argparse.SUPPRESS


def deployment_config(args: argparse.Namespace, presets: Presets | None = None) -> LoadedConfig:
    """Merges flags, variables and the file, and warns about unused settings.

    Raises one ConfigError for all their problems.
    """
    line: LaunchLine = args.line
    problems, file, from_env = line.problems, args.config or variable("config"), is_on(args, "from_env")
    sources = gather_sources(
        given_settings(args), os.environ, problems, file, from_env=from_env, presets=presets
    )
    from_file = sources.read_file(problems)
    engine = _engine_options(sources.merged_with(from_file)) if line.others or line.keys else None
    settings, words = line.read_other_flags(engine)
    sources = _with_flags(sources, settings, words, problems)
    sources = replace(sources, is_engine_line=line.model is not None)
    is_dry_run = line.parser.action_of("--dry-run") is not None and is_on(args, "dry_run")
    loaded, notes = load_sources(sources, from_file, problems, may_download=not is_dry_run)
    line.given_settings = set(sources.merged_with(from_file))
    if line.takes_model:
        line.check_model_is_named(loaded.cfg)
    warn(*unused_settings(loaded.cfg, os.environ), *notes)
    if "api_key" in args:
        warn("other users of this machine can read --api-key in the process list; set FD_DP_API_KEY instead")
    return loaded


def _engine_options(settings: Mapping[str, Any]) -> EngineOptions | None:
    """How to read the flags that are not ours. None if no engine would get them."""
    entries = settings.get("models") or [{}]
    adapters = (ENGINE_ADAPTERS.get(chosen_engine({**settings, **entry})) for entry in entries)
    return next((adapter.options for adapter in adapters if adapter), None)


def _with_flags(
    sources: Sources, settings: Mapping[str, object], words: list[str], problems: Problems
) -> Sources:
    """Adds what the engine's own flags have given. Their `words` come before those after `--`."""
    *others, flags = sources.overrides
    flags, origins = dict(flags), dict(sources.origins)
    for name, value in settings.items():
        with problems.collect():
            flags[name], origins[name] = parse_setting(name, value), flag(name)
    if words:
        flags["engine_args"] = (*words, *flags.get("engine_args", ()))
    return replace(sources, overrides=[*others, flags], origins=origins)


def warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
