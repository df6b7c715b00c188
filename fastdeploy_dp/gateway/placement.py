"""Decides where a job's next attempt runs: on which rank, and whether by way of a prefill rank."""

import time
from dataclasses import dataclass

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.job import BaseJob
from fastdeploy_dp.gateway.link import Link
from fastdeploy_dp.gateway.tally import Tally
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.messages import CheckTransfer
from fastdeploy_dp.routing.policies import Candidates, Router
from fastdeploy_dp.routing.prefix_index import PrefixIndex

TRIAL_INTERVAL = 5.0


@dataclass(frozen=True)
class Place:
    link: Link
    uncached_tokens: int
    hand_off: bool = False
    use_ticket: bool = False
    beside: "Place | None" = None  # of a prefill leg that runs at the same time


@dataclass(frozen=True)
class Pools:
    """One model's ranks, by what they can be asked to do."""

    serving: Candidates  # decode and mixed ranks; prefill ranks if there are no others
    feeding: Candidates | None  # prefill ranks that some decode rank has fetched from
    fed_by: dict[int, Candidates]  # those decode ranks, by prefill rank
    untried: bool  # whether some pair's first trial is still under way


class Placer:
    def __init__(self, cfg: Config, tally: Tally, links: dict[int, Link], own_rank: int | None) -> None:
        self.index = PrefixIndex()
        self._tally = tally
        self._links = links
        self._own_rank = own_rank
        self._min_prefill_tokens = cfg.min_prefill_tokens
        # One for each kind of choice, or a request that needs several would upset the others' turns.
        self._serving, self._feeding, self._receiving = (Router(cfg.routing, self.index) for _ in range(3))
        self._pools: dict[str, Pools] = {}
        self._next_trials = 0.0

    def refresh(self) -> None:
        """Call when a link, its state or the outcome of a trial has changed."""
        versions = {link.announcement.model_version for link in self._links.values()}
        self._pools = {version: self._sort(version) for version in versions}

    def _sort(self, version: str) -> Pools:
        links = [link for link in self._links.values() if link.announcement.model_version == version]
        # A request that is bound to a model may have to use that model's last rank as it drains.
        links = [link for link in links if link.member.state == "ready"] or links
        serving = [link for link in links if link.member.role != "prefill"] or links
        fed: dict[int, list[int]] = {}
        untried = False
        for source, target in _pairs(links):
            trial = target.trials.get(source.kv_token)
            untried |= trial is None
            if trial and trial.worked:
                fed.setdefault(source.member.rank, []).append(target.member.rank)
        feeding = self._feeding_ranks(
            [link.member.rank for link in links if link.member.role == "prefill"], fed
        )
        return Pools(
            Candidates.of(link.member.rank for link in serving),
            Candidates.of(feeding) if feeding else None,
            {rank: Candidates.of(targets) for rank, targets in fed.items()},
            untried,
        )

    def _feeding_ranks(self, prefill_ranks: list[int], fed: dict[int, list[int]]) -> list[int]:
        return [rank for rank in prefill_ranks if rank in fed]

    def run_trials(self) -> None:
        """New pairs at once, and all again now and then, since a way that worked can be cut."""
        again = time.monotonic() >= self._next_trials
        if again:
            self._next_trials = time.monotonic() + TRIAL_INTERVAL
        tokens = {link.kv_token for link in self._links.values()}
        for source, target in _pairs(list(self._links.values())):
            peer = source.announcement.kv_peer
            if peer and peer.token not in target.trying and (again or peer.token not in target.trials):
                target.trials = {token: trial for token, trial in target.trials.items() if token in tokens}
                target.trying.add(peer.token)
                target.send(CheckTransfer(peer))

    def for_suspect(self, job: BaseJob) -> Place | None:
        pools = self._pools.get(job.model_version)
        return self._at(int(pools.serving.ranks[0]), job) if pools else None

    def place(self, job: BaseJob) -> Place | None:
        """None if the job has to wait."""
        pools = self._pools.get(job.model_version)
        if pools is None:
            return None
        if job.lease and (targets := pools.fed_by.get(job.lease.rank)):
            return Place(self._links[self._choose(self._receiving, job, targets)], 0, use_ticket=True)
        direct = self._at(self._choose(self._serving, job, pools.serving), job)
        if (
            job.lease
            or direct.link.member.role != "decode"
            or direct.uncached_tokens < self._min_prefill_tokens
        ):
            return direct
        if pools.feeding:
            return self._at(self._choose(self._feeding, job, pools.feeding), job, hand_off=True)
        return None if pools.untried else direct

    def _choose(self, router: Router, job: BaseJob, candidates: Candidates) -> int:
        for rank in (job.wanted_rank, self._own_rank):
            if rank is not None and candidates.bits >> rank & 1:
                return rank
        return router.choose(job.block_names(), candidates, *self._tally.loads(candidates.bits.bit_length()))

    def _at(self, rank: int, job: BaseJob, *, hand_off: bool = False) -> Place:
        cached = sum(depth for depth, _ in self.index.levels(job.block_names(), 1 << rank))
        return Place(self._links[rank], job.length - cached * BLOCK_SIZE, hand_off)


def _pairs(links: list[Link]) -> list[tuple[Link, Link]]:
    """Each prefill rank with each decode rank of its model."""
    sources, targets = (
        [link for link in links if link.member.role == role and link.kv_token]
        for role in ("prefill", "decode")
    )
    return [
        (source, target)
        for source in sources
        for target in targets
        if source.announcement.model_version == target.announcement.model_version
    ]
