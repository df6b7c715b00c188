"""Moves each of this node's groups towards its spec. The phases and their order are in state.py."""

import dataclasses
import signal
from pathlib import Path
from typing import Any

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.ipc.cluster import GroupPart, GroupPhase
from fastdeploy_dp.ipc.control import FINISH_IN_PLACE, Failed, can_answer
from fastdeploy_dp.ipc.weights import Weights
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.events import StartRanks
from fastdeploy_dp.launcher.group_barrier import Barrier
from fastdeploy_dp.launcher.parent_link import ProcessKey, Signal, Stop
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import NEXT_PHASES, Crash, Group, Process
from fastdeploy_dp.launcher.turns import name_ranks
from fastdeploy_dp.procs.logs import log_path

KV_MOVE_SECONDS = 10.0
HEALTHY_UPTIME = 10.0
PORT_TRIES = 3  # starts, each with other ports, before a taken port counts as a failed start
COVER_PATIENCE = 5.0  # for a group whose cover is not on its way. It outlasts a late report from a node


def failures_after(failures: int, *, uptime: float | None, has_served: bool, killed: bool) -> int:
    """The number of consecutive failures once a process has died. `uptime` is None if it was never ready.

    The count returns to zero if the process had answered a request or stayed up for 10 s. It also does if a
    ready process got SIGKILL, which comes from outside and says nothing about its ability to run.
    """
    counts = uptime is None or (uptime < HEALTHY_UPTIME and not has_served and not killed)
    return failures + 1 if counts else 0


def backoff(failures: int) -> float:
    """Seconds to wait: none at first, then 0.5, doubling up to 10."""
    return min(0.25 * 2.0 ** min(failures, 8), 10.0) if failures else 0.0


def watch(c: Context) -> None:
    """Follows what the processes do by themselves: they load, crash, freeze and end."""
    for group in c.state.groups.values():
        _GroupReconciler(c, group).watch()


def converge(c: Context) -> None:
    """Starts the groups that should run, and drains those whose turn it is."""
    groups = [_GroupReconciler(c, group) for group in c.state.groups.values()]
    loading = sum(group.uses_start_slot for group in groups)
    for group in () if c.state.is_stopping else groups:
        if group.converge(may_load=loading < (c.state.cfg.start_concurrency or MAX_RANKS)):
            loading += 1


def time_missing_cover(c: Context) -> None:
    """A group that has waited too long for cover counts as stuck, which commands and rollouts act on."""
    state, uncovered = c.state, c.fleet.turns.uncovered
    since = state.uncovered_since = {number: state.uncovered_since.get(number, c.now) for number in uncovered}
    stuck = {
        number: lack.reason
        for number, lack in uncovered.items()
        if c.now - since[number] > (state.cfg.startup_timeout if lack.may_come else COVER_PATIENCE)
    }
    c.update(state, stuck=state.head_reply.stuck if state.head_reply else stuck)


