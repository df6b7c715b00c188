"""Implements `Kernels` with the generated CPU kernels.

The operations only record kernel calls. `chain` turns the recorded calls into a `Program` that runs them.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.staging import KvStaging, OpenPool, private_pool
from fastdeploy_dp.checkpoint.architectures import Activation, ExpertSpec
from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.disk_cache import WeightCache
from fastdeploy_dp.engine.kernels.cpu.attention import AttentionGeometry, attention_code, store_code
from fastdeploy_dp.engine.kernels.cpu.dsl import Code
from fastdeploy_dp.engine.kernels.cpu.experts import ExpertLayer
from fastdeploy_dp.engine.kernels.cpu.jit import Kernel
from fastdeploy_dp.engine.kernels.cpu.products import round_code
from fastdeploy_dp.engine.kernels.cpu.program import Buffer, KernelCall, Placeholder, Program, PythonCall
from fastdeploy_dp.engine.kernels.cpu.rowwise import add_code, combine_code, rms_norm_code, route_code
from fastdeploy_dp.engine.kernels.cpu.team import ThreadTeam
from fastdeploy_dp.engine.kernels.cpu.tiles import (
    PanelPacking,
    PanelShape,
    linear_code,
    products_of,
    unpack_rows,
)
from fastdeploy_dp.engine.kernels.interface import Batch, HeldExperts, Operation, RemoteExperts, Tensor
from fastdeploy_dp.engine.weights import Matrix
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for


class TunedKernels:
    """`packed` holds each matrix as `packing` has packed it. `outputs` holds its outputs without padding."""

    def __init__(
        self,
        spec: ModelSpec,
        packed: Mapping[str, NDArray[Any]],
        outputs: Mapping[str, int],
        packing: PanelPacking,
        *,
        threads: int,
        kv_blocks: int,
        code_folder: Path,
        open_pool: OpenPool = private_pool,
    ) -> None:
        self.kv_blocks = kv_blocks
        self._outputs, self._packing, target = outputs, packing, packing.target
        self._target, self._code_folder = target, code_folder
        self._team = ThreadTeam(target, threads, code_folder)
        self._compiled: dict[Hashable, Kernel] = {}
        self._geometry = AttentionGeometry(spec, target, packing.bfloat16)
        layout = (
            "tuned layout" + " in bfloat16" * packing.bfloat16 + " from int8 products" * packing.int8_products
        )
        self.kv_staging = KvStaging(open_pool, kv_blocks, self._geometry.block_size * 4, layout)
        self._cache = np.frombuffer(self.kv_staging.memory, np.float32)
        self._embedded, self._selected = Buffer(spec.hidden_size), Buffer(spec.hidden_size)
        self._batch_arrays: dict[str, NDArray[Any]] = {}
        self._step_values: dict[str, int] = {}
        self._held = HeldExperts(spec, packed)
        self._use(packed)

    def _use(self, packed: Mapping[str, NDArray[Any]]) -> None:
        # Kernels see only addresses, so the arrays behind them are kept alive here.
        self._packed, self._vectors = packed, list[NDArray[np.float32]]()
        self._expert_layers = {
            layer: ExpertLayer(self._geometry.spec, layer, held, packed, self._target, self._kernel)
            for layer, held in self._held.by_layer.items()
            if held
        }

    def with_weights(self, matrices: Mapping[str, Matrix], cache: WeightCache) -> "TunedKernels":
        twin = copy(self)
        twin._use(cache.load(matrices, self._packing))
        return twin

    def _kernel(self, generate: Callable[..., Code], *shape: Hashable) -> Kernel:
        key = (generate, *shape)
        if key not in self._compiled:
            self._compiled[key] = Kernel(
                generate, *shape, target=self._target, cache_folder=self._code_folder
            )
        return self._compiled[key]

    def _address(self, vector: NDArray[np.float32]) -> int:
        self._vectors.append(np.ascontiguousarray(vector))
        return self._vectors[-1].ctypes.data

    def chain(
        self, operations: Sequence[Operation], width: int, on_progress: Callable[[], None]
    ) -> Operation:
        return Program(operations, width, self._team, self._step_values, on_progress)

    def begin(self, batch: Batch, rotations: NDArray[np.float32]) -> None:
        slots, tiles, tables = _batch_tables(batch, self._geometry.tile_tokens)
        self._batch_arrays = {"rotations": rotations, "slots": slots, "tiles": tiles, "tables": tables}
        addresses = {name: array.ctypes.data for name, array in self._batch_arrays.items()}
        self._step_values.update(addresses, tile_count=len(tiles))

    def embed(self, matrix: str, tokens: NDArray[np.int64]) -> Tensor:
        return self._embedded.copy_of(
            unpack_rows(self._packed[matrix], tokens, self._geometry.spec.hidden_size)
        )

    def select_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        return self._selected.copy_of(x[rows])

    def to_numpy(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        return x

    def expert_outputs(
        self, layer: int, x: NDArray[np.float32], rows: NDArray[Any], experts: NDArray[Any]
    ) -> NDArray[np.float32]:
        self._held.check(layer, x, rows, experts)
        if not len(rows):
            return np.empty((0, x.shape[1]), np.float32)
        return self._expert_layers[layer].run(self._team, x, rows, experts)

    def linear(
        self, matrix: str, bias: NDArray[np.float32] | None, glu: Activation | None = None
    ) -> Operation:
        packed, outputs = self._packed[matrix], self._outputs[matrix]
        arguments = packed.ctypes.data, outputs, 0 if bias is None else self._address(bias)

        def multiply(x: Placeholder) -> Placeholder:
            shape = PanelShape(products_of(self._target, packed), x.width)
            if shape.products.group > 1:
                x = x.record(
                    self._kernel(round_code, shape.products, x.width), shape.row_words, 1, by_row=True
                )
            kernel = self._kernel(linear_code, shape, bias is not None, glu)
            return x.record(kernel, outputs // (2 if glu else 1), *arguments, weights=packed.size)

        return multiply

    def rms_norm(self, gains: NDArray[np.float32], eps: float) -> Operation:
        def normalise(x: Placeholder) -> Placeholder:
            kernel = self._kernel(rms_norm_code, self._target, x.width, *gains.shape, eps)
            return x.record(kernel, x.width, self._address(gains), by_row=True)

        return normalise

    def add(self, x: Placeholder, y: Placeholder, scale: float = 1.0) -> Placeholder:
        return x.record(self._kernel(add_code, self._target, x.width, scale), x.width, y, by_row=True)

    def route(
        self, logits: Placeholder, experts: ExpertSpec, bias: NDArray[np.float32] | None
    ) -> tuple[Placeholder, Placeholder]:
        kernel = self._kernel(route_code, self._target, experts)
        weights = Placeholder(experts.per_token, logits.recording)
        address = self._address(np.zeros(experts.count, np.float32) if bias is None else bias)
        return logits.record(kernel, experts.per_token, weights, address, by_row=True), weights

    def apply_experts(
        self, layer: int, x: Placeholder, chosen: Placeholder, remote: RemoteExperts | None
    ) -> Placeholder:
        if remote is None:
            return self._expert_layers[layer].record(x, chosen)

        def fetch(x: NDArray[np.float32], chosen: NDArray[np.float32], outputs: NDArray[np.float32]) -> None:
            remote(layer, x, chosen.view(np.int32), outputs.reshape(*chosen.shape, -1))

        outputs = Placeholder(chosen.width * x.width, x.recording)
        x.recording.append(PythonCall(fetch, (x, chosen, outputs)))
        return outputs

    def combine(self, outputs: Placeholder, weights: Placeholder) -> Placeholder:
        width = outputs.width // weights.width
        kernel = self._kernel(combine_code, self._target, width, weights.width)
        return outputs.record(kernel, width, weights, by_row=True)

    def attend(self, layer: int, qkv: Placeholder) -> Placeholder:
        geometry, spec = self._geometry, self._geometry.spec
        cache = self._cache.ctypes.data + layer * geometry.layer_size * self._cache.itemsize
        store = self._kernel(store_code, geometry, spec.attention[layer].rope)
        attention = self._kernel(attention_code, geometry, spec.attention[layer].window)
        qkv.recording.append(KernelCall(store, (qkv, "rows", cache, "rotations", "slots"), by_row=True))
        return qkv.record(attention, spec.heads * spec.head_dim, cache, "tiles", "tables", "tile_count")


def _batch_tables(batch: Batch, tile_tokens: int) -> list[NDArray[np.int64]]:
    """Returns each row's slot in the KV cache, and the `tiles` and `tables` of `attention_code`."""
    slots: list[int] = []
    tiles: list[tuple[int, int, int, int]] = []
    tables: list[int] = []
    for entry, row in zip(batch.entries, batch.first_rows, strict=True):
        slots += (
            entry.blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
            for p in range(entry.start, entry.stop)
        )
        position = entry.start
        while position < entry.stop:
            tokens = tile_tokens if entry.stop - position >= tile_tokens else 1
            tiles.append((row + position - entry.start, position, len(tables), tokens))
            position += tokens
        tables += entry.blocks[: blocks_for(entry.stop)]
    return [np.array(numbers, np.int64) for numbers in (slots, tiles, tables)]
