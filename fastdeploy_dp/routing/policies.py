"""Chooses a rank from values alone: no socket, no clock."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.routing.prefix_index import PrefixIndex

# cache-aware: score = cached prompt tokens - load, and the rank with the highest score wins.
# load = open sequences * TOKENS_PER_SEQUENCE + prompt tokens still to compute * BACKLOG_WEIGHT
TOKENS_PER_SEQUENCE = 32
# A bonus for the rank with the longest cached prefix. It keeps a conversation on one rank.
AFFINITY_BONUS = 256
# Below 1, because waiting behind a prompt delays one request, while computing a prefix again delays all.
BACKLOG_WEIGHT = 0.25
MIN_BLOCKS = 3  # a shorter match is mostly the chat template
MIN_HITS = 3  # before a prefix can count as popular
MAX_LEVELS = 4

Loads = NDArray[np.float64]  # indexed by rank


@dataclass(frozen=True)
class Candidates:
    """The ranks that may take a request, in the forms that keep a decision cheap. Not empty."""

    bits: int
    ranks: NDArray[np.intp]

    @staticmethod
    def of(ranks: Iterable[int]) -> "Candidates":
        numbers = sorted(ranks)
        return Candidates(sum(1 << rank for rank in numbers), np.array(numbers, np.intp))


def _ranks_in(bits: int) -> NDArray[np.intp]:
    packed = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, bitorder="little").view(np.bool_).nonzero()[0]


class Router:
    def __init__(self, policy: str, index: PrefixIndex) -> None:
        self._policy = policy
        self._index = index
        self._turn = 0
        self._popularity = _Popularity()

    def choose(
        self, hashes: Sequence[bytes], candidates: Candidates, sequences: Loads, backlog: Loads
    ) -> int:
        """`hashes` are the prompt's block hashes, and `backlog` the prompt tokens that wait at each rank."""
        self._turn += 1
        if self._policy == "round-robin":
            return int(candidates.ranks[self._turn % len(candidates.ranks)])
        if self._policy == "least-load":
            return self._least(candidates.ranks, sequences)

        loads = sequences * TOKENS_PER_SEQUENCE + backlog * BACKLOG_WEIGHT
        best = self._least(candidates.ranks, loads)
        cost, fleet = loads[best], len(candidates.ranks)
        levels = self._index.levels(hashes, candidates.bits)
        for depth, holders in levels[-MAX_LEVELS:]:
            # If a third of all requests share this prefix, let it spread until a third of the ranks have it.
            if depth < MIN_BLOCKS or holders.bit_count() < self._popularity.share(hashes[depth - 1]) * fleet:
                continue
            holder = self._least(_ranks_in(holders), loads)
            gain = depth * BLOCK_SIZE + (AFFINITY_BONUS if depth == levels[-1][0] else 0)
            if (theirs := loads[holder] - gain) < cost:
                best, cost = holder, theirs
        self._popularity.note(hashes, [depth for depth, _ in levels], window=32 * fleet)
        return best

    def _least(self, ranks: NDArray[np.intp], loads: Loads) -> int:
        """Ties are broken round-robin, so that a light load still reaches every rank."""
        theirs = loads[ranks]
        tied = (theirs == theirs.min()).nonzero()[0]
        return int(ranks[tied[self._turn % len(tied)]])


class _Popularity:
    """The share of recent requests whose prompt contained a block, over the last one or two windows."""

    def __init__(self) -> None:
        self._hits: Counter[bytes] = Counter()
        self._earlier_hits: Counter[bytes] = Counter()
        self._requests = self._earlier_requests = 0

    def note(self, hashes: Sequence[bytes], depths: list[int], window: int) -> None:
        """A block is tracked once a match has ended at it. From then on, every prompt that has it counts."""
        if self._requests >= window:
            self._earlier_hits, self._earlier_requests = self._hits, self._requests
            self._hits, self._requests = Counter(), 0
        matched = set(hashes[: depths[-1]]) if depths else set()
        tracked = (self._hits.keys() & matched) | (self._earlier_hits.keys() & matched)
        self._hits.update(tracked | {hashes[depth - 1] for depth in depths})
        self._requests += 1

    def share(self, block: bytes) -> float:
        hits = self._hits[block] + self._earlier_hits[block]
        return hits / (self._requests + self._earlier_requests) if hits >= MIN_HITS else 0.0
