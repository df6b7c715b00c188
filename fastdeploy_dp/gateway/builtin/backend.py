"""Sends sequences to the built-in engine's ranks as token ids, and delivers the tokens that come back.

With prefill and decode ranks, a long prompt first goes to a prefill rank. That rank answers with one token
and a lease on the KV. The job then moves to a decode rank, with a ticket for fetching the KV.
A job that leaves a draining rank gets such a ticket too, if there are several nodes.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.dispatcher import ENDINGS, Backend, Dispatcher
from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_pool import RankPool, RanksByRole
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, extend_hashes
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import (
    PROBE_TOKENS,
    Abort,
    CheckTransfer,
    Failure,
    FinishReason,
    FromRank,
    Generate,
    Output,
    Refusal,
    Sampling,
    Step,
    Ticket,
    TransferChecked,
)
from fastdeploy_dp.routing import Candidates

TRANSFER_CHECK_INTERVAL = 5.0  # a route that worked can be cut later

log = logging.getLogger(__name__)

_Pair = tuple[RankLink, RankLink]  # a prefill rank and a decode rank


class SequenceListener(Protocol):
    def on_output(self, job: "SequenceJob", output: Output) -> FinishReason | None:
        """Returns a reason if the job is to end here."""

    def on_failure(self, error: ApiError) -> None: ...


@dataclass(frozen=True)
class KvLease:
    """A rank stays, and keeps a job's KV, for another to fetch. Aborting `key` there frees it."""

    link: RankLink
    key: int
    ticket: Ticket


@dataclass(slots=True, eq=False)
class SequenceJob(Job):
    listener: SequenceListener
    index: int  # of its choice in the answer
    prompt: list[int]
    sampling: Sampling
    cache_salt: str
    output: list[int] = field(default_factory=list)
    lease: KvLease | None = None
    is_decoding: bool = False  # the attempt is past its first token, so the next needs no special handling
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def output_tokens(self) -> int:
        return len(self.output)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def needs_room(self) -> bool:
        return not (self.lease and self.lease.ticket.is_hand_over)

    def block_hashes(self) -> list[bytes]:
        if len(self._hashes) < self.length // BLOCK_SIZE:
            extend_hashes(self._hashes, self.prompt + self.output, self.cache_salt)
        return self._hashes

    def report_failure(self, error: ApiError) -> None:
        self.listener.on_failure(error)

    def request(self, *, hand_off: bool) -> Generate:
        """The message for the attempt that has just been assigned."""
        sampling = (
            msgspec.structs.replace(self.sampling, prompt_logprobs=False) if self.output else self.sampling
        )
        ticket = self.lease.ticket if self.lease else None
        return Generate(self.key, self.prompt, sampling, self.output, self.cache_salt, hand_off, ticket)


class BuiltinBackend(Backend):
    def __init__(self, dispatcher: Dispatcher, cfg: Config, model: int = 0) -> None:
        super().__init__(dispatcher, cfg, model)
        self.transfer_checks = TransferChecks(self.pool)
        self._leases: dict[RankLink, dict[SequenceJob, None]] = {}  # by the rank that holds the KV

    # Starting a job.

    def start(self, job: Job, ranks: RanksByRole) -> bool:
        assert isinstance(job, SequenceJob)
        pool, checks, alone = self.pool, self.transfer_checks, is_suspect(job)
        receivers = checks.receivers.get(job.lease.link.rank) if job.lease and not alone else None
        receivers = None if job.needs_room else receivers and receivers.among(ranks.answering.bits)
        if receivers or (job.lease and job.needs_room):
            link = (
                pool.choose(job, receivers, "receive KV") if receivers else pool.choose(job, ranks.answering)
            )
            self.dispatcher.assign(job, link, 0, with_kv=bool(receivers))
            link.channel.send(job.request(hand_off=False))
            return True
        link = pool.choose(job, ranks.answering)
        uncached = pool.uncached_tokens(job, link)
        is_long = uncached >= self.cfg.min_prefill_tokens
        hand_off = False
        if link.role == "decode" and is_long and not job.lease and not alone:
            if senders := ranks.prefill and checks.senders and checks.senders.among(ranks.prefill.bits):
                link, hand_off = pool.choose(job, senders, "prefill"), True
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
        job.binding.commit()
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
        elif output.is_handed_off:
            dispatcher.end_attempt(job, abort=False)
            self._start_lease(job, link, is_hand_over=True)
            dispatcher.scheduler.submit(job)
        elif not is_suspect(job):
            dispatcher.note_progress(job)
            job.is_decoding = True

    def _on_failure(self, link: RankLink, job: SequenceJob, failure: Failure) -> None:
        if failure.cause == "grammar":
            problem = f"the answer cannot be held to the schema: {failure.detail}; simplify the schema"
            self.dispatcher.fail(job, ApiError(400, problem, code="invalid_schema"))
        else:
            self.dispatcher.note_fault(job, link, failure.detail)  # its device may be at fault
            problem = f"{failure.detail} on rank {link.rank}; check its weights and its device"
            self.dispatcher.fail(job, ApiError(500, problem, code="non_finite_logits"))

    def cut_short(self, job: Job) -> None:
        assert isinstance(job, SequenceJob)
        job.listener.on_output(job, Output(job.key, len(job.output), None, "abort"))

    # Leases.

    def _start_lease(self, job: SequenceJob, link: RankLink, *, is_hand_over: bool) -> None:
        assert link.announcement.kv_peer
        job.lease = KvLease(link, job.key, Ticket(link.announcement.kv_peer, is_hand_over))
        self._leases.setdefault(link, {})[job] = None

    def _end_lease(self, job: SequenceJob) -> None:
        if lease := job.lease:
            job.lease = None
            del self._leases[lease.link][job]
            lease.link.channel.send(Abort(lease.key))

    def can_pause(self, job: Job, now: float) -> bool:
        assert isinstance(job, SequenceJob)
        return job.lease is None

    def is_using(self, link: RankLink) -> bool:
        return bool(link.jobs or self._leases.get(link))

    def on_attempt_ended(self, job: Job) -> None:
        assert isinstance(job, SequenceJob)
        job.is_decoding = False

    def on_job_ended(self, job: Job) -> None:
        assert isinstance(job, SequenceJob)
        self._end_lease(job)

    on_unbound = on_job_ended

    def on_disconnected(self, link: RankLink) -> None:
        self.transfer_checks.cancel(link)
        for job in list(self._leases.get(link, ())):
            self._end_lease(job)
        self._leases.pop(link, None)

    def on_membership(self, membership: Membership) -> None:
        self.transfer_checks.refresh()

    def tick(self, now: float) -> None:
        self.transfer_checks.run(now)
        # On one node, the launcher just stops the rank, since its blocks outlive it.
        for job, link in self.jobs_to_move(now) if self.cfg.head else ():
            assert isinstance(job, SequenceJob)
            if job.link is link and not (job.lease or is_suspect(job)):
                self.dispatcher.end_attempt(job, abort=True)
                self._start_lease(job, link, is_hand_over=False)
                self.dispatcher.retry(job, "token_ids")


