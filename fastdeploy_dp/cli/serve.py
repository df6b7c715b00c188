"""`serve`: from flags to a plan, which is then printed or started."""

import os
import sys

from fastdeploy_dp.cli.parser import Parser, add_setting, add_switch, given_settings, is_on, variable
from fastdeploy_dp.cli.plan_view import plan_json, print_plan
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.config.settings import SETTINGS
from fastdeploy_dp.config.sources import load_config, unused_settings
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.host.survey import survey

# The help's headings, each under the name of the first setting that it covers.
_HEADINGS = {
    "model": "model",
    "dp": "layout",
    "splitwise_role": "prefill and decode",
    "engine": "engine",
    "host": "API",
    "min_ready_ranks": "supervision",
}


def serve(parser: Parser, argv: list[str]) -> int:
    _add_flags(parser)
    args = parser.read(argv)
    dry_run, as_json = is_on(args, "dry_run"), is_on(args, "json")
    if as_json and "json" in args and not dry_run:
        raise ConfigError("--json is a form of the plan; add --dry-run")
    cfg = load_config(given_settings(args), os.environ, args.config or variable("config"))
    _warn(*unused_settings(cfg, os.environ))
    if "api_key" in args:
        _warn("other users of this machine can read --api-key in the process list; set FD_DP_API_KEY instead")

    host = survey(accelerators=cfg.device != "cpu")
    plan = make_plan(cfg, host, dry_run=dry_run)
    if plan.notice:
        _warn(plan.notice)
    if not dry_run:
        # Imported late: a dry run needs none of the serving stack.
        from fastdeploy_dp.launcher import supervisor

        supervisor.serve(cfg, host, plan)
    elif as_json:
        print(plan_json(cfg, plan))
    else:
        print_plan(cfg, plan)
    return 0


def _add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s [FLAG ...]"
    parser.epilog = (
        "Every flag is also a variable FD_DP_<FLAG>, and every setting a key of the --config file. Flags "
        "beat variables, which beat the file. A switch is turned off by --no-SWITCH or --SWITCH=false."
    )
    parser.add_argument("--config", metavar="FILE", help="YAML file with the flags' names as keys")
    add_switch(parser, "dry_run", "print the plan and start nothing")
    add_switch(parser, "json", "with --dry-run, print the plan as JSON")
    for name, setting in SETTINGS.items():
        if name in _HEADINGS:
            group = parser.add_argument_group(_HEADINGS[name])
        if "about" in setting.metadata:
            add_setting(group, name)


def _warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
