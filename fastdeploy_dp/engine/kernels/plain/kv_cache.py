"""The memory of the plain kernels' KV cache, and its copies for the cache manager."""

import math
import mmap
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.shared_blocks import SharedBlocks, explain_mapping_failure
from fastdeploy_dp.engine.kernels.interface import Tensor
from fastdeploy_dp.engine.kernels.plain.runtime import paddle, to_tensor
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE


def lazy_zeros(*shape: int) -> NDArray[np.float32]:
    """Zeros that take up memory only once they are written. Raises StartupError."""
    size = math.prod(shape) * 4
    with explain_mapping_failure(size):
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.float32).reshape(shape)


class CopyingStaging:
    """The KV cache is in Paddle tensors, perhaps on a GPU. Only staged blocks are in shared memory."""

    layout = "plain layout"

    def __init__(self, caches: list[Tensor]) -> None:
        slots, *token = caches[0].shape
        shape = (slots // BLOCK_SIZE, len(caches), BLOCK_SIZE, *token)
        self.shared = SharedBlocks(shape[0], math.prod(shape[1:]) * 4)
        self._mirror = np.frombuffer(self.shared.memory, np.float32).reshape(shape)
        self._caches = caches
        self._staged: Counter[int] = Counter()  # how many transfers and leases use each block

    def stage(self, blocks: list[int], *, for_reading: bool) -> None:
        self._staged.update(blocks)
        if for_reading:
            slots = self._slots(blocks)
            for index, cache in enumerate(self._caches):
                rows = paddle.gather(cache, slots).numpy()
                self._mirror[blocks, index] = rows.reshape(len(blocks), *self._mirror.shape[2:])

    def unstage(self, blocks: list[int], *, written: bool) -> None:
        if written:
            slots = self._slots(blocks)
            for index, cache in enumerate(self._caches):
                rows = self._mirror[blocks, index].reshape(-1, *cache.shape[1:])
                paddle.scatter_(cache, slots, to_tensor(rows))
        self._staged -= Counter(blocks)
        for block in blocks:
            if block not in self._staged:
                self.shared.discard(block)

    def _slots(self, blocks: list[int]) -> Tensor:
        slots = np.array(blocks)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)
        return to_tensor(slots.ravel())
