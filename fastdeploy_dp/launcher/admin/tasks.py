"""The steps of the tasks that concern one model. Every function raises OperationError or ConfigError."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from fastdeploy_dp.config.plan import RankPlan, in_free_slots, plan_model
from fastdeploy_dp.config.settings import ALSO_ENGINE_OPTIONS, ENGINE_SETTINGS, MAX_RANKS, Config, flag
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc import control
from fastdeploy_dp.launcher.admin import operation as steps
from fastdeploy_dp.launcher.admin.operation import Operation, Step, Task
from fastdeploy_dp.launcher.expert_safety import check_copies_stay, check_rollout
from fastdeploy_dp.launcher.fleet import Fleet, name_ranks
from fastdeploy_dp.launcher.state import ModelTarget

RESTARTED_SOME = " within reach"  # added to the text of a rolling restart's success


def begin_task(fleet: Fleet, command_id: str, task: Task, later: tuple[Task, ...] = ()) -> Operation:
    work, command = task.work, control.Reload()
    noted = [steps.NoteChanges(task.changes)] if task.changes else []
    if isinstance(work, steps.ApplyLiveSettings):
        return Operation(command_id, command, (work, steps.AwaitApiServers()), "reloaded")
    if isinstance(work, steps.AddModel):
        added = f"added {work.cfg.names[0]}"
        key = fleet.desired.last_model_key + 1
        return Operation(command_id, command, (work, steps.AwaitApiServers()), added, key, later)
    model = fleet.desired.models[task.model]
    if isinstance(work, steps.RemoveModel):
        removed = f"removed {model.names[0]}"
        return Operation(command_id, command, (work, steps.AwaitApiServers()), removed, model.key, later)
    if not model.release:
        raise OperationError(f"{model.names[0]} has not been fetched; see `logs launcher`")
    of_model = f" of {model.names[0]}" * (len(fleet.desired.models) > 1)
    if isinstance(work, control.Scale):
        success = f"scaled from {len(fleet.plans_of(model.key))} to {work.ranks} ranks{of_model}"
        todo = _scaling_steps(fleet, model, work, task.changes)
    else:
        success = f"restarted all ranks{of_model}" + RESTARTED_SOME * bool(fleet.observed.registry.vacancies)
        todo = _rolling_steps(fleet, model, work, f"{fleet.node.name}/{command_id}/{len(later)}")
    return Operation(command_id, work, (*todo, *noted, steps.AwaitApiServers()), success, model.key, later)


def no_backup_error(label: str) -> str:
    return (
        f"no other rank is ready to cover for {label}, so requests would have to wait; "
        "scale up first, or pass --force"
    )


def _check_ready_backup(fleet: Fleet, leaving: Collection[int], force: bool) -> None:
    serving = fleet.ready_groups.intersection(leaving)
    if serving and not force and fleet.backup_for(leaving) != "ready":
        raise OperationError(no_backup_error(fleet.label(max(serving))))


def check_backup(fleet: Fleet, leaving: Collection[int], force: bool) -> None:
    _check_ready_backup(fleet, leaving, force)
    if leaving and not force:
        check_copies_stay(fleet, leaving, name_ranks(m.rank for m in fleet.members if m.group in leaving))


def check_rolling_settings(fleet: Fleet, settings: Mapping[str, object]) -> None:
    allowed = (*ENGINE_SETTINGS, *ALSO_ENGINE_OPTIONS, "prefill", "decode")
    if fixed := [flag(name) for name in settings if name not in allowed]:
        raise OperationError(
            f"{', '.join(fixed)} cannot change in a rolling restart; stop the launcher and start it again"
        )
    if settings and not fleet.desired.groups:
        raise OperationError("a pool's settings cannot change in a rolling restart; start a new pool")


def _rolling_steps(
    fleet: Fleet, model: ModelTarget, command: control.RollingRestart, rollout: str
) -> list[Step]:
    experts = model.release.experts if model.release else None
    is_spread = fleet.own_parts or (experts and fleet.node.layout.nnodes > 1)
    if command.settings and fleet.node.is_worker and is_spread:
        raise OperationError("this node shares a group or experts with others; run this on the head")
    members = (m for m in fleet.members if m.id and m.model == model.key and m.state != "disabled")
    # Groups that are down go first: that costs no capacity, and they may come back to cover for the rest.
    groups = sorted(dict.fromkeys(member.group for member in members), key=fleet.ready_groups.__contains__)
    if experts and not command.force:
        check_rollout(fleet, groups, experts)  # again once the new model is known
    _check_ready_backup(fleet, groups[-1:], command.force)
    check_rolling_settings(fleet, command.settings)
    return [
        steps.PrepareHere(rollout, command.settings),
        steps.PrepareWorkers(rollout, command.settings),
        *(steps.Replace(group, use_prepared=True, force=command.force) for group in groups),
        steps.RequireReadyRank(),
        steps.Commit(),
    ]


def _scaling_steps(
    fleet: Fleet, model: ModelTarget, command: control.Scale, changes: Mapping[str, object]
) -> list[Step]:
    if command.ranks < 1:
        raise OperationError("a deployment needs at least 1 rank; to end it, run `stop`")
    plans = scaled_plans(fleet, model, Config(**{**vars(model.cfg), **changes, "dp": command.ranks}))
    if added := in_free_slots(plans[len(fleet.plans_of(model.key)) :], model.key, fleet.all_plans):
        if len(fleet.members) + len(added) > MAX_RANKS:
            raise OperationError(f"a deployment holds at most {MAX_RANKS} ranks, with those of all nodes")
        return [steps.SizeCaches(added), steps.AddGroups(added)]
    groups = fleet.groups_of(model.key).items()
    surplus = [number for number, spec in groups if spec.plans[0].replica >= command.ranks]
    check_backup(fleet, surplus, command.force)
    return [steps.RemoveGroup(group, command.force) for group in reversed(surplus)]


def check_scalable(fleet: Fleet, model: ModelTarget, cfg: Config) -> None:
    if fleet.node.layout.numbers is not None:
        raise OperationError(
            "ranks that are planned over several nodes cannot scale; "
            "to add some, join another launcher with --head and without --nnodes"
        )
    if cfg.prefill:
        raise OperationError(
            "a launcher with both roles cannot scale; use `role`, or join another with --head"
        )
    size = fleet.plans_of(model.key)[0].group_size if model.release and model.release.experts else 1
    if cfg.dp != "auto" and cfg.dp % size:
        raise OperationError(
            f"the experts are spread over {size} ranks, whose shares cannot change while they run; "
            f"scale to a multiple of {size}, or start the launcher again with another --dp"
        )


def scaled_plans(fleet: Fleet, model: ModelTarget, cfg: Config) -> tuple[RankPlan, ...]:
    """The model's ranks for `cfg.dp`. The first ones are those that it has now."""
    check_scalable(fleet, model, cfg)
    running = fleet.plans_of(model.key)
    others = [plan for plan in fleet.all_plans if plan.model != model.key]
    cfg = replace(cfg, ports=(), min_ready_ranks=None, group_size=running[0].group_size)
    return plan_model(cfg, fleet.node.host, others, running)[0]
