"""Moves each of this node's groups towards its spec. The phases and their order are in state.py."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.ipc.cluster import GroupPart
from fastdeploy_dp.ipc.control import FINISH_IN_PLACE, Progress
from fastdeploy_dp.launcher.actions import (
    Action,
    AnswerCommand,
    ForgetGroup,
    Log,
    RecordError,
    SetGroupSpec,
    SetGroupStatus,
    StartRanks,
    StopRanks,
)
from fastdeploy_dp.launcher.cluster.group_barrier import Barrier
from fastdeploy_dp.launcher.expert_safety import expert_backup, last_copies
from fastdeploy_dp.launcher.failure import FailureReport
from fastdeploy_dp.launcher.fleet import Fleet, name_ranks
from fastdeploy_dp.launcher.local.restart_policy import PORT_TRIES, backoff, failures_after
from fastdeploy_dp.launcher.state import Crash, GroupStatus, Process, startup_phase
from fastdeploy_dp.procs.logs import log_path


def reconcile_groups(fleet: Fleet, now: float) -> Iterator[Action]:
    # A rank that has loaded its experts gives up its turn, since it may be waiting for the next one's.
    loaded = {
        plan.group
        for plan in fleet.own_plans
        if _answers_calls(fleet.observed.ranks[plan.local_rank].process)
    }
    loading = sum(
        s.phase == "loading" and number not in loaded for number, s in fleet.observed.groups.items()
    )
    for number in fleet.desired.groups:
        may_load = loading < (fleet.cfg.start_concurrency or MAX_RANKS)
        for action in GroupReconciler(fleet, number, now).next_actions(may_load=may_load):
            loading += isinstance(action, StartRanks)
            yield action


def _answers_calls(process: Process | None) -> bool:
    return process is not None and process.expert_endpoint is not None


class GroupReconciler:
    """Decides one step for one group. It changes nothing itself."""

    def __init__(self, fleet: Fleet, number: int, now: float) -> None:
        self._fleet = fleet
        self._number = number
        self._now = now
        self._spec = fleet.desired.groups[number]
        self._status = status = fleet.observed.groups[number]
        self._barrier = status.part and Barrier.of(status.part, fleet.other_parts, fleet.node.layout)

    def next_actions(self, *, may_load: bool) -> Iterator[Action]:
        phase = self._status.phase
        if phase == "waiting":
            return self._wait(may_load)
        if phase == "stopping":
            return self._finish_stopping()
        if self._fleet.is_stopping:
            return self._stop()
        # Before our own ranks are looked at: they may have died only because the other node's did.
        if self._barrier and (part := self._barrier.ended_part):
            return self._follow_other_node(part)
        if crash := self._find_crash():
            return self._crashed(crash)
        if phase in ("loading", "loaded"):
            return self._load()
        return self._serve() if phase == "ready" else self._drain()

    # A method for each phase.

    def _wait(self, may_load: bool) -> Iterator[Action]:
        status, barrier = self._status, self._barrier
        if self._fleet.is_stopping or (self._spec.disabled and not self._spec.remove):
            return
        if self._is_outdated and (
            status.is_being_replaced or self._spec.disabled or self._strands_no_answer()
        ):
            yield from self._adopt_spec()
        elif status.deadline is not None and self._now < status.deadline:
            return
        elif self._survivor():
            yield from self._stop()  # nothing may start on a device that an old process still holds
        elif barrier and not barrier.own.attempt:
            attempt = f"{self._fleet.node.name}/{status.attempts}"
            yield self._update(part=barrier.offer(attempt), attempts=status.attempts + 1)
        elif barrier and not barrier.own.started_with:
            if part := barrier.try_start():
                yield self._update(part=part)
        elif may_load:
            yield StartRanks(self._number)
            yield self._update(phase="loading", deadline=None)

    def _load(self) -> Iterator[Action]:
        barrier = self._barrier
        if self._is_outdated and self._strands_no_answer():
            yield from self._stop(is_being_replaced=True)
        elif self._status.phase == "loading":
            if all(process.signalled for _, process in self._processes()):
                yield self._update(phase="loaded", part=barrier and barrier.finish_loading())
        elif not barrier or barrier.all_loaded:
            yield self._update(phase="ready", ready_at=self._now, start_failure=None, has_failed=False)

    def _serve(self) -> Iterator[Action]:
        if self._is_outdated and may_go_down(self._fleet, self._number):
            yield self._report(f"draining {self._label}")
            yield self._update(phase="draining", deadline=None)

    def _drain(self) -> Iterator[Action]:
        fleet, deadline = self._fleet, self._status.deadline
        if not (self._is_outdated and may_go_down(fleet, self._number)):
            yield self._update(phase="ready")
        elif not self._strands_no_answer():
            return
        elif deadline is None:
            # Some of an external engine's requests cannot move, so they get longer. The API servers
            # move the others.
            grace = fleet.cfg.drain_timeout if self._status.release.asked.is_external else FINISH_IN_PLACE
            yield self._update(deadline=self._now + grace)
        elif self._now >= deadline or (fleet.acknowledged and self._number not in fleet.busy_groups):
            yield from self._stop(is_being_replaced=True)

    def _finish_stopping(self) -> Iterator[Action]:
        if not all(process.gone or process.unkillable for _, process in self._processes()):
            return
        status, cfg = self._status, self._fleet.cfg
        failures, start_failure, own_failure = status.consecutive_failures, status.start_failure, None
        if crash := status.crash:
            report = yield from self._report_crash(crash)
            port_taken = any(
                each.fatal_error and each.fatal_error.port_taken for _, each in self._processes()
            )
            tries_other_ports = port_taken and failures < min(PORT_TRIES, cfg.crash_budget)
            own_failure = report if crash.while_starting and not tries_other_ports else None
        if survivor := self._survivor():
            own_failure = yield from self._report_survivor(*survivor)
            failures = max(failures, cfg.crash_budget)
        is_to_blame = bool(crash or survivor)
        has_failed = status.has_failed or failures >= cfg.crash_budget
        if has_failed and not status.has_failed:
            yield Log(f"{self._label} failed; trying again every {cfg.retry_interval:g} s")
        delay = cfg.retry_interval if failures >= cfg.crash_budget else backoff(failures)
        yield self._update(
            phase="waiting",
            deadline=self._now + delay if is_to_blame else None,
            crash=None,
            consecutive_failures=failures,
            has_failed=has_failed,
            start_failure=own_failure or start_failure,
            part=self._barrier and self._barrier.end(own_failure.summary if own_failure else None),
        )

    # Steps between phases.

    def _adopt_spec(self) -> Iterator[Action]:
        if self._spec.remove:
            yield ForgetGroup(self._number)
            return
        yield self._report(f"starting {self._label}")
        if plans := self._spec.next_plans:
            yield SetGroupSpec(self._number, replace(self._spec, plans=plans, next_plans=None))
        fresh = GroupStatus(
            self._spec.generation,
            self._spec.wanted_release,
            attempts=self._status.attempts,
            has_stopped=True,
            part=self._barrier.end(None) if self._barrier else None,
        )
        yield SetGroupStatus(self._number, fresh)

    def _stop(self, **changes: Any) -> Iterator[Action]:
        yield self._update(phase="stopping", has_stopped=True, **changes)
        yield StopRanks(self._number)

    def _follow_other_node(self, part: GroupPart) -> Iterator[Action]:
        """The node at fault counts the failures and backs off. This one only waits for it."""
        failure = FailureReport(f"node {part.node_rank}: {part.failure}") if part.failure else None
        yield Log(f"restarting {self._label} with the rest of the group, on node {part.node_rank}")
        yield from self._stop(start_failure=failure or self._status.start_failure)

    def _find_crash(self) -> Crash | None:
        status, cfg, now = self._status, self._fleet.cfg, self._now
        stall_timeout = status.release.rank_cfg.stall_timeout  # the one that paces its heartbeats
        starting = status.phase in ("loading", "loaded")
        processes = self._processes()
        for plan, process in processes:
            if process.exit:
                when = f" while {startup_phase(status, process)}" if starting else ""
                return Crash(plan.local_rank, process.exit + when, starting)
        for plan, process in processes:
            # A rank that waits for other ranks' experts sends heartbeats, and has a deadline of its own.
            has_heartbeat = not starting or _answers_calls(process)
            if has_heartbeat and now - max(process.last_heard, status.ready_at) > stall_timeout:
                cause = f"made no progress for {stall_timeout:g} s (--stall-timeout)"
                return Crash(plan.local_rank, cause, starting)
            if not (process.signalled or has_heartbeat) and now - process.started_at > cfg.startup_timeout:
                log = log_path(Path(cfg.log_dir or ""), f"rank {plan.rank}")
                remedy = f"raise --startup-timeout if {log} shows progress"
                cause = f"was still {process.phase} after {cfg.startup_timeout:g} s; {remedy}"
                return Crash(plan.local_rank, cause, starting)
        return None

    def _crashed(self, crash: Crash) -> Iterator[Action]:
        """The crash is published at once, so that API servers move its requests while it is cleaned up."""
        _, process = self._rank_in(crash.slot)
        failures = failures_after(
            self._status.consecutive_failures,
            uptime=None if crash.while_starting else self._now - self._status.ready_at,
            has_served=process.rank_heartbeat.has_served,
            killed=process.killed,
        )
        yield RecordError(crash.slot, crash.cause, is_new_crash=True)
        yield from self._stop(crash=crash, consecutive_failures=failures)

    def _report_crash(self, crash: Crash) -> Generator[Action, None, FailureReport]:
        """Only now that the process is gone has all its output been read, its own error included."""
        plan, process = self._rank_in(crash.slot)
        fatal = process.fatal_error
        error = f"{crash.cause}: {fatal.message}" if fatal else crash.cause
        yield RecordError(crash.slot, error)
        yield Log(f"rank {plan.rank} {error}")
        return FailureReport(
            f"rank {plan.rank} {error}", f"\n{process.log_tail}", fatal.exit_code if fatal else 1
        )

    def _report_survivor(self, plan: RankPlan, process: Process) -> Generator[Action, None, FailureReport]:
        devices = ",".join(plan.devices)
        error = (
            f"has a process (pid {process.pid} or its child) that survives SIGKILL; reset device {devices}"
        )
        yield RecordError(plan.local_rank, error)
        yield Log(f"rank {plan.rank} {error}")
        return FailureReport(f"rank {plan.rank} {error}")

    # Questions.

    @property
    def _is_outdated(self) -> bool:
        return self._spec.remove or self._spec.generation != self._status.generation

    def _strands_no_answer(self) -> bool:
        """An answer cannot move to another model, so a model's last group stays until its answers end.

        They will end: no new one begins, each has a token limit, and a frozen rank is replaced.
        """
        fleet, version = self._fleet, self._status.release.version
        model, successor = fleet.desired.models[self._spec.model], None
        if not model.is_leaving:
            successor = model.release if self._spec.remove else self._spec.wanted_release
        if self._status.start_failure or (successor and successor.version == version):
            return True
        others = (m.announcement for m in fleet.members if m.state == "ready" and m.group != self._number)
        is_served_elsewhere = any(each and each.model_version == version for each in others)
        if successor and is_served_elsewhere and not last_copies(fleet, [self._number]):
            return True
        return fleet.acknowledged and version not in fleet.versions_in_use

    def _processes(self) -> list[tuple[RankPlan, Process]]:
        ranks = self._fleet.observed.ranks
        return [(plan, process) for plan in self._spec.plans if (process := ranks[plan.local_rank].process)]

    def _rank_in(self, slot: int) -> tuple[RankPlan, Process]:
        return next(pair for pair in self._processes() if pair[0].local_rank == slot)

    def _survivor(self) -> tuple[RankPlan, Process] | None:
        return next((pair for pair in self._processes() if not pair[1].gone), None)

    @property
    def _label(self) -> str:
        return name_ranks(plan.rank for plan in self._spec.plans)

    def _update(self, **changes: Any) -> Action:
        return SetGroupStatus(self._number, replace(self._status, **changes))

    def _report(self, text: str) -> Action:
        operation = self._fleet.operation
        return AnswerCommand(operation.id, Progress(text)) if operation else Log(text)


def may_go_down(fleet: Fleet, group: int) -> bool:
    """Only a forced restart takes down the last group that serves, or an expert's last copy."""
    is_serving = any(member.announcement for member in fleet.members_of(group))
    has_backup = not is_serving or fleet.backup_for([group]) == "ready"
    return fleet.desired.groups[group].force or (has_backup and expert_backup(fleet, group) == "ready")
