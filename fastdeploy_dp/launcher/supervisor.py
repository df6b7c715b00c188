"""Connects `step` to the real world: it turns what happens into events, and carries out the effects."""

import asyncio
import ipaddress
import os
import signal
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress

from fastdeploy_dp.config.launch_spec import ApiSettings, without_engine_settings
from fastdeploy_dp.errors import StartupError, error_from
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport
from fastdeploy_dp.ipc.response_store import serve_store
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher import events
from fastdeploy_dp.launcher.cluster.discovery import HeadAddress
from fastdeploy_dp.launcher.cluster.head import reply_to
from fastdeploy_dp.launcher.cluster.sockets import HeadConnection, can_connect, serve_workers
from fastdeploy_dp.launcher.cluster.worker import make_report
from fastdeploy_dp.launcher.control_socket import ControlServer, Request, call_engines, describe
from fastdeploy_dp.launcher.controller import Controller
from fastdeploy_dp.launcher.holdings import Holdings
from fastdeploy_dp.launcher.processes import Processes
from fastdeploy_dp.launcher.progress import ProgressReporter
from fastdeploy_dp.launcher.release import build_release
from fastdeploy_dp.launcher.reload import read_files
from fastdeploy_dp.launcher.saved_spec import SavedSpec
from fastdeploy_dp.launcher.state import State
from fastdeploy_dp.launcher.step import step
from fastdeploy_dp.launcher.upgrade.handover import STOP_SIGNALS, Handover
from fastdeploy_dp.launcher.upgrade.upgrader import Upgrader
from fastdeploy_dp.procs.package_files import PackageFiles

TICK = 0.25  # the rules run at least this often, for their deadlines


