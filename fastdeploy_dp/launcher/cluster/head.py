"""The head's decisions about worker nodes: whom to admit, when one is lost, and what to reply."""

from collections.abc import Iterator

from msgspec.structs import replace

from fastdeploy_dp.ipc.cluster import ClusterView, HeadReply, NodeLayout, Usage, WorkerReport
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher import rollout
from fastdeploy_dp.launcher.cluster.discovery import SILENCE_LIMIT
from fastdeploy_dp.launcher.cluster.registry import AddressProbe, WorkerNode, label_of, unreachable_error
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.events import AddressProbed, ProbeAddress
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.turns import name_ranks

# Two launchers claim the same ranks. If the old one sends this many more reports, it is alive, and the new
# one is refused. Otherwise the new one is its replacement, and is admitted once the old one has timed out.
REPORTS_THAT_PROVE_LIFE = 5
PROBE_INTERVAL = 1.0
UPGRADE_SILENCE_LIMIT = 90.0  # a worker's ranks go on serving while another version takes over from it


def watch_workers(c: Context) -> None:
    for name, worker in list(c.state.registry.workers.items()):
        if c.now - worker.last_heard > (
            UPGRADE_SILENCE_LIMIT if worker.report.is_upgrading else SILENCE_LIMIT
        ):
            _remove(c, worker, "has gone silent")
            continue
        for address in worker.addresses:
            probe = worker.probe(address)
            is_due = probe.result == "unreachable" and c.now >= probe.checked_at + PROBE_INTERVAL
            if (probe.result == "unknown" or is_due) and not probe.under_way:
                worker.probes[address] = replace(probe, under_way=True)
                c.do(ProbeAddress(name, address))


def _remove(c: Context, worker: WorkerNode, reason: str) -> None:
    """If one of its groups was loading a new release, that release may be what has taken the node down."""
    c.log(f"{worker.label} {reason}")
    c.state.registry.remove(worker.report.name, reason, c.now)
    c.changed()
    was_loading = any(group.was_updated and group.phase != "ready" for group in worker.report.groups)
    if was_loading and c.state.model.rollout.previous:
        rollout.roll_back(c, c.state.model, Failed(f"{worker.label} {reason} while its ranks restarted"))


def record_report(c: Context, report: WorkerReport) -> None:
    registry = c.state.registry
    if rival := _rival_of(c.fleet, report):
        rival.rivals.setdefault(report.name, rival.reports)
    if report.leaving is not None:
        _keep_out(c, report, f"has left: {report.leaving}" if report.leaving else "has left")
    elif refusal := _refusal(c.fleet, report):
        _keep_out(c, report, f"was refused: {refusal}")
    elif rival:
        return
    elif report.membership.members and c.state.model.committed and _has_our_model(c.fleet, report):
        c.update(registry, model_versions=registry.model_versions or tuple(report.membership.models))
        _accept(c, report)
    else:
        _keep_out(c, report, "waits for the model to be fetched")
        for number in report.layout.numbers or ():
            registry.vacancies[number].last_heard = c.now


def _accept(c: Context, report: WorkerReport) -> None:
    registry, in_use = c.state.registry, c.fleet.members
    worker = registry.workers.get(report.name)
    if worker is None:
        worker = registry.admit(report, c.now)
        c.log(f"{worker.label} joins with {len(report.membership.members)} ranks")
    if worker.report != report or not worker.reports:
        earlier = worker.report
        worker.update(report)
        registry.number_ranks(worker, in_use, first=c.state.node.layout.planned_ranks)
        c.changed()
        for news in _progress(worker, earlier):
            c.report(news)
    worker.last_heard = c.now
    worker.reports += 1
    # Every launcher keeps the newest list, so a head that has restarted gets it back from its workers.
    if report.membership.adapters.changed_ns > c.state.adapters.changed_ns:
        c.update(c.state, adapters=report.membership.adapters)


def _progress(worker: WorkerNode, earlier: WorkerReport) -> Iterator[str]:
    before = {group.group: group for group in earlier.groups}
    for group in worker.report.groups:
        members = (member for member in worker.report.membership.members if member.group == group.group)
        ranks = [worker.rank_numbers[member.rank] for member in members if member.rank in worker.rank_numbers]
        if ranks and (old := before.get(group.group)):
            if group.phase == "draining" != old.phase:
                yield f"{worker.label}: draining {name_ranks(ranks)}"
            if old.pending in ("restart", "update") and not group.pending and group.phase != "ready":
                yield f"{worker.label}: starting {name_ranks(ranks)}"


def _keep_out(c: Context, report: WorkerReport, reason: str) -> None:
    if worker := c.state.registry.workers.get(report.name):
        _remove(c, worker, reason)
    elif c.state.registry.explain_absence(report, reason):
        c.log(f"{label_of(report)} {reason}")
        c.changed()


