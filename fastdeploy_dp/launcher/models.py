"""Moves each model towards its spec: builds its releases, gives it its number of ranks, and lets it leave."""

import dataclasses
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from fastdeploy_dp.config.plan import RankPlan, check_all_can_load, in_free_slots, numbered, plan_model
from fastdeploy_dp.config.settings import MAX_RANKS, SCALE_SETTINGS, Config
from fastdeploy_dp.errors import OperationError, UserError
from fastdeploy_dp.experts.placement import in_own_groups
from fastdeploy_dp.ipc.cluster import GroupSpec, ReleaseSpec
from fastdeploy_dp.ipc.control import Done, Failed
from fastdeploy_dp.ipc.weights import weights_id
from fastdeploy_dp.launcher.changes import changed, rolled_settings
from fastdeploy_dp.launcher.context import Context, Fleet, Waiting
from fastdeploy_dp.launcher.events import BuildEnded, BuildProgressed, BuildRelease
from fastdeploy_dp.launcher.group_barrier import first_part
from fastdeploy_dp.launcher.release import Build, Release, Resize
from fastdeploy_dp.launcher.state import Group, Model, SavedRank, Slot, State
from fastdeploy_dp.launcher.turns import check_backup, waits_for_other_ranks


def converge(c: Context) -> None:
    for model in () if c.state.is_stopping else list(c.state.models.values()):
        if model.is_leaving:
            # Once API servers have seen it leave, so that they can tell why.
            if not c.state.groups_of(model.key) and c.fleet.acknowledged:
                del c.state.models[model.key]
                c.changed()
            continue
        if model.spec.is_dropped and _may_leave(c, model):
            c.update(model, leaving_since=c.now)
            continue
        try:
            _add_ranks(c, model)
        except UserError as error:
            _scale_back(c, model, Failed(str(error), error.exit_code))
        _build_releases(c, model)
        _commit(c, model)
        _forget_releases(c, model)
        _judge_added_ranks(c, model)


def _may_leave(c: Context, model: Model) -> bool:
    """A deployment always has a model, so the last one stays until a new one has come up."""
    others = (other for other in c.state.models.values() if other is not model and not other.is_leaving)
    return model.spec.previous_ranks == 0 or any(other.spec.previous_ranks != 0 for other in others)


# Releases.


def _build_releases(c: Context, model: Model) -> None:
    if model.spec.ranks is None:
        return
    for spec in model.rollout.releases:
        if spec.id not in model.releases and _may_build(c, model, spec.id):
            _build(c, model, spec.id, _first_build(c, model, spec))
    waiting = [group for group in c.state.groups_of(model.key) if group.phase == "waiting"]
    unsized = {g.release for g in waiting if not c.state.release_of(g).has_caches_for(g.plans)}
    # New ranks wait for new settings, so as to start only once. They do not wait for a download.
    is_held = model.rollout.requested and not model.rollout.requested.refetch
    for release_id in () if is_held else sorted(unsized):
        if _may_build(c, model, release_id):
            work = Resize(model.releases[release_id], c.state.plans_of(model.key), _free_memory(c, model))
            _build(c, model, release_id, work)


def _may_build(c: Context, model: Model, release_id: str) -> bool:
    has_just_failed = release_id in model.build_failures and c.now < model.retry_at
    return release_id not in model.builds and not has_just_failed


def _first_build(c: Context, model: Model, spec: ReleaseSpec) -> Build:
    plans = c.state.plans_of(model.key)[: model.spec.ranks]
    plan = dataclasses.replace(c.state.node.plan, ranks=plans)
    running = model.releases[model.committed] if model.committed and not spec.refetch else None
    return Build(model.cfg, spec.changes, running, plan, _free_memory(c, model))


def _free_memory(c: Context, model: Model) -> int:
    """The models share the node's memory by their numbers of ranks."""
    share = len(c.state.plans_of(model.key)) / (len(c.state.plans) or 1)
    return int(c.state.node.host.free_memory * share)


