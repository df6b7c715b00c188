"""Holds the jobs that wait, starts each when its turn comes, and takes running ones back to make room.

A waiting job is in its backend's `FairQueue`. Or it is *blocked*: it lacks something other than room, such as
a ready rank, and each tick tries it again.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Literal, Protocol

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.fair_queue import FairQueue
from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.gateway.dispatch.quarantine import Quarantine
from fastdeploy_dp.gateway.dispatch.rank_pool import RankPool, RanksByRole
from fastdeploy_dp.gateway.dispatch.shares import Shares
from fastdeploy_dp.ipc.control import Demand, Membership
from fastdeploy_dp.ipc.counters import Column, ShareColumn, SharedCounters

TRIAL_HEAD_START = 1.0  # seconds for which new jobs wait if the only rank is trying a suspect
POLL_INTERVAL = 0.01  # while jobs wait, for places that other API servers free


class QueueOwner(Protocol):
    """The part of the dispatcher's `Backend` that is needed here."""

    model: int
    pool: RankPool
    queue: FairQueue

    def start(self, job: Job, ranks: RanksByRole) -> bool: ...

    def kv_tokens(self, job: Job) -> int: ...


class Scheduler:
    """`backends` is by model version. `abort` takes a job off its rank."""

    def __init__(
        self,
        backends: Mapping[str, QueueOwner],
        counters: SharedCounters,
        shares: Shares,
        quarantine: Quarantine,
        abort: Callable[[Job], None],
        clock: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], object],
    ) -> None:
        self._backends, self._counters, self._shares = backends, counters, shares
        self._quarantine, self._abort = quarantine, abort
        self._clock, self._call_later = clock, call_later
        self._due_rounds: set[float] = set()  # the delays of those that are scheduled
        self._has_peers = False  # other API servers on this node
        self._waiting: dict[Job, None] = {}
        self._blocked: dict[Job, float] = {}  # since when
        self._cannot_load: dict[str, str] = {}  # why, by the version of a model that is loaded on demand

    def follow(self, membership: Membership) -> None:
        self._has_peers = len(membership.api_servers) > 1 or membership.retiring_row is not None
        on_demand = (model for model in membership.served if model.loads_on_demand)
        self._cannot_load = {v: model.error for model in on_demand if model.error for v in model.versions}

    def submit(self, job: Job) -> None:
        """Starts it at once if it can."""
        if job not in self._waiting:
            self._begin_wait(job)
        self._line_up(job)
        if backend := self._backends.get(job.version):
            self._run_queue(backend)

    def requeue(self, job: Job) -> None:
        """It keeps its place in line. It is not started at once, since its rank may be about to close."""
        self._begin_wait(job)
        if _takes_a_turn(job):
            self._line_up(job)
        else:
            self._block(job)
        self._schedule_round(0)

    def tick(self, now: float, links: Collection[RankLink]) -> None:
        self._watch_room(now, links)
        blocked, self._blocked = self._blocked, {}
        for job in list(blocked):
            if job in self._waiting:
                self._line_up(job)
            if self.is_held(job):
                job.waiting_since = blocked[job] = now  # no timeout runs during a pause
        self._run_queues()
        self._blocked = {job: blocked.get(job, since) for job, since in self._blocked.items()}

    def demand(self, model: int) -> Demand:
        backends = {version: each for version, each in self._backends.items() if each.model == model}
        running = sum(len(link.jobs) for each in backends.values() for link in each.pool.links.values())
        waiting = (job for job in self._waiting if job.version in backends)
        # While ranks run, more of them would not help a blocked job.
        since = [job.waiting_since for job in waiting if not (running and job in self._blocked)]
        return Demand(running, len(since), self._clock() - min(since) if since else 0.0)

    def is_held(self, job: Job) -> bool:
        backend = self._backends.get(job.version)
        return bool(backend and not job.ended and backend.pool.is_held(job))

    def ranks_for(self, job: Job) -> RanksByRole | None:
        backend = self._backends.get(job.version)
        return backend.pool.ranks_for(job) if backend else None

    # Waiting.

    def _begin_wait(self, job: Job) -> None:
        job.waiting_since, self._waiting[job] = self._clock(), None
        model = backend.model if (backend := self._backends.get(job.version)) else -1
        if not job.attempts:
            job.binding.jobs.append(job)
            job.share = self._shares.of(model, job.key_name, is_flex=job.is_flex)
            if backend:
                backend.pool.conversations.on_arrival(job)
        self._shares.begin_wait(model, job.share)
        self._counters.server.add(Column.BODY_BYTES, job.body_bytes)
        self._counters.server.add(Column.QUEUED)

    def end_wait(self, job: Job) -> None:
        if job not in self._waiting:
            return
        del self._waiting[job]
        self._blocked.pop(job, None)
        if backend := self._backends.get(job.version):
            backend.queue.discard(job)
            if job.hold:
                backend.pool.conversations.release(job.hold)
        job.hold = None
        job.queued += (seconds := self._clock() - job.waiting_since)
        self._shares.end_wait(job.share, seconds)
        self._counters.server.add(Column.BODY_BYTES, -job.body_bytes)
        self._counters.server.add(Column.QUEUED, -1)

    def _line_up(self, job: Job) -> None:
        """Puts a waiting job in its backend's queue, or starts it if it needs no turn."""
        self._blocked.pop(job, None)
        if (ranks := self._ranks_to_start(job)) is None:
            return self._block(job)
        backend = self._backends[job.version]
        if _takes_a_turn(job):
            backend.pool.note_cached(job, ranks)
            backend.queue.add(job)
        elif not backend.start(job, ranks):
            self._block(job)
        return None

    def _block(self, job: Job) -> None:
        self._blocked[job] = self._clock()
        if backend := self._backends.get(job.version):
            backend.queue.discard(job)

    def _ranks_to_start(self, job: Job) -> RanksByRole | None:
        """None if the job cannot start, whether or not there is room."""
        ranks = self.ranks_for(job)
        if ranks is None or not self._quarantine.admits(job):
            return None
        if len(ranks.answering.ranks) == 1 and (trial := self._counters.trial()):
            is_recent = trial[0] == ranks.answering.ranks[0] and self._clock() - trial[1] < TRIAL_HEAD_START
            if is_recent and not job.trial_link:
                return None
        return ranks

    def blocked_jobs(self, version: str) -> list[Job]:
        return [job for job in self._blocked if job.version == version]

    def hopeless_jobs(self, now: float, cfg: Config) -> Iterator[tuple[Job, ApiError]]:
        """Those that must wait no longer, each with the error to end it with."""
        for job in list(self._waiting):
            if job.version not in self._backends:
                yield job, ApiError(503, "the model that accepted this request is gone; send it again")
            elif job in self._blocked and job.version in self._cannot_load and not job.output_tokens:
                message = f"the model cannot be loaded: {self._cannot_load[job.version]}"
                yield job, ApiError(503, message, "model", "model_unavailable")
            elif job in self._blocked:
                if now - self._blocked[job] > cfg.failover_timeout:
                    limit = f"{cfg.failover_timeout:g} s (--failover-timeout)"
                    yield job, ApiError(503, f"no rank could take this request for {limit}; see /status")
            elif job.ended or _time_in_queue(job, now) <= cfg.queue_timeout:
                continue
            elif not job.output_tokens:
                self._counters.server.add(Column.REJECTED)
                limit = f"{cfg.queue_timeout:g} s (--queue-timeout)"
                message = f"no rank had room for this request for {limit}; retry later, or add ranks"
                yield job, ApiError(429, message, code="overloaded")
            elif job.is_flex:  # an answer that has begun is not given up, so it yields no longer
                self.end_wait(job)
                job.share, job.is_flex = job.share._replace(tier=0), False
                self.requeue(job)

    # Filling free places.

    def on_place_freed(self) -> None:
        if self._waiting:
            self._schedule_round(0)

    def _schedule_round(self, delay: float) -> None:
        def run() -> None:
            self._due_rounds.remove(delay)
            self._run_queues()

        if delay not in self._due_rounds:
            self._due_rounds.add(delay)
            self._call_later(delay, run)

    def _run_queues(self) -> None:
        for backend in self._backends.values():
            self._run_queue(backend)

    def _run_queue(self, backend: QueueOwner) -> None:
        """Fills the free places, unless it is another server's turn. Then makes room, if that is owed."""
        now, queue, model = self._clock(), backend.queue, backend.model
        # While a model changes, a claim would not tell which version's ranks it is for.
        takes_turns = self._has_peers and sum(each.model == model for each in self._backends.values()) == 1
        theirs = self._shares.lowest_claim_of_others(model, now) if takes_turns else None
        if not (theirs and (ours := queue.claim(now)) and theirs < ours):
            while queue and (placed := queue.next_job(partial(self._place, backend, now), now)):
                job, ranks = placed
                if not (ranks and backend.start(job, ranks)):
                    self._block(job)
                if theirs and (ours := queue.claim(now)) and theirs.is_far_ahead_of(ours):
                    break
        ours = queue.claim(now)
        self._shares.publish(model, ours if takes_turns else None, now)
        if claim := min(filter(None, (ours, theirs)), default=None):
            self.take_back(queue.jobs_that_yield(claim, now))
        if queue and self._has_peers:
            self._schedule_round(POLL_INTERVAL)

    def _place(self, backend: QueueOwner, now: float, job: Job) -> RanksByRole | Literal["no room"] | None:
        ranks = self._ranks_to_start(job)
        if not ranks:
            return None
        places = backend.queue.places_for(job, ranks, now)
        return backend.pool.with_room(job, ranks, places, partial(_kv_tokens, backend), now) or "no room"

    # Running jobs.

    def _watch_room(self, now: float, links: Collection[RankLink]) -> None:
        for link in links:
            for job in link.jobs.values():
                self.charge_output(job)
                self.reserve_kv(job, link)
        columns = Column.OPEN, Column.ATTEMPTS, Column.KV_TOKENS
        last_rank = max((link.rank for link in links), default=0)
        totals = self._counters.array[:, : last_rank + 1, columns].sum(axis=0).tolist()
        for link in links:
            backend, (open_jobs, attempts, kv_tokens) = self._backends[link.version], totals[link.rank]
            link.room.adapt(now, link.load, attempts - open_jobs, kv_tokens, is_in_demand=bool(backend.queue))
            self.take_back(backend.queue.jobs_beyond_room(link, open_jobs, kv_tokens, now))
            backend.pool.note_room(link)

    def charge_prompt(self, job: Job, tokens: int) -> None:
        """A second call corrects the first."""
        self._shares.charge(job.share, tokens - job.charged_prompt)
        job.charged_prompt = tokens

    def count_prompt(self, job: Job) -> None:
        """For a job that has ended, since only then is its charge final."""
        if job.charged_prompt:
            self._shares.add(job.share, ShareColumn.TOKENS, job.charged_prompt)

    def charge_output(self, job: Job) -> None:
        if tokens := job.output_tokens - job.charged_output:
            job.charged_output += tokens
            self._shares.add(job.share, ShareColumn.TOKENS, tokens)
            self._shares.charge(job.share, tokens)

    def reserve_kv(self, job: Job, link: RankLink) -> None:
        if link.announcement.kv_tokens:
            earlier, job.kv_tokens = job.kv_tokens, _kv_tokens(self._backends[link.version], job)
            link.counters.add(Column.KV_TOKENS, job.kv_tokens - earlier)

    def take_back(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            assert job.link
            job.link.room.on_taken_back()
            job.link.counters.add(Column.PAUSED, job.output_tokens > 0)
            self._abort(job)
            self.requeue(job)


def _takes_a_turn(job: Job) -> bool:
    return job.needs_room and not job.trial_link


def _time_in_queue(job: Job, now: float) -> float:
    """Earlier waits count until it has output."""
    return now - job.waiting_since + (0 if job.output_tokens else job.queued)


def _kv_tokens(backend: QueueOwner, job: Job) -> int:
    """A strict engine has a copy of a shared prefix for each sequence."""
    return max(backend.kv_tokens(job) - (0 if backend.pool.is_kv_strict else job.shared_tokens), 1)
