"""Which ranks hold which blocks."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

MAX_BLOCKS = 500_000  # about 100 MB


class PrefixIndex:
    """A set of ranks is an integer with a bit for each, so a lookup costs the same in any fleet.

    When it is full, the blocks that were stored longest ago are forgotten, which only costs hits.
    """

    def __init__(self, capacity: int = MAX_BLOCKS) -> None:
        self._capacity = capacity
        self._holders: OrderedDict[bytes, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._holders)

    def store(self, rank: int, names: Iterable[bytes]) -> None:
        for name in names:
            self._holders[name] = self._holders.pop(name, 0) | 1 << rank
            if len(self._holders) > self._capacity:
                self._holders.popitem(last=False)

    def drop(self, rank: int, names: Iterable[bytes]) -> None:
        for name in names:
            if others := self._holders.get(name, 0) & ~(1 << rank):
                self._holders[name] = others
            else:
                self._holders.pop(name, None)

    def forget(self, rank: int) -> None:
        self.drop(rank, [name for name, holders in self._holders.items() if holders >> rank & 1])

    def levels(self, names: Sequence[bytes], ranks: int) -> list[tuple[int, int]]:
        """Pairs of a number of leading blocks and those of `ranks` that hold them all, shallowest first."""
        levels, depth = [], 0
        for name in names:
            deeper = ranks & self._holders.get(name, 0)
            if deeper != ranks:
                if depth:
                    levels.append((depth, ranks))
                if not deeper:
                    return levels
                ranks = deeper
            depth += 1
        return [*levels, (depth, ranks)] if depth else levels
