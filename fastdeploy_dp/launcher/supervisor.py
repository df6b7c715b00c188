"""Connects the Controller to the real world: processes, sockets, signals and the clock."""

import asyncio
import ipaddress
import os
import signal
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress

from fastdeploy_dp.config.launch_spec import ApiSettings, without_engine_settings
from fastdeploy_dp.errors import StartupError, error_from
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport
from fastdeploy_dp.ipc.messages import Load
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.response_store import serve_store
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher import events
from fastdeploy_dp.launcher.actions import BuildRelease, ResizeRelease
from fastdeploy_dp.launcher.admin.engine_calls import call_engines
from fastdeploy_dp.launcher.admin.reading import read_again
from fastdeploy_dp.launcher.admin.server import ControlServer
from fastdeploy_dp.launcher.clock import TICK, RunningClock
from fastdeploy_dp.launcher.cluster.discovery import HeadAddress
from fastdeploy_dp.launcher.cluster.head import reply_to
from fastdeploy_dp.launcher.cluster.sockets import HeadConnection, can_connect, serve_workers
from fastdeploy_dp.launcher.cluster.worker import make_report
from fastdeploy_dp.launcher.controller import Controller
from fastdeploy_dp.launcher.holdings import Holdings
from fastdeploy_dp.launcher.local.processes import Processes
from fastdeploy_dp.launcher.progress import ProgressReporter
from fastdeploy_dp.launcher.release_builder import build_release
from fastdeploy_dp.launcher.state import Desired, Observed
from fastdeploy_dp.launcher.upgrade.handover import STOP_SIGNALS, Handover
from fastdeploy_dp.launcher.upgrade.upgrader import Upgrader
from fastdeploy_dp.procs.package_files import PackageFiles


def catch_stop_signals() -> "asyncio.Queue[int]":
    caught: asyncio.Queue[int] = asyncio.Queue()
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, caught.put_nowait, number)
    return caught


