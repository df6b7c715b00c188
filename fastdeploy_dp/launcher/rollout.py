"""Decides which release a model should run. turns.py then has its groups replaced, one after another.

    requested  --every node has built it-->  release  --every group runs it-->  the previous one is dropped
                                                `--a group fails with it-->  the release is the previous one

The launcher that asked for a release decides. A worker node copies the head's decisions.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from fastdeploy_dp.config.settings import MODEL_SETTINGS, SCALE_SETTINGS, Config
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.cluster import Changes, GroupReport, ReleaseSpec, RolloutSpec
from fastdeploy_dp.ipc.control import Done, Failed
from fastdeploy_dp.launcher.changes import apply_changes, combine
from fastdeploy_dp.launcher.context import Context, Fleet, Waiting
from fastdeploy_dp.launcher.models import settle_reload
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import Model, State
from fastdeploy_dp.launcher.turns import check_backup, check_rollout, waits_for_other_ranks

_ROLLED_SETTINGS = set(MODEL_SETTINGS) - set(SCALE_SETTINGS)


def converge(c: Context) -> None:
    for model in () if c.state.is_stopping else c.state.models.values():
        rollout = model.rollout
        if model.is_leaving or not is_ours(c.state, rollout.wanted):
            continue
        if rollout.previous:
            _judge(c, model)
        if rollout.requested and model.rollout is rollout:
            _promote(c, model, rollout.requested)


def is_ours(state: State, release: ReleaseSpec) -> bool:
    return release.asked_by == state.node.name


def _promote(c: Context, model: Model, requested: ReleaseSpec) -> None:
    """No rank is touched before every node within reach has fetched and checked the model."""
    built = model.releases.get(requested.id)
    failure = model.build_failures.get(requested.id) or _worker_failure(c.fleet, model, requested)
    if built and not failure:
        if not all(requested.id in worker.report.builds for worker in c.state.workers.values()):
            return
        try:
            _check_release(c.fleet, model, built, force=requested.force)
        except OperationError as error:
            failure = Failed(str(error))
    if failure:
        c.update(model, refusal=failure)
        c.edit(model, rollout=replace(model.rollout, requested=None))
        settle_reload(c, model, _ROLLED_SETTINGS, has_failed=True)
    elif built:
        c.update(model, rollback=None)
        c.edit(model, rollout=RolloutSpec(requested, previous=model.rollout.stable, latest=requested))


def _worker_failure(fleet: Fleet, model: Model, spec: ReleaseSpec) -> Failed | None:
    ours = model.releases.get(spec.id) if fleet.state.node.plan.ranks else None
    for worker in fleet.state.workers.values():
        theirs = worker.report.builds.get(spec.id)
        if isinstance(theirs, Failed):
            return theirs.reworded(before=f"{worker.report.label}: ")
        if theirs and ours and theirs != ours.version:
            return Failed(
                f"{worker.report.label} prepared model {theirs}, but the head {ours.version}; "
                "give both the same files, and pass --max-model-len"
            )
    return None


def _check_release(fleet: Fleet, model: Model, new: Release, *, force: bool) -> None:
    """Raises OperationError if the ranks cannot roll over to it."""
    old = model.releases[model.committed or ""]
    if fleet.state.head_reply and new.version != old.version:
        raise OperationError("that changes the model, which all nodes must agree on; run this on the head")
    if bool(old.experts) != bool(new.experts):
        raise OperationError(
            "with --enable-expert-parallel, a rolling restart cannot change between a dense model and one "
            "with experts, since their ranks form different groups; start the launcher again"
        )
    if new.experts and not force:
        check_rollout(fleet.everyone, _rolling_order(fleet, model), new.experts)


def _rolling_order(fleet: Fleet, model: Model) -> list[int]:
    """Groups that are down go first: that costs no capacity, and they may come back to cover for the rest."""
    members = [m for m in fleet.members if m.id and m.model == model.key and m.state != "disabled"]
    return list(dict.fromkeys(m.group for m in sorted(members, key=lambda m: (m.state == "ready", m.group))))


def _judge(c: Context, model: Model) -> None:
    fleet, release = c.fleet, model.rollout.release
    if not _has_reached_all_nodes(fleet, model):
        return
    if failure := _worker_failure(fleet, model, release) or _obstacle(fleet, model):
        roll_back(c, model, failure)
    elif _has_converged(fleet, model):
        if any(part.phase in ("ready", "draining") for _, part in _wanted_parts(fleet, model)):
            c.edit(model, rollout=replace(model.rollout, previous=None))
            if not model.rollout.requested:
                settle_reload(c, model, _ROLLED_SETTINGS, has_failed=False)
        else:
            roll_back(c, model, Failed("no rank came up; see `status` for each rank's error"))


def roll_back(c: Context, model: Model, failure: Failed) -> None:
    """A release that has been requested meanwhile has the same changes, and is dropped too."""
    c.report(f"{failure.summary}; rolling back")
    abandon(c, model, failure)
    c.edit(model, rollout=RolloutSpec(model.rollout.stable, latest=model.rollout.latest))


def abandon(c: Context, model: Model, failure: Failed) -> None:
    """Gives the commands that wait for the rollout their reason."""
    c.update(model, rollback=failure, refusal=failure if model.rollout.requested else model.refusal)
    settle_reload(c, model, _ROLLED_SETTINGS, has_failed=True)


def _has_reached_all_nodes(fleet: Fleet, model: Model) -> bool:
    """Until then, a worker node's report is about another release."""
    workers = fleet.state.workers.values()
    return all(worker.report.follows == model.rollout.release.id for worker in workers)


