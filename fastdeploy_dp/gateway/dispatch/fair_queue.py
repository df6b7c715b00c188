"""The jobs that wait for room on one model's ranks: which goes next, and which running ones make way.

The scheduler starts and pauses the jobs that are chosen here.
"""

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from fastdeploy_dp.gateway.dispatch.job import Hold, Job, RankLink
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_pool import RankPool, RanksByRole
from fastdeploy_dp.gateway.dispatch.shares import TURN_TOKENS, Claim, Share, Shares

# With a full KV cache, conversations under way go before new ones. But a new one begins at least this often.
ROTATION_SECONDS = 10.0
# A job can be paused this often without having got MIN_PROGRESS tokens further. So every job ends.
MAX_FRUITLESS_PAUSES = 3
MIN_PROGRESS = 16
PAUSE_INTERVAL = 0.05  # for the waiting job to take the place that the last pause has freed
STALLED_AFTER = 0.05  # seconds by which a stream's latest token is older than that of the others on its rank
MIN_PLACES_TO_KEEP_ONE = 16  # in a smaller batch, a free place costs more than the pauses that it saves
PATIENCE = 1.0  # seconds without a free place, before a share that is only a little over must yield one


class _Flow(NamedTuple):
    """Jobs that differ in nothing but their place in line. Only the first of each flow is ever looked at."""

    share: Share
    cached_on: int
    has_hold: bool
    wanted_rank: int | None
    required_name: str | None
    prefers_new: bool | None


class _Entry(NamedTuple):
    priority: float
    is_new: bool  # a job that has been on a rank goes first
    arrived: float
    number: int
    job: Job


