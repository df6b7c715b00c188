"""The membership: how the state looks to API servers and operators, and the history of its changes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec.structs import replace

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.experts.placement import as_waiting, share_of, with_expert_states
from fastdeploy_dp.ipc.control import (
    ApiServerInfo,
    Member,
    Membership,
    RankId,
    RankState,
    ServedModel,
    Stage,
    StatusEvent,
    can_answer,
)
from fastdeploy_dp.ipc.weights import Weights
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import Group, Model, State, WorkerNode

KEPT_EVENTS = 100
_PUBLIC_STAGES: dict[str, Stage] = {"starting": "starting", "serving": "serving"}

_Entry = tuple[Literal["info", "error"], str]


# Ranks.


def list_members(state: State) -> list[Member]:
    members = [_own_member(state, group, plan) for group in state.groups.values() for plan in group.plans]
    remote = (member for worker in state.workers.values() for member in members_on(state, worker))
    members += [_with_our_weights(state.model, member) for member in remote]
    members += [rank.placeholder for rank in state.remote_ranks.values() if rank.placeholder]
    members.sort(key=lambda member: member.rank)
    if not any(release.experts for model in state.models.values() for release in model.releases.values()):
        return _with_group_states(members)
    if (release := state.model.release) and release.experts:
        # The ranks of an absent node have the plan's groups, which the model has split.
        members = [member if member.id else replace(member, group=member.rank) for member in members]
    return with_expert_states(_with_group_states(members), [*members, *state.other_members])


def _own_member(state: State, group: Group, plan: RankPlan) -> Member:
    slot, shown = state.slots[plan.local_rank], _public_state(group)
    process, serving = slot.process, shown in ("ready", "draining")
    is_paused = serving and process is not None and process.rank_heartbeat.is_paused
    # While it serves, API servers add the tokens of its own load reports.
    unreported = process.rank_heartbeat.load.prefill_tokens if process and not serving else 0
    model, release = state.models[group.model], state.release_of(group)
    experts, has_process = release.experts, group.phase not in ("waiting", "stopping")
    node_is_leaving = bool(state.cfg.head) and state.stage == "draining"
    phase = group.startup_phase(process) if state.has_numbers(group) else "waiting for the head"
    is_in_line = group.lacks_devices and not group.spec.is_off
    member = Member(
        rank=plan.rank,
        role=plan.role,
        state="draining" if is_paused else shown,
        devices=() if group.lacks_devices else plan.devices,
        group=plan.group,
        pid=process.live_pid if process else None,
        restarts=max(slot.starts - 1, 0),
        crashes=slot.crashes,
        last_error=slot.last_error,
        announcement=process.announcement if process and serving else None,
        node_id=plan.node_id,
        earlier_prefill_tokens=slot.earlier_prefill_tokens + unreported,
        id=RankId(state.node.name, plan.local_rank, slot.incarnation),
        killed_from_outside=slot.killed_from_outside,
        model=plan.model,
        model_version=release.version,
        phase=phase if shown == "starting" or group.phase == "loading" or is_in_line else None,
        is_paused=is_paused,
        is_going_idle=group.spec.idle,
        code_version=process.version if process and process.live_pid else None,
        host=state.node.host.name,
        release=group.release,
        weights=model.named(process.weights if process and serving else release.weights),
        experts=share_of(experts, plan) if experts else None,
        expert_endpoint=process.expert_endpoint if process and has_process else None,
        experts_are_leaving=bool(experts) and (shown == "draining" or node_is_leaving),
    )
    wanted = state.wanted_weights(group)
    if process and serving and (process.loading or not wanted or process.weights.id != wanted.id):
        return _without_weights(model, member, wanted)
    lacking = process.rank_heartbeat.lacking if process and serving else None
    return as_waiting(member, lacking) if lacking else member


def _without_weights(model: Model, member: Member, wanted: Weights | None) -> Member:
    pushed = model.training.pushed
    if not wanted:
        why = "waiting for its node to get the new weights"
    elif not (pushed and pushed.id == wanted.id) or (pushed.is_whole and member.id in pushed.holders):
        why = f"loading the weights {wanted.name}"
    elif pushed.is_whole:
        why = f"waiting for the next update, since only the trainer can send the weights {wanted.name}"
    else:
        why = "waiting for the trainer to finish its update"
    return replace(member, state="draining", is_paused=True, lacks_weights=True, phase=why)


def _with_our_weights(model: Model, member: Member) -> Member:
    """A worker node may have missed an update."""
    release, member = model.release, replace(member, weights=model.named(member.weights))
    if not (release and release.loads_in_place and member.announcement) or member.lacks_weights:
        return member
    releases = (model.releases.get(spec.id) for spec in (model.rollout.stable, model.rollout.release))
    allowed = (model.weights_for(each).id for each in releases if each)
    is_current = member.model_version != release.version or member.weights.id in allowed
    return member if is_current else _without_weights(model, member, model.current_weights)


def _public_state(group: Group) -> RankState:
    if group.spec.disabled and group.phase == "waiting":
        return "disabled"
    if group.phase == "ready":
        return "ready"
    if group.phase == "draining":
        return "draining"
    if group.spec.idle or group.lacks_devices:
        return "idle"
    return "failed" if group.has_failed else "restarting" if group.has_stopped else "starting"


def members_on(state: State, worker: WorkerNode) -> Iterator[Member]:
    """Its ranks, as the head's API servers are to see them."""
    versions = model_folders(state)
    for member in worker.members:
        if (earlier := state.remote_ranks.get(member.rank)) and earlier.restarts:
            tokens = earlier.prefill_tokens + member.earlier_prefill_tokens
            member = replace(
                member, restarts=earlier.restarts + member.restarts, earlier_prefill_tokens=tokens
            )
        if not (announced := member.announcement):
            yield member
        elif (result := worker.probes[announced.address].result) != "reachable":
            error = unreachable_error(announced.address) if result == "unreachable" else member.last_error
            yield replace(member, state="starting", announcement=None, last_error=error)
        elif announced.model_version not in versions:  # it has missed a rolling restart
            yield replace(member, state="restarting", announcement=None)
        else:
            yield (
                replace(member, state="draining") if worker.report.membership.stage == "draining" else member
            )