class TransferChecks:
    """Finds out which decode ranks can fetch KV from which prefill ranks, by having each pair try it."""

    def __init__(self, pool: RankPool) -> None:
        self.senders: Candidates | None = None  # the prefill ranks that some decode rank can fetch from
        self.receivers: dict[int, Candidates] = {}  # those decode ranks, by the prefill rank's number
        self.is_incomplete = False  # whether some pair's first check is still under way
        self._pool = pool
        self._results: dict[_Pair, TransferChecked] = {}
        self._under_way: set[_Pair] = set()
        self._next_round = 0.0

    def results_of(self, decode: RankLink) -> dict[int, TransferChecked]:
        """The latest check from each prefill rank, by its number."""
        results = self._results.items()
        return {source.rank: result for (source, target), result in results if target is decode}

    def run(self, now: float) -> None:
        """Checks new pairs at once, and all pairs every TRANSFER_CHECK_INTERVAL."""
        if is_due := now >= self._next_round:
            self._next_round = now + TRANSFER_CHECK_INTERVAL
        for pair in _pairs(self._pool.links.values()):
            source, target = pair
            peer = source.announcement.kv_peer
            if peer and pair not in self._under_way and (is_due or pair not in self._results):
                self._under_way.add(pair)
                target.channel.send(CheckTransfer(peer))

    def record(self, target: RankLink, result: TransferChecked) -> bool:
        """Returns whether anything has changed."""
        for source in self._pool.links.values():
            peer, pair = source.announcement.kv_peer, (source, target)
            if peer and peer.token == result.source_token:
                self._under_way.discard(pair)
                if self._results.get(pair) != result:
                    self._results[pair] = result
                    if not result.worked:
                        log.warning(
                            "rank %d cannot fetch KV from a prefill rank: %s", target.rank, result.detail
                        )
                    self.refresh()
                    return True
        return False

    def cancel(self, link: RankLink) -> None:
        """The link's connection is lost, and so are the answers that it owed."""
        self._under_way = {pair for pair in self._under_way if link not in pair}

    def refresh(self) -> None:
        """Call it when ranks have come or gone, or their states or roles have changed."""
        current = set(_pairs(self._pool.links.values()))
        self._results = {pair: result for pair, result in self._results.items() if pair in current}
        usable = _pairs(self._pool.usable_links())
        receivers = defaultdict(list)
        for source, target in usable:
            if (result := self._results.get((source, target))) and result.worked:
                receivers[source.rank].append(target.rank)
        self.senders = Candidates.of(receivers) if receivers else None
        self.receivers = {rank: Candidates.of(targets) for rank, targets in receivers.items()}
        self.is_incomplete = any(pair not in self._results for pair in usable)


def _pairs(links: Iterable[RankLink]) -> list[_Pair]:
    can_transfer = [link for link in links if link.role != "mixed" and link.announcement.kv_peer]
    sources = [link for link in can_transfer if link.role == "prefill"]
    return [(source, target) for source in sources for target in can_transfer if target.role == "decode"]