class Supervisor:
    """Feeds events to the controller, and implements the controller's `Effects`.

    `code` is the running version's. With a `handover`, it goes on from where the launcher before it was.
    """

    def __init__(
        self,
        holdings: Holdings,
        desired: Desired,
        observed: Observed,
        code: PackageFiles,
        handover: Handover | None = None,
    ) -> None:
        self._node = node = desired.node
        self._holdings = holdings
        self._listeners = holdings.listeners
        self._clock = RunningClock(seconds=handover.now if handover else 0.0)
        self._has_news = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._api_settings: dict[int, ApiSettings] = {}  # only the latest, by its version
        self._processes = processes = Processes(
            node, holdings, self.post, self._start_task, handover.processes if handover else None
        )
        self.control = ControlServer(self._submit)
        self._progress = ProgressReporter(holdings.logs, self._listeners.host, observed.stage)
        self._controller = controller = Controller(desired, observed, effects=self)
        self._upgrader = Upgrader(
            lambda: controller.fleet, self._clock, holdings, processes, self.control, code, handover
        )
        # The effects that other objects carry out.
        self.answer = self.control.answer
        self.announce_serving = self._progress.announce_serving
        self.start_ranks = processes.start_ranks
        self.start_api_server = processes.start_api_server
        self.stop_process = processes.stop_process
        self.signal_process = processes.signal_process

    async def run(self, stop_signals: "asyncio.Queue[int]") -> None:
        """Returns when all children have ended. Raises the reason if that was a failure."""
        observed, node, holdings = self._controller.fleet.observed, self._node, self._holdings
        async with AsyncExitStack() as services:
            self._zmq = ZmqContext(node.cfg.cluster_secret)
            services.callback(self._zmq.close)
            services.push_async_callback(self._cancel_tasks)
            if self._listeners.probe:
                from fastdeploy_dp.launcher.admin.probes import answering_probes  # few launchers need aiohttp

                probes = answering_probes(lambda: self._controller.fleet, self._listeners.probe)
                await services.enter_async_context(probes)
            if self._listeners.store and node.store_address and holdings.disk_folder:
                serve_store(self._zmq, node.store_address, self._listeners.store, holdings.disk_folder.path)
            control_socket = await self.control.open(holdings.control)
            services.callback(control_socket.close)
            self._start_task(self._forward_signals(stop_signals))
            self._start_task(self._repeat_membership())
            self._start_task(holdings.guard.run())
            contact = self._join_cluster(self._zmq, holdings.head) if holdings.head else None

            await self._reconcile_until("stopping", "stopped")
            control_socket.close()
            if contact and node.is_worker:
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
            self._processes.send_expert_peers(self._controller.fleet.expert_peers)
            self._progress.follow(self._controller.fleet, now)
            if self._controller.fleet.observed.stage in stages:
                return
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), TICK)

    def post(self, event: events.LauncherEvent) -> None:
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
            self.post(events.StopSignalled(urgent=await stop_signals.get() != signal.SIGTERM))

    def _join_cluster(self, context: ZmqContext, head: HeadAddress) -> "asyncio.Task[None]":
        cfg, controller = self._node.cfg, self._controller
        if head.listener is None:
            connection = HeadConnection(
                context,
                head.address,
                cfg,
                lambda: make_report(controller.fleet),
                lambda reply: self.post(events.HeadReplied(reply)),
            )
            return self._start_task(connection.run())

        def on_report(report: WorkerReport) -> HeadReply | control.Failed:
            self.post(events.WorkerReported(report))
            return reply_to(controller.fleet, report)

        self.log(f"this launcher is the head; others join it at {head.address.removeprefix('tcp://')}")
        if cfg.nnodes > 1 and ipaddress.ip_address(head.listener.getsockname()[0]).is_loopback:
            self.log("warning: no other host can reach that; give this one's address as --advertise-host")
        return self._start_task(serve_workers(context, head.address, head.listener, on_report))

    async def _repeat_membership(self) -> None:
        while True:
            await asyncio.sleep(control.membership_interval(self._controller.fleet.cfg.stall_timeout))
            self._processes.repeat_membership()

    def _submit(
        self, command_id: str, command: control.Command | control.Describe | control.CallEngines
    ) -> None:
        async def call(command: control.CallEngines) -> None:
            self.log(f"an operator calls {command.method} {command.path.partition('?')[0]}")
            self.answer(command_id, await call_engines(self._zmq, lambda: self._controller.fleet, command))

        async def post_with_reading(command: control.Command) -> None:
            reading = await asyncio.to_thread(read_again, desired.node, desired.loaded)
            self.post(events.CommandReceived(command_id, command, reading))

        desired = self._controller.fleet.desired
        if isinstance(command, control.Describe):
            self.answer(command_id, self._describe())
        elif isinstance(command, control.CallEngines):
            self._start_task(call(command))
        elif isinstance(command, control.Reload | control.RollingRestart):
            self._start_task(post_with_reading(command))
        else:
            self.post(events.CommandReceived(command_id, command))

    def _describe(self) -> control.Description:
        fleet, cfg = self._controller.fleet, self._controller.fleet.cfg
        processes = {plan.rank: fleet.observed.ranks[plan.local_rank].process for plan in fleet.own_plans}
        return control.Description(
            pid=os.getpid(),
            host=self._listeners.host,
            ports=list(dict.fromkeys(self._node.api_ports)),
            rank_ports=[listener.getsockname()[1] for listener in self._listeners.by_rank],
            log_dir=str(cfg.log_dir),
            stall_timeout=fleet.desired.model.cfg.stall_timeout,
            startup_timeout=cfg.startup_timeout,
            membership=fleet.next_membership(),
            loads={
                rank: process.rank_heartbeat.load if process else Load()
                for rank, process in processes.items()
            },
            protocol=PROTOCOL_VERSION,
            fingerprint=fleet.desired.credentials.fingerprint,
            cluster_numbers=fleet.view.rank_numbers if fleet.view else {},
            is_worker=self._node.is_worker,
        )

    # The remaining effects.

    def log(self, text: str) -> None:
        self._holdings.logs.write("launcher", text)

    def publish(self, membership: control.Membership) -> None:
        desired, version = self._controller.fleet.desired, membership.settings_version
        if version not in self._api_settings:
            models = {key: without_engine_settings(model.cfg) for key, model in desired.models.items()}
            cfg = without_engine_settings(desired.node.cfg)
            self._api_settings = {version: ApiSettings(cfg, models, desired.credentials)}
            self._holdings.logs.log_format = cfg.log_format
        self._processes.publish(self._api_settings[version], membership)

    def hand_over(self, command_id: str, *, back: bool) -> None:
        async def hand_over() -> None:
            self.post(events.HandOverEnded(await self._upgrader.hand_over(command_id, back=back)))

        self._start_task(hand_over())

    def build_release(self, request: BuildRelease | ResizeRelease) -> None:
        def on_progress(text: str) -> None:
            self.log(text)
            self.post(events.FetchProgressed(request.build_id, text))

        async def build() -> None:
            result = await build_release(request, self._node, self._processes, self.log, on_progress)
            self.post(events.ReleaseBuilt(request.build_id, result))

        self._start_task(build())

    def probe_address(self, worker: str, address: str) -> None:
        async def probe() -> None:
            self.post(events.AddressProbed(worker, address, await can_connect(address)))

        self._start_task(probe())