def _build(c: Context, model: Model, release_id: str, work: Build | Resize) -> None:
    c.update(model, builds={**model.builds, release_id: None})
    c.do(BuildRelease(model.key, release_id, work))


def record_build(c: Context, event: BuildProgressed | BuildEnded) -> None:
    model, release_id = c.state.models.get(event.model), event.release_id
    if not model:
        return
    if isinstance(event, BuildProgressed):
        model.builds[release_id] = event.text
    elif isinstance(event.result, Release):
        del model.builds[release_id]
        model.releases[release_id] = event.result
        model.build_failures.pop(release_id, None)
    else:
        if len(c.state.models) > 1 and not model.committed and event.result != model.fetch_failure:
            c.log(f"{model.names[0]} cannot serve: {event.result.message}")
        del model.builds[release_id]
        model.build_failures[release_id], model.retry_at = event.result, c.now + c.state.cfg.retry_interval
    c.changed()


def _commit(c: Context, model: Model) -> None:
    """Puts the settings of the stable release in force, such as its name."""
    stable = model.rollout.stable
    if model.committed != stable.id and (release := model.releases.get(stable.id)):
        old, cfg = model.cfg, changed(model.cfg, rolled_settings(release.asked, stable.changes))
        # Earlier names stay valid, or clients that have not heard of the change would fail.
        names = model.names if cfg.names == old.names else tuple(dict.fromkeys([*cfg.names, *model.names]))
        c.update(model, committed=stable.id, cfg=cfg, names=names)
        c.update(model, first_weights=model.first_weights or weights_id(release.version))
        c.update(c.state, settings_version=c.state.settings_version + 1)


def _forget_releases(c: Context, model: Model) -> None:
    """An earlier release is kept while a rank on any node runs or loads it, since API servers need it."""
    wanted = {model.committed, *(spec.id for spec in model.rollout.releases)}
    wanted |= {group.release for group in c.state.groups_of(model.key)}
    if model.releases.keys() | model.build_failures.keys() <= wanted:
        return
    elsewhere = [m for worker in c.state.workers.values() for m in worker.report.membership.members]
    elsewhere += c.state.other_members if c.state.node.api_ports else []
    versions = {member.model_version for member in elsewhere if member.id}
    offered = wanted - {model.rollout.requested and model.rollout.requested.id}  # to API servers
    versions -= {release.version for each, release in model.releases.items() if each in offered}
    c.update(
        model,
        releases={each: r for each, r in model.releases.items() if each in wanted or r.version in versions},
        build_failures={each: failure for each, failure in model.build_failures.items() if each in wanted},
    )


# The number of ranks. Surplus groups go by the rule in turns.py.


def _add_ranks(c: Context, model: Model) -> None:
    """Raises a UserError if there are no devices for them."""
    state, release, ranks = c.state, model.release, model.spec.ranks
    if ranks is None:
        if not any(other.is_leaving for other in state.models.values()):  # it may need their devices
            plans, _ = plan_model(model.cfg, state.node.host, state.plans)
            planned = numbered(in_free_slots(plans, model.key, state.plans), *numbers_in_use(state))
            check_all_can_load(_configs(state), [*state.plans, *planned])
            c.update(model, planned=tuple(planned))
            c.edit(model, ranks=len(planned))
    elif release and model.committed and model.planned:
        taken = {plan.group for plan in state.plans if plan.model != model.key}
        _add_groups(c, model, in_own_groups(model.planned, taken) if release.experts else model.planned)
        c.update(model, planned=())
    elif release and model.committed and len(state.plans_of(model.key)) < ranks:
        added = _plans_to_add(c.fleet, model, ranks)
        grouped = in_own_groups(added) if release.experts else added
        _add_groups(c, model, numbered(grouped, *numbers_in_use(state)))
        c.report(f"starting {len(added)} more")


