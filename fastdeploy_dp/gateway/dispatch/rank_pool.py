"""One model's ranks, and the choice among them."""

from dataclasses import dataclass
from typing import Literal

from fastdeploy_dp.gateway.dispatch.counters import SharedCounters
from fastdeploy_dp.gateway.dispatch.job import Job
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_link import RankLink
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.routing.policies import Candidates, Router
from fastdeploy_dp.routing.prefix_index import PrefixIndex

# A job may need several choices. Each kind has a router of its own, or they would upset each other's turns.
Purpose = Literal["answer", "prefill", "receive KV"]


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
        self._routers = {name: Router(routing, self.index) for name in ("answer", "prefill", "receive KV")}
        self._by_required_name: dict[str | None, RanksByRole | None] = {}

    def refresh(self) -> None:
        """Call it when a link has come or gone, or its state or role has changed."""
        self._by_required_name.clear()

    def usable_links(self, name: str | None = None) -> list[RankLink]:
        """The ready ranks. If none is ready, the draining ones, as no other rank has this model version."""
        links = [link for link in self.links.values() if name is None or name in link.announcement.models]
        return [link for link in links if link.member.state == "ready"] or links

    def ranks_for(self, job: Job) -> RanksByRole | None:
        """None if no rank can take the job now."""
        name = job.required_name
        if name not in self._by_required_name:
            links = self.usable_links(name)
            prefill = [link.rank for link in links if link.role == "prefill"]
            answering = [link.rank for link in links if link.role != "prefill"] or prefill
            roles = RanksByRole(Candidates.of(answering), Candidates.of(prefill) if prefill else None)
            self._by_required_name[name] = roles if links else None
        return self._by_required_name[name]

    def choose(self, job: Job, candidates: Candidates, purpose: Purpose = "answer") -> RankLink:
        if purpose == "answer" and is_suspect(job):
            return self.links[int(candidates.ranks[0])]  # always the same, so that only one rank is at risk
        if job.excluded_ranks and (others := set(candidates.ranks.tolist()) - job.excluded_ranks):
            candidates = Candidates.of(others)
        for rank in (job.wanted_rank, self._own_rank):
            if rank is not None and candidates.bits >> rank & 1:
                return self.links[rank]
        loads = self._counters.loads(candidates.bits.bit_length())
        return self.links[self._routers[purpose].choose(job.block_hashes(), candidates, *loads)]

    def uncached_tokens(self, job: Job, link: RankLink) -> int:
        cached_blocks = sum(depth for depth, _ in self.index.levels(job.block_hashes(), 1 << link.rank))
        return job.length - cached_blocks * BLOCK_SIZE
