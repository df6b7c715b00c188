"""The parent: the process that the user started. It decides nothing, so that it has little reason to fail.

It holds the listening sockets and every keeper, writes the logs, and carries out the orders of its child, the
controller. If the controller crashes, freezes or is upgraded, the parent starts another from the last
checkpoint, and no other child notices. If the parent dies, the keepers end everything.
"""

import asyncio
import itertools
import json
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec

from fastdeploy_dp.errors import StartupError, error_from
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.ipc.run_folder import RunFolderGuard
from fastdeploy_dp.launcher import parent_link as link
from fastdeploy_dp.procs.child import Child
from fastdeploy_dp.procs.interpreter import PackageFiles
from fastdeploy_dp.procs.logs import LogWriter
from fastdeploy_dp.procs.orphans import OrphanReaper

FREEZE_TIMEOUT = 10.0  # for a controller to answer a ping
START_TIMEOUT = 60.0  # for its first answer
RESTART_DELAYS = (0.0, 0.5, 1.0, 2.0, 5.0)  # after controllers that each lasted less than FREEZE_TIMEOUT
_NOT_FOR_CHILDREN = ("FD_DP_API_KEY", "FD_DP_CLUSTER_SECRET", "FD_DP_ENGINE_API_KEY", "NOTIFY_SOCKET")
_CONTROLLER = link.ProcessKey("controller", 0)
_ORDERS = msgspec.msgpack.Decoder(list[link.Order])