def _rival_of(fleet: Fleet, report: WorkerReport) -> WorkerNode | None:
    """The worker that still holds the ranks which this new launcher claims."""
    registry = fleet.state.registry
    return None if report.name in registry.workers else registry.holder_of(report.layout.numbers or ())


def _has_our_model(fleet: Fleet, report: WorkerReport) -> bool:
    """During a rolling restart, either side may have two versions."""
    return not fleet.model_folders or bool(fleet.model_folders.keys() & report.membership.models.keys())


def _refusal(fleet: Fleet, report: WorkerReport) -> str | None:
    """It is addressed to the worker's operator."""
    if refusal := _layout_refusal(fleet.node.layout, report.layout):
        return refusal
    rival = _rival_of(fleet, report)
    if (
        rival
        and rival.report.membership.stage != "draining"
        and rival.reports - rival.rivals.get(report.name, rival.reports) >= REPORTS_THAT_PROVE_LIFE
    ):
        return (
            f"launcher {rival.report.name} already runs rank {min(rival.rank_numbers)}; "
            "give each node its own --node-rank"
        )
    model, theirs = fleet.state.model, report.membership.models
    # It first gets the chance to catch up with the rolling restarts that it has missed.
    if report.follows != model.rollout.release.id or not theirs or _has_our_model(fleet, report):
        return None
    if isinstance(failure := report.builds.get(report.follows), Failed):
        return f"this launcher cannot prepare the head's model: {failure.summary}"
    return (
        f"the head serves {model.names[0]} (weights and length {', '.join(fleet.model_folders)}), "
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
    worker, address = c.state.registry.workers.get(event.worker), event.address
    if worker and address in worker.probes:
        if not event.reachable and worker.probes[address].result != "unreachable":
            c.log(f"a rank of {worker.label} {unreachable_error(address)}")
        worker.probes[address] = AddressProbe("reachable" if event.reachable else "unreachable", c.now)
        c.changed()


def reply_to(fleet: Fleet, report: WorkerReport) -> HeadReply | Failed:
    """Call it after the report has been recorded."""
    state, worker = fleet.state, fleet.state.registry.workers.get(report.name)
    if worker is None:
        refusal = _refusal(fleet, report)
        return Failed(refusal, 2) if refusal else HeadReply(state.model.rollout)
    theirs = {ours: number for number, ours in worker.group_numbers.items()}
    own_parts = [group.part for group in state.groups.values() if group.part]
    ready_elsewhere = [m for m in fleet.members if m.group not in theirs and m.state == "ready"]
    return HeadReply(
        state.model.rollout,
        _usage_for(fleet, worker),
        worker.group_specs,
        may_stop=[theirs[group] for group in fleet.turns.may_stop if group in theirs],
        stuck={theirs[group]: reason for group, reason in state.stuck.items() if group in theirs},
        backup=fleet.backup_for(theirs),
        served_versions=sorted({m.announcement.model_version for m in ready_elsewhere if m.announcement}),
        parts=[part for part in (*own_parts, *fleet.other_parts) if part.group in theirs],
        adapters=state.adapters,
        view=_view_for(fleet, worker) if report.usage else None,
        expert_members=[
            replace(member, announcement=None, last_error=None)
            for member in fleet.members
            if member.experts and member.id and member.id.node != report.name
        ],
    )


def _usage_for(fleet: Fleet, worker: WorkerNode) -> Usage:
    """What the API servers of all nodes still need of this worker's ranks."""
    name = worker.report.name
    busy = [m.id for m in fleet.members if m.id and m.id.node == name and m.group in fleet.busy_groups]
    return Usage(
        worker.report.membership.version if fleet.acknowledged and worker.is_probed else -1,
        len(fleet.busy_groups if fleet.has_last_copies(name) else busy),
        busy,
        sorted(fleet.versions_in_use),
    )


def _view_for(fleet: Fleet, worker: WorkerNode) -> ClusterView | None:
    """None if the worker already has the latest, or if a change has yet to be published."""
    published, name, report = fleet.state.published, fleet.node.name, worker.report
    if not (published and fleet.is_published) or report.membership.view_id == f"{name}/{published.version}":
        return None
    others = [m.for_other_nodes() for m in published.members if m.rank not in worker.rank_numbers.values()]
    if published.stage == "draining":
        ours = {plan.rank for plan in fleet.own_plans}
        others = [replace(m, state="draining") if m.rank in ours and m.announcement else m for m in others]
    stores = [each for each in (fleet.node.store_address, *published.peer_stores) if each]
    return ClusterView(
        name,
        published.version,
        others,
        worker.rank_numbers,
        worker.group_numbers,
        [address for address in stores if address != report.store_address],
    )
