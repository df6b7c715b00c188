"""The head's decisions about worker nodes: whom to admit, when one is lost, and what to reply."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from fastdeploy_dp.config.plan import free_numbers
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.ipc.cluster import (
    SILENCE_LIMIT,
    ApiUsage,
    ClusterView,
    GroupReport,
    HeadReply,
    NodeLayout,
    WorkerReport,
)
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher import rollout
from fastdeploy_dp.launcher.context import Context, Fleet
from fastdeploy_dp.launcher.events import AddressProbed, ProbeAddress
from fastdeploy_dp.launcher.membership import members_on, model_folders, unreachable_error
from fastdeploy_dp.launcher.models import numbers_in_use
from fastdeploy_dp.launcher.state import AddressProbe, State, WorkerNode
from fastdeploy_dp.launcher.turns import name_ranks

# Two launchers claim the same ranks. If the old one sends this many more reports, it is alive, and the new
# one is refused. Otherwise the new one is its replacement, and is admitted once the old one has timed out.
REPORTS_THAT_PROVE_LIFE = 5
PROBE_INTERVAL = 1.0
UPGRADE_SILENCE_LIMIT = 90.0  # a worker's ranks go on serving while another version takes over from it
_REMEMBERED_EXCLUSIONS = 256


def watch_workers(c: Context) -> None:
    for name, worker in list(c.state.workers.items()):
        limit = UPGRADE_SILENCE_LIMIT if worker.report.is_upgrading else SILENCE_LIMIT
        if c.now - worker.last_heard > limit:
            _exclude(c, worker.report, "has gone silent")
            continue
        for address, probe in worker.probes.items():
            if probe.result != "reachable" and c.now >= probe.due_at:
                # That is due only if this one ends with its controller.
                worker.probes[address] = replace(probe, due_at=c.now + SILENCE_LIMIT + PROBE_INTERVAL)
                c.do(ProbeAddress(name, address))


def record_report(c: Context, report: WorkerReport) -> None:
    state = c.state
    if holder := _holder_of_ranks(state, report):
        holder.claimants.setdefault(report.name, holder.reports)
    if report.leaving is not None:
        _exclude(c, report, f"has left: {report.leaving}" if report.leaving else "has left")
    elif refusal := _refusal(c.fleet, report):
        _exclude(c, report, f"was refused: {refusal}")
    elif holder:
        return
    elif report.membership.members and state.model.committed and _has_our_model(state, report):
        c.update(state, pool_versions=state.pool_versions or tuple(report.membership.models))
        _accept(c, state.workers.get(report.name) or _admit(c, report), report)
    else:
        _exclude(c, report, "waits for the model to be fetched")
        for number in report.layout.numbers or ():
            state.remote_ranks[number].last_heard = c.now


def _admit(c: Context, report: WorkerReport) -> WorkerNode:
    c.log(f"{report.label} joins with {len(report.membership.members)} ranks")
    for rank in (c.state.remote_ranks[number] for number in report.layout.numbers or ()):
        if rank.placeholder and rank.last_worker not in (None, report.name):
            rank.restarts, rank.prefill_tokens = (
                rank.placeholder.restarts + 1,
                rank.placeholder.earlier_prefill_tokens,
            )
        rank.placeholder, rank.last_worker = None, report.name
    return c.state.workers.setdefault(report.name, WorkerNode(report, c.now))


def _accept(c: Context, worker: WorkerNode, report: WorkerReport) -> None:
    if worker.report != report or not worker.reports:
        earlier, worker.report = worker.groups, report
        _give_numbers(c, worker)
        numbered = {member.group for member in worker.members}
        worker.groups = [group for group in report.groups if group.group in numbered]
        addresses = (member.announcement.address for member in worker.members if member.announcement)
        worker.probes = {address: worker.probes.get(address, AddressProbe()) for address in addresses}
        heard = {group.group: group.spec.edit for group in worker.groups}
        worker.group_specs = {n: s for n, s in worker.group_specs.items() if s.edit > heard.get(n, s.edit)}
        c.changed()
        for news in _progress(worker, earlier):
            c.report(f"{report.label}: {news}")
    worker.last_heard = c.now
    worker.reports += 1
    # Every launcher keeps the newest list, so a head that has restarted gets it back from its workers.
    if report.membership.adapters.changed_ns > c.state.adapters.changed_ns:
        c.update(c.state, adapters=report.membership.adapters)


def _give_numbers(c: Context, worker: WorkerNode) -> None:
    """A new rank gets the number that it proposes, or else the lowest free one. It keeps it until it goes."""
    by_slot = {member.id.slot: member for member in worker.report.membership.members if member.id}
    numbers = worker.numbers = {slot: pair for slot, pair in worker.numbers.items() if slot in by_slot}
    first = c.state.node.layout.planned_ranks
    groups = {by_slot[slot].group: group for slot, (_, group) in numbers.items()}  # by the proposed number
    for slot, member in by_slot.items():
        if worker.report.layout.numbers:  # the plan has numbered them
            numbers[slot] = member.rank, member.group
        elif slot not in numbers:
            taken_ranks, taken_groups = numbers_in_use(c.state)
            is_free = member.rank >= first and member.rank not in taken_ranks
            rank = member.rank if is_free else next(free_numbers(taken_ranks, first), None)
            if rank is not None:
                free = (
                    n for n in itertools.count(member.group if is_free else rank) if n not in taken_groups
                )
                numbers[slot] = rank, groups.setdefault(member.group, next(free))
    waiting = {m.group for slot, m in by_slot.items() if numbers.get(slot) != (m.rank, m.group)}
    worker.members = [member for member in by_slot.values() if member.group not in waiting]


def _progress(worker: WorkerNode, earlier: list[GroupReport]) -> Iterator[str]:
    before = {group.group: group for group in earlier}
    for group in worker.groups:
        old = before.get(group.group, group)
        label = name_ranks(member.rank for member in worker.members if member.group == group.group)
        if group.phase == "draining" != old.phase:
            yield f"draining {label}"
        if old.pending in ("restart", "update") and not group.pending and group.phase != "ready":
            yield f"starting {label}"


def _exclude(c: Context, report: WorkerReport, reason: str) -> None:
    """Removes it if it has joined, and notes why its ranks are missing."""
    state, worker = c.state, c.state.workers.pop(report.name, None)
    for member in members_on(state, worker) if worker and report.layout.numbers else ():
        down = replace(member, state="restarting", pid=None, announcement=None, id=None, phase=None)
        c.update(state.remote_ranks[member.rank], placeholder=down, last_heard=c.now)
    for rank in filter(None, map(state.remote_ranks.get, report.layout.numbers or ())):
        if rank.placeholder:
            c.update(
                rank,
                placeholder=replace(rank.placeholder, last_error=f"is on {report.label}, which {reason}"),
            )
    if worker or (report.name, reason) not in state.logged_exclusions:  # reports repeat
        state.logged_exclusions = [*state.logged_exclusions[-_REMEMBERED_EXCLUSIONS:], (report.name, reason)]
        c.log(f"{report.label} {reason}")
        c.changed()
    # If one of its groups was loading a new release, that release may be what has taken the node down.
    was_loading = worker and any(group.was_updated and group.phase != "ready" for group in worker.groups)
    if was_loading and state.model.rollout.previous:
        rollout.roll_back(c, state.model, Failed(f"{report.label} {reason} while its ranks restarted"))


def _holder_of_ranks(state: State, report: WorkerReport) -> WorkerNode | None:
    """The worker that still holds the ranks which this new launcher claims."""
    wanted = set(report.layout.numbers or ())
    holders = (each for each in state.workers.values() if wanted & set(each.report.layout.numbers or ()))
    return None if report.name in state.workers else next(holders, None)


def _has_our_model(state: State, report: WorkerReport) -> bool:
    """During a rolling restart, either side may have two versions."""
    ours = model_folders(state)
    return not ours or bool(ours.keys() & report.membership.models.keys())


def _refusal(fleet: Fleet, report: WorkerReport) -> str | None:
    """It is addressed to the worker's operator."""
    state, is_new = fleet.state, report.name not in fleet.state.workers
    if refusal := _layout_refusal(state.node.layout, report.layout):
        return refusal
    if (
        is_new
        and not report.layout.numbers
        and len(fleet.members) + len(report.membership.members) > MAX_RANKS
    ):
        return f"a deployment holds at most {MAX_RANKS} ranks, and has {len(fleet.members)}; lower --dp"
    holder = _holder_of_ranks(state, report)
    if (
        holder
        and holder.report.membership.stage != "draining"
        and holder.reports - holder.claimants.get(report.name, holder.reports) >= REPORTS_THAT_PROVE_LIFE
    ):
        return (
            f"launcher {holder.report.name} already runs rank {holder.members[0].rank}; "
            "give each node its own --node-rank"
        )
    model, theirs = state.model, report.membership.models
    # It first gets the chance to catch up with the rolling restarts that it has missed.
    if report.follows != model.rollout.release.id or not theirs or _has_our_model(state, report):
        return None
    if isinstance(failure := report.builds.get(report.follows), Failed):
        return f"this launcher cannot prepare the head's model: {failure.summary}"
    return (
        f"the head serves {model.names[0]} (weights and length {', '.join(model_folders(state))}), "
        f"but this launcher has {', '.join(theirs)}; "
        "give both the same --model, --revision, --quantization and --max-model-len"
    )


