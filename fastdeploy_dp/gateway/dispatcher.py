"""Puts jobs on ranks, and moves them when a rank goes or hands them off."""

import itertools
import logging
import time

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.job import Job, Lease
from fastdeploy_dp.gateway.link import Link
from fastdeploy_dp.gateway.placement import Place, Placer
from fastdeploy_dp.gateway.tally import Tally
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.ledger import Column
from fastdeploy_dp.ipc.messages import Abort, FromRank, Greeting, Output, Step, Ticket, Tried
from fastdeploy_dp.ipc.wire import Wire

_ENDINGS = {"stop": Column.ENDED_STOP, "length": Column.ENDED_LENGTH}

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, cfg: Config, tally: Tally, own_rank: int | None) -> None:
        self.links: dict[int, Link] = {}  # by rank
        self._tally = tally
        self._placer = Placer(cfg, tally, self.links, own_rank)
        self._failover_timeout = cfg.failover_timeout
        self._wire = Wire(cfg.cluster_secret)
        self._keys = itertools.count()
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
                self._evacuate(link, crashed=bool(member and member.crashes > link.member.crashes))
                self.links.pop(rank).close()
        for rank, member in members.items():
            if member.announcement and rank not in self.links:
                row = self._tally.row(rank)
                self.links[rank] = Link(self._wire, member, member.announcement, row, self._on_message)
        self._placer.refresh()
        self.tick()

    def least_busy_model(self) -> str | None:
        """The model of the ready rank with the fewest of this server's jobs."""
        ready = [link for link in self.links.values() if link.member.state == "ready"]
        return min(ready, key=lambda link: len(link.jobs)).announcement.model_version if ready else None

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

    def _hold(self, job: Job) -> None:
        job.waiting_since = time.monotonic()
        self._waiting[job] = None

    def _place(self, job: Job) -> bool:
        place = self._begin_trial(job) if job.is_suspect else self._placer.place(job)
        if place is None:
            return False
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
        return True

    def _detach(self, link: Link, job: Job, *, abort: bool) -> None:
        assert job.key is not None
        if abort:
            link.send(Abort(job.key))
        del link.jobs[job.key]
        link.row.add(Column.OPEN, -1)
        link.row.add(Column.PREFILL, -job.backlog)
        job.key, job.backlog = None, 0
        self._end_trial(job)

    def _return_lease(self, job: Job) -> None:
        if lease := job.lease:
            job.lease = None
            link = self.links[lease.rank]
            link.lent.remove(job)
            link.send(Abort(lease.key))

    def _begin_trial(self, job: Job) -> Place | None:
        """Suspects run one at a time in the whole deployment, so the next crash names the guilty one."""
        place = None if self._on_trial else self._placer.for_suspect(job)
        if place is None or not self._tally.reserve(Column.SUSPECTS, 1, limit=1):
            return None
        self._on_trial = job
        return place

    def _end_trial(self, job: Job) -> None:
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
        if isinstance(message, Step):
            self._on_step(link, message)
        elif isinstance(message, Greeting):
            if link.greeted:
                self._evacuate(link, crashed=False)
            link.greeted, link.load = True, message.load
            self._placer.index.store(link.member.rank, message.stored)
        elif isinstance(message, Tried):
            link.trying.discard(message.source_token)
            if link.trials.get(message.source_token) != message:
                link.trials[message.source_token] = message
                if not message.worked:
                    log.warning(
                        "rank %d cannot fetch KV from a prefill rank: %s", link.member.rank, message.detail
                    )
                self._placer.refresh()
                self.tick()
        elif job := link.jobs.get(message.key):
            self._fail(job, ApiError(400, f"prompt: {message.reason}", "prompt"))

    def _on_step(self, link: Link, step: Step) -> None:
        link.load = step.load
        self._placer.index.drop(link.member.rank, step.dropped)
        self._placer.index.store(link.member.rank, step.stored)
        now = time.monotonic()
        for output in step.outputs:
            job = link.jobs.get(output.key)
            if job and output.position == len(job.output):
                self._deliver(link, job, output, now)

    def _deliver(self, link: Link, job: Job, output: Output, now: float) -> None:
        row = link.row
        if job.backlog or job.lease:  # the first output of this attempt
            row.add(Column.PREFILL, -job.backlog)
            job.backlog = 0
            self._return_lease(job)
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
        elif output.lease is not None and (peer := link.announcement.kv_peer):
            self._detach(link, job, abort=False)
            job.lease = Lease(link.member.rank, output.key, Ticket(peer, output.lease))
            link.lent.add(job)
            self.submit(job)
        elif job is self._on_trial and not job.is_suspect:
            self._end_trial(job)
