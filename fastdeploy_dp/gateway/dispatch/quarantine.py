"""Finds a request that crashes every rank it reaches, without blaming or holding up the others.

1. A job that was on two crashed ranks, and got no further in between, is a suspect. It waits.
2. Once no rank has crashed for a moment, one suspect in the whole deployment gets a trial. Its rank must
   first answer a probe, and gets no other new job meanwhile.
3. If the job gets further, it is cleared. If the rank crashes, the other suspects are.
4. The job is given up once the other jobs of that rank have got further elsewhere, which rules them out.

The third crash is no proof if something else could explain it. The job then gets up to two more trials.

With --serve-api, a node cannot see the other nodes' jobs, so no single crash is proof. Each node holds its
trials on its own ranks, so that two nodes' suspects do not meet.

The quarantine is told what has happened and what time it is. The dispatcher asks it what to do.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fastdeploy_dp.gateway.dispatch.job import CrashHistory, Job, RankLink

SUSPECT_AFTER_CRASHES = 2
# How much it counts if a rank was killed from outside or its connection broke. It is not zero, because a
# program such as earlyoom may kill a rank for what a request does.
OUTSIDE_WEIGHT = 0.25
# A request that kills ranks does so at about the same token each time. So a job that has got this many tokens
# further was only a bystander.
CLEARED_AFTER_TOKENS = 8
MAX_TRIALS = 3
MAX_TRIALS_WITH_UNSEEN = 6  # if other API servers' jobs were present, and ranks go on crashing without it
QUIET_SECONDS = 1.0  # before a trial; ranks that die together are noticed one by one
# Seconds for other API servers to start their jobs again, which may show that they caused a trial's crash.
VERDICT_SECONDS = 3.0
# Trials run one at a time. So if they keep passing for this long while a crowd of suspects waits, the crashes
# probably had another cause. The crowd then goes on as usual, but only once.
PATIENCE_SECONDS, CROWD = 2.0, 32
# After this long, even a few suspects go on. The trial of an answer that is not streamed lasts until its end.
MAX_PATIENCE_SECONDS = 30.0


def is_suspect(job: Job) -> bool:
    history = job.crashes
    return history is not None and history.weight >= SUSPECT_AFTER_CRASHES and not has_got_further(job)


def has_got_further(job: Job) -> bool:
    return job.crashes is None or job.output_tokens >= job.crashes.tokens + CLEARED_AFTER_TOKENS


class _Crash(NamedTuple):
    time: float
    histories: list[CrashHistory]  # of the jobs that were on the rank


@dataclass(eq=False)
class Trial:
    job: Job
    link: RankLink
    # The attempts that had ended on each rank when the job started. None during the probe.
    attempts_before: dict[int, float] | None = None
    cut_streams_before: float = 0  # on all API servers


@dataclass
class _Verdict:
    """Waits until the other jobs that were at a trial's crash are ruled out."""

    bystanders: dict[Job, int]  # with their output tokens at the time
    has_unseen_bystanders: bool
    quiet_since: float
    cut_streams_before: float  # with more, an unseen bystander may have ended, which voids the verdict

    def is_final(self, now: float) -> bool:
        if self.has_unseen_bystanders and now - self.quiet_since < VERDICT_SECONDS:
            return False
        return all(
            job.ended or job.output_tokens >= tokens + CLEARED_AFTER_TOKENS
            for job, tokens in self.bystanders.items()
        )


