"""Calls the kernels of experts.py for one layer, either as part of a program or at once."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.kernels.cpu.experts import (
    SORTED_WORDS,
    ExpertShape,
    down_code,
    gate_up_code,
    sort_code,
)
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget, Kernel
from fastdeploy_dp.engine.kernels.cpu.program import Argument, KernelCall, Placeholder
from fastdeploy_dp.engine.kernels.cpu.team import CALL_WORDS, ThreadTeam
from fastdeploy_dp.engine.weights import EXPERT_PARTS, expert_matrix


class ExpertLayer:
    """`held` must not be empty. `compile_kernel(generate, shape)` returns a kernel."""

    def __init__(
        self,
        spec: ModelSpec,
        layer: int,
        held: Collection[int],
        packed: Mapping[str, NDArray[Any]],
        target: CpuTarget,
        compile_kernel: Callable[..., Kernel],
    ) -> None:
        assert spec.experts
        self._holds_all = len(held) == spec.experts.count
        self._addresses = np.zeros((spec.experts.count, len(EXPERT_PARTS)), np.int64)
        for expert in held:
            matrices = [packed[expert_matrix(layer, expert, part)] for part in EXPERT_PARTS]
            self._addresses[expert] = [matrix.ctypes.data for matrix in matrices]
        shape = ExpertShape(
            target, spec.experts.count, spec.hidden_size, spec.experts.width, matrices[0].dtype
        )
        self._shape = shape
        self._sort, self._gate_up, self._down = (
            compile_kernel(generate, shape) for generate in (sort_code, gate_up_code, down_code)
        )
        self._group_count = np.zeros(1, np.int64)
        self._constants = self._group_count.ctypes.data, self._addresses.ctypes.data
        self._table = np.zeros((3, CALL_WORDS), np.int64)

    def record(self, x: Placeholder, chosen: Placeholder) -> Placeholder:
        if not self._holds_all:
            raise ValueError("a rank that holds only some experts needs `remote_experts`")
        per_row, shape = chosen.width, self._shape
        order, inner, outputs = (
            Placeholder(per_row * width, x.recording)
            for width in (2 * SORTED_WORDS, shape.width, shape.hidden)
        )
        common: tuple[Argument, ...] = ("rows", per_row, order, *self._constants)
        weights = per_row * shape.width * shape.hidden
        x.recording.append(KernelCall(self._sort, (chosen, 0, *common)))
        x.recording.append(KernelCall(self._gate_up, (x, inner, *common), 2 * weights))
        x.recording.append(KernelCall(self._down, (inner, outputs, *common), weights))
        return outputs

    def run(
        self, team: ThreadTeam, x: NDArray[np.float32], rows: NDArray[Any], experts: NDArray[Any]
    ) -> NDArray[np.float32]:
        """See `Kernels.expert_outputs`. The arguments must have been checked."""
        pairs, shape = len(rows), self._shape
        x = np.ascontiguousarray(x)
        rows, experts = np.ascontiguousarray(rows, np.int64), np.ascontiguousarray(experts, np.int32)
        order, inner = np.empty((pairs, SORTED_WORDS), np.int64), np.empty((pairs, shape.width), np.float32)
        outputs = np.empty((pairs, shape.hidden), np.float32)
        common, inner_address = (pairs, 1, order.ctypes.data, *self._constants), inner.ctypes.data
        self._table[:, : 3 + len(common)] = (
            (self._sort.address, experts.ctypes.data, rows.ctypes.data, *common),
            (self._gate_up.address, x.ctypes.data, inner_address, *common),
            (self._down.address, inner_address, outputs.ctypes.data, *common),
        )
        team.run(self._table)
        return outputs
