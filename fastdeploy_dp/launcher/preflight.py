"""Quick checks of ports, files and shared memory, made before any model loads. Each raises StartupError."""

import errno
import shutil
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.host import IDLE_CONNECTIONS, connection_limit, take_open_file_limit
from fastdeploy_dp.ipc.control import CONTROL_SOCKET

SHARED_BYTES_PER_SERVER = 1 << 20
FILES_PER_PROCESS = 8
SPARE_FILES = 64


@dataclass(frozen=True)
class Listeners:
    """The parent holds these sockets, so that they outlive any one API server."""

    api: list[socket.socket]  # one for each API server; servers that share a port share the socket
    by_rank: list[socket.socket]  # at `rank_ports`
    probe: socket.socket | None  # at --probe-port
    store: socket.socket | None  # where other nodes look up stored responses

    @property
    def host(self) -> str:
        return str(self.api[0].getsockname()[0]) if self.api else "127.0.0.1"


def bind_ports(cfg: Config, plan: Plan, resources: ExitStack, *, is_worker: bool) -> Listeners:
    """Also checks that the ports which ranks will bind are free, if the user named them."""

    def hold(port: int, flag: str) -> socket.socket:
        return resources.enter_context(_listen(cfg.host, port, flag))

    by_rank = [hold(port, "base_port") for port in cfg.rank_ports]
    for port, flag in plan.named_ports():
        if port not in plan.api_ports:
            _listen(cfg.advertise_host or "127.0.0.1", port, flag).close()
    if is_worker and not cfg.serve_api:
        api = []
    elif plan.server_per_rank:
        api = [hold(port, "--ports") for port in plan.api_ports]
    else:
        api = [hold(cfg.port, "--port")] * len(plan.api_ports)
    store = None
    if api and cfg.advertise_host and cfg.response_store_bytes:
        store = resources.enter_context(_listen(cfg.advertise_host, cfg.store_port or 0, "--store-port"))
        store.setblocking(False)
    return Listeners(api, by_rank, hold(cfg.probe_port, "--probe-port") if cfg.probe_port else None, store)


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4, if the name has both
        return socket.create_server(address[:2], family=family, backlog=4096, dualstack_ipv6=host == "::")
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            message = f"port {port} ({flag}) is taken by {_holder(port)}; stop that or choose another port"
        else:
            message = f"cannot listen on {host} port {port}: {error}; check --host and {flag}"
        raise StartupError(message) from None


def _holder(port: int) -> str:
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.laddr and connection.laddr.port == port and connection.pid:
                return f"{psutil.Process(connection.pid).name()} (pid {connection.pid})"
    return "a process that this user cannot see"


def listen_for_commands(run_folder: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(run_folder / CONTROL_SOCKET))
    listener.listen()
    return listener


def raise_file_limit(cfg: Config, plan: Plan) -> str | None:
    """Raises it to the hard limit. Returns a warning if that allows fewer than --max-concurrency clients."""
    limit = take_open_file_limit()
    needed = SPARE_FILES + FILES_PER_PROCESS * (len(plan.ranks) + len(plan.api_ports))
    remedy = "raise it with `ulimit -n` or LimitNOFILE"
    if limit < needed:
        raise StartupError(f"the open-file limit is {limit}, but this layout needs {needed}; {remedy}")
    clients = connection_limit(len(plan.ranks), cfg.max_concurrency, has_external_engine=cfg.is_external)
    if clients < cfg.max_concurrency + IDLE_CONNECTIONS:
        return f"the open-file limit of {limit} allows fewer clients than --max-concurrency; {remedy}"
    return None


def check_shared_memory(run_folder: Path, plan: Plan) -> None:
    needed, free = SHARED_BYTES_PER_SERVER * (len(plan.api_ports) + 1), shutil.disk_usage(run_folder).free
    if free < needed:
        raise StartupError(
            f"{run_folder.parent} has {free >> 10} KiB free, but {needed >> 10} KiB are needed; "
            "make room, or give the container a larger --shm-size"
        )
