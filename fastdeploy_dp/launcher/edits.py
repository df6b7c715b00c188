"""The edits to a model's spec that commands and `reload` share.

Each has a check, which raises OperationError or ConfigError. The edit itself is made at once, and returns a
generator that waits for its outcome.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from msgspec.structs import replace

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.cluster import Changes, ReleaseSpec
from fastdeploy_dp.ipc.control import Done, Failed
from fastdeploy_dp.launcher import rollout
from fastdeploy_dp.launcher.changes import apply_changes, combine
from fastdeploy_dp.launcher.context import Context, Waiting
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.models import plans_to_add
from fastdeploy_dp.launcher.state import Model
from fastdeploy_dp.launcher.turns import check_rollout, last_copy_error, name_ranks, no_backup_error


def all_of(waiting: list[Waiting], say: Callable[[str], None], success: str | None = None) -> Waiting:
    """Waits for all. The outcome is the first failure, or else `success`, or else the last outcome."""
    outcomes: list[Done | Failed] = []
    while waiting:
        for each in list(waiting):
            try:
                next(each)
            except StopIteration as end:
                waiting.remove(each)
                outcomes.append(end.value)
        if waiting:
            yield
    outcomes += [Done(success)] if success else []
    result = next((outcome for outcome in outcomes if isinstance(outcome, Failed)), outcomes[-1])
    for outcome in outcomes[: -1 if success else None]:
        if outcome is not result:
            say(outcome.summary if isinstance(outcome, Failed) else outcome.text)
    return result


def check_backup(fleet: Fleet, leaving: Collection[int], *, force: bool) -> None:
    """Refuses to take down the last ready group, or an expert's last copy."""
    members = [member for member in fleet.members if member.group in leaving]
    if force or not members:
        return
    if lost := fleet.last_copies(leaving):
        raise OperationError(last_copy_error(name_ranks(member.rank for member in members), lost))
    serving = {member.group for member in members if member.state == "ready"}
    if serving and fleet.backup_for(leaving) != "ready":
        raise OperationError(no_backup_error(fleet.label(max(serving))))


def _check_fetched(model: Model) -> None:
    if not model.committed:
        raise OperationError(f"{model.names[0]} has not been fetched; see `logs launcher`")


def _of(c: Context, model: Model) -> str:
    return f" of {model.names[0]}" * (len(c.state.models) > 1)


def _has_left(model: Model) -> Failed:
    return Failed(f"{model.names[0]} has been removed")


# Rolling restarts.


def wanted_cfg(model: Model) -> Config:
    """Its settings once the rolling restarts under way have ended."""
    return apply_changes(model.cfg, model.rollout.wanted.changes) if model.rollout.is_under_way else model.cfg


def check_roll(fleet: Fleet, model: Model, changes: Changes, *, force: bool, grows: bool = False) -> None:
    _check_fetched(model)
    apply_changes(model.cfg, changes)
    if changes != Changes() and not fleet.node.plan.ranks:
        raise OperationError("a pool's settings cannot change in a rolling restart; start a new pool")
    if model.rollout.is_under_way and not rollout.is_ours(fleet, model.rollout.wanted):
        raise OperationError("the head is restarting this node's ranks; run this on the head, or afterwards")
    # A worker node cannot tell from here whether it has cover, and leaves that to the head.
    if force or grows or fleet.node.is_worker or model.rollout.is_under_way:
        return
    order, experts = rollout.rolling_order(fleet, model), model.release.experts if model.release else None
    if experts:
        check_rollout(fleet.members, order, experts)  # again once the new model is known
    elif order:
        check_backup(fleet, order[-1:], force=False)


def roll(c: Context, model: Model, command_id: str, changes: Changes, *, force: bool) -> Waiting:
    """It adds to the changes of a rolling restart that is under way, and both then have one outcome."""
    under_way = model.rollout.wanted if model.rollout.is_under_way else ReleaseSpec("")
    requested = ReleaseSpec(
        f"{c.state.node.name}/{command_id}",
        combine(model.rollout.wanted.changes, changes),
        refetch=under_way.refetch or bool(changes.settings.keys() & {"model", "revision"}),
        force=under_way.force or force,
    )
    c.update(model, refusal=None)
    c.edit(model, rollout=replace(model.rollout, requested=requested))
    return _await_rollout(c, model)


def _await_rollout(c: Context, model: Model) -> Waiting:
    while model.rollout.requested and not (model.refusal or model.is_leaving):
        yield
    if model.refusal:
        return model.refusal
    previous = model.rollout.previous
    while previous and model.rollout.previous == previous and not (model.rollback or model.is_leaving):
        yield
    if model.is_leaving:
        return _has_left(model)
    if model.rollback:
        return (yield from _await_rollback(c, model, model.rollback))
    while not c.state.registry.has_probed_all:
        yield
    fleet = c.fleet
    within_reach = " within reach" * any(not member.id for member in fleet.members)
    ready = f"{fleet.ready_ranks} of {len(fleet.members)} are ready"
    return Done(f"restarted all ranks{_of(c, model)}{within_reach}; {ready}")


def _await_rollback(c: Context, model: Model, failure: Failed) -> Waiting:
    while not (model.rollout.previous or model.is_leaving):  # or else another rollout has begun
        if rollout.has_reached_all_nodes(c.fleet, model):
            if obstacle := rollout.obstacle(c.fleet, model):
                held_up = f". The rollback is held up: {obstacle.summary}. It goes on once that is mended"
                return failure.framed(after=held_up)
            if rollout.has_converged(c.fleet, model):
                break
        yield
    return failure.framed(after="; rolled back")


# Scaling.


def check_scale(
    fleet: Fleet, model: Model, ranks: int, *, force: bool, changes: Mapping[str, Any] | None = None
) -> None:
    _check_fetched(model)
    if ranks < 1:
        raise OperationError("a deployment needs at least 1 rank; to end it, run `stop`")
    plans_to_add(fleet, model, ranks, changes)
    surplus = [group.number for group in fleet.groups_of(model.key) if group.plans[0].replica >= ranks]
    check_backup(fleet, surplus, force=force)


def scale(c: Context, model: Model, ranks: int, *, force: bool) -> Waiting:
    spec = model.spec
    proven = spec.ranks or 0 if spec.previous_ranks is None else spec.previous_ranks
    c.update(model, scale_failure=None, retry_at=0.0, build_failures={})
    c.edit(model, ranks=ranks, previous_ranks=proven if ranks > proven else None, force_removals=force)
    return _await_scale(c, model, ranks, f"scaled from {spec.ranks} to {ranks} ranks{_of(c, model)}")


def _await_scale(c: Context, model: Model, ranks: int, success: str) -> Waiting:
    while not model.is_leaving:
        fleet, spec, failure = c.fleet, model.spec, model.scale_failure
        if spec.ranks != ranks and not failure:
            return Failed(f"a later command has asked for {spec.ranks} ranks")
        surplus = [group.number for group in fleet.groups_of(model.key) if fleet.pending(group) == "remove"]
        if reason := next(filter(None, map(fleet.stuck.get, surplus)), None):
            return failure or Failed(f"{reason}. It keeps serving, and goes once it has cover")
        if not surplus and spec.previous_ranks is None:
            return failure.framed(after=f"; staying at {spec.ranks} ranks") if failure else Done(success)
        yield
    return _has_left(model)
