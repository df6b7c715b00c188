"""What each step of an operation edits in the desired state when it begins, and how it ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from fastdeploy_dp.config.plan import numbered
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.experts.placement import in_own_groups
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import RolloutOutcome
from fastdeploy_dp.launcher import expert_safety
from fastdeploy_dp.launcher.actions import (
    Action,
    AddGroup,
    AnswerCommand,
    HandOver,
    ResizeRelease,
    SetApiSwap,
    SetGroupSpec,
    SetModel,
)
from fastdeploy_dp.launcher.admin import operation as steps
from fastdeploy_dp.launcher.admin import reload_steps
from fastdeploy_dp.launcher.admin.operation import Operation
from fastdeploy_dp.launcher.admin.tasks import no_backup_error
from fastdeploy_dp.launcher.cluster.group_barrier import Barrier
from fastdeploy_dp.launcher.failure import FailureReport
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.local.api_server import begin_swap
from fastdeploy_dp.launcher.local.group import may_go_down
from fastdeploy_dp.launcher.models import build_request
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import GroupSpec, ModelTarget

KEPT_OUTCOMES = 8


@dataclass(frozen=True)
class StepResult:
    failure: FailureReport | None = None
    edits: tuple[Action, ...] = ()


def begin_step(fleet: Fleet, operation: Operation) -> Iterator[Action]:
    """This node's side of the step. Raises ConfigError for settings that are not valid."""
    step, groups, key = operation.steps[0], fleet.desired.groups, operation.model
    model = fleet.desired.models.get(key, fleet.desired.model)  # it may be one that is to be added
    match step:
        case steps.PrepareHere() if groups and model.release:
            reset = {"revision": "main"} if "model" in step.settings else {}
            cfg = Config(**{**vars(model.cfg), **reset, **step.settings})
            # The hub is asked again only for a new model or revision. A local folder is always checked again.
            source = cfg if step.settings.keys() & {"model", "revision"} else model.release.rank_cfg
            yield build_request(fleet, operation.id, key, cfg, source)
        case steps.Replace() if spec := groups.get(step.group):
            candidate = model.prepared if step.use_prepared else None
            generation = fleet.observed.groups[step.group].generation + 1
            yield SetGroupSpec(
                step.group,
                GroupSpec(spec.plans, spec.release, candidate, generation, step.plans, force=step.force),
            )
        case steps.SetDisabled() if spec := groups.get(step.group):
            generation = fleet.observed.groups[step.group].generation + 1
            yield SetGroupSpec(
                step.group, replace(spec, generation=generation, disabled=step.disabled, force=step.force)
            )
        case steps.Commit():
            yield from commit(fleet, model)
        case steps.SizeCaches() if model.release:
            running = tuple(groups[plan.group].wanted_release.rank_cfg for plan in fleet.plans_of(key))
            share = fleet.memory_share(key, len(step.added))
            yield ResizeRelease(operation.id, model.release, step.added, running, share)
        case steps.AddGroups():
            yield AnswerCommand(operation.id, control.Progress(f"starting {len(step.plans)} more"))
            yield from _add_groups(fleet, step, fleet.observed.builds[operation.id])
        case steps.RemoveGroup():
            yield SetGroupSpec(step.group, replace(groups[step.group], remove=True, force=step.force))
        case steps.AddModel():
            yield AnswerCommand(operation.id, control.Progress(f"starting {step.cfg.names[0]}"))
            yield reload_steps.add_model(fleet, key, step.cfg)
        case steps.RemoveModel():
            yield from reload_steps.remove_model(fleet, model)
        case steps.NoteChanges():
            yield reload_steps.note_changes(model, step.changes)
        case steps.ApplyLiveSettings():
            yield from reload_steps.apply_live_settings(fleet, step)
        case steps.HandOverTo():
            yield HandOver(operation.id, back=not step.installed)
        case steps.SwapApiServer():
            news = f"replacing API server {step.index}; the old one finishes its requests"
            yield AnswerCommand(operation.id, control.Progress(news))
            yield from begin_swap(fleet, step.index)


