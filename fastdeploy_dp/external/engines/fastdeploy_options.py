"""What becomes of each option of FastDeploy's `api_server` and `multi_api_server`.

Any option that is not named here is passed on.
"""

import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import Config, flag
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.options import (
    COMMON_OPTIONS,
    Draft,
    EngineOptions,
    Interpreted,
    Rule,
    Unused,
    same_settings,
)
from fastdeploy_dp.ipc.addresses import family_of

# Each rank gets its entry of the option's plural, such as `metrics_ports`, or else this port plus its number.
EXTRA_PORTS = ("metrics_port", "controller_port")
_MULTI_SERVER_PORTS = (8000, 8002)  # multi_api_server's default
_LISTED_PORTS = ("ports", "engine_worker_queue_port", "cache_queue_port", "pd_comm_port", "rdma_comm_ports")

_ENDPOINT = same_settings("host", "port", "ports", "api_key", "served_model_name")
_LAYOUT: dict[str, Rule] = {
    **same_settings("tensor_parallel_size", "data_parallel_size", "splitwise_role", *_LISTED_PORTS),
    **dict.fromkeys([*EXTRA_PORTS, *(f"{name}s" for name in EXTRA_PORTS)], Interpreted()),
    **dict.fromkeys(["ips", "num_servers", "args"], Interpreted()),
    "local_data_parallel_id": Unused("one launcher starts all the ranks of its node"),
    "router": Unused("we route requests ourselves; to pair prefill and decode launchers, give both a --head"),
    "pipeline_parallel_size": Unused("FastDeploy has no pipeline stages"),
}
_WEIGHTS: dict[str, Rule] = {**same_settings("model", "revision"), "config": Interpreted()}


def _interpret(draft: Draft) -> None:
    if "ips" in draft.options:
        _find_place_in_ips(draft)
    count = draft.options.pop("num_servers", None)
    if draft.options.pop("args", None) or count:
        _one_server_per_rank(draft, count)
    _drop_short_port_lists(draft)
    if draft["share_devices"] and not OPTIONS.given(
        "num_gpu_blocks_override", draft.options, draft["engine_args"]
    ):
        draft.notes.append(
            "FastDeploy's first rank on a shared GPU takes all the memory for its KV cache; "
            "limit each rank's with --num-gpu-blocks-override"
        )


def _drop_short_port_lists(draft: Draft) -> None:
    """FastDeploy picks free ports if a list has fewer than there are ranks."""
    ranks = 0 if draft["dp"] == "auto" else draft["dp"] // draft["nnodes"]
    for name in ("engine_worker_queue_port", "cache_queue_port"):
        if 0 < len(draft[name]) < ranks:
            del draft.settings[name]
            draft.notes.append(f"{flag(name)} has no effect: it lists too few ports, so we choose free ones")


def addresses_in(ips: object) -> tuple[str, ...]:
    return values.checked("--ips", values.list_of(values.host), ips, quote=True)


def _find_place_in_ips(draft: Draft) -> None:
    """FastDeploy runs the same line on every node, and each finds its number by its own address."""
    settings, ips = draft.settings, addresses_in(draft.options["ips"])
    own = next(filter(_is_own_address, ips), None)
    if "nnodes" not in settings and "head" not in settings:
        if own is None and "node_rank" not in settings:
            draft.notes.append("ips has no effect: it lists no address of this host; give --node-rank")
            return
        settings["nnodes"] = len(ips)
    if draft["nnodes"] == 1:
        draft.notes.append("ips has no effect on one node")
    elif draft["nnodes"] == len(ips) and "head" not in settings:
        settings.setdefault("node_rank", ips.index(own) if own else 0)
        draft.default_head(ips[0])


def _is_own_address(address: str) -> bool:
    with suppress(OSError, UnicodeError), socket.socket(family_of(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


def _one_server_per_rank(draft: Draft, count: object) -> None:
    settings = draft.settings
    servers = values.checked("--num-servers", values.integer(1), count or len(draft["ports"]) or 2)
    if servers == len(_MULTI_SERVER_PORTS) and "port" not in settings:
        settings.setdefault("ports", _MULTI_SERVER_PORTS)
    settings["multi_api_server"] = True
    if draft.is_engine_line and draft["dp"] == 1:  # the default of `serve MODEL`
        del settings["dp"]
    total = servers * draft["nnodes"]
    if settings.setdefault("dp", total) not in (total, "auto") or len(draft["ports"]) not in (0, servers):
        raise ConfigError(
            f"--num-servers {servers} must equal the number of --ports, and this node's share of "
            "--data-parallel-size; make them agree"
        )


def extra_ports(cfg: Config, replica: int) -> dict[str, int]:
    """One rank's extra ports, by option. Raises ConfigError."""
    ports = {name: _ports_up_to(cfg, name, replica + 1) for name in EXTRA_PORTS}
    return {name: each[-1] for name, each in ports.items() if each}


def _ports_up_to(cfg: Config, name: str, count: int) -> tuple[int, ...]:
    """The ports of the first `count` ranks. None for -1, or for a metrics port that is the API's."""
    options: Mapping[str, Any] = cfg.engine_options
    number = values.integer(-1, 65535)
    listed = values.checked(flag(f"{name}s"), values.list_of(number), options.get(f"{name}s", -1), quote=True)
    if min(listed, default=0) > 0:
        if len(listed) < count:
            raise ConfigError(f"{flag(name)}s lists {len(listed)} ports; give one per rank")
        return () if (name, listed) == ("metrics_port", cfg.ports) else listed[:count]
    first = values.checked(flag(name), number, options.get(name, -1), quote=True)
    return (
        ()
        if first <= 0 or (name, first) == ("metrics_port", cfg.port)
        else tuple(range(first, first + count))
    )


def check_extra_ports(cfg: Config, replica: int) -> None:
    """A clash of two ranks' ports is found when the later rank is checked."""
    count = replica + 1
    used: dict[str, Collection[int]] = {
        "port": () if cfg.ports else range(cfg.port, cfg.port + (count if cfg.multi_api_server else 1)),
        **{name: getattr(cfg, name) for name in _LISTED_PORTS},
    }
    if len(cfg.pd_comm_port) == 1:
        used["pd_comm_port"] = range(cfg.pd_comm_port[0], cfg.pd_comm_port[0] + count)
    for name in EXTRA_PORTS:
        own = _ports_up_to(cfg, name, count)
        for other, ports in {**used, "another rank": own[:-1]}.items():
            if clash := set(own[-1:] if other == "another rank" else own).intersection(ports):
                raise ConfigError(
                    f"{name}, counted for each rank, reaches port {min(clash)}, which {other} uses too; "
                    f"move it further away, or remove {name}"
                )
        used[name] = own


OPTIONS = EngineOptions(
    _ENDPOINT | _LAYOUT | _WEIGHTS,
    {"-tp": "tensor_parallel_size", "-dp": "data_parallel_size"},
    takes_abbreviations=True,
    also_ours=(*COMMON_OPTIONS, "max_concurrency", "scheduler_name", "cache_transfer_protocol"),
    adds_up_keys=True,
    interpret=_interpret,
)
