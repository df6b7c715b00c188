"""Finds a request that crashes every rank it reaches, before it has crashed them all.

A job that was on two crashed ranks, without getting any further, is a suspect. Suspects run one at a time in
the whole deployment. If a suspect's rank crashes again, that job is given up.
"""

from fastdeploy_dp.gateway.dispatch.counters import SharedCounters
from fastdeploy_dp.gateway.dispatch.job import Job
from fastdeploy_dp.ipc.counters import Column

SUSPECT_AFTER_CRASHES = 2
# A request that kills ranks does so at the same token each time, since all ranks compute the same.
# So a job that has got this many tokens further was only a bystander.
CLEARED_AFTER_TOKENS = 8


def is_suspect(job: Job) -> bool:
    return job.crashes >= SUSPECT_AFTER_CRASHES and not _has_got_further(job)


def note_crash(job: Job) -> None:
    job.crashes = 1 if _has_got_further(job) else job.crashes + 1
    job.tokens_at_last_crash = job.output_tokens


def _has_got_further(job: Job) -> bool:
    return job.output_tokens >= job.tokens_at_last_crash + CLEARED_AFTER_TOKENS


class Quarantine:
    def __init__(self, counters: SharedCounters) -> None:
        self.job: Job | None = None  # this API server's suspect that is running now
        self._counters = counters

    def try_enter(self, job: Job) -> bool:
        if self.job or not self._counters.reserve(Column.SUSPECTS, 1, limit=1):
            return False
        self.job = job
        return True

    def leave(self, job: Job) -> None:
        if job is self.job:
            self.job = None
            self._counters.server.add(Column.SUSPECTS, -1)
