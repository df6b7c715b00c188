"""Which KV blocks are in use, and which still hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice, takewhile

from fastdeploy_dp.cache.holdings import Holdings


class BlockPool:
    """Block numbers only; the tensors are the engine's."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holdings = Holdings()
        self.on_evict: Callable[[int], object] = lambda block: None
        self._users = [0] * size
        # A stack, so that memory that was touched once is used again before fresh pages are.
        self._blank = list(reversed(range(size)))
        # Cached blocks without a user, next to be evicted first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def used(self) -> int:
        return self.size - self.free

    def claim_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Takes the cached blocks for as many leading hashes as there are."""
        blocks = [self._by_hash[name] for name in takewhile(self._by_hash.__contains__, hashes)]
        self.retain(blocks)
        return blocks

    def retain(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] += 1

    def next_victims(self, count: int) -> list[tuple[int, bytes]]:
        """The cached blocks that allocating `count` would evict."""
        return [
            (block, self._hash_of[block]) for block in islice(self._idle, max(count - len(self._blank), 0))
        ]

    def allocate(self, count: int) -> list[int]:
        """Takes `count` blocks to write to; at most `free`."""
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for block in blocks:
            self._users[block] = 1
        return blocks

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        name = self._hash_of.pop(block)
        del self._by_hash[name]
        self.holdings.remove(name)
        self.on_evict(block)
        return block

    def publish(self, block: int, name: bytes) -> None:
        """Offers a full block for reuse, unless an equal one is on offer already."""
        if name not in self._by_hash:
            self._by_hash[name] = block
            self._hash_of[block] = name
            self.holdings.add(name)

    def release(self, blocks: list[int]) -> None:
        # Last block first: a block is of no use once an earlier one of its prefix is evicted.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