class RunningClock:
    """Stands still while the launcher does: a gap between two readings counts as two ticks at most.

    After Ctrl-Z or a paused machine, the children's heartbeats are only unread. With the system's clock,
    the launcher would wake up and take every child for frozen.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic, seconds: float = 0.0) -> None:
        self._monotonic = monotonic
        self._last_reading = monotonic()
        self._seconds = seconds

    def now(self) -> float:
        reading = self._monotonic()
        self._seconds += min(reading - self._last_reading, 2 * TICK)
        self._last_reading = reading
        return self._seconds


def catch_stop_signals() -> "asyncio.Queue[int]":
    caught: asyncio.Queue[int] = asyncio.Queue()
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, caught.put_nowait, number)
    return caught


class Supervisor:
    """`code` is the running version's. With a `handover`, it goes on from where its predecessor was."""

    def __init__(
        self, holdings: Holdings, state: State, code: PackageFiles, handover: Handover | None = None
    ) -> None:
        self._state = state
        self._holdings = holdings
        self._listeners = holdings.listeners
        self._clock = RunningClock(seconds=handover.now if handover else 0.0)
        self._has_news = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._api_settings: dict[int, ApiSettings] = {}  # only the latest, by its version
        inherited = handover.processes if handover else None
        self._processes = Processes(
            state.node, bool(state.cfg.head), holdings, self.post, self._start_task, inherited
        )
        self._control = ControlServer(self._submit)
        self._reading = asyncio.Lock()
        self._progress = ProgressReporter(holdings.logs, self._listeners.host, state.stage)
        self._controller = c = Controller(state)
        self._upgrader = Upgrader(c, self._clock.now, holdings, self._processes, self._report, code, handover)
        folder = holdings.disk_folder
        is_kept = folder and not folder.is_temporary and state.loaded  # or else a program owns the settings
        self._saved_spec = SavedSpec(folder.path, self.log) if folder and is_kept else None
        if self._saved_spec and not handover:
            self._saved_spec.restore(state)

    async def run(self, stop_signals: "asyncio.Queue[int]") -> None:
        """Returns when all children have ended. Raises the reason if that was a failure."""
        state, holdings = self._state, self._holdings
        async with AsyncExitStack() as services:
            self._zmq = ZmqContext(state.cfg.cluster_secret)
            services.callback(self._zmq.close)
            services.push_async_callback(self._cancel_tasks)
            if self._listeners.probe:
                from fastdeploy_dp.launcher.probes import answering_probes  # few launchers need aiohttp

                probes = answering_probes(lambda: self._controller.fleet, self._listeners.probe)
                await services.enter_async_context(probes)
            if self._listeners.store and state.node.store_address and holdings.disk_folder:
                serve_store(
                    self._zmq, state.node.store_address, self._listeners.store, holdings.disk_folder.path
                )
            control_socket = await self._control.open(holdings.control)
            services.callback(control_socket.close)
            self._start_task(self._forward_signals(stop_signals))
            self._start_task(self._repeat_membership())
            self._start_task(holdings.guard.run())
            contact = self._join_cluster(holdings.head) if holdings.head else None

            await self._tick_until("stopping", "stopped")
            control_socket.close()
            if contact and state.node.is_worker:
                contact.cancel()  # it says goodbye at once, so that the head moves our requests
            await self._tick_until("stopped")
        self.log("stopped")
        if state.failure:
            raise error_from(state.failure.exit_code, state.failure.message, StartupError)

    async def _tick_until(self, *stages: str) -> None:
        """The launcher's main loop. It runs after each event that matters, and every TICK."""
        while True:
            self._has_news.clear()
            for task in [task for task in self._tasks if task.done()]:
                self._tasks.remove(task)
                if not task.cancelled():
                    task.result()
            self.post(events.Tick(time.time()))
            self._processes.send_expert_peers(self._controller.fleet.expert_peers)
            self._progress.follow(self._controller.fleet, self._controller.now)
            if self._state.stage in stages:
                return
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), TICK)

    def post(self, event: events.Event) -> None:
        effects = step(self._controller, event, self._clock.now())
        if effects and self._saved_spec:  # before an operator hears that it is done
            self._saved_spec.save(self._state)
        for effect in effects:
            self._carry_out(effect)
        if self._controller.has_news:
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
        while True:
            self.post(events.StopSignalled(await stop_signals.get()))

    def _join_cluster(self, head: HeadAddress) -> "asyncio.Task[None]":
        cfg, controller = self._state.cfg, self._controller
        if head.listener is None:
            connection = HeadConnection(
                self._zmq,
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
        return self._start_task(serve_workers(self._zmq, head.address, head.listener, on_report))

    async def _repeat_membership(self) -> None:
        while True:
            await asyncio.sleep(control.membership_interval(self._state.cfg.stall_timeout))
            self._processes.repeat_membership()

    async def _submit(self, command_id: str, command: Request) -> None:
        state, answer = self._state, self._control.answer
        if isinstance(command, control.Describe):
            answer(command_id, describe(self._controller.fleet, self._listeners, os.getpid()))
        elif isinstance(command, control.CallEngines):
            self.log(f"an operator calls {command.method} {command.path.partition('?')[0]}")
            answer(command_id, await call_engines(self._zmq, lambda: self._controller.fleet, command))
        elif isinstance(command, control.Reload | control.RollingRestart):
            async with self._reading:  # or an older reading could be applied after a newer one
                files = await asyncio.to_thread(read_files, state.cfg, state.node.host, state.loaded)
                self.post(events.CommandReceived(command_id, command, files))
        else:
            self.post(events.CommandReceived(command_id, command))

    # Effects.

    def _carry_out(self, effect: events.Effect) -> None:
        match effect:
            case events.Log():
                self.log(effect.text)
            case events.Answer():
                self._control.answer(effect.command_id, effect.reply)
            case events.Publish():
                self._publish(effect.membership)
            case events.AnnounceServing():
                self._progress.announce_serving(self._controller.fleet)
            case events.StartRanks():
                self._processes.start_ranks(effect.plans, effect.release, effect.incarnations)
            case events.StartApiServer():
                self._processes.start_api_server(effect.index, effect.row)
            case events.StopProcess():
                self._processes.stop_process(effect.key, gracefully=effect.gracefully)
            case events.SignalProcess():
                self._processes.signal_process(effect.key, effect.signal)
            case events.BuildRelease():
                self._start_task(self._build(effect))
            case events.ProbeAddress():
                self._start_task(self._probe(effect))
            case events.HandOver():
                self._start_task(self._hand_over(effect))

    def log(self, text: str) -> None:
        self._holdings.logs.write("launcher", text)

    def _report(self, text: str) -> None:
        for command_id in self._controller.commands:
            self._control.answer(command_id, control.Progress(text))

    def _publish(self, membership: control.Membership) -> None:
        state, version = self._state, membership.settings_version
        if version not in self._api_settings:
            models = {key: without_engine_settings(model.cfg) for key, model in state.models.items()}
            self._api_settings = {
                version: ApiSettings(without_engine_settings(state.cfg), models, state.credentials)
            }
            self._holdings.logs.log_format = state.cfg.log_format
        self._processes.publish(self._api_settings[version], membership)

    async def _build(self, effect: events.BuildRelease) -> None:
        def on_progress(text: str) -> None:
            self.log(text)
            self.post(events.BuildProgressed(effect.model, effect.release_id, text))

        result = await build_release(effect.work, self._processes.run_to_end, self.log, on_progress)
        self.post(events.BuildEnded(effect.model, effect.release_id, result))

    async def _probe(self, effect: events.ProbeAddress) -> None:
        self.post(events.AddressProbed(effect.worker, effect.address, await can_connect(effect.address)))

    async def _hand_over(self, effect: events.HandOver) -> None:
        self.post(events.HandOverEnded(self._state.version, await self._upgrader.hand_over(back=effect.back)))
