"""Runs each operation a step at a time, and decides what follows when a step fails."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from fastdeploy_dp.ipc.control import (
    Done,
    Failed,
    PrepareRelease,
    Progress,
    RestartGroup,
    RollingRestart,
    SetEnabled,
    Upgrade,
)
from fastdeploy_dp.launcher.actions import Action, AnswerCommand, SetModel, SetOperation
from fastdeploy_dp.launcher.admin.commands import answering_errors
from fastdeploy_dp.launcher.admin.operation import (
    AddGroups,
    AddModel,
    AwaitApiServers,
    HandOverTo,
    Operation,
    PrepareWorkers,
    RemoteCommand,
    RemoveGroup,
    RemoveModel,
    Replace,
    RequireReadyRank,
    SetDisabled,
    Step,
    SwapApiServer,
)
from fastdeploy_dp.launcher.admin.steps import (
    added_groups,
    begin_step,
    check_step,
    remote_commands,
    with_outcome,
)
from fastdeploy_dp.launcher.admin.tasks import RESTARTED_SOME, begin_task
from fastdeploy_dp.launcher.failure import FailureReport
from fastdeploy_dp.launcher.fleet import Fleet


def reconcile_operations(fleet: Fleet, now: float) -> Iterator[Action]:
    for operation in fleet.desired.operations.values():
        for action in answering_errors(operation.id, partial(_advance, fleet, operation, now)):
            if operation.later and isinstance(action, AnswerCommand) and isinstance(action.reply, Failed):
                failure = FailureReport.of(action.reply).followed_by("the rest of the command was not done")
                action = AnswerCommand(
                    operation.id, replace(failure.message(), exit_code=action.reply.exit_code)
                )
            yield action


def _advance(fleet: Fleet, operation: Operation, now: float) -> Iterator[Action]:
    if fleet.is_stopping:
        yield AnswerCommand(
            operation.id, Failed("the launcher stopped before the command was done; see its log")
        )
    elif not operation.steps and operation.later and not operation.failure:
        yield AnswerCommand(operation.id, Progress(operation.success))
        yield SetOperation(begin_task(fleet, operation.id, operation.later[0], operation.later[1:]))
    elif not operation.steps:
        if operation.failure and isinstance(operation.command, RollingRestart):
            yield SetModel(with_outcome(fleet.desired.models[operation.model], "rolled back"))
        yield AnswerCommand(operation.id, _final_answer(fleet, operation))
    elif operation.began_at is None:
        yield from begin_step(fleet, operation)
        yield SetOperation(_begun(fleet, operation, now))
    elif (
        isinstance(operation.steps[0], HandOverTo)
        and isinstance(outcome := fleet.observed.hand_over, Done)
        and outcome.text
    ):
        yield AnswerCommand(operation.id, outcome)
    elif progress := list(_pass_on_progress(fleet, operation)):
        yield from progress
    else:
        yield from _end_step(fleet, operation, now)


def _begun(fleet: Fleet, operation: Operation, now: float) -> Operation:
    step, workers = operation.steps[0], fleet.observed.registry.workers
    remote_id = f"{fleet.node.name}/{operation.id}/{len(operation.later)}/{len(operation.done)}"
    remote = tuple(
        RemoteCommand(remote_id, name, workers[name].label if name in workers else name, command)
        for name, command in remote_commands(fleet, step).items()
    )
    were_ready = operation.were_ready
    if isinstance(step, Replace) and not operation.failure:
        # In a change of weights, the last ranks with the old experts are waiting when their turn comes.
        were_ready |= {m.group for m in fleet.members_of(step.group) if m.state in ("ready", "waiting")}
    return replace(operation, began_at=now, remote=remote, were_ready=were_ready)


def _end_step(fleet: Fleet, operation: Operation, now: float) -> Iterator[Action]:
    """Does nothing until this node and every worker in the step have a result."""
    step, own = operation.steps[0], check_step(fleet, operation, now)
    theirs = [_remote_result(fleet, step, remote) for remote in operation.remote]
    if own is None or None in theirs:
        return
    yield from own.edits
    failures = [result for result in (own.failure, *theirs) if isinstance(result, FailureReport)]
    operation = replace(
        operation, steps=operation.steps[1:], done=(*operation.done, step), began_at=None, remote=()
    )
    if not failures:
        yield SetOperation(operation)
    else:  # in a group that spans nodes, the node with a log to show is the one at fault
        yield from _recover(fleet, operation, step, max(failures, key=lambda failure: bool(failure.log_tail)))


# Worker nodes.


def _replies(fleet: Fleet, remote: RemoteCommand) -> list[Progress | Done | Failed]:
    if worker := fleet.observed.registry.workers.get(remote.worker):
        return worker.report.results.get(remote.id, [])
    return [Failed("it is out of reach; try again when `status` shows its ranks")]


def _pass_on_progress(fleet: Fleet, operation: Operation) -> Iterator[Action]:
    updated = []
    for remote in operation.remote:
        progress = [reply for reply in _replies(fleet, remote) if isinstance(reply, Progress)]
        for reply in progress[remote.progress_passed_on :]:
            yield AnswerCommand(operation.id, Progress(f"{remote.label}: {reply.text}"))
        updated.append(replace(remote, progress_passed_on=max(len(progress), remote.progress_passed_on)))
    if tuple(updated) != operation.remote:
        yield SetOperation(replace(operation, remote=tuple(updated)))


def _remote_result(fleet: Fleet, step: Step, remote: RemoteCommand) -> Done | FailureReport | None:
    result = next((reply for reply in _replies(fleet, remote) if not isinstance(reply, Progress)), None)
    if isinstance(result, Failed):
        return FailureReport.of(Failed(result.message), prefix=f"{remote.label}: ")
    ours = fleet.desired.model.prepared if fleet.desired.groups else None
    if result and ours and isinstance(step, PrepareWorkers) and result.model_version != ours.version:
        return FailureReport(
            f"{remote.label} prepared model {result.model_version}, but the head {ours.version}; "
            "give both the same files, and pass --max-model-len"
        )
    return result


# Failures.


def _recover(fleet: Fleet, operation: Operation, step: Step, failure: FailureReport) -> Iterator[Action]:
    """`operation` already has the failed step among those that are done."""
    rolling = isinstance(operation.command, RollingRestart)
    if rolling and isinstance(step, Replace) and not _failure_counts(fleet, operation, step):
        yield AnswerCommand(operation.id, Progress(f"{failure.summary}; going on with the others"))
        partly = replace(operation, success=operation.success.removesuffix(RESTARTED_SOME) + RESTARTED_SOME)
        yield SetOperation(operation if fleet.is_reachable(step.group) else partly)
    elif rolling and operation.failure:
        yield AnswerCommand(operation.id, _rollback_failed(fleet, operation, operation.failure, failure))
    elif rolling and isinstance(step, Replace | RequireReadyRank):
        yield AnswerCommand(operation.id, Progress(f"{failure.summary}; rolling back"))
        yield SetOperation(replace(operation, steps=_rollback_steps(fleet, operation), failure=failure))
    elif isinstance(step, AddGroups):
        removals = [RemoveGroup(group) for group in reversed(added_groups(fleet, step))]
        failure = failure.followed_by(
            f"staying at {len(fleet.plans_of(operation.model)) - len(step.plans)} ranks"
        )
        yield SetOperation(replace(operation, steps=(*removals, AwaitApiServers()), failure=failure))
    elif isinstance(step, AddModel):
        failure = replace(failure, summary=f"{step.cfg.names[0]} was not added: {failure.summary}")
        yield SetOperation(replace(operation, steps=(RemoveModel(), AwaitApiServers()), failure=failure))
    elif isinstance(step, SwapApiServer) and not operation.failure:
        swapped = [each for each in operation.done[:-1] if isinstance(each, SwapApiServer)]
        failure = failure.followed_by("the earlier version has taken over again")
        yield SetOperation(replace(operation, steps=(HandOverTo(installed=False), *swapped), failure=failure))
    else:
        is_down = isinstance(step, Replace | SetDisabled) and step.group not in fleet.ready_groups
        is_for_the_head = fleet.node.is_worker and isinstance(operation.command, RestartGroup | SetEnabled)
        if is_down and not is_for_the_head:
            failure = failure.followed_by("the launcher keeps trying")
        yield AnswerCommand(operation.id, failure.message())


def _failure_counts(fleet: Fleet, operation: Operation, step: Replace) -> bool:
    """Only if the group served before, or serves on unchanged. In a rollback, it must be reachable too."""
    has_served = step.group in operation.were_ready or step.group in fleet.ready_groups
    return has_served and (not operation.failure or fleet.is_reachable(step.group))


def _rollback_steps(fleet: Fleet, operation: Operation) -> tuple[Step, ...]:
    replaced = [step for step in operation.done if isinstance(step, Replace)]
    if operation.done[-1] in replaced and replaced[-1].group in fleet.ready_groups:
        replaced.pop()  # it never went down, because no other group could cover for it
    return tuple(replace(step, use_prepared=False) for step in reversed(replaced))


def _rollback_failed(
    fleet: Fleet, operation: Operation, first: FailureReport, second: FailureReport
) -> Failed:
    """The old release does not start either. Going on would stop the ranks that still serve."""
    keep_new = {step.group for step in operation.steps if isinstance(step, Replace)}
    if isinstance(last := operation.done[-1], Replace) and last.group in fleet.ready_groups:
        keep_new.add(last.group)  # it never went down
    states = ", ".join(
        f"rank {m.rank} is {m.state} with the {'new' if m.group in keep_new else 'old'} settings"
        for m in fleet.members
        if m.model == operation.model
    )
    summary = (
        f"{first.summary}. The rollback has stopped too: {second.summary}. Now {states}. "
        "Mend the cause, and run `restart --rolling` again"
    )
    return Failed(summary + (second.log_tail or first.log_tail))


def _final_answer(fleet: Fleet, operation: Operation) -> Done | Failed:
    rolling = isinstance(operation.command, RollingRestart)
    if failure := operation.failure:
        return (failure.followed_by("rolled back") if rolling else failure).message()
    if rolling:
        return Done(f"{operation.success}; {fleet.ready_ranks} of {len(fleet.members)} are ready")
    if isinstance(operation.command, Upgrade):
        return Done(f"{operation.success} to {fleet.node.version}")
    prepared = fleet.desired.model.prepared if isinstance(operation.command, PrepareRelease) else None
    return Done(operation.success, prepared.version if prepared else None)
