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
from fastdeploy_dp.ipc.counters import GAUGES, SHARE_GAUGES, open_counters, open_shares
from fastdeploy_dp.ipc.experts import ExpertEndpoint, ExpertPeer
from fastdeploy_dp.ipc.kv_file import KvFile, free_slot
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.run_folder import folder_path
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.launcher import events
from fastdeploy_dp.launcher import parent_link as link
from fastdeploy_dp.launcher.parent_link import ProcessKey
from fastdeploy_dp.launcher.state import Process, Resources, State

SIGNAL_POLL_INTERVAL = 0.005
KV_GRACE = 5.0  # for other ranks to fetch the blocks of one that has been scaled away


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
        self._lacked_memory: set[ProcessKey] = set()
        self._helpers: dict[ProcessKey, asyncio.Queue[link.ChildNotice]] = {}
        self._sent_peers: dict[tuple[int, int], list[ExpertPeer]] = {}  # by slot and incarnation
        self._kv_file = KvFile(resources.kv_file)
        self._kv_needed_at = dict.fromkeys(state.slots, 0.0)  # for the slots that may hold blocks
        self._update = b""  # for API servers: a line with the settings, and one with the membership
        suffix, self._rows = resources.suffix, len(state.node.api_ports) + 1
        slots = np.zeros((folder_path(suffix) / READY_SIGNAL).stat().st_size // 4, np.int32)
        self._ready = IPCSignal(READY_SIGNAL, slots, np.int32, suffix, create=False)
        if state.node.api_ports:
            self._counters = open_counters(suffix, self._rows, MAX_RANKS, create=False).value
            self._shares = open_shares(suffix, self._rows, create=False).value

    def adopt(self, children: list[ProcessKey]) -> None:
        """Takes up what an earlier controller was in the middle of. Call it after the missed notices."""
        ranks = {ProcessKey("rank", index): slot.process for index, slot in self._state.slots.items()}
        servers = {ProcessKey("api", row): process for row, process in self._state.api_processes.items()}
        for key, process in {**ranks, **servers}.items():
            if process and not process.gone and key not in children:
                self._report_no_start(key, "the controller was replaced")
            elif process and process.announcement and not process.signalled:
                self._start_task(self._await_ready_signal(key, process))

    # Orders.

    def start_ranks(self, effect: events.StartRanks) -> None:
        state, release = self._state, effect.release
        keys = [ProcessKey("rank", plan.local_rank) for plan in effect.plans]
        kv_file = None if release.rank_cfg.is_external else self._resources.kv_file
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
                    weights=release.weights_at_start,
                    identity="" if release.rank_cfg.attach else release.identity,
                    kv_file=kv_file,
                )
                self._parent.send(
                    link.Spawn(
                        key,
                        "fastdeploy_dp.service",
                        msgspec.json.encode(spec),
                        f"rank {plan.rank}",
                        listeners=() if kv_file is None else (kv_file,),
                        passed=self._parent.send_descriptors(ports),
                        sockets=f"rank-{plan.rank}-{incarnation}.*",
                    )
                )

    def start_api_server(self, index: int, row: int) -> None:
        key, plan, resources = ProcessKey("api", row), self._state.node.plan, self._resources
        spec = ApiServerLaunchSpec(
            PROTOCOL_VERSION,
            resources.suffix,
            row,
            self._rows,
            resources.api[index],
            own_rank=plan.ranks[index].rank if plan.server_per_rank else None,
            rank_listener_fds=tuple(resources.by_rank),
            admin_listener_fd=resources.admin[0] if resources.admin else None,
        )
        listeners = (spec.listener_fd, *spec.rank_listener_fds, *(resources.admin or ())[:1])
        spawn = link.Spawn(key, "fastdeploy_dp.gateway", msgspec.json.encode(spec), f"api {index}", listeners)
        self._parent.send(spawn, link.Send([key], self._update))

    def publish(self, settings: ApiSettings, membership: control.Membership) -> None:
        for model in membership.served:
            self._kv_file.count_resets(model.key, model.cache_resets)
        self._update = msgspec.json.encode(settings) + b"\n" + control.to_line(membership)
        self.repeat_membership()

    def repeat_membership(self) -> None:
        """Also shows the API servers, and so `/live`, that the controller and its parent work."""
        self._parent.send(link.Send([ProcessKey("api", row) for row in range(self._rows)], self._update))

    def send_expert_peers(self, by_slot: dict[int, list[ExpertPeer]]) -> None:
        sent = self._sent_peers
        self._sent_peers = {(slot, self._state.slots[slot].incarnation): by_slot[slot] for slot in by_slot}
        for (slot, incarnation), peers in self._sent_peers.items():
            if peers != sent.get((slot, incarnation)):
                self._parent.send(link.Send([ProcessKey("rank", slot)], msgspec.json.encode(peers) + b"\n"))

    def free_unused_kv(self, now: float) -> None:
        """A rank's blocks outlive it, unless it has been removed or has gone idle."""
        groups = self._state.groups.values()
        needed = (group for group in groups if group.phase != "waiting" or not group.spec.idle)
        self._kv_needed_at |= {plan.local_rank: now for group in needed for plan in group.plans}
        for slot in [slot for slot, last in self._kv_needed_at.items() if now - last > KV_GRACE]:
            del self._kv_needed_at[slot]
            self._free_kv(slot)

    def _free_kv(self, slot: int) -> None:
        self._start_task(asyncio.to_thread(free_slot, self._resources.kv_file, slot))

    def stop(self, order: link.Stop) -> None:
        if order.key.kind == "rank":
            self._ready.value[order.key.index] = 0
        self._parent.send(order)

    async def run_to_end(
        self, module: str, stdin: bytes, on_line: Callable[[bytes], None], *, installed: bool = False
    ) -> str:
        """Returns how it ended. `on_line` gets what it sends us.

        Its output goes to the terminal, or for the `installed` version to a log whose last line is added.
        """
        key, ending = ProcessKey("helper", secrets.randbits(32)), ""
        notices = self._helpers[key] = asyncio.Queue()
        log_name = "upgrade" if installed else None
        self._parent.send(link.Spawn(key, module, stdin, log_name, is_helper=True, runs_installed=installed))
        try:
            while not isinstance(notice := await notices.get(), link.Gone):
                if isinstance(notice, link.Sent):
                    on_line(notice.line)
                elif isinstance(notice, link.Exited):
                    ending = notice.how
        finally:
            del self._helpers[key]
            self._parent.send(link.Stop(key, 0))
        return ": ".join([ending, *map(str.strip, notice.log_tail.splitlines()[1:][-1:])])

    # Notices.

    def on_notice(self, notice: link.ChildNotice) -> None:
        key = notice.key
        if key.kind == "helper":
            if key in self._helpers:
                self._helpers[key].put_nowait(notice)
        elif isinstance(notice, link.Sent):
            self._on_message(key, control.decode_from_child(notice.line))
        elif isinstance(notice, link.Exited) and notice.killed and self._oom_kills.has_news():
            self._lacked_memory.add(key)
            self._post(link.Exited(key, f"{notice.how}, probably for lack of memory", killed=False))
        else:
            if isinstance(notice, link.Gone) and key.kind == "rank":
                self._ready.value[key.index] = 0
                if key in self._lacked_memory:  # its death must free some
                    self._lacked_memory.remove(key)
                    self._free_kv(key.index)
            elif isinstance(notice, link.Gone):  # the requests that it had open are gone
                self._counters[key.index, :, GAUGES] = self._shares[key.index, ..., SHARE_GAUGES] = 0
            self._post(notice)

    def _report_no_start(self, key: ProcessKey, reason: str) -> None:
        """It counts as a process that died at once. The events wait until the step under way has ended."""
        for event in (
            events.ProcessSent(key, control.Failed(reason)),
            link.Exited(key, "could not be launched", killed=False),
            link.Gone(key, ""),
        ):
            asyncio.get_running_loop().call_soon(self._post, event)

    def _on_message(self, key: ProcessKey, message: control.FromChild) -> None:
        if isinstance(message, control.Failed) and message.engine_killed and self._oom_kills.has_news():
            message = control.Failed(f"{message.message}, probably for lack of memory")
        if isinstance(message, control.Announcement | ExpertEndpoint) and _has_lost_its_socket(message):
            self._post(events.ProcessSent(key, control.Failed("the run folder was deleted while it started")))
            self.stop(link.Stop(key, grace=0))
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
