"""Packs a matrix for the linear kernel, as [panel, input, 2 * lanes outputs].

A panel holds all the weights of 2 * lanes consecutive outputs. It is read front to back, and each
input's weights fill two vector registers. In bfloat16, outputs j and j + lanes share a 32-bit word, so that
a shift gives one register and a mask the other. In int8, a panel ends with the scales of its outputs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.tensor_file import TensorLayout, to_float32
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget
from fastdeploy_dp.engine.weights import Matrix, to_int8

BFLOAT16, INT8 = np.dtype(np.uint16), np.dtype(np.int8)
SCALE_ROWS = 4  # an int8 panel's float32 scales take as much space as this many inputs


@dataclass(frozen=True)
class PanelPacking:
    target: CpuTarget
    int8: bool = False

    @property
    def name(self) -> str:
        kind = "-int8" if self.int8 else "" if self.target.widens_float16 else "-widened"
        return f"panels{2 * self.target.lanes}{kind}"

    def layout(self, matrix: Matrix) -> TensorLayout:
        outputs, inputs = matrix.shape
        width = 2 * self.target.lanes
        panels = -(-outputs // width)
        if self.int8 and matrix.quantizable:
            return INT8, (panels, inputs + SCALE_ROWS, width)
        widened = matrix.dtype == np.float16 and not self.target.widens_float16
        return np.dtype(np.float32) if widened else matrix.dtype, (panels, inputs, width)

    def pack(self, matrix: Matrix) -> NDArray[Any]:
        (dtype, (panels, _, width)), inputs = self.layout(matrix), matrix.shape[1]
        rows = matrix.read(matrix.dtype if dtype == INT8 else dtype)
        if padding := panels * width - len(rows):
            rows = np.pad(rows, ((0, padding), (0, 0)))
        if dtype == INT8:
            integers, scales = to_int8(rows)
            columns = integers.reshape(panels, width, inputs).transpose(0, 2, 1)
            return np.concatenate([columns, scales.view(INT8).reshape(panels, SCALE_ROWS, width)], axis=1)
        if dtype == BFLOAT16:
            halves = rows.reshape(panels, 2, width // 2, inputs)
            words = halves[:, 1].astype(np.uint32) << 16 | halves[:, 0]
            return np.ascontiguousarray(words.transpose(0, 2, 1)).view(BFLOAT16)
        return np.ascontiguousarray(rows.reshape(panels, width, inputs).transpose(0, 2, 1))


def unpack_rows(packed: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[np.float32]:
    """Recovers rows of the original matrix, so that tied embeddings need no second copy of it."""
    width = packed.shape[2]
    panel, column = np.divmod(rows, width)
    if packed.dtype == INT8:
        scales = packed[panel, -SCALE_ROWS:].reshape(len(rows), -1).view(np.float32)
        return to_float32(packed[panel, :-SCALE_ROWS, column]) * np.take_along_axis(
            scales, column[:, None], 1
        )
    if packed.dtype == BFLOAT16:
        half, lane = np.divmod(column, width // 2)
        column = 2 * lane + half
    return to_float32(packed[panel, :, column])