def numbers_in_use(state: State) -> tuple[set[int], set[int]]:
    """Those of ranks, and those of groups, on all nodes."""
    absent = filter(None, (rank.placeholder for rank in state.remote_ranks.values()))
    pairs = [(member.rank, member.group) for member in (*absent, *state.other_members)]
    pairs += [(plan.rank, plan.group) for plan in state.plans]
    pairs += [pair for worker in state.workers.values() for pair in worker.numbers.values()]
    return {rank for rank, _ in pairs}, {group for _, group in pairs}


def _add_groups(c: Context, model: Model, plans: Iterable[RankPlan]) -> None:
    state = c.state
    for number, members in groupby(plans, lambda plan: plan.group):
        own, release = tuple(members), model.rollout.of(number).id
        release = release if release in model.releases else model.rollout.release.id
        saved = {plan.local_rank: model.restored.pop(plan.replica, SavedRank()) for plan in own}
        roles = {slot: rank.role for slot, rank in saved.items() if rank.role}
        spec = GroupSpec(
            disabled=any(rank.disabled for rank in saved.values()), roles=roles, idle=own[0].is_elastic
        )
        part = None if model.releases[release].experts else first_part(number, state.node.layout)
        state.groups[number] = Group(own, spec, release, lacks_devices=bool(own[0].device_pool), part=part)
        for plan in own:
            earlier = state.slots.get(plan.local_rank, Slot())
            # A process that has outlived SIGKILL still blocks the slot.
            survivor = earlier.process if earlier.process and not earlier.process.gone else None
            state.slots[plan.local_rank] = Slot(survivor, earlier.incarnation)
    c.changed()


def _judge_added_ranks(c: Context, model: Model) -> None:
    """Ranks that a command has added stay only if all of them start."""
    spec = model.spec
    if spec.previous_ranks is None:
        return
    wanted = range(spec.previous_ranks, spec.ranks or 0)
    added = [group for group in c.state.groups_of(model.key) if group.plans[0].replica in wanted]
    if failure := model.fetch_failure or next(filter(None, (group.start_failure for group in added)), None):
        _scale_back(c, model, failure)
    elif added and all(has_settled(c.fleet, group) for group in added):
        c.edit(model, previous_ranks=None)
        settle_reload(c, model, SCALE_SETTINGS, has_failed=False)


def has_settled(fleet: Fleet, group: Group) -> bool:
    """Whether it is ready, has failed to start, or can only wait for the experts of one that has failed."""

    def is_out(each: Group) -> bool:
        return each.spec.is_off or each.start_failure is not None

    if group.phase in ("ready", "draining") or is_out(group):
        return True
    fellows, members = fleet.state.groups_of(group.model), fleet.everyone
    return any(map(is_out, fellows)) and all(
        is_out(each) or waits_for_other_ranks(each.number, members) for each in fellows
    )


def _scale_back(c: Context, model: Model, failure: Failed) -> None:
    c.update(model, scale_failure=failure, restored={})
    if model.spec.previous_ranks:
        if c.state.stage == "starting":
            c.log(f"warning: going back to {model.spec.previous_ranks} ranks: {failure.summary}")
        c.edit(model, ranks=model.spec.previous_ranks, previous_ranks=None, force_removals=False)
        settle_reload(c, model, SCALE_SETTINGS, has_failed=True)
        return
    c.update(model, leaving_since=c.now)
    staying = [other for other in c.state.models.values() if not other.is_leaving]
    if all(other.spec.is_dropped for other in staying):
        for other in staying:
            c.edit(other, is_dropped=False)


def settle_reload(c: Context, model: Model, names: Iterable[str], *, has_failed: bool) -> None:
    """After a failure, the file's changes to these settings count as unread, so that a reload tries again."""
    before = {name: model.unproven.pop(name) for name in names if name in model.unproven}
    if before and has_failed:
        c.update(model, loaded=changed(model.loaded, before))


