"""Rows times a matrix in panels. Each output is one float32 sum in input order, whatever the tile."""

from typing import Any

import numpy as np

from fastdeploy_dp.engine.kernels.cpu.dsl import Code, Pointer, Value, Variable
from fastdeploy_dp.engine.kernels.cpu.jit import Target
from fastdeploy_dp.engine.kernels.cpu.panels import BFLOAT16

_CACHE_LINE = 64
# Of the rows that pass over each panel, so that they stay in the second-level cache.
_ROW_BLOCK_BYTES = 384 << 10


def row_block(target: Target, inputs: int) -> int:
    tile = target.accumulators // 2
    # Every block reads all the weights again, which takes several tiles of work to hide.
    return tile * max(4, _ROW_BLOCK_BYTES // (4 * inputs * tile))


def linear_code(target: Target, inputs: int, dtype: np.dtype[Any]) -> Code:
    """A task is one block of rows times one group of panels."""
    code = Code()
    lanes, tile_rows, block = target.lanes, target.accumulators // 2, row_block(target, inputs)
    element = "i32" if dtype == BFLOAT16 else "half" if dtype == np.float16 else "float"
    stride = lanes if dtype == BFLOAT16 else 2 * lanes  # elements from one input's weights to the next
    lines = -(-2 * lanes * dtype.itemsize // _CACHE_LINE)

    x, weights, y = code.pointer(), code.pointer(element), code.pointer()
    rows, panels, groups = code.integer(), code.integer(), code.integer()
    outputs = panels * (2 * lanes)

    def tile(height: int, x: Pointer, panel: Pointer, y: Pointer, ahead: Pointer, pace: Value) -> None:
        sums = [[Variable(code.zeros(lanes)) for _ in range(2)] for _ in range(height)]
        with code.loop(inputs) as k:
            for line in range(lines):
                (ahead + k * pace).prefetch(line * stride // lines)
            pair, column = _widen(panel + k * stride, lanes), x + k
            for row in range(height):
                factor = code.value(column[row * inputs], pair[0].type)
                for total, vector in zip(sums[row], pair, strict=True):
                    total.add_product(factor, vector)
        for row in range(height):
            for half, total in enumerate(sums[row]):
                y[outputs * row + half * lanes] = total.value

    with code.tasks() as task:
        group, first = task % groups, task // groups * block
        count = (rows - first).at_most(block)
        tiles = (count + (tile_rows - 1)) // tile_rows
        # Each tile fetches its share of the next panel, so memory is busy for as long as the arithmetic.
        pace = (tiles + (stride - 1)) // tiles
        with code.loop(panels * (group + 1) // groups, start=panels * group // groups) as index:
            panel = weights + index * (inputs * stride)
            with code.loop(tiles) as number:
                # Tiles of equal height: a short last one would wait on the latency of its few sums.
                start, stop = first + count * number // tiles, first + count * (number + 1) // tiles
                source, result = x + start * inputs, y + start * outputs + index * (2 * lanes)
                ahead = panel + inputs * stride + number * (inputs * stride) // tiles
                for height in range(1, tile_rows + 1):
                    with code.when((stop - start).equals(height)):
                        tile(height, source, panel, result, ahead, pace)
    return code


def _widen(weights: Pointer, lanes: int) -> list[Value]:
    if weights.element == "i32":
        words = weights.load(0, lanes)
        return [bits.cast("bitcast", "float") for bits in (words << 16, words & -(1 << 16))]
    pair = [weights.load(offset, lanes) for offset in (0, lanes)]
    return [vector.cast("fpext", "float") for vector in pair] if weights.element == "half" else pair
