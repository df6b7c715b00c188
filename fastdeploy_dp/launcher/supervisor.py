"""A deployment's life: check, start, serve, drain, stop."""

import asyncio
import ipaddress
import secrets
import socket
from contextlib import ExitStack

from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.orders import ApiServerOrders, without_engine_settings
from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.ledger import open_ledger
from fastdeploy_dp.ipc.run_folder import RunFolder, sweep_abandoned
from fastdeploy_dp.ipc.url import base_url
from fastdeploy_dp.ipc.wire import Wire
from fastdeploy_dp.launcher import preflight, systemd
from fastdeploy_dp.launcher.api_server import ApiServer
from fastdeploy_dp.launcher.banner import banner
from fastdeploy_dp.launcher.cluster import Cluster, find_place
from fastdeploy_dp.launcher.control_server import ControlServer
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.head import Head
from fastdeploy_dp.launcher.head_link import HeadLink
from fastdeploy_dp.launcher.log_folder import claim_log_folder
from fastdeploy_dp.launcher.node import Node, cancel
from fastdeploy_dp.launcher.operations import Operations
from fastdeploy_dp.launcher.release import check_engine, fetch, make_release
from fastdeploy_dp.launcher.stop_request import StopRequest
from fastdeploy_dp.procs.logs import Console
from fastdeploy_dp.procs.orphans import end_marked

PROGRESS_INTERVAL = 5.0


def serve(cfg: Config, host: Host, plan: Plan) -> None:
    """Runs in the main thread until a signal stops it. Raises StartupError or ConfigError."""
    check_engine(cfg, plan)
    cfg, cluster = find_place(cfg)
    asyncio.run(_serve(cfg, host, plan, cluster))


async def _serve(cfg: Config, host: Host, plan: Plan, cluster: Cluster | None) -> None:
    with ExitStack() as resources:
        joined = cluster is not None and cluster.listener is None
        console = Console()
        resources.callback(console.close)
        suffix = secrets.token_hex(4)
        node = Node(suffix, claim_log_folder(cfg.log_dir, suffix, resources), console, joined=joined)
        stop = StopRequest(node)
        node.log.write(f"logs are in {node.log_dir}")
        for folder in sweep_abandoned():
            node.log.write(f"sweeping up {folder} and {end_marked(folder)} of its processes")
        if warning := preflight.raise_file_limit(cfg, plan):
            node.log.write(f"warning: {warning}")
        node.rank_listeners = preflight.bind_rank_ports(cfg, resources)
        listeners = preflight.bind_ports(cfg, plan, resources, joined=joined)

        run_folder = RunFolder(suffix)
        resources.callback(run_folder.release)
        preflight.check_shared_memory(run_folder.path, plan)
        if listeners:
            resources.callback(open_ledger(suffix, len(listeners), MAX_RANKS, create=True).clear)
        fleet = Fleet(node, cfg, len(plan.ranks))
        resources.callback(fleet.ready_signal.clear)
        head = None
        if cluster:
            wire = Wire(cfg.cluster_secret)
            resources.callback(wire.close)
            if cluster.listener:
                node.log.write(f"this launcher is the head; others join it at {cfg.head}")
                head = Head(node, fleet, wire, cluster.address, resources.enter_context(cluster.listener))
            else:
                fleet.head_link = HeadLink(node, cfg, wire, cluster.address)
        await _Supervisor(node, fleet, cfg, host, plan, listeners).run(stop, head)