def _layout_refusal(head: NodeLayout, worker: NodeLayout) -> str | None:
    compared = [("--engine", head.engine, worker.engine)]
    if worker.nnodes > 1:
        compared += [
            ("--nnodes", str(head.nnodes), str(worker.nnodes)),
            ("--dp", str(head.planned_ranks), str(worker.planned_ranks)),
            ("--group-size", str(head.group_size), str(worker.group_size)),
        ]
        if head.expert_replicas and worker.expert_replicas:
            compared.append(("--expert-replicas", str(head.expert_replicas), str(worker.expert_replicas)))
    for flag, heads, workers in compared:
        if heads != workers:
            return f"the head has {flag} {heads}, but this launcher has {workers}; give both the same {flag}"
    own = head.numbers or ()
    if stray := [n for n in worker.numbers or () if n in own or n >= head.planned_ranks]:
        return f"the head has no place for a rank {stray[0]}; give both the same --nnodes and --dp"
    return None


def record_probe(c: Context, event: AddressProbed) -> None:
    worker, address = c.state.workers.get(event.worker), event.address
    if worker and address in worker.probes:
        if not event.reachable and worker.probes[address].result != "unreachable":
            c.log(f"a rank of {worker.report.label} {unreachable_error(address)}")
        worker.probes[address] = AddressProbe(
            "reachable" if event.reachable else "unreachable", c.now + PROBE_INTERVAL
        )
        c.changed()


