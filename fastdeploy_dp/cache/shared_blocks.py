"""KV blocks in memory that a cache manager can reach, and through which it reaches the engine's."""

import mmap
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from fastdeploy_dp.errors import StartupError


def trial_pattern(token: str) -> bytes:
    """What follows the last block, for peers to fetch as a test of the way."""
    return token.encode() * 128


@contextmanager
def reserving(size: int) -> Iterator[None]:
    """Around the calls that map `size` bytes of KV cache. Raises StartupError."""
    try:
        yield
    except (OSError, OverflowError):
        raise StartupError(
            f"cannot reserve {size / 1e9:.1f} GB for the KV cache; lower --kv-cache-tokens"
        ) from None


class SharedBlocks:
    """A file without a name: it takes memory only where written, and goes with its last user.

    `token` is shown only to the deployment's own processes, and is their pass to these blocks.
    """

    def __init__(self, count: int, block_bytes: int) -> None:
        self.count = count
        self.block_bytes = block_bytes
        self.token = secrets.token_hex(16)
        self.descriptor = os.memfd_create(f"kv-{self.token}")
        weakref.finalize(self, os.close, self.descriptor)
        size = count * block_bytes
        with reserving(size):
            os.pwrite(self.descriptor, trial_pattern(self.token), size)
            self.memory = mmap.mmap(self.descriptor, size)

    def discard(self, block: int) -> None:
        """Gives back the memory of the pages that lie wholly inside a block."""
        start = -(-block * self.block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (block + 1) * self.block_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start:
            self.memory.madvise(mmap.MADV_REMOVE, start, end - start)


class Window(Protocol):
    """Between `open` and `close`, the given blocks of `shared` stand for those of the engine."""

    shared: SharedBlocks
    layout: str

    def open(self, blocks: list[int], *, for_reading: bool) -> None: ...

    def close(self, blocks: list[int], *, written: bool) -> None: ...
