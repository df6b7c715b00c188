"""Connects the Controller to the real world: processes, sockets, signals and the clock."""

import asyncio
import ipaddress
import os
import secrets
import signal
from collections.abc import Coroutine
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace

from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.errors import StartupError, error_from
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport
from fastdeploy_dp.ipc.counters import open_body_counts, open_counters
from fastdeploy_dp.ipc.messages import Load
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.run_folder import RunFolder, folder_path, sweep_abandoned
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher import events, preflight
from fastdeploy_dp.launcher.actions import BuildRelease, ResizeRelease
from fastdeploy_dp.launcher.admin.server import ControlServer
from fastdeploy_dp.launcher.clock import TICK, RunningClock
from fastdeploy_dp.launcher.cluster.discovery import HeadAddress, find_head, layout_of
from fastdeploy_dp.launcher.cluster.head import reply_to
from fastdeploy_dp.launcher.cluster.sockets import HeadConnection, can_connect, serve_workers
from fastdeploy_dp.launcher.cluster.worker import make_report
from fastdeploy_dp.launcher.controller import Controller
from fastdeploy_dp.launcher.disk_folder import claim_disk_folder
from fastdeploy_dp.launcher.local.processes import Processes
from fastdeploy_dp.launcher.local.run_folder_guard import RunFolderGuard
from fastdeploy_dp.launcher.log_folder import claim_log_folder
from fastdeploy_dp.launcher.progress import ProgressReporter
from fastdeploy_dp.launcher.release import check_engine
from fastdeploy_dp.launcher.release_builder import build_release
from fastdeploy_dp.launcher.state import NodeSpec, initial_states
from fastdeploy_dp.procs.logs import LogWriter
from fastdeploy_dp.procs.orphans import end_marked


def serve(cfg: Config, host: Host, plan: Plan) -> None:
    """Runs in the main thread until a signal stops it. Raises StartupError or ConfigError."""
    if plan.ranks:
        check_engine(cfg, plan)
    cfg, head = find_head(cfg)
    asyncio.run(_serve(cfg, host, plan, head))


async def _serve(cfg: Config, host: Host, plan: Plan, head: HeadAddress | None) -> None:
    stop_signals = _catch_stop_signals()
    with ExitStack() as resources:
        suffix, is_worker = secrets.token_hex(4), head is not None and head.listener is None
        log_dir = claim_log_folder(cfg.log_dir, suffix, resources)
        logs = LogWriter(log_dir)
        resources.callback(logs.flush)
        logs.write("launcher", f"logs are in {log_dir}")
        for folder in sweep_abandoned():
            logs.write("launcher", f"sweeping up {folder} and {end_marked(folder)} of its processes")
        if warning := preflight.raise_file_limit(cfg, plan):
            logs.write("launcher", f"warning: {warning}")
        listeners = preflight.bind_ports(cfg, plan, resources, is_worker=is_worker)

        run_folder = RunFolder(suffix)
        resources.callback(run_folder.release)
        resources.callback(logs.flush)  # `logs -f` stops reading when the run folder goes
        preflight.check_shared_memory(run_folder.path, plan)
        if listeners.api:
            resources.callback(open_counters(suffix, len(listeners.api), MAX_RANKS, create=True).clear)
            if cfg.response_store_bytes and (
                warning := claim_disk_folder(run_folder.path, suffix, resources)
            ):
                logs.write("launcher", f"warning: {warning}")
            resources.callback(open_body_counts(suffix, len(listeners.api), create=True).clear)
        guard = RunFolderGuard(run_folder, lambda text: logs.write("launcher", text))
        resources.callback(guard.close)
        node = NodeSpec(
            name=f"{cfg.advertise_host or host.name}/{suffix}",
            cfg=replace(cfg, log_dir=str(log_dir)),  # an external engine's own logs go there too
            host=host,
            plan=plan,
            layout=layout_of(cfg, plan),
            is_worker=is_worker,
            api_ports=tuple(listener.getsockname()[1] for listener in listeners.api),
        )
        await Supervisor(node, suffix, listeners, logs, guard).run(head, stop_signals)


def _catch_stop_signals() -> "asyncio.Queue[int]":
    caught: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, caught.put_nowait, number)
    return caught


