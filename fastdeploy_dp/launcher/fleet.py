"""Read-only answers to questions about the state, such as which ranks are ready."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

from msgspec.structs import replace

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.experts.placement import as_waiting, lost_without, peers_of, share_of, with_expert_states
from fastdeploy_dp.ipc.cluster import (
    Backup,
    ClusterView,
    GroupPart,
    GroupReport,
    Pending,
    Usage,
    WorkerReport,
)
from fastdeploy_dp.ipc.control import ApiServerInfo, Member, Membership, RankId, RankState, ServedModel, Stage
from fastdeploy_dp.ipc.experts import ExpertPeer
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import Group, Model, State
from fastdeploy_dp.launcher.turns import Turns, backup_among, decide_turns, name_ranks

_PUBLIC_STAGES: dict[str, Stage] = {"starting": "starting", "serving": "serving"}


class Fleet:
    """It caches its answers, so make a new one after the state has changed."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.node = state.node

    # Ranks.

    @property
    def own_plans(self) -> list[RankPlan]:
        return [plan for group in self.state.groups.values() for plan in group.plans]

    @property
    def all_plans(self) -> list[RankPlan]:
        """Including those of the models that have yet to be fetched."""
        return [*self.own_plans, *(plan for model in self.state.models.values() for plan in model.planned)]

    @cached_property
    def members(self) -> list[Member]:
        """This launcher's ranks, by number. On a head, also those of the worker nodes."""
        members = [*map(self._own_member, self.own_plans), *self.state.registry.members(self.model_folders)]
        members.sort(key=lambda member: member.rank)
        if not self.spreads_experts:
            return _with_group_states(members)
        if (release := self.state.model.release) and release.experts:
            # The ranks of an absent node have the plan's groups, which the model has split.
            members = [member if member.id else replace(member, group=member.rank) for member in members]
        return with_expert_states(_with_group_states(members), [*members, *self._expert_members_elsewhere])

    def _own_member(self, plan: RankPlan) -> Member:
        slot, group = self.state.slots[plan.local_rank], self.state.groups[plan.group]
        state = _public_state(group)
        process, serving = slot.process, state in ("ready", "draining")
        is_paused = serving and process is not None and process.rank_heartbeat.is_paused
        # While it serves, API servers add the tokens of its own load reports.
        unreported = process.rank_heartbeat.load.prefill_tokens if process and not serving else 0
        experts, has_process = self.release_of(group).experts, group.phase not in ("waiting", "stopping")
        node_is_leaving = bool(self.state.cfg.head) and self.state.stage == "draining"
        member = Member(
            rank=plan.rank,
            role=plan.role,
            state="draining" if is_paused else state,
            devices=plan.devices,
            group=plan.group,
            pid=process.live_pid if process else None,
            restarts=max(slot.starts - 1, 0),
            crashes=slot.crashes,
            last_error=slot.last_error,
            announcement=process.announcement if process and serving else None,
            node_id=plan.node_id,
            earlier_prefill_tokens=slot.earlier_prefill_tokens + unreported,
            id=RankId(self.node.name, plan.local_rank, slot.incarnation),
            killed_from_outside=slot.killed_from_outside,
            model=plan.model,
            phase=group.startup_phase(process) if state == "starting" or group.phase == "loading" else None,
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
        return name_ranks(member.rank for member in self.members_of(group))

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

    # Groups.

    def release_of(self, group: Group) -> Release:
        return self.state.models[group.model].releases[group.release]

    def pending(self, group: Group) -> Pending | None:
        """How it differs from its spec."""
        model = self.state.models[group.model]
        if model.is_leaving or group.plans[0].replica >= (model.spec.ranks or 0):
            return "remove"
        if group.spec.disabled:
            return None if group.phase == "waiting" else "disable"
        if group.generation != group.spec.generation:
            return "restart"
        return "update" if model.release and group.release != model.rollout.release.id else None

    def _report(self, group: Group) -> GroupReport:
        model, pending = self.state.models[group.model], self.pending(group)
        latest, is_outdated = model.rollout.latest, group.release != model.rollout.release.id
        is_rolled_by_force = is_outdated and latest is not None and latest.force
        force = {
            "remove": model.is_leaving or model.spec.force_removals,
            "disable": group.spec.force,
            "restart": group.spec.force or is_rolled_by_force,
            "update": is_rolled_by_force,
            None: False,
        }[pending]
        was_updated = latest is not None and group.updated_by == latest.id
        progress = group.phase, pending, force, is_outdated, was_updated, group.start_failure, group.part
        return GroupReport(self.node.name, group.number, group.model, group.spec, *progress)

    @cached_property
    def own_reports(self) -> list[GroupReport]:
        return list(map(self._report, self.state.groups.values()))

    @cached_property
    def reports(self) -> dict[int, list[GroupReport]]:
        """For each group, one from each of its nodes that is within reach."""
        reports = {report.group: [report] for report in self.own_reports}
        for worker in self.state.registry.workers.values():
            for report in worker.report.groups:
                if report.group in worker.group_numbers:
                    reports.setdefault(worker.group_numbers[report.group], []).append(report)
        return reports

    def reports_of(self, model: int) -> dict[int, list[GroupReport]]:
        return {number: parts for number, parts in self.reports.items() if parts[0].model == model}

    def is_within_reach(self, group: int) -> bool:
        """Whether the launchers of all its ranks are."""
        return all(member.id for member in self.members_of(group))

    @cached_property
    def turns(self) -> Turns:
        """A worker node decides for itself only while it has no head."""
        if (head := self.state.head) and head.reply.usage:
            return Turns(set(head.reply.may_stop))
        turns = Turns()
        for key, model in self.state.models.items():
            groups = self.reports_of(key)
            if any(part.pending for parts in groups.values() for part in parts):
                of_model = decide_turns(model, groups, [m for m in self.members if m.model == key])
                turns.may_stop |= of_model.may_stop
                turns.uncovered |= of_model.uncovered
        return turns

    @property
    def stuck(self) -> dict[int, str]:
        head = self.state.head
        return head.reply.stuck if head and head.reply.usage else self.state.stuck

    def backup_for(self, groups: Collection[int]) -> Backup:
        """Whether other ranks can take the requests while these groups, all of one model, are down."""
        model = next((member.model for member in self.members if member.group in groups), None)
        here = backup_among(m for m in self.members if m.group not in groups and m.model == model)
        elsewhere = self.state.head.reply.backup if self.state.head else "none"
        return elsewhere if elsewhere == "ready" or here == "none" else here

    @cached_property
    def other_parts(self) -> list[GroupPart]:
        """The other nodes' shares of the groups that span nodes."""
        if head := self.state.head:
            return head.reply.parts
        reports = (worker.report for worker in self.state.registry.workers.values())
        return [group.part for report in reports for group in report.groups if group.part]

    # Expert parallelism in the built-in engine.

    @property
    def spreads_experts(self) -> bool:
        return any(each.experts for model in self.state.models.values() for each in model.releases.values())

    @property
    def _expert_members_elsewhere(self) -> list[Member]:
        """On a worker node. They get a group number that none of its own has."""
        others = self.state.head.expert_members if self.state.head else []
        return [replace(member, group=-1) for member in others]

    @cached_property
    def expert_members(self) -> list[Member]:
        """The ranks of all nodes, even on a worker node. Only their ids tell them apart there."""
        return [*self.members, *self._expert_members_elsewhere]

    @cached_property
    def expert_peers(self) -> dict[int, list[ExpertPeer]]:
        """By slot, for each of this launcher's ranks that has loaded its experts."""
        own = (m for m in self.members if m.expert_endpoint and m.id and m.id.node == self.node.name)
        return {member.id.slot: peers_of(member, self.expert_members) for member in own if member.id}

    def last_copies(self, groups: Collection[int]) -> set[int]:
        """The experts that no rank outside these groups would answer for."""
        return lost_without([m for m in self.members if m.group in groups], self.expert_members)

    def has_lost_experts(self, group: Group) -> bool:
        """Whether some expert of its release is on no rank any more, not even on one that is restarting."""
        experts = self.release_of(group).experts
        shares = (m.experts for m in self.expert_members if m.experts and m.experts.of == experts)
        return experts is not None and len({each for share in shares for each in share.ids}) < experts.total

    def has_last_copies(self, node: str) -> bool:
        """Whether the requests on other launchers' ranks depend on this one's experts."""
        own = [member for member in self.members if member.experts and member.id and member.id.node == node]
        return bool(own and lost_without(own, self.expert_members))

    # Models.

    def models_named(self, name: str | None) -> list[Model]:
        """All of them if `name` is None. Raises OperationError."""
        models = [model for model in self.state.models.values() if not model.is_leaving]
        # A name that one model had earlier may since have been given to another.
        found = [m for m in models if name in m.cfg.names] or [m for m in models if name in (None, *m.names)]
        if not found:
            raise OperationError(
                f"there is no model {name}; choose from {', '.join(m.names[0] for m in models)}"
            )
        return found

    def groups_of(self, model: int) -> list[Group]:
        return [group for group in self.state.groups.values() if group.model == model]

    def plans_of(self, model: int) -> tuple[RankPlan, ...]:
        plans = (plan for plan in self.all_plans if plan.model == model)
        return tuple(sorted(plans, key=lambda plan: plan.replica))

    @cached_property
    def model_folders(self) -> dict[str, str]:
        """Each model version that API servers may need."""
        models = self.state.models.values()
        return {version: each.folder for model in models for version, each in self._by_version(model).items()}

    def _by_version(self, model: Model) -> dict[str, Release]:
        """The releases that ranks may run. The committed one comes first."""
        if not model.committed:
            return {}
        if not self.node.plan.ranks:  # a ServerPool's head serves whatever its first worker has
            return dict.fromkeys(self.state.registry.model_versions, model.releases[model.committed])
        requested = model.rollout.requested
        ids = [model.committed, *(each for each in model.releases if not requested or each != requested.id)]
        return {model.releases[each].version: model.releases[each] for each in ids}

    def _served(self, model: Model) -> ServedModel:
        error = None
        if len(self.state.models) > 1:  # requests that wait for it would use up the others' places
            own = [member for member in self.members if member.model == model.key]
            failure = model.fetch_failure or (model.scale_failure if model.is_leaving else None)
            error = failure.summary if failure else None
            if own and all(member.state == "failed" for member in own):
                error = f"rank {own[0].rank} {own[0].last_error}"
        releases = self._by_version(model)
        return ServedModel(
            model.key,
            list(model.names),
            model.first_name,
            list(releases),
            error,
            model.is_leaving,
            progress=None if model.committed else model.builds.get(model.rollout.release.id),
            version_names={
                version: model.names[0] if model.cfg.attach or len(releases) == 1 else each.asked.names[0]
                for version, each in releases.items()
            },
        )

    # API servers.

    @property
    def view(self) -> ClusterView | None:
        """Only on a worker node that serves the API."""
        return self.state.head.view if self.state.head else None

    @cached_property
    def own_usages(self) -> list[Usage | None]:
        """One for each API server that runs on this node, or None until it has sent a heartbeat."""
        ids = {member.rank: member.id for member in self.state.sent.members} if self.state.sent else {}
        running = (each for each in self.state.api_processes.values() if not (each.exit or each.unkillable))
        usages: list[Usage | None] = []
        for beat in (process.gateway_heartbeat for process in running):
            busy = list(filter(None, map(ids.get, beat.busy_ranks))) if beat else []
            usages.append(Usage(beat.version, beat.open_requests, busy, beat.models_in_use) if beat else None)
        return usages

    @cached_property
    def _usages(self) -> list[Usage | None]:
        """Those of all API servers that may use our ranks."""
        if head := self.state.head:
            return [*self.own_usages, *filter(None, [head.reply.usage])]
        reports = (worker.report for worker in self.state.registry.workers.values())
        return [*self.own_usages, *filter(None, map(self._usage_of_worker, reports))]

    def _usage_of_worker(self, report: WorkerReport) -> Usage | None:
        if not (usage := report.usage):
            return None
        version, name = self._membership.version, self.node.name
        is_current = report.membership.view_id == f"{name}/{version}" and usage.version != -1
        # When the head drains, it waits only for the requests that need its own ranks.
        needed = (
            usage.busy if self.has_last_copies(name) else [each for each in usage.busy if each.node == name]
        )
        return replace(usage, version=version if is_current else -1, open_requests=len(needed))

    @property
    def usages(self) -> list[Usage]:
        return list(filter(None, self._usages))

    @property
    def all_api_servers_are_up(self) -> bool:
        has_joined = self.state.head is None or self.state.head.reply.usage is not None
        return has_joined and sum(map(bool, self.own_usages)) >= len(self.node.api_ports)

    @cached_property
    def acknowledged(self) -> bool:
        """Whether every running API server acts on the present state, so that its usage is current."""
        version = self._membership.version
        return self.is_published and all(usage and usage.version == version for usage in self._usages)

    @cached_property
    def busy_groups(self) -> set[int]:
        """Those on which an API server still has requests."""
        busy = {each for usage in self.usages for each in usage.busy}
        return {member.group for member in self.members if member.id in busy}

    @property
    def served_versions(self) -> set[str]:
        """The model versions that some ready rank has, on any node."""
        own = {m.announcement.model_version for m in self.members if m.announcement and m.state == "ready"}
        return own.union(self.state.head.reply.served_versions if self.state.head else ())

    @property
    def versions_in_use(self) -> set[str]:
        return {version for usage in self.usages for version in usage.models_in_use}

    # The membership.

    @cached_property
    def is_published(self) -> bool:
        return self._membership == self.state.published

    def next_membership(self) -> Membership:
        """The present state, under the version that it has or will get when it is published."""
        return replace(self._membership, version=self._membership.version + (not self.is_published))

    @cached_property
    def _membership(self) -> Membership:
        state, swap, view = self.state, self.state.api_swap, self.view
        stores = (worker.report.store_address for worker in state.registry.workers.values())
        return Membership(
            version=state.published.version if state.published else 0,
            stage=_PUBLIC_STAGES.get(state.stage, "draining"),
            members=self.members,
            api_servers=[self._api_server(index, port) for index, port in enumerate(self.node.api_ports)],
            models=self.model_folders,
            adapters=state.adapters,
            served=list(map(self._served, state.models.values())),
            launcher_version=state.version,
            controller_pid=state.controller_pid,
            settings_version=state.settings_version,
            retiring_row=swap.row if swap and swap.phase == "retiring" else None,
            view_id=view.id if view else "",
            peer_stores=view.stores if view else list(filter(None, stores)),
        )

    def _api_server(self, index: int, port: int) -> ApiServerInfo:
        server = self.state.api_servers[index]
        process = self.state.api_processes.get(server.row)
        pid, version = (process.live_pid, process.version) if process else (None, None)
        return ApiServerInfo(pid, port, server.restarts, version)

    def for_api_servers(self, membership: Membership) -> Membership:
        """On a worker node, they get the ranks of all nodes, in the deployment's numbers."""
        if not (view := self.view):
            has_peers = any(worker.report.usage for worker in self.state.registry.workers.values())
            own = [member for member in membership.members if member.id and member.id.node == self.node.name]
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


def _public_state(group: Group) -> RankState:
    if group.spec.disabled and group.phase == "waiting":
        return "disabled"
    if group.phase == "ready":
        return "ready"
    if group.phase == "draining":
        return "draining"
    return "failed" if group.has_failed else "restarting" if group.has_stopped else "starting"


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
