"""Decides which release a model should run. turns.py then has its groups replaced, one after another.

    requested  --every node has built it-->  release  --every group runs it-->  the previous one is dropped
                                                `--a group fails with it-->  the release is the previous one

A canary stays at some groups until `promote`. A release that only has other weights needs no restart:
generation is held, the ranks load them (loading.py), and the release stays if any rank could.

The launcher that asked for a release decides. A worker node copies the head's decisions.
"""

from collections.abc import Generator, Iterator

from msgspec.structs import replace

from fastdeploy_dp.config.settings import MODEL_SETTINGS, SCALE_SETTINGS, Config
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.cluster import Changes, GroupReport, ReleaseSpec, RolloutSpec
from fastdeploy_dp.ipc.control import Done, Failed, can_answer
from fastdeploy_dp.ipc.weights import PauseMode, model_version_of
from fastdeploy_dp.launcher.changes import apply_changes, combine, undoing
from fastdeploy_dp.launcher.context import Context, Fleet, Waiting
from fastdeploy_dp.launcher.models import settle_reload
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import Model, State
from fastdeploy_dp.launcher.turns import check_backup, check_rollout, name_ranks, waits_for_other_ranks

_ROLLED_SETTINGS = set(MODEL_SETTINGS) - set(SCALE_SETTINGS)
_NONE_CAME_UP = Failed("no rank came up; see `status` for each rank's error")
MAX_REGRESSIONS = 3  # requests that only the new ranks have failed, before a rollout is rolled back
LOAD_PATIENCE = 5.0  # seconds for which ranks that have new weights wait for the slower ones


def converge(c: Context) -> None:
    for model in () if c.state.is_stopping else c.state.models.values():
        rollout = model.rollout
        if model.is_leaving or not is_ours(c.state, rollout.wanted):
            continue
        if rollout.canary and rollout.hold and not rollout.requested:  # see `promote`
            if c.fleet.is_quiet(model):
                c.edit(model, rollout=replace(rollout, canary=()))
        elif rollout.previous:
            (_judge_update if rollout.hold and not rollout.requested else _judge)(c, model)
        if rollout.requested and model.rollout is rollout:
            _promote(c, model, rollout.requested)
        _forget_pushed(c, model)


def _forget_pushed(c: Context, model: Model) -> None:
    """Once a release has replaced them. Ranks of the earlier model keep them until they have gone."""
    pushed, release = model.training.pushed, model.release
    if pushed and release and not (model.pushed or model.rollout.previous or c.state.head):
        earlier = {member.model_version for member in c.fleet.members if member.pid} - {release.version}
        if model_version_of(pushed.id) not in earlier:
            c.edit(model, training=replace(model.training, pushed=None))


def is_ours(state: State, release: ReleaseSpec) -> bool:
    return release.asked_by == state.node.name


def _promote(c: Context, model: Model, requested: ReleaseSpec) -> None:
    """No rank is touched before every node within reach has fetched and checked the model."""
    built = model.releases.get(requested.id)
    failure = model.build_failures.get(requested.id) or _worker_failure(c.fleet, model, requested)
    canary: tuple[int, ...] = ()
    if built and not failure:
        if not all(requested.id in worker.report.builds for worker in c.state.workers.values()):
            return
        try:
            _check_release(c.fleet, model, built, force=requested.force)
            canary = _canary_groups(c.fleet, model, requested.canary)
        except OperationError as error:
            failure = Failed(str(error))
    if failure:
        c.update(model, refusal=failure)
        c.edit(model, rollout=replace(model.rollout, requested=None, hold=None))
        settle_reload(c, model, _ROLLED_SETTINGS, has_failed=True)
    elif built:
        stable = model.rollout.stable
        # If it overtakes a rolling restart, the ranks that this has not reached still change in place.
        loads = not canary and built.replaces_in_place(model.releases[stable.id])
        in_place = loads and not model.rollout.previous
        if loads or requested.mode != "wait":  # a rolling restart lets open answers end anyway
            c.edit(model, rollout=replace(model.rollout, hold=requested.mode))
            if not c.fleet.is_quiet(model):
                return
        c.update(model, rollback=None, first_loaded_at=None)
        hold = requested.mode if in_place else None
        c.edit(
            model, rollout=RolloutSpec(requested, stable, None, requested, canary, hold, model.rollout.undo)
        )


