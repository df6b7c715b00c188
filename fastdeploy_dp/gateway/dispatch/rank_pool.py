"""One model's ranks, and the choice among them."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fastdeploy_dp.gateway.dispatch.conversations import Conversations
from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.control import ServedModel, can_answer
from fastdeploy_dp.ipc.counters import Column, SharedCounters
from fastdeploy_dp.ipc.weights import PauseMode, Weights
from fastdeploy_dp.routing import Candidates, Loads, PrefixIndex, Router, as_bits

# A job may need several choices. Each kind has a router of its own, or they would upset each other's turns.
Purpose = Literal["answer", "prefill", "receive KV"]
# A slow rank gets a request only if each of the others has this many times as many open.
SLOW_RANK_WEIGHT = 100
# A job waits for a full rank that has its prompt cached, for about as long as a GPU needs for those tokens.
CACHED_TOKENS_PER_SECOND, MIN_CACHE_WAIT, MAX_CACHE_WAIT = 10_000, 0.2, 2.0


@dataclass(frozen=True)
class RanksByRole:
    answering: Candidates  # decode and mixed ranks; prefill ranks if there are no others
    prefill: Candidates | None


class RankPool:
    def __init__(self, routing: str, counters: SharedCounters, own_rank: int | None) -> None:
        self.links: dict[int, RankLink] = {}  # by rank number
        self.index = PrefixIndex()
        self.conversations = Conversations()
        self._counters = counters
        self._own_rank = own_rank
        self.pause: PauseMode | None = None
        self.weights = Weights()  # that its ranks should have
        self._known_weights: set[str] = set()
        self._trial: str | None = None
        self._by_needs: dict[tuple[str | None, str], RanksByRole | None] = {}  # a model name, and weights
        self.set_routing(routing)
        self.refresh()

    def set_routing(self, routing: str) -> None:
        self._routers = {name: Router(routing, self.index) for name in ("answer", "prefill", "receive KV")}

    def follow(self, model: ServedModel, version: str) -> None:
        self.pause, self.weights, self._trial = (
            model.pause,
            model.weights.get(version, Weights()),
            model.trial,
        )
        self._known_weights = {each.id for each in model.known_weights}

    def refresh(self) -> None:
        """Call it when a link has come or gone, or its state, health or role has changed."""
        self._by_needs.clear()
        self._ejected = {rank for rank, link in self.links.items() if link.health == "ejected"}
        self._slow = {rank for rank, link in self.links.items() if link.health == "slow"}
        self.is_kv_strict = any(link.announcement.fails_when_full for link in self.links.values())
        # By rank number.
        self._limits = np.zeros(max(self.links, default=0) + 1)
        self._kv_sizes, self._kv_limits = np.full((2, len(self._limits)), np.inf)
        for rank, link in self.links.items():
            self._kv_sizes[rank] = link.announcement.kv_tokens or np.inf
            self.note_room(link)
        stores = Counter[str]()
        for rank, link in self.links.items():
            if (peer := link.announcement.kv_peer) and peer.shares_cache:
                stores[peer.store] += 1 << rank
        self.index.stores = list(stores.values())

    def note_room(self, link: RankLink) -> None:
        """Call it on a timer, and when the rank's room has shrunk."""
        self._limits[link.rank] = link.room.limit(link.load)
        self._kv_limits[link.rank] = max(link.room.kv_limit, self._kv_sizes[link.rank])

    def usable_links(self, name: str | None = None, weights: str = "") -> list[RankLink]:
        """The ready ranks. If those cannot answer, the draining ones too, as no others have this version.

        A rank that drains for other weights only finishes the answers that need its own.
        """
        links = [link for link in self.links.values() if name is None or name in link.announcement.models]
        links = [
            link for link in links if link.weights == link.member.weights.id == (weights or link.weights)
        ]
        ready = [link for link in links if link.member.state == "ready"]
        if can_answer(link.member for link in ready):
            links = ready
        elif self.weights.id and not weights:
            links = [
                link for link in links if link.member.state == "ready" or link.weights == self.weights.id
            ]
        reachable = (link for link in links if link.health != "unreachable")
        last = self._last_with(weights)
        return [e for e in reachable if e in last or not (e.member.is_paused or e.member.is_going_idle)]

    def _last_with(self, weights: str) -> list[RankLink]:
        """If a rollback has withdrawn those, the ranks that keep them until no answer needs them."""
        links = () if weights in self._known_weights or not weights else self.links.values()
        return [link for link in links if link.member.lacks_weights and link.member.weights.id == weights]

    def is_held(self, job: Job) -> bool:
        return bool(self.pause and job.generates and not job.binding.weights)

    def has_lost(self, weights: str) -> bool:
        """Whether no rank has those, or ever will."""
        is_unknown = bool(weights and self.weights.id) and weights not in self._known_weights
        return is_unknown and not can_answer(link.member for link in self._last_with(weights))

    def ranks_for(self, job: Job) -> RanksByRole | None:
        """None if no rank can take the job now."""
        if self.is_held(job):
            return None
        # An answer that has been kept through an update goes on with the new weights.
        needs = job.required_name, job.binding.needed or (self.weights.id if job.binding.first else "")
        if needs not in self._by_needs:
            links = self.usable_links(*needs)
            if any(link.role != "mixed" for link in links):  # KV moves only between the same weights
                current = [link for link in links if link.weights == self.weights.id]
                others = [link for link in links if link not in current]
                links = current if can_answer(link.member for link in current) else others or current
            prefill = [link.rank for link in links if link.role == "prefill"]
            others = [link for link in links if link.role != "prefill"]
            able = [link for link in others if prefill or can_answer([link.member])]
            answering = [link.rank for link in able or others] or prefill
            roles = RanksByRole(Candidates.of(answering), Candidates.of(prefill) if prefill else None)
            self._by_needs[needs] = roles if links else None
        return self._by_needs[needs]

    def choose(self, job: Job, candidates: Candidates, purpose: Purpose = "answer") -> RankLink:
        if purpose == "answer" and job.trial_link:
            return job.trial_link
        loads = self._counters.loads(candidates.bits.bit_length())
        candidates = self._preferred(job, candidates, loads[0])
        for rank in (job.wanted_rank, self._own_rank):
            if rank is not None and candidates.bits >> rank & 1:
                return self.links[rank]
        return self.links[self._routers[purpose].choose(job.block_hashes(), candidates, *loads)]

    def least_loaded(self, job: Job, preferably: Collection[int] = ()) -> RankLink | None:
        """None too if it has only half a prefill/decode pair, as in the middle of a change of weights."""
        if (ranks := self.ranks_for(job)) is None:
            return None
        roles = filter(None, (ranks.answering, ranks.prefill))
        if not can_answer(self.links[rank].member for role in roles for rank in role.ranks.tolist()):
            return None
        open_jobs, _ = self._counters.loads(ranks.answering.bits.bit_length())
        candidates = _without(ranks.answering, self.links.keys() - set(preferably))
        return self.links[min(self._preferred(job, candidates, open_jobs).ranks.tolist(), key=open_jobs.item)]

    def _preferred(self, job: Job, candidates: Candidates, open_jobs: Loads) -> Candidates:
        """Leaves out one kind of rank after another, the worst first, for as long as some rank remains."""
        failed = {link.rank for link in job.failed_on if self.links.get(link.rank) is link}
        trial = self._counters.trial()
        for unwanted in (failed, self._ejected, {trial[0]} if trial else set()):
            candidates = _without(candidates, unwanted)
        if (is_new := job.binding.prefers_new) is not None:
            sides = ((rank, link.member.release == self._trial) for rank, link in self.links.items())
            candidates = _without(candidates, {rank for rank, side in sides if side != is_new})
        if self._slow:
            least = open_jobs[_without(candidates, self._slow).ranks].min()
            slow = (rank for rank in self._slow if candidates.bits >> rank & 1)
            candidates = _without(
                candidates, {r for r in slow if least < SLOW_RANK_WEIGHT * (open_jobs[r] + 1)}
            )
        return candidates

    def ranks_with_a_place(self) -> int:
        """With a bit for each."""
        return as_bits(self._counters.by_rank(Column.OPEN, len(self._limits)) + 1 <= self._limits)

    def open_jobs(self, link: RankLink) -> float:
        """Of all API servers."""
        return self._counters.total(link.rank, Column.OPEN)

    def free_in_batch(self, link: RankLink) -> float:
        """By the size that it has announced. Any further place is in its engine's queue."""
        return (link.announcement.max_sequences or math.inf) - self.open_jobs(link)

    def waiting_in_engine(self, link: RankLink) -> int:
        """An external engine's report can be a second old, so it only tells us how many it runs."""
        reported = self.open_jobs(link) - link.load.running if link.load.waiting else 0
        return int(max(reported, -self.free_in_batch(link), 0))

    def is_overbooked(self, link: RankLink) -> bool:
        """Whether its jobs may come to need more KV tokens than it has."""
        return 0 < link.announcement.kv_tokens < self._counters.total(link.rank, Column.KV_TOKENS)

    def _ranks_with_kv_for(self, job: Job, kv_tokens: Callable[[Job], int]) -> int:
        """A full KV cache makes a strict engine fail, and others evict conversations. A job alone fits."""
        limits = self._kv_sizes if self.is_kv_strict or self.conversations.are_common else self._kv_limits
        if limits.min() == np.inf:
            return -1
        reserved = self._counters.by_rank(Column.KV_TOKENS, len(self._limits))
        if job.hold and job.hold.tokens:
            reserved[job.hold.link.rank] -= job.hold.tokens
        return as_bits((reserved + kv_tokens(job) <= limits) | (reserved == 0))

    def with_room(
        self, job: Job, ranks: RanksByRole, places: int, kv_tokens: Callable[[Job], int], now: float
    ) -> RanksByRole | None:
        """Those of the ranks that the job would use and that can take it now. None if it has to wait."""
        if not places:
            return None
        open_jobs = self._counters.by_rank(Column.OPEN, len(self._limits))
        answering = self._preferred(job, ranks.answering, open_jobs)
        wanted = 0 if job.wanted_rank is None else 1 << job.wanted_rank
        answering = answering.among(wanted or job.cached_on * self.waits_for_cache(job, now)) or answering
        if not (free := answering.among(places & self._ranks_with_kv_for(job, kv_tokens))):
            return None
        if ranks.prefill is None:
            return RanksByRole(free, None)
        prefill = self._preferred(job, ranks.prefill, open_jobs).among(places)
        return RanksByRole(free, prefill) if prefill else None

    def waits_for_cache(self, job: Job, now: float) -> bool:
        seconds = min(job.cached_tokens / CACHED_TOKENS_PER_SECOND, MAX_CACHE_WAIT)
        return bool(job.cached_on) and seconds >= MIN_CACHE_WAIT and now - job.waiting_since < seconds

    def note_cached(self, job: Job, ranks: RanksByRole) -> None:
        hashes = job.block_hashes()
        depth, holders = self.index.longest_near(hashes, ranks.answering.bits)
        job.cached_on = self.index.near(holders) * (2 * depth > len(hashes))
        job.cached_tokens = depth * BLOCK_SIZE

    def uncached_tokens(self, job: Job, link: RankLink) -> int:
        cached_blocks, _ = self.index.longest_near(job.block_hashes(), 1 << link.rank)
        return job.length - cached_blocks * BLOCK_SIZE


def _without(candidates: Candidates, unwanted: set[int]) -> Candidates:
    """Unchanged if none would be left."""
    rest = unwanted and set(candidates.ranks.tolist()) - unwanted
    return Candidates.of(rest) if rest else candidates
