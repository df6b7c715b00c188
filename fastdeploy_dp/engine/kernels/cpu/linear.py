"""Matrix multiplication, with the weights packed in panels (see panels.py)."""

from typing import Any

import numpy as np

from fastdeploy_dp.engine.kernels.cpu.dsl import Code, Index, Pointer, Value
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget
from fastdeploy_dp.engine.kernels.cpu.tiles import PANELS_TOGETHER, PanelShape, multiply_row, multiply_rows


def linear_code(target: CpuTarget, inputs: int, dtype: np.dtype[Any], biased: bool) -> Code:
    """A task is one block of rows times one panel, or a single row times several panels."""
    code, shape = Code(), PanelShape(target, inputs, dtype)
    x, y, rows = code.pointer(), code.pointer(), code.integer()
    weights, outputs, bias = code.pointer(shape.element), code.integer(), code.pointer()
    width, size, block = shape.width, shape.panel_size, shape.block_rows
    sums = code.scratch(block * width)

    def finish(row: Index, index: Value, total: Pointer) -> None:
        """Scales one row's sums for panel `index`, adds the bias, and stores them as outputs."""
        first = index * width
        for offset, lanes in shape.real_outputs(outputs - first):
            value = shape.scaled(total, weights + index * size, offset, lanes)
            y[outputs * row + first + offset] = value + bias.load(first + offset, lanes) if biased else value

    panels = (outputs + (width - 1)) // width
    blocks = (rows + (block - 1)) // block
    groups = (panels + (PANELS_TOGETHER - 1)) // PANELS_TOGETHER
    task = code.task(groups.where(rows.equals(1), blocks * panels))

    with code.when(rows.equals(1)):
        index = task * PANELS_TOGETHER
        group = [weights + (index + n).at_most(panels - 1) * size for n in range(PANELS_TOGETHER)]
        multiply_row(shape, x, group, sums)
        with code.loop(PANELS_TOGETHER) as n:
            finish(0, index + n, sums + n * width)

    with code.when(rows > 1):
        index, number = task % panels, task // panels
        first = rows * number // blocks
        count, panel = rows * (number + 1) // blocks - first, weights + index * size
        multiply_rows(
            shape,
            lambda start, n: x + (first + start) * inputs + n * inputs,
            count,
            panel,
            panel + size,
            sums,
        )
        with code.loop(count) as row:
            finish(first + row, index, sums + row * width)
    return code
