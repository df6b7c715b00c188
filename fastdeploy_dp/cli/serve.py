"""The `serve` command: turns the flags into a plan, and then prints the plan or starts it."""

import argparse

from fastdeploy_dp.cli.deployment_flags import deployment_config, read_deployment_flags, warn
from fastdeploy_dp.cli.parser import Parser, add_switch, is_on
from fastdeploy_dp.cli.plan_view import plan_json, print_plan
from fastdeploy_dp.config.models import may_use_accelerators
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.host.survey import survey


def serve(parser: Parser, argv: list[str]) -> int:
    args = read_serve_flags(parser, argv)
    return plan_and_run(args, deployment_config(args))


def read_serve_flags(parser: Parser, argv: list[str]) -> argparse.Namespace:
    parser.usage = "%(prog)s [FLAG ...] [-- ENGINE ARGUMENT ...]"
    add_switch(parser, "dry_run", "print the plan and start nothing")
    add_switch(parser, "json", "with --dry-run, print the plan as JSON")
    args = read_deployment_flags(parser, argv, takes_aliases=True)
    if "json" in args and is_on(args, "json") and not is_on(args, "dry_run"):
        raise ConfigError("--json only formats the plan that --dry-run prints; add --dry-run")
    return args


def plan_and_run(args: argparse.Namespace, loaded: LoadedConfig, cfg: Config | None = None) -> int:
    """Pass `cfg` if a platform has adjusted the loaded settings."""
    cfg = cfg or loaded.cfg
    dry_run, as_json = is_on(args, "dry_run"), is_on(args, "json")
    host = survey(accelerators=may_use_accelerators(cfg))
    plan = make_plan(cfg, host, dry_run=dry_run)
    if plan.notice:
        warn(plan.notice)
    if not dry_run:
        # Imported late: a dry run needs none of the serving stack.
        from fastdeploy_dp.launcher import start

        start.serve(cfg, host, plan, loaded)
    elif as_json:
        print(plan_json(cfg, plan))
    else:
        print_plan(cfg, plan)
    return 0
