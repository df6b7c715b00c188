"""What the cache needs from the kernels: their KV blocks as bytes in the pool's memory."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastdeploy_dp.errors import StartupError

# Takes the number of blocks, the bytes of one, and a name for their arrangement. Raises OSError.
OpenPool = Callable[[int, int, str], mmap.mmap]


def private_pool(size: int, block_bytes: int, layout: str) -> mmap.mmap:
    """For an engine that shares its cache with nobody."""
    return mmap.mmap(-1, size * block_bytes)


@contextmanager
def explain_mapping_failure(size: int) -> Iterator[None]:
    """Turns a failure to map `size` bytes of KV cache into a StartupError."""
    try:
        yield
    except (OSError, OverflowError, ValueError) as error:
        raise StartupError(
            f"cannot reserve {size / 1e9:.1f} GB for the KV cache ({error}); lower --kv-cache-tokens, "
            "or lift `ulimit -v` and `ulimit -f`"
        ) from None


class KvStaging:
    """For kernels that use `memory` as their KV cache. Others must override it, and copy."""

    is_zero_copy = True

    def __init__(self, open_pool: OpenPool, size: int, block_bytes: int, layout: str) -> None:
        self.block_bytes = block_bytes
        with explain_mapping_failure(size * block_bytes):
            self.memory = open_pool(size, block_bytes, layout)

    def stage(self, blocks: list[int], *, for_reading: bool) -> None:
        """Called before a transfer. With `for_reading`, `memory` must then hold the blocks' contents."""

    def unstage(self, blocks: list[int], written: int = 0) -> None:
        """Called after a transfer. The engine must take the first `written` of them from `memory`."""
