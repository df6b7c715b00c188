"""Puts jobs on ranks, and moves them when a rank goes or hands them off."""

import itertools
import logging
import time
from abc import ABC, abstractmethod

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.job import BaseJob
from fastdeploy_dp.gateway.link import Link
from fastdeploy_dp.gateway.placement import Place, Placer
from fastdeploy_dp.gateway.tally import Tally
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import Abort, FromRank, Greeting, Step
from fastdeploy_dp.ipc.sockets import ZmqContext

ENDINGS = {"stop": Column.ENDED_STOP, "length": Column.ENDED_LENGTH}

log = logging.getLogger(__name__)


class Dispatcher(ABC):
    _placer_kind = Placer

    def __init__(self, cfg: Config, tally: Tally, own_rank: int | None) -> None:
        self.links: dict[int, Link] = {}  # by rank
        self._tally = tally
        self._placer = self._placer_kind(cfg, tally, self.links, own_rank)
        self._failover_timeout = cfg.failover_timeout
        self._zmq_context = ZmqContext(cfg.cluster_secret)
        self._keys = itertools.count()
        self._models: dict[str, str] = {}
        self._waiting: dict[BaseJob, None] = {}  # for a rank to come back, or for their turn as a suspect
        self._on_trial: BaseJob | None = None

    def follow(self, membership: Membership) -> None:
        self._models = membership.models
        members = {member.rank: member for member in membership.members}
        for rank, link in list(self.links.items()):
            member = members.get(rank)
            if member and member.announcement == link.announcement:
                link.member = member
            else:
                self._evacuate(link, crashed=bool(member and member.crashes > link.member.crashes))
                self.links.pop(rank).close()
        for rank, member in members.items():
            if member.announcement and rank not in self.links:
                row = self._tally.row(rank)
                self.links[rank] = Link(self._zmq_context, member, member.announcement, row, self._on_message)
                self._brief(self.links[rank])
        self._placer.refresh()
        self.tick()

    def least_busy_model(self) -> str | None:
        """The model of the ready rank with the fewest of this server's jobs."""
        ready = [link for link in self.links.values() if link.member.state == "ready"]
        return min(ready, key=lambda link: len(link.jobs)).announcement.model_version if ready else None

    def submit(self, job: BaseJob) -> None:
        if not self._place(job):
            self._hold(job)

    def end(self, job: BaseJob, ending: Column, *, running: bool = True) -> None:
        """The one way out for a job. `running` says whether its rank would go on with it."""
        if job.ended:
            return
        job.ended = True
        self._waiting.pop(job, None)
        row = self._tally.server if job.rank is None else self._tally.row(job.rank)
        row.add(ending)
        row.observe(Column.END_TO_END, time.monotonic() - job.arrived)
        if job.rank is not None and job.key is not None:
            self._detach(self.links[job.rank], job, abort=running)
        self._return_lease(job)

    def tick(self) -> None:
        """Also called on a timer: another API server may have freed the place for a suspect."""
        self._placer.run_trials()
        now = time.monotonic()
        for job in list(self._waiting):
            if job.ended or self._place(job):
                self._waiting.pop(job, None)
            elif job.model_version not in self._models:
                self._fail(job, ApiError(503, "the model that began this answer is gone; send it again"))
            elif now - job.waiting_since > self._failover_timeout:
                limit = f"{self._failover_timeout:g} s (--failover-timeout)"
                self._fail(job, ApiError(503, f"no rank could take this request for {limit}; see /status"))

    def _hold(self, job: BaseJob) -> None:
        job.waiting_since = time.monotonic()
        self._waiting[job] = None

    def _place(self, job: BaseJob) -> bool:
        place = self._begin_trial(job) if job.is_suspect else self._placer.place(job)
        if place:
            self._start(job, place)
        return place is not None

    def _start(self, job: BaseJob, place: Place) -> None:
        link, row = place.link, place.link.row
        if job.rank is None:
            row.add(Column.REQUESTS)
        if place.use_ticket:
            row.add(Column.HANDED_OVER)
        else:
            self._return_lease(job)
        job.rank, job.key, job.backlog = link.member.rank, next(self._keys), place.uncached_tokens
        link.jobs[job.key] = job
        row.add(Column.OPEN)
        row.add(Column.PREFILL, job.backlog)
        link.send(job.attempt(job.key, hand_off=place.hand_off))

    def _detach(self, link: Link, job: BaseJob, *, abort: bool) -> None:
        assert job.key is not None
        if abort:
            link.send(Abort(job.key))
        del link.jobs[job.key]
        link.row.add(Column.OPEN, -1)
        link.row.add(Column.PREFILL, -job.backlog)
        job.key, job.backlog, job.is_steady = None, 0, False
        self._end_trial(job)

    def _return_lease(self, job: BaseJob) -> None:
        if lease := job.lease:
            job.lease = None
            link = self.links[lease.rank]
            link.lent.remove(job)
            link.send(Abort(lease.key))

    def _begin_trial(self, job: BaseJob) -> Place | None:
        """Suspects run one at a time in the whole deployment, so the next crash names the guilty one."""
        place = None if self._on_trial else self._placer.for_suspect(job)
        if place is None or not self._tally.reserve(Column.SUSPECTS, 1, limit=1):
            return None
        self._on_trial = job
        return place

    def _end_trial(self, job: BaseJob) -> None:
        if job is self._on_trial:
            self._on_trial = None
            self._tally.server.add(Column.SUSPECTS, -1)

    def _evacuate(self, link: Link, *, crashed: bool) -> None:
        """Takes everything off a rank that has gone, or has lost its connection and with it our requests."""
        self._placer.index.forget(link.member.rank)
        link.trying.clear()
        for job in list(link.lent):
            self._return_lease(job)
        jobs = list(link.jobs.values())
        guilty = self._on_trial if crashed and self._on_trial in jobs else None
        for job in jobs:
            self._detach(link, job, abort=True)
            if crashed:
                job.note_crash()
            if job is not guilty:
                self._move(link, job)
        if guilty:
            message = f"{guilty.crashes} ranks crashed while they ran this request, so it was given up"
            self._fail(guilty, ApiError(500, message, code="request_crashes_ranks"))
        if jobs:
            log.info("rank %d is gone; moving %d sequences", link.member.rank, len(jobs) - bool(guilty))

    def _move(self, link: Link, job: BaseJob) -> None:
        link.row.add(Column.MOVED)
        self._hold(job)

    def _fail(self, job: BaseJob, error: ApiError) -> None:
        self.end(job, Column.ENDED_ERROR, running=False)
        job.fail(error)

    def _on_message(self, link: Link, message: FromRank) -> None:
        if isinstance(message, Step):
            link.load = message.load
            self._placer.index.drop(link.member.rank, message.dropped)
            self._placer.index.store(link.member.rank, message.stored)
        elif isinstance(message, Greeting):
            if link.greeted:
                self._evacuate(link, crashed=False)
                self._brief(link)
            link.greeted, link.load = True, message.load
            self._placer.index.store(link.member.rank, message.stored)
        self._take(link, message)

    def _brief(self, link: Link) -> None:  # noqa: B027
        """Tells a rank, on a new connection, what it must know before any job."""

    @abstractmethod
    def _take(self, link: Link, message: FromRank) -> None:
        """Handles what is particular to the kind of engine."""
