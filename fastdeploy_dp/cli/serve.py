"""`serve`: from flags to a plan, which is then printed or started."""

from fastdeploy_dp.cli.deployment_flags import deployment_config, read_deployment_flags, warn
from fastdeploy_dp.cli.parser import Parser, add_switch, is_on
from fastdeploy_dp.cli.plan_view import plan_json, print_plan
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.host.survey import survey


def serve(parser: Parser, argv: list[str]) -> int:
    parser.usage = "%(prog)s [FLAG ...] [-- ENGINE ARGUMENT ...]"
    add_switch(parser, "dry_run", "print the plan and start nothing")
    add_switch(parser, "json", "with --dry-run, print the plan as JSON")
    args = read_deployment_flags(parser, argv)
    dry_run, as_json = is_on(args, "dry_run"), is_on(args, "json")
    if as_json and "json" in args and not dry_run:
        raise ConfigError("--json is a form of the plan; add --dry-run")
    cfg = deployment_config(args)

    host = survey(accelerators=cfg.device != "cpu")
    plan = make_plan(cfg, host, dry_run=dry_run)
    if plan.notice:
        warn(plan.notice)
    if not dry_run:
        # Imported late: a dry run needs none of the serving stack.
        from fastdeploy_dp.launcher import supervisor

        supervisor.serve(cfg, host, plan)
    elif as_json:
        print(plan_json(cfg, plan))
    else:
        print_plan(cfg, plan)
    return 0
