"""Assigns devices and ports to each rank. `make_plan` is pure: it sees only a Config and a Host."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse, groupby

from fastdeploy_dp.config.settings import MAX_RANKS, Config, flag, model_configs
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError

USUAL_GPUS_PER_NODE = 8  # for a dry run on a machine that has none
GPU_PADDLE_HINT = (
    "for the built-in engine to use them, run `pip uninstall paddlepaddle` in this environment "
    "and install paddlepaddle-gpu 3.3 or later by Paddle's installation guide, since PyPI's is too old"
)
# Kunlun, Gaudi, MetaX and AMD devices each have a variable of their own.
_OTHER_DEVICE_VARIABLES = tuple(f"{kind}_VISIBLE_DEVICES" for kind in ("XPU", "HPU", "MACA", "HIP"))


@dataclass(frozen=True)
class Host:
    """The cores, memory and accelerators that this process may use on its machine."""

    name: str
    cores: tuple[str, ...]
    core_quota: int  # how many cores the control group lets it keep busy at once
    free_memory: int
    accelerators: tuple[str, ...] = ()
    paddle_has_gpu: bool = False
    gpu_problem: str | None = None  # with its remedy, if it seems to have GPUs that we cannot list


@dataclass(frozen=True)
class Devices:
    kind: str  # cpu, gpu or attached
    ids: tuple[str, ...]  # empty for attached servers, and in a dry run that assumes there are enough GPUs
    notice: str | None = None  # for the user, if the choice may be a surprise


@dataclass(frozen=True)
class RankPlan:
    """One rank's devices and ports. Where a port is None, a free one is chosen when the rank needs it."""

    rank: int  # among the ranks of all nodes
    local_rank: int  # among the ranks of this node
    group: int
    role: str  # mixed, prefill or decode
    device: str  # cpu, gpu or attached
    devices: tuple[str, ...]
    pinned: bool  # whether a CPU rank may run only on the cores in `devices`
    rdma_comm_ports: tuple[int, ...] | None
    pd_comm_port: int | None
    engine_worker_queue_port: int | None
    cache_queue_port: int | None
    node_id: str
    group_size: int = 1  # counting the group's ranks on all nodes
    group_rank: int = 0  # its position in the group
    engine_port: int | None = None  # where an external engine's HTTP server listens
    group_port: int | None = None  # where a group's first engine listens for the others
    model: int = 0  # the key of its model; at the start, that is the model's position in `models`
    replica: int = 0  # its position among that model's ranks on this node
    nodes: int = 1  # that its copy of the model spans. Such a copy is a group, with one rank on each node
    ranks_on_gpu: int = 1  # with --share-devices: the most ranks on one of its GPUs, this one included
    is_elastic: bool = False  # it is beyond --min-dp, and so runs only while the load needs it
    device_pool: tuple[str, ...] = ()  # if set, it gets its `devices` from these each time that it is needed

    @property
    def takes_requests(self) -> bool:
        """Of the ranks that hold one copy of the model together, only the first does."""
        return self.nodes == 1 or self.group_rank == 0


@dataclass(frozen=True)
class Plan:
    """This node's part of a deployment."""

    ranks: tuple[RankPlan, ...]
    api_ports: tuple[int, ...]  # one per API server; servers that share a port repeat it
    server_per_rank: bool
    notice: str | None  # for the user, about the choice of devices
    group_size: int  # may exceed len(ranks), because a group can span nodes

    def of_model(self, key: int) -> "Plan":
        return replace(self, ranks=tuple(rank for rank in self.ranks if rank.model == key))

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
    if cfg.body_budget_bytes < cfg.max_body_bytes:
        raise ConfigError(
            f"--body-budget-bytes {cfg.body_budget_bytes} has no room for a body of --max-body-bytes "
            f"{cfg.max_body_bytes}; raise the first or lower the second"
        )
    models = model_configs(cfg)
    ranks, notice = (
        plan_model(models[0], host, dry_run=dry_run)
        if len(models) == 1
        else _plan_models(cfg, models, host, dry_run)
    )
    for key, model in enumerate(models):
        if (model.min_dp or 0) > (count := sum(rank.model == key for rank in ranks) * cfg.nnodes):
            raise ConfigError(f"--min-dp {model.min_dp} is above the {count} ranks; lower it, or raise --dp")
    per_rank = bool(cfg.ports) or cfg.multi_api_server
    api_ports = _port_per_rank(cfg, len(ranks)) if per_rank else _shared_port(cfg, host, len(ranks))
    size = ranks[0].group_size if ranks else cfg.group_size or 1
    plan = Plan(ranks, api_ports, per_rank, notice, size)
    _check_ports(plan, cfg)
    return plan


