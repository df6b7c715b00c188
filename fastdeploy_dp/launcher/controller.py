"""The controller's main loop. It turns what happens into events for `step`, and carries out the effects."""

import asyncio
import ipaddress
import os
import shutil
import socket
import time
from collections.abc import Callable, Coroutine
from pathlib import Path

import msgspec

from fastdeploy_dp.config.launch_spec import ApiSettings, without_engine_settings
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.response_store import serve_store
from fastdeploy_dp.ipc.run_folder import folder_path
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.ipc.weights import HasWeights
from fastdeploy_dp.launcher import events
from fastdeploy_dp.launcher import parent_link as link
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.control_socket import (
    ControlServer,
    Request,
    ask_rank,
    call_engines,
    call_ranks,
    describe,
)
from fastdeploy_dp.launcher.head import reply_to
from fastdeploy_dp.launcher.network import HeadConnection, can_connect, serve_workers
from fastdeploy_dp.launcher.processes import Processes
from fastdeploy_dp.launcher.release import build_release
from fastdeploy_dp.launcher.reload import read_files
from fastdeploy_dp.launcher.saved_spec import SavedSpec
from fastdeploy_dp.launcher.state import Checkpoint
from fastdeploy_dp.launcher.step import step
from fastdeploy_dp.launcher.updates import route_kind
from fastdeploy_dp.launcher.worker import make_report

TICK = link.PING_INTERVAL  # the rules run at least this often, for their deadlines
UPGRADE_CHECK_TIMEOUT = 80.0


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


async def run_controller(stream: socket.socket, descriptor_socket: socket.socket) -> None:
    """Any error ends this process, and the parent then starts another."""
    reader, writer = await asyncio.open_unix_connection(sock=stream)
    welcome = await link.read_message(reader, msgspec.msgpack.Decoder(link.Welcome))
    await Controller(welcome, link.ParentLink(writer, descriptor_socket)).run(reader)


