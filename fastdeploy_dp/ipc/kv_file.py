"""The layout of a node's KV file: anonymous, sparse memory that holds the KV blocks of all its ranks.

The launcher's parent keeps it open, so it outlives any rank, needs no room in /dev/shm, and goes with the
deployment. Each slot of the node has two regions in it: its rank's pool, and its part of the host tier.
A region is a label for each block, and then the blocks. cache/store.py says how they are used.
"""

import fcntl
import mmap
import os
import secrets
import struct
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

SAMPLE_BYTES = 4096  # the file begins with this many random bytes, which a test transfer fetches
_REGION_SPAN, _LABELS_SPAN = 1 << 42, 1 << 34
_HEADER = np.dtype(
    [
        ("sample", np.uint8, SAMPLE_BYTES),
        ("resets", np.uint64, 1024),  # by model; changes when its cached blocks must no longer be used
        ("regions", [(name, np.uint64) for name in ("scope", "size", "touched", "block_bytes")], 4096),
    ]
)
_LABEL = np.dtype([("hash", np.uint64, 2), ("seal", np.uint64), ("used_at", np.int64)])


def create_kv_file() -> int:
    descriptor = os.memfd_create(f"kv-{secrets.token_hex(16)}")
    os.write(descriptor, secrets.token_bytes(SAMPLE_BYTES))
    os.ftruncate(descriptor, _HEADER.itemsize)
    return descriptor


def regions_of(slot: int) -> tuple[int, int]:
    """Its pool, and its part of the host tier."""
    return 2 * slot, 2 * slot + 1


def blocks_offset(region: int) -> int:
    return (region + 1) * _REGION_SPAN + _LABELS_SPAN


class KvFile:
    """Raises OSError."""

    def __init__(self, descriptor: int) -> None:
        path = f"/proc/self/fd/{descriptor}"
        self.name = os.readlink(path).split(":")[1].split()[0]
        self.descriptor = os.open(path, os.O_RDWR)  # opened again, so that its locks are its own
        weakref.finalize(self, os.close, self.descriptor)
        header = np.frombuffer(mmap.mmap(self.descriptor, _HEADER.itemsize), _HEADER)
        self.sample, self.resets, self.regions = (header[name][0] for name in _HEADER.fields or ())
        self._labels: dict[int, NDArray[Any]] = {}

    def lock(self, slot: int, kind: int = fcntl.F_WRLCK, *, wait: bool = True) -> None:
        """Only the holder may write the slot's blocks. A child that inherits `descriptor` holds it too."""
        command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
        fcntl.fcntl(self.descriptor, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, slot, 1, 0))

    def count_resets(self, model: int, count: int) -> None:
        """A change outdates all blocks of this model on the node, those of ranks that are down too."""
        self.resets[model % len(self.resets)] = count

    def labels(self, region: int) -> NDArray[Any]:
        """There may be more of them than the region has blocks."""
        size = max(int(self.regions["size"][region]), 1)
        if len(self._labels.get(region, ())) < size:
            memory = self._map(blocks_offset(region) - _LABELS_SPAN, size * _LABEL.itemsize)
            self._labels[region] = np.frombuffer(memory, _LABEL)
        return self._labels[region]

    def blocks(self, region: int) -> mmap.mmap:
        _, size, _, block_bytes = self.regions[region].item()
        return self._map(blocks_offset(region), size * block_bytes)

    def _map(self, offset: int, length: int) -> mmap.mmap:
        return mmap.mmap(self.descriptor, length, offset=offset)

    def lay_out(self, region: int, scope: int, size: int, block_bytes: int) -> None:
        """It keeps the blocks that it has room for, if they are of this scope, and frees the others."""
        os.pwrite(self.descriptor, b"\0", blocks_offset(region + 1) - _LABELS_SPAN - 1)  # only ever grows it
        old_scope, old_size, touched, old_bytes = self.regions[region].item()
        kept = min(size, touched) if (old_scope, old_bytes) == (scope, block_bytes) else 0
        if (start := -(-kept * old_bytes // mmap.PAGESIZE) * mmap.PAGESIZE) < old_size * old_bytes:
            self.labels(region)[kept:touched] = 0
            self.blocks(region).madvise(mmap.MADV_REMOVE, start)
        self.regions[region] = scope, size, kept, block_bytes


def free_slot(descriptor: int, slot: int) -> None:
    """Gives back the memory of a slot's blocks, unless a rank is using it."""
    file = KvFile(descriptor)
    try:
        file.lock(slot, wait=False)
    except BlockingIOError:
        return
    for region in regions_of(slot):
        if file.regions["size"][region]:
            file.lay_out(region, 0, 0, 0)
    file.lock(slot, fcntl.F_UNLCK)
