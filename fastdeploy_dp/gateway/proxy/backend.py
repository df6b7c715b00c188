"""Sends requests to the ranks of an external engine, delivers their answers, and retries what fails."""

import secrets

from msgspec.structs import replace

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.backend import Backend
from fastdeploy_dp.gateway.dispatch.dispatcher import ENDINGS
from fastdeploy_dp.gateway.dispatch.job import Job
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_link import RankLink
from fastdeploy_dp.gateway.dispatch.rank_pool import RanksByRole
from fastdeploy_dp.gateway.proxy.disaggregation import place
from fastdeploy_dp.gateway.proxy.job import ProxyJob
from fastdeploy_dp.ipc import proxy
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import Adapters, FromRank

RETRIES = 2  # of a request that failed on a healthy engine


class ProxyBackend(Backend):
    _adapters = Adapters(0, {})

    # Starting a job.

    def start(self, job: Job, ranks: RanksByRole) -> bool:
        assert isinstance(job, ProxyJob)
        placement = place(job, self.pool, ranks, self.dispatcher.cfg.min_prefill_tokens)
        if placement is None:
            return False
        link, partner, headers = placement.link, placement.prefill_link, job.request.headers
        if partner:
            headers["x-request-id"] = secrets.token_hex(16)  # an engine may still know an earlier attempt's
        elif placement.is_prefill_only:
            headers.setdefault("x-request-id", secrets.token_hex(16))  # engines match the two requests by it
        request = replace(
            job.request,
            trail=job.resume_state if job.has_sent else None,
            registrations=(partner.announcement.registration, link.announcement.registration)
            if partner
            else None,
        )
        kv_fields, job.kv_fields = job.kv_fields, b""  # the KV that they name can be fetched only once
        job.attempt_has_output = False
        uncached = 0 if placement.has_kv else self.pool.uncached_tokens(job, link)
        key = self.dispatcher.assign(job, link, uncached, with_kv=placement.has_kv)
        link.channel.send(
            replace(request, key=key, is_prefill_leg=placement.is_prefill_only, added_fields=kv_fields)
        )
        if partner:
            self._start_prefill_job(job, request, partner)
        return True

    def _start_prefill_job(self, job: ProxyJob, request: proxy.ProxyRequest, link: RankLink) -> None:
        job.prefill_job = ProxyJob(
            backend=self,
            arrived=job.arrived,
            rank=job.rank,  # so that it does not count as another request
            listener=job.listener,
            request=job.request,
            decode_job=job,
        )
        key = self.dispatcher.assign(
            job.prefill_job, link, self.pool.uncached_tokens(job, link), with_kv=True
        )
        link.channel.send(replace(request, key=key, is_prefill_leg=True))

    def on_attempt_ended(self, job: Job) -> None:
        assert isinstance(job, ProxyJob)
        if job.decode_job:
            job.decode_job.prefill_job = None
        elif job.prefill_job:
            self.dispatcher.end_attempt(job.prefill_job, abort=True)

    # Its output.

    def on_message(self, link: RankLink, message: FromRank) -> None:
        if isinstance(message, proxy.ProxyOutputs):
            now = self.dispatcher.clock()
            for output in message.items:
                job = link.jobs.get(output.key)
                if not isinstance(job, ProxyJob):
                    continue
                if isinstance(output, proxy.StreamChunk):
                    self._on_chunk(link, job, output, now)
                else:
                    self._on_other_output(link, job, output)

    def _on_chunk(self, link: RankLink, job: ProxyJob, chunk: proxy.StreamChunk, now: float) -> None:
        if job.uncached_tokens:
            self.dispatcher.note_prefill_done(job, link)
        if chunk.tokens:
            if job.tokens:
                link.counters.observe(Column.INTER_TOKEN, now - job.last_token_at)
            else:
                link.counters.observe(Column.FIRST_TOKEN, now - job.arrived)
            job.last_token_at = now
            link.counters.add(Column.GENERATED_TOKENS, chunk.tokens)
        job.record(chunk)
        job.listener.on_events(chunk.data)
        if job.crashes and not is_suspect(job):
            self.dispatcher.quarantine.leave(job)

    def _on_other_output(self, link: RankLink, job: ProxyJob, output: proxy.ProxyOutput) -> None:
        match output:
            case proxy.StreamStart() if not job.has_sent:
                job.resume_state = output.trail
            case proxy.FullResponse():
                job.listener.on_full_response(output)
            case proxy.ResponseEnd():
                self._on_end(link, job, output)
            case proxy.PrefillResult():
                self._on_prefill_result(job, output)
            case proxy.ProxyFailure():
                self.dispatcher.end_attempt(job, abort=False)
                job.excluded_rank = link.rank
                self._on_failure(job, output)

    def _on_end(self, link: RankLink, job: ProxyJob, end: proxy.ResponseEnd) -> None:
        link.counters.add(Column.PROMPT_TOKENS, end.prompt_tokens)
        link.counters.add(Column.CACHED_TOKENS, end.cached_tokens)
        link.counters.add(Column.GENERATED_TOKENS, max(end.completion_tokens - job.tokens, 0))
        self.dispatcher.finish(job, ENDINGS[end.reason], abort=False)
        completion_tokens = end.completion_tokens or job.tokens
        job.listener.on_end(f"prompt_tokens={end.prompt_tokens} completion_tokens={completion_tokens}")

    def _on_prefill_result(self, job: ProxyJob, result: proxy.PrefillResult) -> None:
        self.dispatcher.end_attempt(job, abort=False)
        if job.decode_job is None:
            job.kv_fields = result.added_fields
            self.dispatcher.submit(job)
        elif decode_link := job.decode_job.link:
            decode_link.channel.send(proxy.PrefillFinished(job.decode_job.key))

    # Failures.

    def on_attempt_lost(self, job: Job, link: RankLink) -> None:
        assert isinstance(job, ProxyJob)
        lost = f"rank {link.rank} was lost"
        if job.decode_job:
            self._on_failure(job, proxy.ProxyFailure(0, f"prefill {lost}", False, None))
        elif job.can_move:
            self.dispatcher.retry(job)
        else:
            message = f"{lost} in the middle of this answer, which another cannot continue; send it again"
            self.dispatcher.fail(job, ApiError(502, message, code="stream_interrupted"))

    def _on_failure(self, job: ProxyJob, failure: proxy.ProxyFailure) -> None:
        if job.decode_job:
            job = job.decode_job
            if job.attempt_has_output or job.link is None:
                return  # the decode rank no longer needs its partner
            self.dispatcher.end_attempt(job, abort=True)
        job.failures += 1
        if not failure.is_clients and job.can_move and job.failures <= RETRIES:
            self.dispatcher.retry(job)
            return
        if failure.answer:
            job.listener.on_full_response(failure.answer)
        self.dispatcher.fail(job, ApiError(failure.answer.status if failure.answer else 502, failure.reason))

    # LoRA adapters, which every rank must have.

    def on_membership(self, membership: Membership) -> None:
        if membership.adapters != self._adapters:
            self._adapters = membership.adapters
            for link in self.pool.links.values():
                self.on_connected(link)

    def on_connected(self, link: RankLink) -> None:
        if self._adapters.changed_ns:
            link.channel.send(self._adapters)
