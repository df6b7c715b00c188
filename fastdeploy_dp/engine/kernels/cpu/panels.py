"""The layout of a matrix for the linear kernel: [panel, input, 2 * lanes outputs].

A panel is read front to back, and each input's weights fill two vector registers. In bfloat16, outputs j
and j + lanes share a 32-bit word, so that a shift gives one register and a mask the other.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.tensor_file import Layout, to_float32
from fastdeploy_dp.engine.kernels.cpu.jit import Target
from fastdeploy_dp.engine.weights import Matrix

BFLOAT16 = np.dtype(np.uint16)


@dataclass(frozen=True)
class Panels:
    target: Target

    @property
    def name(self) -> str:
        return f"panels{2 * self.target.lanes}" + ("" if self.target.widens_float16 else "-widened")

    def layout(self, matrix: Matrix) -> Layout:
        outputs, inputs = matrix.shape
        width = 2 * self.target.lanes
        widened = matrix.dtype == np.float16 and not self.target.widens_float16
        return np.dtype(np.float32) if widened else matrix.dtype, (-(-outputs // width), inputs, width)

    def pack(self, matrix: Matrix) -> NDArray[Any]:
        dtype, (panels, inputs, width) = self.layout(matrix)
        rows = matrix.read(dtype)
        if padding := panels * width - len(rows):
            rows = np.pad(rows, ((0, padding), (0, 0)))
        if dtype == BFLOAT16:
            halves = rows.reshape(panels, 2, width // 2, inputs)
            words = halves[:, 1].astype(np.uint32) << 16 | halves[:, 0]
            return np.ascontiguousarray(words.transpose(0, 2, 1)).view(BFLOAT16)
        return np.ascontiguousarray(rows.reshape(panels, width, inputs).transpose(0, 2, 1))


def unpack_rows(packed: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[np.float32]:
    """Rows of the original matrix, so that tied embeddings need no second copy."""
    width = packed.shape[2]
    panel, column = np.divmod(rows, width)
    if packed.dtype == BFLOAT16:
        half, lane = np.divmod(column, width // 2)
        column = 2 * lane + half
    return to_float32(packed[panel, :, column])
