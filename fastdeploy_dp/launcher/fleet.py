"""Read-only answers to questions about the two states, such as which ranks are ready."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from msgspec.structs import replace

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.ipc.cluster import Backup, GroupPart
from fastdeploy_dp.ipc.control import (
    ApiServerInfo,
    GatewayHeartbeat,
    InjectFault,
    Member,
    Membership,
    RankId,
    RankState,
    Stage,
)
from fastdeploy_dp.launcher.admin.operation import Operation
from fastdeploy_dp.launcher.state import Desired, GroupStatus, Observed

_PUBLIC_STAGES: dict[str, Stage] = {"starting": "starting", "serving": "serving"}


class Fleet:
    """It caches its answers, so make a new one after the states have changed."""

    def __init__(self, desired: Desired, observed: Observed) -> None:
        self.desired = desired
        self.observed = observed
        self.node = desired.node
        self.cfg = desired.node.cfg

    @property
    def is_stopping(self) -> bool:
        return self.observed.stage in ("stopping", "stopped")

    @property
    def operation(self) -> Operation | None:
        """The restart or scale that is under way. Only a drill's faults may run beside one."""
        operations = self.desired.operations.values()
        return next((each for each in operations if not isinstance(each.command, InjectFault)), None)

    # Ranks.

    @property
    def own_plans(self) -> list[RankPlan]:
        return [plan for spec in self.desired.groups.values() for plan in spec.plans]

    @cached_property
    def members(self) -> list[Member]:
        """This launcher's ranks, by number. On a head, also those of the worker nodes."""
        members = [*map(self._own_member, self.own_plans), *self.observed.registry.members()]
        return _with_group_states(sorted(members, key=lambda member: member.rank))

    def _own_member(self, plan: RankPlan) -> Member:
        rank, state = self.observed.ranks[plan.local_rank], _public_state(self.observed.groups[plan.group])
        process, serving = rank.process, state in ("ready", "draining")
        is_paused = state == "ready" and process is not None and process.rank_heartbeat.is_paused
        # While it serves, API servers add the tokens of its own load reports.
        unreported = process.rank_heartbeat.load.prefill_tokens if process and not serving else 0
        return Member(
            rank=plan.rank,
            role=plan.role,
            state="draining" if is_paused else state,
            devices=plan.devices,
            group=plan.group,
            pid=process.live_pid if process else None,
            restarts=max(rank.starts - 1, 0),
            crashes=rank.crashes,
            last_error=rank.last_error,
            announcement=process.announcement if process and serving else None,
            node_id=plan.node_id,
            earlier_prefill_tokens=rank.earlier_prefill_tokens + unreported,
            id=RankId(self.node.name, plan.local_rank, rank.incarnation),
            killed_from_outside=rank.killed_from_outside,
        )

    def members_of(self, group: int) -> list[Member]:
        return [member for member in self.members if member.group == group]

    def label(self, group: int) -> str:
        """How messages name a group: "rank 3", or "ranks 4-7"."""
        return name_ranks([member.rank for member in self.members_of(group)])

    @property
    def ready_ranks(self) -> int:
        return sum(member.state == "ready" for member in self.members)

    @cached_property
    def ready_groups(self) -> set[int]:
        return {member.group for member in self.members if member.state == "ready"}

    def is_reachable(self, group: int) -> bool:
        """Whether this launcher or a connected worker runs some of the group's ranks."""
        return any(member.id for member in self.members_of(group))

    def backup_for(self, groups: Collection[int]) -> Backup:
        """Whether other ranks can take the requests while these groups are down."""
        states = {member.state for member in self.members if member.group not in groups and member.id}
        elsewhere = self.observed.head.reply.backup if self.observed.head else "none"
        if "ready" in states or elsewhere == "ready":
            return "ready"
        return "starting" if states & {"starting", "restarting"} else elsewhere

    @property
    def own_parts(self) -> list[GroupPart]:
        """This node's shares of the groups that span nodes."""
        return [status.part for status in self.observed.groups.values() if status.part]

    @cached_property
    def other_parts(self) -> list[GroupPart]:
        if head := self.observed.head:
            return head.reply.parts
        return [part for worker in self.observed.registry.workers.values() for part in worker.report.parts]

    # Models.

    @cached_property
    def model_folders(self) -> dict[str, str]:
        """Each model version that API servers may need, the committed one first."""
        model = self.desired.model
        if model.release is None:
            return {}
        if not self.node.plan.ranks:  # a ServerPool's head serves whatever its first worker has
            return dict.fromkeys(self.observed.registry.model_versions, model.release.folder)
        releases = [model.release, *(status.release for status in self.observed.groups.values())]
        if model.prepared and self.operation and self.operation.is_rolling_out:
            releases.append(model.prepared)
        return {release.version: release.folder for release in releases}

    # API servers.

    @cached_property
    def _heartbeats(self) -> list[GatewayHeartbeat | None]:
        """One for each running API server, or None until it has sent one. On a worker node, the head's."""
        if head := self.observed.head:
            return [head.reply.heartbeat] if head.reply.heartbeat else []
        processes = self.observed.api_processes.values()
        return [
            process.gateway_heartbeat for process in processes if not (process.exit or process.unkillable)
        ]

    @property
    def heartbeats(self) -> list[GatewayHeartbeat]:
        return [heartbeat for heartbeat in self._heartbeats if heartbeat]

    @property
    def all_api_servers_are_up(self) -> bool:
        return len(self.heartbeats) == (1 if self.node.is_worker else len(self.node.api_ports))

    @cached_property
    def acknowledged(self) -> bool:
        """Whether every running API server acts on the present state, so that its heartbeat is current."""
        version = self._membership.version
        return self.is_published and all(beat and beat.version == version for beat in self._heartbeats)

    @cached_property
    def busy_groups(self) -> set[int]:
        """Those on which an API server still has requests."""
        busy = {rank for heartbeat in self.heartbeats for rank in heartbeat.busy_ranks}
        return {member.group for member in self.members if member.rank in busy}

    @property
    def versions_in_use(self) -> set[str]:
        return {version for heartbeat in self.heartbeats for version in heartbeat.models_in_use}

    # The membership.

    @property
    def is_published(self) -> bool:
        return self._membership == self.observed.published

    def next_membership(self) -> Membership:
        """The present state, under the version that it has or will get when it is published."""
        return replace(self._membership, version=self._membership.version + (not self.is_published))

    @cached_property
    def _membership(self) -> Membership:
        observed, folders = self.observed, self.model_folders
        pids = {index: process.live_pid for index, process in observed.api_processes.items()}
        return Membership(
            version=observed.published.version if observed.published else 0,
            stage=_PUBLIC_STAGES.get(observed.stage, "draining"),
            members=self.members,
            api_servers=[
                ApiServerInfo(pids.get(index), port, observed.api_servers[index].restarts)
                for index, port in enumerate(self.node.api_ports)
            ],
            names=list(self.desired.model.names),
            models=folders,
            default_version=next(iter(folders)) if len(folders) == 1 else None,
            adapters=self.desired.adapters,
        )


def name_ranks(numbers: Iterable[int]) -> str:
    first, *others = sorted(numbers)
    if not others:
        return f"rank {first}"
    if others[-1] - first == len(others):
        return f"ranks {first}-{others[-1]}"
    return f"ranks {', '.join(map(str, [first, *others]))}"


def _public_state(status: GroupStatus) -> RankState:
    if status.phase == "ready":
        return "ready"
    if status.phase == "draining":
        return "draining"
    return "failed" if status.has_failed else "restarting" if status.has_stopped else "starting"


def _with_group_states(members: list[Member]) -> list[Member]:
    """A group that spans nodes serves only while all its parts do, so each rank shows the worst state."""
    states = defaultdict(set)
    for member in members:
        states[member.group].add(member.state)

    def adjusted(member: Member) -> Member:
        if len(states[member.group]) == 1:
            return member
        down = states[member.group] - {"ready", "draining"}
        if down and member.state not in down:
            state = "starting" if down == {"starting"} else "restarting"
            return replace(member, state=state, announcement=None)
        return replace(member, state="draining") if member.state == "ready" else member

    return [adjusted(member) for member in members]
