"""Allocates KV blocks, and keeps the unused ones as a prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import islice, takewhile


class BlockPool:
    """Deals only in block numbers. The keys and values themselves are in the kernels' memory.

    A block is in use (its reference count is above zero), evictable (unused, but cached under its hash)
    or empty.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.cached_hashes = CachedHashes()
        self._ref_counts = [0] * size
        # A stack, so that blocks whose pages are already in memory are reused before untouched ones.
        self._empty = list(reversed(range(size)))
        # In order of eviction: the least recently used block comes first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def used(self) -> int:
        return self.size - self.free

    def claim_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the longest cached prefix of `hashes`, and adds a reference to each."""
        blocks = [self._by_hash[block_hash] for block_hash in takewhile(self._by_hash.__contains__, hashes)]
        self.retain(blocks)
        return blocks

    def retain(self, blocks: list[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1

    def next_victims(self, count: int) -> list[tuple[int, bytes]]:
        """The cached blocks, with their hashes, that allocating `count` blocks would evict."""
        return [
            (block, self._hash_of[block])
            for block in islice(self._evictable, max(count - len(self._empty), 0))
        ]

    def allocate(self, count: int) -> list[int]:
        """Returns `count` blocks to write to, evicting if need be. `count` must not exceed `free`."""
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        self._uncache(block)
        return block

    def _uncache(self, block: int) -> None:
        block_hash = self._hash_of.pop(block)
        del self._by_hash[block_hash]
        self.cached_hashes.remove(block_hash)

    def discard(self, hashes: Iterable[bytes]) -> None:
        """Takes them out of the prefix cache. Blocks that are in use stay so, but cannot be found."""
        for block in [self._by_hash[each] for each in hashes if each in self._by_hash]:
            self._uncache(block)
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)

    def clear(self) -> None:
        self.discard(self._by_hash)

    def holds(self, block: int, block_hash: bytes) -> bool:
        return self._hash_of.get(block) == block_hash

    def publish(self, block: int, block_hash: bytes) -> bool:
        """Adds a finished block to the prefix cache. False if a block with the same hash is there already."""
        if block_hash in self._by_hash:
            return False
        self._by_hash[block_hash] = block
        self._hash_of[block] = block_hash
        self.cached_hashes.add(block_hash)
        return True

    def release(self, blocks: list[int]) -> None:
        # In reverse, so that a prefix is evicted from its end. A block is useless without those before it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)


class CachedHashes:
    """Counts a hash's copies in the pool and the host tier, and collects the changes for routing."""

    def __init__(self) -> None:
        self._copies: Counter[bytes] = Counter()
        self._unreported: dict[bytes, bool] = {}  # True if the hash was stored, False if it was dropped

    def add(self, block_hash: bytes) -> None:
        self._copies[block_hash] += 1
        if self._copies[block_hash] == 1:
            self._record_change(block_hash, stored=True)

    def remove(self, block_hash: bytes) -> None:
        self._copies[block_hash] -= 1
        if not self._copies[block_hash]:
            del self._copies[block_hash]
            self._record_change(block_hash, stored=False)

    def _record_change(self, block_hash: bytes, *, stored: bool) -> None:
        # A change that undoes an unreported one cancels it. That also bounds the size of `_unreported`.
        if self._unreported.pop(block_hash, None) is None:
            self._unreported[block_hash] = stored

    def reported(self) -> list[bytes]:
        """The cached hashes as of the last `take_changes`.

        An API server that has just connected starts from this list, and applies the next changes to it.
        """
        unchanged = [block_hash for block_hash in self._copies if block_hash not in self._unreported]
        return unchanged + [block_hash for block_hash, stored in self._unreported.items() if not stored]

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes that were stored, and those that were dropped, since the last call."""
        changes, self._unreported = self._unreported, {}
        return [h for h in changes if changes[h]], [h for h in changes if not changes[h]]
