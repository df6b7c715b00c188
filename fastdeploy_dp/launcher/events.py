"""What can happen to a launcher, and how each event is recorded in the observed state."""

from collections.abc import Iterator

from msgspec import Struct

from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport
from fastdeploy_dp.ipc.experts import ExpertEndpoint
from fastdeploy_dp.ipc.messages import Adapters
from fastdeploy_dp.launcher.actions import Action, SetAdapters, SetStop
from fastdeploy_dp.launcher.admin.commands import accept_command
from fastdeploy_dp.launcher.admin.operation import Reading
from fastdeploy_dp.launcher.cluster import head, worker
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import Process, ProcessKey


class LauncherEvent(Struct, frozen=True):
    pass


class ProcessEvent(LauncherEvent, frozen=True):
    key: ProcessKey


class ProcessSpawned(ProcessEvent, frozen=True):
    pid: int
    version: str | None = None


class ProcessSent(ProcessEvent, frozen=True):
    message: control.FromChild


class RankSignalled(ProcessEvent, frozen=True):
    """It has set its slot in the readiness array."""


class ProcessExited(ProcessEvent, frozen=True):
    how: str
    killed: bool


class ProcessGone(ProcessEvent, frozen=True):
    """All its descendants have ended too."""

    log_tail: str


class ProcessUnkillable(ProcessEvent, frozen=True):
    pass


class FetchProgressed(LauncherEvent, frozen=True):
    build_id: str
    text: str


class ReleaseBuilt(LauncherEvent, frozen=True):
    build_id: str
    result: Release | control.Failed


class StopSignalled(LauncherEvent, frozen=True):
    urgent: bool


class CommandReceived(LauncherEvent, frozen=True):
    command_id: str
    command: control.Command
    reading: Reading | control.Failed | None = None  # of the files, for a command that needs one


class HandOverEnded(LauncherEvent, frozen=True):
    result: control.Done | control.Failed


class AdapterRequested(LauncherEvent, frozen=True):
    change: control.SetAdapter
    wall_clock_ns: int


class WorkerReported(LauncherEvent, frozen=True):
    report: WorkerReport


class AddressProbed(LauncherEvent, frozen=True):
    worker: str
    address: str
    reachable: bool


class HeadReplied(LauncherEvent, frozen=True):
    reply: HeadReply | control.Failed


def is_routine(fleet: Fleet, event: LauncherEvent) -> bool:
    """Whether the event only shows that its sender is alive. Nothing needs to be reconciled for it."""
    if isinstance(event, ProcessSent):
        process = fleet.observed.process(event.key)
        if isinstance(event.message, control.RankHeartbeat):
            new, old = event.message, process.rank_heartbeat
            return (new.is_paused, new.lacking) == (old.is_paused, old.lacking)
        return event.message == process.gateway_heartbeat
    if isinstance(event, WorkerReported):
        known = fleet.observed.registry.workers.get(event.report.name)
        return known is not None and known.report == event.report
    return False


def record(fleet: Fleet, event: LauncherEvent, now: float) -> Iterator[Action]:
    """Writes the event into the observed state, and yields the edits and log lines that it calls for."""
    observed = fleet.observed
    match event:
        case ProcessEvent():
            _record_process_event(observed.process(event.key), event, now)
        case FetchProgressed() if event.build_id in observed.builds:
            observed.fetch_progress[event.build_id] = event.text
        case ReleaseBuilt():
            observed.fetch_progress.pop(event.build_id, None)
            if event.build_id in observed.builds:
                observed.builds[event.build_id] = event.result
        case HandOverEnded():
            observed.hand_over = event.result
        case StopSignalled():
            yield SetStop("now" if event.urgent or fleet.desired.stop else "drain")
        case CommandReceived():
            yield from accept_command(fleet, event.command_id, event.command, event.reading)
        case AdapterRequested():
            yield SetAdapters(_with_change(fleet.desired.adapters, event))
        case WorkerReported():
            yield from head.record_report(fleet, event.report, now)
        case AddressProbed():
            yield from head.record_probe(fleet, event.worker, event.address, event.reachable, now)
        case HeadReplied():
            yield from worker.record_reply(fleet, event.reply, now)


def _record_process_event(process: Process, event: ProcessEvent, now: float) -> None:
    match event:
        case ProcessSent():
            process.last_heard = now
            _record_message(process, event.message)
        case ProcessSpawned():
            process.pid, process.version = event.pid, event.version
        case RankSignalled():
            process.signalled = True
        case ProcessExited():
            process.exit, process.killed = event.how, process.killed or event.killed
        case ProcessGone():
            process.gone, process.log_tail = True, event.log_tail
        case ProcessUnkillable():
            process.unkillable = True


def _record_message(process: Process, message: control.FromChild) -> None:
    match message:
        case control.RankHeartbeat():
            process.rank_heartbeat = message
        case control.GatewayHeartbeat():
            process.gateway_heartbeat = message
        case control.StartupPhase():
            process.phase = message.text
        case ExpertEndpoint():
            process.expert_endpoint = message
        case control.Announcement():
            process.announcement = message
        case control.Failed():
            process.fatal_error = message
            process.killed |= message.engine_killed


def _with_change(adapters: Adapters, event: AdapterRequested) -> Adapters:
    calls = {**adapters.calls, event.change.name: event.change.call}
    changed_ns = max(
        event.wall_clock_ns, adapters.changed_ns + 1
    )  # an earlier head's clock may have been ahead
    return Adapters(changed_ns, {name: call for name, call in calls.items() if call})
