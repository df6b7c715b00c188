"""Sends requests to the ranks of an external engine, delivers their answers, and retries what fails."""

import asyncio
import secrets
from functools import partial

from msgspec.structs import replace

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.dispatcher import ENDINGS, Backend, Dispatcher
from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_pool import RanksByRole
from fastdeploy_dp.gateway.http.record import TokenCounts
from fastdeploy_dp.gateway.proxy.direct import DirectStreams
from fastdeploy_dp.gateway.proxy.disaggregation import place
from fastdeploy_dp.gateway.proxy.job import ProxyJob
from fastdeploy_dp.gateway.proxy.retries import RetryPolicy
from fastdeploy_dp.host.open_files import direct_stream_limit
from fastdeploy_dp.ipc import proxy
from fastdeploy_dp.ipc.control import FINISH_IN_PLACE, Membership
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import Adapters, EngineAnswer, EngineCall, FromRank, Greeting


class ProxyBackend(Backend):
    def __init__(self, dispatcher: Dispatcher, cfg: Config, model: int = 0) -> None:
        super().__init__(dispatcher, cfg, model)
        self._calls: dict[int, asyncio.Future[EngineAnswer]] = {}  # by key
        self._adapters = Adapters(0, {})
        self._draining_since: dict[RankLink, float] = {}
        self._retries = RetryPolicy(self.pool)
        self._direct: dict[RankLink, DirectStreams] = {}
        self._direct_room = direct_stream_limit()

    # Starting a job.

    def start(self, job: Job, ranks: RanksByRole) -> bool:
        assert isinstance(job, ProxyJob)
        placement = place(job, self.pool, ranks, self.cfg.min_prefill_tokens)
        if placement is None:
            return False
        link, partner, headers = placement.link, placement.prefill_link, job.request.headers
        if partner:
            headers["x-request-id"] = secrets.token_hex(16)  # an engine may still know an earlier attempt's
        elif placement.is_prefill_only:
            headers.setdefault("x-request-id", secrets.token_hex(16))  # engines match the two requests by it
        request = replace(
            job.request,
            sent_events=job.sent_events.blocks() if job.has_sent and job.sent_events else None,
            registrations=(partner.announcement.registration, link.announcement.registration)
            if partner
            else None,
        )
        kv_fields, job.kv_fields = job.kv_fields, b""  # the KV that they name can be fetched only once
        job.attempt_has_output = False
        uncached = 0 if placement.has_kv else self.pool.uncached_tokens(job, link)
        job.is_direct = (
            link in self._direct and self._direct_room > 0 and self._direct[link].can_take(job, link)
        )
        key = self.dispatcher.assign(job, link, uncached, with_kv=placement.has_kv)
        request = replace(request, key=key)
        if job.is_direct:
            self._direct_room -= 1
            self._direct[link].start(request)
            self.pool.index.store(link.rank, request.blocks)
        else:
            link.channel.send(
                replace(request, is_prefill_leg=placement.is_prefill_only, added_fields=kv_fields)
            )
        if partner:
            self._start_prefill_job(job, request, partner)
        return True

    def _start_prefill_job(self, job: ProxyJob, request: proxy.ProxyRequest, link: RankLink) -> None:
        job.prefill_job = ProxyJob(
            version=self.version,
            dispatcher=self.dispatcher,
            arrived=job.arrived,
            rank=job.rank,  # so that it does not count as another request
            listener=job.listener,
            request=job.request,
            decode_job=job,
        )
        key = self.dispatcher.assign(
            job.prefill_job, link, self.pool.uncached_tokens(job, link), with_kv=True
        )
        job.attempts.insert(-1, job.prefill_job.attempts[0])  # the last one must be the job's own
        link.channel.send(replace(request, key=key, is_prefill_leg=True))

    def send_probe(self, link: RankLink, key: int) -> None:
        path, body = link.announcement.probe or ("/health", "")
        headers = {"content-type": "application/json"}
        link.channel.send(proxy.ProxyRequest(key, "POST" if body else "GET", path, headers, body.encode()))

    async def engine_metrics(self, link: RankLink) -> EngineAnswer:
        """Cancel it to give up."""
        key = self.dispatcher.new_key()
        self._calls[key] = asyncio.get_running_loop().create_future()
        link.channel.send(EngineCall(key, "GET", "/metrics"))
        try:
            return await self._calls[key]
        finally:
            del self._calls[key]

    def abort(self, job: Job, link: RankLink) -> None:
        assert isinstance(job, ProxyJob)
        if not job.is_direct:
            super().abort(job, link)
        elif link in self._direct:
            self._direct[link].cancel(job.key)

    def on_job_ended(self, job: Job) -> None:
        self._retries.on_request()

    def on_attempt_ended(self, job: Job) -> None:
        assert isinstance(job, ProxyJob)
        job.is_decoding = False
        self._direct_room += job.is_direct
        if job.decode_job:
            job.decode_job.prefill_job = None
        elif job.prefill_job:
            self.dispatcher.end_attempt(job.prefill_job, abort=True)

    # Its output.

    def on_message(self, link: RankLink, message: FromRank) -> None:
        if isinstance(message, proxy.ProxyOutputs):
            self._on_outputs(link, message.items)
        elif (
            isinstance(message, Greeting)
            and message.engine
            and link.announcement.address.startswith("ipc://")
        ):
            self._direct[link] = DirectStreams(link, self, message.engine, partial(self._on_outputs, link))
        elif isinstance(message, EngineAnswer) and (call := self._calls.get(message.key)) and not call.done():
            call.set_result(message)

    def _on_outputs(self, link: RankLink, outputs: list[proxy.ProxyOutput]) -> None:
        now, jobs = self.dispatcher.clock(), link.jobs
        since: dict[float, int] = {}  # how many ordinary tokens follow one from each time
        for output in outputs:
            job = jobs.get(output.key)
            if type(job) is not ProxyJob:
                if isinstance(output, proxy.ResponseEnd | proxy.ProxyFailure):
                    error = output.reason if isinstance(output, proxy.ProxyFailure) else None
                    self.dispatcher.probes.on_answer(output.key, error)
            elif type(output) is not proxy.StreamChunk:
                self._on_other_output(link, job, output)
            elif job.is_decoding and output.tokens == 1:
                # Nearly all tokens come this way, and we count them together.
                since[job.last_token_at] = since.get(job.last_token_at, 0) + 1
                job.last_token_at = now
                job.record(output)
                job.listener.on_events(output.data)
            else:
                self._on_chunk(link, job, output, now)
        for time, tokens in since.items():
            link.counters.add(Column.GENERATED_TOKENS, tokens)
            link.counters.observe(Column.INTER_TOKEN, now - time, tokens)

    def _on_chunk(self, link: RankLink, job: ProxyJob, chunk: proxy.StreamChunk, now: float) -> None:
        self.dispatcher.note_prefill_done(job, link)
        if chunk.tokens:
            if job.tokens:
                link.counters.observe(Column.INTER_TOKEN, now - job.last_token_at)
            else:
                self.dispatcher.note_first_token(job, link, now)
            job.last_token_at = now
            link.counters.add(Column.GENERATED_TOKENS, chunk.tokens)
        job.record(chunk)
        job.listener.on_events(chunk.data)
        self.dispatcher.note_progress(job)
        self._blame_earlier_ranks(link, job)
        job.is_decoding = bool(job.tokens) and not is_suspect(job)

    def _blame_earlier_ranks(self, link: RankLink, job: ProxyJob) -> None:
        for earlier in set(job.faulty_links) - {link}:
            self.dispatcher.outliers.on_served_elsewhere(earlier)
        job.failed_on = job.faulty_links = ()

    def _on_other_output(self, link: RankLink, job: ProxyJob, output: proxy.ProxyOutput) -> None:
        match output:
            case proxy.StreamProtection():
                job.protect(output.mode)
            case proxy.StreamResumed() if job.move:
                job.move.strategy = output.strategy
            case proxy.FullResponse():
                job.listener.on_full_response(output)
            case proxy.ResponseEnd():
                self._on_end(link, job, output)
            case proxy.PrefillResult():
                self._on_prefill_result(job, output)
            case proxy.ProxyFailure():
                self._on_failure(link, job, output)

    def _on_end(self, link: RankLink, job: ProxyJob, end: proxy.ResponseEnd) -> None:
        link.counters.add(Column.PROMPT_TOKENS, end.prompt_tokens)
        link.counters.add(Column.CACHED_TOKENS, end.cached_tokens)
        link.counters.add(Column.GENERATED_TOKENS, max(end.completion_tokens - job.tokens, 0))
        if job.is_direct:
            self._direct[link].note_answer(end)
        if job.first_token_at is None:  # it was not streamed
            link.counters.observe(Column.QUEUE, job.queued)
        job.tokens = max(end.completion_tokens, job.tokens)
        self._blame_earlier_ranks(link, job)
        self.dispatcher.finish(job, ENDINGS[end.reason], abort=False)
        job.listener.on_end(TokenCounts(end.prompt_tokens, end.cached_tokens, job.tokens))

    def _on_prefill_result(self, job: ProxyJob, result: proxy.PrefillResult) -> None:
        self.dispatcher.end_attempt(job, abort=False)
        if job.decode_job is None:
            job.kv_fields = result.added_fields
            self.dispatcher.submit(job)
        elif decode_link := job.decode_job.link:
            decode_link.channel.send(proxy.PrefillFinished(job.decode_job.key))

    # Failures.

    def on_disconnected(self, link: RankLink) -> None:
        if link in self._direct:
            self._direct.pop(link).close()

    def on_attempt_lost(self, job: Job, link: RankLink) -> None:
        assert isinstance(job, ProxyJob)
        if job.decode_job and not self._stop_partner(job := job.decode_job):
            return
        if self._can_move(job):
            self._move(job)
        else:
            self.dispatcher.note_move(job, "none")
            message = (
                f"rank {link.rank} was lost in the middle of this answer, which another cannot continue; "
                "send it again"
            )
            self.dispatcher.fail(job, ApiError(502, message, code="stream_interrupted"))

    def _stop_partner(self, decode_job: ProxyJob) -> bool:
        """After a prefill rank has failed. False if the decode rank no longer needs it."""
        if decode_job.attempt_has_output or decode_job.link is None:
            return False
        self.dispatcher.end_attempt(decode_job, abort=True)
        return True

    def _on_failure(self, link: RankLink, job: ProxyJob, failure: proxy.ProxyFailure) -> None:
        why = "the engine refused it" if failure.is_clients else failure.reason
        self.dispatcher.end_attempt(job, abort=False, failure=why)
        if job.decode_job and not self._stop_partner(job := job.decode_job):
            return
        job.failed_on += (link,)
        if not (failure.is_clients or failure.is_busy):
            job.faulty_links += (link,)
            self.dispatcher.outliers.on_failure(link, failure.reason)
        if self._can_move(job) and self._retries.allows(job, failure):
            self._move(job)
            self.dispatcher.submit(job)
            return
        if failure.answer:
            job.listener.on_full_response(failure.answer)
        status = failure.answer.status if failure.answer else 502
        code = "stream_interrupted" if job.has_sent and not failure.answer else None
        self.dispatcher.fail(job, ApiError(status, failure.reason, code=code))

    def _can_move(self, job: ProxyJob) -> bool:
        """An adapter that has been loaded anew under the same name is another model."""
        if job.has_sent and job.adapter and self._adapters.calls.get(job.adapter[0]) != job.adapter[1]:
            return False
        return job.can_move

    def _move(self, job: ProxyJob) -> None:
        self.dispatcher.retry(job, "none")  # the new rank will say which strategy it uses

    def tick(self, now: float) -> None:
        for streams in self._direct.values():
            streams.report(now)
        self._move_off_draining_ranks(now)

    # Planned restarts.

    def _move_off_draining_ranks(self, now: float) -> None:
        """Moves the streams that can be continued off draining ranks. The others get to finish there."""
        draining = [link for link in self.pool.links.values() if link.member.state == "draining"]
        self._draining_since = {link: self._draining_since.get(link, now) for link in draining}
        for link, since in self._draining_since.items():
            if now - since < FINISH_IN_PLACE or link.role == "prefill":
                continue
            for job in list(link.jobs.values()):
                assert isinstance(job, ProxyJob)
                if job.protection == "continue" and self._can_move(job) and self._has_ready_rank(job):
                    self.dispatcher.end_attempt(job, abort=True)
                    self._move(job)

    def _has_ready_rank(self, job: ProxyJob) -> bool:
        links = self.pool.usable_links(job.required_name)
        return any(link.member.state == "ready" and link.role != "prefill" for link in links)

    # LoRA adapters, which every rank must have.

    def on_membership(self, membership: Membership) -> None:
        calls = {name: call for name, call in membership.adapters.calls.items() if call.model == self.model}
        if (adapters := replace(membership.adapters, calls=calls)) != self._adapters:
            self._adapters = adapters
            for link in self.pool.links.values():
                self.on_connected(link)

    def on_connected(self, link: RankLink) -> None:
        if self._adapters.changed_ns:
            link.channel.send(self._adapters)
