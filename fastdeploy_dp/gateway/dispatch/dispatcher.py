"""Owns every open job: knows its rank, moves it when that rank goes, and ends it exactly once.

It has no socket and no clock of its own, so tests can drive it with simulated ranks.
"""

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import partial

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.comparison import Comparison
from fastdeploy_dp.gateway.dispatch.fair_queue import FairQueue
from fastdeploy_dp.gateway.dispatch.job import Attempt, Binding, Connect, Job, Move, RankLink
from fastdeploy_dp.gateway.dispatch.outliers import OutlierDetector, ProbePair, SetHealth
from fastdeploy_dp.gateway.dispatch.probes import ProbeResult, Probes
from fastdeploy_dp.gateway.dispatch.quarantine import (
    OUTSIDE_WEIGHT,
    Quarantine,
    Trial,
    has_got_further,
    is_suspect,
)
from fastdeploy_dp.gateway.dispatch.rank_pool import RankPool, RanksByRole
from fastdeploy_dp.gateway.dispatch.room import Room
from fastdeploy_dp.gateway.dispatch.scheduler import Scheduler
from fastdeploy_dp.gateway.dispatch.shares import Shares
from fastdeploy_dp.ipc.control import FINISH_IN_PLACE, Announcement, Member, Membership, can_answer
from fastdeploy_dp.ipc.counters import (
    HEALTH_COLUMNS,
    Column,
    Health,
    ShareColumn,
    SharedCounters,
    move_column,
)
from fastdeploy_dp.ipc.messages import Abort, FromRank, Greeting, Retire, Step
from fastdeploy_dp.ipc.proxy import StrategyName
from fastdeploy_dp.ipc.weights import HasWeights, Weights

ENDINGS = {"stop": Column.ENDED_STOP, "length": Column.ENDED_LENGTH}
# Seconds without a connection before a rank's jobs move. If the rank has died, the launcher says so sooner.
UNREACHABLE_AFTER = 4.0
PROMPT_TOKENS_PER_STEP = 32  # roughly, for comparing the pace of unlike jobs

log = logging.getLogger(__name__)


class Backend(ABC):
    """There is one for each version of a model, so a rolling restart to a new model has two.

    It alone knows how to talk to that model's ranks.
    """

    version: str  # the dispatcher sets it

    def __init__(self, dispatcher: "Dispatcher", cfg: Config, model: int = 0) -> None:
        self.dispatcher = dispatcher
        self.cfg = cfg  # the model's
        self.model = model  # its key
        self.pool = RankPool(cfg.routing, dispatcher.counters, dispatcher.own_rank)
        self.queue = FairQueue(model, self.pool, dispatcher.shares, self.can_pause)
        self.bindings: dict[Binding, None] = {}  # those that are bound to weights
        self._draining_since: dict[RankLink, float] = {}

    def reconfigure(self, cfg: Config) -> None:
        if cfg.routing != self.cfg.routing:
            self.pool.set_routing(cfg.routing)
        self.cfg = cfg

    @abstractmethod
    def start(self, job: Job, ranks: RanksByRole) -> bool:
        """Chooses a rank, has the dispatcher `assign` the job to it, and sends it. False if it must wait."""

    @abstractmethod
    def on_message(self, link: RankLink, message: FromRank) -> None:
        """Passes a rank's output on to its jobs."""

    @abstractmethod
    def send_probe(self, link: RankLink, key: int) -> None:
        """Sends a tiny request. Its end must be reported to `dispatcher.probes`."""

    @abstractmethod
    def can_pause(self, job: Job, now: float) -> bool:
        """Whether it can be taken off its rank and go on later, unnoticed by its client but for the wait."""

    @abstractmethod
    def cut_short(self, job: Job) -> None:
        """Gives its client what it has, with the finish reason "abort". The job has just been finished."""

    def can_change_weights(self, job: Job) -> bool:
        """Whether it can be taken off its rank, and go on with other weights."""
        return True

    def start_over(self, binding: Binding) -> None:
        """Its weights are lost. Drops its output, if the client has none of that yet."""
        return

    def abort(self, job: Job, link: RankLink) -> None:
        link.channel.send(Abort(job.key))

    def on_attempt_lost(self, job: Job, link: RankLink) -> None:
        """The job's rank has gone. By default, it continues on another."""
        self.dispatcher.retry(job, "token_ids")

    def kv_tokens(self, job: Job) -> int:
        """How many it may come to need before the next tick."""
        return job.length

    def is_using(self, link: RankLink) -> bool:
        """Whether the rank still holds anything of ours, so that a drain must wait."""
        return bool(link.jobs)

    # Notifications that a backend may ignore.

    def on_membership(self, membership: Membership) -> None:
        return

    def on_connected(self, link: RankLink) -> None:
        """The connection is new, so the rank knows nothing that it was told before."""
        return

    def on_disconnected(self, link: RankLink) -> None:
        """Called before the rank's jobs are moved."""
        return

    def on_attempt_ended(self, job: Job) -> None:
        return

    def on_job_ended(self, job: Job) -> None:
        return

    def on_unbound(self, job: Job) -> None:
        """Its next attempt may have other weights, so any KV that waits for it is of no use."""
        return

    def tick(self, now: float) -> None:
        return

    def jobs_to_move(self, now: float) -> list[tuple[Job, RankLink]]:
        """Those that have had their time to finish on a draining rank, if a ready rank could take them."""

        def has_ready_rank(job: Job) -> bool:
            links = self.pool.usable_links(job.required_name, job.binding.needed)
            return any(link.member.state == "ready" and link.role != "prefill" for link in links)

        draining = [link for link in self.pool.links.values() if link.member.state == "draining"]
        self._draining_since = {link: self._draining_since.get(link, now) for link in draining}
        due = (link for link, since in self._draining_since.items() if now - since >= FINISH_IN_PLACE)
        jobs = ((job, link) for link in due if link.role != "prefill" for job in link.jobs.values())
        return [(job, link) for job, link in jobs if has_ready_rank(job)]


