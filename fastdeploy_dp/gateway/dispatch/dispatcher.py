"""Owns every open job: starts it on a rank, moves it when that rank goes, and ends it exactly once.

It has no socket and no clock of its own, so tests can drive it with simulated ranks.
"""

import itertools
import logging
from collections.abc import Callable
from functools import partial

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.backend import Backend
from fastdeploy_dp.gateway.dispatch.counters import SharedCounters
from fastdeploy_dp.gateway.dispatch.job import Job
from fastdeploy_dp.gateway.dispatch.moves import Move
from fastdeploy_dp.gateway.dispatch.quarantine import Quarantine, is_suspect, note_crash
from fastdeploy_dp.gateway.dispatch.rank_link import Connect, RankLink
from fastdeploy_dp.ipc.control import Announcement, Member, Membership
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import Abort, FromRank, Greeting, Step
from fastdeploy_dp.ipc.proxy import StrategyName

ENDINGS = {"stop": Column.ENDED_STOP, "length": Column.ENDED_LENGTH}

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        cfg: Config,
        counters: SharedCounters,
        make_backend: Callable[["Dispatcher"], Backend],
        connect: Connect,
        clock: Callable[[], float],
        own_rank: int | None = None,
    ) -> None:
        self.cfg = cfg
        self.counters = counters
        self.clock = clock
        self.own_rank = own_rank  # with one API server per rank, the one that this server prefers
        self.backends: dict[str, Backend] = {}  # by model version
        self.links: dict[int, RankLink] = {}  # by rank number
        self.quarantine = Quarantine(counters)
        self._make_backend = make_backend
        self._connect = connect
        self._keys = itertools.count()
        self._waiting: dict[Job, None] = {}  # in order of arrival

    # For the API server.

    def follow(self, membership: Membership) -> None:
        """Closes the links to ranks that have gone, moves their jobs, and connects to new ranks."""
        for version in membership.models.keys() - self.backends.keys():
            self.backends[version] = self._make_backend(self)
        members = {member.rank: member for member in membership.members}
        for link in list(self.links.values()):
            member = members.get(link.rank)
            if member and member.announcement and member.id == link.member.id:
                link.member = member
            else:
                self._close(link, crashed=_has_crashed(link.member, member))
        for member in membership.members:
            announcement = member.announcement
            if announcement and member.rank not in self.links and announcement.model_version in self.backends:
                self._open(member, announcement)
        for version, backend in list(self.backends.items()):
            backend.pool.refresh()
            backend.on_membership(membership)
            if version not in membership.models and not backend.pool.links:
                del self.backends[version]
        self.tick()

    def submit(self, job: Job) -> None:
        if not self._try_start(job):
            self._enqueue(job)

    def finish(self, job: Job, ending: Column, *, abort: bool = True) -> None:
        """The one way in which a job ends. Pass `abort=False` if its rank has already stopped it."""
        if job.ended:
            return
        job.ended = True
        self._waiting.pop(job, None)
        counters = self.counters.server if job.rank is None else self.counters.row(job.rank)
        counters.add(ending)
        counters.observe(Column.END_TO_END, self.clock() - job.arrived)
        if job.move:
            job.move.count(self.counters.server, job.output_tokens, ending)
        self.end_attempt(job, abort=abort)
        job.backend.on_job_ended(job)

    def tick(self) -> None:
        """Tries the waiting jobs again. Call it on a timer too, for deadlines and other servers' changes."""
        now, backends = self.clock(), self.backends.values()
        for backend in backends:
            backend.tick(now)
        for job in list(self._waiting):
            if job.ended or self._try_start(job):
                self._waiting.pop(job, None)
            elif job.backend not in backends:
                self.fail(job, ApiError(503, "the model that began this answer is gone; send it again"))
            elif now - job.waiting_since > self.cfg.failover_timeout:
                limit = f"{self.cfg.failover_timeout:g} s (--failover-timeout)"
                self.fail(job, ApiError(503, f"no rank could take this request for {limit}; see /status"))

    def busy_ranks(self) -> list[int]:
        return [rank for rank, link in self.links.items() if link.backend.is_using(link)]

    def least_busy_version(self, required_name: str | None) -> str | None:
        """The model version of the ready rank that has the fewest of this server's jobs."""
        ready = [
            link
            for link in self.links.values()
            if link.member.state == "ready" and required_name in (None, *link.announcement.models)
        ]
        return min(ready, key=lambda link: len(link.jobs)).announcement.model_version if ready else None

    # For backends.

    def assign(self, job: Job, link: RankLink, uncached_tokens: int, *, with_kv: bool = False) -> int:
        """Begins an attempt, and returns its key. `with_kv` means that a prefill rank has done the prompt."""
        if job.rank is None:
            link.counters.add(Column.REQUESTS)
        if with_kv:
            link.counters.add(Column.HANDED_OVER)
        job.link, job.rank, job.key, job.uncached_tokens = link, link.rank, next(self._keys), uncached_tokens
        link.jobs[job.key] = job
        link.counters.add(Column.OPEN)
        link.counters.add(Column.PREFILL, uncached_tokens)
        return job.key

    def note_prefill_done(self, job: Job, link: RankLink) -> None:
        link.counters.add(Column.PREFILL, -job.uncached_tokens)
        job.uncached_tokens = 0

    def end_attempt(self, job: Job, *, abort: bool) -> None:
        """Takes the job off its rank, if it has one."""
        if (link := job.link) is None:
            return
        if abort:
            link.channel.send(Abort(job.key))
        del link.jobs[job.key]
        job.link = None
        link.counters.add(Column.OPEN, -1)
        self.note_prefill_done(job, link)
        self.quarantine.leave(job)
        job.backend.on_attempt_ended(job)

    def retry(self, job: Job, strategy: StrategyName) -> None:
        """The next tick starts the job again. `strategy` is for a job that already has output."""
        self.counters.row(job.rank or 0).add(Column.MOVED)
        self.note_move(job, strategy if job.output_tokens else "resend")
        self._enqueue(job)

    def note_move(self, job: Job, strategy: StrategyName) -> None:
        if job.move:
            job.move.count(self.counters.server, job.output_tokens, None)
        job.move = Move(strategy, job.output_tokens)

    def fail(self, job: Job, error: ApiError) -> None:
        self.finish(job, Column.ENDED_ERROR, abort=False)
        job.report_failure(error)

    # Starting jobs.

    def _try_start(self, job: Job) -> bool:
        ranks = job.backend.pool.ranks_for(job)
        if ranks is None or (is_suspect(job) and not self.quarantine.try_enter(job)):
            return False
        if not (started := job.backend.start(job, ranks)):
            self.quarantine.leave(job)
        return started

    def _enqueue(self, job: Job) -> None:
        job.waiting_since = self.clock()
        self._waiting[job] = None

    # Links.

    def _open(self, member: Member, announcement: Announcement) -> None:
        backend = self.backends[announcement.model_version]
        link = RankLink(member, announcement, backend, self.counters.row(member.rank))
        link.channel = self._connect(announcement.address, partial(self._on_message, link))
        self.links[link.rank] = backend.pool.links[link.rank] = link
        backend.on_connected(link)

    def _close(self, link: RankLink, *, crashed: bool) -> None:
        self._fail_over(link, crashed=crashed)
        del self.links[link.rank], link.backend.pool.links[link.rank]
        link.backend.pool.refresh()
        link.channel.close()

    def _fail_over(self, link: RankLink, *, crashed: bool) -> None:
        """Takes all jobs off a rank that has gone, or that has lost its connection and our jobs with it."""
        link.backend.pool.index.forget(link.rank)
        link.backend.on_disconnected(link)
        jobs = list(link.jobs.values())
        culprit = self.quarantine.job if crashed and self.quarantine.job in jobs else None
        for job in jobs:
            self.end_attempt(job, abort=True)
            if crashed:
                note_crash(job)
            if job is not culprit:
                link.backend.on_attempt_lost(job, link)
        if culprit:
            message = f"{culprit.crashes} ranks crashed while they ran this request, so it was given up"
            self.fail(culprit, ApiError(500, message, code="request_crashes_ranks"))
        if jobs:
            log.info("rank %d is gone; moving %d sequences", link.rank, len(jobs) - bool(culprit))

    def _on_message(self, link: RankLink, message: FromRank) -> None:
        index = link.backend.pool.index
        if isinstance(message, Step):
            link.load = message.load
            index.drop(link.rank, message.dropped)
            index.store(link.rank, message.stored)
        elif isinstance(message, Greeting):
            if link.has_greeted:
                self._fail_over(link, crashed=False)
                link.backend.on_connected(link)
            link.has_greeted, link.load = True, message.load
            index.store(link.rank, message.stored)
        link.backend.on_message(link, message)


def _has_crashed(before: Member, now: Member | None) -> bool:
    """Another slot that has taken the rank's number says nothing about how the rank ended."""
    if now is None or now.id is None or before.id is None:
        return False
    return (now.id.node, now.id.slot) == (before.id.node, before.id.slot) and now.crashes > before.crashes
