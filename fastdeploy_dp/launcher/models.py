"""Moves each model towards its spec: builds its releases, gives it its number of ranks, and lets it leave."""

import dataclasses
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from fastdeploy_dp.config.plan import RankPlan, in_free_slots, numbered, plan_model
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.errors import OperationError, UserError
from fastdeploy_dp.experts.placement import in_own_groups
from fastdeploy_dp.ipc.cluster import GroupSpec, ReleaseSpec
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher.changes import changed, rolled_settings
from fastdeploy_dp.launcher.cluster.group_barrier import first_part
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.events import BuildEnded, BuildProgressed, BuildRelease
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.release import Build, Release, Resize
from fastdeploy_dp.launcher.state import Group, Model, Slot
from fastdeploy_dp.launcher.turns import waits_for_other_ranks

SCALE_SETTINGS = ("dp", "device_ids")


def converge(c: Context) -> None:
    for model in () if c.state.is_stopping else list(c.state.models.values()):
        if model.is_leaving:
            # Once API servers have seen it leave, so that they can tell why.
            if not c.fleet.groups_of(model.key) and c.fleet.acknowledged:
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
    waiting = [group for group in c.fleet.groups_of(model.key) if group.phase == "waiting"]
    unsized = {g.release for g in waiting if not c.fleet.release_of(g).has_caches_for(g.plans)}
    # New ranks wait for new settings, so as to start only once. They do not wait for a download.
    is_held = model.rollout.requested and not model.rollout.requested.refetch
    for release_id in () if is_held else sorted(unsized):
        if _may_build(c, model, release_id):
            work = Resize(model.releases[release_id], c.fleet.plans_of(model.key), _free_memory(c, model))
            _build(c, model, release_id, work)


def _may_build(c: Context, model: Model, release_id: str) -> bool:
    has_just_failed = release_id in model.build_failures and c.now < model.retry_at
    return release_id not in model.builds and not has_just_failed


def _first_build(c: Context, model: Model, spec: ReleaseSpec) -> Build:
    plans = c.fleet.plans_of(model.key)[: model.spec.ranks]
    plan = dataclasses.replace(c.state.node.plan, ranks=plans)
    running = model.releases[model.committed] if model.committed and not spec.refetch else None
    return Build(model.cfg, spec.changes, running, plan, _free_memory(c, model))


def _free_memory(c: Context, model: Model) -> int:
    """The models share the node's memory by their numbers of ranks."""
    share = len(c.fleet.plans_of(model.key)) / (len(c.fleet.all_plans) or 1)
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
        c.update(c.state, settings_version=c.state.settings_version + 1)


def _forget_releases(c: Context, model: Model) -> None:
    """An earlier release is kept while some rank on any node runs it, since API servers need its files."""
    wanted = {model.committed, *(spec.id for spec in model.rollout.releases)}
    wanted |= {group.release for group in c.fleet.groups_of(model.key)}
    if model.releases.keys() | model.build_failures.keys() <= wanted:
        return
    elsewhere = [m for worker in c.state.registry.workers.values() for m in worker.report.membership.members]
    elsewhere += c.fleet.view.others if c.fleet.view else []
    versions = {member.announcement.model_version for member in elsewhere if member.announcement}
    versions -= {release.version for each, release in model.releases.items() if each in wanted}
    c.update(
        model,
        releases={each: r for each, r in model.releases.items() if each in wanted or r.version in versions},
        build_failures={each: failure for each, failure in model.build_failures.items() if each in wanted},
    )


# The number of ranks. Surplus groups go by the rule in turns.py.