class Quarantine:
    def __init__(self) -> None:
        self._suspects: dict[Job, None] = {}  # that wait for a trial
        self.trial: Trial | None = None
        self._verdicts: dict[Job, _Verdict] = {}
        self._crashes: deque[_Crash] = deque(maxlen=16)
        self._passing_since: float | None = None  # since the latest crash
        self.trial_ranks: list[int] | None = None  # from the membership

    def admits(self, job: Job) -> bool:
        """Whether a job may start now. If not, ask again later."""
        if not is_suspect(job):
            return True
        if self.trial and job.trial_link:
            return self.trial.attempts_before is not None
        if job not in self._verdicts:
            self._suspects[job] = None
        return False

    def on_attempt_ended(self, job: Job, now: float) -> None:
        """Also for a job that has got further, and is no suspect any more."""
        self._suspects.pop(job, None)
        if job.ended:
            self._verdicts.pop(job, None)
        if job.trial_link:
            self.end_trial()
            self._passing_since = self._passing_since or now

    def end_probe(self) -> None:
        """Gives up a trial whose job has not started yet. It gets another."""
        if self.trial and self.trial.attempts_before is None:
            self.end_trial()

    def on_rank_lost(self, link: RankLink, weight: float, attempts: float, now: float) -> None:
        """Call this before its jobs are moved. `attempts` counts all that any API server has begun on it."""
        trial = self.trial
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
                has_unseen = attempts - (trial.attempts_before or {}).get(link.rank, 0) > len(link.jobs)
                # A prefill partner has answered no probe, so it may have been frozen already.
                is_telling = weight == 1 and trial.link is link
                self._on_trial_crashed(trial, set(jobs) - {trial.job}, has_unseen, is_telling, now)
            self.end_trial()

    def _note_crash(self, job: Job, weight: float, now: float, place_in_line: float) -> None:
        if job.crashes is None or has_got_further(job):
            if job.crashes:
                job.crashes.weight = 0  # so that it no longer explains the earlier crashes
            job.crashes = CrashHistory(now, place_in_line)
        job.crashes.weight += weight
        job.crashes.count += 1
        job.crashes.tokens = job.output_tokens

    def _on_trial_crashed(
        self, trial: Trial, others: set[Job], has_unseen: bool, is_telling: bool, now: float
    ) -> None:
        history = trial.job.crashes
        assert history
        history.failed_trials += 1
        # A crash at which no suspect was present shows that something else is killing ranks.
        recent = (crash for crash in self._crashes if crash.time >= history.since - QUIET_SECONDS)
        explains_all = all(
            any(h.weight >= SUSPECT_AFTER_CRASHES for h in crash.histories) for crash in recent
        )
        # A stream that cannot move ends with this crash, and so can never be ruled out.
        can_rule_out = self.trial_ranks is None and all(job.protection != "none" for job in others)
        is_proof = is_telling and explains_all and can_rule_out
        if not is_proof and history.failed_trials < MAX_TRIALS:
            return
        waits_for_unseen = has_unseen and history.failed_trials < MAX_TRIALS_WITH_UNSEEN
        cut_streams = (
            trial.cut_streams_before if has_unseen and history.failed_trials < MAX_TRIALS else math.inf
        )
        self._verdicts[trial.job] = _Verdict(
            {job: job.output_tokens for job in others}, waits_for_unseen, now, cut_streams
        )
        for job in self._suspects:
            job.crashes = None
        self._suspects.clear()

    def void_verdicts_that_wait_for(self, is_held: Callable[[Job], bool]) -> None:
        """A pause that lets the suspect's answer end would otherwise wait for the jobs that it holds."""
        self._verdicts = {
            job: v for job, v in self._verdicts.items() if is_held(job) or not any(map(is_held, v.bystanders))
        }

    def guilty_jobs(
        self, now: float, is_quiet: Callable[[Job], bool], cut_streams: Callable[[], float]
    ) -> list[Job]:
        """Those to give up."""
        self._verdicts = {
            job: v for job, v in self._verdicts.items() if cut_streams() <= v.cut_streams_before
        }
        for job, verdict in self._verdicts.items():
            if not is_quiet(job):
                verdict.quiet_since = now
        return [job for job, verdict in self._verdicts.items() if job.crashes and verdict.is_final(now)]

    def next_suspects(self, now: float) -> list[Job]:
        """Those that may have a trial now, the likeliest culprit first."""
        if self._suspects and self._passing_since and now - self._passing_since > PATIENCE_SECONDS:
            self._release_crowd(now - self._passing_since)
        if self.trial or (self._crashes and now - self._crashes[-1].time < QUIET_SECONDS):
            return []
        return sorted(self._suspects, key=lambda job: job.crashes.place_in_line if job.crashes else 0)

    def _release_crowd(self, waited: float) -> None:
        crowd = [(job, job.crashes) for job in self._suspects if job.crashes and not job.crashes.was_released]
        for job, history in crowd if len(crowd) > CROWD or waited > MAX_PATIENCE_SECONDS else ():
            history.weight, history.was_released = SUSPECT_AFTER_CRASHES - 1, True
            del self._suspects[job]

    def begin_trial(self, job: Job, link: RankLink) -> Trial:
        del self._suspects[job]
        self.trial, job.trial_link = Trial(job, link), link
        return self.trial

    def end_trial(self) -> None:
        assert self.trial
        self.trial.job.trial_link = None
        self.trial = None