def _plan_models(
    cfg: Config, models: list[Config], host: Host, dry_run: bool
) -> tuple[tuple[RankPlan, ...], str | None]:
    """The models that name their devices choose first. Ranks are numbered in the order of the list."""
    placed: dict[int, tuple[RankPlan, ...]] = {}
    notice = None
    for key, model in sorted(enumerate(models), key=lambda pair: "device_ids" not in cfg.models[pair[0]]):
        others = [rank for plans in placed.values() for rank in plans]
        try:
            placed[key], news = plan_model(model, host, others, dry_run=dry_run)
        except ConfigError as error:
            raise ConfigError(f"{model.names[0]}: {error}") from None
        notice = notice or news
    _check_total(cfg, sum(map(len, placed.values())))
    ranks: list[RankPlan] = []
    for key in sorted(placed):
        ranks += numbered(in_free_slots(placed[key], key, ranks), range(len(ranks)), {r.group for r in ranks})
    check_all_can_load(dict(enumerate(models)), ranks)
    return _with_ranks_on_gpu(ranks, ()), notice


def _with_ranks_on_gpu(plans: Sequence[RankPlan], others: Sequence[RankPlan]) -> tuple[RankPlan, ...]:
    for_good = [plan for plan in (*plans, *others) if plan.device == "gpu" and not plan.device_pool]
    users = Counter(device for plan in for_good for device in plan.devices)
    return tuple(
        replace(p, ranks_on_gpu=max(users[gpu] for gpu in p.devices))
        if p.device == "gpu" and not p.device_pool
        else p
        for p in plans
    )


def free_numbers(taken: Collection[int], first: int = 0) -> Iterator[int]:
    return filterfalse(taken.__contains__, range(first, MAX_RANKS))


def in_free_slots(plans: Sequence[RankPlan], model: int, others: Sequence[RankPlan]) -> tuple[RankPlan, ...]:
    slots = free_numbers({other.local_rank for other in others})
    return tuple(replace(plan, model=model, local_rank=next(slots)) for plan in plans)


def numbered(plans: Sequence[RankPlan], ranks: Collection[int], groups: Collection[int]) -> list[RankPlan]:
    """Gives the plans the lowest numbers that are not among `ranks` and `groups`."""
    free_ranks = free_numbers(ranks)
    return [
        replace(plan, rank=next(free_ranks), group=group)
        for (_, members), group in zip(groupby(plans, lambda p: p.group), free_numbers(groups), strict=False)
        for plan in members
    ]


