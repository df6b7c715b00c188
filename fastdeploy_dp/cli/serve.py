"""The `serve` command: turns the flags into a plan, and then prints the plan or starts it."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from fastdeploy_dp.checkpoint.download import local_folder
from fastdeploy_dp.checkpoint.model_spec import ModelSpec, read_spec
from fastdeploy_dp.cli.launch_line import LaunchLine
from fastdeploy_dp.cli.parser import Parser, variable, warn
from fastdeploy_dp.config.credentials import check_access
from fastdeploy_dp.config.plan import Host, Plan, RankPlan, make_plan
from fastdeploy_dp.config.secrecy import masked, masked_command, masked_value
from fastdeploy_dp.config.settings import RANK_COUNT, Config, model_configs, settings_with
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.experts.placement import (
    as_ranges,
    check_layout,
    expert_port,
    in_own_groups,
    may_spread_experts,
    share_of,
    spread_experts,
)
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS, installed_engine
from fastdeploy_dp.external.launch import EngineCommand, preview_commands
from fastdeploy_dp.external.options import format_ports, split_flags
from fastdeploy_dp.host import survey
from fastdeploy_dp.known_engines import BUILTIN_ENGINE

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
    line = read_serve_line(parser, argv)
    return plan_and_run(line, line.load())


def read_serve_line(parser: Parser, argv: list[str], *, from_env: bool = False) -> LaunchLine:
    parser.usage = "%(prog)s [MODEL] [FLAG ...] [-- ENGINE ARGUMENT ...]"
    parser.switch_or_variable("dry_run", "print the plan and start nothing")
    parser.switch_or_variable("json", "with --dry-run, print the plan as JSON")
    line = LaunchLine(parser, argv, from_env=from_env)
    if line.args.json and not line.args.dry_run and not variable("json"):
        line.problems.add("--json only formats the plan that --dry-run prints; add --dry-run")
    return line


def plan_and_run(line: LaunchLine, loaded: LoadedConfig, cfg: Config | None = None) -> int:
    """Pass `cfg` if a platform has adjusted the loaded settings."""
    cfg = cfg or loaded.cfg
    check_access(cfg)
    host = survey(accelerators=cfg.may_use_accelerators)
    if command := _command_for_gpus(cfg, host, line.parser.prog, line.argv):
        warn(command)  # before the plan, which may refuse to run on the CPU
    plan = make_plan(cfg, host, dry_run=line.args.dry_run)
    if plan.notice:
        warn(plan.notice)
    if line.is_for_engine or loaded.sources.file:
        warn(*_multiplied(cfg, plan, loaded.given))
    warn(*_differences_from_engine(cfg, plan, line, loaded.given))
    if line.args.dry_run:
        _print_plan(cfg, plan, as_json=line.args.json)
    else:
        # Imported late: a dry run needs none of the serving stack.
        from fastdeploy_dp.launcher import start

        start.serve(cfg, host, plan, loaded)
    return 0


def _differences_from_engine(
    cfg: Config, plan: Plan, line: LaunchLine, given: frozenset[str]
) -> Iterator[str]:
    """For users who know the engine alone."""
    adapter = ENGINE_ADAPTERS.get(cfg.engine)
    if not adapter or not adapter.is_container_default or cfg.attach:
        return
    if "host" not in given and cfg.host == Config.host and not (cfg.node_rank and not cfg.serve_api):
        yield (
            f"we listen only on {cfg.host}; to listen on all interfaces as {adapter.api.title} does, "
            f"{'' if cfg.api_key or cfg.api_key_file else 'set FD_DP_API_KEY and '}add --host 0.0.0.0"
        )
    if line.is_for_engine:
        yield from adapter.differences(cfg, plan)


def _multiplied(cfg: Config, plan: Plan, given: frozenset[str]) -> Iterator[str]:
    """An engine's own file or line describes one server."""
    count = len(plan.ranks)
    is_auto = cfg.dp == "auto" and not cfg.ports and given.isdisjoint(settings_with(RANK_COUNT))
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


# The output of --dry-run.