def unreachable_error(address: str) -> str:
    return (
        f"cannot be reached from the head at {address.removeprefix('tcp://')}; check its --advertise-host, "
        "and open the ports that --dry-run lists"
    )


def _with_group_states(members: list[Member]) -> list[Member]:
    """A group that spans nodes serves only while all its parts do, so each rank shows the worst state."""
    states, paused = defaultdict(set), {member.group: member for member in members if member.is_paused}
    for member in members:
        states[member.group].add(member.state)

    def adjusted(member: Member) -> Member:
        if member.announcement and not member.is_paused and (other := paused.get(member.group)):
            member = replace(member, is_paused=True, lacks_weights=other.lacks_weights, phase=other.phase)
        if len(states[member.group]) == 1:
            return member
        down = states[member.group] - {"ready", "draining"}
        if down and member.state not in down:
            state = "starting" if down == {"starting"} else "restarting"
            return replace(member, state=state, announcement=None)
        return replace(member, state="draining") if member.state == "ready" else member

    return [adjusted(member) for member in members]


# Models.


def model_folders(state: State) -> dict[str, str]:
    """Of each model version that API servers may need."""
    releases = (_by_version(state, model) for model in state.models.values())
    return {version: release.folder for each in releases for version, release in each.items()}


def _by_version(state: State, model: Model) -> dict[str, Release]:
    """The releases that ranks may run. The committed one comes first."""
    if not model.committed:
        return {}
    if not state.node.plan.ranks:  # a ServerPool's head serves whatever its first worker has
        return dict.fromkeys(state.pool_versions, model.releases[model.committed])
    requested = model.rollout.requested
    ids = [model.committed, *(each for each in model.releases if not requested or each != requested.id)]
    ids += [model.rollout.release.id] if model.release else []  # of several with one version, it counts
    return {model.releases[each].version: model.releases[each] for each in ids}