def remote_commands(fleet: Fleet, step: steps.Step) -> dict[str, control.Command]:
    """The worker nodes' side of the step, by worker name."""
    workers = fleet.observed.registry.workers
    match step:
        case steps.PrepareWorkers():
            return dict.fromkeys(workers, control.PrepareRelease(step.rollout, step.settings))
        case steps.Replace():
            rollout = fleet.desired.model.rollout if step.use_prepared else None
            return {
                name: control.RestartGroup(rank, rollout, step.force)
                for name, rank in _places(fleet, step.group)
            }
        case steps.SetDisabled():
            places = _places(fleet, step.group)
            return {name: control.SetEnabled(rank, not step.disabled, step.force) for name, rank in places}
        case steps.Forward():
            return {step.worker: step.command}
    return {}


def _places(fleet: Fleet, group: int) -> Iterator[tuple[str, int]]:
    """For each of the group's ranks on a worker node: that worker's name, and its number for the rank."""
    for member in fleet.members_of(group):
        if found := fleet.observed.registry.find(member.rank):
            yield found[0].report.name, found[1]


def check_step(fleet: Fleet, operation: Operation, now: float) -> StepResult | None:
    """This node's side of the result. None while the step goes on. Raises OperationError."""
    step, observed = operation.steps[0], fleet.observed
    match step:
        case steps.PrepareHere() | steps.SizeCaches():
            model = fleet.desired.models[operation.model]
            built = observed.builds[operation.id] if fleet.desired.groups else model.release
            if not isinstance(built, Release):
                return StepResult(FailureReport.of(built)) if built else None
            if isinstance(step, steps.PrepareHere):
                _check_experts(fleet, operation, model, built)
                return StepResult(edits=(SetModel(replace(model, prepared=built, rollout=step.rollout)),))
        case steps.SetDisabled(disabled=True) if step.group in observed.groups:
            if observed.groups[step.group].phase != "waiting":
                return _fail_if_no_backup_comes(fleet, operation, step.group, now)
        case steps.Replace() | steps.SetDisabled() if step.group in observed.groups:
            return _check_replacement(fleet, operation, step.group, now)
        case steps.Replace() | steps.SetDisabled() if not operation.remote:
            return StepResult(FailureReport("a node has left; try again when `status` shows its ranks"))
        case steps.RequireReadyRank() if expert_safety.is_warming_up(fleet, operation.model):
            return None
        case steps.RequireReadyRank() if not fleet.ready_ranks_of(operation.model):
            return StepResult(FailureReport("no rank came up; see `status` for each rank's error"))
        case steps.AddGroups():
            return _check_starts(fleet, added_groups(fleet, step))
        case steps.AddModel():
            if failed := fleet.desired.models[operation.model].failure:
                return StepResult(FailureReport.of(failed))
            return _check_starts(fleet, list(fleet.groups_of(operation.model)))
        case steps.RemoveModel() if operation.model in fleet.desired.models:
            return None
        case steps.HandOverTo() if not isinstance(observed.hand_over, control.Done):
            return StepResult(FailureReport.of(observed.hand_over)) if observed.hand_over else None
        case steps.SwapApiServer() if swap := observed.api_swap:
            failure = FailureReport.of(control.Failed(swap.failure)) if swap.failure else None
            return StepResult(failure, (SetApiSwap(None),)) if swap.phase == "done" else None
        case steps.RemoveGroup() if step.group in observed.groups:
            return _fail_if_no_backup_comes(fleet, operation, step.group, now)
        case steps.AwaitApiServers() if not fleet.acknowledged:
            return None
    return StepResult()


def _check_experts(fleet: Fleet, operation: Operation, model: ModelTarget, prepared: Release) -> None:
    """Raises OperationError if the ranks cannot roll over to the release that has just been prepared."""
    if model.release and bool(model.release.experts) != bool(prepared.experts):
        raise OperationError(
            "with --enable-expert-parallel, a rolling restart cannot change between a dense model and one "
            "with experts, since their ranks form different groups; start the launcher again"
        )
    order = [step.group for step in operation.steps if isinstance(step, steps.Replace) and not step.force]
    if prepared.experts:
        expert_safety.check_rollout(fleet, order, prepared.experts)