def plan_model(
    cfg: Config,
    host: Host,
    others: Sequence[RankPlan] = (),
    running: Sequence[RankPlan] = (),
    *,
    dry_run: bool = False,
) -> tuple[tuple[RankPlan, ...], str | None]:
    """One model's ranks on this node, and a notice about the choice of devices. Raises ConfigError.

    It avoids the devices of `others`, the ranks of other models. Its own `running` ranks keep theirs.
    """
    if cfg.nnodes == 1 and cfg.head:
        # In a one-node plan, a node rank above 0 only means that this launcher joins a head.
        cfg = replace(cfg, node_rank=0)
    if cfg.node_rank >= cfg.nnodes:
        raise ConfigError(f"--node-rank {cfg.node_rank} needs --nnodes of at least {cfg.node_rank + 1}")
    devices = choose_devices(cfg, host, dry_run=dry_run)
    _check_stages(cfg)
    nodes = _nodes_per_replica(cfg, devices)
    roles = _local_roles(cfg, host, devices) if nodes == 1 else [("mixed", cfg.tp)]
    tp_sizes = [tp * cfg.pp // nodes for _, tp in roles]  # the number of devices of each rank
    fixed = _fixed_ranks(cfg, len(roles))
    placed = len(roles) if cfg.share_devices else fixed  # the others get their devices when they start
    taken = _taken_for_good(others, devices.kind)
    present = devices.ids or tuple(map(str, range(len(taken) + sum(tp_sizes))))
    kept = [device for plan in running[:placed] for device in plan.devices]
    shared = present if devices.kind == "cpu" or cfg.share_devices else ()
    ids = tuple(dict.fromkeys([*kept, *filterfalse(taken.__contains__, present), *shared]))
    if len(ids) < min(len(present), needed := sum(tp_sizes[:placed])):
        raise ConfigError(
            f"its ranks need {needed} devices, but the other models leave {len(ids)}; "
            "lower a model's dp, min_dp or tp, or set share_devices"
        )
    if tp_sizes and not cfg.attach:
        _check_fit(cfg, host, devices.kind, len(present), tp_sizes)
    # Pin ranks only if the user named the cores or the ranks fill the machine. Otherwise every deployment on
    # the machine would be pinned to the same first cores.
    pinned = devices.kind == "cpu" and (bool(cfg.device_ids) or sum(tp_sizes) == len(host.cores))

    ranks = []
    for local, (role, _) in enumerate(roles):
        start, tp = sum(tp_sizes[:local]), tp_sizes[local]
        rank = cfg.own_ranks[local] if cfg.own_ranks else cfg.node_rank * len(roles) + local
        moves_kv, choice = role != "mixed", ids if local < placed else present
        group, group_rank, group_size = (
            _group_of(cfg, rank, len(roles) * cfg.nnodes) if nodes == 1 else (*divmod(rank, nodes), nodes)
        )
        ranks.append(
            RankPlan(
                rank=rank,
                local_rank=local,
                group=group,
                role=role,
                device=devices.kind,
                devices=tuple(choice[(start + i) % len(choice)] for i in range(0 if cfg.attach else tp)),
                pinned=pinned,
                rdma_comm_ports=_rdma_slice(cfg, start, tp, sum(tp_sizes)) if moves_kv else None,
                pd_comm_port=_pd_port(cfg, local, len(roles)) if moves_kv else None,
                engine_worker_queue_port=_listed_port(cfg, "engine_worker_queue_port", local, len(roles)),
                cache_queue_port=_listed_port(cfg, "cache_queue_port", local, len(roles)),
                node_id=f"{host.name}-{cfg.port}" + (f"_{rank}" if cfg.scheduler_name == "splitwise" else ""),
                group_size=group_size,
                group_rank=group_rank,
                replica=local,
                nodes=nodes,
                is_elastic=local >= fixed,
                device_pool=present if local >= placed else (),
            )
        )
    return _with_ranks_on_gpu(ranks, others), devices.notice


def _fixed_ranks(cfg: Config, count: int) -> int:
    """How many of a model's `count` ranks run whatever the load. Raises ConfigError."""
    if cfg.min_dp is None or cfg.min_dp >= count * cfg.nnodes:
        return count
    obstacles = {
        "--attach, since we cannot start or stop those servers": cfg.attach,
        "--head or --nnodes, since a node sees only part of the load": cfg.head or cfg.nnodes > 1,
        "prefill and decode ranks, since the queue does not tell which role is short": (
            cfg.prefill or cfg.splitwise_role != "mixed"
        ),
        "--group-size or shared experts, since those ranks can only run together": (
            cfg.spreads_experts or (cfg.group_size or 1) > 1
        ),
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise ConfigError(f"--min-dp cannot be combined with {obstacle}; leave it out")
    return cfg.min_dp


def _taken_for_good(plans: Sequence[RankPlan], kind: str) -> set[str]:
    return {
        device for plan in plans if plan.device == kind and not plan.device_pool for device in plan.devices
    }


def usable_pool(plan: RankPlan, plans: Sequence[RankPlan]) -> tuple[str, ...]:
    """The devices of its pool that no other model has for good. If those are too few, cores are shared."""
    taken = _taken_for_good([other for other in plans if other.model != plan.model], plan.device)
    left = tuple(filterfalse(taken.__contains__, plan.device_pool))
    return plan.device_pool if len(left) < len(plan.devices) and plan.device == "cpu" else left


def check_all_can_load(models: Mapping[int, Config], plans: Sequence[RankPlan]) -> None:
    """Raises ConfigError if a model with --min-dp 0 could never have a rank."""
    for plan in (plan for plan in plans if plan.replica == 0 and plan.device_pool):
        if len(left := usable_pool(plan, plans)) < len(plan.devices):
            raise ConfigError(
                f"{models[plan.model].names[0]} could never load: it needs {len(plan.devices)} devices, but "
                f"the other models' minimums leave {len(left)}; lower their dp or min_dp"
            )


def _local_roles(cfg: Config, host: Host, devices: Devices) -> list[tuple[str, int]]:
    """The role and the tp of each rank on this node."""
    if cfg.own_ranks is not None:
        if not cfg.head or cfg.nnodes > 1 or cfg.prefill or len(set(cfg.own_ranks)) < len(cfg.own_ranks):
            raise ConfigError(
                "own_ranks must name each rank once, needs --head, and cannot be combined with --nnodes or "
                "--prefill; correct it, or leave it out"
            )
        return [(cfg.splitwise_role, cfg.tp)] * len(cfg.own_ranks)
    if cfg.prefill and cfg.decode:
        total = cfg.prefill.dp + cfg.decode.dp
        if cfg.splitwise_role != "mixed":
            raise ConfigError("--prefill and --decode set the roles themselves; drop --splitwise-role")
        if cfg.dp not in ("auto", total):
            raise ConfigError(f"--prefill and --decode make {total} ranks, but --dp is {cfg.dp}; drop --dp")
        roles = [("prefill", cfg.prefill.tp or cfg.tp)] * cfg.prefill.dp
        roles += [("decode", cfg.decode.tp or cfg.tp)] * cfg.decode.dp
    elif cfg.prefill or cfg.decode:
        raise ConfigError("--prefill and --decode go together; for one role alone, use --splitwise-role")
    else:
        total = _auto_ranks(cfg, host, devices) * cfg.nnodes if cfg.dp == "auto" else cfg.dp
        roles = [(cfg.splitwise_role, cfg.tp)] * total
    if cfg.attach and (total != len(cfg.attach) or cfg.nnodes > 1):
        raise ConfigError(
            f"--attach lists {len(cfg.attach)} servers, and each becomes one rank on this node, "
            f"but the layout has {total} ranks; drop --dp and --nnodes, or list other servers"
        )
    if total % cfg.nnodes:
        raise ConfigError(
            f"{total} ranks do not divide over --nnodes {cfg.nnodes}; make --dp a multiple of it"
        )
    _check_total(cfg, total)
    count = total // cfg.nnodes
    return roles[cfg.node_rank * count : (cfg.node_rank + 1) * count]


def _check_total(cfg: Config, total: int) -> None:
    if total > MAX_RANKS:
        raise ConfigError(
            f"the layout has {total} ranks; a deployment holds at most {MAX_RANKS}, so use fewer"
        )
    if cfg.min_ready_ranks and cfg.min_ready_ranks > total:
        raise ConfigError(f"--min-ready-ranks {cfg.min_ready_ranks} is above the {total} ranks; lower it")


def _auto_ranks(cfg: Config, host: Host, devices: Devices) -> int:
    """The number of ranks that `--dp auto` gives this node."""
    if cfg.attach or cfg.ports:
        return len(cfg.attach or cfg.ports)
    count = len(devices.ids) // (cfg.tp * cfg.pp)
    # No more ranks than there are ports for, so that FastDeploy's file for one server gives one rank.
    rdma_ranks = len(cfg.rdma_comm_ports) // (cfg.tp * cfg.pp) if cfg.splitwise_role != "mixed" else 0
    count = min(
        [count, *filter(None, [len(cfg.engine_worker_queue_port), len(cfg.cache_queue_port), rdma_ranks])]
    )
    if devices.kind == "cpu":
        count = min(count, host.free_memory // cfg.engine_traits.cpu_rank_bytes)
    return max(count, 1)


def _check_fit(cfg: Config, host: Host, kind: str, count: int, tp_sizes: list[int]) -> None:
    unit = "cores" if kind == "cpu" else "devices"
    if max(tp_sizes) > count:
        size = f"--tp {max(tp_sizes)} needs as many"
        if cfg.pp > 1 or max(tp_sizes) < cfg.tp:
            size = f"with --tp {cfg.tp} and --pp {cfg.pp}, a rank needs {max(tp_sizes)}"
        more_nodes = ", or span more nodes with --nnodes" * cfg.engine_traits.can_span_nodes
        raise ConfigError(f"{size} {unit}, but there are {count}; lower --tp{more_nodes}")
    if kind == "cpu":
        return
    if not cfg.is_external and max(tp_sizes) > 1 and (cfg.device == "gpu" or host.paddle_has_gpu):
        raise ConfigError("the built-in engine runs a rank on one GPU; use --tp 1, or another --engine")
    if sum(tp_sizes) > count and not cfg.share_devices:
        raise ConfigError(
            f"{len(tp_sizes)} ranks need {sum(tp_sizes)} devices on this node, but there are {count}; "
            "lower --dp or --tp, or pass --share-devices if a device has memory for several copies"
        )


def _group_of(cfg: Config, rank: int, total: int) -> tuple[int, int, int]:
    """The number of the rank's group, the rank's position in that group, and the group's size.

    With expert parallelism, prefill ranks and decode ranks form separate groups.
    """
    earlier_groups = 0
    if cfg.spreads_experts and cfg.prefill and cfg.decode:
        if cfg.nnodes > 1 and not cfg.group_size and cfg.prefill.dp != cfg.decode.dp:
            raise ConfigError(
                "on several nodes, prefill and decode groups must be of one size; "
                "give a --group-size that divides both --prefill and --decode"
            )
        total = cfg.prefill.dp
        if rank >= total:
            earlier_groups, rank, total = total // _group_size(cfg, total), rank - total, cfg.decode.dp
    size = _group_size(cfg, total)
    return earlier_groups + rank // size, rank % size, size


def _group_size(cfg: Config, total: int) -> int:
    size = cfg.group_size or (total if cfg.spreads_experts else 1)
    if total % size:
        raise ConfigError(f"{total} ranks do not divide into groups of {size}; change --group-size or --dp")
    return size


def _rdma_slice(cfg: Config, start: int, tp: int, needed: int) -> tuple[int, ...] | None:
    # The device list wraps around when ranks share devices. This list must not: ranks cannot share a port.
    if 0 < len(cfg.rdma_comm_ports) < needed:
        raise _too_few_ports("rdma_comm_ports", len(cfg.rdma_comm_ports), needed, "device of each rank")
    return cfg.rdma_comm_ports[start : start + tp] or None


def _pd_port(cfg: Config, local: int, count: int) -> int | None:
    if len(cfg.pd_comm_port) == 1:
        return cfg.pd_comm_port[0] + local
    return _listed_port(cfg, "pd_comm_port", local, count)


def _listed_port(cfg: Config, name: str, local: int, count: int) -> int | None:
    """A rank's port from the setting `name`, which lists the ports of this node's ranks or of all ranks."""
    ports: tuple[int, ...] = getattr(cfg, name)
    if not ports:
        return None
    if len(ports) < count:
        raise _too_few_ports(name, len(ports), count, "rank")
    return ports[cfg.node_rank * count + local if len(ports) >= count * cfg.nnodes else local]


def _too_few_ports(name: str, given: int, needed: int, per: str) -> ConfigError:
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
    """The port, once for each API server. By default there are up to 8."""
    if cfg.own_ranks == () and cfg.dp != "auto":
        count = cfg.dp  # a head with no ranks of its own still serves the requests of all ranks
    # Reading an external engine's streams takes more of an API server than the built-in engine's tokens do.
    ranks, cores = (2, 4) if any(model.is_external for model in model_configs(cfg)) else (4, 8)
    return (cfg.port,) * (cfg.api_server_count or max(1, min(count // ranks, host.core_quota // cores, 8)))


def _check_ports(plan: Plan, cfg: Config) -> None:
    owners = {split_address(cfg.head)[1]: "--head"} if cfg.head else {}
    for port, name in [*plan.named_ports(), *([(cfg.store_port, "--store-port")] if cfg.store_port else [])]:
        if port > 65535:
            raise ConfigError(f"{name}: adding 1 per rank reaches {port}, above 65535; start at a lower port")
        if port in owners:
            raise ConfigError(f"port {port} is used twice, by {owners[port]} and {name}; change one")
        owners[port] = name


def _check_stages(cfg: Config) -> None:
    if cfg.pp > 1 and not cfg.engine_traits.has_pipeline_stages and not cfg.attach:
        raise ConfigError(
            f"--pp {cfg.pp}: the {cfg.engine} engine has no pipeline stages; use --tp, or --engine vllm"
        )


def _nodes_per_replica(cfg: Config, devices: Devices) -> int:
    """The number of nodes that each copy of the model spans. Raises ConfigError."""
    if cfg.nnodes == 1 or cfg.attach or cfg.prefill or not cfg.engine_traits.can_span_nodes:
        return 1
    size = cfg.tp * cfg.pp
    if cfg.dp == "auto":
        nodes = math.ceil(size / (len(devices.ids) or USUAL_GPUS_PER_NODE))
    else:
        nodes = math.ceil(cfg.nnodes / cfg.dp)
    if nodes == 1:
        return 1
    if cfg.nnodes % nodes or cfg.dp not in ("auto", cfg.nnodes // nodes):
        raise ConfigError(
            f"--nnodes {cfg.nnodes} does not divide into copies of the model that span {nodes} nodes each; "
            "change --nnodes or --dp"
        )
    if size % nodes:
        raise ConfigError(
            f"the {size} devices of --tp {cfg.tp} and --pp {cfg.pp} do not divide over {nodes} nodes; "
            "raise --tp or --pp, or make --dp a multiple of --nnodes"
        )
    _check_can_span(cfg, nodes)
    return nodes


def _check_can_span(cfg: Config, nodes: int) -> None:
    cause = f"a copy of the model that spans {nodes} nodes"
    if cfg.splitwise_role != "mixed":
        raise ConfigError(f"{cause} must be mixed; drop --splitwise-role, or fit each copy on one node")
    if cfg.group_size not in (None, nodes):
        raise ConfigError(f"{cause} is a group of its own; drop --group-size")
    if cfg.nnodes > nodes and cfg.spreads_experts and not cfg.group_size:
        setting = "enable_expert_parallel" if cfg.enable_expert_parallel else "share_experts"
        raise ConfigError(
            f"{flag(setting)}: {cause} cannot share experts with another copy; "
            f"pass --group-size {nodes} to keep each copy whole"
        )


# The choice of devices: GPUs or cores, and which of them.


def device_variable(environ: Mapping[str, str]) -> str:
    """The name of the environment variable that lists this machine's accelerators."""
    return next((name for name in _OTHER_DEVICE_VARIABLES if environ.get(name)), "CUDA_VISIBLE_DEVICES")


def choose_devices(cfg: Config, host: Host, *, dry_run: bool = False) -> Devices:
    """Raises ConfigError. A dry run may be meant for another machine, so it accepts GPUs that are absent."""
    if len(set(cfg.device_ids)) < len(cfg.device_ids):
        raise ConfigError(
            "--device-ids names a device twice; to run several ranks on one device, use --share-devices"
        )
    if cfg.attach:
        return Devices("attached", ())
    if cfg.device == "cpu":
        return _cores(cfg, host)
    if host.accelerators and (host.paddle_has_gpu or cfg.is_external):
        return Devices("gpu", _select(cfg.device_ids, host.accelerators, "visible accelerators"))
    if dry_run and host.accelerators and cfg.device == "gpu":
        ids = _select(cfg.device_ids, host.accelerators, "visible accelerators")
        return Devices("gpu", ids, f"planned on GPUs that this PaddlePaddle cannot use; {GPU_PADDLE_HINT}")
    if dry_run and not host.accelerators and _needs_accelerators(cfg, host):
        notice = (
            "no accelerator is visible here; the plan assumes enough of them. "
            "Pass --device cpu to plan for this machine's cores"
        )
        return Devices("gpu", cfg.device_ids, notice)
    if host.accelerators:
        cause = f"this PaddlePaddle cannot use the {len(host.accelerators)} visible GPUs; {GPU_PADDLE_HINT}"
    else:
        cause = host.gpu_problem or "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    wants_gpus = not cfg.engine_traits.made_for_cpu and cfg.own_ranks != ()  # a head may have no ranks
    if cfg.device == "gpu" or (wants_gpus and host.gpu_problem):
        raise ConfigError(f"--device {cfg.device}: {cause}, or use --device cpu")
    is_surprise = host.accelerators or host.gpu_problem or wants_gpus
    return _cores(cfg, host, f"running on the CPU: {cause}, or use --device cpu" if is_surprise else None)


def _needs_accelerators(cfg: Config, host: Host) -> bool:
    """Whether the settings look meant for a GPU machine, and not for this machine's cores."""
    largest_tp = max([cfg.tp, *(role.tp or 1 for role in (cfg.prefill, cfg.decode) if role)])
    fits_these_cores = set(cfg.device_ids) <= set(host.cores) and largest_tp <= host.core_quota
    return cfg.device == "gpu" or not cfg.engine_traits.made_for_cpu or not fits_these_cores


def _cores(cfg: Config, host: Host, notice: str | None = None) -> Devices:
    ids = _select(cfg.device_ids, host.cores, "cores that this process may use")
    return Devices("cpu", ids if cfg.device_ids else ids[: host.core_quota], notice)


def _select(named: tuple[str, ...], present: tuple[str, ...], what: str) -> tuple[str, ...]:
    """The devices that the user named, or all that are present if none was named."""
    if absent := [device for device in named if device not in present]:
        raise ConfigError(
            f"--device-ids: {','.join(absent)} is not among the {what}; choose from {','.join(present)}"
        )
    return named or present