def _canary_groups(fleet: Fleet, model: Model, ranks: int) -> tuple[int, ...]:
    """Whole groups with at least that many ranks, and of each role in turn. Raises OperationError."""
    if not ranks:
        return ()
    ready = [member for member in fleet.members if member.model == model.key and member.state == "ready"]
    place = {m.rank: sum(other.role == m.role for other in ready[:index]) for index, m in enumerate(ready)}
    ready.sort(key=lambda member: (member.group not in model.rollout.canary, place[member.rank]))
    groups = tuple(dict.fromkeys(member.group for member in ready[:ranks]))
    sides = ([m for m in ready if (m.group in groups) == is_canary] for is_canary in (True, False))
    if any(member.experts for member in ready) or not all(map(can_answer, sides)):
        raise OperationError(
            f"--canary {ranks} must leave both the changed ranks and the others able to answer, "
            f"and {len(ready)} are ready; choose another number, or scale up"
        )
    return groups


def _worker_failure(fleet: Fleet, model: Model, spec: ReleaseSpec) -> Failed | None:
    ours = model.releases.get(spec.id) if fleet.state.node.plan.ranks else None
    for worker in fleet.state.workers.values():
        theirs = worker.report.builds.get(spec.id)
        if isinstance(theirs, Failed):
            return theirs.reworded(before=f"{worker.report.label}: ")
        if theirs and ours and theirs != ours.contents:
            return Failed(
                f"{worker.report.label} prepared model {theirs}, but the head {ours.contents}; "
                "give both the same files, and pass --max-model-len"
            )
    return None


def _check_release(fleet: Fleet, model: Model, new: Release, *, force: bool) -> None:
    """Raises OperationError if the ranks cannot roll over to it."""
    old = model.releases[model.committed or ""]
    if fleet.state.head_reply and new.weights.id != old.weights.id:
        raise OperationError("that changes the model, which all nodes must agree on; run this on the head")
    if new.replaces_in_place(old) and not (new.changes.update or old.weights_at_start):
        raise OperationError("we do not have the weights that the engine began with; use `update-weights`")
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
    if (
        failure := _worker_failure(fleet, model, release)
        or _obstacle(fleet, model)
        or _regression(fleet, release)
    ):
        roll_back(c, model, failure)
    elif canary := model.rollout.canary:
        if not any(member.group in canary for member in fleet.members):
            roll_back(c, model, Failed("the canary's ranks have been removed"))
    elif _has_converged(fleet, model):
        if any(part.phase in ("ready", "draining") for _, part in _wanted_parts(fleet, model)):
            _accept(c, model)
        else:
            roll_back(c, model, _NONE_CAME_UP)


def _judge_update(c: Context, model: Model) -> None:
    """Once any rank has the new weights, they stay: the old ones may be gone. Ranks that fail restart."""
    fleet, parts = c.fleet, dict(_wanted_parts(c.fleet, model))
    failed = {number for number, part in _wanted_parts(fleet, model) if part.start_failure}
    members = [m for m in fleet.members if m.id and m.group in parts.keys() - failed]
    # A group that also has other settings to take on restarts in its turn, so it tells nothing yet.
    restarting = {number for number, part in _wanted_parts(fleet, model) if part.is_outdated}
    serving = [member for member in members if member.announcement and member.group not in restarting]
    loaded = [m for m in serving if m.weights.id == model.current_weights.id and not m.lacks_weights]
    if loaded:
        model.first_loaded_at = model.first_loaded_at or c.now
        if loaded == serving or c.now - model.first_loaded_at > LOAD_PATIENCE:
            _accept(c, model)
    elif not serving and _has_reached_all_nodes(fleet, model):
        if failure := _obstacle(fleet, model):
            roll_back(c, model, failure)
        elif not (members or failed):  # no rank is meant to run
            _accept(c, model)
        elif not members and _has_converged(fleet, model):
            roll_back(c, model, _NONE_CAME_UP)


def _regression(fleet: Fleet, release: ReleaseSpec) -> Failed | None:
    if (count := sum(usage.regressions.get(release.id, 0) for usage in fleet.usages)) < MAX_REGRESSIONS:
        return None
    return Failed(f"the new ranks have failed {count} requests, which the old ones do not; see their logs")


def _accept(c: Context, model: Model) -> None:
    rollout = model.rollout
    old = model.releases.get(rollout.stable.id)
    undo = old and undoing(rollout.stable.changes, rollout.release.changes, old.asked)
    c.edit(model, rollout=replace(rollout, previous=None, hold=None, undo=undo))
    if not rollout.requested:
        settle_reload(c, model, _ROLLED_SETTINGS, has_failed=False)


def roll_back(c: Context, model: Model, failure: Failed) -> None:
    """A release that has been requested meanwhile has the same changes, and is dropped too."""
    c.report(f"{failure.summary}; rolling back")
    abandon(c, model, failure)
    c.edit(
        model, rollout=RolloutSpec(model.rollout.stable, latest=model.rollout.latest, undo=model.rollout.undo)
    )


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