def _add_ranks(c: Context, model: Model) -> None:
    """Raises a UserError if there are no devices for them."""
    fleet, release, ranks = c.fleet, model.release, model.spec.ranks
    if ranks is None:
        if not any(other.is_leaving for other in c.state.models.values()):  # it may need their devices
            plans, _ = plan_model(model.cfg, fleet.node.host, fleet.all_plans)
            planned = numbered(in_free_slots(plans, model.key, fleet.all_plans), *fleet.numbers_in_use)
            c.update(model, planned=tuple(planned))
            c.edit(model, ranks=len(planned))
    elif release and model.committed and model.planned:
        taken = {plan.group for plan in fleet.all_plans if plan.model != model.key}
        _add_groups(c, model, in_own_groups(model.planned, taken) if release.experts else model.planned)
        c.update(model, planned=(), disabled_at_start=frozenset())
    elif release and model.committed and len(fleet.plans_of(model.key)) < ranks:
        added = plans_to_add(fleet, model, ranks)
        # New ranks get free numbers, which are not their slots if worker nodes have taken those.
        _add_groups(
            c, model, numbered(in_own_groups(added) if release.experts else added, *fleet.numbers_in_use)
        )
        c.report(f"starting {len(added)} more")


def _add_groups(c: Context, model: Model, plans: Iterable[RankPlan]) -> None:
    state, release = c.state, model.rollout.release.id
    for number, members in groupby(plans, lambda plan: plan.group):
        own = tuple(members)
        spec = GroupSpec(disabled=own[0].replica in model.disabled_at_start)
        part = None if model.releases[release].experts else first_part(number, state.node.layout)
        state.groups[number] = Group(own, spec, release, part=part)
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
    added = [group for group in c.fleet.groups_of(model.key) if group.plans[0].replica in wanted]
    if failure := model.fetch_failure or next(filter(None, (group.start_failure for group in added)), None):
        _scale_back(c, model, failure)
    elif added and all(has_settled(c.fleet, group) for group in added):
        c.edit(model, previous_ranks=None)
        settle_reload(c, model, SCALE_SETTINGS, has_failed=False)


def has_settled(fleet: Fleet, group: Group) -> bool:
    """Whether it is ready, has failed to start, or can only wait for the experts of one that has failed."""

    def is_out(each: Group) -> bool:
        return each.spec.disabled or each.start_failure is not None

    if group.phase in ("ready", "draining") or is_out(group):
        return True
    fellows, members = fleet.groups_of(group.model), fleet.expert_members
    return any(map(is_out, fellows)) and all(
        is_out(each) or waits_for_other_ranks(each.number, members) for each in fellows
    )


def _scale_back(c: Context, model: Model, failure: Failed) -> None:
    c.update(model, scale_failure=failure)
    if model.spec.previous_ranks:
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


def plans_to_add(
    fleet: Fleet, model: Model, ranks: int, changes: Mapping[str, Any] | None = None
) -> tuple[RankPlan, ...]:
    """For the model to have this many ranks. Raises OperationError or ConfigError if it cannot."""
    cfg = changed(model.cfg, {**(changes or {}), "dp": ranks})
    plans = scaled_plans(fleet, model, cfg)[len(fleet.plans_of(model.key)) :]
    if len(fleet.members) + len(plans) > MAX_RANKS:
        raise OperationError(f"a deployment holds at most {MAX_RANKS} ranks, with those of all nodes")
    return in_free_slots(plans, model.key, fleet.all_plans)


def scaled_plans(fleet: Fleet, model: Model, cfg: Config) -> tuple[RankPlan, ...]:
    """The model's ranks for `cfg.dp`. The first ones are those that it has now."""
    if fleet.node.layout.numbers is not None:
        raise OperationError(
            "ranks that are planned over several nodes cannot scale; "
            "to add some, join another launcher with --head and without --nnodes"
        )
    if cfg.prefill:
        raise OperationError(
            "a launcher with both roles cannot scale; use `role`, or join another with --head"
        )
    running = fleet.plans_of(model.key)
    size = running[0].group_size
    if model.release and model.release.experts and cfg.dp != "auto" and cfg.dp % size:
        raise OperationError(
            f"the experts are spread over {size} ranks, whose shares cannot change while they run; "
            f"scale to a multiple of {size}, or start the launcher again with another --dp"
        )
    others = [plan for plan in fleet.all_plans if plan.model != model.key]
    cfg = dataclasses.replace(cfg, ports=(), min_ready_ranks=None, group_size=size)
    return plan_model(cfg, fleet.node.host, others, running)[0]
