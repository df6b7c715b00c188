"""Gives each entry of the input an id that no other has, and finds entries by id.

It holds hashes in arrays: a set of a million ids would take several times the memory.
"""

from array import array
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastdeploy_dp.client.batch.inputs import Entry, Images, Lines
from fastdeploy_dp.errors import ConfigError, OperationError


class Catalogue:
    """An entry is known by its position among the others. Raises ConfigError."""

    def __init__(self, source: Lines | Images) -> None:
        self.path = source.path
        self._source = source
        keys, numbers, named, bad = array("q"), array("I"), bytearray(), bytearray()
        for entry in source:
            keys.append(hash(entry.custom_id))
            numbers.append(entry.number)
            named.append(entry.names_itself)
            bad.append(isinstance(entry.request, str))
        if not keys:
            kind = "images" if isinstance(source, Images) else "requests"
            raise ConfigError(f"{self.path} holds no {kind}; check the path")
        self._keys = np.frombuffer(keys, np.int64)
        self._renamings = np.zeros(len(keys), np.uint8)
        self._order = self._settle_clashes(numbers, np.frombuffer(named, bool))
        self.is_bad = np.frombuffer(bad, bool) | (np.frombuffer(named, bool) & (self._renamings > 0))

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Entry]:
        """Lines added meanwhile are left for the next run. Raises OperationError if others have changed."""
        entries = iter(self._source)
        for key, renamings in zip(self._keys, self._renamings, strict=True):
            entry = next(entries, None)
            if entry and renamings:
                entry = _renamed(entry, int(renamings))
            if not entry or hash(entry.custom_id) != key:
                raise OperationError(f"{self.path} was changed while the job ran; run the command again")
            yield entry

    def find(self, custom_id: str) -> int | None:
        key = hash(custom_id)
        place = int(self._keys.searchsorted(key, sorter=self._order))
        position = self._order[min(place, len(self) - 1)]
        return int(position) if self._keys[position] == key else None

    def _settle_clashes(self, numbers: "array[int]", named: np.ndarray) -> np.ndarray:
        """An id stays with the first line that chose it. Returns the positions in order of their keys."""
        while True:
            order = np.lexsort((~named | (self._renamings > 0), self._keys))
            in_order = self._keys[order]
            losers = order[1:][in_order[1:] == in_order[:-1]]
            if not len(losers):
                return order
            for position in losers:
                self._renamings[position] += 1
                self._keys[position] = hash(_spare_id(numbers[position], int(self._renamings[position])))


def _spare_id(number: int, renamings: int) -> str:
    return f"line-{number}" + "_" * (renamings - 1)


def _renamed(entry: Entry, renamings: int) -> Entry:
    repeated = f"custom_id: an earlier line has {entry.custom_id!r} too; give each line its own"
    request = repeated if entry.names_itself else entry.request
    return replace(entry, custom_id=_spare_id(entry.number, renamings), request=request)
