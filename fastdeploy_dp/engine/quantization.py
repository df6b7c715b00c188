"""Weights rounded to 8 bits, with one scale for each of a matrix's outputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.tensor_file import to_float32

# The output head of a large model is gigabytes in float32, so it is never widened all at once.
_ROWS_AT_ONCE = 1024


def to_int8(matrix: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Integers of [outputs, inputs], and the scales of [outputs, 1] that give the matrix back."""
    integers, scales = np.empty(matrix.shape, np.int8), np.empty((len(matrix), 1), np.float32)
    for first in range(0, len(matrix), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        rows = to_float32(matrix[part])
        scales[part] = np.maximum(np.abs(rows).max(axis=1, keepdims=True) / 127, np.finfo(np.float32).tiny)
        integers[part] = np.rint(rows / scales[part])
    return integers, scales
