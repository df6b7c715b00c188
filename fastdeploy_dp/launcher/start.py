"""Starts a launcher: checks what it can, takes its ports and folders, and becomes the parent."""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from fastdeploy_dp.config.credentials import read_credentials
from fastdeploy_dp.config.plan import Host, Plan
from fastdeploy_dp.config.settings import MAX_RANKS, Config, model_configs
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.ipc.counters import open_body_counts, open_counters
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.run_folder import RunFolder, sweep_abandoned
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.ipc.sockets import tcp_address
from fastdeploy_dp.launcher import preflight, saved_spec
from fastdeploy_dp.launcher.log_folder import claim_log_folder
from fastdeploy_dp.launcher.network import find_head, layout_of
from fastdeploy_dp.launcher.parent import Parent
from fastdeploy_dp.launcher.release import check_engine
from fastdeploy_dp.launcher.run_folder_guard import RunFolderGuard
from fastdeploy_dp.launcher.state import Checkpoint, Node, Resources, initial_state
from fastdeploy_dp.launcher.state_folder import claim_state_folder, lasting_folders
from fastdeploy_dp.procs.interpreter import PackageFiles
from fastdeploy_dp.procs.logs import LogWriter
from fastdeploy_dp.procs.orphans import end_marked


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
        log_dir, _ = claim_log_folder(cfg.log_dir, suffix, held)
        logs = LogWriter(log_dir, cfg.log_format, console)
        held.callback(logs.flush)
        log = partial(logs.write, "launcher")
        log(f"logs are in {log_dir}")
        for folder in sweep_abandoned():
            log(f"sweeping up {folder} and {end_marked(folder)} of its processes")
        if warning := preflight.raise_file_limit(cfg, plan):
            log(f"warning: {warning}")
        listeners = preflight.bind_ports(cfg, plan, held, is_worker=is_worker)
        guard = _make_run_folder(suffix, plan, len(listeners.api), logs, held)
        state_folder = claim_state_folder(lasting_name, guard.path, lambda text: log(f"warning: {text}"))
        if state_folder:
            held.callback(state_folder.release)
        control = held.enter_context(preflight.listen_for_commands(guard.path))
        resources = Resources(
            suffix,
            str(state_folder.path) if state_folder else None,
            # Without `loaded`, a program has given the settings, and it decides what the next start gets.
            saves_spec=bool(state_folder and not state_folder.is_temporary and loaded),
            host=listeners.host,
            api=[listener.fileno() for listener in listeners.api],
            by_rank={listener.fileno(): listener.getsockname()[1] for listener in listeners.by_rank},
            head_address=head.address if head else None,
            control=control.fileno(),
            head=head.listener.fileno() if head and head.listener else None,
            probe=listeners.probe.fileno() if listeners.probe else None,
            store=listeners.store.fileno() if listeners.store else None,
        )
        node = Node(
            name=f"{cfg.advertise_host or host.name}/{suffix}",
            host=host,
            plan=plan,
            layout=layout_of(cfg, plan),
            is_worker=is_worker,
            api_ports=tuple(listener.getsockname()[1] for listener in listeners.api),
            store_address=tcp_address(*listeners.store.getsockname()[:2]) if listeners.store else None,
        )
        # An external engine's own logs go to the same folder.
        state = initial_state(
            node, code.version, replace(cfg, log_dir=str(log_dir)), credentials, loaded, 0.0
        )
        if state_folder and resources.saves_spec:
            saved_spec.SavedSpec(state_folder.path, log).restore(state)
        inherited = tuple(filter(None, [resources.control, resources.head, resources.probe, resources.store]))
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
    preflight.check_shared_memory(run_folder.path, plan)
    IPCSignal(READY_SIGNAL, np.zeros(len(plan.ranks) or 1, np.int32), np.int32, suffix).leave_to_folder()
    if api_servers:
        open_counters(suffix, api_servers + 1, MAX_RANKS, create=True).leave_to_folder()
        open_body_counts(suffix, api_servers + 1, create=True).leave_to_folder()
    return held.enter_context(closing(RunFolderGuard(run_folder, partial(logs.write, "launcher"))))