def _is_updating(model: Model) -> bool:
    rollout = model.rollout
    has_new_update = rollout.wanted.changes.update not in (None, rollout.stable.changes.update)
    return bool(has_new_update or rollout.hold or model.training.is_pushing)


def check_roll(fleet: Fleet, model: Model, changes: Changes, *, force: bool, grows: bool = False) -> None:
    model.check_fetched()
    apply_changes(model.cfg, changes)
    if changes != Changes() and not fleet.state.node.plan.ranks:
        raise OperationError("a pool's settings cannot change in a rolling restart; start a new pool")
    if _is_updating(model):
        raise OperationError("the weights are being updated; try again in a moment")
    if model.pushed and not (changes.update or "model" in changes.settings):
        raise OperationError(
            "restarted ranks would lack the weights that the trainer has sent; first load a checkpoint "
            "with `update-weights`"
        )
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


def roll(
    c: Context,
    model: Model,
    command_id: str,
    changes: Changes,
    *,
    force: bool,
    canary: int = 0,
    mode: PauseMode = "wait",
) -> Waiting:
    """It adds to the changes of a rolling restart that is under way, and both then have one outcome."""
    under_way = model.rollout.wanted if model.rollout.is_under_way else ReleaseSpec("")
    requested = ReleaseSpec(
        f"{c.state.node.name}/{command_id}",
        combine(model.rollout.wanted.changes, changes),
        refetch=under_way.refetch or bool(changes.settings.keys() & {"model", "revision"}),
        force=under_way.force or force,
        canary=canary or under_way.canary * bool(model.rollout.canary or model.rollout.requested),
        mode=mode,
    )
    c.update(model, refusal=None)
    c.edit(model, rollout=replace(model.rollout, requested=requested))
    return _await_rollout(c, model)


def promote(c: Context, model: Model) -> Waiting:
    if not model.rollout.canary or model.rollout.requested:
        raise OperationError("no canary is running; start one with `restart --rolling --canary N`")
    if model.release and model.release.replaces_in_place(model.releases[model.rollout.stable.id]):
        # All other ranks will change at once, so the answers that need their weights must end first.
        c.edit(model, rollout=replace(model.rollout, hold="wait"))
    else:
        c.edit(model, rollout=replace(model.rollout, canary=()))
    return _await_rollout(c, model)


def undo(c: Context, model: Model, command_id: str, *, force: bool) -> Waiting:
    """Stops the rolling restart under way, or else takes back the last one."""
    if model.rollout.is_under_way and not _is_updating(model):
        roll_back(c, model, Failed("an operator has run `rollback`"))
        stopped = Failed("stopped the rolling restart")
        stopped = yield from _await_rollback(c, model, stopped)
        return stopped if _obstacle(c.fleet, model) else Done(stopped.message)
    if (changes := model.rollout.undo) is None:
        raise OperationError("there is no earlier release since the launcher started")
    # As in `update-weights`, other weights need no cover.
    force = force or changes.update != model.rollout.release.changes.update
    check_roll(c.fleet, model, changes, force=force)
    outcome = yield from roll(c, model, command_id, changes, force=force)
    if isinstance(outcome, Failed):
        return outcome
    return Done(f"rolled back; {model.names[0]} has the weights {model.current_weights.name}")


def _await_rollout(c: Context, model: Model) -> Waiting:
    while model.rollout.requested and not (model.refusal or model.is_leaving):
        yield
    if model.refusal:
        return model.refusal
    previous = model.rollout.previous
    while previous and model.rollout.previous == previous and not (model.rollback or model.is_leaving):
        changed = [member.rank for member in c.fleet.members if member.group in model.rollout.canary]
        is_reached = not model.rollout.hold and _has_reached_all_nodes(c.fleet, model)
        if changed and is_reached and _has_converged(c.fleet, model):
            return Done(
                f"changed {name_ranks(changed)}; compare in /status, and then run `promote` or `rollback`"
            )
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


def _await_rollback(c: Context, model: Model, failure: Failed) -> Generator[None, None, Failed]:
    while not (model.rollout.previous or model.is_leaving):  # or else another rollout has begun
        if _has_reached_all_nodes(c.fleet, model):
            if reason := _obstacle(c.fleet, model):
                held_up = f". The rollback is held up: {reason.summary}. It goes on once that is mended"
                return failure.reworded(after=held_up)
            if _has_converged(c.fleet, model):
                break
        yield
    return failure.reworded(after="; rolled back")
