"""Prints the plan for `--dry-run`, as a table or as JSON."""

import json
import shlex
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fastdeploy_dp.checkpoint.download import local_folder
from fastdeploy_dp.checkpoint.model_spec import ModelSpec, read_spec
from fastdeploy_dp.cli.tables import print_table
from fastdeploy_dp.config.models import model_configs
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.secrecy import masked, masked_command, masked_value
from fastdeploy_dp.config.settings import Config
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
from fastdeploy_dp.external.launch import EngineCommand, preview_commands
from fastdeploy_dp.known_engines import BUILTIN_ENGINE


@dataclass(frozen=True)
class ExpertPlan:
    """The experts' shares. They are known only if the model's config is on disk."""

    plan: Plan  # of one model, with the groups that it will have
    shares: dict[int, list[int]]  # by rank; empty unless the experts are known to be spread
    note: str | None = None


def plan_experts(cfg: Config, plan: Plan, key: int) -> ExpertPlan:
    """For the model with this key. Raises ConfigError for a layout that cannot work."""
    own = plan.of_model(key)
    if not (own.ranks and may_spread_experts(cfg, own.ranks[0])):
        return ExpertPlan(own, {})
    if not (spec := _spec_on_disk(cfg)):
        note = "If the model has experts, each rank holds a share and is a group of its own."
        return ExpertPlan(own, {}, f"{note} The shares are shown once its config.json is on disk.")
    if not (experts := spread_experts(cfg, own.ranks[0], spec, identity="")):
        return ExpertPlan(own, {}, "The model has no experts, so each rank holds all of it.")
    check_layout(experts, own.ranks)
    ranks = in_own_groups(own.ranks, {rank.group for rank in plan.ranks if rank.model != key})
    note = f"Each layer has {experts.total} experts, with --expert-replicas {experts.replicas}."
    shares = {rank.rank: share_of(experts, rank).ids for rank in ranks}
    return ExpertPlan(replace(own, ranks=tuple(ranks)), shares, note)


def _spec_on_disk(cfg: Config) -> ModelSpec | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        if not (folder := local_folder(cfg.model)):
            cached = try_to_load_from_cache(cfg.model, "config.json", revision=cfg.revision)
            folder = Path(cached).parent if isinstance(cached, str) else None
    except (ConfigError, ValueError):  # a dry run needs no model, so not even a valid name
        return None
    return read_spec(folder) if folder and (folder / "config.json").exists() else None


def plan_json(cfg: Config, plan: Plan) -> str:
    described = []
    for key, model in enumerate(model_configs(cfg)):
        experts = plan_experts(model, plan, key)
        ranks = [asdict(rank) | {"model": model.names[0]} for rank in experts.plan.ranks]
        for rank, ids in zip(ranks, experts.shares.values(), strict=False):
            rank |= {"experts": len(ids), "expert_ids": ids}
        for rank, url in zip(ranks, model.attach, strict=False):
            rank["url"] = url
        for rank, launch in zip(ranks, _launches(model, plan.of_model(key)), strict=False):
            rank |= {"command": launch.command, "env": launch.env, "unset": launch.unset}
            rank["engine_options"] = masked(model.engine_options)
        described += ranks
    return json.dumps({"ranks": described}, indent=2)


def _launches(cfg: Config, plan: Plan) -> list[EngineCommand]:
    """Each external engine's command line and environment, with secrets masked. Raises ConfigError."""
    launches = preview_commands(cfg, plan) if cfg.is_external and not cfg.attach else []
    return [
        EngineCommand(
            masked_command(launch.command),
            {name: masked_value(name, value) for name, value in launch.env.items()},
            launch.unset,
        )
        for launch in launches
    ]


def print_plan(cfg: Config, plan: Plan) -> None:
    parts = [(model, plan_experts(model, plan, key)) for key, model in enumerate(model_configs(cfg))]
    launches = [_launches(model, part.plan) for model, part in parts]  # first, since they can be refused
    if plan.server_per_rank:
        api = f"API on {cfg.host}, one server per rank on ports {_ports(plan.api_ports)}"
    else:
        count = len(plan.api_ports)
        api = f"API on {cfg.host}, port {_ports(plan.api_ports[:1])}, {count} server{'s' * (count > 1)}"
    if len(parts) == 1:
        print(_heading(parts[0][0]))
    print(api)
    for (model, part), commands in zip(parts, launches, strict=True):
        if len(parts) > 1:
            print(f"\n{', '.join(model.names)}: {_heading(model)}")
        _print_ranks(model, part, commands)
    if any(launches):
        print(
            "\nA real start fills in the ports marked auto and the folders in capitals, and downloads a hub "
            "model."
        )
    if cfg.head:
        print("\nOther hosts must reach these TCP ports. Behind a firewall, set those marked auto:")
        for what, ports in _reachable(cfg, plan).items():
            print(f"  {what}: {_ports(tuple(dict.fromkeys(ports)))}")


def _heading(cfg: Config) -> str:
    node = f", node {cfg.node_rank} of {cfg.nnodes}" if cfg.nnodes > 1 else ""
    return (
        f"attached to {' '.join(cfg.attach)}"
        if cfg.attach
        else f"{cfg.model} on the {cfg.engine} engine{node}"
    )


def _print_ranks(cfg: Config, experts: ExpertPlan, launches: list[EngineCommand]) -> None:
    plan = experts.plan
    if cfg.engine != BUILTIN_ENGINE and cfg.engine_options:
        print(f"passed on to the engine: {json.dumps(masked(cfg.engine_options))}")
    print()
    rows = [_row(rank) for rank in plan.ranks]
    for row, ids in zip(rows, experts.shares.values(), strict=False):
        row["experts"] = as_ranges(ids)
    print_table(list(rows[0]), (list(row.values()) for row in rows))
    if experts.note:
        print(f"\n{experts.note}")
    for rank, launch in zip(plan.ranks, launches, strict=False):
        words = ["env", *(f"--unset={name}" for name in launch.unset), *map("=".join, launch.env.items())]
        print(f"\nrank {rank.rank}: {shlex.join([*words, *launch.command])}")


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
    if rank.role != "mixed":
        row["rdma ports"] = _ports(rank.rdma_comm_ports or (None,))
        row["pd port"] = _ports((rank.pd_comm_port,))
    row["queue port"] = _ports((rank.engine_worker_queue_port,))
    if rank.cache_queue_port:
        row["cache port"] = rank.cache_queue_port
    return row | {"node id": rank.node_id}


def _ports(ports: tuple[int | None, ...]) -> str:
    return ",".join(str(port or "auto") for port in ports)
