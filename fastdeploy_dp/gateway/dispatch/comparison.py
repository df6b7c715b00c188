"""Compares a model's ranks during a rolling restart: those with the release on trial, and the others."""

from collections import Counter
from enum import IntEnum
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.ipc.control import Member, Membership
from fastdeploy_dp.ipc.counters import Column, SharedCounters


class Tally(IntEnum):
    """A rank's counts, from Column.TALLY on. They begin anew with each rollout, and when it changes sides."""

    STOP = 0
    LENGTH = 1
    ERRORS = 2  # attempts that it failed, even if another rank then served them
    TOKENS = 3  # these two are of the answers that have ended
    SECONDS = 4
    FIRST_TOKENS = 5
    FIRST_TOKEN_SECONDS = 6


_CELLS = slice(Column.TALLY, Column.TALLY + len(Tally))


class Comparison:
    def __init__(self, counters: SharedCounters) -> None:
        self._counters = counters
        self._trials: dict[int, str] = {}  # by model
        self._members: list[Member] = []
        self._evidence: Counter[str] = Counter()  # by trial

    def follow(self, membership: Membership) -> None:
        earlier, self._trials = self._trials, {m.key: m.trial for m in membership.served if m.trial}
        self._members = membership.members
        self._evidence = Counter({trial: self._evidence[trial] for trial in self._trials.values()})
        for member in self._members if earlier or self._trials else ():
            row = self._counters.array[self._counters.index, member.rank]
            if row[Column.TALLY_ID] != (tally_id := self._tally_id(member)):
                row[_CELLS], row[Column.TALLY_ID] = 0, tally_id

    def _tally_id(self, member: Member) -> int:
        trial = self._trials.get(member.model)
        return crc32(f"{trial} {member.release}".encode()) if trial else 0

    def is_new(self, member: Member) -> bool:
        return member.release == self._trials.get(member.model)

    def side(self, model: int, *, is_new: bool) -> tuple[list[Member], NDArray[np.float64]]:
        """Its ranks, and their tallies over all API servers."""
        members = [each for each in self._members if each.model == model and self.is_new(each) == is_new]
        rows = self._counters.array[:, [member.rank for member in members]]
        is_current = rows[..., Column.TALLY_ID] == [self._tally_id(member) for member in members]
        return members, rows[is_current][:, _CELLS].sum(axis=0)

    def on_answer(self, job: Job, link: RankLink, ending: Column, now: float) -> None:
        if not (trial := self._trials.get(link.member.model)) or not job.generates:
            return
        add = link.counters.add
        add(Column.TALLY + (Tally.LENGTH if ending == Column.ENDED_LENGTH else Tally.STOP))
        add(Column.TALLY + Tally.TOKENS, job.output_tokens)
        add(Column.TALLY + Tally.SECONDS, now - job.arrived)
        if job.first_token_at:
            add(Column.TALLY + Tally.FIRST_TOKENS)
            add(Column.TALLY + Tally.FIRST_TOKEN_SECONDS, job.first_token_at - job.arrived)
        if job.binding.failed_trial == trial and not self.is_new(link.member):
            self._evidence[trial] += 1
            job.binding.failed_trial = None

    def on_fault(self, job: Job, link: RankLink) -> None:
        """The rank has failed the job, or has crashed."""
        if link.member.model in self._trials:
            link.counters.add(Column.TALLY + Tally.ERRORS)
            if self.is_new(link.member):
                job.binding.failed_trial, job.binding.prefers_new = link.member.release, False

    def on_error(self, job: Job) -> None:
        """A stream that fails midway cannot be tried on the old ranks. It counts if they fail none."""
        for model, trial in self._trials.items():
            if job.binding.failed_trial == trial and job.output_tokens:
                _, old = self.side(model, is_new=False)
                self._evidence[trial] += bool(answers_in(old) and not old[Tally.ERRORS])

    def regressions(self) -> dict[str, int]:
        """See GatewayHeartbeat. Faults that the old ranks have about as often are no regression."""
        found = {}
        for model, trial in self._trials.items():
            if self._evidence[trial]:
                new, old = (_error_rate(self.side(model, is_new=is_new)[1]) for is_new in (True, False))
                found[trial] = self._evidence[trial] if new > 2 * old else 0
        return found


def answers_in(tally: NDArray[np.float64]) -> float:
    return float(tally[Tally.STOP] + tally[Tally.LENGTH])


def _error_rate(tally: NDArray[np.float64]) -> float:
    return float(tally[Tally.ERRORS] / max(answers_in(tally) + tally[Tally.ERRORS], 1))