class Controller:
    def __init__(self, welcome: link.Welcome, parent: link.ParentLink) -> None:
        checkpoint = msgspec.json.decode(welcome.checkpoint, type=Checkpoint)
        self._welcome, self._parent = welcome, parent
        self._state, self._resources = state, resources = checkpoint.state, checkpoint.resources
        self._context = Context(state)
        self._clock, self._now = RunningClock(seconds=checkpoint.now), checkpoint.now
        self._seen = 0  # the number of the parent's latest notice
        self._needs_tick = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._api_settings: dict[int, ApiSettings] = {}  # only the latest, by its version
        self._reading = asyncio.Lock()
        self._zmq = ZmqContext(state.cfg.cluster_secret)
        self._processes = Processes(state, resources, parent, self._post, self._start_task)
        self._control = ControlServer(self._submit)
        folder = resources.state_folder
        self._saved_spec = SavedSpec(Path(folder), parent.log) if folder and resources.saves_spec else None
        self._snapshots = Path(folder or folder_path(resources.suffix), "weights")
        self._kept_snapshots: set[str] | None = None

    async def run(self, reader: asyncio.StreamReader) -> None:
        state, resources, welcome = self._state, self._resources, self._welcome
        if state.sent:
            self._publish(state.sent)
        for number, notice in welcome.missed:
            self._on_notice(number, notice)
        self._post(events.ControllerStarted(os.getpid(), welcome.version, welcome.problem))
        self._processes.adopt(welcome.children)
        self._post(events.Tick(time.time()))

        if resources.probe:
            from fastdeploy_dp.launcher.probes import answer_probes  # few launchers need aiohttp

            self._start_task(
                answer_probes(lambda: self._context.fleet, socket.socket(fileno=resources.probe))
            )
        if resources.store and state.node.store_address and resources.state_folder:
            store = socket.socket(fileno=resources.store)
            serve_store(self._zmq, state.node.store_address, store, Path(resources.state_folder))
        await self._control.open(socket.socket(fileno=resources.control))
        self._start_task(self._follow_parent(reader))
        self._start_task(self._repeat_membership())
        contact = self._join_cluster(resources.head_address) if resources.head_address else None

        await self._tick_until("stopping", "stopped")
        if contact and state.node.is_worker:
            contact.cancel()  # it says goodbye at once, so that the head moves our requests
        await self._tick_until("stopped")
        if not (self._saved_spec and state.keeps_spec):
            shutil.rmtree(self._snapshots, ignore_errors=True)
        self._parent.send(link.Exit(state.failure))
        await asyncio.Future()  # the parent ends this process

    async def _tick_until(self, *stages: str) -> None:
        """It ticks after each event that matters, and at each of the parent's pings."""
        while self._state.stage not in stages:
            await self._needs_tick.wait()
            self._needs_tick.clear()
            for task in [task for task in self._tasks if task.done()]:
                self._tasks.remove(task)
                if not task.cancelled():
                    task.result()
            self._post(events.Tick(time.time()))
            self._processes.send_expert_peers(self._context.fleet.expert_peers)
            self._processes.free_unused_kv(self._now)
            self._parent.send()
            self._remove_unused_snapshots()

    def _remove_unused_snapshots(self) -> None:
        """A rollback needs the one before the current one."""
        models = self._state.models.values()
        changes = [spec.changes for model in models for spec in model.rollout.releases]
        changes += (release.changes for model in models for release in model.releases.values())
        changes += filter(None, (model.rollout.undo for model in models))
        kept = {each.update.id for each in changes if each.update}
        is_known = not self._state.head or self._state.head.rollout
        if kept != self._kept_snapshots and is_known and not any(model.builds for model in models):
            self._kept_snapshots = kept
            for folder in (each for each in self._snapshots.glob("*") if each.name not in kept):
                self._start_task(asyncio.to_thread(shutil.rmtree, folder, True))

    def _post(self, event: events.Event) -> None:
        effects = step(self._context, event, self._now)
        if effects or isinstance(event, events.CommandReceived):
            state = self._state
            if self._saved_spec:
                self._saved_spec.save(state)
            with self._parent.together():
                is_upgrading = bool(state.upgrade and not state.upgrade.outcome)
                self._parent.send(
                    link.Save(self._checkpoint(), self._seen, state.has_announced, is_upgrading)
                )
                for effect in effects:
                    self._carry_out(effect)
        for effect in effects:  # last, so that no operator hears of a change that a crash could undo
            if isinstance(effect, events.Answer):
                self._control.answer(effect.command_id, effect.reply)
        if self._context.is_dirty:
            self._needs_tick.set()

    def _checkpoint(self) -> bytes:
        return msgspec.json.encode(Checkpoint(PROTOCOL_VERSION, self._resources, self._state, self._now))

    def _start_task(self, work: Coroutine[object, object, None]) -> "asyncio.Task[None]":
        """If the task fails, the main loop raises its error."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._needs_tick.set())
        self._tasks.add(task)
        return task

    # Sources of events.

    async def _follow_parent(self, reader: asyncio.StreamReader) -> None:
        decoder = msgspec.msgpack.Decoder(tuple[int, link.Notice])
        while True:
            self._on_notice(*await link.read_message(reader, decoder))

    def _on_notice(self, number: int, notice: link.Notice) -> None:
        self._seen = max(self._seen, number)
        if isinstance(notice, link.Ping):
            self._now = self._clock.now()
            self._needs_tick.set()
        elif isinstance(notice, link.Signalled):
            self._post(notice)
        else:
            self._processes.on_notice(notice)

    def _join_cluster(self, address: str) -> "asyncio.Task[None]":
        cfg, context = self._state.cfg, self._context
        if self._resources.head is None:
            connection = HeadConnection(
                self._zmq,
                address,
                cfg,
                lambda: make_report(context.fleet),
                lambda reply: self._post(events.HeadReplied(reply)),
            )
            return self._start_task(connection.run())

        def on_report(report: WorkerReport) -> HeadReply | control.Failed:
            self._post(events.WorkerReported(report))
            return reply_to(context.fleet, report)

        listener = socket.socket(fileno=self._resources.head)
        self._parent.log(f"this launcher is the head; others join it at {address.removeprefix('tcp://')}")
        if cfg.nnodes > 1 and ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            self._parent.log(
                "warning: no other host can reach that; give this one's address as --advertise-host"
            )
        return self._start_task(serve_workers(self._zmq, address, listener, on_report))

    async def _repeat_membership(self) -> None:
        while True:
            await asyncio.sleep(control.membership_interval(self._state.cfg.stall_timeout))
            self._processes.repeat_membership()

    async def _submit(self, command_id: str, command: Request) -> None:
        state, answer = self._state, self._control.answer
        if isinstance(command, control.Describe):
            answer(command_id, describe(self._context.fleet, self._resources, self._welcome.parent_pid))
        elif isinstance(command, control.CallEngines):
            self._parent.log(f"an operator calls {command.method} {command.path.partition('?')[0]}")
            if route_kind(command):
                self._post(events.CommandReceived(command_id, command))
            else:
                answer(command_id, await call_engines(self._zmq, lambda: self._context.fleet, command))
        elif isinstance(command, control.Reload | control.RollingRestart):
            async with self._reading:  # or an older reading could be applied after a newer one
                files = await asyncio.to_thread(read_files, state.cfg, state.node.host, state.loaded)
                self._post(events.CommandReceived(command_id, command, files))
        else:
            self._post(events.CommandReceived(command_id, command))

    # Effects.

    def _carry_out(self, effect: events.Effect) -> None:
        match effect:
            case events.Publish():
                self._publish(effect.membership)
            case events.StartRanks():
                self._processes.start_ranks(effect)
            case events.SendWeights():
                self._start_task(self._send_weights(effect))
            case events.CallRanks():
                self._start_task(self._call_ranks(effect))
            case events.StartApiServer():
                self._processes.start_api_server(effect.index, effect.row)
            case link.Stop():
                self._processes.stop(effect)
            case events.BuildRelease():
                self._start_task(self._build(effect))
            case events.ProbeAddress():
                self._start_task(self._probe(effect))
            case events.TryInstalledVersion():
                self._start_task(self._try_installed_version())
            case events.Answer():
                pass  # `_post` sends it
            case _:
                self._parent.send(effect)

    def _publish(self, membership: control.Membership) -> None:
        state, version = self._state, membership.settings_version
        if version not in self._api_settings:
            models = {key: without_engine_settings(model.cfg) for key, model in state.models.items()}
            self._api_settings = {
                version: ApiSettings(without_engine_settings(state.cfg), models, state.credentials)
            }
            self._parent.send(link.SetLogFormat(state.cfg.log_format))
        self._processes.publish(self._api_settings[version], membership)

    async def _build(self, effect: events.BuildRelease) -> None:
        def on_progress(text: str) -> None:
            self._parent.log(text)
            self._post(events.BuildProgressed(effect.model, effect.release_id, text))

        run, log = self._processes.run_to_end, self._parent.log
        result = await build_release(effect.work, self._snapshots, run, log, on_progress)
        self._post(events.BuildEnded(effect.model, effect.release_id, result))

    async def _send_weights(self, effect: events.SendWeights) -> None:
        process = self._state.slots[effect.slot].process
        assert process
        if answer := await ask_rank(
            self._zmq, effect.address, effect.order, HasWeights, lambda: bool(process.exit)
        ):
            self._post(events.WeightsLoaded(effect.slot, effect.incarnation, answer))

    async def _call_ranks(self, effect: events.CallRanks) -> None:
        answers = await call_ranks(self._zmq, lambda: self._context.fleet, effect.members, effect.calls)
        self._post(events.RanksAnswered(effect.command_id, answers))

    async def _probe(self, effect: events.ProbeAddress) -> None:
        self._post(events.AddressProbed(effect.worker, effect.address, await can_connect(effect.address)))

    async def _try_installed_version(self) -> None:
        """It first has to show that it starts, reads our state and can talk to the ranks."""

        def report(text: str) -> None:
            for command_id in self._context.commands:
                self._control.answer(command_id, control.Progress(text))

        report("checking the installed version")
        lines: list[bytes] = []
        module, running = "fastdeploy_dp.launcher.upgrade_check", self._state.version
        try:
            checking = self._processes.run_to_end(module, self._checkpoint(), lines.append, installed=True)
            ending = await asyncio.wait_for(checking, UPGRADE_CHECK_TIMEOUT)
        except asyncio.TimeoutError:
            ending = f"did not start in {UPGRADE_CHECK_TIMEOUT:g} s"
        if not lines:
            failure = control.Failed(f"{running} goes on, because the installed version {ending}")
            self._post(events.UpgradeDeclined(failure))
        elif (installed := lines[0].decode()) == running:
            self._post(events.UpgradeDeclined(None))
        else:
            report(f"handing over to {installed}")
            self._parent.send(link.SwitchVersion(back=False))
