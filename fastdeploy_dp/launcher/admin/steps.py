"""What each step of an operation edits in the desired state when it begins, and how it ends."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import RolloutOutcome
from fastdeploy_dp.launcher.actions import (
    Action,
    AddGroup,
    AnswerCommand,
    BuildRelease,
    ResizeRelease,
    SetGroupSpec,
    SetModel,
)
from fastdeploy_dp.launcher.admin import operation as steps
from fastdeploy_dp.launcher.admin.commands import no_backup_error
from fastdeploy_dp.launcher.admin.operation import Operation
from fastdeploy_dp.launcher.cluster.group_barrier import Barrier
from fastdeploy_dp.launcher.cluster.registry import free_numbers
from fastdeploy_dp.launcher.failure import FailureReport
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.local.group import may_go_down
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import GroupSpec, ModelTarget

KEPT_OUTCOMES = 8


@dataclass(frozen=True)
class StepResult:
    failure: FailureReport | None = None
    edits: tuple[Action, ...] = ()


def begin_step(fleet: Fleet, operation: Operation) -> Iterator[Action]:
    """This node's side of the step. Raises ConfigError for settings that are not valid."""
    step, groups, release = operation.steps[0], fleet.desired.groups, fleet.desired.model.release
    assert release
    match step:
        case steps.PrepareHere() if groups:
            reset = {"revision": "main"} if "model" in step.settings else {}
            cfg = Config(**{**vars(release.asked), **reset, **step.settings})
            # The hub is asked again only for a new model or revision. A local folder is always checked again.
            source = cfg if step.settings.keys() & {"model", "revision"} else release.rank_cfg
            plan = dataclasses.replace(fleet.node.plan, ranks=tuple(fleet.own_plans))
            yield BuildRelease(operation.id, cfg, source, plan)
        case steps.Replace() if spec := groups.get(step.group):
            candidate = fleet.desired.model.prepared if step.use_prepared else None
            generation = fleet.observed.groups[step.group].generation + 1
            yield SetGroupSpec(
                step.group,
                GroupSpec(spec.plans, spec.release, candidate, generation, step.plans, force=step.force),
            )
        case steps.Commit():
            yield from commit(fleet)
        case steps.SizeCaches():
            running = tuple(groups[plan.group].wanted_release.rank_cfg for plan in fleet.own_plans)
            yield ResizeRelease(operation.id, release, step.added, running)
        case steps.AddGroups():
            yield AnswerCommand(operation.id, control.Progress(f"starting {len(step.plans)} more"))
            yield from _add_groups(fleet, step, fleet.observed.builds[operation.id])
        case steps.RemoveGroup():
            yield SetGroupSpec(step.group, replace(groups[step.group], remove=True, force=step.force))


def remote_commands(fleet: Fleet, step: steps.Step) -> dict[str, control.Command]:
    """The worker nodes' side of the step, by worker name."""
    workers = fleet.observed.registry.workers
    match step:
        case steps.PrepareWorkers():
            return dict.fromkeys(workers, control.PrepareRelease(step.rollout, step.settings))
        case steps.Replace():
            rollout = fleet.desired.model.rollout if step.use_prepared else None
            places = filter(
                None, (fleet.observed.registry.find(m.rank) for m in fleet.members_of(step.group))
            )
            return {w.report.name: control.RestartGroup(rank, rollout, step.force) for w, rank in places}
        case steps.Forward():
            return {step.worker: step.command}
    return {}


def check_step(fleet: Fleet, operation: Operation, now: float) -> StepResult | None:
    """This node's side of the result. None while the step goes on."""
    step, observed = operation.steps[0], fleet.observed
    match step:
        case steps.PrepareHere() | steps.SizeCaches():
            built = observed.builds[operation.id] if fleet.desired.groups else fleet.desired.model.release
            if not isinstance(built, Release):
                return StepResult(FailureReport.of(built)) if built else None
            if isinstance(step, steps.PrepareHere):
                return StepResult(
                    edits=(SetModel(replace(fleet.desired.model, prepared=built, rollout=step.rollout)),)
                )
        case steps.Replace() if step.group in observed.groups:
            return _check_replacement(fleet, operation, step.group, now)
        case steps.Replace() if not operation.remote:
            return StepResult(FailureReport("a node has left; try again when `status` shows its ranks"))
        case steps.RequireReadyRank() if not fleet.ready_ranks:
            return StepResult(FailureReport("no rank came up; see `status` for each rank's error"))
        case steps.AddGroups():
            statuses = [observed.groups[group] for group in added_groups(fleet, step)]
            if not all(status.phase == "ready" or status.start_failure for status in statuses):
                return None
            return StepResult(
                next((status.start_failure for status in statuses if status.start_failure), None)
            )
        case steps.RemoveGroup() if step.group in observed.groups:
            return _fail_if_no_backup_comes(fleet, operation, step.group, now)
        case steps.AwaitApiServers() if not fleet.acknowledged:
            return None
    return StepResult()


def added_groups(fleet: Fleet, step: steps.AddGroups) -> list[int]:
    slots = {plan.local_rank for plan in step.plans}
    return [number for number, spec in fleet.desired.groups.items() if spec.plans[0].local_rank in slots]


def with_outcome(model: ModelTarget, outcome: RolloutOutcome) -> ModelTarget:
    """Ends the rollout that `model` has prepared."""
    earlier = list(model.outcomes.items())[-KEPT_OUTCOMES:]
    return replace(
        model, prepared=None, rollout=None, outcomes=dict([*earlier, (str(model.rollout), outcome)])
    )


def commit(fleet: Fleet) -> Iterator[Action]:
    model = fleet.desired.model
    release = model.prepared
    assert release and model.release
    # Earlier names stay valid, or clients that have not heard of the change would fail.
    names = model.names if release.name == model.release.name else (release.name, *model.names)
    yield SetModel(
        replace(with_outcome(model, "committed"), names=tuple(dict.fromkeys(names)), release=release)
    )
    for number, spec in fleet.desired.groups.items():
        yield SetGroupSpec(number, replace(spec, release=spec.wanted_release, candidate=None))


def _add_groups(fleet: Fleet, step: steps.AddGroups, release: object) -> Iterator[Action]:
    """New ranks get free numbers, which are not their slots if worker nodes have taken those."""
    assert isinstance(release, Release)
    ranks = free_numbers({member.rank for member in fleet.members})
    groups = free_numbers({member.group for member in fleet.members})
    for _, plans in itertools.groupby(step.plans, lambda plan: plan.group):
        group = next(groups)
        numbered = tuple(dataclasses.replace(plan, rank=next(ranks), group=group) for plan in plans)
        yield AddGroup(group, GroupSpec(numbered, release))


def _check_replacement(fleet: Fleet, operation: Operation, group: int, now: float) -> StepResult | None:
    status = fleet.observed.groups[group]
    if status.generation != fleet.desired.groups[group].generation:
        return _fail_if_no_backup_comes(fleet, operation, group, now)
    if not fleet.acknowledged:
        return None
    if status.phase == "ready" or status.start_failure:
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
    if fleet.backup_for([group]) == "starting" and waited <= fleet.cfg.startup_timeout:
        return None
    candidate = None if status.release == spec.release else status.release
    as_it_was = SetGroupSpec(group, GroupSpec(spec.plans, spec.release, candidate, status.generation))
    return StepResult(FailureReport(no_backup_error(fleet.label(group))), (as_it_was,))
