"""A plan as a table for people, or as JSON for programs."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict

from fastdeploy_dp.cli.tables import print_table
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.values import split_address

MASK = "***"
_SECRET_NAME = re.compile(r"passw|secret|credential|authorization|(token|key)s?$", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


def plan_json(cfg: Config, plan: Plan) -> str:
    passed_on = {} if cfg.engine == "paddle" else {"engine_options": _masked(cfg.engine_options)}
    return json.dumps({"ranks": [asdict(rank) | passed_on for rank in plan.ranks]}, indent=2)


def print_plan(cfg: Config, plan: Plan) -> None:
    node = f", node {cfg.node_rank} of {cfg.nnodes}" if cfg.nnodes > 1 else ""
    print(f"{cfg.model} on the {cfg.engine} engine{node}")
    if plan.server_per_rank:
        print(f"API on {cfg.host}, one server per rank on ports {_ports(plan.api_ports)}")
    else:
        count = len(plan.api_ports)
        print(f"API on {cfg.host}, port {_ports(plan.api_ports[:1])}, {count} server{'s' * (count > 1)}")
    if cfg.engine != "paddle" and cfg.engine_options:
        print(f"passed on to the engine: {json.dumps(_masked(cfg.engine_options))}")
    print()
    rows = [_row(rank) for rank in plan.ranks]
    print_table(list(rows[0]), (list(row.values()) for row in rows))
    if cfg.head:
        print("\nOther hosts must reach these TCP ports; name those marked auto to get through a firewall:")
        for what, ports in _reachable(cfg, plan).items():
            print(f"  {what}: {_ports(tuple(dict.fromkeys(ports)))}")


def _reachable(cfg: Config, plan: Plan) -> dict[str, list[int | None]]:
    return {
        "--head, on the head": [split_address(cfg.head or "")[1]],
        "--engine-worker-queue-port, on a launcher that joins": [
            r.engine_worker_queue_port for r in plan.ranks
        ],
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


def _masked(value: object) -> object:
    """A copy without secrets, in which what YAML has and JSON lacks (dates, infinity) is text."""
    if isinstance(value, Mapping):
        return {
            str(key): MASK if _is_secret(str(key), item) else _masked(item) for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_masked(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return _URL_LOGIN.sub(MASK, str(value))


def _is_secret(name: str, value: object) -> bool:
    counts_tokens = isinstance(value, int) and name.lower().endswith("tokens")
    return bool(_SECRET_NAME.search(name)) and not counts_tokens
