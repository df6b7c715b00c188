"""Gives each entry of the input an id that no other has, and finds entries by id.

It holds hashes in arrays: a set of a million ids would take several times the memory.
"""

from array import array
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastdeploy_dp.client.batch.inputs import ImageFolderInput, InputEntry, JsonlInput
from fastdeploy_dp.errors import ConfigError, OperationError


class InputIndex:
    """An entry is known by its position among the others. Raises ConfigError."""

    def __init__(self, source: JsonlInput | ImageFolderInput) -> None:
        self.path = source.path
        self._source = source
        id_hashes, numbers, explicit, bad = array("q"), array("I"), bytearray(), bytearray()
        for entry in source:
            id_hashes.append(hash(entry.custom_id))
            numbers.append(entry.number)
            explicit.append(entry.has_explicit_id)
            bad.append(isinstance(entry.request, str))
        if not id_hashes:
            kind = "images" if isinstance(source, ImageFolderInput) else "requests"
            raise ConfigError(f"{self.path} holds no {kind}; check the path")
        self._id_hashes = np.frombuffer(id_hashes, np.int64)
        self._rename_counts = np.zeros(len(id_hashes), np.uint8)
        self._order = self._rename_duplicates(numbers, np.frombuffer(explicit, bool))
        self.is_invalid = np.frombuffer(bad, bool) | (
            np.frombuffer(explicit, bool) & (self._rename_counts > 0)
        )

    def __len__(self) -> int:
        return len(self._id_hashes)

    def __iter__(self) -> Iterator[InputEntry]:
        """Lines added meanwhile are left for the next run. Raises OperationError if others have changed."""
        entries = iter(self._source)
        for id_hash, rename_count in zip(self._id_hashes, self._rename_counts, strict=True):
            entry = next(entries, None)
            if entry and rename_count:
                entry = _renamed(entry, int(rename_count))
            if not entry or hash(entry.custom_id) != id_hash:
                raise OperationError(f"{self.path} was changed while the job ran; run the command again")
            yield entry

    def find(self, custom_id: str) -> int | None:
        id_hash = hash(custom_id)
        insertion_point = int(self._id_hashes.searchsorted(id_hash, sorter=self._order))
        position = self._order[min(insertion_point, len(self) - 1)]
        return int(position) if self._id_hashes[position] == id_hash else None

    def _rename_duplicates(self, numbers: "array[int]", explicit: np.ndarray) -> np.ndarray:
        """An id stays with the first line that chose it. Returns the positions in order of their keys."""
        while True:
            order = np.lexsort((~explicit | (self._rename_counts > 0), self._id_hashes))
            in_order = self._id_hashes[order]
            duplicates = order[1:][in_order[1:] == in_order[:-1]]
            if not len(duplicates):
                return order
            for position in duplicates:
                self._rename_counts[position] += 1
                self._id_hashes[position] = hash(
                    _fallback_id(numbers[position], int(self._rename_counts[position]))
                )


def _fallback_id(number: int, rename_count: int) -> str:
    return f"line-{number}" + "_" * (rename_count - 1)


def _renamed(entry: InputEntry, rename_count: int) -> InputEntry:
    repeated = f"custom_id: an earlier line has {entry.custom_id!r} too; give each line its own"
    request = repeated if entry.has_explicit_id else entry.request
    return replace(entry, custom_id=_fallback_id(entry.number, rename_count), request=request)
