"""The head's decisions about worker nodes: whom to admit, when one is lost, and what to reply."""

from collections.abc import Iterator

from msgspec.structs import replace

from fastdeploy_dp.experts.coverage import missing
from fastdeploy_dp.ipc.cluster import ClusterView, HeadReply, WorkerReport
from fastdeploy_dp.ipc.control import Failed, GatewayHeartbeat
from fastdeploy_dp.launcher.actions import Action, Log, ProbeAddress, RemoveWorker, SetAdapters
from fastdeploy_dp.launcher.cluster.admission import layout_refusal, model_refusal
from fastdeploy_dp.launcher.cluster.discovery import SILENCE_LIMIT
from fastdeploy_dp.launcher.cluster.registry import AddressProbe, WorkerNode, label_of, unreachable_error
from fastdeploy_dp.launcher.fleet import Fleet

# Two launchers claim the same ranks. If the old one sends this many more reports, it is alive, and the new
# one is refused. Otherwise the new one is its replacement, and is admitted once the old one has timed out.
REPORTS_THAT_PROVE_LIFE = 5
PROBE_INTERVAL = 1.0


def reconcile_workers(fleet: Fleet, now: float) -> Iterator[Action]:
    for name, worker in fleet.observed.registry.workers.items():
        if now - worker.last_heard > SILENCE_LIMIT:
            yield Log(f"{worker.label} has gone silent")
            yield RemoveWorker(name, "has gone silent")
            continue
        for address in worker.addresses:
            probe = worker.probe(address)
            is_due = probe.result == "unreachable" and now >= probe.checked_at + PROBE_INTERVAL
            if (probe.result == "unknown" or is_due) and not probe.under_way:
                yield ProbeAddress(name, address)


def record_report(fleet: Fleet, report: WorkerReport, now: float) -> Iterator[Action]:
    registry = fleet.observed.registry
    if rival := _rival_of(fleet, report):
        rival.rivals.setdefault(report.name, rival.reports)
    if report.leaving is not None:
        yield from _keep_out(fleet, report, f"has left: {report.leaving}" if report.leaving else "has left")
    elif refusal := _refusal(fleet, report):
        yield from _keep_out(fleet, report, f"was refused: {refusal}")
    elif rival:
        return
    elif report.membership.members and fleet.desired.model.release:
        registry.model_versions = registry.model_versions or tuple(report.membership.models)
        yield from _accept(fleet, report, now)
    else:
        yield from _keep_out(fleet, report, "waits for the model to be fetched")
        for number in report.layout.numbers or ():
            registry.vacancies[number].last_heard = now


def _accept(fleet: Fleet, report: WorkerReport, now: float) -> Iterator[Action]:
    registry, in_use = fleet.observed.registry, fleet.members
    worker = registry.workers.get(report.name)
    if worker is None:
        worker = registry.admit(report, now)
        yield Log(f"{worker.label} joins with {len(report.membership.members)} ranks")
    if worker.report != report or not worker.reports:
        worker.report = report
        worker.probes = {address: worker.probe(address) for address in worker.addresses}
        registry.number_ranks(worker, in_use, first=fleet.node.layout.planned_ranks)
    worker.last_heard = now
    worker.reports += 1
    # Every launcher keeps the newest list, so a head that has restarted gets it back from its workers.
    if report.membership.adapters.changed_ns > fleet.desired.adapters.changed_ns:
        yield SetAdapters(report.membership.adapters)


def _keep_out(fleet: Fleet, report: WorkerReport, reason: str) -> Iterator[Action]:
    registry = fleet.observed.registry
    if report.name in registry.workers:
        yield RemoveWorker(report.name, reason)
    elif not registry.explain_absence(report, reason):
        return
    yield Log(f"{label_of(report)} {reason}")


def _rival_of(fleet: Fleet, report: WorkerReport) -> WorkerNode | None:
    """The worker that still holds the ranks which this new launcher claims."""
    registry = fleet.observed.registry
    return None if report.name in registry.workers else registry.holder_of(report.layout.numbers or ())


def _refusal(fleet: Fleet, report: WorkerReport) -> str | None:
    if refusal := layout_refusal(fleet.node.layout, report.layout):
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
    ours, theirs = fleet.model_folders, report.membership.models
    if report.prepared_version in ours:
        return None  # it has missed a rolling restart, and will catch up
    return model_refusal(fleet.desired.model.names[0], ours, theirs) if ours and theirs else None


def record_probe(fleet: Fleet, name: str, address: str, reachable: bool, now: float) -> Iterator[Action]:
    worker = fleet.observed.registry.workers.get(name)
    if worker and address in worker.probes:
        if not reachable and worker.probes[address].result != "unreachable":
            yield Log(f"a rank of {worker.label} {unreachable_error(address)}")
        worker.probes[address] = AddressProbe("reachable" if reachable else "unreachable", now)


def reply_to(fleet: Fleet, report: WorkerReport) -> HeadReply | Failed:
    """Call it after the report has been recorded."""
    worker = fleet.observed.registry.workers.get(report.name)
    if worker is None:
        refusal = _refusal(fleet, report)
        return Failed(refusal, 2) if refusal else HeadReply()
    groups = set(worker.group_numbers.values())
    busy = [
        m.rank for m in report.membership.members if worker.group_numbers.get(m.group) in fleet.busy_groups
    ]
    others = [member for member in fleet.members if member.group not in groups]
    served_elsewhere = {
        member.announcement.model_version
        for member in others
        if member.announcement
        and member.state == "ready"
        and not (member.experts and missing(member.experts.of, others))
    }
    is_current = fleet.acknowledged and all(probe.result != "unknown" for probe in worker.probes.values())
    return HeadReply(
        GatewayHeartbeat(
            version=report.membership.version if is_current else -1,
            open_requests=len(fleet.busy_groups if fleet.has_last_copies(report.name) else busy),
            busy_ranks=busy,
            models_in_use=sorted(fleet.versions_in_use - served_elsewhere),
        ),
        backup=fleet.backup_for(groups),
        parts=[part for part in (*fleet.own_parts, *fleet.other_parts) if part.group in groups],
        commands={
            remote.id: remote.command
            for operation in fleet.desired.operations.values()
            for remote in operation.remote
            if remote.worker == report.name
        },
        rollouts=fleet.desired.model.outcomes,
        adapters=fleet.desired.adapters,
        view=_view_for(fleet, worker) if report.heartbeat else None,
        expert_members=[
            replace(member, announcement=None, last_error=None)
            for member in fleet.members
            if member.experts and member.id and member.id.node != report.name
        ],
    )


def _view_for(fleet: Fleet, worker: WorkerNode) -> ClusterView | None:
    """None if the worker already has the latest, or if a change has yet to be published."""
    published, name, report = fleet.observed.published, fleet.node.name, worker.report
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
