"""The generated kernels behind the model's interface: Paddle tensors in, their addresses down."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.shared_blocks import Window
from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.kernels.cpu.attention import Geometry, attention_code, store_code
from fastdeploy_dp.engine.kernels.cpu.dsl import Code
from fastdeploy_dp.engine.kernels.cpu.jit import Kernel, Target
from fastdeploy_dp.engine.kernels.cpu.linear import linear_code, row_block
from fastdeploy_dp.engine.kernels.cpu.panels import unpack_rows
from fastdeploy_dp.engine.kernels.cpu.rowwise import rms_norm_code, row_tasks, swiglu_code
from fastdeploy_dp.engine.kernels.interface import Attention, Batch, Operation
from fastdeploy_dp.engine.kernels.kv_memory import DirectWindow
from fastdeploy_dp.engine.runtime import Tensor, paddle, to_tensor
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for

# More tasks even out threads that run at different speeds; fewer keep each thread's prefetch on track.
_TASKS_PER_THREAD = 3


def _empty(rows: int, width: int) -> Tensor:
    return paddle.empty([rows, width], paddle.float32)


class TunedKernels:
    """`packed` holds each matrix in panels for `target`, and `outputs` its size without their padding."""

    def __init__(
        self,
        spec: ModelSpec,
        packed: Mapping[str, NDArray[Any]],
        outputs: Mapping[str, int],
        target: Target,
        *,
        threads: int,
        kv_blocks: int,
        code_folder: Path,
    ) -> None:
        self.kv_blocks = kv_blocks
        self._packed, self._outputs = packed, outputs
        self._target, self._threads, self._code_folder = target, threads, code_folder
        self._compiled: dict[Hashable, Kernel] = {}
        self._geometry = Geometry(spec, target)
        window = DirectWindow(kv_blocks, self._geometry.block_size)
        self.window: Window = window
        self._cache = window.cache
        self._store = self._kernel(store_code, self._geometry)
        self._attend = self._kernel(attention_code, self._geometry)

    def _kernel(self, generate: Callable[..., Code], *shape: Hashable) -> Kernel:
        key = (generate, *shape)
        if key not in self._compiled:
            self._compiled[key] = Kernel(generate(*shape), self._target, self._threads, self._code_folder)
        return self._compiled[key]

    def embed(self, matrix: str, tokens: NDArray[np.int64]) -> Tensor:
        return to_tensor(unpack_rows(self._packed[matrix], tokens))

    def linear(self, matrix: str) -> Operation:
        packed, outputs = self._packed[matrix], self._outputs[matrix]
        panels, inputs, width = packed.shape
        kernel = self._kernel(linear_code, self._target, inputs, packed.dtype)
        block, groups = row_block(self._target, inputs), min(panels, self._threads * _TASKS_PER_THREAD)
        weights = packed.ctypes  # holds on to the array

        def multiply(x: Tensor) -> Tensor:
            rows = x.shape[0]
            y = _empty(rows, panels * width)
            kernel(-(-rows // block) * groups, x.data_ptr(), weights.data, y.data_ptr(), rows, panels, groups)
            return y if outputs == panels * width else y[:, :outputs].contiguous()

        return multiply

    def rms_norm(self, weight: NDArray[np.float32], eps: float) -> Operation:
        kernel = self._kernel(rms_norm_code, self._target, len(weight), eps)
        gain = weight.ctypes

        def normalise(x: Tensor) -> Tensor:
            rows, width = x.shape
            y, runs = _empty(rows, width), rows * width // len(weight)
            kernel(row_tasks(runs), x.data_ptr(), gain.data, y.data_ptr(), runs)
            return y

        return normalise

    def swiglu(self, width: int) -> Operation:
        kernel = self._kernel(swiglu_code, self._target, width)

        def activate(x: Tensor) -> Tensor:
            rows = x.shape[0]
            y = _empty(rows, width)
            kernel(row_tasks(rows), x.data_ptr(), y.data_ptr(), rows)
            return y

        return activate

    def attention(self, batch: Batch, rotations: NDArray[np.float32]) -> Attention:
        geometry, spec, rows = self._geometry, self._geometry.spec, len(rotations)
        slots, tiles, tables = (array.ctypes for array in _index(batch, geometry.tile_tokens))
        angles, base, tile_count = rotations.ctypes, self._cache.ctypes.data, tiles.shape[0]
        tasks = tile_count * spec.heads // geometry.tile_heads
        layer_bytes = geometry.layer_size * self._cache.itemsize

        def attend(layer: int, qkv: Tensor) -> Tensor:
            cache, y = base + layer * layer_bytes, _empty(rows, spec.heads * spec.head_dim)
            self._store(row_tasks(rows), qkv.data_ptr(), angles.data, slots.data, cache, rows)
            self._attend(tasks, qkv.data_ptr(), cache, y.data_ptr(), tiles.data, tables.data, tile_count)
            return y

        return attend


def _index(batch: Batch, tile_tokens: int) -> list[NDArray[np.int64]]:
    """Each row's slot in the cache, then the tiles and tables that `attention_code` describes."""
    slots: list[int] = []
    tiles: list[tuple[int, int, int, int]] = []
    tables: list[int] = []
    for span, row in zip(batch.spans, batch.first_rows, strict=True):
        slots += (
            span.blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in range(span.start, span.stop)
        )
        position = span.start
        while position < span.stop:
            tokens = tile_tokens if span.stop - position >= tile_tokens else 1
            tiles.append((row + position - span.start, position, len(tables), tokens))
            position += tokens
        tables += span.blocks[: blocks_for(span.stop)]
    return [np.array(numbers, np.int64) for numbers in (slots, tiles, tables)]
