"""Starts and stops the real child processes, and turns what they do into events."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import partial

import msgspec
import numpy as np

from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec, RankLaunchSpec, without_engine_settings
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.errors import UserError
from fastdeploy_dp.host.oom_kills import OomKills
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.run_folder import folder_path
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.launcher import events
from fastdeploy_dp.launcher.local.run_folder_guard import RunFolderGuard
from fastdeploy_dp.launcher.preflight import Listeners
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import NodeSpec, ProcessKey
from fastdeploy_dp.procs.child import Child
from fastdeploy_dp.procs.logs import LogWriter
from fastdeploy_dp.procs.orphans import OrphanReaper

STOP_GRACE = 2.0
SIGNAL_POLL_INTERVAL = 0.005
_NOT_FOR_CHILDREN = ("FD_DP_API_KEY", "FD_DP_CLUSTER_SECRET", "FD_DP_ENGINE_API_KEY", "NOTIFY_SOCKET")


class Processes:
    def __init__(
        self,
        node: NodeSpec,
        suffix: str,
        listeners: Listeners,
        logs: LogWriter,
        guard: RunFolderGuard,
        post: Callable[[events.LauncherEvent], None],
        start_task: Callable[[Coroutine[object, object, None]], object],
    ) -> None:
        self._node = node
        self._suffix = suffix
        self._listeners = listeners
        self._logs = logs
        self._guard = guard
        self._post = post
        self._start_task = start_task
        self._oom_kills = OomKills()
        self._reaper = OrphanReaper()
        self._children: dict[ProcessKey, Child] = {}  # until they are gone
        self._membership = b""
        self._ready = IPCSignal(READY_SIGNAL, np.zeros(len(node.plan.ranks) or 1, np.int32), np.int32, suffix)

    def close(self) -> None:
        self._ready.clear()

    def start_ranks(self, plans: tuple[RankPlan, ...], release: Release, incarnations: list[int]) -> None:
        keys = [ProcessKey("rank", plan.local_rank) for plan in plans]
        self._guard.repair()
        self._ready.grow(max(key.index for key in keys) + 1)
        port_claims = ExitStack()
        try:
            plans = release.with_free_ports(plans, port_claims)
        except UserError as error:
            for key in keys:
                self._report_no_start(key, error)
            return

        def clean_up(plan: RankPlan, incarnation: int) -> None:
            self._ready.value[plan.local_rank] = 0
            self._guard.remove(f"rank-{plan.rank}-{incarnation}.*")
            if not any(key in self._children for key in keys):
                port_claims.close()

        for key, plan, incarnation in zip(keys, plans, incarnations, strict=True):
            spec = RankLaunchSpec(
                PROTOCOL_VERSION,
                release.rank_cfg,
                plan,
                self._suffix,
                release.version,
                incarnation,
                self._node.is_worker,
                plans,
            )
            self._start(
                key, f"rank {plan.rank}", "fastdeploy_dp.service", spec, partial(clean_up, plan, incarnation)
            )

    def start_api_server(self, index: int) -> None:
        key, plan, listeners = ProcessKey("api", index), self._node.plan, self._listeners
        spec = ApiServerLaunchSpec(
            PROTOCOL_VERSION,
            without_engine_settings(self._node.cfg),
            self._suffix,
            index,
            len(listeners.api),
            listeners.api[index].fileno(),
            own_rank=plan.ranks[index].rank if plan.server_per_rank else None,
            rank_listener_fds=tuple(listener.fileno() for listener in listeners.by_rank),
        )
        descriptors = (spec.listener_fd, *spec.rank_listener_fds)
        self._start(key, f"api {index}", "fastdeploy_dp.gateway", spec, lambda: None, descriptors)
        if child := self._children.get(key):
            child.send_newest(self._membership)

    def publish(self, membership: control.Membership) -> None:
        self._membership = control.to_line(membership)
        self.repeat_membership()

    def repeat_membership(self) -> None:
        """Also shows the API servers, and so `/live`, that the launcher works."""
        for index in range(len(self._listeners.api)):
            if child := self._children.get(ProcessKey("api", index)):
                child.send_newest(self._membership)

    def stop_process(self, key: ProcessKey, *, gracefully: bool) -> None:
        async def stop(child: Child) -> None:
            if not await child.stop(STOP_GRACE if gracefully else 0):
                self._post(events.ProcessUnkillable(key))

        if key.kind == "rank":
            self._ready.value[key.index] = 0
        if child := self._children.get(key):
            self._start_task(stop(child))

    def signal_process(self, key: ProcessKey, signal: int) -> None:
        if child := self._children.get(key):
            child.send_signal(signal)

    async def run_to_end(self, module: str, stdin: bytes) -> tuple[list[bytes], str | None]:
        """Runs a module that prints to our terminal. Returns the lines that it sent, and how it ended."""
        lines: list[bytes] = []
        changed = asyncio.Event()
        child = self._spawn(module, stdin, lines.append, None, changed.set)
        try:
            while not child.gone:
                await changed.wait()
                changed.clear()
        finally:
            await child.stop(grace=0)
        return lines, child.ending

    def _start(
        self,
        key: ProcessKey,
        log_name: str,
        module: str,
        spec: RankLaunchSpec | ApiServerLaunchSpec,
        clean_up: Callable[[], None],
        descriptors: tuple[int, ...] = (),
    ) -> None:
        def on_change() -> None:
            if child.gone:
                del self._children[key]
                clean_up()
                self._post(events.ProcessGone(key, self._logs.take_tail(log_name)))
            elif child.ending:
                is_oom = child.killed and self._oom_kills.has_news()
                how = f"{child.ending}, probably for lack of memory" if is_oom else child.ending
                self._post(events.ProcessExited(key, how, killed=child.killed and not is_oom))
            elif child.pid:
                self._post(events.ProcessSpawned(key, child.pid))

        on_message, on_output = partial(self._on_message, key), partial(self._logs.write, log_name)
        try:
            child = self._spawn(
                module, msgspec.json.encode(spec), on_message, on_output, on_change, descriptors
            )
        except OSError as error:
            clean_up()
            self._report_no_start(key, error)
        else:
            self._children[key] = child

    def _spawn(
        self,
        module: str,
        stdin: bytes,
        on_message: Callable[[bytes], None],
        on_output: Callable[[bytes], None] | None,
        on_change: Callable[[], None],
        descriptors: tuple[int, ...] = (),
    ) -> Child:
        env = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_CHILDREN}

        def on_change_with_notes() -> None:
            if child.gone:
                self._guard.remove(child.notes_name)
            on_change()

        self._guard.repair()
        child = Child(
            module,
            stdin,
            # numpy's BLAS would start a thread per core in every process, and none of them uses it.
            env={"OPENBLAS_NUM_THREADS": "1", **env},
            run_folder=folder_path(self._suffix),
            reaper=self._reaper,
            on_message=on_message,
            on_output=on_output,
            on_change=on_change_with_notes,
            pass_fds=descriptors,
        )
        return child

    def _report_no_start(self, key: ProcessKey, error: Exception) -> None:
        """It counts as a process that died at once. The events wait, since the controller is calling us."""
        for event in (
            events.ProcessSent(key, control.Failed(str(error))),
            events.ProcessExited(key, "could not be launched", killed=False),
            events.ProcessGone(key, ""),
        ):
            asyncio.get_running_loop().call_soon(self._post, event)

    def _on_message(self, key: ProcessKey, line: bytes) -> None:
        message = control.decode_from_child(line)
        if isinstance(message, control.SetAdapter):
            self._post(events.AdapterRequested(message, time.time_ns()))
            return
        if isinstance(message, control.Announcement) and not self._secure_socket(message.address):
            self._post(events.ProcessSent(key, control.Failed("the run folder was deleted while it started")))
            self.stop_process(key, gracefully=False)
            return
        self._post(events.ProcessSent(key, message))
        if isinstance(message, control.Announcement):
            self._start_task(self._await_ready_signal(key, self._children[key]))

    def _secure_socket(self, address: str) -> bool:
        """Has the guard take hold of a rank's new sockets. False if they were deleted before it could."""
        self._guard.repair()
        return not address.startswith("ipc://") or os.path.exists(address.removeprefix("ipc://"))

    async def _await_ready_signal(self, key: ProcessKey, child: Child) -> None:
        """A rank sets its slot right after it has announced itself."""
        while not child.ending:
            if self._ready.value[key.index]:
                self._post(events.RankSignalled(key))
                return
            await asyncio.sleep(SIGNAL_POLL_INTERVAL)
