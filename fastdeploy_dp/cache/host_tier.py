"""The index of the host tier, the second-level cache for blocks that the pool evicts.

The blocks themselves are in the cache manager's memory, in numbered slots.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from fastdeploy_dp.cache.cached_hashes import CachedHashes


class HostTier:
    def __init__(self, size: int, cached_hashes: CachedHashes) -> None:
        self.size = size
        self._cached_hashes = cached_hashes
        self._empty = list(reversed(range(size)))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by block hash, least recently used first

    def __len__(self) -> int:
        return len(self._slots)

    def touch(self, block_hash: bytes) -> bool:
        """Returns whether the block is here, and if so marks it as the most recently used."""
        if block_hash in self._slots:
            self._slots.move_to_end(block_hash)
        return block_hash in self._slots

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the slots of the longest prefix of `hashes` that is here, and touches them."""
        return [self._slots[block_hash] for block_hash in takewhile(self.touch, hashes)]

    def demote(self, hashes: Iterable[bytes]) -> None:
        """Makes these blocks the next to be overwritten. For blocks that the pool has a copy of again."""
        for block_hash in hashes:
            if block_hash in self._slots:
                self._slots.move_to_end(block_hash, last=False)

    def take_slot(self) -> int | None:
        """Returns a slot to write to, evicting a block if need be, or None if every slot is being written."""
        if self._empty:
            return self._empty.pop()
        if not self._slots:
            return None
        block_hash, slot = self._slots.popitem(last=False)
        self._cached_hashes.remove(block_hash)
        return slot

    def return_slot(self, slot: int, block_hash: bytes | None) -> None:
        """Ends a write. `block_hash` names the block that the slot now holds, or is None after a failure."""
        if block_hash is None or block_hash in self._slots:
            self._empty.append(slot)
        else:
            self._slots[block_hash] = slot
            self._cached_hashes.add(block_hash)

    def clear(self) -> None:
        while self._slots:
            block_hash, slot = self._slots.popitem()
            self._cached_hashes.remove(block_hash)
            self._empty.append(slot)