class Parent:
    """Make it early: from then on, a stop signal waits for a controller to act on it."""

    def __init__(self, code: PackageFiles, on_serving: Callable[[Path], None] | None) -> None:
        self._on_serving = on_serving
        self._code = self._installed = code
        self._earlier_code: PackageFiles | None = None  # during an upgrade
        self._children: dict[link.ProcessKey, tuple[Child, link.Spawn, Path]] = {}  # with its code's root
        self._missed: dict[object, tuple[int, link.Notice]] = {}  # since the last checkpoint, oldest first
        self._numbers = itertools.count(1)
        self._writer: asyncio.StreamWriter | None = None  # to the controller
        self._unanswered = 0.0  # seconds of pings
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_stopping = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    async def run(
        self, checkpoint: bytes, sockets: tuple[int, ...], logs: LogWriter, guard: RunFolderGuard
    ) -> None:
        """Each controller inherits `sockets`. Returns when all children have ended, or raises a UserError."""
        self._saved = link.Save(checkpoint, 0, has_served=False, is_upgrading=False)
        self._sockets, self._logs, self._guard, self._reaper = sockets, logs, guard, OrphanReaper()
        guarding = asyncio.create_task(guard.run())
        try:
            failure = await self._keep_a_controller()
        finally:
            await asyncio.gather(
                *(child.stop(link.STOP_GRACE) for child, *_ in list(self._children.values()))
            )
            guarding.cancel()
        logs.write("launcher", "stopped")
        if failure:
            raise error_from(failure.exit_code, failure.message, StartupError)

    # The controller.

    async def _keep_a_controller(self) -> Failed | None:
        failures, problem = 0, None
        while True:
            began = time.monotonic()
            ending, problem = await self._run_controller(problem), None
            if isinstance(ending, link.Exit):
                return ending.failure
            if isinstance(ending, link.SwitchVersion) and not ending.back:
                self._earlier_code, self._code = self._code, self._installed
                continue
            if isinstance(ending, str):
                self._logs.write("launcher", f"the controller {ending}")
            if self._earlier_code:
                self._code = self._earlier_code
                self._earlier_code = None
                problem = f"its controller {ending}" if isinstance(ending, str) else None
                continue
            failures = failures + 1 if time.monotonic() - began < FREEZE_TIMEOUT else 1
            if failures > 2 and (self._is_stopping or not self._saved.has_served):
                return Failed(f"the controller keeps failing: it {ending}")
            await asyncio.sleep(RESTART_DELAYS[min(failures, len(RESTART_DELAYS)) - 1])

    async def _run_controller(self, problem: str | None) -> link.Exit | link.SwitchVersion | str:
        """Returns its last order, or else what has happened to it."""
        (stream, their_stream), (passed, their_passed) = (
            socket.socketpair(),
            socket.socketpair(type=socket.SOCK_DGRAM),
        )
        with stream, passed:
            with their_stream, their_passed:
                theirs = their_stream.fileno(), their_passed.fileno()
                order = link.Spawn(
                    _CONTROLLER, "fastdeploy_dp.launcher", json.dumps(theirs).encode(), "launcher"
                )
                try:
                    controller = self._start(order, self._root_for(self._code), (*theirs, *self._sockets))
                except OSError as error:
                    return f"could not be launched: {error}"
            reader, writer = await asyncio.open_unix_connection(sock=stream)
            missed, keys = list(self._missed.values()), list(self._children)
            welcome = link.Welcome(
                self._saved.checkpoint, missed, keys, self._code.version, problem, os.getpid()
            )
            link.write_message(writer, welcome)
            self._writer, self._unanswered = writer, FREEZE_TIMEOUT - START_TIMEOUT
            following = asyncio.create_task(self._follow_orders(reader, passed))
            try:
                while not (await asyncio.wait([following], timeout=link.PING_INTERVAL))[0]:
                    # Counted in pings, so that a suspension of this process is not taken for its freeze.
                    self._unanswered += link.PING_INTERVAL
                    if self._unanswered > FREEZE_TIMEOUT:
                        return "has stopped answering, and is replaced"
                    link.write_message(writer, (0, link.Ping()))
                if ending := following.result():
                    return ending
                await controller.wait(link.STOP_GRACE)
                last_line = self._logs.take_tail("launcher").rpartition("\n")[2].strip()
                return f"{controller.ending}" if controller.killed else f"{controller.ending}: {last_line}"
            finally:
                following.cancel()
                self._writer = None
                helpers = [child for child, spawn, _ in self._children.values() if spawn.is_helper]
                await asyncio.gather(*(child.stop(grace=0) for child in (controller, *helpers)))
                writer.close()

    async def _follow_orders(
        self, reader: asyncio.StreamReader, passed: socket.socket
    ) -> link.Exit | link.SwitchVersion | str | None:
        """Returns its last order or its fault, or None if the controller has died."""
        while True:
            try:
                orders = await link.read_message(reader, _ORDERS)
            except (asyncio.IncompleteReadError, ConnectionError):
                return None
            except msgspec.DecodeError as error:
                return f"gave an order that its parent cannot read ({error})"
            self._unanswered = 0.0
            for order in orders:
                self._carry_out(order, passed)
            if last := next(
                (each for each in orders if isinstance(each, link.Exit | link.SwitchVersion)), None
            ):
                return last

    def _carry_out(self, order: link.Order, passed: socket.socket) -> None:
        match order:
            case link.Save():
                self._saved = order
                self._missed = {topic: each for topic, each in self._missed.items() if each[0] > order.seen}
                if not order.is_upgrading:
                    self._earlier_code = None
            case link.Spawn():
                self._spawn(order, passed)
            case link.Stop() if order.key in self._children:
                task = asyncio.create_task(self._stop(order.key, self._children[order.key][0], order.grace))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            case link.Signal() if order.key in self._children:
                self._children[order.key][0].send_signal(order.number)
            case link.Send():
                for key in self._children.keys() & order.keys:
                    self._children[key][0].send_newest(order.lines)
            case link.Log():
                self._logs.write("launcher", order.text)
            case link.SetLogFormat():
                self._logs.log_format = order.log_format
            case link.Print():
                self._logs.print(order.text)
            case link.NotifySystemd() if self._on_serving:
                if "READY=1" in order.assignments:
                    self._on_serving(self._guard.path)
            case link.NotifySystemd():
                _notify_systemd(order.assignments)

    def _notify(self, topic: object, notice: link.Notice) -> None:
        """For the next controller, it replaces an earlier notice on the same topic."""
        self._missed.pop(topic, None)
        self._missed[topic] = next(self._numbers), notice
        if self._writer:
            link.write_message(self._writer, self._missed[topic])

    def _on_signal(self, number: int) -> None:
        self._is_stopping = True
        self._notify(object(), link.Signalled(number))

    # The other children.

    def _spawn(self, order: link.Spawn, passed: socket.socket) -> None:
        with ExitStack() as received:
            descriptors = socket.recv_fds(passed, 1, order.passed)[1] if order.passed else []
            for descriptor in descriptors:
                received.callback(os.close, descriptor)
            try:
                if order.runs_installed:
                    self._installed = PackageFiles.read()
                root = self._root_for(self._installed if order.runs_installed else self._code)
                self._children[order.key] = (
                    self._start(order, root, (*order.listeners, *descriptors)),
                    order,
                    root,
                )
            except OSError as error:
                self._notify(
                    (order.key, "exit"), link.Exited(order.key, f"could not be launched: {error}", False)
                )
                self._notify((order.key, "gone"), link.Gone(order.key, ""))

    def _root_for(self, code: PackageFiles) -> Path:
        """Children start from the code that runs, also while another version is being installed."""
        self._guard.repair()
        return code.root(self._guard.path, in_use={root for *_, root in self._children.values()})

    def _start(self, order: link.Spawn, root: Path, descriptors: tuple[int, ...]) -> Child:
        key, kinds = order.key, set()

        def on_message(line: bytes) -> None:
            kind = line[:64].partition(b",")[0]  # a message begins with its type
            if kind not in kinds:
                kinds.add(kind)
                self._guard.repair()  # it may name a new socket
            self._notify((key, kind), link.Sent(key, line))

        def on_change() -> None:
            if child.gone:
                for pattern in filter(None, [child.notes_name, order.sockets]):
                    self._guard.remove(pattern)
            if key not in self._children:  # a controller
                return
            if child.gone:
                del self._children[key]
                self._notify((key, "gone"), link.Gone(key, self._logs.take_tail(order.log_name or "")))
            elif child.ending:
                self._notify((key, "exit"), link.Exited(key, child.ending, child.killed))
            elif child.pid:
                self._notify((key, "pid"), link.Spawned(key, child.pid))

        env = {variable: value for variable, value in os.environ.items() if variable not in _NOT_FOR_CHILDREN}
        child = Child(
            order.module,
            order.stdin,
            # numpy's BLAS would start a thread per core in every process, and none of them uses it.
            {"OPENBLAS_NUM_THREADS": "1", **env},
            descriptors,
            root=root,
            run_folder=self._guard.path,
            reaper=self._reaper,
            on_message=on_message,
            on_output=partial(self._logs.write, order.log_name) if order.log_name else None,
            on_change=on_change,
        )
        return child

    async def _stop(self, key: link.ProcessKey, child: Child, grace: float) -> None:
        if not await child.stop(grace):
            self._notify((key, "unkillable"), link.Unkillable(key))


def _notify_systemd(assignments: list[str]) -> None:
    """Does nothing unless systemd has started the launcher."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            sender.sendto(
                "\n".join(assignments).encode(), "\0" + address[1:] if address[0] == "@" else address
            )