def _plans_to_add(
    fleet: Fleet, model: Model, ranks: int, changes: Mapping[str, Any] | None = None
) -> tuple[RankPlan, ...]:
    """For the model to have this many ranks. Raises OperationError or ConfigError if it cannot."""
    cfg = changed(model.cfg, {**(changes or {}), "dp": ranks})
    plans = scaled_plans(fleet, model, cfg)[len(fleet.state.plans_of(model.key)) :]
    if len(fleet.everyone) + len(plans) > MAX_RANKS:
        raise OperationError(f"a deployment holds at most {MAX_RANKS} ranks, with those of all nodes")
    return in_free_slots(plans, model.key, fleet.state.plans)


def scaled_plans(fleet: Fleet, model: Model, cfg: Config) -> tuple[RankPlan, ...]:
    """The model's ranks for `cfg.dp`. The first ones are those that it has now."""
    if fleet.state.node.layout.numbers is not None:
        raise OperationError(
            "ranks that are planned over several nodes cannot scale; "
            "to add some, join another launcher with --head and without --nnodes"
        )
    if cfg.prefill:
        raise OperationError(
            "a launcher with both roles cannot scale; use `role`, or join another with --head"
        )
    running = fleet.state.plans_of(model.key)
    size = running[0].group_size
    if model.release and model.release.experts and cfg.dp != "auto" and cfg.dp % size:
        raise OperationError(
            f"the experts are spread over {size} ranks, whose shares cannot change while they run; "
            f"scale to a multiple of {size}, or start the launcher again with another --dp"
        )
    others = [plan for plan in fleet.state.plans if plan.model != model.key]
    cfg = dataclasses.replace(cfg, ports=(), min_ready_ranks=None, group_size=size)
    plans = plan_model(cfg, fleet.state.node.host, others, running)[0]
    own = (dataclasses.replace(plan, model=model.key) for plan in plans)
    check_all_can_load(_configs(fleet.state), [*others, *own])
    return plans


def _configs(state: State) -> dict[int, Config]:
    return {key: model.cfg for key, model in state.models.items()}


# What `scale` and `reload` do. The check comes first. The edit is made at once, and then awaited.


def check_scale(
    fleet: Fleet, model: Model, ranks: int, *, force: bool, changes: Mapping[str, Any] | None = None
) -> None:
    model.check_fetched()
    if ranks < 1:
        raise OperationError("a deployment needs at least 1 rank; to end it, run `stop`")
    _plans_to_add(fleet, model, ranks, changes)
    surplus = [group.number for group in fleet.state.groups_of(model.key) if group.plans[0].replica >= ranks]
    check_backup(fleet.state, fleet.members, surplus, force=force)


def scale(c: Context, model: Model, ranks: int, *, force: bool) -> Waiting:
    spec = model.spec
    proven = spec.ranks or 0 if spec.previous_ranks is None else spec.previous_ranks
    c.update(model, scale_failure=None, retry_at=0.0, build_failures={})
    c.edit(model, ranks=ranks, previous_ranks=proven if ranks > proven else None, force_removals=force)
    return _await_scale(c, model, ranks, f"scaled from {spec.ranks} to {ranks} ranks{c.state.of(model)}")


def _await_scale(c: Context, model: Model, ranks: int, success: str) -> Waiting:
    while not model.is_leaving:
        fleet, spec, failure = c.fleet, model.spec, model.scale_failure
        if spec.ranks != ranks and not failure:
            return Failed(f"a later command has asked for {spec.ranks} ranks")
        surplus = [
            group.number
            for group in fleet.state.groups_of(model.key)
            if fleet.state.pending(group) == "remove"
        ]
        if reason := next(filter(None, map(fleet.state.stuck.get, surplus)), None):
            return failure or Failed(f"{reason}. It keeps serving, and goes once it has cover")
        if not surplus and spec.previous_ranks is None:
            return failure.reworded(after=f"; staying at {spec.ranks} ranks") if failure else Done(success)
        yield
    return Failed(f"{model.names[0]} has been removed")