class Supervisor:
    """Feeds events to the controller, and implements the controller's `Effects`."""

    def __init__(
        self,
        node: NodeSpec,
        suffix: str,
        listeners: preflight.Listeners,
        logs: LogWriter,
        guard: RunFolderGuard,
    ) -> None:
        self._node = node
        self._suffix = suffix
        self._listeners = listeners
        self._logs = logs
        self._guard = guard
        self._clock = RunningClock()
        self._has_news = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._processes = processes = Processes(
            node, suffix, listeners, logs, guard, self._post, self._start_task
        )
        self._control = ControlServer(self._describe, lambda *args: self._post(events.CommandReceived(*args)))
        self._progress = ProgressReporter(logs, listeners.host)
        self._controller = Controller(*initial_states(node, self._clock.now()), effects=self)
        # The effects that other objects carry out.
        self.answer = self._control.answer
        self.announce_serving = self._progress.announce_serving
        self.publish = processes.publish
        self.start_ranks = processes.start_ranks
        self.start_api_server = processes.start_api_server
        self.stop_process = processes.stop_process
        self.signal_process = processes.signal_process

    async def run(self, head: HeadAddress | None, stop_signals: "asyncio.Queue[int]") -> None:
        """Returns when all children have ended. Raises the reason if that was a failure."""
        observed, cfg = self._controller.fleet.observed, self._node.cfg
        if not cfg.api_key and not ipaddress.ip_address(self._listeners.host).is_loopback:
            self.log(f"warning: listening on {self._listeners.host} without a key; set FD_DP_API_KEY")
        async with AsyncExitStack() as services:
            services.callback(self._processes.close)
            context = ZmqContext(cfg.cluster_secret) if head else None
            if context:
                services.callback(context.close)
            services.push_async_callback(self._cancel_tasks)
            if self._listeners.probe:
                from fastdeploy_dp.launcher.admin.probes import answering_probes  # few launchers need aiohttp

                probes = answering_probes(lambda: self._controller.fleet, self._listeners.probe)
                await services.enter_async_context(probes)
            control_socket = await self._control.open(folder_path(self._suffix))
            services.callback(control_socket.close)
            self._start_task(self._forward_signals(stop_signals))
            self._start_task(self._repeat_membership())
            self._start_task(self._guard.run())
            contact = self._join_cluster(context, head) if context and head else None

            await self._reconcile_until("stopping", "stopped")
            control_socket.close()
            if contact and self._node.is_worker:
                contact.cancel()  # it says goodbye at once, so that the head moves our requests
            await self._reconcile_until("stopped")
        self.log("stopped")
        if observed.failure:
            raise error_from(observed.failure.exit_code, observed.failure.message, StartupError)

    async def _reconcile_until(self, *stages: str) -> None:
        """The launcher's main loop. It runs after each event that matters, and every TICK for deadlines."""
        while True:
            self._has_news.clear()
            for task in [task for task in self._tasks if task.done()]:
                self._tasks.remove(task)
                if not task.cancelled():
                    task.result()
            now = self._clock.now()
            self._controller.settle(now)
            self._progress.follow(self._controller.fleet, now)
            if self._controller.fleet.observed.stage in stages:
                return
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), TICK)

    def _post(self, event: events.LauncherEvent) -> None:
        if self._controller.handle(event, self._clock.now()):
            self._has_news.set()

    def _start_task(self, work: Coroutine[object, object, None]) -> "asyncio.Task[None]":
        """If the task fails, the main loop raises its error."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        return task

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    # Sources of events.

    async def _forward_signals(self, stop_signals: "asyncio.Queue[int]") -> None:
        """SIGTERM asks for a drain. Ctrl-C, a closed terminal or a second SIGTERM asks to stop now."""
        while True:
            self._post(events.StopSignalled(urgent=await stop_signals.get() != signal.SIGTERM))

    def _join_cluster(self, context: ZmqContext, head: HeadAddress) -> "asyncio.Task[None]":
        cfg, controller = self._node.cfg, self._controller
        if head.listener is None:
            connection = HeadConnection(
                context,
                head.address,
                cfg,
                lambda: make_report(controller.fleet),
                lambda reply: self._post(events.HeadReplied(reply)),
            )
            return self._start_task(connection.run())

        def on_report(report: WorkerReport) -> HeadReply | control.Failed:
            self._post(events.WorkerReported(report))
            return reply_to(controller.fleet, report)

        self.log(f"this launcher is the head; others join it at {head.address.removeprefix('tcp://')}")
        if cfg.nnodes > 1 and ipaddress.ip_address(head.listener.getsockname()[0]).is_loopback:
            self.log("warning: no other host can reach that; give this one's address as --advertise-host")
        return self._start_task(serve_workers(context, head.address, head.listener, on_report))

    async def _repeat_membership(self) -> None:
        while True:
            await asyncio.sleep(control.membership_interval(self._node.cfg.stall_timeout))
            self._processes.repeat_membership()

    def _describe(self) -> control.Description:
        fleet, cfg = self._controller.fleet, self._node.cfg
        processes = {plan.rank: fleet.observed.ranks[plan.local_rank].process for plan in fleet.own_plans}
        return control.Description(
            pid=os.getpid(),
            host=self._listeners.host,
            ports=list(dict.fromkeys(self._node.api_ports)),
            rank_ports=[listener.getsockname()[1] for listener in self._listeners.by_rank],
            log_dir=str(cfg.log_dir),
            stall_timeout=cfg.stall_timeout,
            startup_timeout=cfg.startup_timeout,
            membership=fleet.next_membership(),
            loads={
                rank: process.rank_heartbeat.load if process else Load()
                for rank, process in processes.items()
            },
            protocol=PROTOCOL_VERSION,
        )

    # The remaining effects.

    def log(self, text: str) -> None:
        self._logs.write("launcher", text)

    def build_release(self, request: BuildRelease | ResizeRelease) -> None:
        async def build() -> None:
            result = await build_release(request, self._node, self._processes, self.log)
            self._post(events.ReleaseBuilt(request.build_id, result))

        self._start_task(build())

    def probe_address(self, worker: str, address: str) -> None:
        async def probe() -> None:
            self._post(events.AddressProbed(worker, address, await can_connect(address)))

        self._start_task(probe())
