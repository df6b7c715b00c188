"""Chooses the rank that gets a request, from values alone: no socket, no clock."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.ipc.blocks import BLOCK_SIZE

MAX_BLOCKS = 500_000  # about 100 MB
_EPOCH_BITS = 32
_EPOCH_MASK = (1 << _EPOCH_BITS) - 1
# cache-aware: score = cached prompt tokens - load, and the rank with the highest score wins.
# load = open sequences * TOKENS_PER_SEQUENCE + prompt tokens still to compute * BACKLOG_WEIGHT
TOKENS_PER_SEQUENCE = 32
# A bonus for the rank with the longest cached prefix. It keeps a conversation on one rank.
AFFINITY_BONUS = 256
# A rank on the same node can copy the prefix. That costs it this share of computing it, and a little more.
COPY_COST, COPY_TOKENS = 0.02, 64
# Below 1, because waiting behind a prompt delays one request, while computing a prefix again delays all.
BACKLOG_WEIGHT = 0.25
MIN_BLOCKS = 3  # a shorter match is mostly the chat template
MIN_HITS = 3  # before a prefix can count as popular
MAX_LEVELS = 4

Loads = NDArray[np.float64]  # indexed by rank


class PrefixIndex:
    """Which ranks have cached which blocks.

    A set of ranks is an integer with a bit for each, so a lookup costs the same in any fleet.
    When the index is full, it evicts the blocks that were stored longest ago, which only costs cache hits.

    Losing a rank does not scan the index. It begins a new epoch instead. Each entry carries the epoch in
    which it was written, and a reader masks out the ranks that have been lost since then.
    """

    def __init__(self, capacity: int = MAX_BLOCKS) -> None:
        self.stores: list[int] = []  # sets of ranks that can copy each other's blocks
        self._capacity = capacity
        self._entries: OrderedDict[bytes, int] = OrderedDict()  # holders << _EPOCH_BITS | epoch
        self._epoch = 0
        self._lost_in: dict[int, int] = {}  # for each rank, the epoch that its latest loss ended
        self._lost_since: dict[int, int] = {}  # a cache: for an epoch, the set of ranks lost in or after it

    def __len__(self) -> int:
        return len(self._entries)

    def store(self, rank: int, hashes: Iterable[bytes]) -> None:
        entries, previous, updated = self._entries, None, 0
        for block in hashes:
            if (entry := entries.pop(block, 0)) != previous:  # a prompt's blocks mostly have equal entries
                previous, updated = entry, (self._holders(entry) | 1 << rank) << _EPOCH_BITS | self._epoch
            entries[block] = updated
        while len(entries) > self._capacity:
            entries.popitem(last=False)

    def drop(self, rank: int, hashes: Iterable[bytes]) -> None:
        for block in hashes:
            if others := self._holders(self._entries.get(block, 0)) & ~(1 << rank):
                self._entries[block] = others << _EPOCH_BITS | self._epoch
            else:
                self._entries.pop(block, None)

    def forget(self, rank: int) -> None:
        self._lost_in[rank] = self._epoch
        self._epoch += 1
        self._lost_since.clear()

    def near(self, ranks: int) -> int:
        """Those ranks, and all that share a store with one of them."""
        return ranks | sum(store for store in self.stores if store & ranks)

    def longest_near(self, hashes: Sequence[bytes], ranks: int) -> tuple[int, int]:
        """The most leading blocks that one of those ranks has or can copy, and the ranks that hold them."""
        return max(self.levels(hashes, self.near(ranks)), default=(0, 0))

    def levels(self, hashes: Sequence[bytes], ranks: int) -> list[tuple[int, int]]:
        """Pairs of a number of leading blocks, and the set of those `ranks` that hold them all.

        If ranks 0 and 1 hold two blocks and rank 1 a third as well, that is [(2, 0b11), (3, 0b10)].
        """
        levels, depth, entries, previous, holders = [], 0, self._entries, 0, 0
        for block in hashes:
            if (entry := entries.get(block, 0)) != previous:  # a prompt's blocks mostly have equal entries
                previous, holders = entry, self._holders(entry)
            if (deeper := ranks & holders) != ranks:
                if depth:
                    levels.append((depth, ranks))
                if not deeper:
                    return levels
                ranks = deeper
            depth += 1
        return [*levels, (depth, ranks)] if depth else levels

    def _holders(self, entry: int) -> int:
        epoch = entry & _EPOCH_MASK
        if epoch == self._epoch or not entry:
            return entry >> _EPOCH_BITS
        if epoch not in self._lost_since:
            self._lost_since[epoch] = sum(1 << rank for rank, lost in self._lost_in.items() if lost >= epoch)
        return entry >> _EPOCH_BITS & ~self._lost_since[epoch]


@dataclass(frozen=True)
class Candidates:
    """The ranks that may take a request, in the forms that keep a decision cheap. Not empty."""

    bits: int
    ranks: NDArray[np.intp]

    @staticmethod
    def of(ranks: Iterable[int]) -> "Candidates":
        numbers = sorted(ranks)
        return Candidates(sum(1 << rank for rank in numbers), np.array(numbers, np.intp))

    def among(self, bits: int) -> "Candidates | None":
        if (left := self.bits & bits) == self.bits:
            return self
        return Candidates(left, _ranks_in(left)) if left else None


def as_bits(is_included: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(is_included, bitorder="little").tobytes(), "little")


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
        levels = self._index.levels(hashes, self._index.near(candidates.bits))
        for depth, holders in levels[-MAX_LEVELS:]:
            # If a third of all requests share this prefix, let it spread until a third of the ranks have it.
            if depth < MIN_BLOCKS or holders.bit_count() < self._popularity.share(hashes[depth - 1]) * fleet:
                continue
            tokens = depth * BLOCK_SIZE
            gain = float(tokens + (AFFINITY_BONUS if depth == levels[-1][0] else 0))
            copiers = self._index.near(holders) & ~holders
            for ranks, theirs in ((holders, gain), (copiers, gain - COPY_COST * tokens - COPY_TOKENS)):
                if ranks := ranks & candidates.bits:
                    rank = self._least(_ranks_in(ranks), loads)
                    if loads[rank] - theirs < cost:
                        best, cost = rank, loads[rank] - theirs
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
