"""The launcher's own stages: starting, serving, draining, stopping, stopped.

It tells the terminal and systemd about each.
"""

import json
import math
import shlex

from fastdeploy_dp.errors import ConfigError, StartupError, UserError, error_from
from fastdeploy_dp.experts.placement import missing, name_experts
from fastdeploy_dp.ipc.addresses import base_url
from fastdeploy_dp.ipc.control import Failed, Member
from fastdeploy_dp.launcher.context import Context, Fleet
from fastdeploy_dp.launcher.models import has_settled
from fastdeploy_dp.launcher.parent_link import NotifySystemd, Print
from fastdeploy_dp.launcher.state import Model, State

PROGRESS_INTERVAL = 5.0
MAX_RANKS_LISTED = 8


def stop(c: Context, *, now: bool, forget_spec: bool) -> None:
    state = c.state
    c.update(
        state, stop="now" if now else state.stop or "drain", keeps_spec=state.keeps_spec and not forget_spec
    )


def advance(c: Context) -> None:
    state = c.state
    try:
        if state.is_stopping:
            if state.stage == "stopping" and _nothing_runs(state):
                c.enter("stopped")
        elif state.stop == "now" or (state.stop and state.stage == "starting"):
            c.enter("stopping")
        elif state.stage == "starting":
            _start(c)
        elif state.stage == "serving":
            _serve(c)
        elif _is_drained(c.fleet) or c.now - state.stage_since > state.cfg.drain_timeout:
            c.enter("stopping")
    except UserError as error:
        c.enter("stopping", Failed(str(error), error.exit_code))


def _start(c: Context) -> None:
    models = c.state.models.values()
    if all(model.fetch_failure for model in models):
        c.enter("stopping", c.state.model.fetch_failure)
        return
    has_quorum = any(model.committed for model in models) and _has_quorum(c.fleet, c.now)
    _report_progress(c)
    if has_quorum and _can_take_requests(c.fleet):
        for model in models:
            _name_after_attached_servers(c, model)
        c.enter("serving")


def _can_take_requests(fleet: Fleet) -> bool:
    """A worker node must have joined. Its API servers also need to know the other nodes' ranks."""
    state = fleet.state
    has_joined = not state.head or (state.head_reply and (state.head.view or not state.node.api_ports))
    return bool(has_joined) and sum(map(bool, fleet.own_usages)) >= len(state.node.api_ports)


def _name_after_attached_servers(c: Context, model: Model) -> None:
    """Unless the user has named the model. An entry of `models` always has a name. Raises ConfigError."""
    if not model.cfg.attach or model.cfg.served_model_name or c.state.cfg.models:
        return
    announcements = (member.announcement for member in c.fleet.members if member.announcement)
    names = sorted({name for announcement in announcements for name in announcement.models[:1]})
    if len(names) > 1:
        raise ConfigError(
            f"the attached servers serve different models ({', '.join(names)}); "
            "if they are the same, name it in --served-model-name"
        )
    if names:
        c.update(model, names=(names[0],), first_name=names[0])


def _serve(c: Context) -> None:
    state = c.state
    if state.stop:
        c.log(f"draining for up to {state.cfg.drain_timeout:g} s; signal again to stop now")
        c.do(NotifySystemd(["STOPPING=1", _extend_timeout(state.cfg.drain_timeout + 30)]))
        c.enter("draining")
    elif not state.has_announced and c.fleet.acknowledged:
        c.update(state, has_announced=True)
        _announce_serving(c)
    # A rollout gets its chance first, since it or its rollback may bring ranks back.
    elif not (state.workers or any(model.rollout.is_under_way for model in state.models.values())):
        failures = [group.start_failure if group.has_failed else None for group in state.groups.values()]
        if failures and all(failures) and failures[0]:
            raise StartupError(f"no rank is left: {failures[0].message}")


def _has_quorum(fleet: Fleet, now: float) -> bool:
    """Whether enough ranks are ready to begin serving. Raises a UserError once that is out of reach."""
    state, cfg, is_worker = fleet.state, fleet.state.cfg, fleet.state.node.is_worker
    if len(state.models) > 1:
        return _have_all_models_settled(fleet)
    if state.model.planned:
        return False
    own = state.plans_of(state.model.key)[: state.model.spec.ranks]  # without those that are given up
    total = len(own) * cfg.nnodes
    needed = min(cfg.min_ready_ranks or total, total)
    if is_worker:  # it cannot see the other nodes, and must suppose that all their ranks start
        total, needed = len(own), max(needed - (total - len(own)), 1)
    planned = [member for member in fleet.members if is_worker or cfg.own_ranks or member.rank < total]
    off = {member.group for member in planned if member.state in ("disabled", "idle")}
    total -= sum(member.group in off for member in planned)
    needed = min(needed, total)

    failures = [failure for plan in own if (failure := state.groups[plan.group].start_failure)]
    possible = total - len(failures)
    if possible < needed and failures:
        raise error_from(failures[0].exit_code, failures[0].message, StartupError)

    overdue = _overdue_ranks(state, now) if cfg.nnodes > 1 else []
    if overdue and possible - len(overdue) < needed:
        raise StartupError(
            f"after {cfg.startup_timeout:g} s (--startup-timeout), rank {overdue[0].rank} "
            f"{overdue[0].last_error}; start that node, or serve without it with --min-ready-ranks"
        )
    _check_experts_can_come(fleet, now)
    return sum(member.state == "ready" or member.lacks_weights for member in planned) >= needed


