"""One model's ranks, and the choice among them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.control import can_answer
from fastdeploy_dp.ipc.counters import SharedCounters
from fastdeploy_dp.routing import Candidates, Loads, PrefixIndex, Router

# A job may need several choices. Each kind has a router of its own, or they would upset each other's turns.
Purpose = Literal["answer", "prefill", "receive KV"]
# A slow rank gets a request only if each of the others has this many times as many open.
SLOW_RANK_WEIGHT = 100
MIN_KEPT_JOBS = 32  # when a queue is shared out; a rank is probably already working on its first jobs


@dataclass(frozen=True)
class RanksByRole:
    answering: Candidates  # decode and mixed ranks; prefill ranks if there are no others
    prefill: Candidates | None


class RankPool:
    def __init__(self, routing: str, counters: SharedCounters, own_rank: int | None) -> None:
        self.links: dict[int, RankLink] = {}  # by rank number
        self.index = PrefixIndex()
        self._counters = counters
        self._own_rank = own_rank
        self._by_required_name: dict[str | None, RanksByRole | None] = {}
        self.set_routing(routing)
        self.refresh()

    def set_routing(self, routing: str) -> None:
        self._routers = {name: Router(routing, self.index) for name in ("answer", "prefill", "receive KV")}

    def refresh(self) -> None:
        """Call it when a link has come or gone, or its state, health or role has changed."""
        self._by_required_name.clear()
        self._ejected = {rank for rank, link in self.links.items() if link.health == "ejected"}
        self._slow = {rank for rank, link in self.links.items() if link.health == "slow"}

    def usable_links(self, name: str | None = None) -> list[RankLink]:
        """The ready ranks. If those cannot answer, the draining ones too, as no others have this version."""
        links = [link for link in self.links.values() if name is None or name in link.announcement.models]
        ready = [link for link in links if link.member.state == "ready"]
        links = ready if can_answer(link.member for link in ready) else links
        return [link for link in links if link.health != "unreachable" and not link.member.is_paused]

    def ranks_for(self, job: Job) -> RanksByRole | None:
        """None if no rank can take the job now."""
        name = job.required_name
        if name not in self._by_required_name:
            links = self.usable_links(name)
            prefill = [link.rank for link in links if link.role == "prefill"]
            others = [link for link in links if link.role != "prefill"]
            able = [link for link in others if prefill or can_answer([link.member])]
            answering = [link.rank for link in able or others] or prefill
            roles = RanksByRole(Candidates.of(answering), Candidates.of(prefill) if prefill else None)
            self._by_required_name[name] = roles if links else None
        return self._by_required_name[name]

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
        if (ranks := self.ranks_for(job)) is None:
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
        if self._slow:
            least = open_jobs[_without(candidates, self._slow).ranks].min()
            slow = (rank for rank in self._slow if candidates.bits >> rank & 1)
            candidates = _without(
                candidates, {r for r in slow if least < SLOW_RANK_WEIGHT * (open_jobs[r] + 1)}
            )
        return candidates

    def jobs_to_take(self, newcomer: RankLink, now: float) -> Iterator[Job]:
        """A new rank's share of the queued jobs, which would else stay piled up on a crash's survivors."""
        peers = [link for link in self.usable_links() if link.role == newcomer.role]
        if newcomer not in peers:
            return
        fair_share = max(sum(len(link.jobs) for link in peers) // len(peers), MIN_KEPT_JOBS)
        for link in peers:
            for job in list(link.jobs.values())[fair_share:]:
                if job.is_queued(now) and job.wanted_rank != link.rank and not is_suspect(job):
                    yield job

    def uncached_tokens(self, job: Job, link: RankLink) -> int:
        cached_blocks = sum(depth for depth, _ in self.index.levels(job.block_hashes(), 1 << link.rank))
        return job.length - cached_blocks * BLOCK_SIZE


def _without(candidates: Candidates, unwanted: set[int]) -> Candidates:
    """Unchanged if none would be left."""
    rest = unwanted and set(candidates.ranks.tolist()) - unwanted
    return Candidates.of(rest) if rest else candidates