class _GroupReconciler:
    """Each public method takes one group at most one step further."""

    def __init__(self, c: Context, group: Group) -> None:
        self._c = c
        self._group = group
        self._model = c.state.models[group.model]
        self._spec = self._model.rollout.of(group.number)  # of the release that it should run
        self._barrier = group.part and Barrier.of(group.part, c.fleet.other_parts, c.state.node.layout)

    # What happens to it.

    def watch(self) -> None:
        group, barrier = self._group, self._barrier
        if group.release != self._spec.id and self._may_adopt_weights():
            self._adopt_weights()
        elif group.phase == "waiting":
            return
        elif group.phase == "stopping":
            self._finish_stopping()
        elif self._c.state.is_stopping:
            self._stop()
        # Before our own ranks are looked at: they may have died only because the other node's did.
        elif barrier and (part := barrier.ended_part):
            self._follow_other_node(part)
        elif crash := self._find_crash():
            self._crashed(crash)
        elif self._maps_ended_rank():
            self._c.log(
                f"restarting {self._label}, which may hold the GPU memory of a decode rank that has ended"
            )
            self._stop()
        elif group.phase == "loading" and all(process.signalled for _, process in self._processes()):
            self._enter("loaded", part=barrier and barrier.finish_loading())
        elif group.phase == "loaded" and (not barrier or barrier.all_loaded):
            self._enter("ready", ready_at=self._c.now, start_failure=None, has_failed=False)
        elif group.spec.faults:
            self._inject_faults()

    def _may_adopt_weights(self) -> bool:
        """Not while answers need a canary's after its rollback, so that a crashed rank restarts with them."""
        c, model, release = self._c, self._model, self._c.state.release_of(self._group)
        if not self._wanted.replaces_in_place(release):
            return False
        is_withdrawn = all(spec.id != self._group.release for spec in model.rollout.releases)
        may_be_needed = not c.fleet.acknowledged or release.weights.id in c.fleet.versions_in_use
        return not (is_withdrawn and may_be_needed) or bool(self._group.start_failure)

    def _adopt_weights(self) -> None:
        """Its processes go on. loading.py sees that they lack the weights of their release."""
        if self._group.phase == "waiting":
            self._adopt_spec()
        else:
            self._note_update()
            self._c.update(self._group, release=self._spec.id)

    def _follow_other_node(self, part: GroupPart) -> None:
        """The node at fault counts the failures and backs off. This one only waits for it."""
        failure = Failed(f"node {part.node_rank}: {part.failure}") if part.failure else None
        self._c.log(f"restarting {self._label} with the rest of the group, on node {part.node_rank}")
        self._stop(start_failure=failure or self._group.start_failure)

    def _maps_ended_rank(self) -> bool:
        """Notes the decode ranks whose memory it may map, and returns whether one of those has ended.

        FastDeploy's prefill side opens a decode GPU's KV buffers once, and keeps them under that GPU's
        number. It would go on writing to the dead process's, and the next would decode from unfilled blocks.
        """
        c, group = self._c, self._group
        if not (any(plan.role == "prefill" for plan in group.plans) and self._model.maps_decode_memory):
            return False
        here = c.state.node.host.name, group.model, "decode"
        decode = (m for m in c.fleet.everyone if (m.host, m.model, m.role) == here)
        serving = frozenset(member.id for member in decode if member.id and member.announcement)
        for _, process in self._processes():
            if process.mapped - serving:
                return True
            if process.announcement:
                c.update(process, mapped=serving)
        return False

    def _find_crash(self) -> Crash | None:
        group, cfg, now = self._group, self._c.state.cfg, self._c.now
        stall_timeout = self._c.state.release_of(group).rank_cfg.stall_timeout  # it paces the heartbeats
        starting = group.phase in ("loading", "loaded")
        processes = self._processes()
        for plan, process in processes:
            if process.exit:
                when = f" while {group.startup_phase(process)}" if starting else ""
                return Crash(plan.local_rank, process.exit + when, starting)
        for plan, process in processes:
            # A rank that waits for other ranks' experts sends heartbeats, and has a deadline of its own.
            has_heartbeat = not starting or process.expert_endpoint is not None
            if has_heartbeat and now - max(process.last_heard, group.ready_at) > stall_timeout:
                cause = f"made no progress for {stall_timeout:g} s (--stall-timeout)"
                return Crash(plan.local_rank, cause, starting)
            if not (process.signalled or has_heartbeat) and now - process.started_at > cfg.startup_timeout:
                log = log_path(Path(cfg.log_dir or ""), f"rank {plan.rank}")
                remedy = f"raise --startup-timeout if {log} shows progress"
                cause = f"was still {process.phase} after {cfg.startup_timeout:g} s; {remedy}"
                return Crash(plan.local_rank, cause, starting)
            if process.loading and now - process.loading_since > cfg.startup_timeout:
                cause = f"was still loading weights after {cfg.startup_timeout:g} s (--startup-timeout)"
                return Crash(plan.local_rank, cause, starting)
        # While an update may yet be rolled back, the rank's earlier weights may be of use.
        for plan, error in () if self._model.rollout.previous else self._c.state.load_failures(group):
            return Crash(plan.local_rank, error, starting)
        return None

    def _crashed(self, crash: Crash) -> None:
        """The crash is published at once, so that API servers move its requests while it is cleaned up."""
        slot, (_, process) = self._c.state.slots[crash.slot], self._rank_in(crash.slot)
        failures = failures_after(
            self._group.consecutive_failures,
            uptime=None if crash.while_starting else self._c.now - self._group.ready_at,
            has_served=process.rank_heartbeat.has_served,
            killed=process.killed,
        )
        self._c.update(
            slot, last_error=crash.cause, crashes=slot.crashes + 1, killed_from_outside=process.killed
        )
        self._stop(crash=crash, consecutive_failures=failures)

    def _finish_stopping(self) -> None:
        processes = [process for _, process in self._processes()]
        if not all(process.gone or process.unkillable for process in processes):
            return
        group, cfg = self._group, self._c.state.cfg
        failures, start_failure = group.consecutive_failures, None
        if crash := group.crash:
            # Only now that the process is gone has all its output been read, its own error included.
            plan, process = self._rank_in(crash.slot)
            fatal = process.fatal_error
            error = self._blame(plan, f"{crash.cause}: {fatal.message}" if fatal else crash.cause)
            port_taken = any(each.fatal_error and each.fatal_error.port_taken for each in processes)
            if crash.while_starting and not (port_taken and failures < min(PORT_TRIES, cfg.crash_budget)):
                start_failure = Failed(f"{error}\n{process.log_tail}", fatal.exit_code if fatal else 1)
        if survivor := self._survivor():
            plan, process = survivor
            error = f"has a process (pid {process.pid} or its child) that survives SIGKILL"
            start_failure = Failed(self._blame(plan, f"{error}; reset device {','.join(plan.devices)}"))
            failures = max(failures, cfg.crash_budget)
        is_over_budget = failures >= cfg.crash_budget
        if is_over_budget and not group.has_failed:
            self._c.log(f"{self._label} failed; trying again every {cfg.retry_interval:g} s")
        delay = cfg.retry_interval if is_over_budget else backoff(failures)
        self._enter(
            "waiting",
            deadline=self._c.now + delay if crash or survivor else None,
            crash=None,
            consecutive_failures=failures,
            has_failed=group.has_failed or is_over_budget,
            start_failure=start_failure or group.start_failure,
            part=self._barrier and self._barrier.end(start_failure.summary if start_failure else None),
        )

    def _blame(self, plan: RankPlan, error: str) -> str:
        self._c.update(self._c.state.slots[plan.local_rank], last_error=error)
        self._c.log(f"rank {plan.rank} {error}")
        return f"rank {plan.rank} {error}"

    def _inject_faults(self) -> None:
        for plan, process in self._processes():
            incarnation, how = self._group.spec.faults.get(plan.local_rank, (None, None))
            if incarnation == self._c.state.slots[plan.local_rank].incarnation and how != process.fault:
                self._c.update(process, fault=how)
                number = signal.SIGKILL if how == "kill" else signal.SIGSTOP
                self._c.do(Signal(ProcessKey("rank", plan.local_rank), number))

    # What we do to it.

    def converge(self, *, may_load: bool) -> bool:
        """Returns whether it has begun to load."""
        c, group = self._c, self._group
        if group.spec.roles and group.generation == group.spec.generation:  # a change that needs no restart
            c.update(group, plans=self._wanted_plans())
        if group.phase == "waiting":
            return self._wait(may_load)
        has_turn = c.state.pending(group) and group.number in c.fleet.turns.may_stop
        if group.phase == "draining":
            self._drain() if has_turn else self._enter("ready")
        elif has_turn and group.phase == "ready":
            c.report(f"draining {self._label}")
            self._enter("draining", deadline=None)
        elif has_turn and group.phase != "stopping" and self._cuts_no_answer():
            self._stop(drained_for=self._wanted.weights.id)
        return False

    def _drain(self) -> None:
        c, group = self._c, self._group
        if not self._cuts_no_answer():
            return
        if group.deadline is None:
            # Some of an external engine's requests cannot move, so they get longer. The API servers
            # move the others, and between nodes their KV too.
            has_time = self._model.cfg.is_external or group.spec.idle
            grace = c.state.cfg.drain_timeout if has_time else FINISH_IN_PLACE
            grace += KV_MOVE_SECONDS if c.state.cfg.head and not has_time else 0
            c.update(group, deadline=c.now + grace * (not self._model.is_leaving))
        elif self._is_overdue or (c.fleet.acknowledged and group.number not in c.fleet.busy_groups):
            self._stop(drained_for=self._wanted.weights.id)

    def _wait(self, may_load: bool) -> bool:
        c, group, barrier, model = self._c, self._group, self._barrier, self._model
        pending = c.state.pending(group)
        may_leave = group.spec.is_off or group.start_failure or group.number in c.fleet.turns.may_stop
        if pending == "remove" and not (may_leave or group.drained_for):
            pending = None  # it has crashed, but a rollout needs it as cover
        if group.spec.disabled and pending != "remove":
            self._adopt_spec()
        elif group.spec.idle and pending != "remove":
            is_current = (group.release, group.generation) == (self._spec.id, group.spec.generation)
            if not is_current and self._cuts_no_answer():
                self._adopt_spec()
        elif group.spec.idle and not model.is_leaving:
            self._forget()  # it is surplus, so it would not be started for any request
        elif pending and (
            group.drained_for == self._wanted.weights.id or group.spec.disabled or self._cuts_no_answer()
        ):
            if pending == "remove":
                self._forget()
            else:
                c.report(f"starting {self._label}")
                self._adopt_spec()
        elif (
            (group.deadline is not None and c.now < group.deadline)
            or self._spec.id not in model.releases
            or group.lacks_devices
            or (pending and group.plans[0].is_elastic and not c.fleet.acknowledged)  # it may yet be updated
            or not c.state.has_numbers(group)
        ):
            pass
        elif c.state.borrowers(group):
            pass  # the autoscaler has them go idle
        elif not c.state.release_of(group).has_caches_for(group.plans):  # models.py sizes them
            c.update(group, start_failure=model.build_failures.get(group.release))
        elif self._survivor():
            self._stop()  # nothing may start on a device that an old process still holds
        elif barrier and not barrier.own.attempt:
            part = barrier.offer(
                f"{c.state.node.name}/{group.attempts}", c.state.release_of(group).weights.id
            )
            c.update(group, part=part, attempts=group.attempts + 1)
        elif barrier and not barrier.own.started_with:
            c.update(group, part=barrier.try_start() or barrier.own)
        elif may_load:
            self._start()
            return True
        return False

    def _adopt_spec(self) -> None:
        """The new spec gets a fresh start, without the failures of the old one."""
        group, model = self._group, self._model
        self._note_update()
        self._c.update(
            group,
            plans=self._wanted_plans(),
            release=self._spec.id if self._spec.id in model.releases else group.release,
            generation=group.spec.generation,
            deadline=None,
            consecutive_failures=0,
            has_failed=False,
            start_failure=None,
            part=self._barrier and self._barrier.end(None),
        )

    def _note_update(self) -> None:
        """A rollout answers for the groups that it finds in working order, and not for one on a bad GPU."""
        group, rollout = self._group, self._model.rollout
        has_started = self._c.state.slots[group.plans[0].local_rank].starts and not group.start_failure
        if rollout.latest and group.release != self._spec.id and has_started and not group.spec.is_off:
            self._c.update(group, updated_by=rollout.latest.id)

    def _forget(self) -> None:
        """From the last rank down, since a model's ranks take their devices in order."""
        if self._c.state.plans_of(self._model.key)[-1] in self._group.plans:
            del self._c.state.groups[self._group.number]
            self._c.changed()

    def _start(self) -> None:
        c, group = self._c, self._group
        slots, release = [c.state.slots[plan.local_rank] for plan in group.plans], c.state.release_of(group)
        for slot in slots:
            if slot.process:
                slot.earlier_prefill_tokens += slot.process.rank_heartbeat.load.prefill_tokens
            slot.process = Process(c.now, c.now, c.state.version)
            slot.process.weights = release.weights if release.weights_at_start else Weights()
            slot.incarnation += 1
            slot.starts += 1
        c.do(StartRanks(group.plans, release, [slot.incarnation for slot in slots]))
        self._enter("loading", deadline=None, drained_for=None)

    def _stop(self, **changes: Any) -> None:
        self._note_update()
        self._enter("stopping", has_stopped=True, **changes)
        for plan, process in self._processes():
            if not process.gone:
                process.unkillable = False  # until this attempt shows otherwise
                self._c.do(Stop(ProcessKey("rank", plan.local_rank)))

    def _enter(self, phase: GroupPhase, **changes: Any) -> None:
        if phase not in NEXT_PHASES[self._group.phase]:
            raise RuntimeError(f"{self._label} cannot go from {self._group.phase} to {phase}")
        self._c.update(self._group, phase=phase, **changes)

    # Questions.

    @property
    def uses_start_slot(self) -> bool:
        """A rank that has loaded its experts gives up its slot, since it may need the next one's."""
        return self._group.phase == "loading" and not any(p.expert_endpoint for _, p in self._processes())

    @property
    def _is_overdue(self) -> bool:
        """No operator waits for a rank that only goes idle, so that one cuts no stream."""
        group = self._group
        can_wait = (
            self._model.cfg.is_external
            and self._c.state.pending(group) == "disable"
            and not group.spec.disabled
        )
        return group.deadline is not None and self._c.now >= group.deadline and not can_wait

    @property
    def _wanted(self) -> Release:
        """Until that is built, the one that it runs."""
        return self._model.releases.get(self._spec.id) or self._c.state.release_of(self._group)

    def _cuts_no_answer(self) -> bool:
        """An answer cannot move to other weights, so their last group stays until its answers end.

        They will end: no new one begins, each has a token limit, and a frozen rank is replaced. Those of a
        model that is being removed have --drain-timeout.
        """
        c, group, model = self._c, self._group, self._model
        fleet, release = c.fleet, c.state.release_of(group)
        version, weights = release.version, model.weights_for(release).id
        plan = group.plans[0]
        slot = c.state.slots[plan.local_rank]
        cannot_start = group.start_failure and (group.has_failed or not slot.killed_from_outside)
        if cannot_start or not (slot.starts or plan.is_elastic):
            return True
        if model.leaving_since is not None:
            is_overdue = c.now - model.leaving_since > c.state.cfg.drain_timeout
            return is_overdue or (fleet.acknowledged and version not in fleet.versions_in_use)
        successor, is_leaving = self._wanted, group.spec.disabled or c.state.pending(group) == "remove"
        if successor.weights.id == release.weights.id and is_leaving:
            # A rollout may yet end either way, and then perhaps no other group has these weights.
            ends = (
                model.releases.get(spec.id, release) for spec in (model.rollout.stable, model.rollout.release)
            )
            successor = next((each for each in ends if each.weights.id != release.weights.id), release)
        wanted = successor.weights.id
        # The parts of a group must agree, so it follows one that has gone ahead.
        if wanted == release.weights.id or (self._barrier and self._barrier.has_offer_for(wanted)):
            return True
        if (pushed := model.training.pushed) and pushed.id == weights:
            running = {member.id for member in fleet.everyone if member.announcement}
            if not (pushed.is_whole and running & set(pushed.holders)):
                return True  # no rank can get them any more
        ready = (m for m in (*fleet.members, *c.state.cover_elsewhere) if m.state == "ready")
        is_served = can_answer(m for m in ready if m.weights.id == weights)
        has_slept = plan.is_elastic and (group.spec.idle or not group.has_stopped)
        if (group.phase == "draining" or has_slept) and is_served and not fleet.last_copies([group.number]):
            return True  # one that has crashed cannot rely on that, since the others may have crashed with it
        # A request that has not begun needs only some weights of its model version.
        needed = weights if successor.version == version else version
        is_unused = fleet.acknowledged and needed not in fleet.versions_in_use
        return is_unused or self._has_lost_experts() or self._has_lost_partners(weights)

    def _has_lost_partners(self, weights: str) -> bool:
        """Whether it is half of a prefill/decode pair, and no whole pair with those weights is left."""
        plan = self._group.plans[0]
        process = self._c.state.slots[plan.local_rank].process
        if (
            plan.role == "mixed"
            or not (process and process.announcement)
            or process.announcement.pairing != "together"
        ):
            return False
        fellows = (m for m in self._c.fleet.everyone if m.weights.id == weights and m.state != "disabled")
        return {member.role for member in fellows} in (set(), {"prefill"}, {"decode"})

    def _has_lost_experts(self) -> bool:
        """Whether some expert of its release is on no rank any more, not even on one that is restarting."""
        experts = self._c.state.release_of(self._group).experts
        shares = (m.experts for m in self._c.fleet.everyone if m.experts and m.experts.of == experts)
        return experts is not None and len({each for share in shares for each in share.ids}) < experts.total

    def _wanted_plans(self) -> tuple[RankPlan, ...]:
        roles = self._group.spec.roles
        return tuple(
            dataclasses.replace(plan, role=roles[plan.local_rank]) if plan.local_rank in roles else plan
            for plan in self._group.plans
        )

    def _processes(self) -> list[tuple[RankPlan, Process]]:
        slots = self._c.state.slots
        return [(plan, process) for plan in self._group.plans if (process := slots[plan.local_rank].process)]

    def _rank_in(self, slot: int) -> tuple[RankPlan, Process]:
        return next(pair for pair in self._processes() if pair[0].local_rank == slot)

    def _survivor(self) -> tuple[RankPlan, Process] | None:
        return next((pair for pair in self._processes() if not pair[1].gone), None)

    @property
    def _label(self) -> str:
        return name_ranks(plan.rank for plan in self._group.plans)
