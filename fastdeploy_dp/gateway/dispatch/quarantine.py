"""Finds a request that crashes every rank it reaches, without blaming or holding up the others.

1. A job that was on two crashed ranks, and got no further in between, is a suspect. It waits.
2. Once no rank has crashed for a moment, one suspect in the whole deployment gets a trial. Its rank must
   first answer a probe, and gets no other new job meanwhile.
3. If the job gets further, it is cleared. If the rank crashes, the other suspects are.
4. The job is given up once the other jobs of that rank have got further elsewhere, which rules them out.

The third crash is no proof if something else could explain it. The job then gets up to two more trials.

With --serve-api, a node cannot see the other nodes' jobs, so no single crash is proof. Each node holds its
trials on its own ranks, so that two nodes' suspects do not meet.
"""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from fastdeploy_dp.gateway.api_error import ApiError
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
# Seconds that other API servers' jobs, which we cannot see, get to show that they caused a trial's crash.
VERDICT_SECONDS = 3.0
# Trials run one at a time. So if they keep passing for this long while a crowd of suspects waits, the crashes
# probably had another cause. The crowd then goes on as usual, but only once.
PATIENCE_SECONDS, CROWD = 2.0, 32
# After this long, even a few suspects go on. The trial of an answer that is not streamed lasts until its end.
MAX_PATIENCE_SECONDS = 30.0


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
    # The attempts that had ended on the rank when the job started. None during the probe.
    attempts_before: float | None = None


@dataclass
class _Verdict:
    """Waits until the other jobs that were at a trial's crash are ruled out."""

    bystanders: dict[Job, int]  # with their output tokens at the time
    has_unseen_bystanders: bool
    quiet_since: float

    def is_final(self, now: float) -> bool:
        if self.has_unseen_bystanders and now - self.quiet_since < VERDICT_SECONDS:
            return False
        return all(
            job.ended or job.output_tokens >= tokens + CLEARED_AFTER_TOKENS
            for job, tokens in self.bystanders.items()
        )


