"""Gives each entry of the input a unique id, and looks entries up by id.

The index keeps hashes of the ids in arrays, because a set of a million strings would take several times as
much memory.
"""

from array import array
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastdeploy_dp.client.batch.inputs import FileInput, ImageFolderInput, InputEntry
from fastdeploy_dp.errors import ConfigError, OperationError


class InputIndex:
    """Refers to an entry by its position in the input, counted from 0.

    Raises ConfigError if the input is unreadable, or holds no valid request.
    """

    def __init__(self, source: FileInput | ImageFolderInput) -> None:
        self.path = source.path
        self._source = source
        id_hashes, numbers, explicit, invalid = array("q"), array("I"), bytearray(), bytearray()
        for entry in source:
            id_hashes.append(hash(entry.custom_id))
            numbers.append(entry.number)
            explicit.append(entry.has_explicit_id)
            invalid.append(isinstance(entry.request, str))
        if not id_hashes:
            kind = "images" if isinstance(source, ImageFolderInput) else "requests"
            raise ConfigError(f"{self.path} holds no {kind}; check the path")
        if all(invalid):
            first = next(iter(source))
            raise ConfigError(f"{self.path} holds no valid request; {first.label}: {first.request}")
        self._id_hashes = np.frombuffer(id_hashes, np.int64)
        self._rename_counts = np.zeros(len(id_hashes), np.uint8)
        has_explicit_id = np.frombuffer(explicit, bool)
        self._order = self._rename_duplicates(numbers, has_explicit_id)
        # A line that repeats an earlier line's custom_id is invalid too.
        self.is_invalid = np.frombuffer(invalid, bool) | (has_explicit_id & (self._rename_counts > 0))

    def __len__(self) -> int:
        return len(self._id_hashes)

    def __iter__(self) -> Iterator[InputEntry]:
        """Reads the input again, and yields its entries with their unique ids.

        Lines that were appended after indexing are left for the next run. Raises OperationError if the ids of
        the indexed lines have changed.
        """
        entries = iter(self._source)
        for id_hash, rename_count in zip(self._id_hashes, self._rename_counts, strict=True):
            entry = next(entries, None)
            if entry and rename_count:
                entry = _renamed(entry, int(rename_count))
            if not entry or hash(entry.custom_id) != id_hash:
                raise OperationError(f"{self.path} was changed while the job ran; run the command again")
            yield entry

    def find(self, custom_id: str) -> int | None:
        """The position of the entry with this id, or None if there is none."""
        id_hash = hash(custom_id)
        insertion_point = int(self._id_hashes.searchsorted(id_hash, sorter=self._order))
        position = self._order[min(insertion_point, len(self) - 1)]
        return int(position) if self._id_hashes[position] == id_hash else None

    def _rename_duplicates(self, numbers: "array[int]", explicit: np.ndarray) -> np.ndarray:
        """Makes the ids unique, and returns the positions sorted by id hash.

        The first line that names an id explicitly keeps it. Every other line with that id gets a fallback id.
        A fallback id may be taken too, so this repeats until no duplicate is left.
        """
        while True:
            order = np.lexsort((~explicit | (self._rename_counts > 0), self._id_hashes))
            in_order = self._id_hashes[order]
            duplicates = order[1:][in_order[1:] == in_order[:-1]]
            if not len(duplicates):
                return order
            for position in duplicates:
                self._rename_counts[position] += 1
                new_id = _fallback_id(numbers[position], int(self._rename_counts[position]))
                self._id_hashes[position] = hash(new_id)


def _fallback_id(number: int, rename_count: int) -> str:
    return f"line-{number}" + "_" * (rename_count - 1)


def _renamed(entry: InputEntry, rename_count: int) -> InputEntry:
    repeated = f"custom_id: an earlier line has {entry.custom_id!r} too; give each line its own"
    request = repeated if entry.has_explicit_id else entry.request
    return replace(entry, custom_id=_fallback_id(entry.number, rename_count), request=request)
