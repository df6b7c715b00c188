"""The one writer of the launcher's state: it records events, and applies what `reconcile` asks for."""

from typing import Protocol

from msgspec.structs import replace

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.ipc.cluster import HeadReply
from fastdeploy_dp.ipc.control import Done, Failed, Membership, Progress
from fastdeploy_dp.launcher import actions
from fastdeploy_dp.launcher.cluster.group_barrier import first_part
from fastdeploy_dp.launcher.events import LauncherEvent, is_routine, record
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.reconcile import reconcile
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import (
    NEXT_PHASES,
    Desired,
    GroupSpec,
    GroupStatus,
    ModelTarget,
    Observed,
    Process,
    ProcessKey,
    RankStatus,
)


class Effects(Protocol):
    """The world outside the states. No method waits, and results come back later as events."""

    def log(self, text: str) -> None: ...

    def answer(self, command_id: str, reply: Progress | Done | Failed) -> None: ...

    def publish(self, membership: Membership) -> None: ...

    def announce_serving(self, fleet: Fleet) -> None: ...

    def start_ranks(self, plans: tuple[RankPlan, ...], release: Release, incarnations: list[int]) -> None: ...

    def start_api_server(self, index: int, row: int) -> None: ...

    def stop_process(self, key: ProcessKey, *, gracefully: bool) -> None: ...

    def signal_process(self, key: ProcessKey, signal: int) -> None: ...

    def build_release(self, request: actions.BuildRelease | actions.ResizeRelease) -> None: ...

    def probe_address(self, worker: str, address: str) -> None: ...

    def hand_over(self, command_id: str, *, back: bool) -> None: ...


