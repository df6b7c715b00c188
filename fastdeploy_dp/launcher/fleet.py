"""The node's groups and API servers, and the membership that the launcher publishes about them."""

import asyncio
import time
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.ipc.cluster import GroupPart, HeadReply, NodeLayout
from fastdeploy_dp.ipc.control import GatewayHeartbeat, Member, Membership, SetAdapter, Stage, to_line
from fastdeploy_dp.ipc.messages import Adapters
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.launcher.api_server import ApiServer
from fastdeploy_dp.launcher.group import Group
from fastdeploy_dp.launcher.guests import Roster
from fastdeploy_dp.launcher.node import Node
from fastdeploy_dp.launcher.rank import Rank
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.span import Span, as_units, nodes_of


class Fleet:
    def __init__(self, node: Node, cfg: Config, layout: NodeLayout, ranks: int) -> None:
        self.layout = layout
        self.stage: Stage = "starting"
        self.groups: list[Group] = []
        self.api_servers: list[ApiServer] = []
        self.roster = Roster(cfg, layout, joined=node.joined)
        self.from_head = HeadReply()  # empty unless this launcher has joined one that answers
        self.names = [cfg.served_model_name or cfg.model]
        self.spare_models: dict[str, str] = {}  # served although no rank of ours may run them
        self.folder_without_ranks: str | None = None  # the model of a head that has no ranks
        self.changing_model = False
        self.adapters = Adapters(0, {})
        self.ready_signal = IPCSignal(READY_SIGNAL, np.zeros(max(ranks, 1), np.int32), np.int32, node.suffix)
        self._node = node
        self._loading = asyncio.Semaphore(cfg.start_concurrency or MAX_RANKS)
        self.version = 0
        self._others: list[Member] | None = None  # kept between changes, since each report needs them
        self._publishing = False
        node.listeners.append(self._on_change)

    @property
    def children(self) -> list[ApiServer | Group]:
        return [*self.api_servers, *self.groups]

    @property
    def ranks(self) -> list[Rank]:
        """This launcher's own."""
        return [rank for group in self.groups for rank in group.ranks]

    @property
    def members(self) -> list[Member]:
        """On a head, the ranks of all launchers."""
        if self._others is None:
            self._others = self.roster.members(len(self.ranks))
        own = [rank.member() for rank in self.ranks]
        return as_units(sorted(own + self._others, key=lambda member: member.rank))

    @property
    def ready_ranks(self) -> int:
        return sum(member.state == "ready" for member in self.members)

    @property
    def busy_ranks(self) -> set[int]:
        """Those whose group an API server still uses."""
        members, busy = self.members, {rank for pulse in self.pulses for rank in pulse.busy_ranks}
        groups = {member.group for member in members if member.rank in busy}
        return {member.rank for member in members if member.group in groups}

    @property
    def models(self) -> dict[str, str]:
        return {group.release.version: str(group.release.folder) for group in self.groups} | self.spare_models

    @property
    def parts(self) -> list[GroupPart]:
        return [group.span.part for group in self.groups if group.span]

    def parts_elsewhere(self) -> list[GroupPart]:
        """Other nodes' shares of groups that span several."""
        guests = self.roster.guests.values()
        return [*self.from_head.parts, *(part for guest in guests for part in guest.report.parts)]

    @property
    def pulses(self) -> list[GatewayHeartbeat]:
        return list(filter(None, [self.from_head.pulse, *(server.pulse for server in self.api_servers)]))

    @property
    def is_heard(self) -> bool:
        """Whether all API servers are up, or the head that stands in for them answers."""
        return len(self.pulses) == (1 if self._node.joined else len(self.api_servers))

    @property
    def acknowledged(self) -> bool:
        """Whether every running API server acts on all changes so far."""
        return all(pulse.version == self.version for pulse in self.pulses)

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        self._node.changed()

    def set_adapter(self, order: SetAdapter) -> None:
        calls = {**self.adapters.calls, order.name: order.call}
        now = max(time.time_ns(), self.adapters.changed_ns + 1)  # an earlier head's clock may have been ahead
        self.adopt_adapters(Adapters(now, {name: call for name, call in calls.items() if call}))

    def adopt_adapters(self, adapters: Adapters) -> None:
        """Every launcher keeps the newest list, so a head that restarts gets it back from those that join."""
        if adapters.changed_ns > self.adapters.changed_ns:
            self.adapters = adapters
            self._node.changed()

    def add(self, plans: Iterable[RankPlan], release: Release) -> list[Group]:
        """Starts these ranks in parallel."""
        added = [
            Group(
                self._node,
                [Rank(self._node, plan, self.ready_signal) for plan in part],
                self._loading,
                release,
                Span(number, self.layout, self.parts_elsewhere)
                if len(nodes_of(number, self.layout)) > 1
                else None,
            )
            for number, part in groupby(plans, lambda plan: plan.group)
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
        models = self.models
        return Membership(
            version=self.version,
            stage=self.stage,
            members=self.members,
            api_servers=[server.info() for server in self.api_servers],
            names=self.names,
            models=models,
            awaited_model=None if self.changing_model else next(iter(models), None),
            adapters=self.adapters,
        )

    def _on_change(self) -> None:
        self.version += 1
        self._others = None
        if not self._publishing:
            # Deferred, so that a change in several steps is seen only when whole.
            self._publishing = True
            asyncio.get_running_loop().call_soon(self._publish)

    def _publish(self) -> None:
        self._publishing = False
        line = to_line(self.membership())
        for server in self.api_servers:
            server.tell(line)
