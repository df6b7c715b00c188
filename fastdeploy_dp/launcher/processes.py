"""Has the parent start and stop ranks, API servers and helpers, and turns its notices into events."""

import asyncio
import os
import secrets
from collections.abc import Callable, Coroutine
from contextlib import closing

import msgspec
import numpy as np

from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec, ApiSettings, RankLaunchSpec
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.errors import UserError
from fastdeploy_dp.external.launch import Reservations
from fastdeploy_dp.host import OomKills
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.counters import GAUGES, open_body_counts, open_counters
from fastdeploy_dp.ipc.experts import ExpertEndpoint, ExpertPeer
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.run_folder import folder_path
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.launcher import events
from fastdeploy_dp.launcher import parent_link as link
from fastdeploy_dp.launcher.state import Process, ProcessKey, Resources, State

STOP_GRACE = 2.0
SIGNAL_POLL_INTERVAL = 0.005

ChildNotice = link.Spawned | link.Sent | link.Exited | link.Gone | link.Unkillable


def _name(key: ProcessKey) -> str:
    return f"{key.kind} {key.index}"


class Processes:
    """It only reads the state."""

    def __init__(
        self,
        state: State,
        resources: Resources,
        parent: link.ParentLink,
        post: Callable[[events.Event], None],
        start_task: Callable[[Coroutine[object, object, None]], object],
    ) -> None:
        self._state = state
        self._resources = resources
        self._parent = parent
        self._post = post
        self._start_task = start_task
        self._oom_kills = OomKills()
        self._helpers: dict[str, asyncio.Queue[ChildNotice]] = {}  # by name
        self._expert_peers: dict[
            tuple[int, int], list[ExpertPeer]
        ] = {}  # as last sent, by slot and incarnation
        self._update = b""  # for API servers: a line with the settings, and one with the membership
        suffix, self._rows = resources.suffix, len(state.node.api_ports) + 1
        slots = np.zeros((folder_path(suffix) / READY_SIGNAL).stat().st_size // 4, np.int32)
        self._ready = IPCSignal(READY_SIGNAL, slots, np.int32, suffix, create=False)
        if state.node.api_ports:
            self._counters = open_counters(suffix, self._rows, MAX_RANKS, create=False).value
            self._body_counts = open_body_counts(suffix, self._rows, create=False).value

    def adopt(self, children: list[str]) -> None:
        """Takes up what an earlier controller was in the middle of. Call it after the missed notices."""
        ranks = {ProcessKey("rank", index): slot.process for index, slot in self._state.slots.items()}
        servers = {ProcessKey("api", row): process for row, process in self._state.api_processes.items()}
        for key, process in {**ranks, **servers}.items():
            if process and not process.gone and _name(key) not in children:
                self._report_no_start(key, "the controller was replaced")
            elif process and process.announcement and not process.signalled:
                self._start_task(self._await_ready_signal(key, process))

    # Orders.

    def start_ranks(self, effect: events.StartRanks) -> None:
        state, release = self._state, effect.release
        keys = [ProcessKey("rank", plan.local_rank) for plan in effect.plans]
        self._ready.grow(max(key.index for key in keys) + 1)
        with closing(Reservations()) as ports:  # the ranks inherit them
            try:
                plans = release.with_free_ports(effect.plans, ports)
            except UserError as error:
                for key in keys:
                    self._report_no_start(key, str(error))
                return
            for key, plan, incarnation in zip(keys, plans, effect.incarnations, strict=True):
                spec = RankLaunchSpec(
                    PROTOCOL_VERSION,
                    release.cfg_for(plan),
                    plan,
                    self._resources.suffix,
                    release.version,
                    incarnation,
                    joined=not state.node.api_ports,
                    group=plans,
                    also_on_tcp=bool(state.node.api_ports and state.cfg.head),
                )
                self._parent.send(
                    link.Spawn(
                        _name(key),
                        "fastdeploy_dp.service",
                        msgspec.json.encode(spec),
                        f"rank {plan.rank}",
                        passed=self._parent.send_descriptors(ports),
                        sockets=f"rank-{plan.rank}-{incarnation}.*",
                    )
                )

    def start_api_server(self, index: int, row: int) -> None:
        name, plan, resources = _name(ProcessKey("api", row)), self._state.node.plan, self._resources
        spec = ApiServerLaunchSpec(
            PROTOCOL_VERSION,
            resources.suffix,
            row,
            self._rows,
            resources.api[index],
            own_rank=plan.ranks[index].rank if plan.server_per_rank else None,
            rank_listener_fds=tuple(resources.by_rank),
        )
        listeners = (spec.listener_fd, *spec.rank_listener_fds)
        spawn = link.Spawn(
            name, "fastdeploy_dp.gateway", msgspec.json.encode(spec), f"api {index}", listeners
        )
        self._parent.send(spawn, link.Send([name], self._update))

    def publish(self, settings: ApiSettings, membership: control.Membership) -> None:
        self._update = msgspec.json.encode(settings) + b"\n" + control.to_line(membership)
        self.repeat_membership()

    def repeat_membership(self) -> None:
        """Also shows the API servers, and so `/live`, that the controller and its parent work."""
        self._parent.send(
            link.Send([_name(ProcessKey("api", row)) for row in range(self._rows)], self._update)
        )

    def send_expert_peers(self, by_slot: dict[int, list[ExpertPeer]]) -> None:
        sent = self._expert_peers
        self._expert_peers = {(slot, self._state.slots[slot].incarnation): by_slot[slot] for slot in by_slot}
        for (slot, incarnation), peers in self._expert_peers.items():
            if peers != sent.get((slot, incarnation)):
                self._parent.send(
                    link.Send([_name(ProcessKey("rank", slot))], msgspec.json.encode(peers) + b"\n")
                )

    def stop_process(self, key: ProcessKey, *, gracefully: bool) -> None:
        if key.kind == "rank":
            self._ready.value[key.index] = 0
        self._parent.send(link.Stop(_name(key), STOP_GRACE if gracefully else 0))

    def signal_process(self, key: ProcessKey, signal: int) -> None:
        self._parent.send(link.Signal(_name(key), signal))

    async def run_to_end(
        self, module: str, stdin: bytes, on_line: Callable[[bytes], None], *, installed: bool = False
    ) -> str:
        """Returns how it ended. `on_line` gets what it sends us.

        Its output goes to the terminal, or for the `installed` version to a log whose last line is added.
        """
        name, ending = f"helper {secrets.token_hex(4)}", ""
        notices = self._helpers[name] = asyncio.Queue()
        log_name = "upgrade" if installed else None
        self._parent.send(link.Spawn(name, module, stdin, log_name, is_helper=True, runs_installed=installed))
        try:
            while not isinstance(notice := await notices.get(), link.Gone):
                if isinstance(notice, link.Sent):
                    on_line(notice.line)
                elif isinstance(notice, link.Exited):
                    ending = notice.how
        finally:
            del self._helpers[name]
            self._parent.send(link.Stop(name, 0))
        return ": ".join([ending, *map(str.strip, notice.log_tail.splitlines()[1:][-1:])])

    # Notices.

    def on_notice(self, notice: ChildNotice) -> None:
        kind, _, index = notice.name.partition(" ")
        if kind == "helper":
            if notice.name in self._helpers:
                self._helpers[notice.name].put_nowait(notice)
            return
        key = ProcessKey("rank" if kind == "rank" else "api", int(index))
        match notice:
            case link.Spawned():
                self._post(events.ProcessSpawned(key, notice.pid))
            case link.Sent():
                self._on_message(key, control.decode_from_child(notice.line))
            case link.Exited():
                is_oom = notice.killed and self._oom_kills.has_news()
                how = f"{notice.how}, probably for lack of memory" if is_oom else notice.how
                self._post(events.ProcessExited(key, how, killed=notice.killed and not is_oom))
            case link.Gone():
                if key.kind == "rank":
                    self._ready.value[key.index] = 0
                else:  # the requests that it had open are gone
                    self._counters[key.index, :, GAUGES] = self._body_counts[key.index] = 0
                self._post(events.ProcessGone(key, notice.log_tail))
            case link.Unkillable():
                self._post(events.ProcessUnkillable(key))

    def _report_no_start(self, key: ProcessKey, reason: str) -> None:
        """It counts as a process that died at once. The events wait until the step under way has ended."""
        for event in (
            events.ProcessSent(key, control.Failed(reason)),
            events.ProcessExited(key, "could not be launched", killed=False),
            events.ProcessGone(key, ""),
        ):
            asyncio.get_running_loop().call_soon(self._post, event)

    def _on_message(self, key: ProcessKey, message: control.FromChild) -> None:
        if isinstance(message, control.Failed) and message.engine_killed and self._oom_kills.has_news():
            message = control.Failed(f"{message.message}, probably for lack of memory")
        if isinstance(message, control.Announcement | ExpertEndpoint) and _has_lost_its_socket(message):
            self._post(events.ProcessSent(key, control.Failed("the run folder was deleted while it started")))
            self.stop_process(key, gracefully=False)
            return
        self._post(events.ProcessSent(key, message))
        if isinstance(message, control.Announcement):
            self._start_task(self._await_ready_signal(key, self._state.process(key)))

    async def _await_ready_signal(self, key: ProcessKey, process: Process) -> None:
        """A rank sets its slot right after it has announced itself."""
        while not process.exit:
            if self._ready.value[key.index]:
                self._post(events.RankSignalled(key))
                return
            await asyncio.sleep(SIGNAL_POLL_INTERVAL)


def _has_lost_its_socket(message: control.Announcement | ExpertEndpoint) -> bool:
    """If the socket is there, the parent has taken hold of it, and can bring it back from now on."""
    address = message.ping_address if isinstance(message, ExpertEndpoint) else message.address
    return address.startswith("ipc://") and not os.path.exists(address.removeprefix("ipc://"))