class ModelPreview:
    """One model's part of the plan, as a start would complete it. Raises ConfigError if that would fail."""

    def __init__(self, cfg: Config, plan: Plan, key: int) -> None:
        own = plan.of_model(key)
        self.cfg, self.ranks = cfg, list(own.ranks)
        self.experts: list[list[int]] = []  # of each rank; empty unless they are known to be spread
        self.note = ""
        if self.ranks and may_spread_experts(cfg, self.ranks[0]):
            self.note = self._spread_experts({rank.group for rank in plan.ranks if rank.model != key})
        commands = preview_commands(cfg, own) if cfg.is_external and not cfg.attach else []
        self.commands = [
            EngineCommand(
                masked_command(each.command),
                {name: masked_value(name, value) for name, value in each.env.items()},
                each.unset,
            )
            for each in commands
        ]

    def _spread_experts(self, other_groups: set[int]) -> str:
        if not (spec := _spec_on_disk(self.cfg)):
            note = "If the model has experts, each rank holds a share and is a group of its own."
            return f"{note} The shares are shown once its config.json is on disk."
        if not (experts := spread_experts(self.cfg, self.ranks[0], spec, identity="")):
            return "The model has no experts, so each rank holds all of it."
        check_layout(experts, self.ranks)
        self.ranks = list(in_own_groups(self.ranks, other_groups))
        self.experts = [share_of(experts, rank).ids for rank in self.ranks]
        return f"Each layer has {experts.total} experts, with --expert-replicas {experts.replicas}."

    def as_json(self) -> list[dict[str, Any]]:
        ranks = [asdict(rank) | {"model": self.cfg.names[0]} for rank in self.ranks]
        for rank, ids in zip(ranks, self.experts, strict=False):
            rank |= {"experts": len(ids), "expert_ids": ids}
        for rank, url in zip(ranks, self.cfg.attach, strict=False):
            rank["url"] = url
        for rank, launch in zip(ranks, self.commands, strict=False):
            rank |= {"command": launch.command, "env": launch.env, "unset": launch.unset}
            rank["engine_options"] = masked(self.cfg.engine_options)
        return ranks

    def heading(self) -> str:
        cfg = self.cfg
        if cfg.attach:
            return f"attached to {' '.join(cfg.attach)}"
        node = f", node {cfg.node_rank} of {cfg.nnodes}" if cfg.nnodes > 1 else ""
        return f"{cfg.model} on the {cfg.engine} engine{node}"

    def print_ranks(self) -> None:
        from fastdeploy_dp.cli.tables import print_table  # slow to import, and a start prints no table

        if self.cfg.engine != BUILTIN_ENGINE and self.cfg.engine_options:
            print(f"passed on to the engine: {json.dumps(masked(self.cfg.engine_options))}")
        print()
        rows = [_row(rank) for rank in self.ranks]
        for row, ids in zip(rows, self.experts, strict=False):
            row["experts"] = as_ranges(ids)
        print_table(list(rows[0]), (list(row.values()) for row in rows))
        if self.note:
            print(f"\n{self.note}")
        for rank, launch in zip(self.ranks, self.commands, strict=False):
            words = ["env", *(f"--unset={name}" for name in launch.unset), *map("=".join, launch.env.items())]
            print(f"\nrank {rank.rank}: {shlex.join([*words, *launch.command])}")


def _spec_on_disk(cfg: Config) -> ModelSpec | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        if not (folder := local_folder(cfg.model)):
            cached = try_to_load_from_cache(cfg.model, "config.json", revision=cfg.revision)
            folder = Path(cached).parent if isinstance(cached, str) else None
    except (ConfigError, ValueError):  # a dry run needs no model, so not even a valid name
        return None
    return read_spec(folder) if folder and (folder / "config.json").exists() else None


def _print_plan(cfg: Config, plan: Plan, *, as_json: bool) -> None:
    models = [ModelPreview(model, plan, key) for key, model in enumerate(model_configs(cfg))]
    if as_json:
        print(json.dumps({"ranks": [rank for model in models for rank in model.as_json()]}, indent=2))
        return
    if len(models) == 1:
        print(models[0].heading())
    if plan.server_per_rank:
        print(f"API on {cfg.host}, one server per rank on ports {format_ports(*plan.api_ports)}")
    else:
        port, count = format_ports(*plan.api_ports[:1]), len(plan.api_ports)
        print(f"API on {cfg.host}, port {port}, {count} server{'s' * (count > 1)}")
    for model in models:
        if len(models) > 1:
            print(f"\n{', '.join(model.cfg.names)}: {model.heading()}")
        model.print_ranks()
    if any(model.commands for model in models):
        print(
            "\nA real start fills in the ports marked auto and the folders in capitals, and downloads a hub "
            "model."
        )
    if cfg.head:
        print("\nOther hosts must reach these TCP ports. Behind a firewall, set those marked auto:")
        for what, ports in _reachable(cfg, plan).items():
            print(f"  {what}: {format_ports(*dict.fromkeys(ports))}")


def _reachable(cfg: Config, plan: Plan) -> dict[str, list[int | None]]:
    expert_ports = [expert_port(cfg, rank) for rank in plan.ranks if may_spread_experts(cfg, rank)]
    where = "every node" if cfg.serve_api else "a worker node"
    return {
        "--head, on the head": [split_address(cfg.head or "")[1]],
        f"--engine-worker-queue-port, on {where}": [rank.engine_worker_queue_port for rank in plan.ranks],
        **({"--store-port": [cfg.store_port]} if cfg.serve_api else {}),
        **({"--expert-port": expert_ports} if expert_ports else {}),
        "--pd-comm-port": [rank.pd_comm_port for rank in plan.ranks],
        "--rdma-comm-ports": [(rank.rdma_comm_ports or (None,))[0] for rank in plan.ranks],
    }


def _row(rank: RankPlan) -> dict[str, object]:
    row: dict[str, object] = {"rank": rank.rank, "group": rank.group, "role": rank.role}
    unpinned = rank.device == "cpu" and not rank.pinned
    row["devices"] = f"{rank.device} {','.join(rank.devices)}" + " (not pinned)" * unpinned
    if rank.is_elastic:
        pool = f"{rank.device}, {len(rank.devices)} of {','.join(rank.device_pool)}"
        row["devices"] = f"{pool if rank.device_pool else row['devices']} (when needed)"
    if rank.role != "mixed":
        row["rdma ports"] = format_ports(*rank.rdma_comm_ports or [None])
        row["pd port"] = format_ports(rank.pd_comm_port)
    row["queue port"] = format_ports(rank.engine_worker_queue_port)
    if rank.cache_queue_port:
        row["cache port"] = rank.cache_queue_port
    return row | {"node id": rank.node_id}
