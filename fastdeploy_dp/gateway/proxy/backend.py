"""Sends requests to the ranks of an external engine, delivers their answers, and retries what fails."""

import secrets
from dataclasses import replace
from functools import partial

import msgspec

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.external import slot_move
from fastdeploy_dp.external.attempt import EngineRequest, Failure
from fastdeploy_dp.external.streams.events import Ending
from fastdeploy_dp.external.streams.transcript import SentEvents
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.dispatcher import Backend, Dispatcher
from fastdeploy_dp.gateway.dispatch.job import Binding, Job, RankLink
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_pool import RanksByRole
from fastdeploy_dp.gateway.proxy.engine_link import EngineLink, Order
from fastdeploy_dp.gateway.proxy.job import ProxyJob
from fastdeploy_dp.gateway.proxy.placement import RetryPolicy, place
from fastdeploy_dp.gateway.proxy.source import EngineRefusal
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import Adapters, EngineAnswer, EngineCall, FromRank
from fastdeploy_dp.ipc.proxy import StrategyName

MIN_SAMPLE_TOKENS = 200  # a shorter prompt says little about the tokens in a byte
EXPECTED_TOKENS = 256  # of output
GROWTH_PER_TICK = 64  # more tokens than a sequence gains between two ticks


class ProxyBackend(Backend):
    """It only decides. All I/O is in the `EngineLink` that it has for each rank."""

    engine_link_class = EngineLink

    def __init__(self, dispatcher: Dispatcher, cfg: Config, model: int = 0) -> None:
        super().__init__(dispatcher, cfg, model)
        self._engines: dict[RankLink, EngineLink] = {}
        self._adapters = Adapters(0, {})
        self._retries = RetryPolicy(self.pool)
        self._clock = dispatcher.clock
        self._tokens_per_byte = 0.25  # of a request's text; the engine's counts correct it

    def _engine_of(self, link: RankLink) -> EngineLink:
        if link not in self._engines:
            self._engines[link] = self.engine_link_class(link, self)
        return self._engines[link]

    def on_message(self, link: RankLink, message: FromRank) -> None:
        self._engine_of(link).on_message(message)

    async def engine_metrics(self, link: RankLink) -> EngineAnswer:
        """Cancel it to give up."""
        return await self._engine_of(link).ask_rank(EngineCall(self.dispatcher.new_key(), "GET", "/metrics"))

    # Starting a job.

    def start(self, job: Job, ranks: RanksByRole) -> bool:
        assert isinstance(job, ProxyJob)
        placement = place(job, self.pool, ranks, self.cfg.min_prefill_tokens)
        if placement is None:
            return False
        if job.can_start_over and job.sent.has_any and not self._can_continue(job):
            job.start_over()
        link, partner, request = placement.link, placement.prefill_link, job.request
        if partner:
            new_id = {"x-request-id": secrets.token_hex(16)}  # an engine may still know an earlier attempt's
            registrations = partner.announcement.registration, link.announcement.registration
            request = replace(request, headers=request.headers | new_id, registrations=registrations)
        elif placement.is_prefill_only:
            request.headers.setdefault("x-request-id", secrets.token_hex(16))  # engines match the legs by it
            request = replace(request, is_prefill_leg=True)
        elif job.kv_fields is not None:
            request = replace(request, kv_fields=job.kv_fields)
        job.kv_fields = None  # the KV that they name can be fetched only once
        uncached = 0 if placement.has_kv else self.pool.uncached_tokens(job, link)
        self.dispatcher.assign(job, link, uncached, with_kv=placement.has_kv)
        self._send(job, link, request)
        if partner:
            self._start_prefill_job(job, partner, replace(request, is_prefill_leg=True))
        return True

    def _start_prefill_job(self, job: ProxyJob, link: RankLink, request: EngineRequest) -> None:
        job.prefill_job = ProxyJob(
            version=self.version,
            arrived=job.arrived,
            rank=job.rank,  # so that it does not count as another request
            listener=job.listener,
            request=job.request,
            decode_job=job,
        )
        job.prefill_job.share = job.share
        self.dispatcher.assign(job.prefill_job, link, self.pool.uncached_tokens(job, link), with_kv=True)
        job.attempts.insert(-1, job.prefill_job.attempts[0])  # the last one must be the job's own
        self._send(job.prefill_job, link, request)

    def _send(self, job: ProxyJob, link: RankLink, request: EngineRequest) -> None:
        job.attempt_has_output = False
        order = Order(job.key, request, job.principal.sent, partial(self._on_result, link, job, request))
        order.slot_move, job.slot_move = job.slot_move, None
        if not request.is_prefill_leg:
            order.deliver, order.on_strategy = (
                partial(self._on_events, link, job),
                partial(_note_strategy, job),
            )
        self._engine_of(link).start(order)
        self.pool.index.store(link.rank, request.blocks)

    def send_probe(self, link: RankLink, key: int) -> None:
        def on_result(result: Ending | Failure) -> None:
            fault = result.reason if isinstance(result, Failure) and not result.is_busy else None
            self.dispatcher.probes.on_answer(key, fault)

        request = EngineRequest("GET", "/health", {}, b"", {})
        if probe := link.announcement.probe:
            request = EngineRequest.post(probe[0], msgspec.json.decode(probe[1]))
        self._engine_of(link).start(Order(key, request, SentEvents(), on_result))

    def abort(self, job: Job, link: RankLink) -> None:
        if engine := self._engines.get(link):
            engine.cancel(job.key)

    def can_pause(self, job: Job, now: float) -> bool:
        """An answer that is not streamed starts anew. So only one that is young, or flex, is taken back."""
        assert isinstance(job, ProxyJob)
        if job.prefill_job or job.decode_job or job.refers_to_state or not job.needs_room:
            return False
        if job.sent.has_any:
            return self._can_continue(job) or (job.is_flex and job.can_start_over)
        return job.is_flex or job.is_queued(now)

    def can_change_weights(self, job: Job) -> bool:
        assert isinstance(job, ProxyJob)
        return not job.sent.has_any or job.can_start_over or self._can_continue(job)

    def start_over(self, binding: Binding) -> None:
        for job in binding.jobs:
            if isinstance(job, ProxyJob) and job.can_start_over:
                job.start_over()

    def cut_short(self, job: Job) -> None:
        assert isinstance(job, ProxyJob)
        job.listener.on_abort(job)

    def on_unbound(self, job: Job) -> None:
        assert isinstance(job, ProxyJob)
        job.kv_fields = job.slot_move = None

    def kv_tokens(self, job: Job) -> int:
        assert isinstance(job, ProxyJob)
        job.prompt_tokens = job.prompt_tokens or round(job.request.text_bytes * self._tokens_per_byte)
        output = max(job.tokens + GROWTH_PER_TICK, EXPECTED_TOKENS)
        return job.prompt_tokens + min(output, job.request.max_tokens or output) + job.extra_tokens

    def on_job_ended(self, job: Job) -> None:
        self._retries.on_request()

    def on_attempt_ended(self, job: Job) -> None:
        assert isinstance(job, ProxyJob)
        job.is_decoding = False
        if job.decode_job:
            job.decode_job.prefill_job = None
        elif job.prefill_job:
            self.dispatcher.end_attempt(job.prefill_job, abort=True)

    # Its output.

    def _on_events(self, link: RankLink, job: ProxyJob, events: bytes, tokens: int) -> None:
        now = self._clock()
        if job.is_decoding and tokens == 1:  # nearly all tokens come this way
            link.counters.count_token(now - job.last_token_at)
            job.last_token_at = now
            job.tokens += 1
            job.listener.on_events(events)
            return
        self.dispatcher.note_prefill_done(job, link)
        if tokens:
            if job.tokens:
                link.counters.observe(Column.INTER_TOKEN, now - job.last_token_at)
            else:
                self.dispatcher.note_first_token(job, link, now)
            job.last_token_at = now
            link.counters.add(Column.GENERATED_TOKENS, tokens)
        job.tokens += tokens
        job.attempt_has_output = True
        job.binding.commit()
        job.listener.on_events(events)
        self.dispatcher.note_progress(job)
        self._blame_earlier_ranks(link, job)
        job.is_decoding = bool(job.tokens) and not is_suspect(job)

    def _blame_earlier_ranks(self, link: RankLink, job: ProxyJob) -> None:
        for earlier in set(job.faulty_links) - {link}:
            self.dispatcher.outliers.on_served_elsewhere(earlier)
        job.failed_on = job.faulty_links = ()

    def _on_result(
        self, link: RankLink, job: ProxyJob, request: EngineRequest, result: Ending | Failure
    ) -> None:
        if isinstance(result, Failure):
            self._on_failure(link, job, result)
        elif request.is_prefill_leg:
            self._on_prefill_end(job, result)
        else:
            self._on_end(link, job, result)

    def _on_end(self, link: RankLink, job: ProxyJob, ending: Ending) -> None:
        if not ending.whole:
            self._on_events(link, job, ending.last_events, ending.last_tokens)
        job.binding.commit()
        usage, counters = ending.usage, link.counters
        uncounted = max((usage.completion_tokens or 0) - job.tokens, 0)
        job.tokens += uncounted
        if usage.prompt_tokens:
            self._correct_estimates(link, job, usage.prompt_tokens)
        counters.add(Column.GENERATED_TOKENS, uncounted)
        counters.add(Column.PROMPT_TOKENS, usage.prompt_tokens or 0)
        counters.add(Column.CACHED_TOKENS, usage.cached_tokens or 0)
        if job.first_token_at is None:  # it was not streamed
            counters.observe(Column.QUEUE, job.queued)
        self._blame_earlier_ranks(link, job)
        column = Column.ENDED_LENGTH if ending.finish_reason == "length" else Column.ENDED_STOP
        self.dispatcher.finish(job, column, abort=False)
        job.listener.on_end(ending, job.tokens)

    def _correct_estimates(self, link: RankLink, job: ProxyJob, prompt_tokens: int) -> None:
        """Until the engine has counted a prompt's tokens, we go by its bytes."""
        estimate = job.length - job.tokens
        uncached_part = job.charged_prompt / estimate if estimate else 1
        self.dispatcher.scheduler.charge_prompt(job, round(prompt_tokens * uncached_part))
        if link.announcement.kv_tokens and job.is_one_sequence and prompt_tokens > MIN_SAMPLE_TOKENS:
            self._tokens_per_byte += (prompt_tokens / job.request.text_bytes - self._tokens_per_byte) / 4

    def _on_prefill_end(self, job: ProxyJob, ending: Ending) -> None:
        self.dispatcher.end_attempt(job, abort=False)
        if job.decode_job is None:
            job.kv_fields = ending.kv_fields
            self.dispatcher.scheduler.submit(job)
        elif decode_link := job.decode_job.link:
            self._engine_of(decode_link).note_prefill_done(job.decode_job.key)

    # Failures.

    def on_disconnected(self, link: RankLink) -> None:
        if engine := self._engines.pop(link, None):
            engine.close()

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

    def _on_failure(self, link: RankLink, job: ProxyJob, failure: Failure) -> None:
        why = "the engine refused it" if failure.is_clients else failure.reason
        self.dispatcher.end_attempt(job, abort=False, failure=why)
        if job.decode_job and not self._stop_partner(job := job.decode_job):
            return
        had_whole_cache = 0 < link.announcement.kv_tokens <= job.extra_tokens  # so waiting would not help
        if failure.is_busy and self._can_move(job) and not had_whole_cache:
            link.room.on_full(self.pool.open_jobs(link))
            self.pool.note_room(link)
            job.extra_tokens = (2 * job.extra_tokens or EXPECTED_TOKENS) * link.announcement.fails_when_full
            self.dispatcher.scheduler.requeue(job)
            return
        if failure.is_clients and job.can_start_over and job.sent.has_any and not job.attempt_has_output:
            job.start_over()  # this engine could not resume it
            self._move(job)
            return
        job.failed_on += (link,)
        if not (failure.is_clients or failure.is_busy):
            job.faulty_links += (link,)
            self.dispatcher.note_fault(job, link, failure.reason)
        if self._can_move(job) and self._retries.allows(job, failure):
            self._move(job)
            return
        error = ApiError(502, failure.reason, code="stream_interrupted" if job.sent.has_any else None)
        self.dispatcher.fail(
            job, EngineRefusal(failure.answer, failure.reason, job.rank) if failure.answer else error
        )

    def _can_move(self, job: ProxyJob) -> bool:
        return (
            job.can_start_over
            or not job.sent.has_any
            or (job.protection != "none" and self._has_adapter(job))
        )

    def _can_continue(self, job: ProxyJob) -> bool:
        return job.protection == "continue" and self._has_adapter(job)

    def _has_adapter(self, job: ProxyJob) -> bool:
        """An adapter that has been loaded anew under the same name is another model."""
        return not job.adapter or self._adapters.calls.get(job.adapter[0]) == job.adapter[1]

    def _move(self, job: ProxyJob) -> None:
        self.dispatcher.retry(job, "none")  # the new attempt will say which strategy it uses

    def tick(self, now: float) -> None:
        for engine in self._engines.values():
            engine.tick(now)
        for job, link in self.jobs_to_move(now):  # those that cannot be continued get to finish there
            assert isinstance(job, ProxyJob)
            if job.link is link and self._can_continue(job) and not job.slot_move:
                stop = partial(self._move_off, job, job.key)
                # We might take another request's slot for this one's, so not if key names must be kept apart.
                if job.length >= slot_move.MIN_TOKENS and job.request.key_name is None:
                    job.slot_move = self._engine_of(link).start_slot_move(stop)
                if not job.slot_move:
                    stop()

    def _move_off(self, job: ProxyJob, key: int) -> bool:
        """False if that attempt has ended already."""
        if not (job.link and job.key == key and self._can_continue(job)):
            return False
        self.dispatcher.end_attempt(job, abort=True)
        self._move(job)
        return True

    def is_using(self, link: RankLink) -> bool:
        return bool(link.jobs or (link in self._engines and self._engines[link].slots_being_saved))

    # LoRA adapters, which every rank must have.

    def on_membership(self, membership: Membership) -> None:
        calls = {name: call for name, call in membership.adapters.calls.items() if call.model == self.model}
        if (adapters := msgspec.structs.replace(membership.adapters, calls=calls)) != self._adapters:
            self._adapters = adapters
            for link in self.pool.links.values():
                self.on_connected(link)

    def on_connected(self, link: RankLink) -> None:
        if self._adapters.changed_ns:
            link.channel.send(self._adapters)


def _note_strategy(job: ProxyJob, strategy: StrategyName) -> None:
    if job.move:
        job.move.strategy = strategy
