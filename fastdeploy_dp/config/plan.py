"""The one pure function that gives each rank its devices and ports."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from fastdeploy_dp.config.devices import Devices, Host, choose_devices
from fastdeploy_dp.config.settings import MAX_RANKS, Config, flag
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError

# What `--dp auto` sets aside for a CPU rank: its own heap and a modest KV cache. Weights are shared.
AUTO_RANK_BYTES = 1 << 30
AUTO_REPLICA_BYTES = 6 << 30  # for an engine that loads a copy of its own


@dataclass(frozen=True)
class RankPlan:
    """A port that is None is chosen free when it is needed."""

    rank: int
    local_rank: int
    group: int
    role: str
    device: str  # cpu, gpu or attached
    devices: tuple[str, ...]
    pinned: bool  # whether a CPU rank is held to its cores
    rdma_comm_ports: tuple[int, ...] | None
    pd_comm_port: int | None
    engine_worker_queue_port: int | None
    cache_queue_port: int | None
    node_id: str
    group_size: int = 1  # on all nodes
    group_rank: int = 0
    engine_port: int | None = None  # of an external engine's HTTP server
    group_port: int | None = None  # at which the engines of a group find each other


@dataclass(frozen=True)
class Plan:
    """This node's part of a deployment."""

    ranks: tuple[RankPlan, ...]
    api_ports: tuple[int, ...]  # one per API server; servers that share a port repeat it
    server_per_rank: bool
    notice: str | None
    group_size: int  # a group may span nodes

    def named_ports(self) -> Iterator[tuple[int, str]]:
        """Every port that the user chose, with its flag."""
        api_ports = self.api_ports if self.server_per_rank else self.api_ports[:1]
        yield from ((port, "--ports" if self.server_per_rank else "--port") for port in api_ports if port)
        for rank in self.ranks:
            yield from ((port, "--rdma-comm-ports") for port in rank.rdma_comm_ports or ())
            for name in ("pd_comm_port", "engine_worker_queue_port", "cache_queue_port"):
                if port := getattr(rank, name):
                    yield port, flag(name)


def make_plan(cfg: Config, host: Host, *, dry_run: bool = False) -> Plan:
    """Raises ConfigError for a layout that cannot work."""
    if cfg.nnodes == 1 and cfg.head:
        cfg = replace(cfg, node_rank=0)  # a higher one only says that this launcher is not the head
    if cfg.node_rank >= cfg.nnodes:
        raise ConfigError(f"--node-rank {cfg.node_rank} needs --nnodes of at least {cfg.node_rank + 1}")
    devices = choose_devices(cfg, host, dry_run=dry_run)
    shapes = _local_shapes(cfg, host, devices)
    widths = [tp for _, tp in shapes]
    ids = devices.ids or tuple(map(str, range(sum(widths))))
    if widths and not cfg.attach:
        _check_fit(cfg, host, devices.kind, len(ids), widths)
    # Pinning a part of the machine unasked would put every deployment on the same first cores.
    pinned = devices.kind == "cpu" and (bool(cfg.device_ids) or sum(widths) == len(host.cores))

    ranks = []
    for local, ((role, tp), start) in enumerate(zip(shapes, accumulate(widths, initial=0), strict=False)):
        rank = cfg.own_ranks[local] if cfg.own_ranks else cfg.node_rank * len(shapes) + local
        split = role != "mixed"
        group, group_rank, group_size = _group_of(cfg, rank, len(shapes) * cfg.nnodes)
        ranks.append(
            RankPlan(
                rank=rank,
                local_rank=local,
                group=group,
                role=role,
                device=devices.kind,
                devices=tuple(ids[(start + i) % len(ids)] for i in range(0 if cfg.attach else tp)),
                pinned=pinned,
                rdma_comm_ports=_rdma_slice(cfg, start, tp, sum(widths)) if split else None,
                pd_comm_port=_pd_port(cfg, local, len(shapes)) if split else None,
                engine_worker_queue_port=_entry(cfg, "engine_worker_queue_port", local, len(shapes)),
                cache_queue_port=_entry(cfg, "cache_queue_port", local, len(shapes)),
                node_id=f"{host.name}-{cfg.port}" + (f"_{rank}" if cfg.scheduler_name == "splitwise" else ""),
                group_size=group_size,
                group_rank=group_rank,
            )
        )
    per_rank = bool(cfg.ports) or cfg.multi_api_server
    api_ports = _port_per_rank(cfg, len(ranks)) if per_rank else _shared_port(cfg, host, len(ranks))
    size = ranks[0].group_size if ranks else cfg.group_size or 1
    plan = Plan(tuple(ranks), api_ports, per_rank, devices.notice, size)
    _check_ports(plan, cfg.head)
    return plan


