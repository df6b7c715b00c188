"""Starts and stops the real child processes, and turns what they do into events."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec, ApiSettings, RankLaunchSpec
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.errors import UserError
from fastdeploy_dp.external.launch.ports import Reservations
from fastdeploy_dp.host.oom_kills import OomKills
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.counters import GAUGES, open_body_counts, open_counters
from fastdeploy_dp.ipc.experts import ExpertEndpoint, ExpertPeer
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.launcher import events
from fastdeploy_dp.launcher.holdings import Holdings
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import Node, ProcessKey
from fastdeploy_dp.procs.child import Child, ChildState, spawn
from fastdeploy_dp.procs.interpreter import ROOT
from fastdeploy_dp.procs.orphans import OrphanReaper

STOP_GRACE = 2.0
SIGNAL_POLL_INTERVAL = 0.005
_NOT_FOR_CHILDREN = ("FD_DP_API_KEY", "FD_DP_CLUSTER_SECRET", "FD_DP_ENGINE_API_KEY", "NOTIFY_SOCKET")


@dataclass(frozen=True)
class ChildRole:
    key: ProcessKey
    log_name: str
    sockets: str | None = None  # a pattern for the names of its sockets in the run folder


@dataclass(frozen=True)
class ProcessTable:
    """What a launcher hands to its successor in an upgrade."""

    children: list[tuple[ChildRole, ChildState]]
    slots: int  # the length of the readiness array
    foreign_sessions: set[int]


class Processes:
    def __init__(
        self,
        node: Node,
        has_peers: bool,
        holdings: Holdings,
        post: Callable[[events.Event], None],
        start_task: Callable[[Coroutine[object, object, None]], object],
        inherited: ProcessTable | None = None,
    ) -> None:
        self._node = node
        self._has_peers = has_peers
        self._suffix = suffix = holdings.suffix
        self._run_folder = holdings.run_folder.path
        self._listeners = holdings.listeners
        self._logs = holdings.logs
        self._guard = holdings.guard
        self._post = post
        self._start_task = start_task
        self._oom_kills = OomKills()
        self._reaper = OrphanReaper(inherited.foreign_sessions if inherited else None)
        self._children: dict[ProcessKey, Child] = {}  # until they are gone
        self._roles: dict[ProcessKey, ChildRole] = {}
        self._expert_peers: dict[Child, list[ExpertPeer]] = {}  # as last sent to each rank
        self._update = b""  # for API servers: a line with the settings, and one with the membership
        slots = np.zeros(inherited.slots if inherited else len(node.plan.ranks) or 1, np.int32)
        self._ready = IPCSignal(READY_SIGNAL, slots, np.int32, suffix, create=not inherited)
        self._ready.leave_to_folder()
        self._rows = len(node.api_ports) + 1
        if node.api_ports:
            self._counters = open_counters(suffix, self._rows, MAX_RANKS, create=False).value
            self._body_counts = open_body_counts(suffix, self._rows, create=False).value
        for role, state in inherited.children if inherited else ():
            self._watch(role, state)

    def table(self) -> ProcessTable:
        children = [(self._roles[key], child.state) for key, child in self._children.items()]
        return ProcessTable(children, len(self._ready.value), self._reaper.foreign_sessions)

    def start_ranks(self, plans: tuple[RankPlan, ...], release: Release, incarnations: list[int]) -> None:
        node, keys = self._node, [ProcessKey("rank", plan.local_rank) for plan in plans]
        self._guard.repair()
        self._ready.grow(max(key.index for key in keys) + 1)
        with closing(Reservations()) as ports:  # the ranks inherit them
            try:
                plans = release.with_free_ports(plans, ports)
            except UserError as error:
                for key in keys:
                    self._report_no_start(key, error)
                return
            for key, plan, incarnation in zip(keys, plans, incarnations, strict=True):
                spec = RankLaunchSpec(
                    PROTOCOL_VERSION,
                    release.cfg_for(plan),
                    plan,
                    self._suffix,
                    release.version,
                    incarnation,
                    joined=not node.api_ports,
                    group=plans,
                    also_on_tcp=bool(node.api_ports and self._has_peers),
                )
                role = ChildRole(key, f"rank {plan.rank}", f"rank-{plan.rank}-{incarnation}.*")
                self._start(role, "fastdeploy_dp.service", spec, tuple(each.fileno() for each in ports))

    def start_api_server(self, index: int, row: int) -> None:
        key, plan, listeners = ProcessKey("api", row), self._node.plan, self._listeners
        spec = ApiServerLaunchSpec(
            PROTOCOL_VERSION,
            self._suffix,
            row,
            self._rows,
            listeners.api[index].fileno(),
            own_rank=plan.ranks[index].rank if plan.server_per_rank else None,
            rank_listener_fds=tuple(listener.fileno() for listener in listeners.by_rank),
        )
        descriptors = (spec.listener_fd, *spec.rank_listener_fds)
        self._start(ChildRole(key, f"api {index}"), "fastdeploy_dp.gateway", spec, descriptors)
        if child := self._children.get(key):
            child.send_newest(self._update)

    def publish(self, settings: ApiSettings, membership: control.Membership) -> None:
        self._update = msgspec.json.encode(settings) + b"\n" + control.to_line(membership)
        self.repeat_membership()

    def repeat_membership(self) -> None:
        """Also shows the API servers, and so `/live`, that the launcher works."""
        for row in range(self._rows):
            if child := self._children.get(ProcessKey("api", row)):
                child.send_newest(self._update)

    def send_expert_peers(self, by_slot: dict[int, list[ExpertPeer]]) -> None:
        sent, self._expert_peers = self._expert_peers, {}
        for slot, peers in by_slot.items():
            if child := self._children.get(ProcessKey("rank", slot)):
                self._expert_peers[child] = peers
                if peers != sent.get(child):
                    child.send_newest(msgspec.json.encode(peers) + b"\n")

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

    async def run_to_end(
        self,
        module: str,
        stdin: bytes,
        on_line: Callable[[bytes], None],
        on_output: Callable[[bytes], None] | None = None,
        root: Path = ROOT,
    ) -> str | None:
        """Returns how it ended. `on_line` gets what it sends us; by default it prints to our terminal."""
        changed = asyncio.Event()
        self._guard.repair()
        state = spawn(
            module, stdin, _child_env(), self._run_folder, (), root, captures_output=bool(on_output)
        )
        child = self._child(state, on_line, on_output or on_line, changed.set)
        try:
            while not child.gone:
                await changed.wait()
                changed.clear()
        finally:
            await child.stop(grace=0)
        return child.ending

    def _start(
        self,
        role: ChildRole,
        module: str,
        spec: RankLaunchSpec | ApiServerLaunchSpec,
        descriptors: tuple[int, ...],
    ) -> None:
        self._guard.repair()
        try:
            state = spawn(module, msgspec.json.encode(spec), _child_env(), self._run_folder, descriptors)
        except OSError as error:
            self._report_no_start(role.key, error)
        else:
            self._watch(role, state)

    def _watch(self, role: ChildRole, state: ChildState) -> None:
        key = role.key

        def on_change() -> None:
            if child.gone:
                self._clean_up_after(role)
                self._post(events.ProcessGone(key, self._logs.take_tail(role.log_name)))
            elif child.ending:
                is_oom = child.killed and self._oom_kills.has_news()
                how = f"{child.ending}, probably for lack of memory" if is_oom else child.ending
                self._post(events.ProcessExited(key, how, killed=child.killed and not is_oom))
            elif child.pid:
                self._post(events.ProcessSpawned(key, child.pid))

        child = self._child(
            state, partial(self._on_message, key), partial(self._logs.write, role.log_name), on_change
        )
        self._children[key], self._roles[key] = child, role

    def _clean_up_after(self, role: ChildRole) -> None:
        key = role.key
        del self._children[key], self._roles[key]
        if role.sockets:
            self._guard.remove(role.sockets)
        if key.kind == "rank":
            self._ready.value[key.index] = 0
        else:  # the requests that it had open are gone
            self._counters[key.index, :, GAUGES] = self._body_counts[key.index] = 0

    def _child(
        self,
        state: ChildState,
        on_message: Callable[[bytes], None],
        on_output: Callable[[bytes], None],
        on_change: Callable[[], None],
    ) -> Child:
        def on_change_with_notes() -> None:
            if child.gone:
                self._guard.remove(child.notes_name)
            on_change()

        child = Child(
            state,
            run_folder=self._run_folder,
            reaper=self._reaper,
            on_message=on_message,
            on_output=on_output,
            on_change=on_change_with_notes,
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
        if isinstance(message, control.Failed) and message.engine_killed and self._oom_kills.has_news():
            message = control.Failed(f"{message.message}, probably for lack of memory")
        if isinstance(message, control.Announcement | ExpertEndpoint) and not self._secure_sockets(message):
            self._post(events.ProcessSent(key, control.Failed("the run folder was deleted while it started")))
            self.stop_process(key, gracefully=False)
            return
        self._post(events.ProcessSent(key, message))
        if isinstance(message, control.Announcement):
            self._start_task(self._await_ready_signal(key, self._children[key]))

    def _secure_sockets(self, message: control.Announcement | ExpertEndpoint) -> bool:
        """Has the guard take hold of a rank's new sockets. False if they were deleted before it could."""
        self._guard.repair()
        address = message.ping_address if isinstance(message, ExpertEndpoint) else message.address
        return not address.startswith("ipc://") or os.path.exists(address.removeprefix("ipc://"))

    async def _await_ready_signal(self, key: ProcessKey, child: Child) -> None:
        """A rank sets its slot right after it has announced itself."""
        while not child.ending:
            if self._ready.value[key.index]:
                self._post(events.RankSignalled(key))
                return
            await asyncio.sleep(SIGNAL_POLL_INTERVAL)


def _child_env() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_CHILDREN}
    # numpy's BLAS would start a thread per core in every process, and none of them uses it.
    return {"OPENBLAS_NUM_THREADS": "1", **env}