class _Supervisor:
    def __init__(
        self, node: Node, fleet: Fleet, cfg: Config, host: Host, plan: Plan, listeners: list[socket.socket]
    ) -> None:
        self._node = node
        self._fleet = fleet
        self._cfg = cfg
        self._host = host
        self._plan = plan
        self._listeners = listeners
        self._address = listeners[0].getsockname()[0] if listeners else "127.0.0.1"
        self._control = ControlServer(node, fleet, cfg, self._address)

    async def run(self, stop: StopRequest, head: Head | None) -> None:
        node, fleet = self._node, self._fleet
        self._start_api_servers()
        control_socket = await self._control.open()
        progress = asyncio.create_task(self._show_progress())
        starting = node.start_task(self._start())
        try:
            await node.until(lambda: self._must_stop(stop, starting, head.task if head else None))
            if fleet.stage == "serving" and not stop.urgent:
                await self._drain(stop)
        finally:
            systemd.notify("STOPPING=1")
            control_socket.close()
            await asyncio.gather(cancel(starting), cancel(progress), self._control.end_operations())
            fleet.enter("draining")
            await asyncio.gather(*(part.stop() for part in fleet.parts))
            if head:
                await head.stop()
            node.log.write("stopped")

    def _start_api_servers(self) -> None:
        if not self._cfg.api_key and not ipaddress.ip_address(self._address).is_loopback:
            self._node.log.write(f"warning: listening on {self._address} without a key; set FD_DP_API_KEY")
        cfg, count = without_engine_settings(self._cfg), len(self._listeners)
        by_rank = tuple(listener.fileno() for listener in self._node.rank_listeners)
        for index, listener in enumerate(self._listeners):
            own_rank = self._plan.ranks[index].rank if self._plan.server_per_rank else None
            orders = ApiServerOrders(
                cfg, self._node.suffix, index, count, listener.fileno(), own_rank, by_rank
            )
            self._fleet.api_servers.append(ApiServer(self._node, orders, listener, self._fleet.set_adapter))
        self._node.changed()

    async def _start(self) -> None:
        node, fleet, cfg = self._node, self._fleet, self._cfg
        release = make_release(cfg, await fetch(node, cfg), self._plan, self._host.free_memory)
        fleet.add(self._plan.ranks, release)
        needed = cfg.min_ready_ranks or len(fleet.ranks)

        def enough() -> bool:
            failed = [group for group in fleet.groups if group.start_failure]
            hopeful = len(fleet.ranks) - sum(len(group.ranks) for group in failed)
            if hopeful < needed and (failure := failed[0].start_failure):
                kind = ConfigError if failure.exit_code == ConfigError.exit_code else StartupError
                raise kind(failure.summary + failure.log_tail)
            return fleet.ready_ranks >= needed and len(fleet.pulses) == len(fleet.followers)

        await node.until(enough)
        if cfg.attach and not cfg.served_model_name:
            fleet.names = next(r.announcement.models for r in fleet.ranks if r.announcement)[:1]
        fleet.enter("serving")
        self._control.operations = Operations(node, fleet, self._host, self._plan, release)
        await node.until(lambda: fleet.acknowledged)
        urls = [base_url(self._address, port) for port in dict.fromkeys(s.port for s in fleet.api_servers)]
        if node.joined:
            node.console.show(f"\nServing {fleet.names[0]} through the head at {cfg.head}\n", 1)
        else:
            node.console.show(banner(fleet.names[0], fleet.ready_ranks, urls, has_key=bool(cfg.api_key)), 1)
        systemd.notify("READY=1", f"STATUS=serving {fleet.names[0]}")

    async def _show_progress(self) -> None:
        """Each rank's own phases appear in its log; this is the overview."""
        fleet, shown = self._fleet, 0
        while fleet.stage == "starting":
            systemd.notify(systemd.extend_timeout(6 * PROGRESS_INTERVAL))
            news = await self._node.until(lambda: fleet.ready_ranks != shown, PROGRESS_INTERVAL)  # noqa: B023
            shown = fleet.ready_ranks
            late = [f"rank {rank.plan.rank}: {rank.phase}" for rank in fleet.ranks if rank.state != "ready"]
            if news or late:
                self._node.log.write("; ".join([f"{shown} of {len(fleet.ranks)} ranks ready", *late[:8]]))

    def _must_stop(self, stop: StopRequest, *tasks: "asyncio.Task[None] | None") -> bool:
        """Raises the reason if it is a failure."""
        if stop.made:
            return True
        fleet = self._fleet
        for task in (*tasks, *(part.task for part in fleet.parts)):
            if task and task.done() and not task.cancelled():
                task.result()
        failures = [group.start_failure if group.state == "failed" else None for group in fleet.groups]
        if failures and all(failures) and failures[0] and not fleet.guests:
            raise StartupError(f"no rank is left: {failures[0].summary}{failures[0].log_tail}")
        return False

    async def _drain(self, stop: StopRequest) -> None:
        fleet, timeout = self._fleet, self._cfg.drain_timeout
        systemd.notify("STOPPING=1", systemd.extend_timeout(timeout + 30))
        self._node.log.write(f"draining for up to {timeout:g} s; signal again to stop now")
        fleet.enter("draining")

        def idle() -> bool:
            return fleet.acknowledged and not any(pulse.open_requests for pulse in fleet.pulses)

        await self._node.until(lambda: stop.urgent or idle(), timeout)
