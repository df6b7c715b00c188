"""Sends sequences to the built-in engine's ranks as token ids, and delivers the tokens that come back.

With prefill and decode ranks, a long prompt first goes to a prefill rank. That rank answers with one token
and a lease on the KV. The job then moves to a decode rank, with a ticket for fetching the KV.
"""

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.builtin.job import KvLease, SequenceJob
from fastdeploy_dp.gateway.builtin.transfer_checks import TransferChecks
from fastdeploy_dp.gateway.dispatch.dispatcher import ENDINGS, Backend, Dispatcher
from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_pool import RanksByRole
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import (
    PROBE_TOKENS,
    Abort,
    Failure,
    FromRank,
    Generate,
    Output,
    Refusal,
    Sampling,
    Step,
    Ticket,
    TransferChecked,
)


class BuiltinBackend(Backend):
    def __init__(self, dispatcher: Dispatcher, cfg: Config, model: int = 0) -> None:
        super().__init__(dispatcher, cfg, model)
        self.transfer_checks = TransferChecks(self.pool)
        self._leases: dict[RankLink, dict[SequenceJob, None]] = {}  # by the prefill rank that holds the KV

    # Starting a job.

    def start(self, job: Job, ranks: RanksByRole) -> bool:
        assert isinstance(job, SequenceJob)
        pool, checks, alone = self.pool, self.transfer_checks, is_suspect(job)
        if job.lease and not alone and (receivers := checks.receivers.get(job.lease.link.rank)):
            link = pool.choose(job, receivers, "receive KV")
            self.dispatcher.assign(job, link, 0, with_kv=True)
            link.channel.send(job.request(hand_off=False))
            return True
        link = pool.choose(job, ranks.answering)
        uncached = pool.uncached_tokens(job, link)
        is_long = uncached >= self.cfg.min_prefill_tokens
        hand_off = False
        if link.role == "decode" and is_long and not job.lease and not alone:
            if checks.senders:
                link, hand_off = pool.choose(job, checks.senders, "prefill"), True
                uncached = pool.uncached_tokens(job, link)
            elif checks.is_incomplete:
                return False
        self._end_lease(job)
        self.dispatcher.assign(job, link, uncached)
        link.channel.send(job.request(hand_off=hand_off))
        return True

    def send_probe(self, link: RankLink, key: int) -> None:
        link.channel.send(Generate(key, [0], Sampling(PROBE_TOKENS, ignore_eos=True)))

    # Its output.

    def on_message(self, link: RankLink, message: FromRank) -> None:
        if isinstance(message, Step):
            if message.outputs:
                self._on_outputs(link, message.outputs)
        elif isinstance(message, TransferChecked):
            if self.transfer_checks.record(link, message):
                self.dispatcher.tick()
        elif isinstance(message, Refusal) and (job := link.jobs.get(message.key)):
            self.dispatcher.fail(job, ApiError(400, f"prompt: {message.reason}", "prompt"))

    def _on_outputs(self, link: RankLink, outputs: list[Output]) -> None:
        previous_step, now, ordinary = link.last_step_at, self.dispatcher.clock(), 0
        link.last_step_at = now
        for output in outputs:
            job = link.jobs.get(output.key)
            if not isinstance(job, SequenceJob) or output.position != len(job.output):
                if output.finish:
                    self.dispatcher.probes.on_answer(
                        output.key, output.failure.detail if output.failure else None
                    )
                continue
            if job.is_decoding and job.last_token_at == previous_step and output.token is not None:
                # Nearly all tokens come this way. They have waited equally long, so we count them together.
                ordinary += 1
                job.last_token_at = now
                job.output.append(output.token)
                if finish := job.listener.on_output(job, output):
                    self.dispatcher.finish(job, ENDINGS[finish], abort=output.finish is None)
            elif output.failure:
                self._on_failure(link, job, output.failure)
            else:
                self._on_output(link, job, output, now)
        link.counters.add(Column.GENERATED_TOKENS, ordinary)
        link.counters.observe(Column.INTER_TOKEN, now - previous_step, ordinary)

    def _on_output(self, link: RankLink, job: SequenceJob, output: Output, now: float) -> None:
        dispatcher, counters = self.dispatcher, link.counters
        dispatcher.note_prefill_done(job, link)
        self._end_lease(job)  # a decode rank that answers has fetched the KV
        job.queued += output.queued_ms / 1000
        if job.output:
            counters.observe(Column.INTER_TOKEN, now - job.last_token_at)
        else:
            dispatcher.note_first_token(job, link, now)
            counters.add(Column.PROMPT_TOKENS, len(job.prompt))
            counters.add(Column.CACHED_TOKENS, output.cached_tokens)
        job.last_token_at = now
        if output.token is not None:
            job.output.append(output.token)
            counters.add(Column.GENERATED_TOKENS)
        if finish := job.listener.on_output(job, output):
            dispatcher.finish(job, ENDINGS[finish], abort=output.finish is None)
        elif output.lease is not None and (peer := link.announcement.kv_peer):
            dispatcher.end_attempt(job, abort=False)
            job.lease = KvLease(link, output.key, Ticket(peer, output.lease))
            self._leases.setdefault(link, {})[job] = None
            dispatcher.submit(job)
        elif not is_suspect(job):
            dispatcher.note_progress(job)
            job.is_decoding = True

    def _on_failure(self, link: RankLink, job: SequenceJob, failure: Failure) -> None:
        if failure.cause == "grammar":
            problem = f"the answer cannot be held to the schema: {failure.detail}; simplify the schema"
            self.dispatcher.fail(job, ApiError(400, problem, code="invalid_schema"))
        else:
            self.dispatcher.outliers.on_failure(link, failure.detail)  # its device may be at fault
            problem = f"{failure.detail} on rank {link.rank}; check its weights and its device"
            self.dispatcher.fail(job, ApiError(500, problem, code="non_finite_logits"))

    # Leases.

    def _end_lease(self, job: SequenceJob) -> None:
        if lease := job.lease:
            job.lease = None
            del self._leases[lease.link][job]
            lease.link.channel.send(Abort(lease.key))

    def is_using(self, link: RankLink) -> bool:
        return bool(link.jobs or self._leases.get(link))

    def on_attempt_ended(self, job: Job) -> None:
        assert isinstance(job, SequenceJob)
        job.is_decoding = False

    def on_job_ended(self, job: Job) -> None:
        assert isinstance(job, SequenceJob)
        self._end_lease(job)

    def on_disconnected(self, link: RankLink) -> None:
        self.transfer_checks.cancel(link)
        for job in list(self._leases.get(link, ())):
            self._end_lease(job)
        self._leases.pop(link, None)

    def on_membership(self, membership: Membership) -> None:
        self.transfer_checks.refresh()

    def tick(self, now: float) -> None:
        self.transfer_checks.run(now)
