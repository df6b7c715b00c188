"""The flags of every command that starts a deployment."""

import argparse
import os
import sys

from fastdeploy_dp.cli.parser import Parser, add_setting, add_switch, given_settings, is_on, variable
from fastdeploy_dp.config.settings import SETTINGS, parse_setting
from fastdeploy_dp.config.sources import LoadedConfig, Presets, gather_sources, unused_settings

# The sections of --help, keyed by the first setting in each.
_HEADINGS = {
    "model": "model",
    "dp": "layout",
    "splitwise_role": "prefill and decode",
    "engine": "engine",
    "host": "API",
    "min_ready_ranks": "supervision",
    "tool_call_hold": "failover on external engines",
    "reasoning_parser": "reasoning and sampling",
    "api_key_file": "access",
    "serve_api": "the API on every node",
    "log_format": "logs and traces",
}


def read_deployment_flags(
    parser: Parser, argv: list[str], *, takes_aliases: bool = False
) -> argparse.Namespace:
    """Adds the deployment's flags to `parser`, and parses `argv`. Raises ConfigError.

    With `takes_aliases`, all the words after --served-model-name are names, so none can be a positional.
    """
    parser.epilog = (
        "Every flag can also be set by an environment variable FD_DP_<FLAG>, and every deployment setting by "
        "a key in the --config file. Flags override variables, and variables override the file. To turn a "
        "switch off, use --no-SWITCH or --SWITCH=false."
    )
    parser.add_argument("--config", metavar="FILE", help="YAML file of settings, with flag names as keys")
    add_switch(parser, "from_env", "also read the variables that vLLM images use: MODEL_NAME, PORT, ...")
    for name, setting in SETTINGS.items():
        if name in _HEADINGS:
            group = parser.add_argument_group(_HEADINGS[name])
        if "about" in setting.metadata:
            add_setting(group, name, several=takes_aliases and name == "served_model_name")
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.read(argv[:split])
    if engine_args := argv[split + 1 :]:
        args.engine_args = (*parse_setting("engine_args", getattr(args, "engine_args", ())), *engine_args)
    return args


def deployment_config(args: argparse.Namespace, presets: Presets | None = None) -> LoadedConfig:
    """Merges flags, variables and the file, and warns about unused settings. Raises ConfigError."""
    file = args.config or variable("config")
    from_env = is_on(args, "from_env")
    loaded = LoadedConfig.read(
        gather_sources(given_settings(args), os.environ, file, from_env=from_env, presets=presets)
    )
    warn(*unused_settings(loaded.cfg, os.environ))
    if "api_key" in args:
        warn("other users of this machine can read --api-key in the process list; set FD_DP_API_KEY instead")
    return loaded


def warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
