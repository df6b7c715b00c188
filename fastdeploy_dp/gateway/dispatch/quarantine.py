"""Finds a request that crashes every rank it reaches, without blaming or holding up the others.

1. A job that was on two crashed ranks, and got no further in between, is a suspect. It waits.
2. Once no rank has crashed for a moment, one suspect in the whole deployment gets a trial. Its rank must
   first answer a probe, and gets no other new job meanwhile.
3. If the job gets further, it is cleared. If the rank crashes, the job is given up and the rest are cleared.

The third crash is no proof if something else could explain it. The job then gets up to two more trials.
"""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from fastdeploy_dp.gateway.dispatch.job import CrashHistory, Job
from fastdeploy_dp.gateway.dispatch.probes import ProbeResult
from fastdeploy_dp.gateway.dispatch.rank_link import RankLink
from fastdeploy_dp.ipc.counters import Column

if TYPE_CHECKING:
    from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher

SUSPECT_AFTER_CRASHES = 2
# How much it counts if a rank was killed from outside or its connection broke. It is not zero, because a
# program such as earlyoom may kill a rank for what a request does.
OUTSIDE_WEIGHT = 0.25
# A request that kills ranks does so at about the same token each time. So a job that has got this many tokens
# further was only a bystander.
CLEARED_AFTER_TOKENS = 8
MAX_TRIALS = 3
QUIET_SECONDS = 1.0  # before a trial; ranks that die together are noticed one by one
# Trials run one at a time. So if they keep passing for this long while a crowd of suspects waits, the crashes
# probably had another cause. The crowd then goes on as usual, but only once.
PATIENCE_SECONDS, CROWD = 2.0, 8


def is_suspect(job: Job) -> bool:
    history = job.crashes
    return history is not None and history.weight >= SUSPECT_AFTER_CRASHES and not _has_got_further(job)


def _has_got_further(job: Job) -> bool:
    return job.crashes is None or job.output_tokens >= job.crashes.tokens + CLEARED_AFTER_TOKENS


class _Crash(NamedTuple):
    time: float
    histories: list[CrashHistory]  # of the jobs that were on the rank


@dataclass(eq=False)
class _Trial:
    job: Job
    link: RankLink
    attempts_before: float | None = None  # the rank's count when the job started; None during the probe


class Quarantine:
    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self._counters = dispatcher.counters
        self._suspects: dict[Job, None] = {}  # that wait for a trial
        self._trial: _Trial | None = None
        self._crashes: deque[_Crash] = deque(maxlen=16)
        self._passing_since: float | None = None  # since the latest crash

    def admits(self, job: Job) -> bool:
        """Whether a job may start now. If not, ask again later."""
        if not is_suspect(job):
            return True
        if (trial := self._trial) and trial.job is job:
            return trial.attempts_before is not None
        self._suspects[job] = None
        return False

    def trial_link(self, job: Job) -> RankLink | None:
        return self._trial.link if self._trial and self._trial.job is job else None

    def on_progress(self, job: Job) -> None:
        if not is_suspect(job):
            self.on_attempt_ended(job)

    def on_attempt_ended(self, job: Job) -> None:
        self._suspects.pop(job, None)
        if self.trial_link(job):
            self._end_trial()
            self._passing_since = self._passing_since or self._dispatcher.clock()
            self.tick()

    def on_new_rank(self) -> None:
        """It is idle, so it answers a probe sooner than a rank with a long queue."""
        if self._trial and self._trial.attempts_before is None:
            self._end_trial()

    def on_rank_lost(self, link: RankLink, weight: float) -> Job | None:
        """Call this before its jobs are moved. Returns the job that is shown to be the cause, if any."""
        now, trial = self._dispatcher.clock(), self._trial
        jobs = [job.principal for job in link.jobs.values()]
        if weight:
            for position, job in enumerate(jobs):
                self._note_crash(job, weight, now, min(position + 0.5, len(jobs) - 1 - position))
            self._crashes.append(_Crash(now, [job.crashes for job in jobs if job.crashes]))
            self._passing_since = None
        if not trial or not (trial.link is link or trial.job in jobs):
            return None
        is_culprit = bool(weight) and trial.job in jobs and self._judge(trial, weight)
        self._end_trial()
        if not is_culprit:
            return None
        for job in self._suspects:
            job.crashes = None
        self._suspects.clear()
        return trial.job

    def _note_crash(self, job: Job, weight: float, now: float, place_in_line: float) -> None:
        if job.crashes is None or _has_got_further(job):
            if job.crashes:
                job.crashes.weight = 0  # so that it no longer explains the earlier crashes
            job.crashes = CrashHistory(now, place_in_line)
        job.crashes.weight += weight
        job.crashes.count += 1
        job.crashes.tokens = job.output_tokens

    def _judge(self, trial: _Trial, weight: float) -> bool:
        history = trial.job.crashes
        assert history
        if not is_suspect(trial.job):
            return False
        history.failed_trials += 1
        was_alone = self._counters.total(trial.link.rank, Column.ATTEMPTS) - 1 == trial.attempts_before
        # A crash at which no suspect was present shows that something else is killing ranks.
        recent = (crash for crash in self._crashes if crash.time >= history.since - QUIET_SECONDS)
        explains_all = all(
            any(h.weight >= SUSPECT_AFTER_CRASHES for h in crash.histories) for crash in recent
        )
        return (weight == 1 and was_alone and explains_all) or history.failed_trials >= MAX_TRIALS

    def tick(self) -> None:
        if not self._suspects:
            return
        now = self._dispatcher.clock()
        if self._passing_since and now - self._passing_since > PATIENCE_SECONDS:
            self._release_crowd()
        if self._trial or (self._crashes and now - self._crashes[-1].time < QUIET_SECONDS):
            return
        for job in sorted(self._suspects, key=lambda job: job.crashes.place_in_line if job.crashes else 0):
            if link := job.backend.pool.least_loaded(job):
                self._begin_trial(job, link)
                return

    def _release_crowd(self) -> None:
        crowd = [(job, job.crashes) for job in self._suspects if job.crashes and not job.crashes.was_released]
        for job, history in crowd if len(crowd) > CROWD else ():
            history.weight, history.was_released = SUSPECT_AFTER_CRASHES - 1, True
            del self._suspects[job]

    def _begin_trial(self, job: Job, link: RankLink) -> None:
        if self._counters.reserve(Column.SUSPECTS, 1, limit=1):
            del self._suspects[job]
            self._trial = _Trial(job, link)
            link.counters.set(Column.TRIAL_SINCE, self._dispatcher.clock())
            self._dispatcher.probes.send(link, partial(self._on_probe, self._trial))

    def _on_probe(self, trial: _Trial, result: ProbeResult) -> None:
        """Even an error shows that the rank is alive, so the jobs before the probe have not killed it."""
        if trial is self._trial:
            trial.attempts_before = self._counters.total(trial.link.rank, Column.ATTEMPTS)
            trial.link.counters.set(Column.TRIAL_SINCE, self._dispatcher.clock())
            self._dispatcher.submit(trial.job)
            if trial.job.link is None and trial is self._trial:
                self._end_trial()

    def _end_trial(self) -> None:
        assert self._trial
        self._trial.link.counters.set(Column.TRIAL_SINCE, 0)
        self._counters.server.add(Column.SUSPECTS, -1)
        self._trial = None
