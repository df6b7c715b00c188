"""Chooses the ports that the user left open, for one life of a group's engines.

An engine binds its ports minutes after it is told of them. Meanwhile they lie below the range that the
kernel hands out, and launchers keep off each other's by claiming a name in the abstract socket space,
which goes when its holder does.
"""

import random
import socket
from contextlib import ExitStack
from dataclasses import replace

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError

PORTS = 20_000, 31_999
TRIES = 2000


def with_free_ports(cfg: Config, group: list[RankPlan], claims: ExitStack) -> tuple[RankPlan, ...]:
    """The claims last until `claims` is closed. Raises StartupError."""
    low, high = cfg.engine_ports or PORTS
    ports = range(low, high + 1)

    def complete(plan: RankPlan) -> RankPlan:
        plan = replace(plan, engine_port=_free_port(ports, claims), group_port=group_port)
        if plan.role != "mixed":
            plan = replace(plan, pd_comm_port=plan.pd_comm_port or _free_port(ports, claims))
        if cfg.engine != "fastdeploy":
            return plan
        if plan.role != "mixed" and not plan.rdma_comm_ports:
            plan = replace(plan, rdma_comm_ports=tuple(_free_port(ports, claims) for _ in plan.devices))
        return replace(
            plan,
            engine_worker_queue_port=plan.engine_worker_queue_port
            or _free_port(ports, claims, own_low_byte=True),
            cache_queue_port=plan.cache_queue_port or _free_port(ports, claims),
        )

    if cfg.attach:
        return tuple(group)
    group_port = _free_port(ports, claims) if len(group) > 1 else None
    return tuple(map(complete, group))


def _free_port(ports: range, claims: ExitStack, *, own_low_byte: bool = False) -> int:
    for port in random.sample(ports, min(TRIES, len(ports))):
        # FastDeploy keys a System V queue by the low byte of its queue port.
        names = [f"port-{port}", *([f"queue-{port % 256}"] if own_low_byte else [])]
        with ExitStack() as held, socket.socket() as trial:
            try:
                trial.bind(("", port))
                for name in names:
                    held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0fastdeploy-dp-{name}")
            except OSError:
                continue
            claims.enter_context(held.pop_all())
            return port
    raise StartupError(f"no port from {ports[0]} to {ports[-1]} is free for an engine; change --engine-ports")