def _local_shapes(cfg: Config, host: Host, devices: Devices) -> list[tuple[str, int]]:
    """The role and the number of devices of each rank on this node."""
    if cfg.own_ranks is not None:
        if not cfg.head or cfg.nnodes > 1 or cfg.prefill or len(set(cfg.own_ranks)) < len(cfg.own_ranks):
            raise ConfigError("own_ranks names each rank once, with --head and without --nnodes or --prefill")
        return [(cfg.splitwise_role, cfg.tp)] * len(cfg.own_ranks)
    if cfg.prefill and cfg.decode:
        total = cfg.prefill.dp + cfg.decode.dp
        if cfg.splitwise_role != "mixed":
            raise ConfigError("--prefill and --decode set the roles themselves; drop --splitwise-role")
        if cfg.dp not in ("auto", total):
            raise ConfigError(f"--prefill and --decode make {total} ranks, but --dp is {cfg.dp}; drop --dp")
        shapes = [("prefill", cfg.prefill.tp or cfg.tp)] * cfg.prefill.dp
        shapes += [("decode", cfg.decode.tp or cfg.tp)] * cfg.decode.dp
    elif cfg.prefill or cfg.decode:
        raise ConfigError("--prefill and --decode go together; for one role alone, use --splitwise-role")
    else:
        total = _auto_ranks(cfg, host, devices) * cfg.nnodes if cfg.dp == "auto" else cfg.dp
        shapes = [(cfg.splitwise_role, cfg.tp)] * total
    if cfg.attach and (total != len(cfg.attach) or cfg.nnodes > 1):
        raise ConfigError(
            f"--attach makes one rank of each of its {len(cfg.attach)} servers, on one node, "
            f"but the layout has {total}; drop --dp and --nnodes, or list other servers"
        )
    if total > MAX_RANKS:
        raise ConfigError(f"the layout has {total} ranks; a deployment holds at most {MAX_RANKS}")
    if total % cfg.nnodes:
        raise ConfigError(f"{total} ranks do not divide over --nnodes {cfg.nnodes}; make --dp a multiple")
    if cfg.min_ready_ranks and cfg.min_ready_ranks > total:
        raise ConfigError(f"--min-ready-ranks {cfg.min_ready_ranks} is above the {total} ranks; lower it")
    count = total // cfg.nnodes
    return shapes[cfg.node_rank * count : (cfg.node_rank + 1) * count]