def _served(state: State, model: Model, members: list[Member]) -> ServedModel:
    error = None
    if len(state.models) > 1:  # requests that wait for it would use up the others' places
        own = [member for member in members if member.model == model.key]
        failure = model.fetch_failure or (model.scale_failure if model.is_leaving else None)
        error = failure.summary if failure else None
        if (own := [m for m in own if m.state != "idle"]) and all(m.state == "failed" for m in own):
            error = f"rank {own[0].rank} {own[0].last_error}"
    releases, rollout = _by_version(state, model), model.rollout
    wanted = {version: model.weights_for(each) for version, each in releases.items() if each.version}
    active = [m for m in members if m.model == model.key and m.state not in ("disabled", "idle")]
    # Those that a trainer has sent are lost with the last process, or prefill/decode pair, that has them.
    known = [each for version, each in wanted.items() if each.id == releases[version].weights.id]
    having = [member for member in (*active, *state.other_members) if not member.lacks_weights]
    pushed = model.training.pushed
    is_lost = pushed and not can_answer(member for member in having if member.weights.id == pushed.id)
    known += (m.weights for m in having if not (pushed and is_lost and m.weights.id == pushed.id))
    return ServedModel(
        model.key,
        list(model.names),
        model.first_name,
        list(releases),
        error,
        model.is_leaving,
        progress=None if model.committed else model.builds.get(model.rollout.release.id),
        version_names={
            version: model.names[0] if model.cfg.attach or len(releases) == 1 else each.asked.names[0]
            for version, each in releases.items()
        },
        min_dp=model.cfg.min_dp,
        max_model_len=model.release.rank_cfg.max_model_len if model.release else None,
        pause=state.pause_of(model),
        cache_resets=model.training.cache_resets,
        weights=wanted,
        known_weights=list({each.id: each for each in reversed(known) if each.id}.values()),
        first_weights=model.first_weights,
        trial=rollout.release.id if rollout.previous and not rollout.hold else None,
        canary_share=sum(member.group in rollout.canary for member in (*active, *state.other_members))
        / (len(active) + len(state.other_members) or 1),
    )


# The whole.


def make_membership(state: State, members: list[Member], version: int) -> Membership:
    swap, view = state.api_swap, state.head.view if state.head and state.node.api_ports else None
    stores = (worker.report.store_address for worker in state.workers.values())
    return Membership(
        version=version,
        stage=_PUBLIC_STAGES.get(state.stage, "draining"),
        members=members,
        api_servers=[_api_server(state, index, port) for index, port in enumerate(state.node.api_ports)],
        models=model_folders(state),
        adapters=state.adapters,
        served=[_served(state, model, members) for model in state.models.values()],
        launcher_version=state.version,
        controller_pid=state.controller_pid,
        settings_version=state.settings_version,
        retiring_row=swap.row if swap and swap.phase == "retiring" else None,
        view_id=view.id if view else "",
        peer_stores=view.stores if view else list(filter(None, stores)),
    )


def _api_server(state: State, index: int, port: int) -> ApiServerInfo:
    server = state.api_servers[index]
    process = state.api_processes.get(server.row)
    pid, version = (process.live_pid, process.version) if process else (None, None)
    return ApiServerInfo(pid, port, server.restarts, version)


def for_api_servers(state: State, membership: Membership) -> Membership:
    """On a worker node, they get the ranks of all nodes."""
    own = [
        m
        for m in membership.members
        if m.node == state.node.name and state.has_numbers(state.groups[m.group])
    ]
    if state.head:
        by_number = {member.rank: member for member in (*state.other_members, *own)}
        membership = replace(
            membership, members=_with_group_states([by_number[n] for n in sorted(by_number)])
        )
    elif not any(worker.report.usage for worker in state.workers.values()):
        return membership
    return replace(membership, trial_ranks=[m.rank for m in own if m.state not in ("failed", "disabled")])


