"""The `serve` command: turns the flags into a plan, and then prints the plan or starts it."""

import argparse
import shlex
from collections.abc import Collection, Iterator
from itertools import chain

from fastdeploy_dp.cli.deployment_flags import deployment_config, read_deployment_flags, warn
from fastdeploy_dp.cli.launch_line import LaunchLine
from fastdeploy_dp.cli.parser import Parser, add_switch, is_on
from fastdeploy_dp.cli.plan_view import plan_json, print_plan
from fastdeploy_dp.config.credentials import check_access
from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.models import may_use_accelerators
from fastdeploy_dp.config.plan import Plan, make_plan
from fastdeploy_dp.config.secrecy import masked_command
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.external.arguments import split_flags
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS, installed_engine
from fastdeploy_dp.host.survey import survey

_EXAMPLES = """examples:
  %(prog)s --dp 4
      four ranks of a small model, on the built-in engine
  %(prog)s Qwen/Qwen3-8B --engine vllm -tp 2 -dp 4 --max-model-len 32k --enforce-eager
      a `vllm serve` line, with --engine vllm added
  %(prog)s --engine fastdeploy --config theirs.yaml --dry-run
      the plan for a FastDeploy file, with each rank's command
  %(prog)s MODEL --engine vllm -tp 8 -pp 2 --nnodes 2 --node-rank 0 --master-addr 10.0.0.1
      one copy of a large model on two nodes

With MODEL in place of --model, --dp defaults to 1. With an external engine, a flag that --help-all does not
list is the engine's own."""


def serve(parser: Parser, argv: list[str]) -> int:
    parser.description = f"{parser.description}\n\n{_EXAMPLES}"
    args = read_serve_flags(parser, argv)
    return plan_and_run(args, deployment_config(args))


def read_serve_flags(parser: Parser, argv: list[str]) -> argparse.Namespace:
    parser.usage = "%(prog)s [MODEL] [FLAG ...] [-- ENGINE ARGUMENT ...]"
    add_switch(parser, "dry_run", "print the plan and start nothing")
    add_switch(parser, "json", "with --dry-run, print the plan as JSON")
    args = read_deployment_flags(parser, argv, is_launch_line=True)
    if "json" in args and is_on(args, "json") and not is_on(args, "dry_run"):
        args.line.problems.add("--json only formats the plan that --dry-run prints; add --dry-run")
    return args


def plan_and_run(args: argparse.Namespace, loaded: LoadedConfig, cfg: Config | None = None) -> int:
    """Pass `cfg` if a platform has adjusted the loaded settings."""
    cfg = cfg or loaded.cfg
    dry_run, as_json = is_on(args, "dry_run"), is_on(args, "json")
    check_access(cfg)
    host = survey(accelerators=may_use_accelerators(cfg))
    line: LaunchLine = args.line
    if command := _command_for_gpus(cfg, host, line.parser.prog, line.argv):
        warn(command)  # before the plan, which may refuse to run on the CPU
    plan = make_plan(cfg, host, dry_run=dry_run)
    if plan.notice:
        warn(plan.notice)
    if line.is_for_engine or loaded.sources.file:
        warn(*_multiplied(cfg, plan, line.given_settings))
    warn(*_differences_from_engine(cfg, plan, line))
    if not dry_run:
        # Imported late: a dry run needs none of the serving stack.
        from fastdeploy_dp.launcher import start

        start.serve(cfg, host, plan, loaded)
    elif as_json:
        print(plan_json(cfg, plan))
    else:
        print_plan(cfg, plan)
    return 0


def _differences_from_engine(cfg: Config, plan: Plan, line: LaunchLine) -> Iterator[str]:
    """For users who know the engine alone."""
    adapter = ENGINE_ADAPTERS.get(cfg.engine)
    if not adapter or not adapter.is_container_default or cfg.attach:
        return
    if (
        "host" not in line.given_settings
        and cfg.host == Config.host
        and not (cfg.node_rank and not cfg.serve_api)
    ):
        yield (
            f"we listen only on {cfg.host}; to listen on all interfaces as {adapter.title} does, "
            f"{'' if cfg.api_key or cfg.api_key_file else 'set FD_DP_API_KEY and '}add --host 0.0.0.0"
        )
    if line.is_for_engine:
        yield from adapter.differences(cfg, plan)


def _multiplied(cfg: Config, plan: Plan, given: Collection[str]) -> Iterator[str]:
    """An engine's own file or line describes one server."""
    count = len(plan.ranks)
    is_auto = cfg.dp == "auto" and not (cfg.ports or {"dp", "attach", "prefill", "models"} & set(given))
    if cfg.is_external and count > 1 and is_auto:
        yield f"these settings name no dp, so --dp auto runs {count} copies of them; for one, add --dp 1"


def _command_for_gpus(cfg: Config, host: Host, command: str, argv: list[str]) -> str | None:
    """The same line with an engine that can use the GPUs, if the built-in engine would leave them idle."""
    if cfg.is_external or cfg.models or cfg.device == "cpu" or not host.accelerators or host.paddle_has_gpu:
        return None
    engine = installed_engine()
    end = argv.index("--") if "--" in argv else len(argv)
    kept = (
        each.words[2 - ("=" in each.words[0]) :] if each.spelling == "--engine" else each.words
        for each in split_flags(argv[:end])
    )
    words = [*command.split(), *chain(*kept), "--engine", engine or "vllm", *argv[end:]]
    return (
        f"to use the GPUs, run: {'' if engine else 'pip install vllm && '}{shlex.join(masked_command(words))}"
    )