def _auto_ranks(cfg: Config, host: Host, devices: Devices) -> int:
    if cfg.attach or cfg.ports:
        return len(cfg.attach or cfg.ports)
    count = len(devices.ids) // cfg.tp
    if devices.kind == "cpu":
        each = AUTO_RANK_BYTES if cfg.engine in ("paddle", "llama") else AUTO_REPLICA_BYTES
        count = min(count, host.free_memory // each)
    return max(count, 1)


def _check_fit(cfg: Config, host: Host, kind: str, count: int, widths: list[int]) -> None:
    unit = "cores" if kind == "cpu" else "devices"
    if max(widths) > count:
        raise ConfigError(f"--tp {max(widths)} needs as many {unit}, but there are {count}; lower --tp")
    if kind == "cpu":
        return
    if cfg.engine == "paddle" and max(widths) > 1 and (cfg.device == "gpu" or host.paddle_has_gpu):
        raise ConfigError("the built-in engine runs a rank on one GPU; use --tp 1, or another --engine")
    if sum(widths) > count and not cfg.share_devices:
        raise ConfigError(
            f"{len(widths)} ranks need {sum(widths)} devices on this node, but there are {count}; "
            "lower --dp or --tp, or pass --share-devices"
        )


def _group_of(cfg: Config, rank: int, total: int) -> tuple[int, int, int]:
    """The rank's group, its place in that, and the group's size. Experts are never shared between roles."""
    earlier_groups = 0
    if cfg.enable_expert_parallel and cfg.prefill and cfg.decode:
        if cfg.nnodes > 1 and not cfg.group_size and cfg.prefill.dp != cfg.decode.dp:
            raise ConfigError(
                "groups on several nodes must be of one size; give a --group-size that fits both"
            )
        total = cfg.prefill.dp
        if rank >= total:
            earlier_groups, rank, total = total // _group_size(cfg, total), rank - total, cfg.decode.dp
    size = _group_size(cfg, total)
    return earlier_groups + rank // size, rank % size, size


def _group_size(cfg: Config, total: int) -> int:
    size = cfg.group_size or (total if cfg.enable_expert_parallel else 1)
    if total % size:
        raise ConfigError(f"{total} ranks do not divide into groups of {size}; change --group-size or --dp")
    return size


def _rdma_slice(cfg: Config, start: int, tp: int, needed: int) -> tuple[int, ...] | None:
    # Unlike devices, ports do not wrap round: ranks that share a device still cannot share a port.
    if 0 < len(cfg.rdma_comm_ports) < needed:
        raise _short("rdma_comm_ports", len(cfg.rdma_comm_ports), needed, "device of each rank")
    return cfg.rdma_comm_ports[start : start + tp] or None


def _pd_port(cfg: Config, local: int, count: int) -> int | None:
    if len(cfg.pd_comm_port) == 1:
        return cfg.pd_comm_port[0] + local
    return _entry(cfg, "pd_comm_port", local, count)


def _entry(cfg: Config, name: str, local: int, count: int) -> int | None:
    """A rank's port from a list that covers either this node or all nodes."""
    ports: tuple[int, ...] = getattr(cfg, name)
    if not ports:
        return None
    if len(ports) < count:
        raise _short(name, len(ports), count, "rank")
    return ports[cfg.node_rank * count + local if len(ports) >= count * cfg.nnodes else local]


def _short(name: str, given: int, needed: int, per: str) -> ConfigError:
    return ConfigError(
        f"{flag(name)} lists {given} of the {needed} ports that this node needs; "
        f"give one per {per}, or leave it out to have free ports chosen"
    )


def _port_per_rank(cfg: Config, count: int) -> tuple[int, ...]:
    if cfg.api_server_count not in (None, count):
        raise ConfigError("--api-server-count shares one port, --ports gives each rank its own; choose one")
    if cfg.ports and len(cfg.ports) != count:
        raise ConfigError(f"--ports lists {len(cfg.ports)} ports for {count} ranks; give one per rank")
    return cfg.ports or tuple(cfg.port and cfg.port + local for local in range(count))


def _shared_port(cfg: Config, host: Host, count: int) -> tuple[int, ...]:
    if cfg.own_ranks == () and cfg.dp != "auto":
        count = cfg.dp  # it has no ranks, but serves them all
    return (cfg.port,) * (cfg.api_server_count or max(1, min(count // 4, host.core_quota // 8, 8)))


def _check_ports(plan: Plan, head: str | None) -> None:
    owners = {split_address(head)[1]: "--head"} if head else {}
    for port, name in plan.named_ports():
        if port > 65535:
            raise ConfigError(f"{name}: counting up by rank reaches {port}, above 65535; start lower")
        if port in owners:
            raise ConfigError(f"port {port} is used twice, by {owners[port]} and {name}; change one")
        owners[port] = name
