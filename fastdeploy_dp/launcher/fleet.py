"""The node's groups and API servers, and the membership that the launcher publishes about them."""

import asyncio
import time
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.ipc.control import Member, Membership, Pulse, SetAdapter, Stage, to_line
from fastdeploy_dp.ipc.messages import Adapters
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.launcher.api_server import ApiServer
from fastdeploy_dp.launcher.group import Group
from fastdeploy_dp.launcher.guests import Guest, number_ranks
from fastdeploy_dp.launcher.head_link import HeadLink
from fastdeploy_dp.launcher.node import Node
from fastdeploy_dp.launcher.rank import Rank
from fastdeploy_dp.launcher.release import Release


class Fleet:
    def __init__(self, node: Node, cfg: Config, ranks: int) -> None:
        self.stage: Stage = "starting"
        self.groups: list[Group] = []
        self.api_servers: list[ApiServer] = []
        self.head_link: HeadLink | None = None
        self.guests: dict[str, Guest] = {}  # launchers that have joined this one
        self.names = [cfg.served_model_name or cfg.model]
        self.changing_model = False
        self._adapters = Adapters(0, {})
        self.ready_signal = IPCSignal(READY_SIGNAL, np.zeros(ranks, np.int32), np.int32, node.suffix)
        self._node = node
        self._loading = asyncio.Semaphore(cfg.start_concurrency or MAX_RANKS)
        self.version = 0
        self._publishing = False
        node.listeners.append(self._on_change)

    @property
    def parts(self) -> list[ApiServer | HeadLink | Group]:
        return [*self.followers, *self.groups]

    @property
    def followers(self) -> list[ApiServer | HeadLink]:
        """Those who are told of the membership."""
        return [self.head_link] if self.head_link else [*self.api_servers]

    @property
    def guest_members(self) -> list[Member]:
        number_ranks(list(self.guests.values()), len(self.ranks))
        return sorted((m for guest in self.guests.values() for m in guest.members()), key=lambda m: m.rank)

    @property
    def has_outside_cover(self) -> bool:
        """Whether another launcher's ranks can take this one's requests."""
        return bool(self.head_link and self.head_link.pulse) or any(
            m.state == "ready" for m in self.guest_members
        )

    @property
    def ranks(self) -> list[Rank]:
        return [rank for group in self.groups for rank in group.ranks]

    @property
    def ready_ranks(self) -> int:
        return sum(rank.state == "ready" for rank in self.ranks)

    @property
    def pulses(self) -> list[Pulse]:
        return [server.pulse for server in self.followers if server.pulse]

    @property
    def acknowledged(self) -> bool:
        """Whether every running API server acts on all changes so far."""
        return all(pulse.version == self.version for pulse in self.pulses)

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        self._node.changed()

    def set_adapter(self, order: SetAdapter) -> None:
        calls = {**self._adapters.calls, order.name: order.call}
        self._adapters = Adapters(time.time_ns(), {name: call for name, call in calls.items() if call})
        self._node.changed()

    def add(self, plans: Iterable[RankPlan], release: Release) -> list[Group]:
        """Starts these ranks in parallel."""
        added = [
            Group(
                self._node,
                [Rank(self._node, plan, self.ready_signal) for plan in part],
                self._loading,
                release,
            )
            for _, part in groupby(plans, lambda plan: plan.group)
        ]
        self.groups += added
        self.ready_signal.grow(len(self.ranks))
        for group in added:
            group.start(release)
        self._node.changed()
        return added

    async def remove(self, group: Group) -> None:
        await group.stop()
        self.groups.remove(group)
        self._node.changed()

    def membership(self) -> Membership:
        models = {group.release.version: str(group.release.folder) for group in self.groups}
        return Membership(
            version=self.version,
            stage=self.stage,
            members=[rank.member() for rank in self.ranks] + self.guest_members,
            api_servers=[server.info() for server in self.api_servers],
            names=self.names,
            models=models,
            awaited_model=None if self.changing_model else next(iter(models), None),
            adapters=self._adapters,
        )

    def _on_change(self) -> None:
        self.version += 1
        if not self._publishing:
            # Deferred, so that a change in several steps is seen only when whole.
            self._publishing = True
            asyncio.get_running_loop().call_soon(self._publish)

    def _publish(self) -> None:
        self._publishing = False
        line = to_line(self.membership())
        for server in self.followers:
            server.tell(line)
