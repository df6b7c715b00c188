"""A block pool whose cached blocks other ranks can find, and which a replacement inherits."""

from collections.abc import Iterable
from itertools import takewhile

import numpy as np
from xxhash import xxh3_64_intdigest

from fastdeploy_dp.cache.block_pool import BlockPool
from fastdeploy_dp.cache.messages import Location
from fastdeploy_dp.cache.staging import KvStaging
from fastdeploy_dp.cache.store import DEMOTED, SPARE, UNUSABLE, KvStore


class SharedPool(BlockPool):
    """If the kernels keep their blocks elsewhere, a block has a label only while it is lent."""

    def __init__(self, size: int, store: KvStore, staging: KvStaging) -> None:
        super().__init__(size)
        self.store, self.staging = store, staging
        self.unshared: list[tuple[int, bytes]] = []  # cached blocks that no other rank can see
        self.fetched_checksums: dict[int, int] = {}  # spares `publish` the work of computing them
        self._used_at = store.file.labels(store.pool)["used_at"]
        self._reused: set[int] = set()
        self._spare: set[int] = set()  # besides those whose labels say so
        if not staging.is_zero_copy:
            store.labels(store.pool)[:] = 0
        for block, block_hash in store.inherited(store.pool):
            if super().publish(block, block_hash):
                self._evictable[block] = None
        self._empty = [block for block in self._empty if block not in self._evictable]
        # The earlier rank may have died of corrupt memory. Checking all its blocks now would delay the start.
        self._unchecked = set(self._evictable)

    def _compute_checksum(self, block: int) -> int:
        size = self.staging.block_bytes
        return xxh3_64_intdigest(memoryview(self.staging.memory)[block * size : (block + 1) * size])

    def _is_intact(self, block_hash: bytes) -> bool:
        block = self._by_hash.get(block_hash)
        if block in self._unchecked:
            self._unchecked.remove(block)
            if self._compute_checksum(block) != self.store.checksum(block, block_hash):
                self.discard([block_hash])
        return block_hash in self._by_hash

    def claim_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = super().claim_prefix(takewhile(self._is_intact, hashes))
        self._reused.update(blocks)
        self._spare.difference_update(blocks)
        return blocks

    def publish(self, block: int, block_hash: bytes) -> bool:
        if not super().publish(block, block_hash):
            return False
        if self.staging.is_zero_copy:
            checksum = self.fetched_checksums.get(block) or self._compute_checksum(block)
            self.store.label(self.store.pool, block, block_hash, checksum)
        elif self.store.host_size:
            self.unshared.append((block, block_hash))
        return True

    def _uncache(self, block: int) -> None:
        super()._uncache(block)
        self._used_at[block] = UNUSABLE
        for each in (self._unchecked, self._reused, self._spare):
            each.discard(block)

    # Blocks that have a copy elsewhere on the node need not be saved when they are evicted.

    def is_spare(self, block: int) -> bool:
        return block in self._spare or SPARE <= self._used_at[block] <= DEMOTED

    def note_saved(self, block: int, block_hash: bytes) -> None:
        if self.holds(block, block_hash):
            self._spare.add(block)

    def evict_spare_blocks_first(self) -> None:
        """But not those that this rank has found in its cache, such as a system prompt that all ranks use."""
        for block in np.flatnonzero(self.store.labels(self.store.pool)["used_at"] == SPARE).tolist():
            if block in self._reused or block in self._evictable:
                self._used_at[block] = DEMOTED
                if block not in self._reused:
                    self._evictable.move_to_end(block, last=False)

    # Blocks that the cache manager, or another rank, is about to read.

    def stage(self, cached: list[tuple[int, bytes]]) -> list[Location]:
        """End it with `staging.unstage`."""
        self.staging.stage([block for block, _ in cached], for_reading=True)
        return [
            Location(
                self.store.offset(self.store.pool, block),
                self.store.checksum(block, block_hash)
                if self.staging.is_zero_copy
                else self._compute_checksum(block),
            )
            for block, block_hash in cached
        ]

    def lend(self, hashes: list[bytes]) -> list[int]:
        """Keeps their longest cached prefix where other ranks can find it, until `take_back`."""
        blocks = super().claim_prefix(hashes)
        cached = list(zip(blocks, hashes, strict=False))
        for (block, block_hash), location in zip(cached, self.stage(cached), strict=True):
            self.store.label(self.store.pool, block, block_hash, location.checksum)
        return blocks

    def take_back(self, blocks: list[int], still_lent: Iterable[int]) -> None:
        if not self.staging.is_zero_copy:
            self._used_at[list(set(blocks).difference(still_lent))] = UNUSABLE
        self.staging.unstage(blocks)
        self.release(blocks)
