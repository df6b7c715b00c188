"""What the rules and the commands work with: the state, what follows from it, the time, and the effects."""

from collections.abc import Collection, Generator
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fastdeploy_dp.experts.placement import lost_without, peers_of
from fastdeploy_dp.ipc.cluster import ApiUsage, GroupPart, GroupReport, WorkerReport
from fastdeploy_dp.ipc.control import Done, EngineAnswers, Failed, Member, Membership, Progress
from fastdeploy_dp.ipc.experts import ExpertPeer
from fastdeploy_dp.ipc.messages import EngineAnswer
from fastdeploy_dp.ipc.weights import model_version_of
from fastdeploy_dp.launcher.events import Answer, Effect
from fastdeploy_dp.launcher.membership import list_members, make_membership
from fastdeploy_dp.launcher.parent_link import Log, NotifySystemd
from fastdeploy_dp.launcher.state import Group, Model, Stage, State
from fastdeploy_dp.launcher.turns import Turns, decide_turns

# A command that has edited the spec. It yields for as long as its condition does not hold.
Waiting = Generator[None, None, Done | Failed]


class Context:
    def __init__(self, state: State) -> None:
        self.state = state
        self.fleet = Fleet(state)
        self.now = 0.0
        self.unix_time = 0.0  # at the latest tick
        self.effects: list[Effect] = []  # of the step under way
        self.commands: dict[str, Generator[None, None, Done | Failed | EngineAnswers]] = {}  # by id
        self.answers: dict[str, dict[int, EngineAnswer]] = {}  # to each command's CallRanks
        self.is_dirty = True  # whether the state has changed since the rules last ran

    def changed(self) -> None:
        """Call it after a change that was not made with `update`."""
        self.is_dirty, self.fleet = True, Fleet(self.state)

    def update(self, target: Struct, /, **changes: Any) -> None:
        """Sets fields of a part of the state."""
        for name, value in changes.items():
            if (old := getattr(target, name)) is not value and old != value:
                setattr(target, name, value)
                self.changed()

    def edit(self, model: Model, **changes: Any) -> None:
        """Sets fields of a model's spec."""
        self.update(model, spec=replace(model.spec, **changes))

    def enter(self, stage: Stage, failure: Failed | None = None) -> None:
        if stage == "stopping":
            self.do(NotifySystemd(["STOPPING=1"]))
        self.update(self.state, stage=stage, stage_since=self.now, failure=self.state.failure or failure)

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def log(self, text: str) -> None:
        self.do(Log(text))

    def report(self, text: str) -> None:
        """Logs it, and shows it to every operator who waits."""
        self.log(text)
        self.effects += [Answer(command_id, Progress(text)) for command_id in self.commands]


