"""Puts jobs on ranks, and moves them when a rank goes."""

import itertools
import logging
import time

import zmq

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.job import Job
from fastdeploy_dp.gateway.link import Link
from fastdeploy_dp.gateway.tally import Tally
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.ledger import Column
from fastdeploy_dp.ipc.messages import Abort, FromRank, Output, Refusal
from fastdeploy_dp.routing.policies import POLICIES

_ENDINGS = {"stop": Column.ENDED_STOP, "length": Column.ENDED_LENGTH}

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, cfg: Config, tally: Tally, own_rank: int | None) -> None:
        self.links: dict[int, Link] = {}  # by rank
        self._tally = tally
        self._own_rank = own_rank
        self._policy = POLICIES[cfg.routing]
        self._failover_timeout = cfg.failover_timeout
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 4096)
        self._keys = itertools.count()
        self._turn = 0
        self._models: dict[str, str] = {}
        self._waiting: dict[Job, None] = {}  # for a rank to come back, or for their turn as a suspect
        self._on_trial: Job | None = None

    def follow(self, membership: Membership) -> None:
        self._models = membership.models
        members = {member.rank: member for member in membership.members}
        for rank, link in list(self.links.items()):
            member = members.get(rank)
            if member and member.announcement == link.announcement:
                link.member = member
            else:
                self._lose(link, crashed=bool(member and member.crashes > link.member.crashes))
        for rank, member in members.items():
            if member.announcement and rank not in self.links:
                row = self._tally.row(rank)
                self.links[rank] = Link(self._context, member, member.announcement, row, self._on_message)
        self.retry_waiting()

    def choose(self, model_version: str | None = None) -> Link | None:
        """The rank that the next request would go to."""
        usable = self._usable(model_version)
        if not usable:
            return None
        own = self.links.get(self._own_rank) if self._own_rank is not None else None
        if own in usable:
            return own
        return usable[
            self._policy(self._tally.open_sequences([link.member.rank for link in usable]), self._turn)
        ]

    def _usable(self, model_version: str | None) -> list[Link]:
        links = [
            link for link in self.links.values() if model_version in (None, link.announcement.model_version)
        ]
        ready = [link for link in links if link.member.state == "ready"]
        # A request that is bound to a model may have to use that model's last rank as it drains.
        return ready if ready or model_version is None else links

    def submit(self, job: Job) -> None:
        if not self._place(job):
            self._hold(job)

    def end(self, job: Job, ending: Column, *, running: bool = True) -> None:
        """The one way out for a job. `running` says whether its rank would go on with it."""
        if job.ended:
            return
        job.ended = True
        self._waiting.pop(job, None)
        row = self._tally.server if job.rank is None else self._tally.row(job.rank)
        row.add(ending)
        row.observe(Column.END_TO_END, time.monotonic() - job.arrived)
        if job.rank is not None and job.key is not None:
            link = self.links[job.rank]
            if running:
                link.send(Abort(job.key))
            del link.jobs[job.key]
            row.add(Column.OPEN, -1)
        self._end_trial(job)

    def retry_waiting(self) -> None:
        """Also called on a timer: another API server may have freed the place for a suspect."""
        now = time.monotonic()
        for job in list(self._waiting):
            if job.ended or self._place(job):
                self._waiting.pop(job, None)
            elif job.model_version not in self._models:
                self._fail(job, ApiError(503, "the model that began this answer is gone; send it again"))
            elif now - job.waiting_since > self._failover_timeout:
                limit = f"{self._failover_timeout:g} s (--failover-timeout)"
                self._fail(job, ApiError(503, f"no rank could take this request for {limit}; see /status"))

    def _hold(self, job: Job) -> None:
        job.waiting_since = time.monotonic()
        self._waiting[job] = None

    def _place(self, job: Job) -> bool:
        link = self._begin_trial(job) if job.is_suspect else self.choose(job.model_version)
        if link is None:
            return False
        self._turn += 1
        if job.rank is None:
            link.row.add(Column.REQUESTS)
        job.rank, job.key = link.member.rank, next(self._keys)
        link.jobs[job.key] = job
        link.row.add(Column.OPEN)
        link.send(job.attempt(job.key))
        return True

    def _begin_trial(self, job: Job) -> Link | None:
        """Suspects run one at a time in the whole deployment, so the next crash names the guilty one."""
        usable = [] if self._on_trial else self._usable(job.model_version)
        if not usable or not self._tally.reserve(Column.SUSPECTS, 1, limit=1):
            return None
        self._on_trial = job
        return min(usable, key=lambda link: link.member.rank)

    def _end_trial(self, job: Job) -> None:
        if job is self._on_trial:
            self._on_trial = None
            self._tally.server.add(Column.SUSPECTS, -1)

    def _lose(self, link: Link, *, crashed: bool) -> None:
        del self.links[link.member.rank]
        link.close()
        jobs = list(link.jobs.values())
        link.row.add(Column.OPEN, -len(jobs))
        guilty = self._on_trial if crashed and self._on_trial in jobs else None
        for job in jobs:
            job.key = None
            self._end_trial(job)
            if crashed:
                job.note_crash()
            if job is not guilty:
                link.row.add(Column.MOVED)
                self._hold(job)
        if guilty:
            message = f"{guilty.crashes} ranks crashed while they ran this request, so it was given up"
            self._fail(guilty, ApiError(500, message, code="request_crashes_ranks"))
        if jobs:
            log.info("rank %d is gone; moving %d sequences", link.member.rank, len(jobs) - bool(guilty))

    def _fail(self, job: Job, error: ApiError) -> None:
        self.end(job, Column.ENDED_ERROR, running=False)
        job.owner.on_failure(error)

    def _on_message(self, link: Link, message: FromRank) -> None:
        if isinstance(message, Refusal):
            if job := link.jobs.get(message.key):
                self._fail(job, ApiError(400, f"prompt: {message.reason}", "prompt"))
            return
        link.load = message.load
        now = time.monotonic()
        for output in message.outputs:
            job = link.jobs.get(output.key)
            if job and output.position == len(job.output):
                self._deliver(link, job, output, now)

    def _deliver(self, link: Link, job: Job, output: Output, now: float) -> None:
        row = link.row
        if job.output:
            row.observe(Column.INTER_TOKEN, now - job.last_token_at)
        else:
            row.observe(Column.FIRST_TOKEN, now - job.arrived)
            row.add(Column.PROMPT_TOKENS, len(job.prompt))
            row.add(Column.CACHED_TOKENS, output.cached_tokens)
        job.last_token_at = now
        if output.token is not None:
            job.output.append(output.token)
            row.add(Column.GENERATED_TOKENS)
        if finish := job.owner.on_output(job, output):
            self.end(job, _ENDINGS[finish], running=output.finish is None)
        elif job is self._on_trial and not job.is_suspect:
            self._end_trial(job)
