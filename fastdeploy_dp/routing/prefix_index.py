"""Which ranks have cached which blocks."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

MAX_BLOCKS = 500_000  # about 100 MB
_EPOCH_BITS = 32
_EPOCH_MASK = (1 << _EPOCH_BITS) - 1


class PrefixIndex:
    """A set of ranks is an integer with a bit for each, so a lookup costs the same in any fleet.

    When the index is full, it evicts the blocks that were stored longest ago, which only costs cache hits.

    Losing a rank does not scan the index. It begins a new epoch instead. Each entry carries the epoch in
    which it was written, and a reader masks out the ranks that have been lost since then.
    """

    def __init__(self, capacity: int = MAX_BLOCKS) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[bytes, int] = OrderedDict()  # holders << _EPOCH_BITS | epoch
        self._epoch = 0
        self._lost_in: dict[int, int] = {}  # for each rank, the epoch that its latest loss ended
        self._lost_since: dict[int, int] = {}  # a cache: for an epoch, the set of ranks lost in or after it

    def __len__(self) -> int:
        return len(self._entries)

    def store(self, rank: int, hashes: Iterable[bytes]) -> None:
        for block in hashes:
            holders = self._holders(self._entries.pop(block, 0)) | 1 << rank
            self._entries[block] = holders << _EPOCH_BITS | self._epoch
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)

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