class Controller:
    def __init__(self, desired: Desired, observed: Observed, effects: Effects) -> None:
        self._desired = desired
        self._observed = observed
        self._effects = effects
        self.fleet = Fleet(desired, observed)  # for readers; replaced whenever the states change

    def handle(self, event: LauncherEvent, now: float) -> bool:
        """Returns whether `settle` should be called soon."""
        changed = not is_routine(self.fleet, event)
        for action in record(self.fleet, event, now):
            self._apply(action, now)
            changed = True
        if changed:
            self.fleet = Fleet(self._desired, self._observed)
        return changed

    def settle(self, now: float) -> None:
        """Reconciles until nothing more can be done, and then tells the API servers what has changed."""
        while True:
            while todo := reconcile(self._desired, self._observed, now):
                for action in todo:
                    self._apply(action, now)
            self.fleet = Fleet(self._desired, self._observed)
            if self.fleet.is_published:
                return
            # Only now, so that a change in several steps is seen whole. With no API server up to wait
            # for, publishing is all that a drain needs, so the loop goes round once more.
            self._observed.published = self.fleet.next_membership()
            self._effects.publish(self.fleet.with_other_nodes(self._observed.published))

    def _apply(self, action: actions.Action, now: float) -> None:
        desired, observed, effects = self._desired, self._observed, self._effects
        match action:
            case actions.SetModel():
                self._set_model(action.model)
            case actions.ForgetModel():
                del desired.models[action.key]
            case actions.SetSettings():
                desired.node = replace(desired.node, cfg=action.cfg)
                desired.credentials, desired.loaded = action.credentials, action.loaded
                desired.settings_version += 1
            case actions.SetAdapters():
                desired.adapters = action.adapters
            case actions.SetStop():
                desired.stop = action.how
            case actions.AddGroup():
                self._add_group(action.group, action.spec)
            case actions.SetGroupSpec():
                desired.groups[action.group] = action.spec
            case actions.ForgetGroup():
                del desired.groups[action.group], observed.groups[action.group]
            case actions.SetOperation():
                desired.operations[action.operation.id] = action.operation
            case actions.AnswerCommand():
                self._answer(action.command_id, action.reply)
            case actions.SetStage():
                observed.stage, observed.stage_since = action.stage, now
                observed.failure = observed.failure or action.failure
            case actions.SetGroupStatus():
                self._set_group_status(action.group, action.status)
            case actions.SetApiServerStatus():
                observed.api_servers[action.index] = action.status
            case actions.SetApiSwap():
                observed.api_swap = action.swap
            case actions.ForgetBuild():
                observed.builds.pop(action.build_id, None)
            case actions.RecordError():
                self._record_error(action)
            case actions.RemoveWorker():
                observed.registry.remove(action.name, action.reason, now)
            case actions.LoseHead():
                assert observed.head
                observed.head.reply, observed.head.trouble = HeadReply(), action.trouble
            case actions.Log():
                effects.log(action.text)
            case actions.AnnounceServing():
                observed.has_announced = True
                effects.announce_serving(Fleet(desired, observed))
            case actions.StartRanks():
                self._start_ranks(action.group, now)
            case actions.StopRanks():
                self._stop_ranks(action.group)
            case actions.SignalRank():
                effects.signal_process(ProcessKey("rank", action.slot), action.signal)
            case actions.StartApiServer():
                observed.api_processes[action.row] = Process(now, now)
                effects.start_api_server(action.index, action.row)
            case actions.StopApiServer():
                effects.stop_process(ProcessKey("api", action.row), gracefully=action.gracefully)
            case actions.BuildRelease() | actions.ResizeRelease():
                observed.builds[action.build_id] = None
                effects.build_release(action)
            case actions.HandOver():
                observed.hand_over = None
                effects.hand_over(action.command_id, back=action.back)
            case actions.ProbeAddress():
                observed.registry.workers[action.worker].begin_probe(action.address)
                effects.probe_address(action.worker, action.address)
            case _:
                raise TypeError(f"{action} is not an action that the controller knows")

    def _set_model(self, model: ModelTarget) -> None:
        desired, earlier = self._desired, self._desired.models.get(model.key)
        desired.settings_version += earlier is None or earlier.cfg is not model.cfg
        desired.models[model.key], desired.last_model_key = model, max(model.key, desired.last_model_key)

    def _add_group(self, group: int, spec: GroupSpec) -> None:
        part = None if spec.release.experts else first_part(group, self._desired.node.layout)
        self._desired.groups[group] = spec
        self._observed.groups[group] = GroupStatus(spec.generation, spec.wanted_release, part=part)
        for plan in spec.plans:
            earlier = self._observed.ranks.get(plan.local_rank, RankStatus())
            # A process that has outlived SIGKILL still blocks the slot.
            survivor = earlier.process if earlier.process and not earlier.process.gone else None
            self._observed.ranks[plan.local_rank] = RankStatus(survivor, earlier.incarnation)

    def _record_error(self, action: actions.RecordError) -> None:
        rank = self._observed.ranks[action.slot]
        rank.last_error = action.error
        if action.is_new_crash:
            rank.crashes += 1
            rank.killed_from_outside = bool(rank.process and rank.process.killed)

    def _set_group_status(self, group: int, status: GroupStatus) -> None:
        phase = self._observed.groups[group].phase
        if status.phase != phase and status.phase not in NEXT_PHASES[phase]:
            raise RuntimeError(f"group {group} cannot go from {phase} to {status.phase}")
        self._observed.groups[group] = status

    def _start_ranks(self, group: int, now: float) -> None:
        plans = self._desired.groups[group].plans
        ranks = [self._observed.ranks[plan.local_rank] for plan in plans]
        for rank in ranks:
            if rank.process:
                rank.earlier_prefill_tokens += rank.process.rank_heartbeat.load.prefill_tokens
            rank.process = Process(now, now)
            rank.incarnation += 1
            rank.starts += 1
        release = self._observed.groups[group].release
        self._effects.start_ranks(plans, release, [rank.incarnation for rank in ranks])

    def _stop_ranks(self, group: int) -> None:
        for plan in self._desired.groups[group].plans:
            process = self._observed.ranks[plan.local_rank].process
            if process and not process.gone:
                process.unkillable = False  # until this attempt shows otherwise
                self._effects.stop_process(ProcessKey("rank", plan.local_rank), gracefully=True)

    def _answer(self, command_id: str, reply: Progress | Done | Failed) -> None:
        if not isinstance(reply, Progress):
            self._desired.operations.pop(command_id, None)
            self._observed.builds.pop(command_id, None)
        self._effects.log(reply.message.partition("\n")[0] if isinstance(reply, Failed) else reply.text)
        head = self._observed.head
        if head and command_id in head.results:
            head.results[command_id].append(reply)  # the next report carries it
        else:
            self._effects.answer(command_id, reply)