class FairQueue:
    def __init__(
        self, model: int, pool: RankPool, shares: Shares, can_pause: Callable[[Job, float], bool]
    ) -> None:
        self._model, self._pool, self._shares, self._can_pause = model, pool, shares, can_pause
        self._paused_at = 0.0
        self._moved_at = 0.0  # when a job without a hold last had its turn
        self._flows: dict[_Flow, list[_Entry]] = {}
        self._places: dict[Job, tuple[_Flow, _Entry]] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._places)

    def add(self, job: Job) -> None:
        self.discard(job)
        wishes = job.wanted_rank, job.required_name, job.binding.prefers_new
        flow = _Flow(job.share, job.cached_on, job.hold is not None, *wishes)
        entry = _Entry(job.priority, not job.attempts, job.arrived, next(self._numbers), job)
        self._places[job] = flow, entry
        insort(self._flows.setdefault(flow, []), entry)

    def discard(self, job: Job) -> None:
        if place := self._places.pop(job, None):
            flow, entry = place
            entries = self._flows[flow]
            del entries[bisect_left(entries, entry)]
            if not entries:
                del self._flows[flow]

    def next_job(
        self, place: Callable[[Job], RanksByRole | Literal["no room"] | None], now: float
    ) -> tuple[Job, RanksByRole | None] | None:
        """The job that leaves the queue next, with what `place` says of it. None if all must wait."""
        is_held_up = False
        for job in self._first_of_each_flow():
            if is_held_up and not job.hold:
                continue
            if (ranks := place(job)) != "no room":
                self._moved_at = self._moved_at if job.hold else now
                return job, ranks
            if self._frees_a_hold_for(job, now):
                return self.next_job(place, now)
            if self._holds_up_others(job, now):
                if self._is_starving(job, now):
                    break
                is_held_up = True
        return None

    def places_for(self, job: Job, ranks: RanksByRole, now: float) -> int:
        """The ranks that have a place for it, with a bit for each."""
        pool, shares = self._pool, self._shares
        places = pool.ranks_with_a_place()
        # If others must make way for it, it does not go into an engine's queue, to wait for them there.
        if places and shares.must_yield(self._model, self._claim_of(job), 0, is_overdue=False):
            links = (link for link in pool.links.values() if places >> link.rank & 1)
            return sum(1 << link.rank for link in links if self._begins_at_once(job.share, link, now))
        # One rank keeps a place for a key name with few requests, which costs less than a pause for each.
        link = pool.links[int(ranks.answering.ranks[-1])]
        is_asked = places >> link.rank & 1 and link.announcement.max_sequences >= MIN_PLACES_TO_KEEP_ONE
        free = pool.free_in_batch(link) if is_asked else math.inf
        if free <= 1 and free <= shares.places_to_keep(self._model, job.share, now):
            places &= ~(1 << link.rank)
        return places

    def _begins_at_once(self, share: Share, link: RankLink, now: float) -> bool:
        """Whether the batch has a place, and no job of another share is before it in the engine's queue."""
        pool = self._pool
        if pool.waiting_in_engine(link) and pool.open_jobs(link) > len(link.jobs):
            return False  # we cannot see whose jobs other API servers have there
        return pool.free_in_batch(link) > 0 and all(
            j.share == share for j in self._in_engines_queue(link, now)
        )

    def _first_of_each_flow(self) -> list[Job]:
        """In the order in which they may have a place."""
        if len(self._flows) < 2:
            return [entries[0].job for entries in self._flows.values()]
        service = {share: self._shares.service(share) for share in {flow.share for flow in self._flows}}
        flows = sorted(self._flows, key=lambda f: (f.share.tier, service[f.share], self._flows[f][0]))
        return [self._flows[flow][0].job for flow in flows]

    def _holds_up_others(self, job: Job, now: float) -> bool:
        """Only a job with a hold may pass one that any rank could take, or a long prompt might starve."""
        return job.can_use_any_rank and not self._pool.waits_for_cache(job, now)

    def _is_starving(self, job: Job, now: float) -> bool:
        return not job.hold and now - max(job.waiting_since, self._moved_at) > ROTATION_SECONDS

    def _frees_a_hold_for(self, job: Job, now: float) -> bool:
        """For a job that has found no room. If even its own hold is not enough, it loses that."""
        places, conversations = self._pool.ranks_with_a_place(), self._pool.conversations
        if job.hold:
            if job.hold.tokens and not places >> job.hold.link.rank & 1:
                return False
            conversations.release(job.hold)
            job.hold, job.cached_on = None, 0
            self.add(job)
            return True

        def must_go(hold: Hold) -> bool:
            lead = self._shares.service(hold.share) - self._shares.service(job.share)
            is_owed = (hold.share.tier, lead) > (job.share.tier, TURN_TOKENS)
            return bool(places >> hold.link.rank & 1) and (is_owed or self._is_starving(job, now))

        return bool(places) and conversations.release_oldest(must_go)

    def claim(self, now: float) -> Claim | None:
        waiting = (job for job in self._first_of_each_flow() if self._holds_up_others(job, now))
        return next(map(self._claim_of, waiting), None)

    def _claim_of(self, job: Job) -> Claim:
        share = job.share
        return Claim(share.tier, self._shares.service(share), job.priority, job.arrived, share.row)

    # Running jobs that go back into the queue.

    def jobs_that_yield(self, claim: Claim, now: float) -> list[Job]:
        """Those that must make way for the first waiting job, which may be another API server's."""
        if now - self._paused_at < PAUSE_INTERVAL:
            return []
        is_overdue = now - max(claim.arrived, self._moved_at) > PATIENCE
        for share in self._shares.must_yield(self._model, claim, 0, is_overdue=is_overdue):
            self._paused_at = now
            links = [link for link in self._pool.usable_links() if link.health == "ok"]
            # A job that got its place although the claimant was waiting has had its fair turn.
            latest_start = now if is_overdue or share.tier else claim.arrived
            if jobs := self._free_a_place(links, share, latest_start, now):
                return jobs
        return []

    def jobs_beyond_room(self, link: RankLink, open_jobs: float, kv_tokens: float, now: float) -> list[Job]:
        """Those that would overflow the rank's KV cache, and those that should not wait in its engine."""
        if link.announcement.fails_when_full and open_jobs > 1 and kv_tokens > link.announcement.kv_tokens:
            has_hold = self._pool.conversations.release_oldest(lambda hold: hold.link is link)
            return [] if has_hold else self._free_a_place([link], None, now, now)
        waiting = self._pool.waiting_in_engine(link)
        newest = self._pausable(itertools.islice(reversed(link.jobs.values()), waiting), now)
        # Our newest jobs are not those that wait if another API server has sent newer ones.
        late = (job for job in newest if job.jobs_ahead >= open_jobs - waiting)
        unbegun = [job for job in late if job.is_queued(now) and _may_pause_again(job)]
        if not unbegun:
            return []
        first = min(unbegun, key=self._claim_of)
        jobs = [job for job in unbegun if job.share == first.share]
        is_overdue = now - first.started_at > PATIENCE
        if self._shares.must_yield(self._model, self._claim_of(first), len(jobs), is_overdue=is_overdue):
            link.room.on_full(open_jobs - len(jobs))  # so that they wait here, where others make way for them
        else:
            own_part = len(link.jobs) / open_jobs
            jobs = unbegun[: max(math.ceil((open_jobs - link.room.limit(link.load)) * own_part), 0)]
        for job in jobs:
            job.fruitless_pauses += 1
        return jobs

    def _free_a_place(
        self, links: list[RankLink], share: Share | None, latest_start: float, now: float
    ) -> list[Job]:
        """The job with the least to compute again, and those in its engine's queue, which would go first.

        Without a `share`, it is any job that has output.
        """
        queued: dict[RankLink, list[Job]] = {}
        for link in links:
            own = [job for job in self._in_engines_queue(link, now) if job.share == share]
            queued[link] = [j for j in self._pausable(own, now) if j.is_queued(now) or _may_pause_again(j)]
        in_engines = {job for jobs in queued.values() for job in jobs}
        running = (job for link in links for job in link.jobs.values() if job not in in_engines)
        allowed = (
            job
            for job in self._pausable(running, now)
            if (job.share == share if share else job.output_tokens)
            if job.started_at <= latest_start and _may_pause_again(job)
        )
        job = min(allowed, key=lambda job: (job.output_tokens and job.length, -job.started_at), default=None)
        if job is None or job.link is None:
            return max(queued.values(), key=len, default=[])
        job.fruitless_pauses = 0 if _has_progressed(job) else job.fruitless_pauses + 1
        return [job, *queued[job.link]]

    def _in_engines_queue(self, link: RankLink, now: float) -> list[Job]:
        """The newest first. An engine begins the oldest first, and preempts the newest for lack of KV.

        Its report can be a second old, so if its KV cache may be full, streams that stand still count too.
        """
        reported, queued = self._pool.waiting_in_engine(link), list[Job]()
        if not (reported or self._pool.is_overbooked(link)):
            return []
        stalled_before = max((job.last_token_at for job in link.jobs.values()), default=0) - STALLED_AFTER
        for job in reversed(link.jobs.values()):
            is_stalled = job.is_streamed and job.last_token_at < max(stalled_before, job.started_at)
            if not (is_stalled or (len(queued) < reported and job.is_queued(now))):
                break
            queued.append(job)
        return queued

    def _pausable(self, jobs: Iterable[Job], now: float) -> Iterable[Job]:
        return (job for job in jobs if not is_suspect(job) and self._can_pause(job, now))


def _has_progressed(job: Job) -> bool:
    return job.output_tokens - job.tokens_at_start >= MIN_PROGRESS


def _may_pause_again(job: Job) -> bool:
    return _has_progressed(job) or job.fruitless_pauses < MAX_FRUITLESS_PAUSES