def _obstacle(fleet: Fleet, model: Model) -> Failed | None:
    """Why the groups cannot get to the release. A group that was down anyway may fail with it too."""
    failures = [
        part.start_failure.reworded(before=fleet.state.prefix_for(part.node))
        for number, part in _wanted_parts(fleet, model)
        if part.start_failure and part.was_updated and not part.is_outdated
    ]
    stuck = (n for n, part in _wanted_parts(fleet, model) if part.is_outdated and n in fleet.state.stuck)
    failures += [Failed(fleet.state.stuck[number]) for number in stuck]
    # In a group that spans nodes, the node with a log to show is the one at fault.
    return max(failures, key=lambda failure: failure.message != failure.summary, default=None)


def _has_converged(fleet: Fleet, model: Model) -> bool:
    """Whether every group within reach runs the release, and has come as far with it as it can."""
    return all(
        not part.is_outdated
        and (
            part.phase in ("ready", "draining")
            or part.start_failure
            or not all(member.id for member in fleet.members_of(number))  # one of its nodes is out of reach
            or waits_for_other_ranks(number, fleet.everyone)
        )
        for number, part in _wanted_parts(fleet, model)
    )


def _wanted_parts(fleet: Fleet, model: Model) -> Iterator[tuple[int, GroupReport]]:
    for number, parts in fleet.reports_of(model.key).items():
        if not any(part.spec.is_off or part.pending == "remove" for part in parts):
            yield from ((number, part) for part in parts)


# What `restart --rolling` and `reload` do. The check comes first. The edit is made at once, and then awaited.


def wanted_cfg(model: Model) -> Config:
    """Its settings once the rolling restarts under way have ended."""
    return apply_changes(model.cfg, model.rollout.wanted.changes) if model.rollout.is_under_way else model.cfg


def check_roll(fleet: Fleet, model: Model, changes: Changes, *, force: bool, grows: bool = False) -> None:
    model.check_fetched()
    apply_changes(model.cfg, changes)
    if changes != Changes() and not fleet.state.node.plan.ranks:
        raise OperationError("a pool's settings cannot change in a rolling restart; start a new pool")
    if model.rollout.is_under_way and not is_ours(fleet.state, model.rollout.wanted):
        raise OperationError("the head is restarting this node's ranks; run this on the head, or afterwards")
    # A worker node cannot tell from here whether it has cover, and leaves that to the head.
    if force or grows or fleet.state.node.is_worker or model.rollout.is_under_way:
        return
    order, experts = _rolling_order(fleet, model), model.release.experts if model.release else None
    if experts:
        check_rollout(fleet.members, order, experts)  # again once the new model is known
    else:
        last_of_role = {member.role: group for group in order for member in fleet.members_of(group)}
        for group in last_of_role.values():
            check_backup(fleet.state, fleet.members, [group], force=False)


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
        return Failed(f"{model.names[0]} has been removed")
    if model.rollback:
        return (yield from _await_rollback(c, model, model.rollback))
    while not c.state.has_probed_all:
        yield
    fleet = c.fleet
    within_reach = " within reach" * any(not member.id for member in fleet.members)
    ready = f"{fleet.ready_ranks} of {len(fleet.members)} are ready"
    return Done(f"restarted all ranks{c.state.of(model)}{within_reach}; {ready}")


def _await_rollback(c: Context, model: Model, failure: Failed) -> Waiting:
    while not (model.rollout.previous or model.is_leaving):  # or else another rollout has begun
        if _has_reached_all_nodes(c.fleet, model):
            if reason := _obstacle(c.fleet, model):
                held_up = f". The rollback is held up: {reason.summary}. It goes on once that is mended"
                return failure.reworded(after=held_up)
            if _has_converged(c.fleet, model):
                break
        yield
    return failure.reworded(after="; rolled back")
