"""Finds out which decode ranks can fetch KV from which prefill ranks, by having each pair try it."""

import logging
from collections import defaultdict
from collections.abc import Iterable

from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.gateway.dispatch.rank_pool import RankPool
from fastdeploy_dp.ipc.messages import CheckTransfer, TransferChecked
from fastdeploy_dp.routing import Candidates

CHECK_INTERVAL = 5.0  # a route that worked can be cut later

log = logging.getLogger(__name__)

_Pair = tuple[RankLink, RankLink]  # a prefill rank and a decode rank


class TransferChecks:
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
        """Checks new pairs at once, and all pairs every CHECK_INTERVAL."""
        if is_due := now >= self._next_round:
            self._next_round = now + CHECK_INTERVAL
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
