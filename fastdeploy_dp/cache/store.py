"""A rank's view of its node's prefix cache: which blocks are where in the KV file.

A rank writes blocks only to its own two regions, and copies what it needs from the others. It takes no lock
for that, and trusts no label. A label's seal combines the checksum of the block's bytes with the block's hash
and its scope, and a copy counts only if its bytes have that checksum. So a writer may die, freeze or reuse a
block at any moment: the worst that follows is that a block is computed again.

The scope stands for all else that the bytes depend on: the weights, the number format and the latest reset.
The hash covers the tokens, the salt and the key name.
"""

import mmap
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from fastdeploy_dp.cache.messages import Location
from fastdeploy_dp.ipc.kv_file import KvFile, blocks_offset, regions_of

# A label's `used_at` is a time, or one of these. Any rank may set it.
UNUSABLE = 0
SPARE = 1  # another copy is the one to keep
DEMOTED = 2  # spare, and its owner has acted on that
_FILTER_MASK = np.uint64(0xFFFF)


class KvWeights(NamedTuple):
    name: str  # the same on all nodes
    files: str = ""  # their fingerprint, since a model's identity takes only samples of them


class Scope(NamedTuple):
    number: int
    weights: KvWeights
    reset: int


class _Copies(NamedTuple):
    """Those that one region has."""

    region: int
    labels: NDArray[Any]
    blocks: NDArray[np.intp]
    positions: NDArray[np.intp]  # of their hashes, among those that were looked up


