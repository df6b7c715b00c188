"""Starts a launcher: checks what it can, takes its ports and folders, and becomes the parent."""

import asyncio
import errno
import logging
import os
import secrets
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import psutil

from fastdeploy_dp.config.credentials import read_credentials
from fastdeploy_dp.config.plan import Host, Plan
from fastdeploy_dp.config.settings import MAX_RANKS, Config, model_configs
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.host import IDLE_CONNECTIONS, connection_limit, take_open_file_limit
from fastdeploy_dp.ipc.addresses import base_url
from fastdeploy_dp.ipc.control import CONTROL_SOCKET
from fastdeploy_dp.ipc.counters import open_counters, open_shares
from fastdeploy_dp.ipc.kv_file import create_kv_file
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.run_folder import RunFolder, RunFolderGuard, sweep_abandoned
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.ipc.sockets import tcp_address
from fastdeploy_dp.launcher import saved_spec
from fastdeploy_dp.launcher.disk_folders import claim_log_folder, claim_state_folder, lasting_folders
from fastdeploy_dp.launcher.network import find_head, layout_of
from fastdeploy_dp.launcher.parent import Parent
from fastdeploy_dp.launcher.release import check_engine
from fastdeploy_dp.launcher.state import Checkpoint, Node, Resources, initial_state
from fastdeploy_dp.procs.interpreter import PackageFiles
from fastdeploy_dp.procs.logs import LogWriter
from fastdeploy_dp.procs.orphans import end_marked

SHARED_BYTES_PER_SERVER = 1 << 20
FILES_PER_PROCESS = 8
SPARE_FILES = 64