class Quarantine:
    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self._counters = dispatcher.counters
        self._suspects: dict[Job, None] = {}  # that wait for a trial
        self._trial: _Trial | None = None
        self._verdicts: dict[Job, _Verdict] = {}
        self._crashes: deque[_Crash] = deque(maxlen=16)
        self._passing_since: float | None = None  # since the latest crash
        self.trial_ranks: list[int] | None = None  # from the membership

    def admits(self, job: Job) -> bool:
        """Whether a job may start now. If not, ask again later."""
        if not is_suspect(job):
            return True
        if (trial := self._trial) and trial.job is job:
            return trial.attempts_before is not None
        if job not in self._verdicts:
            self._suspects[job] = None
        return False

    def trial_link(self, job: Job) -> RankLink | None:
        return self._trial.link if self._trial and self._trial.job is job else None

    def on_progress(self, job: Job) -> None:
        if not is_suspect(job):
            self.on_attempt_ended(job)

    def on_attempt_ended(self, job: Job) -> None:
        self._suspects.pop(job, None)
        if job.ended:
            self._verdicts.pop(job, None)
        if self.trial_link(job):
            self._end_trial()
            self._passing_since = self._passing_since or self._dispatcher.clock()
            self.tick()

    def on_new_rank(self) -> None:
        """It is idle, so it answers a probe sooner than a rank with a long queue."""
        if self._trial and self._trial.attempts_before is None:
            self._end_trial()

    def on_rank_lost(self, link: RankLink, weight: float) -> None:
        """Call this before its jobs are moved, and `tick` afterwards."""
        now, trial = self._dispatcher.clock(), self._trial
        jobs = [job.principal for job in link.jobs.values()]
        if weight:
            for position, job in enumerate(jobs):
                self._note_crash(job, weight, now, min(position + 0.5, len(jobs) - 1 - position))
            self._crashes.append(_Crash(now, [job.crashes for job in jobs if job.crashes]))
            self._passing_since = None
            self._verdicts = {
                job: verdict
                for job, verdict in self._verdicts.items()
                if not verdict.has_unseen_bystanders and verdict.bystanders.keys().isdisjoint(jobs)
            }
        if trial and (trial.link is link or trial.job in jobs):
            if weight and trial.job in jobs and is_suspect(trial.job):
                self._on_trial_crashed(trial, link, weight, now)
            self._end_trial()

    def _note_crash(self, job: Job, weight: float, now: float, place_in_line: float) -> None:
        if job.crashes is None or _has_got_further(job):
            if job.crashes:
                job.crashes.weight = 0  # so that it no longer explains the earlier crashes
            job.crashes = CrashHistory(now, place_in_line)
        job.crashes.weight += weight
        job.crashes.count += 1
        job.crashes.tokens = job.output_tokens

    def _on_trial_crashed(self, trial: _Trial, link: RankLink, weight: float, now: float) -> None:
        history = trial.job.crashes
        assert history
        history.failed_trials += 1
        # A crash at which no suspect was present shows that something else is killing ranks.
        recent = (crash for crash in self._crashes if crash.time >= history.since - QUIET_SECONDS)
        explains_all = all(
            any(h.weight >= SUSPECT_AFTER_CRASHES for h in crash.histories) for crash in recent
        )
        is_proof = weight == 1 and explains_all and self.trial_ranks is None
        if not is_proof and history.failed_trials < MAX_TRIALS:
            return
        others = {job.principal for job in link.jobs.values()} - {trial.job}
        attempts = self._counters.total(link.rank, Column.ATTEMPTS) - (trial.attempts_before or 0)
        has_unseen = attempts > len(link.jobs)
        self._verdicts[trial.job] = _Verdict(
            {job: job.output_tokens for job in others}, has_unseen and history.failed_trials < MAX_TRIALS, now
        )
        for job in self._suspects:
            job.crashes = None
        self._suspects.clear()

    def _give_verdicts(self, now: float) -> None:
        for job, verdict in list(self._verdicts.items()):
            if job.backend.pool.ranks_for(job) is None:
                verdict.quiet_since = now  # without a rank, no bystander can run
            if job.crashes and verdict.is_final(now):
                message = f"{job.crashes.count} ranks crashed while they ran this request, so it was given up"
                self._dispatcher.fail(job, ApiError(500, message, code="request_crashes_ranks"))

    def tick(self) -> None:
        now = self._dispatcher.clock()
        self._give_verdicts(now)
        if not self._suspects:
            return
        if self._passing_since and now - self._passing_since > PATIENCE_SECONDS:
            self._release_crowd(now - self._passing_since)
        if self._trial or (self._crashes and now - self._crashes[-1].time < QUIET_SECONDS):
            return
        for job in sorted(self._suspects, key=lambda job: job.crashes.place_in_line if job.crashes else 0):
            if link := self._place_for_trial(job):
                self._begin_trial(job, link)
                return

    def _place_for_trial(self, job: Job) -> RankLink | None:
        """Another node's rank only if none of our own can take the job, or is about to."""
        own = set(self.trial_ranks or ())
        link = job.backend.pool.least_loaded(job, preferably=own)
        return link if link and (link.rank in own or own <= self._dispatcher.links.keys()) else None

    def _release_crowd(self, waited: float) -> None:
        crowd = [(job, job.crashes) for job in self._suspects if job.crashes and not job.crashes.was_released]
        for job, history in crowd if len(crowd) > CROWD or waited > MAX_PATIENCE_SECONDS else ():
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
            started, still_open = (
                self._counters.total(trial.link.rank, column) for column in (Column.ATTEMPTS, Column.OPEN)
            )
            trial.attempts_before = started - still_open
            trial.link.counters.set(Column.TRIAL_SINCE, self._dispatcher.clock())
            self._dispatcher.submit(trial.job)
            if trial.job.link is None and trial is self._trial:
                self._end_trial()

    def _end_trial(self) -> None:
        assert self._trial
        self._trial.link.counters.set(Column.TRIAL_SINCE, 0)
        self._counters.server.add(Column.SUSPECTS, -1)
        self._trial = None
