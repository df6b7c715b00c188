"""KV blocks in memory that a rank shares with its cache manager."""

import mmap
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from fastdeploy_dp.cache.messages import check_pattern
from fastdeploy_dp.errors import StartupError


@contextmanager
def explain_mapping_failure(size: int) -> Iterator[None]:
    """Turns a failure to map `size` bytes of KV cache into a StartupError."""
    try:
        yield
    except (OSError, OverflowError):
        raise StartupError(
            f"cannot reserve {size / 1e9:.1f} GB for the KV cache; lower --kv-cache-tokens"
        ) from None


class SharedBlocks:
    """An anonymous memory file. Only written pages use memory, and it is freed when its last user exits.

    A peer must present `token` to read these blocks. Only the deployment's own processes are told it.
    """

    def __init__(self, count: int, block_bytes: int) -> None:
        self.count = count
        self.block_bytes = block_bytes
        self.token = secrets.token_hex(16)
        self.descriptor = os.memfd_create(f"kv-{self.token}")
        weakref.finalize(self, os.close, self.descriptor)
        size = count * block_bytes
        with explain_mapping_failure(size):
            os.pwrite(self.descriptor, check_pattern(self.token), size)
            self.memory = mmap.mmap(self.descriptor, size)

    def discard(self, block: int) -> None:
        """Frees the memory pages that lie wholly inside a block."""
        start = -(-block * self.block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (block + 1) * self.block_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start:
            self.memory.madvise(mmap.MADV_REMOVE, start, end - start)


class KvStaging(Protocol):
    """Makes blocks of the engine's KV cache available in shared memory while the cache manager copies them.

    The tuned kernels keep their cache in `shared`, so they have nothing to do. The plain kernels keep it in
    Paddle tensors, and copy blocks to and from `shared`.
    """

    shared: SharedBlocks
    layout: str  # names the arrangement of a block's bytes; ranks exchange blocks only if theirs match

    def stage(self, blocks: list[int], *, for_reading: bool) -> None:
        """Called before a transfer. With `for_reading`, `shared` must then hold the blocks' contents."""

    def unstage(self, blocks: list[int], *, written: bool) -> None:
        """Called after a transfer. With `written`, the engine must take the new contents from `shared`."""


class ZeroCopyStaging:
    """For kernels that use the shared blocks as their KV cache."""

    def __init__(self, shared: SharedBlocks, layout: str) -> None:
        self.shared, self.layout = shared, layout

    def stage(self, blocks: list[int], *, for_reading: bool) -> None:
        pass

    def unstage(self, blocks: list[int], *, written: bool) -> None:
        pass
