"""Works out whether a launcher is the head or a worker node, and at which addresses."""

import errno
import ipaddress
import os
import re
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import Config, parse_setting
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.addresses import address_facing, family_of
from fastdeploy_dp.ipc.cluster import NodeLayout
from fastdeploy_dp.ipc.sockets import tcp_address

REPORT_INTERVAL = 0.2
SILENCE_LIMIT = 3.0  # after which the other side counts as gone
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


@dataclass(frozen=True)
class HeadAddress:
    address: str  # as ZMQ writes it
    listener: socket.socket | None  # only if this launcher is the head


def layout_of(cfg: Config, plan: Plan) -> NodeLayout:
    planned = len(plan.ranks) * cfg.nnodes if cfg.nnodes > 1 else 0
    if cfg.own_ranks is not None and cfg.dp != "auto":
        planned = cfg.dp
    numbered = cfg.nnodes > 1 or cfg.own_ranks is not None
    numbers = tuple(rank.rank for rank in plan.ranks) if numbered else None
    replicas = cfg.expert_replicas if cfg.enable_expert_parallel and not cfg.is_external else 0
    return NodeLayout(cfg.engine, cfg.nnodes, cfg.node_rank, planned, plan.group_size, numbers, replicas)


def find_head(cfg: Config) -> tuple[Config, HeadAddress | None]:
    """Node 0 is the head. Without `--nnodes`, the head is whichever launcher can bind `--head`.

    Returns the config with its secret read and its own address resolved. Raises ConfigError or StartupError.
    """
    cfg = replace(cfg, cluster_secret=_read_secret(cfg))
    if not cfg.head:
        if cfg.nnodes > 1:
            raise ConfigError(
                f"--nnodes {cfg.nnodes} needs --head HOST:PORT, the address of node 0, on every node"
            )
        if cfg.advertise_host:
            raise ConfigError("--advertise-host is for launchers that join one another; add --head")
        return cfg, None
    name, port = split_address(cfg.head)
    own = _resolve(cfg.advertise_host, "--advertise-host") if cfg.advertise_host else None
    head = _head_address(cfg, name, own)
    if not cfg.cluster_secret and not (head and _is_loopback(head) and _is_loopback(own or head)):
        raise ConfigError(
            "launchers beyond loopback need a shared secret; make one with `openssl rand -hex 32`, "
            "and give it to each in FD_DP_CLUSTER_SECRET or --cluster-secret-file"
        )
    try:
        own = own or address_facing(head or name, port)
        socket.create_server((own, 0), family=family_of(own)).close()
    except OSError as error:
        raise StartupError(f"cannot use {own or head}: {error}; check --head and --advertise-host") from None
    # The head's name may be that of a proxy, or of the host where it last ran, so try our own address too.
    hosts = [head or own, *([own] if cfg.advertise_host and cfg.nnodes > 1 else [])]
    cfg = replace(cfg, advertise_host=own)
    if cfg.node_rank == 0 and (listener := _listen(cfg, hosts, port)):
        return cfg, HeadAddress(tcp_address(listener.getsockname()[0], port), listener)
    # By name, which ZMQ looks up for each connection: the head may come back at another address.
    return cfg, HeadAddress(tcp_address(name, port), None)


def _head_address(cfg: Config, name: str, own: str | None) -> str | None:
    """None if the name does not resolve yet, or only to loopback, and --advertise-host can stand in."""
    can_do_without = own is not None and (cfg.nnodes > 1 or cfg.node_rank > 0)
    try:
        address = _resolve(name, "--head")
    except _UnknownHost as error:
        if can_do_without and _HOST_NAME.fullmatch(name):
            return None
        raise ConfigError(
            f"{error}; correct it, or give --advertise-host if the name only appears later"
        ) from None
    # Many systems map their own name to loopback, where no other node would find the head.
    return None if can_do_without and _is_loopback(address) and not _is_loopback(own or "") else address


def _listen(cfg: Config, hosts: list[str], port: int) -> socket.socket | None:
    """Binds the first of these addresses that this host has. None if another launcher is the head."""
    try:
        listener = socket.create_server((hosts[0], port), family=family_of(hosts[0]))
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL and hosts[1:]:
            return _listen(cfg, hosts[1:], port)
        may_join = cfg.nnodes == 1 and cfg.own_ranks != ()
        if may_join and error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            return None
        remedy = "check --head" + ", and that only that host has --node-rank 0" * (cfg.nnodes > 1)
        raise StartupError(
            f"cannot listen at {cfg.head}: {os.strerror(error.errno or 0)}; {remedy}"
        ) from None
    listener.setblocking(False)
    return listener


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


class _UnknownHost(ConfigError):
    """A name that has no address."""


def _resolve(name: str, flag: str) -> str:
    try:
        *_, address = min(socket.getaddrinfo(name, None), key=lambda entry: entry[0])  # IPv4, if it has both
    except (OSError, UnicodeError) as error:
        raise _UnknownHost(f"{flag}: cannot resolve {name}: {error}") from None
    if ipaddress.ip_address(address[0]).is_unspecified:
        raise ConfigError(f"{flag}: other launchers cannot reach {name}; give one of this host's addresses")
    return str(address[0])


def _read_secret(cfg: Config) -> str | None:
    if not cfg.cluster_secret_file:
        return cfg.cluster_secret
    try:
        with Path(cfg.cluster_secret_file).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(4096)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"--cluster-secret-file: cannot read {cfg.cluster_secret_file}: {cause}") from None
    return str(parse_setting("cluster_secret", text, "--cluster-secret-file"))
