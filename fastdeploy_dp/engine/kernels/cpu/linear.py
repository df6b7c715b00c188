"""Matrix multiplication, with the weights packed in panels (see panels.py).

Each output is a single float32 sum in input order, so it does not depend on how the rows are tiled.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdeploy_dp.engine.kernels.cpu.dsl import BYTES, INDEX, Code, Index, Pointer, Value, Variable
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget
from fastdeploy_dp.engine.kernels.cpu.panels import BFLOAT16, INT8, SCALE_ROWS

_CACHE_LINE = 64
# Rows are multiplied in blocks of this size, so that a block stays in the L2 cache for all panels.
_ROW_BLOCK_BYTES = 256 << 10
# A single row is multiplied by this many panels at once. One panel gives only two independent sums, too
# few to hide their latency, and a core gets more memory bandwidth when it reads from several places.
_PANELS_TOGETHER = 4
_LINES_AHEAD = 8
_ELEMENTS = {BFLOAT16: "i32", INT8: "i8", np.dtype(np.float16): "half", np.dtype(np.float32): "float"}


@dataclass(frozen=True)
class _PanelShape:
    target: CpuTarget
    inputs: int
    dtype: np.dtype[Any]

    @property
    def width(self) -> int:
        return 2 * self.target.lanes

    @property
    def stride(self) -> int:
        """Elements from one input's weights to the next."""
        return self.target.lanes if self.dtype == BFLOAT16 else self.width

    @property
    def panel_size(self) -> int:
        return (self.inputs + SCALE_ROWS * (self.dtype == INT8)) * self.stride

    @property
    def line(self) -> int:
        """Elements in a cache line."""
        return _CACHE_LINE // BYTES[_ELEMENTS[self.dtype]]


def linear_code(target: CpuTarget, inputs: int, dtype: np.dtype[Any], biased: bool) -> Code:
    """A task is one block of rows times one panel, or a single row times several panels."""
    code, shape = Code(), _PanelShape(target, inputs, dtype)
    x, y, rows = code.pointer(), code.pointer(), code.integer()
    weights, outputs, bias = code.pointer(_ELEMENTS[dtype]), code.integer(), code.pointer()
    width, size, max_height = shape.width, shape.panel_size, target.accumulators // 2
    sums = code.scratch(max_height * width)

    def finish(row: Index, index: Value, total: Pointer) -> None:
        """Scales one row's sums for panel `index`, adds the bias, and stores them as outputs."""
        first, scales = index * width, (weights + index * size + inputs * shape.stride).of("float")

        def put(offset: Index, lanes: int) -> None:
            value = total.load(offset, lanes)
            if dtype == INT8:
                value *= scales.load(offset, lanes)
            y[outputs * row + first + offset] = value + bias.load(first + offset, lanes) if biased else value

        with code.when(outputs - first > width - 1):
            put(0, width)
        with code.when(outputs - first < width), code.loop(outputs - first) as offset:
            put(offset, 0)

    panels = (outputs + (width - 1)) // width
    # Each block of rows reads all the weights again. It takes at least four tiles to hide that cost.
    block = max_height * max(4, _ROW_BLOCK_BYTES // (4 * inputs * max_height))
    blocks = (rows + (block - 1)) // block
    groups = (panels + (_PANELS_TOGETHER - 1)) // _PANELS_TOGETHER
    task = code.task(groups.where(rows.equals(1), blocks * panels))

    with code.when(rows.equals(1)):
        index = task * _PANELS_TOGETHER
        group = [weights + (index + n).at_most(panels - 1) * size for n in range(_PANELS_TOGETHER)]
        _tile(shape, x, 1, group, sums, ahead=_LINES_AHEAD * shape.line, pace=shape.line)
        with code.loop(_PANELS_TOGETHER) as n:
            finish(0, index + n, sums + n * width)

    with code.when(rows > 1):
        index, number = task % panels, task // panels
        first = rows * number // blocks
        count, panel = rows * (number + 1) // blocks - first, weights + index * size
        tiles = (count + (max_height - 1)) // max_height
        # Each tile prefetches its share of the next panel, so loading overlaps with all of the arithmetic.
        pace = (tiles + (shape.line - 1)) // tiles
        with code.loop(tiles) as tile:
            # Make the tiles equally high. A short last tile would have too few sums to hide their latency.
            start, stop = first + count * tile // tiles, first + count * (tile + 1) // tiles
            ahead = tile * size // tiles + size
            for height in range(2, max_height + 1):
                with code.when((stop - start).equals(height)):
                    _tile(shape, x + start * inputs, height, [panel], sums, ahead=ahead, pace=pace)
            with code.loop(stop, start=start) as row:
                finish(row, index, sums + (row - start) * width)
    return code


def _tile(
    shape: _PanelShape,
    x: Pointer,
    height: int,
    panels: list[Pointer],
    result: Pointer,
    *,
    ahead: Index,
    pace: Index,
) -> None:
    """Multiplies `height` rows of `x` by `panels`, and writes the sums to `result` as [row, panel, width].

    Prefetching starts `ahead` elements into each panel, and advances by `pace` per cache line read.
    """
    code, lanes, inputs = x.code, shape.target.lanes, shape.inputs
    sums = [[Variable(code.zeros(lanes)) for _ in range(2 * len(panels))] for _ in range(height)]

    def multiply(k: Value, count: int) -> None:
        columns, places = x + k, [panel + k * shape.stride for panel in panels]
        for n in range(count):
            vectors = [vector for place in places for vector in _widen(place + n * shape.stride, lanes)]
            for row in range(height):
                factor = code.value(columns[row * inputs + n], vectors[0].type)
                for total, vector in zip(sums[row], vectors, strict=True):
                    total.add_product(factor, vector)

    unroll, lines = max(1, shape.line // shape.stride), max(1, shape.stride // shape.line)
    whole, fetched = inputs - inputs % unroll, Variable(code.value(ahead, INDEX))
    with code.loop(whole, step=unroll) as k:
        for _ in range(lines):
            for panel in panels:
                panel.prefetch(fetched.value)
            fetched.value += pace
        multiply(k, unroll)
    if whole < inputs:
        with code.loop(inputs, start=whole) as k:
            multiply(k, 1)
    for n, total in enumerate(total for row in sums for total in row):
        result[n * lanes] = total.value


def _widen(weights: Pointer, lanes: int) -> list[Value]:
    """Loads one input's weights from a panel as two float32 vectors."""
    if weights.element == "i32":
        words = weights.load(0, lanes)
        return [bits.cast("bitcast", "float") for bits in (words << 16, words & -(1 << 16))]
    pair = [weights.load(offset, lanes) for offset in (0, lanes)]
    if weights.element == "float":
        return pair
    return [vector.cast("fpext" if weights.element == "half" else "sitofp", "float") for vector in pair]
