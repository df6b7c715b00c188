"""A deployment's life: check, start, serve, drain, stop."""

import asyncio
import ipaddress
import secrets
import socket
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace

from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec, without_engine_settings
from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.errors import ConfigError, StartupError, UserError
from fastdeploy_dp.ipc.addresses import base_url
from fastdeploy_dp.ipc.counters import open_counters
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.run_folder import RunFolder, sweep_abandoned
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher import preflight, systemd
from fastdeploy_dp.launcher.api_server import ApiServer
from fastdeploy_dp.launcher.banner import banner
from fastdeploy_dp.launcher.cluster import Cluster, find_place, layout_of
from fastdeploy_dp.launcher.control_server import ControlServer
from fastdeploy_dp.launcher.errands import Errands
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.head import Head
from fastdeploy_dp.launcher.head_link import HeadLink
from fastdeploy_dp.launcher.log_folder import claim_log_folder
from fastdeploy_dp.launcher.node import Node, cancel
from fastdeploy_dp.launcher.operations import Operations
from fastdeploy_dp.launcher.quorum import has_quorum
from fastdeploy_dp.launcher.release import Release, check_engine, fetch, make_release
from fastdeploy_dp.launcher.stop_request import StopRequest
from fastdeploy_dp.procs.logs import LogWriter
from fastdeploy_dp.procs.orphans import end_marked

PROGRESS_INTERVAL = 5.0


def serve(cfg: Config, host: Host, plan: Plan) -> None:
    """Runs in the main thread until a signal stops it. Raises StartupError or ConfigError."""
    if plan.ranks:
        check_engine(cfg, plan)
    cfg, cluster = find_place(cfg)
    asyncio.run(_serve(cfg, host, plan, cluster))


async def _serve(cfg: Config, host: Host, plan: Plan, cluster: Cluster | None) -> None:
    with ExitStack() as resources:
        joined = cluster is not None and cluster.listener is None
        suffix = secrets.token_hex(4)
        log_dir = claim_log_folder(cfg.log_dir, suffix, resources)
        node = Node(suffix, log_dir, LogWriter(log_dir), joined=joined)
        resources.callback(node.console.flush)
        stop = StopRequest(node)
        node.log.write(f"logs are in {node.log_dir}")
        for folder in sweep_abandoned():
            node.log.write(f"sweeping up {folder} and {end_marked(folder)} of its processes")
        if warning := preflight.raise_file_limit(cfg, plan):
            node.log.write(f"warning: {warning}")
        node.rank_listeners = preflight.bind_rank_ports(cfg, resources)
        listeners = preflight.bind_ports(cfg, plan, resources, joined=joined)
        probe_listener = preflight.bind_probe_port(cfg, resources)

        run_folder = RunFolder(suffix)
        resources.callback(run_folder.release)
        resources.callback(node.console.flush)
        preflight.check_shared_memory(run_folder.path, plan)
        if listeners:
            resources.callback(open_counters(suffix, len(listeners), MAX_RANKS, create=True).clear)
        fleet = Fleet(node, cfg, layout_of(cfg, plan), len(plan.ranks))
        resources.callback(fleet.ready_signal.clear)
        # Ranks are told the real folder, since an external engine's own logs go there too.
        supervisor = _Supervisor(node, fleet, replace(cfg, log_dir=str(node.log_dir)), host, plan, listeners)
        async with AsyncExitStack() as services:
            if probe_listener:
                from fastdeploy_dp.launcher.probes import answering_probes  # few launchers need aiohttp

                await services.enter_async_context(answering_probes(fleet, probe_listener))
            await supervisor.run(stop, supervisor.take_place(cluster, resources) if cluster else None)


