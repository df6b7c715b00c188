"""How launchers reach each other: which one is the head, at which address, and the sockets between them.

The decisions about what they say are in head.py and worker.py.
"""

import asyncio
import errno
import ipaddress
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import recv_monitor_message

from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import Config, parse_setting
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.addresses import address_facing, family_of
from fastdeploy_dp.ipc.cluster import (
    SILENCE_LIMIT,
    HeadReply,
    NodeLayout,
    WorkerReport,
    decode_head_reply,
    decode_report,
)
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION, protocol_of
from fastdeploy_dp.ipc.sockets import ZmqContext, tcp_address

REPORT_INTERVAL = 0.2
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


# The sockets.

# A head that is restarting can break off one handshake. A different secret breaks off all of them.
HANDSHAKES_BEFORE_GIVING_UP = 5
# TCP backs off for minutes after a partition, and ZMQ never retries a handshake that was refused.
RECONNECT_INTERVAL = 5.0
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)

OnReport = Callable[[WorkerReport], HeadReply | Failed]


async def serve_workers(
    context: ZmqContext, address: str, listener: socket.socket, on_report: OnReport
) -> None:
    """Answers reports until it is cancelled."""
    with context.bind(zmq.ROUTER, address, {zmq.USE_FD: os.dup(listener.fileno()), zmq.SNDHWM: 16}) as router:
        channel = zmq.asyncio.Socket.from_socket(router)
        while True:
            peer, *frames = await channel.recv_multipart()
            # ZMQ drops the reply if the worker is not reading.
            await channel.send_multipart([peer, msgspec.json.encode(_reply(frames[-1], on_report))])
            await asyncio.sleep(0)  # a busy socket would otherwise never suspend this task


def _reply(message: bytes, on_report: OnReport) -> HeadReply | Failed:
    try:
        if (theirs := protocol_of(message)) != PROTOCOL_VERSION:
            refusal = (
                f"the head speaks protocol {PROTOCOL_VERSION}, but this launcher speaks protocol {theirs}; "
                "install the same version of fastdeploy-dp on both"
            )
            return Failed(refusal, 2)
        report = decode_report(message)
    except msgspec.DecodeError:
        return Failed("the head cannot read this launcher's report; run the same version on both", 2)
    return on_report(report)


async def can_connect(address: str) -> bool:
    try:
        connecting = asyncio.open_connection(*split_address(address.removeprefix("tcp://")))
        _, writer = await asyncio.wait_for(connecting, SILENCE_LIMIT)
    except (OSError, ValueError, asyncio.TimeoutError):
        return False
    writer.close()
    return True


class HeadConnection:
    """A worker node's end."""

    def __init__(
        self,
        context: ZmqContext,
        address: str,
        cfg: Config,
        make_report: Callable[[], WorkerReport],
        on_reply: Callable[[HeadReply | Failed], None],
    ) -> None:
        self._context = context
        self._address = address
        self._cfg = cfg
        self._make_report = make_report
        self._on_reply = on_reply
        self._failed_handshakes = 0

    async def run(self) -> None:
        """Reports until it is cancelled, and then once more, to say that this launcher is leaving."""
        self._connect()
        try:
            await self._keep_reporting()
        finally:
            self._send_report()
            self._disconnect(linger_ms=500)

    async def _keep_reporting(self) -> None:
        poller = zmq.asyncio.Poller()
        while True:
            self._send_report()
            poller.register(self._socket, zmq.POLLIN)
            answered = await poller.poll(int(REPORT_INTERVAL * 1000))
            poller.unregister(self._socket)
            while self._socket.poll(0):
                self._receive(self._socket.recv())
            self._check_handshakes()
            if time.monotonic() > self._reconnect_at:
                self._disconnect(linger_ms=0)
                self._connect()
            if answered:
                await asyncio.sleep(REPORT_INTERVAL)

    def _connect(self) -> None:
        # Each report replaces the last, so one that cannot be sent now is dropped rather than queued.
        options: dict[int, int] = {zmq.IMMEDIATE: 1, zmq.SNDHWM: 4}
        options[zmq.IPV6] = ":" in (self._cfg.advertise_host or "")  # the head's name would not show that
        self._socket = self._context.connect(zmq.DEALER, self._address, options)
        self._monitor = self._socket.get_monitor_socket(_HANDSHAKE_FAILED, f"inproc://{time.monotonic_ns()}")
        self._reconnect_at = time.monotonic() + RECONNECT_INTERVAL

    def _disconnect(self, linger_ms: int) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=linger_ms)

    def _send_report(self) -> None:
        with suppress(zmq.Again):
            self._socket.send(msgspec.json.encode(self._make_report()), zmq.NOBLOCK)

    def _receive(self, message: bytes) -> None:
        self._failed_handshakes, self._reconnect_at = 0, time.monotonic() + RECONNECT_INTERVAL
        try:
            reply = decode_head_reply(message)
        except msgspec.DecodeError:
            reply = Failed(
                f"cannot read the answer of the head at {self._cfg.head}; run the same version on both"
            )
        self._on_reply(reply)

    def _check_handshakes(self) -> None:
        while self._monitor.poll(0):
            certain = recv_monitor_message(self._monitor)["event"] != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            self._failed_handshakes += HANDSHAKES_BEFORE_GIVING_UP if certain else 1
        if self._failed_handshakes >= HANDSHAKES_BEFORE_GIVING_UP:
            head = f"the head at {self._cfg.head}"
            self._on_reply(
                Failed(f"{head} refuses the connection; give every launcher the same cluster secret")
            )
