"""Read-only answers to questions about the two states, such as which ranks are ready."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from msgspec.structs import replace

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.experts.coverage import as_waiting, lost_without, peers_of, with_expert_states
from fastdeploy_dp.experts.placement import share_of
from fastdeploy_dp.ipc.cluster import Backup, ClusterView, GroupPart, WorkerReport
from fastdeploy_dp.ipc.control import (
    ApiServerInfo,
    GatewayHeartbeat,
    InjectFault,
    Member,
    Membership,
    RankId,
    RankState,
    ServedModel,
    Stage,
)
from fastdeploy_dp.ipc.experts import ExpertPeer
from fastdeploy_dp.launcher.admin.operation import Operation
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import Desired, GroupSpec, GroupStatus, ModelTarget, Observed, startup_phase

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
        """The command that is under way. Only a drill's faults may run beside one."""
        operations = self.desired.operations.values()
        return next((each for each in operations if not isinstance(each.command, InjectFault)), None)

    # Ranks.

    @property
    def own_plans(self) -> list[RankPlan]:
        return [plan for spec in self.desired.groups.values() for plan in spec.plans]

    @property
    def all_plans(self) -> list[RankPlan]:
        """Including those of the models that have yet to be fetched."""
        return [*self.own_plans, *(plan for model in self.desired.models.values() for plan in model.planned)]

    @cached_property
    def members(self) -> list[Member]:
        """This launcher's ranks, by number. On a head, also those of the worker nodes."""
        members = [*map(self._own_member, self.own_plans), *self.observed.registry.members()]
        members.sort(key=lambda member: member.rank)
        if not self.spreads_experts:
            return _with_group_states(members)
        if (release := self.desired.model.release) and release.experts:
            # The ranks of an absent node have the plan's groups, which the model has split.
            members = [member if member.id else replace(member, group=member.rank) for member in members]
        return with_expert_states(_with_group_states(members), [*members, *self._expert_members_elsewhere])

    def _own_member(self, plan: RankPlan) -> Member:
        rank, status = self.observed.ranks[plan.local_rank], self.observed.groups[plan.group]
        state = _public_state(self.desired.groups[plan.group], status)
        process, serving = rank.process, state in ("ready", "draining")
        is_paused = serving and process is not None and process.rank_heartbeat.is_paused
        # While it serves, API servers add the tokens of its own load reports.
        unreported = process.rank_heartbeat.load.prefill_tokens if process and not serving else 0
        experts, has_process = status.release.experts, status.phase not in ("waiting", "stopping")
        node_is_leaving = bool(self.cfg.head) and self.observed.stage == "draining"
        member = Member(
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
            model=plan.model,
            phase=startup_phase(status, process)
            if state == "starting" or status.phase == "loading"
            else None,
            is_paused=is_paused,
            code_version=process.version if process and process.live_pid else None,
            experts=share_of(experts, plan) if experts else None,
            expert_endpoint=process.expert_endpoint if process and has_process else None,
            experts_are_leaving=bool(experts) and (state == "draining" or node_is_leaving),
        )
        lacking = process.rank_heartbeat.lacking if process and serving else None
        return as_waiting(member, lacking) if lacking else member

    def members_of(self, group: int) -> list[Member]:
        return [member for member in self.members if member.group == group]

    def label(self, group: int) -> str:
        """How messages name a group: "rank 3", or "ranks 4-7"."""
        return name_ranks([member.rank for member in self.members_of(group)])

    @property
    def ready_ranks(self) -> int:
        return sum(member.state == "ready" for member in self.members)

    def ready_ranks_of(self, model: int) -> int:
        return sum(member.state == "ready" and member.model == model for member in self.members)

    @property
    def numbers_in_use(self) -> tuple[set[int], set[int]]:
        """Those of ranks, and those of groups."""
        pairs = [(m.rank, m.group) for m in self.members] + [(p.rank, p.group) for p in self.all_plans]
        return {rank for rank, _ in pairs}, {group for _, group in pairs}

    @cached_property
    def ready_groups(self) -> set[int]:
        return {member.group for member in self.members if member.state == "ready"}

    def is_reachable(self, group: int) -> bool:
        """Whether this launcher or a connected worker runs some of the group's ranks."""
        return any(member.id for member in self.members_of(group))

    def backup_for(self, groups: Collection[int]) -> Backup:
        """Whether other ranks can take the requests while these groups, all of one model, are down."""
        model = next((member.model for member in self.members if member.group in groups), None)
        states = {m.state for m in self.members if m.group not in groups and m.id and m.model == model}
        elsewhere = self.observed.head.reply.backup if self.observed.head else "none"
        if "ready" in states or elsewhere == "ready":
            return "ready"
        return "starting" if states & {"starting", "restarting", "waiting"} else elsewhere

    @property
    def own_parts(self) -> list[GroupPart]:
        """This node's shares of the groups that span nodes."""
        return [status.part for status in self.observed.groups.values() if status.part]

    @cached_property
    def other_parts(self) -> list[GroupPart]:
        if head := self.observed.head:
            return head.reply.parts
        return [part for worker in self.observed.registry.workers.values() for part in worker.report.parts]

    # Expert parallelism in the built-in engine.

    @property
    def spreads_experts(self) -> bool:
        return any(model.release and model.release.experts for model in self.desired.models.values())

    @property
    def _expert_members_elsewhere(self) -> list[Member]:
        return self.observed.head.expert_members if self.observed.head else []

    @cached_property
    def expert_members(self) -> list[Member]:
        """The ranks of all nodes, even on a worker node. Only their ids tell them apart there."""
        return [*self.members, *self._expert_members_elsewhere]

    @cached_property
    def expert_peers(self) -> dict[int, list[ExpertPeer]]:
        """By slot, for each of this launcher's ranks that has loaded its experts."""
        loaded = (member for member in self.members if member.expert_endpoint)
        return {
            m.id.slot: peers_of(m, self.expert_members)
            for m in loaded
            if m.id and m.id.node == self.node.name
        }

    def has_last_copies(self, node: str) -> bool:
        """Whether the requests on other launchers' ranks depend on this one's experts."""
        own = [member for member in self.members if member.experts and member.id and member.id.node == node]
        return bool(own and lost_without(own, self.expert_members))

    # Models.

    def models_named(self, name: str | None) -> list[ModelTarget]:
        """All of them if `name` is None. Raises OperationError."""
        models = self.desired.models.values()
        # A name that one model had earlier may since have been given to another.
        found = [m for m in models if name in m.cfg.names] or [m for m in models if name in (None, *m.names)]
        if not found:
            raise OperationError(
                f"there is no model {name}; choose from {', '.join(m.names[0] for m in models)}"
            )
        return found

    def groups_of(self, model: int) -> dict[int, GroupSpec]:
        return {number: spec for number, spec in self.desired.groups.items() if spec.model == model}

    def plans_of(self, model: int) -> tuple[RankPlan, ...]:
        plans = (plan for plan in self.all_plans if plan.model == model)
        return tuple(sorted(plans, key=lambda plan: plan.replica))

    def memory_share(self, model: int, added: int = 0) -> float:
        return (len(self.plans_of(model)) + added) / (len(self.all_plans) + added or 1)

    @cached_property
    def model_folders(self) -> dict[str, str]:
        """Each model version that API servers may need."""
        models = self.desired.models.values()
        return {v: release.folder for model in models for v, release in self._releases_of(model).items()}

    def _releases_of(self, model: ModelTarget) -> dict[str, Release]:
        """The committed version comes first."""
        if model.release is None:
            return {}
        if not self.node.plan.ranks:  # a ServerPool's head serves whatever its first worker has
            return dict.fromkeys(self.observed.registry.model_versions, model.release)
        statuses = (
            (spec, self.observed.groups[number]) for number, spec in self.groups_of(model.key).items()
        )
        releases = [
            model.release,
            *(s.release for spec, s in statuses if _public_state(spec, s) != "disabled"),
        ]
        # A worker node with API servers cannot tell when the other nodes' ranks begin to run it.
        if model.prepared and (self.view or (self.operation and self.operation.is_rolling_out)):
            releases.append(model.prepared)
        return {release.version: release for release in releases}

    def _served(self, model: ModelTarget) -> ServedModel:
        error = None
        if len(self.desired.models) > 1:  # requests that wait for it would use up the others' places
            own = [member for member in self.members if member.model == model.key]
            error = model.failure.message.partition("\n")[0] if model.failure else None
            if own and all(member.state == "failed" for member in own):
                error = f"rank {own[0].rank} {own[0].last_error}"
        releases = self._releases_of(model)
        names = {v: model.names[0] if model.cfg.attach else r.asked.names[0] for v, r in releases.items()}
        progress = self.observed.fetch_progress.get(model.build_id)
        return ServedModel(
            model.key,
            list(model.names),
            model.first_name,
            list(releases),
            error,
            model.is_leaving,
            progress,
            names,
        )

    # API servers.

    @property
    def view(self) -> ClusterView | None:
        """Only on a worker node that serves the API."""
        return self.observed.head.view if self.observed.head else None

    @cached_property
    def own_heartbeats(self) -> list[GatewayHeartbeat | None]:
        """One for each API server that runs on this node, or None until it has sent one."""
        processes = self.observed.api_processes.values()
        return [each.gateway_heartbeat for each in processes if not (each.exit or each.unkillable)]

    @cached_property
    def _heartbeats(self) -> list[GatewayHeartbeat | None]:
        """Those of all API servers that may use our ranks, in terms of our own ranks and membership."""
        own = self.own_heartbeats
        if view := self.view:
            own = [heartbeat and _in_own_numbers(heartbeat, view) for heartbeat in own]
        if head := self.observed.head:  # its reply stands in for the API servers of all other nodes
            return [*own, *filter(None, [head.reply.heartbeat])]
        workers = self.observed.registry.workers.values()
        return [*own, *filter(None, (self._of_worker(worker.report) for worker in workers))]

    def _of_worker(self, report: WorkerReport) -> GatewayHeartbeat | None:
        if not (heartbeat := report.heartbeat):
            return None
        version = self._membership.version
        is_current = report.membership.view_id == f"{self.node.name}/{version}"
        is_current &= heartbeat.version == report.membership.version
        # When the head drains, it waits only for the requests that need its own ranks.
        on_our_ranks = set(heartbeat.busy_ranks)
        if not self.has_last_copies(self.node.name):
            on_our_ranks &= {plan.rank for plan in self.own_plans}
        return replace(heartbeat, version=version if is_current else -1, open_requests=len(on_our_ranks))

    @property
    def heartbeats(self) -> list[GatewayHeartbeat]:
        return [heartbeat for heartbeat in self._heartbeats if heartbeat]

    @property
    def all_api_servers_are_up(self) -> bool:
        head = self.observed.head
        has_joined = head is None or head.reply.heartbeat is not None
        return has_joined and sum(map(bool, self.own_heartbeats)) >= len(self.node.api_ports)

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
        observed, swap, view = self.observed, self.observed.api_swap, self.view
        served = [self._served(model) for model in self.desired.models.values()]
        stores = (worker.report.store_address for worker in observed.registry.workers.values())
        return Membership(
            version=observed.published.version if observed.published else 0,
            stage=_PUBLIC_STAGES.get(observed.stage, "draining"),
            members=self.members,
            api_servers=[self._api_server(index, port) for index, port in enumerate(self.node.api_ports)],
            names=served[0].names,
            models=self.model_folders,
            adapters=self.desired.adapters,
            served=served,
            launcher_version=self.node.version,
            settings_version=self.desired.settings_version,
            retiring_row=swap.row if swap and swap.phase == "retiring" else None,
            view_id=view.id if view else "",
            peer_stores=view.stores if view else list(filter(None, stores)),
        )

    def _api_server(self, index: int, port: int) -> ApiServerInfo:
        status = self.observed.api_servers[index]
        process = self.observed.api_processes.get(status.row)
        pid, version = (process.live_pid, process.version) if process else (None, None)
        return ApiServerInfo(pid, port, status.restarts, version)

    def with_other_nodes(self, membership: Membership) -> Membership:
        """What API servers get. On a worker node, that has all nodes' ranks, in the deployment's numbers."""
        if not (view := self.view):
            has_peers = any(worker.report.heartbeat for worker in self.observed.registry.workers.values())
            ours = {plan.rank for plan in self.own_plans}
            own = [member for member in membership.members if member.rank in ours]
            return replace(membership, trial_ranks=_in_service(own)) if has_peers else membership
        own = [
            replace(member, rank=view.rank_numbers[member.rank], group=view.group_numbers[member.group])
            for member in membership.members
            if member.rank in view.rank_numbers
        ]
        members = sorted([*own, *view.others], key=lambda member: member.rank)
        return replace(membership, members=_with_group_states(members), trial_ranks=_in_service(own))


def _in_service(members: list[Member]) -> list[int]:
    return [member.rank for member in members if member.state not in ("failed", "disabled")]


def _in_own_numbers(heartbeat: GatewayHeartbeat, view: ClusterView) -> GatewayHeartbeat:
    """It also leaves out the model versions for which our ranks are not the last."""
    elsewhere = {m.announcement.model_version for m in view.others if m.announcement and m.state == "ready"}
    return replace(
        heartbeat,
        busy_ranks=[own for own, number in view.rank_numbers.items() if number in heartbeat.busy_ranks],
        models_in_use=[version for version in heartbeat.models_in_use if version not in elsewhere],
    )


def name_ranks(numbers: Iterable[int]) -> str:
    first, *others = sorted(numbers)
    if not others:
        return f"rank {first}"
    if others[-1] - first == len(others):
        return f"ranks {first}-{others[-1]}"
    return f"ranks {', '.join(map(str, [first, *others]))}"


def _public_state(spec: GroupSpec, status: GroupStatus) -> RankState:
    if spec.disabled and status.phase == "waiting":
        return "disabled"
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