def _attached_names(fleet: Fleet) -> list[str]:
    announcements = (member.announcement for member in fleet.members if member.announcement)
    names = sorted({name for announcement in announcements for name in announcement.models[:1]})
    if len(names) > 1:
        raise ConfigError(
            f"the attached servers serve different models ({', '.join(names)}); "
            "if they are the same, name it in --served-model-name"
        )
    return names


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

    def take_place(self, cluster: Cluster, resources: ExitStack) -> Head | HeadLink:
        node, fleet, cfg = self._node, self._fleet, self._cfg
        wire = ZmqContext(cfg.cluster_secret)
        resources.callback(wire.close)
        if cluster.listener is None:
            return HeadLink(node, fleet, cfg, wire, cluster.address, Errands(self._control.run))
        node.log.write(
            f"this launcher is the head; others join it at {cluster.address.removeprefix('tcp://')}"
        )
        if cfg.nnodes > 1 and ipaddress.ip_address(cluster.listener.getsockname()[0]).is_loopback:
            node.log.write(
                "warning: no other host can reach that; give this one's address as --advertise-host"
            )
        return Head(node, fleet, wire, cluster.address, resources.enter_context(cluster.listener))

    async def run(self, stop: StopRequest, contact: Head | HeadLink | None) -> None:
        node, fleet, failure = self._node, self._fleet, ""
        self._start_api_servers()
        control_socket = await self._control.open()
        progress = asyncio.create_task(self._show_progress())
        starting = node.start_task(self._start())
        try:
            await node.until(lambda: self._must_stop(stop, starting, contact.task if contact else None))
            if fleet.stage == "serving" and not stop.urgent:
                await self._drain(stop)
        except UserError as error:
            failure = str(error).partition("\n")[0]
            raise
        finally:
            systemd.notify("STOPPING=1")
            control_socket.close()
            await asyncio.gather(cancel(starting), cancel(progress), self._control.end_operations())
            fleet.enter("draining")
            if isinstance(contact, HeadLink):
                await contact.stop(failure)  # first, so that requests move at once
            await asyncio.gather(*(child.stop() for child in fleet.children))
            if isinstance(contact, Head):
                await contact.stop()
            node.log.write("stopped")

    def _start_api_servers(self) -> None:
        if not self._cfg.api_key and not ipaddress.ip_address(self._address).is_loopback:
            self._node.log.write(f"warning: listening on {self._address} without a key; set FD_DP_API_KEY")
        cfg, count = without_engine_settings(self._cfg), len(self._listeners)
        by_rank = tuple(listener.fileno() for listener in self._node.rank_listeners)
        for index, listener in enumerate(self._listeners):
            own_rank = self._plan.ranks[index].rank if self._plan.server_per_rank else None
            orders = ApiServerLaunchSpec(
                PROTOCOL_VERSION, cfg, self._node.suffix, index, count, listener.fileno(), own_rank, by_rank
            )
            self._fleet.api_servers.append(ApiServer(self._node, orders, listener, self._fleet.set_adapter))
        self._node.changed()

    async def _start(self) -> None:
        node, fleet, cfg = self._node, self._fleet, self._cfg
        folder = await fetch(node, cfg)
        if self._plan.ranks:
            # In a thread: on a slow disk it takes longer than other launchers wait for a sign of life.
            release = await asyncio.to_thread(make_release, cfg, folder, self._plan, self._host.free_memory)
            fleet.add(self._plan.ranks, release)
        else:
            release, fleet.folder_without_ranks = Release(cfg, cfg, folder, ""), str(folder)
        await node.until(lambda: has_quorum(cfg, fleet, joined=node.joined) and fleet.is_heard)
        if cfg.attach and not cfg.served_model_name:
            fleet.names = _attached_names(fleet) or fleet.names
        fleet.enter("serving")
        self._control.operations = Operations(node, fleet, self._host, self._plan, release)
        await node.until(lambda: fleet.acknowledged)
        urls = [base_url(self._address, port) for port in dict.fromkeys(s.port for s in fleet.api_servers)]
        if node.joined:
            node.console.print(f"\nServing {fleet.names[0]} through the head at {cfg.head}\n")
        else:
            node.console.print(banner(fleet.names[0], fleet.ready_ranks, urls, has_key=bool(cfg.api_key)))
        systemd.notify("READY=1", f"STATUS=serving {fleet.names[0]}")

    async def _show_progress(self) -> None:
        """Each rank's own phases appear in its log; this is the overview."""
        fleet, shown = self._fleet, 0
        while fleet.stage == "starting":
            systemd.notify(systemd.extend_timeout(6 * PROGRESS_INTERVAL))
            news = await self._node.until(lambda: fleet.ready_ranks != shown, PROGRESS_INTERVAL)  # noqa: B023
            shown = fleet.ready_ranks
            members, phases = fleet.members, {rank.plan.rank: rank.phase for rank in fleet.ranks}
            late = [
                f"rank {member.rank}: {phases.get(member.rank) or member.last_error or member.state}"
                for member in members
                if member.state != "ready"
            ]
            if news or late:
                self._node.log.write("; ".join([f"{shown} of {len(members)} ranks ready", *late[:8]]))

    def _must_stop(self, stop: StopRequest, *tasks: "asyncio.Task[None] | None") -> bool:
        """Raises the reason if it is a failure."""
        if stop.made:
            return True
        fleet = self._fleet
        for task in (*tasks, *(child.task for child in fleet.children)):
            if task and task.done() and not task.cancelled():
                task.result()
        failures = [group.start_failure if group.state == "failed" else None for group in fleet.groups]
        if failures and all(failures) and failures[0] and not fleet.roster.guests:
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
