"""Chooses a rank from values alone: no socket, no clock."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.routing.prefix_index import PrefixIndex

# Costs are in prompt tokens. Sharing a rank with one more sequence costs about as much as computing these.
TOKENS_PER_SEQUENCE = 32
# A conversation stays where it is despite this much more load, since its later turns gain too.
LOYALTY_TOKENS = 256
# Queueing behind another prompt delays one request; computing a prefix again is work for all to wait on.
BACKLOG_WEIGHT = 0.25
MIN_BLOCKS = 3  # a shorter match is mostly the chat template
MIN_HITS = 3  # before a prefix can count as common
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

    def choose(self, names: Sequence[bytes], candidates: Candidates, sequences: Loads, backlog: Loads) -> int:
        """`names` are the prompt's block hashes, and `backlog` the prompt tokens that wait at each rank."""
        self._turn += 1
        if self._policy == "round-robin":
            return int(candidates.ranks[self._turn % len(candidates.ranks)])
        if self._policy == "least-load":
            return self._least(candidates.ranks, sequences)

        loads = sequences * TOKENS_PER_SEQUENCE + backlog * BACKLOG_WEIGHT
        best = self._least(candidates.ranks, loads)
        cost, fleet = loads[best], len(candidates.ranks)
        levels = self._index.levels(names, candidates.bits)
        for depth, holders in levels[-MAX_LEVELS:]:
            # A prefix that a large share of requests begins with deserves as large a share of the ranks.
            if depth < MIN_BLOCKS or holders.bit_count() < self._popularity.share(names[depth - 1]) * fleet:
                continue
            holder = self._least(_ranks_in(holders), loads)
            gain = depth * BLOCK_SIZE + (LOYALTY_TOKENS if depth == levels[-1][0] else 0)
            if (theirs := loads[holder] - gain) < cost:
                best, cost = holder, theirs
        self._popularity.note([names[depth - 1] for depth, _ in levels], window=32 * fleet)
        return best

    def _least(self, ranks: NDArray[np.intp], loads: Loads) -> int:
        """Ties go round by turn, so that a light load still reaches every rank."""
        theirs = loads[ranks]
        tied = (theirs == theirs.min()).nonzero()[0]
        return int(ranks[tied[self._turn % len(tied)]])


class _Popularity:
    """How often recent requests have passed through a block, over the last one or two windows."""

    def __init__(self) -> None:
        self._hits: Counter[bytes] = Counter()
        self._earlier_hits: Counter[bytes] = Counter()
        self._requests = self._earlier_requests = 0

    def note(self, names: list[bytes], window: int) -> None:
        if self._requests >= window:
            self._earlier_hits, self._earlier_requests = self._hits, self._requests
            self._hits, self._requests = Counter(), 0
        self._hits.update(names)
        self._requests += 1

    def share(self, name: bytes) -> float:
        hits = self._hits[name] + self._earlier_hits[name]
        return hits / (self._requests + self._earlier_requests) if hits >= MIN_HITS else 0.0
