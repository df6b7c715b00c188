"""Starts a launcher: checks what it can, takes its ports and folders, and runs the Supervisor."""

import asyncio
import secrets
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from fastdeploy_dp.config.credentials import Credentials, read_credentials
from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.models import model_configs
from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.ipc.counters import open_body_counts, open_counters
from fastdeploy_dp.ipc.run_folder import RunFolder, sweep_abandoned
from fastdeploy_dp.ipc.sockets import tcp_address
from fastdeploy_dp.launcher import preflight
from fastdeploy_dp.launcher.cluster.discovery import HeadAddress, find_head, layout_of
from fastdeploy_dp.launcher.control_socket import listen_for_commands
from fastdeploy_dp.launcher.holdings import Holdings
from fastdeploy_dp.launcher.log_folder import claim_log_folder
from fastdeploy_dp.launcher.release import check_engine
from fastdeploy_dp.launcher.run_folder_guard import RunFolderGuard
from fastdeploy_dp.launcher.state import Node, initial_state
from fastdeploy_dp.launcher.state_folder import claim_state_folder
from fastdeploy_dp.launcher.supervisor import Supervisor, catch_stop_signals
from fastdeploy_dp.procs.logs import LogWriter
from fastdeploy_dp.procs.orphans import end_marked
from fastdeploy_dp.procs.package_files import PackageFiles


def serve(cfg: Config, host: Host, plan: Plan, loaded: LoadedConfig | None = None) -> None:
    """Runs in the main thread until a signal or `stop` ends it. Raises StartupError or ConfigError.

    `loaded` is where `cfg` came from, for `reload`.
    """
    first, *others = model_configs(cfg)
    if plan.ranks and not others:  # of several models, one that fails must not stop the rest
        check_engine(first, plan)
    credentials = read_credentials(cfg)
    cfg, head = find_head(cfg)
    asyncio.run(_serve(cfg, host, plan, head, credentials, loaded))


async def _serve(
    cfg: Config,
    host: Host,
    plan: Plan,
    head: HeadAddress | None,
    credentials: Credentials,
    loaded: LoadedConfig | None,
) -> None:
    stop_signals, code = catch_stop_signals(), PackageFiles.read()
    with ExitStack() as resources:
        suffix, is_worker = secrets.token_hex(4), head is not None and head.listener is None
        log_dir, log_lock = claim_log_folder(cfg.log_dir, suffix, resources)
        logs = LogWriter(log_dir, cfg.log_format)
        resources.callback(logs.flush)
        log = partial(logs.write, "launcher")
        log(f"logs are in {log_dir}")
        for folder in sweep_abandoned():
            log(f"sweeping up {folder} and {end_marked(folder)} of its processes")
        if warning := preflight.raise_file_limit(cfg, plan):
            log(f"warning: {warning}")
        listeners = preflight.bind_ports(cfg, plan, resources, is_worker=is_worker)

        run_folder = RunFolder(suffix)
        resources.callback(run_folder.release)
        preflight.check_shared_memory(run_folder.path, plan)
        if listeners.api:
            rows = len(listeners.api) + 1
            open_counters(suffix, rows, MAX_RANKS, create=True).leave_to_folder()
            open_body_counts(suffix, rows, create=True).leave_to_folder()
        port = plan.api_ports[0]
        name = f"{host.name}-{port}" + f"-node{cfg.node_rank}" * is_worker if port else None
        disk_folder = claim_state_folder(name, run_folder.path, lambda text: log(f"warning: {text}"))
        control = resources.enter_context(listen_for_commands(run_folder.path))
        guard = RunFolderGuard(run_folder, log)
        holdings = Holdings(suffix, logs, log_lock, run_folder, disk_folder, guard, listeners, control, head)
        resources.callback(holdings.release)
        node = Node(
            name=f"{cfg.advertise_host or host.name}/{suffix}",
            host=host,
            plan=plan,
            layout=layout_of(cfg, plan),
            is_worker=is_worker,
            api_ports=tuple(listener.getsockname()[1] for listener in listeners.api),
            store_address=tcp_address(*listeners.store.getsockname()[:2]) if listeners.store else None,
        )
        cfg = replace(cfg, log_dir=str(log_dir))  # an external engine's own logs go there too
        state = initial_state(node, code.version, cfg, credentials, loaded, 0.0)
        await Supervisor(holdings, state, code).run(stop_signals)