# The recent events in /status. They come of comparing each membership with the one before.


def record_events(history: list[StatusEvent], old: Membership, new: Membership, unix_time: float) -> None:
    """A worker node's reports may skip a state, so a restart is detected from the counts."""

    def add(rank: int | None, news: Iterable[_Entry]) -> None:
        history.extend(StatusEvent(unix_time, level, rank, text) for level, text in news)

    earlier = {member.rank: member for member in old.members}
    for member in new.members:
        if before := earlier.pop(member.rank, None):
            add(member.rank, [*_later_error(history, before, member), *_rank_events(before, member)])
        elif old.stage == "serving":
            add(member.rank, [("info", f"joined on {member.node_id} and is {member.state}")])
    for gone in earlier.values():
        lost: _Entry = "error", f"was lost with its launcher {gone.node_id}"
        add(gone.rank, [lost if gone.state == "ready" else ("info", "left")])
    add(None, _deployment_events(old, new))
    del history[:-KEPT_EVENTS]


def _later_error(history: list[StatusEvent], old: Member, new: Member) -> Iterator[_Entry]:
    """A crash is published at once. The rank's own message follows, and is added to the same event."""
    if new.crashes != old.crashes or not new.last_error or new.last_error == old.last_error:
        return
    last = max((index for index, event in enumerate(history) if event.rank == new.rank), default=None)
    if (
        last is not None
        and history[last].text == old.last_error
        and new.last_error.startswith(history[last].text)
    ):
        history[last] = replace(history[last], text=new.last_error)
    else:
        yield "error", new.last_error


def _rank_events(old: Member, new: Member) -> Iterator[_Entry]:
    crashed = new.crashes > old.crashes
    if crashed:
        yield "error", new.last_error or "crashed"
    if new.role != old.role:
        yield "info", f"is now a {new.role} rank"
    if (old.lacks_weights or new.lacks_weights) and old.announcement and new.announcement:
        return  # an update is one event of the deployment's, or it would push all others out
    if new.state == "ready" and (old.state != "ready" or new.restarts > old.restarts):
        yield "info", "is ready again" if new.restarts else "is ready"
    elif new.state != old.state:
        if new.state == "failed":
            yield "error", "has failed too often, and is now tried at long intervals"
        elif new.state == "waiting":
            yield "error", f"is {new.phase}"
        elif new.state != "restarting":
            yield "info", f"is {new.phase or 'paused'}" if new.is_paused else f"is {new.state}"
        elif not crashed:
            yield "info", "stopped as planned" if old.state == "draining" else "is restarting"


def _deployment_events(old: Membership, new: Membership) -> Iterator[_Entry]:
    if new.stage != old.stage:
        yield "info", f"the deployment is {new.stage}"
    if new.launcher_version != old.launcher_version:
        yield "info", f"the launcher went from version {old.launcher_version} to {new.launcher_version}"
    elif new.controller_pid != old.controller_pid:
        yield "error", "the controller was restarted; `logs launcher` has the cause"
    before_by_key = {model.key: model for model in old.served}
    for model in new.served:
        if not (earlier := before_by_key.pop(model.key, None)):
            yield "info", f"the model {model.names[0]} was added"
        elif model.names[0] != earlier.names[0] and new.stage == old.stage:
            yield "info", f"the model is now {model.names[0]}"
        for version, weights in model.weights.items():
            if earlier and earlier.weights.get(version, weights) != weights:
                yield "info", f"{model.names[0]} changes to the weights {weights.name}"
        if model.error and not (earlier and earlier.error):
            yield "error", f"{model.names[0]} cannot serve: {model.error}"
    for model in before_by_key.values():
        yield "info", f"the model {model.names[0]} was removed"
    for index, (before, server) in enumerate(zip(old.api_servers, new.api_servers, strict=False)):
        if server.restarts > before.restarts:
            yield "error", f"API server {index} was restarted; `logs launcher` has the cause"