class Fleet:
    """The ranks and API servers of all nodes. It caches its answers, so each change makes a new one."""

    def __init__(self, state: State) -> None:
        self.state = state

    # Ranks.

    @cached_property
    def members(self) -> list[Member]:
        """This launcher's ranks, by number. On a head, also those of the worker nodes."""
        return list_members(self.state)

    @cached_property
    def everyone(self) -> list[Member]:
        """On a worker node, also the other nodes' ranks, as last heard."""
        return [*self.members, *self.state.other_members]

    def members_of(self, group: int) -> list[Member]:
        return [member for member in self.members if member.group == group]

    @property
    def ready_ranks(self) -> int:
        return sum(member.state == "ready" for member in self.members)

    @cached_property
    def membership(self) -> Membership:
        """The published one, or else the next to be published."""
        published = self.state.published
        present = make_membership(self.state, self.members, published.version if published else 0)
        return (
            published if published and present == published else replace(present, version=present.version + 1)
        )

    @cached_property
    def expert_peers(self) -> dict[int, list[ExpertPeer]]:
        """By slot, for each of this launcher's ranks that has loaded its experts."""
        own = (m for m in self.members if m.expert_endpoint and m.node == self.state.node.name)
        return {member.id.slot: peers_of(member, self.everyone) for member in own if member.id}

    def last_copies(self, groups: Collection[int]) -> set[int]:
        """The experts that no rank outside these groups would answer for."""
        return lost_without([m for m in self.members if m.group in groups], self.everyone)

    def has_last_copies(self, node: str) -> bool:
        """Whether the requests on other launchers' ranks depend on this one's experts."""
        own = [member for member in self.members if member.experts and member.node == node]
        return bool(own and lost_without(own, self.everyone))

    # Groups.

    @cached_property
    def reports(self) -> dict[int, list[GroupReport]]:
        """For each group, one from each of its nodes that is within reach."""
        reports = {number: [_report(self.state, group)] for number, group in self.state.groups.items()}
        for worker in self.state.workers.values():
            for report in worker.groups:
                reports.setdefault(report.group, []).append(report)
        return reports

    def reports_of(self, model: int) -> dict[int, list[GroupReport]]:
        return {number: parts for number, parts in self.reports.items() if parts[0].model == model}

    @cached_property
    def turns(self) -> Turns:
        """A worker node decides for itself only while it has no head."""
        if reply := self.state.head_reply:
            return Turns(set(reply.may_stop))
        turns = Turns()
        for key, model in self.state.models.items():
            groups = self.reports_of(key)
            if any(part.pending for parts in groups.values() for part in parts):
                decide_turns(model, groups, [m for m in self.members if m.model == key], turns)
        return turns

    @cached_property
    def other_parts(self) -> list[GroupPart]:
        """The other nodes' shares of the groups that span nodes."""
        if head := self.state.head:
            return head.reply.parts
        return [group.part for worker in self.state.workers.values() for group in worker.groups if group.part]

    # API servers.

    @cached_property
    def own_usages(self) -> list[ApiUsage | None]:
        """One for each API server that runs on this node, or None until it has sent a heartbeat."""
        ids = {member.rank: member.id for member in self.state.sent.members} if self.state.sent else {}
        running = (each for each in self.state.api_processes.values() if not (each.exit or each.unkillable))
        usages: list[ApiUsage | None] = []
        for beat in (process.gateway_heartbeat for process in running):
            busy = list(filter(None, map(ids.get, beat.busy_ranks))) if beat else []
            usages.append(
                ApiUsage(beat.version, beat.open_requests, busy, beat.models_in_use, beat.regressions)
                if beat
                else None
            )
        return usages

    @cached_property
    def usages(self) -> list[ApiUsage]:
        """Of all API servers that may use our ranks, on any node."""
        reply = self.state.head_reply
        workers = (self._usage_of_worker(worker.report) for worker in self.state.workers.values())
        return list(filter(None, [*self.own_usages, *workers, reply.usage if reply else None]))

    def _usage_of_worker(self, report: WorkerReport) -> ApiUsage | None:
        if not (usage := report.usage):
            return None
        version, name = self.membership.version, self.state.node.name
        is_current = report.membership.view_id == f"{name}/{version}" and usage.version != -1
        # When the head drains, it waits only for the requests that need its own ranks.
        needed = usage.busy if self.has_last_copies(name) else [id for id in usage.busy if id.node == name]
        return replace(usage, version=version if is_current else -1, open_requests=len(needed))

    @cached_property
    def acknowledged(self) -> bool:
        """Whether every running API server acts on the present state, so that its usage is current."""
        is_published, version = self.membership is self.state.published, self.membership.version
        return is_published and all(self.own_usages) and all(each.version == version for each in self.usages)

    @cached_property
    def busy_groups(self) -> set[int]:
        """Those on which an API server still has requests."""
        busy = {each for usage in self.usages for each in usage.busy}
        return {member.group for member in self.members if member.id in busy}

    @property
    def versions_in_use(self) -> set[str]:
        return {version for usage in self.usages for version in usage.models_in_use}

    def is_quiet(self, model: Model) -> bool:
        """Whether its pause has taken hold: every answer has ended, or can go on with any weights."""
        served = next(each for each in self.membership.served if each.key == model.key)
        in_use = {model_version_of(each) for each in self.versions_in_use if "@" in each}
        return bool(served.pause) and self.acknowledged and in_use.isdisjoint(served.versions)


def _report(state: State, group: Group) -> GroupReport:
    model, pending = state.models[group.model], state.pending(group)
    latest, is_outdated = model.rollout.latest, group.release != model.rollout.of(group.number).id
    is_rolled_by_force = is_outdated and latest is not None and latest.force
    force = {
        "remove": model.is_leaving or model.spec.force_removals,
        "disable": group.spec.force or group.spec.idle,
        "restart": group.spec.force or is_rolled_by_force,
        "update": is_rolled_by_force,
        None: False,
    }[pending]
    was_updated = latest is not None and group.updated_by == latest.id
    failure = group.start_failure or next(
        (Failed(f"rank {plan.rank} {error}") for plan, error in state.load_failures(group)), None
    )
    progress = group.phase, pending, force, is_outdated, was_updated, failure, group.part
    return GroupReport(state.node.name, group.number, group.model, group.spec, *progress)
