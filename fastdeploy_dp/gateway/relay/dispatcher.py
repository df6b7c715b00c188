"""Delivers an external engine's answers to their jobs, and decides what a failure means for each."""

import time

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatcher import ENDINGS, Dispatcher
from fastdeploy_dp.gateway.job import BaseJob
from fastdeploy_dp.gateway.link import Link
from fastdeploy_dp.gateway.placement import Place
from fastdeploy_dp.gateway.relay.job import RelayJob
from fastdeploy_dp.gateway.relay.placement import RelayPlacer
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import Adapters, FromRank
from fastdeploy_dp.ipc.proxy import (
    FullResponse,
    PrefillFinished,
    PrefillResult,
    ProxyFailure,
    ProxyOutput,
    ProxyOutputs,
    ResponseEnd,
    StreamChunk,
    StreamStart,
)

RETRIES = 2  # of a request that failed on a healthy engine


class RelayDispatcher(Dispatcher):
    _placer_kind = RelayPlacer
    _adapters = Adapters(0, {})

    def follow(self, membership: Membership) -> None:
        changed, self._adapters = membership.adapters != self._adapters, membership.adapters
        for link in self.links.values() if changed else ():
            self._brief(link)
        super().follow(membership)

    def _brief(self, link: Link) -> None:
        if self._adapters.changed_ns:
            link.send(self._adapters)

    def _start(self, job: BaseJob, place: Place) -> None:
        assert isinstance(job, RelayJob)
        job.registrations, job.is_answering = None, False
        if beside := place.beside:
            job.registrations = beside.link.announcement.registration, place.link.announcement.registration
            job.order.headers.pop("x-request-id", None)  # an engine may still know an earlier attempt by it
        super()._start(job, place)
        if beside:
            job.prefill_leg = RelayJob(
                model_version=job.model_version,
                arrived=job.arrived,
                rank=job.rank,  # so that it does not count as another request
                owner=job.owner,
                order=job.order,
                has_sent=job.has_sent,
                trail=job.trail,
                registrations=job.registrations,
                main=job,
            )
            super()._start(job.prefill_leg, Place(beside.link, beside.uncached_tokens, True, use_ticket=True))

    def _detach(self, link: Link, job: BaseJob, *, abort: bool) -> None:
        assert isinstance(job, RelayJob)
        super()._detach(link, job, abort=abort)
        if job.main:
            job.main.prefill_leg = None
        elif (leg := job.prefill_leg) and leg.rank is not None:
            self._detach(self.links[leg.rank], leg, abort=True)

    def _move(self, link: Link, job: BaseJob) -> None:
        assert isinstance(job, RelayJob)
        lost = f"rank {link.member.rank} was lost"
        if job.main:
            self._on_failure(job.main, ProxyFailure(0, f"prefill {lost}", False, None), by_prefill_leg=True)
        elif job.can_move:
            super()._move(link, job)
        else:
            message = f"{lost} in the middle of this answer, which another cannot continue; send it again"
            self._fail(job, ApiError(502, message, code="stream_interrupted"))

    def _take(self, link: Link, message: FromRank) -> None:
        if isinstance(message, ProxyOutputs):
            now = time.monotonic()
            for item in message.items:
                job = link.jobs.get(item.key)
                if not isinstance(job, RelayJob):
                    continue
                if isinstance(item, StreamChunk):
                    self._on_part(link, job, item, now)
                else:
                    self._on_other(link, job, item)

    def _on_part(self, link: Link, job: RelayJob, part: StreamChunk, now: float) -> None:
        if job.backlog:
            link.row.add(Column.PREFILL, -job.backlog)
            job.backlog = 0
        if part.tokens:
            if job.tokens:
                link.row.observe(Column.INTER_TOKEN, now - job.last_token_at)
            else:
                link.row.observe(Column.FIRST_TOKEN, now - job.arrived)
            job.last_token_at = now
            link.row.add(Column.GENERATED_TOKENS, part.tokens)
        job.note(part)
        job.owner.on_part(part.data)
        if job is self._on_trial and not job.is_suspect:
            self._end_trial(job)

    def _on_other(self, link: Link, job: RelayJob, item: ProxyOutput) -> None:
        if isinstance(item, StreamStart) and not job.has_sent:
            job.trail = item.trail
        elif isinstance(item, FullResponse):
            job.owner.on_whole(item)
        elif isinstance(item, ResponseEnd):
            link.row.add(Column.PROMPT_TOKENS, item.prompt_tokens)
            link.row.add(Column.CACHED_TOKENS, item.cached_tokens)
            link.row.add(Column.GENERATED_TOKENS, max(item.completion_tokens - job.tokens, 0))
            self.end(job, ENDINGS[item.reason], running=False)
            completion_tokens = item.completion_tokens or job.tokens
            job.owner.on_end(f"prompt_tokens={item.prompt_tokens} completion_tokens={completion_tokens}")
        elif isinstance(item, PrefillResult):
            self._detach(link, job, abort=False)
            if not job.main:
                job.added_fields = item.added_fields
                self.submit(job)
            elif job.main.rank is not None and job.main.key is not None:
                self.links[job.main.rank].send(PrefillFinished(job.main.key))
        elif isinstance(item, ProxyFailure):
            self._detach(link, job, abort=False)
            job.shunned_rank = job.rank
            self._on_failure(job.main or job, item, by_prefill_leg=job.main is not None)

    def _on_failure(self, job: RelayJob, failure: ProxyFailure, *, by_prefill_leg: bool) -> None:
        if by_prefill_leg:
            if job.is_answering or job.rank is None or job.key is None:
                return  # the decode rank has all that it needs
            self._detach(self.links[job.rank], job, abort=True)
        job.failures += 1
        if not failure.is_clients and job.can_move and job.failures <= RETRIES:
            self._tally.row(job.rank or 0).add(Column.MOVED)
            self._hold(job)  # for the next tick, which gives the engine a moment
            return
        if failure.answer:
            job.owner.on_whole(failure.answer)
        self._fail(job, ApiError(failure.answer.status if failure.answer else 502, failure.reason))