def reply_to(fleet: Fleet, report: WorkerReport) -> HeadReply | Failed:
    """Call it after the report has been recorded."""
    state, worker = fleet.state, fleet.state.workers.get(report.name)
    if worker is None:
        refusal = _refusal(fleet, report)
        return (
            Failed(refusal, 2) if refusal else HeadReply(state.model.rollout, training=state.model.training)
        )
    theirs = {group.group for group in worker.groups}
    own_parts = [group.part for group in state.groups.values() if group.part]
    return HeadReply(
        state.model.rollout,
        _usage_for(fleet, worker),
        worker.numbers,
        worker.group_specs,
        may_stop=sorted(fleet.turns.may_stop & theirs),
        stuck={group: reason for group, reason in state.stuck.items() if group in theirs},
        parts=[part for part in (*own_parts, *fleet.other_parts) if part.group in theirs],
        adapters=state.adapters,
        view=_view_for(fleet, report),
        training=state.model.training,
    )


def _usage_for(fleet: Fleet, worker: WorkerNode) -> ApiUsage:
    """What the API servers of all nodes still need of this worker's ranks."""
    name = worker.report.name
    busy = [m.id for m in fleet.members if m.id and m.node == name and m.group in fleet.busy_groups]
    return ApiUsage(
        worker.report.membership.version if fleet.acknowledged and worker.is_probed else -1,
        len(fleet.busy_groups if fleet.has_last_copies(name) else busy),
        busy,
        sorted(fleet.versions_in_use),
    )


def _view_for(fleet: Fleet, report: WorkerReport) -> ClusterView | None:
    """None if the worker already has the latest, or if a change has yet to be published."""
    membership, node = fleet.membership, fleet.state.node
    if membership is not fleet.state.published or report.view_id == f"{node.name}/{membership.version}":
        return None
    others = [member.for_other_nodes() for member in membership.members if member.node != report.name]
    if membership.stage == "draining":
        others = [
            replace(m, state="draining") if m.node == node.name and m.announcement else m for m in others
        ]
    stores = [
        each
        for each in (node.store_address, *membership.peer_stores)
        if each and each != report.store_address
    ]
    return ClusterView(node.name, membership.version, others, stores)