class KvStore:
    """Waits until the slot's earlier rank has gone. Only `locate` and `distrust` may be called in threads."""

    def __init__(
        self, descriptor: int, slot: int, model: int, number_format: str, weights: KvWeights, host_size: int
    ) -> None:
        self.file = KvFile(descriptor)
        self.file.lock(slot)
        self.pool, self.host = regions_of(slot)
        self.host_size = host_size
        self.kv_format = f"model {model}, {number_format}"
        self._model = model
        self.scope = Scope(0, weights, 0)

    def open(self, size: int, block_bytes: int, layout: str) -> mmap.mmap:
        """Returns the pool's memory, with what the slot's earlier rank has left in it. Raises OSError."""
        self.block_bytes, self.kv_format = block_bytes, f"{self.kv_format}, {layout}"
        self.scope = self._scope_for(self.scope.weights, self._latest_reset)
        for region, count in ((self.pool, size), (self.host, self.host_size)):
            self.file.lay_out(region, self.scope.number, count, block_bytes)
        return self.file.blocks(self.pool)

    # The scope.

    def _scope_for(self, weights: KvWeights, reset: int) -> Scope:
        return Scope(xxh3_64_intdigest(f"{self.kv_format} {weights} {reset}".encode()), weights, reset)

    @property
    def _latest_reset(self) -> int:
        return int(self.file.resets[self._model % len(self.file.resets)])

    @property
    def was_reset(self) -> bool:
        """If so, the rank must empty its cache, and call `clear`."""
        return self._latest_reset != self.scope.reset

    def clear(self) -> None:
        for region in (self.pool, self.host):
            self.labels(region)[:] = 0
        self._enter(self._scope_for(self.scope.weights, self._latest_reset))

    def change_weights(self, weights: KvWeights) -> None:
        """The blocks that it still has count as computed with these."""
        self._enter(self._scope_for(weights, self.scope.reset))

    def _enter(self, scope: Scope) -> None:
        for region in (self.pool, self.host):
            self.labels(region)["seal"] ^= np.uint64(self.scope.number ^ scope.number)
            self.file.regions["scope"][region] = scope.number
        self.scope = scope

    # Its own labels.

    def labels(self, region: int) -> NDArray[Any]:
        """Up to the last that has ever been written."""
        return self.file.labels(region)[: int(self.file.regions["touched"][region])]

    def offset(self, region: int, block: int) -> int:
        return blocks_offset(region) + block * self.block_bytes

    def label(self, region: int, block: int, block_hash: bytes, checksum: int) -> None:
        halves = memoryview(block_hash).cast("Q")
        seal = checksum ^ halves[0] ^ halves[1] ^ self.scope.number
        self.file.labels(region)[block] = tuple(halves), seal, time.monotonic_ns()
        touched = self.file.regions["touched"]
        touched[region] = max(touched[region], block + 1)

    def checksum(self, block: int, block_hash: bytes) -> int:
        """That which this block of the pool must have, if its label is whole."""
        low, high = memoryview(block_hash).cast("Q")
        return int(self.file.labels(self.pool)["seal"][block]) ^ low ^ high ^ self.scope.number

    def inherited(self, region: int) -> list[tuple[int, bytes]]:
        """Blocks and their hashes, the least recently used first."""
        labels = self.labels(region).copy()
        blocks = np.argsort(labels["used_at"])[np.count_nonzero(labels["used_at"] <= UNUSABLE) :]
        return [(block, labels["hash"][block].tobytes()) for block in blocks.tolist()]

    # The whole node.

    def _copies(self, hashes: Sequence[bytes], scope: Scope) -> Iterator[_Copies]:
        """Its own pool comes first. A scan of the labels needs no index that a crash could leave broken."""
        if not hashes:
            return
        wanted = np.frombuffer(b"".join(hashes), np.uint64).reshape(-1, 2)
        order = np.argsort(wanted[:, 0])
        keys, may_match = wanted[order, 0], np.zeros(int(_FILTER_MASK) + 1, bool)
        may_match[keys & _FILTER_MASK] = True
        regions = np.flatnonzero(self.file.regions["scope"] == scope.number).tolist()
        for region in sorted(regions, key=lambda each: each != self.pool):
            labels = self.labels(region)
            blocks = np.flatnonzero(may_match.take((labels["hash"][:, 0] & _FILTER_MASK).view(np.intp)))
            if len(blocks):
                found = labels[blocks]
                positions = order[np.searchsorted(keys, found["hash"][:, 0]) % len(keys)]
                matches = (found["hash"] == wanted[positions]).all(1) & (found["used_at"] > UNUSABLE)
                yield _Copies(region, labels, blocks[matches], positions[matches])

    def locate(self, hashes: Sequence[bytes], scope: Scope) -> list[Location]:
        """The longest prefix that the node has."""
        offsets, seals = np.zeros((2, len(hashes)), np.uint64)
        best = np.zeros(len(hashes) + 1, np.int64)
        for region, labels, blocks, positions in self._copies(hashes, scope):
            is_better = labels["used_at"][blocks] > best[positions]  # a spare copy may go at any moment
            blocks, positions = blocks[is_better], positions[is_better]
            best[positions], seals[positions] = labels["used_at"][blocks], labels["seal"][blocks]
            offsets[positions] = blocks_offset(region) + blocks * self.block_bytes
        count = int(best.argmin())
        wanted = np.frombuffer(b"".join(hashes[:count]), np.uint64)
        checksums = seals[:count] ^ wanted[::2] ^ wanted[1::2] ^ np.uint64(scope.number)
        return list(map(Location, offsets[:count].tolist(), checksums.tolist()))

    def keep_one_copy(self, hashes: Sequence[bytes], *, in_host_tier: bool = False) -> NDArray[np.intp]:
        """Marks one copy of each block as just used, and the others as spare.

        Returns the region of each kept copy, or -1. A prefix counts as used after the blocks that follow it,
        which are useless without it.
        """
        now, kept = time.monotonic_ns(), np.full(len(hashes), -1)
        for region, labels, blocks, positions in self._copies(hashes, self.scope):
            if not in_host_tier or region % 2 == self.host % 2:
                is_first = kept[positions] < 0
                spare = np.where(labels["used_at"][blocks] == DEMOTED, DEMOTED, SPARE)
                labels["used_at"][blocks] = np.where(is_first, now - positions, spare)
                kept[positions[is_first]] = region
        return kept

    def distrust(self, hashes: Sequence[bytes], scope: Scope, offset: int | None = None) -> None:
        """No rank is to fetch any copy of these blocks, or else the one at `offset`."""
        for region, labels, blocks, _ in self._copies(hashes, scope):
            for block in blocks.tolist():
                if offset in (None, self.offset(region, block)):
                    labels["used_at"][block] = UNUSABLE