def _check_starts(fleet: Fleet, groups: list[int]) -> StepResult | None:
    statuses = [fleet.observed.groups[group] for group in groups]
    if not statuses or not all(expert_safety.has_settled(fleet, group) for group in groups):
        return None
    return StepResult(next((status.start_failure for status in statuses if status.start_failure), None))


def added_groups(fleet: Fleet, step: steps.AddGroups) -> list[int]:
    slots = {plan.local_rank for plan in step.plans}
    return [number for number, spec in fleet.desired.groups.items() if spec.plans[0].local_rank in slots]


def with_outcome(model: ModelTarget, outcome: RolloutOutcome) -> ModelTarget:
    """Ends the rollout that `model` has prepared."""
    earlier = list(model.outcomes.items())[-KEPT_OUTCOMES:]
    return replace(
        model, prepared=None, rollout=None, outcomes=dict([*earlier, (str(model.rollout), outcome)])
    )


def commit(fleet: Fleet, model: ModelTarget) -> Iterator[Action]:
    release = model.prepared
    assert release
    # Earlier names stay valid, or clients that have not heard of the change would fail.
    names = model.names if release.asked.names == model.cfg.names else (*release.asked.names, *model.names)
    ended = with_outcome(model, "committed")
    yield SetModel(replace(ended, cfg=release.asked, names=tuple(dict.fromkeys(names)), release=release))
    for number, spec in fleet.groups_of(model.key).items():
        runs = release if spec.disabled else spec.wanted_release
        yield SetGroupSpec(number, replace(spec, release=runs, candidate=None))


def _add_groups(fleet: Fleet, step: steps.AddGroups, release: object) -> Iterator[Action]:
    """New ranks get free numbers, which are not their slots if worker nodes have taken those."""
    assert isinstance(release, Release)
    added = in_own_groups(step.plans) if release.experts else step.plans
    for group, plans in groupby(numbered(added, *fleet.numbers_in_use), lambda plan: plan.group):
        yield AddGroup(group, GroupSpec(tuple(plans), release))


def _check_replacement(fleet: Fleet, operation: Operation, group: int, now: float) -> StepResult | None:
    status = fleet.observed.groups[group]
    if status.generation != fleet.desired.groups[group].generation:
        return _fail_if_no_backup_comes(fleet, operation, group, now)
    if not fleet.acknowledged:
        return None
    if status.phase == "ready" or status.start_failure or expert_safety.waits_for_other_ranks(fleet, group):
        return StepResult(status.start_failure)
    missing = (
        Barrier.of(status.part, fleet.other_parts, fleet.node.layout).missing_node if status.part else None
    )
    if missing is not None:
        reason = f"{fleet.label(group)} cannot start without node {missing}, which is out of reach"
        return StepResult(FailureReport(reason))
    return None


def _fail_if_no_backup_comes(fleet: Fleet, operation: Operation, group: int, now: float) -> StepResult | None:
    """A group that is the last to serve waits for another to start. If none does, it is left as it was."""
    spec, status = fleet.desired.groups[group], fleet.observed.groups[group]
    if status.phase != "ready" or may_go_down(fleet, group):
        return None
    waited = now - (operation.began_at or 0.0)
    backups = fleet.backup_for([group]), expert_safety.expert_backup(fleet, group)
    # A rank's step can end before its warm-up, if it has to wait for other ranks' experts.
    replaced = {
        step.group for step in operation.done if isinstance(step, steps.Replace)
    } & operation.were_ready
    statuses = (
        fleet.observed.groups.get(each) for each in replaced if spec.release.experts and not operation.failure
    )
    late_failure = next((each.start_failure for each in statuses if each and each.start_failure), None)
    if not late_failure and "none" not in backups and waited <= fleet.cfg.startup_timeout:
        return None
    candidate = None if status.release == spec.release else status.release
    as_it_was = SetGroupSpec(group, GroupSpec(spec.plans, spec.release, candidate, status.generation))
    label, lost = fleet.label(group), expert_safety.last_copies(fleet, [group])
    error = expert_safety.last_copy_error(label, lost) if lost else no_backup_error(label)
    return StepResult(late_failure or FailureReport(error), (as_it_was,))