def serve(
    cfg: Config,
    host: Host,
    plan: Plan,
    loaded: LoadedConfig | None = None,
    *,
    console: logging.Handler | None = None,
    on_serving: Callable[[Path], None] | None = None,
) -> None:
    """Runs in the main thread until a signal or `stop` ends it. Raises StartupError or ConfigError.

    `loaded` is where `cfg` came from, for `reload`. A program that runs the launcher passes `console` in
    place of the terminal, and `on_serving` in place of systemd. That is called with the run folder.
    """
    credentials = read_credentials(cfg)
    cfg, head = find_head(cfg)
    is_worker, port = head is not None and head.listener is None, plan.api_ports[0]
    lasting_name = f"{host.name}-{port}" + f"-node{cfg.node_rank}" * is_worker if port else None
    first, *others = model_configs(cfg)
    # Of several models, one that fails must not stop the rest. A saved spec may name another model.
    has_saved_spec = lasting_name and os.path.exists(lasting_folders() / lasting_name / saved_spec.FILE_NAME)
    if plan.ranks and not (others or has_saved_spec):
        check_engine(first, plan)

    async def run(held: ExitStack) -> None:
        code, suffix = PackageFiles.read(), secrets.token_hex(4)
        parent = Parent(code, on_serving)
        log_dir = (log_folder := claim_log_folder(cfg.log_dir, suffix)).path
        held.callback(log_folder.release)
        logs = LogWriter(log_dir, cfg.log_format, console)
        held.callback(logs.flush)
        log = partial(logs.write, "launcher")
        log(f"logs are in {log_dir}")
        for folder in sweep_abandoned():
            log(f"sweeping up {folder} and {end_marked(folder)} of its processes")
        if warning := _raise_file_limit(cfg, plan):
            log(f"warning: {warning}")
        for name in sorted(cfg.key_weights.keys() - credentials.key_names.values()):
            log(f"warning: --key-weights: no key is named {name!r}; use the names in --api-key-file")

        def listen(host: str, port: int, flag: str) -> socket.socket:
            """The parent holds the socket, so that it outlives any one API server or controller."""
            return held.enter_context(_listen(host, port, flag))

        by_rank = [listen(cfg.host, port, "base_port") for port in cfg.rank_ports]
        for port, flag in plan.named_ports():  # ranks will bind these
            if port not in plan.api_ports:
                _listen(cfg.advertise_host or "127.0.0.1", port, flag).close()
        if is_worker and not cfg.serve_api:
            api = []
        elif plan.server_per_rank:
            api = [listen(cfg.host, port, "--ports") for port in plan.api_ports]
        else:
            api = [listen(cfg.host, cfg.port, "--port")] * len(plan.api_ports)
        has_admin = cfg.admin_port is not None and not is_worker
        admin = listen(cfg.admin_host, cfg.admin_port or 0, "--admin-port") if has_admin else None
        if admin:
            log(f"the admin port is {base_url(*admin.getsockname()[:2], tls=bool(credentials.pem))}")
        store = None
        if api and cfg.advertise_host and cfg.response_store_bytes:
            store = listen(cfg.advertise_host, cfg.store_port or 0, "--store-port")
            store.setblocking(False)
        probe = listen(cfg.host, cfg.probe_port, "--probe-port") if cfg.probe_port else None

        guard = _make_run_folder(suffix, plan, len(api), logs, held)
        state_folder = claim_state_folder(lasting_name, guard.path, lambda text: log(f"warning: {text}"))
        if state_folder:
            held.callback(state_folder.release)
        control = held.enter_context(
            socket.create_server(str(guard.path / CONTROL_SOCKET), family=socket.AF_UNIX)
        )
        held.callback(os.close, kv_file := create_kv_file())
        resources = Resources(
            suffix,
            str(state_folder.path) if state_folder else None,
            # Without `loaded`, a program has given the settings, and it decides what the next start gets.
            saves_spec=bool(state_folder and not state_folder.is_temporary and loaded),
            api=[listener.fileno() for listener in api],
            by_rank={listener.fileno(): listener.getsockname()[1] for listener in by_rank},
            admin=(admin.fileno(), admin.getsockname()[1]) if admin else None,
            head_address=head.address if head else None,
            kv_file=kv_file,
            control=control.fileno(),
            head=head.listener.fileno() if head and head.listener else None,
            probe=probe.fileno() if probe else None,
            store=store.fileno() if store else None,
        )
        node = Node(
            name=f"{cfg.advertise_host or host.name}/{suffix}",
            host=host,
            plan=plan,
            layout=layout_of(cfg, plan),
            is_worker=is_worker,
            api_ports=tuple(listener.getsockname()[1] for listener in api),
            api_host=api[0].getsockname()[0] if api else "127.0.0.1",
            store_address=tcp_address(*store.getsockname()[:2]) if store else None,
        )
        # An external engine's own logs go to the same folder.
        state = initial_state(
            node, code.version, replace(cfg, log_dir=str(log_dir)), credentials, loaded, 0.0
        )
        if state_folder and resources.saves_spec:
            saved_spec.SavedSpec(state_folder.path, log).restore(state)
        inherited = (
            kv_file,
            *filter(None, [resources.control, resources.head, resources.probe, resources.store]),
        )
        checkpoint = msgspec.json.encode(Checkpoint(PROTOCOL_VERSION, resources, state, 0.0))
        await parent.run(checkpoint, inherited, logs, guard)

    with ExitStack() as held:
        asyncio.run(run(held))


def _make_run_folder(
    suffix: str, plan: Plan, api_servers: int, logs: LogWriter, held: ExitStack
) -> RunFolderGuard:
    """With the shared memory that children attach to."""
    run_folder = RunFolder(suffix)
    held.callback(run_folder.release)
    held.callback(logs.flush)  # `logs -f` stops reading when the run folder goes
    needed, free = (
        SHARED_BYTES_PER_SERVER * (len(plan.api_ports) + 1),
        shutil.disk_usage(run_folder.path).free,
    )
    if free < needed:
        raise StartupError(
            f"{run_folder.path.parent} has {free >> 10} KiB free, but {needed >> 10} KiB are needed; "
            "make room, or give the container a larger --shm-size"
        )
    IPCSignal(READY_SIGNAL, np.zeros(len(plan.ranks) or 1, np.int32), np.int32, suffix).leave_to_folder()
    if api_servers:
        open_counters(suffix, api_servers + 1, MAX_RANKS, create=True).leave_to_folder()
        open_shares(suffix, api_servers + 1, create=True).leave_to_folder()
    return held.enter_context(closing(RunFolderGuard(run_folder, partial(logs.write, "launcher"))))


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


def _raise_file_limit(cfg: Config, plan: Plan) -> str | None:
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
