"""The index of the host tier. The blocks themselves are in the cache manager's memory."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from fastdeploy_dp.cache.holdings import Holdings


class HostTier:
    def __init__(self, size: int, holdings: Holdings) -> None:
        self.size = size
        self._holdings = holdings
        self._blank = list(reversed(range(size)))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # next to be overwritten first

    def __len__(self) -> int:
        return len(self._slots)

    def keep(self, name: bytes) -> bool:
        """Whether it is here; if so, it is now the last to go."""
        if name in self._slots:
            self._slots.move_to_end(name)
        return name in self._slots

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The slots of as many leading names as are here."""
        return [self._slots[name] for name in takewhile(self.keep, names)]

    def demote(self, names: Iterable[bytes]) -> None:
        """These are back in the pool, so their copies here are the cheapest to lose."""
        for name in names:
            if name in self._slots:
                self._slots.move_to_end(name, last=False)

    def take_slot(self) -> int | None:
        """None if all are being written to."""
        if self._blank or not self._slots:
            return self._blank.pop() if self._blank else None
        name, slot = self._slots.popitem(last=False)
        self._holdings.remove(name)
        return slot

    def return_slot(self, slot: int, name: bytes | None) -> None:
        """With the name of the block that it now holds, if any."""
        if name is None or name in self._slots:
            self._blank.append(slot)
        else:
            self._slots[name] = slot
            self._holdings.add(name)

    def clear(self) -> None:
        while self._slots:
            name, slot = self._slots.popitem()
            self._holdings.remove(name)
            self._blank.append(slot)