class Dispatcher:
    def __init__(
        self,
        cfg: Config,
        counters: SharedCounters,
        shares: Shares,
        make_backend: Callable[["Dispatcher", str], Backend],
        connect: Connect,
        clock: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], object],
        own_rank: int | None = None,
    ) -> None:
        self.cfg = cfg
        self.counters = counters
        self.shares = shares
        self.clock = clock
        self.own_rank = own_rank  # with one API server per rank, the one that this server prefers
        self.backends: dict[str, Backend] = {}  # by model version
        self.links: dict[int, RankLink] = {}  # by rank number
        self.probes = Probes(clock)
        self.quarantine = Quarantine()
        self._uncleared: dict[Job, RankLink] = {}  # those that count in a rank's SUSPECTS
        self.outliers = OutlierDetector()
        self.comparison = Comparison(counters)
        self._make_backend = make_backend
        self._connect = connect
        self.new_key = itertools.count().__next__
        abort = partial(self.end_attempt, abort=True)
        self.scheduler = Scheduler(self.backends, counters, shares, self.quarantine, abort, clock, call_later)
        self._announced_trial: Trial | None = None  # that the counters show to other API servers

    # For the API server.

    def follow(self, membership: Membership) -> None:
        """Closes the links to ranks that have gone, moves their jobs, and connects to new ranks."""
        for version in membership.models.keys() - self.backends.keys():
            self.backends[version] = self._make_backend(self, version)
            self.backends[version].version = version
        self.quarantine.trial_ranks = membership.trial_ranks
        self.scheduler.follow(membership)
        for model in membership.served:
            for version in model.versions:
                self.backends[version].pool.follow(model, version)
        members = {member.rank: member for member in membership.members}
        for link in list(self.links.values()):
            member = members.get(link.rank)
            if member and member.announcement and member.id == link.member.id:
                link.member = member
            else:
                self._close(link, _crash_weight(link.member, member))
        for member in membership.members:
            announcement = member.announcement if member.announcement and member.announcement.tasks else None
            if announcement and member.rank not in self.links and announcement.model_version in self.backends:
                self._open(member, announcement)
        self.comparison.follow(membership)
        for version, backend in list(self.backends.items()):
            backend.pool.refresh()
            backend.on_membership(membership)
            if version not in membership.models and not backend.pool.links:
                del self.backends[version]
        self.tick()

    def finish(self, job: Job, ending: Column, *, abort: bool = True) -> None:
        """The one way in which a job ends. Pass `abort=False` if its rank has already stopped it."""
        if job.ended:
            return
        job.ended = True
        self.scheduler.end_wait(job)
        counters = self.counters.server if job.rank is None else self.counters.row(job.rank)
        counters.add(ending)
        counters.observe(Column.END_TO_END, self.clock() - job.arrived)
        if job.move:
            job.move.count(counters, job.output_tokens, ending)
        if job.link and ending in ENDINGS.values():
            steps = 1 + job.output_tokens - job.tokens_at_start + job.length / PROMPT_TOKENS_PER_STEP
            self.outliers.on_success(job.link, (self.clock() - job.started_at) / steps)
            self.backends[job.version].pool.conversations.on_answered(job, job.link, self.clock())
            self.comparison.on_answer(job, job.link, ending, self.clock())
        self.end_attempt(job, abort=abort)
        self._end_suspicion(job)
        self.scheduler.count_prompt(job)
        if job in job.binding.jobs:
            job.binding.jobs.remove(job)
        if backend := self.backends.get(job.version):
            backend.on_job_ended(job)
            if not job.binding.jobs:
                backend.bindings.pop(job.binding, None)

    def tick(self) -> None:
        """Tries the waiting jobs again. Call it on a timer too, for deadlines and other servers' changes."""
        now = self.clock()
        for link in self.links.values():
            self._check_connection(link, now)
        for backend in self.backends.values():
            self._review_bindings(backend)
            backend.tick(now)
            backend.pool.conversations.expire(now)
        self._check_outliers(now)
        self._run_quarantine(now)
        self.scheduler.tick(now, self.links.values())
        for job, error in self.scheduler.hopeless_jobs(now, self.cfg):
            self.fail(job, error)

    def busy_ranks(self) -> list[int]:
        """Those that a drain must wait for. A queue keeps the last ranks of its model version busy."""
        needed = {link for each in self.backends.values() if each.queue for link in each.pool.usable_links()}
        links = self.links.values()
        return [link.rank for link in links if link in needed or self.backends[link.version].is_using(link)]

    def weights_in_use(self) -> set[str]:
        bindings = (binding for backend in self.backends.values() for binding in backend.bindings)
        return {binding.needed for binding in bindings}

    def commit_weights(self, job: Job) -> Weights | None:
        """Those that begin its answer, whose headers must go now. None if a pause leaves that open."""
        binding, backend = job.binding, self.backends.get(job.version)
        if backend and job.generates and binding.jobs and not (binding.weights or backend.pool.pause):
            pool = backend.pool
            usable = [link.member.weights for link in pool.usable_links(job.required_name, binding.required)]
            weights = usable[0] if usable and pool.weights not in usable else pool.weights
            if weights.id and binding.required in ("", weights.id) and not pool.has_lost(weights.id):
                binding.weights, backend.bindings[binding] = weights, None
        binding.commit()
        return binding.first

    def least_busy_version(
        self, versions: Collection[str], required_name: str | None, prefers_new: bool | None = None
    ) -> str | None:
        """Of these model versions, that of the ready rank that has the fewest of this server's jobs."""
        ready = []
        for version in versions:
            usable = self.backends[version].pool.usable_links(required_name)
            links = [link for link in usable if link.member.state == "ready"]
            if can_answer(link.member for link in links):
                ready += links
        ready = [link for link in ready if self.comparison.is_new(link.member) == prefers_new] or ready
        least = min(
            ready, key=lambda each: (len(self.backends[each.version].queue), len(each.jobs)), default=None
        )
        return least.version if least else None

    # For backends.

    def assign(self, job: Job, link: RankLink, uncached_tokens: int, *, with_kv: bool = False) -> int:
        """Begins an attempt, and returns its key. `with_kv` means that a prefill rank has done the prompt."""
        if job.rank is None:
            link.counters.add(Column.REQUESTS)
        if with_kv:
            link.counters.add(Column.HANDED_OVER)
        if job.generates and not (binding := job.principal.binding).weights:
            binding.weights, self.backends[link.version].bindings[binding] = link.member.weights, None
        job.link, job.rank, job.key, job.uncached_tokens = link, link.rank, self.new_key(), uncached_tokens
        job.started_at, job.tokens_at_start = self.clock(), job.output_tokens
        job.jobs_ahead = self.backends[link.version].pool.open_jobs(link)
        self.scheduler.end_wait(job)
        job.attempts.append(Attempt(link.rank, job.started_at))
        link.jobs[job.key] = job
        link.counters.add(Column.ATTEMPTS)
        link.counters.add(Column.OPEN)
        if not has_got_further(job.principal):
            self._uncleared[job] = link
            link.counters.add(Column.SUSPECTS)
        link.counters.add(Column.PREFILL, uncached_tokens)
        self.scheduler.reserve_kv(job, link)
        self.shares.add(job.share, ShareColumn.RUNNING)
        if len(job.attempts) == 1:  # work that a move or a pause repeats is not the client's doing
            self.scheduler.charge_prompt(job.principal, uncached_tokens)
        return job.key

    def note_prefill_done(self, job: Job, link: RankLink) -> None:
        link.counters.add(Column.PREFILL, -job.uncached_tokens)
        job.uncached_tokens = 0

    def note_first_token(self, job: Job, link: RankLink, now: float) -> None:
        job.first_token_at = now
        link.counters.observe(Column.FIRST_TOKEN, now - job.arrived)
        link.counters.observe(Column.QUEUE, job.queued)

    def note_fault(self, job: Job, link: RankLink, reason: str) -> None:
        """The rank has failed the job, and may be at fault."""
        self.outliers.on_failure(link, reason)
        self.comparison.on_fault(job, link)

    def note_progress(self, job: Job) -> None:
        """The job has more output, which may clear it of suspicion."""
        if not is_suspect(job):
            self._end_suspicion(job)

    def end_attempt(self, job: Job, *, abort: bool, failure: str | None = None) -> None:
        """Takes the job off its rank, if it has one."""
        if (link := job.link) is None:
            return
        backend = self.backends[link.version]
        if abort:
            backend.abort(job, link)
        del link.jobs[job.key]
        job.link, job.attempts[-1].ended, job.attempts[-1].failure = None, self.clock(), failure
        link.counters.add(Column.OPEN, -1)
        if self._uncleared.pop(job, None):
            link.counters.add(Column.SUSPECTS, -1)
        link.counters.add(Column.KV_TOKENS, -job.kv_tokens)
        job.kv_tokens = 0
        self.shares.end_run(job.share, self.clock())
        self.scheduler.charge_output(job)
        self.note_prefill_done(job, link)
        self._end_suspicion(job)
        backend.on_attempt_ended(job)
        self.scheduler.on_place_freed()

    def retry(self, job: Job, strategy: StrategyName) -> None:
        """Queues the job again. `strategy` is for a job that already has output."""
        self.counters.row(job.rank or 0).add(Column.MOVED)
        self.note_move(job, strategy if job.output_tokens else "resend")
        if not (job.binding.first or any(each.link for each in job.binding.jobs)):
            self._unbind(self.backends[job.version], job.binding)
        self.scheduler.requeue(job)

    def note_move(self, job: Job, strategy: StrategyName) -> None:
        if job.move:
            job.move.count(self.counters.row(job.rank or 0), job.output_tokens, None)
        job.move = Move(strategy, job.output_tokens)

    def fail(self, job: Job, error: ApiError) -> None:
        self.finish(job, Column.ENDED_ERROR)
        self.comparison.on_error(job)
        job.report_failure(error)

    # The weights that answers are bound to.

    def _review_bindings(self, backend: Backend) -> None:
        """Frees answers from their weights as the pause asks. If those are lost, it starts over or fails."""
        pause, has_lost = backend.pool.pause, backend.pool.has_lost
        for binding in [
            each for each in backend.bindings if pause or not each.first or has_lost(each.needed)
        ]:
            jobs, running = list(binding.jobs), [job for job in binding.jobs if job.link]
            if has_lost(binding.needed) and not running:
                backend.start_over(binding)
            if binding.first and pause == "abort":
                for job in jobs:
                    self.finish(job, Column.ENDED_ABORT)
                    backend.cut_short(job)
                continue
            if binding.first:
                is_free = (
                    pause == "keep" and not binding.required and all(map(backend.can_change_weights, jobs))
                )
            else:
                is_free = pause in ("keep", "abort") or not running
            if is_free:
                self.scheduler.take_back(running)
                self._unbind(backend, binding)
        for job in self.scheduler.blocked_jobs(backend.version):
            if has_lost(job.binding.needed):
                message = "no rank has the weights that this answer needs any more; send it again"
                self.fail(job, ApiError(503, message, code="weights_gone"))

    def _unbind(self, backend: Backend, binding: Binding) -> None:
        binding.weights = None
        backend.bindings.pop(binding, None)
        for job in binding.jobs:
            backend.on_unbound(job)

    # Links.

    def _open(self, member: Member, announcement: Announcement) -> None:
        backend = self.backends[announcement.model_version]
        link = RankLink(member, announcement, self.counters.row(member.rank))
        link.channel = self._connect(announcement.address, partial(self._on_message, link))
        attempts = self.counters.total(link.rank, Column.ATTEMPTS)
        link.room = Room(announcement.max_sequences, self.clock(), attempts)
        link.last_connected, link.weights = self.clock(), member.weights.id
        self.links[link.rank] = backend.pool.links[link.rank] = link
        self.outliers.on_new_rank(link)
        backend.on_connected(link)

    def _close(self, link: RankLink, crash_weight: float) -> None:
        del self.links[link.rank], self.backends[link.version].pool.links[link.rank]
        self._set_health(link, "ok")
        self._fail_over(link, crash_weight)
        self.outliers.on_rank_gone(link)
        link.channel.close()

    def _set_health(self, link: RankLink, health: Health, reason: str = "") -> None:
        link.health, link.health_reason = health, reason
        for name, column in HEALTH_COLUMNS.items():
            link.counters.set(column, name == health)
        self.backends[link.version].pool.refresh()

    def _check_connection(self, link: RankLink, now: float) -> None:
        """A rank's connection can break while its launcher still reports it as ready."""
        if link.channel.is_connected():
            link.last_connected = now
            if link.health == "unreachable":
                self._set_health(link, "ok")
            return
        is_overdue = now - link.last_connected > UNREACHABLE_AFTER
        if link.health != "unreachable" and (link.has_greeted or is_overdue):
            self._set_health(link, "unreachable", f"cannot be reached at {link.announcement.address}")
        if is_overdue and (self.backends[link.version].is_using(link) or self.probes.waits_for(link)):
            log.warning("rank %d %s", link.rank, link.health_reason)
            self._fail_over(link, OUTSIDE_WEIGHT)

    def _fail_over(self, link: RankLink, crash_weight: float) -> None:
        """Takes all jobs off a rank that has gone, or that has lost its connection and our jobs with it."""
        backend = self.backends[link.version]
        backend.pool.index.forget(link.rank)
        while backend.pool.conversations.release_oldest(lambda hold: hold.link is link):
            pass
        backend.on_disconnected(link)
        self.probes.forget(link)
        self.outliers.on_disconnected(link)
        attempts = self.counters.total(link.rank, Column.ATTEMPTS)
        self.quarantine.on_rank_lost(link, crash_weight, attempts, self.clock())
        self._withdraw_ended_trial()
        if link.jobs:
            log.info("rank %d is gone; moving %d sequences", link.rank, len(link.jobs))
            if crash_weight == 1:  # one fault, however many jobs it has hit
                self.comparison.on_fault(next(reversed(link.jobs.values())).principal, link)
        self._move_jobs(link, "the rank went away")

    def _move_jobs(self, link: RankLink, why: str) -> None:
        for job in list(link.jobs.values()):
            self.end_attempt(job, abort=True, failure=why)
            self.backends[link.version].on_attempt_lost(job, link)

    def _note_weights(self, link: RankLink, weights: str) -> None:
        """It has jobs only if our membership is behind, as after a network partition."""
        if weights != link.weights:
            link.weights = weights
            self.backends[link.version].pool.refresh()
            if not weights:  # it drops its probes too
                self.probes.forget(link)
                self.outliers.on_disconnected(link)
                self.quarantine.end_probe()
                self._withdraw_ended_trial()
            self._move_jobs(link, "the rank has changed its weights")
            self.tick()

    def _on_message(self, link: RankLink, message: FromRank) -> None:
        backend = self.backends[link.version]
        index = backend.pool.index
        if isinstance(message, Step):
            link.load = message.load
            index.drop(link.rank, message.dropped)
            index.store(link.rank, message.stored)
        elif isinstance(message, HasWeights):
            self._note_weights(link, message.id)
        elif isinstance(message, Greeting):
            if link.has_greeted:
                self._fail_over(link, OUTSIDE_WEIGHT)
                backend.on_connected(link)
            else:
                self.quarantine.end_probe()  # a new rank is idle, so it would answer sooner
                self._withdraw_ended_trial()
            link.has_greeted, link.load = True, message.load
            index.store(link.rank, message.stored)
        backend.on_message(link, message)
        if isinstance(message, Greeting):
            self._note_weights(link, message.weights)

    def _send_probe(self, link: RankLink, on_result: Callable[[ProbeResult], None]) -> None:
        self.probes.expect(key := self.new_key(), link, on_result)
        self.backends[link.version].send_probe(link, key)

    # Carrying out what the outlier detector decides.

    def _check_outliers(self, now: float) -> None:
        for decision in self.outliers.decide(
            now, lambda link: self.backends[link.version].pool.usable_links()
        ):
            if isinstance(decision, SetHealth):
                self._apply_verdict(decision)
                continue
            for probed in list(decision.results):
                self._send_probe(probed, partial(self._on_compared, decision, probed))

    def _on_compared(self, comparison: ProbePair, probed: RankLink, result: ProbeResult) -> None:
        link, now = comparison.link, self.clock()
        for verdict in self.outliers.on_probe(comparison, probed, result, now):
            self._apply_verdict(verdict)
            is_hopeless = self.outliers.failing_for(link, now) > self.cfg.stall_timeout
            if is_hopeless and not self.counters.total(
                link.rank, Column.OPEN
            ):  # or it might still finish one
                link.channel.send(Retire(f"it {verdict.reason}"))

    def _apply_verdict(self, verdict: SetHealth) -> None:
        link = verdict.link
        if verdict.health == "ok":
            log.info("rank %d gets its share of requests again", link.rank)
        elif verdict.health != link.health:
            log.warning("rank %d is %s, because it %s", link.rank, verdict.health, verdict.reason)
        self._set_health(link, verdict.health, verdict.reason)

    # Carrying out what the quarantine decides.

    def _run_quarantine(self, now: float) -> None:
        def is_quiet(job: Job) -> bool:
            """Whether its bystanders could run, and no API server has a trial or a job yet to be cleared."""
            has_suspects = self.counters.array[..., Column.SUSPECTS].any()
            return self.scheduler.ranks_for(job) is not None and not has_suspects

        for job in [job for job in self._uncleared if has_got_further(job.principal)]:
            self._uncleared.pop(job).counters.add(Column.SUSPECTS, -1)
        self.quarantine.void_verdicts_that_wait_for(self.scheduler.is_held)
        for job in self.quarantine.guilty_jobs(now, is_quiet, self._cut_streams):
            assert job.crashes
            message = f"{job.crashes.count} ranks crashed while they ran this request, so it was given up"
            self.fail(job, ApiError(500, message, code="request_crashes_ranks"))
        for job in self.quarantine.next_suspects(now):
            if link := self._place_for_trial(job):
                if self.counters.reserve(Column.SUSPECTS, 1, limit=1):
                    self._announced_trial = trial = self.quarantine.begin_trial(job, link)
                    link.counters.set(Column.TRIAL_SINCE, now)
                    self._send_probe(link, partial(self._start_suspect, trial))
                return

    def _cut_streams(self) -> float:
        """How many have ever ended because they could not move, on all API servers."""
        return float(self.counters.array[..., move_column("none", "failed")].sum())

    def _place_for_trial(self, job: Job) -> RankLink | None:
        """Another node's rank only if none of our own can take the job, or is about to."""
        own, backend = set(self.quarantine.trial_ranks or ()), self.backends.get(job.version)
        link = backend.pool.least_loaded(job, preferably=own) if backend else None
        return link if link and (link.rank in own or own <= self.links.keys()) else None

    def _start_suspect(self, trial: Trial, _: ProbeResult) -> None:
        """Even an error shows that the rank is alive, so the jobs before the probe have not killed it."""
        if trial is not self.quarantine.trial:
            return
        total = self.counters.total  # a prefill rank may take part too
        trial.attempts_before = {r: total(r, Column.ATTEMPTS) - total(r, Column.OPEN) for r in self.links}
        trial.cut_streams_before = self._cut_streams()
        trial.link.counters.set(Column.TRIAL_SINCE, self.clock())
        self.scheduler.submit(trial.job)
        if trial.job.link is None and trial is self.quarantine.trial:
            self.quarantine.end_trial()
            self._withdraw_ended_trial()

    def _end_suspicion(self, job: Job) -> None:
        was_on_trial, now = job.trial_link is not None, self.clock()
        self.quarantine.on_attempt_ended(job, now)
        if was_on_trial:
            self._withdraw_ended_trial()
            self._run_quarantine(now)

    def _withdraw_ended_trial(self) -> None:
        if (trial := self._announced_trial) and trial is not self.quarantine.trial:
            trial.link.counters.set(Column.TRIAL_SINCE, 0)
            self.counters.server.add(Column.SUSPECTS, -1)
            self._announced_trial = None


def _crash_weight(before: Member, now: Member | None) -> float:
    """How much a rank's end counts against its jobs. Another slot that has its number tells us nothing."""
    if now is None or now.id is None or before.id is None:
        return 0
    if (now.id.node, now.id.slot) != (before.id.node, before.id.slot) or now.crashes <= before.crashes:
        return 0
    return OUTSIDE_WEIGHT if now.killed_from_outside else 1
