"""The launcher's own stages: starting, serving, draining, stopping, stopped."""

import math
from collections.abc import Iterator

from fastdeploy_dp.errors import StartupError, UserError, error_from
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher.actions import (
    Action,
    AnnounceServing,
    Log,
    SetStage,
)
from fastdeploy_dp.launcher.expert_safety import check_experts_can_come, has_settled
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.models import name_after_attached_servers


def reconcile_stage(fleet: Fleet, now: float) -> Iterator[Action]:
    stage, stop = fleet.observed.stage, fleet.desired.stop
    try:
        if fleet.is_stopping:
            if stage == "stopping" and _nothing_runs(fleet):
                yield SetStage("stopped")
        elif stop == "now" or (stop and stage == "starting"):
            yield SetStage("stopping")
        elif stage == "starting":
            yield from _start(fleet, now)
        elif stage == "serving":
            yield from _serve(fleet)
        elif _is_drained(fleet) or now - fleet.observed.stage_since > fleet.cfg.drain_timeout:
            yield SetStage("stopping")
    except UserError as error:
        yield SetStage("stopping", Failed(str(error), error.exit_code))


def _start(fleet: Fleet, now: float) -> Iterator[Action]:
    models = fleet.desired.models.values()
    if failure := next((model.failure for model in models if all(each.failure for each in models)), None):
        yield SetStage("stopping", failure)
    elif any(model.release for model in models) and _has_quorum(fleet, now) and _can_take_requests(fleet):
        yield from [action for model in models for action in name_after_attached_servers(fleet, model)]
        yield SetStage("serving")


def _can_take_requests(fleet: Fleet) -> bool:
    """A worker node's API servers first need the deployment's rank numbers, which the head gives out."""
    lacks_numbers = fleet.node.is_worker and fleet.node.api_ports and not fleet.view
    return fleet.all_api_servers_are_up and not lacks_numbers


def _serve(fleet: Fleet) -> Iterator[Action]:
    if fleet.desired.stop:
        yield Log(f"draining for up to {fleet.cfg.drain_timeout:g} s; signal again to stop now")
        yield SetStage("draining")
    elif not fleet.observed.has_announced and fleet.acknowledged:
        yield AnnounceServing()
    else:
        _check_some_rank_is_left(fleet)


def _has_quorum(fleet: Fleet, now: float) -> bool:
    """Whether enough ranks are ready to begin serving. Raises a UserError once that is out of reach."""
    if len(fleet.desired.models) > 1:
        return _have_all_models_settled(fleet)
    cfg, is_worker, own = fleet.cfg, fleet.node.is_worker, len(fleet.own_plans)
    total = own * cfg.nnodes
    needed = min(cfg.min_ready_ranks or total, total)
    if is_worker:  # it cannot see the other nodes, and must suppose that all their ranks start
        total, needed = own, max(needed - (total - own), 1)

    failures = [
        failure for plan in fleet.own_plans if (failure := fleet.observed.groups[plan.group].start_failure)
    ]
    possible = total - len(failures)
    if possible < needed and failures:
        raise error_from(failures[0].exit_code, failures[0].message().message, StartupError)

    vacancies = fleet.observed.registry.vacancies.values() if cfg.nnodes > 1 else ()
    overdue = [vacancy.member for vacancy in vacancies if now - vacancy.last_heard > cfg.startup_timeout]
    if overdue and possible - len(overdue) < needed:
        raise StartupError(
            f"after {cfg.startup_timeout:g} s (--startup-timeout), rank {overdue[0].rank} "
            f"{overdue[0].last_error}; start that node, or serve without it with --min-ready-ranks"
        )
    check_experts_can_come(fleet, now)
    planned = (member for member in fleet.members if is_worker or cfg.own_ranks or member.rank < total)
    return sum(member.state == "ready" for member in planned) >= needed


def _have_all_models_settled(fleet: Fleet) -> bool:
    """Whether each rank of each model is ready or has failed to start. Raises if none is ready."""
    statuses = fleet.observed.groups.values()
    if fleet.ready_ranks >= (fleet.cfg.min_ready_ranks or math.inf):
        return True
    if not all(model.release or model.failure for model in fleet.desired.models.values()):
        return False
    if not all(has_settled(fleet, group) for group in fleet.observed.groups):
        return False
    if not fleet.ready_ranks and (failure := next(filter(None, (s.start_failure for s in statuses)), None)):
        raise error_from(failure.exit_code, failure.message().message, StartupError)
    return True


def _check_some_rank_is_left(fleet: Fleet) -> None:
    """Raises StartupError. An operation gets its chance first, since a rollback may bring ranks back."""
    failures = [
        status.start_failure if status.has_failed else None for status in fleet.observed.groups.values()
    ]
    if (
        failures
        and all(failures)
        and failures[0]
        and not (fleet.observed.registry.workers or fleet.operation)
    ):
        raise StartupError(f"no rank is left: {failures[0].message().message}")


def _is_drained(fleet: Fleet) -> bool:
    return fleet.acknowledged and not any(heartbeat.open_requests for heartbeat in fleet.heartbeats)


def _nothing_runs(fleet: Fleet) -> bool:
    observed = fleet.observed
    phases: set[str] = {status.phase for status in observed.groups.values()}
    phases |= {status.phase for status in observed.api_servers.values()}
    return phases <= {"waiting"} and (observed.api_swap is None or observed.api_swap.phase == "done")