def _overdue_ranks(state: State, now: float) -> list[Member]:
    """Those whose node has not come."""
    late = (rank for rank in state.remote_ranks.values() if now - rank.last_heard > state.cfg.startup_timeout)
    return [rank.placeholder for rank in late if rank.placeholder]


def _check_experts_can_come(fleet: Fleet, now: float) -> None:
    """Raises StartupError if only ranks that are given up hold some expert."""
    state, release = fleet.state, fleet.state.model.release
    if fleet.state.node.is_worker or not (release and release.experts):
        return
    given_up = _overdue_ranks(state, now)
    given_up += [member for member in fleet.members if member.state in ("failed", "disabled")]
    ranks = {member.rank for member in given_up}
    others_have_loaded = all(member.expert_endpoint or member.rank in ranks for member in fleet.members)
    if given_up and others_have_loaded and (absent := missing(release.experts, fleet.members)):
        why = given_up[0].last_error or "is disabled"
        raise StartupError(f"no rank holds {name_experts(absent)}: rank {given_up[0].rank} {why}")


def _have_all_models_settled(fleet: Fleet) -> bool:
    """Whether each rank of each model is ready or has failed to start. Raises if none is ready."""
    groups = fleet.state.groups.values()
    if fleet.ready_ranks >= (fleet.state.cfg.min_ready_ranks or math.inf):
        return True
    if any(model.planned and not model.fetch_failure for model in fleet.state.models.values()):
        return False
    if not all(has_settled(fleet, group) for group in groups):
        return False
    can_serve = any(member.state in ("ready", "idle") or member.lacks_weights for member in fleet.members)
    if not can_serve and (failure := next(filter(None, (g.start_failure for g in groups)), None)):
        raise error_from(failure.exit_code, failure.message, StartupError)
    return True


def _is_drained(fleet: Fleet) -> bool:
    return fleet.acknowledged and not any(usage.open_requests for usage in fleet.usages)


def _nothing_runs(state: State) -> bool:
    phases = [*(g.phase for g in state.groups.values()), *(s.phase for s in state.api_servers.values())]
    return set(phases) <= {"waiting"} and not state.api_swap


# What the terminal and systemd are told.


def _report_progress(c: Context) -> None:
    """Each rank's own phases are in its log. This line has all of them together."""
    state, ready = c.state, c.fleet.ready_ranks
    members = [member for member in c.fleet.members if member.state != "idle"]
    if ready == state.reported_ready and c.now < state.next_progress_at:
        return
    state.reported_ready, state.next_progress_at = ready, c.now + PROGRESS_INTERVAL
    c.do(NotifySystemd([_extend_timeout(6 * PROGRESS_INTERVAL)]))
    late = [f"rank {m.rank}: {m.phase or m.last_error or m.state}" for m in members if m.state != "ready"]
    if members:
        c.log("; ".join([f"{ready} of {len(members)} ranks ready", *late[:MAX_RANKS_LISTED]]))


def _announce_serving(c: Context) -> None:
    state, ranks = c.state, c.fleet.ready_ranks
    ready = {member.model for member in c.fleet.members if member.state in ("ready", "idle")}
    names = [model.names[0] for model in state.models.values() if model.key in ready or not ready]
    name, tls = ", ".join(names), bool(state.credentials.pem)
    if urls := [base_url(state.node.api_host, port, tls=tls) for port in dict.fromkeys(state.node.api_ports)]:
        body = {"model": names[0], "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
        key = ' -H "Authorization: Bearer $FD_DP_API_KEY"' if state.credentials.key_names else ""
        banner = (
            f"Serving {name} with {ranks} rank{'s' * (ranks != 1)} at {' '.join(urls)}\n\n"
            f"curl --noproxy '*' {shlex.quote(urls[0] + '/v1/chat/completions')}{key} "
            f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
        )
    else:
        banner = f"Serving {name} through the head at {state.cfg.head}"
    c.do(Print(f"\n{banner}\n"))
    c.do(NotifySystemd(["READY=1", f"STATUS=serving {name}"]))


def _extend_timeout(seconds: float) -> str:
    return f"EXTEND_TIMEOUT_USEC={int(seconds * 1e6)}"
