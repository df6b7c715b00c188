"""Packs matrices in panels and multiplies rows by them: the linear kernel, and the inner loop of experts.py.

A packed matrix is [panel, input, 2 * lanes outputs]. A panel is read front to back, and each input's weights
fill two vector registers. In bfloat16, outputs j and j + lanes share a 32-bit word, so that a shift gives one
register and a mask the other. In int8, a panel ends with the scales of its outputs.

A tile is as many rows and panels as have their sums in registers at once. Each output is a single float32
sum in input order, so it does not depend on how the rows are tiled.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.tensor_file import TensorLayout, to_float32
from fastdeploy_dp.engine.kernels.cpu.dsl import BYTES, INDEX, Code, Index, Pointer, Value, Variable
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget
from fastdeploy_dp.engine.weights import Matrix, to_int8

BFLOAT16, INT8 = np.dtype(np.uint16), np.dtype(np.int8)
SCALE_ROWS = 4  # an int8 panel's float32 scales take as much space as this many inputs
# A single row is multiplied by this many panels at once. One panel gives only two independent sums, too
# few to hide their latency, and a core gets more memory bandwidth when it reads from several places.
PANELS_TOGETHER = 4
_CACHE_LINE = 64
# Rows are multiplied in blocks of this size, so that a block stays in the L2 cache for all panels.
_ROW_BLOCK_BYTES = 256 << 10
_MAX_BLOCK_TILES = 32  # a block's sums are on the stack
_LINES_AHEAD = 8
_PREFETCH_STREAMS = 2  # the next panel is fetched as this many parts side by side, which is faster than one
_ELEMENTS = {BFLOAT16: "i32", INT8: "i8", np.dtype(np.float16): "half", np.dtype(np.float32): "float"}

RowAt = Callable[[Value, int], Pointer]  # given (start, n), the address of row start + n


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


@dataclass(frozen=True)
class PanelShape:
    target: CpuTarget
    inputs: int
    dtype: np.dtype[Any]

    @property
    def element(self) -> str:
        return _ELEMENTS[self.dtype]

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
        return _CACHE_LINE // BYTES[self.element]

    @property
    def tile_rows(self) -> int:
        return self.target.accumulators // 2

    @property
    def block_rows(self) -> int:
        """Each block of rows reads all the weights again. It takes at least four tiles to hide that cost."""
        tiles = _ROW_BLOCK_BYTES // (4 * self.inputs * self.tile_rows)
        return self.tile_rows * min(max(4, tiles), _MAX_BLOCK_TILES)

    def real_outputs(self, remaining: Value) -> Iterator[tuple[Index, int]]:
        """Yields (offset, lanes) to cover a panel's outputs. Those from `remaining` on are padding."""
        code = remaining.code
        with code.when(remaining > self.width - 1):
            yield 0, self.width
        with code.when(remaining < self.width), code.loop(remaining) as offset:
            yield offset, 0

    def scaled(self, sums: Pointer, panel: Pointer, offset: Index, lanes: int) -> Value:
        """Loads finished sums, and in int8 applies the panel's scales."""
        value = sums.load(offset, lanes)
        if self.dtype == INT8:
            value *= (panel + self.inputs * self.stride).of("float").load(offset, lanes)
        return value


def multiply_row(shape: PanelShape, row: Pointer, panels: list[Pointer], sums: Pointer) -> None:
    """Writes the sums as [panel, width]."""
    ahead = [panel + _LINES_AHEAD * shape.line for panel in panels]
    _tile(shape, [row], panels, sums, ahead=ahead, pace=shape.line)


def multiply_rows(
    shape: PanelShape, row_at: RowAt, count: Value, panel: Pointer, upcoming: Pointer, sums: Pointer
) -> None:
    """Multiplies two or more rows by `panel`, and prefetches `upcoming`. Writes the sums as [row, width]."""
    code = count.code
    tiles = (count + (shape.tile_rows - 1)) // shape.tile_rows
    # Each tile prefetches its share of the next panel, so loading overlaps with all of the arithmetic.
    pace, part = (tiles + (shape.line - 1)) // tiles, shape.panel_size // _PREFETCH_STREAMS
    with code.loop(tiles) as tile:
        # Make the tiles equally high. A short last tile would have too few sums to hide their latency.
        start, stop = count * tile // tiles, count * (tile + 1) // tiles
        ahead = [upcoming + tile * part // tiles + n * part for n in range(_PREFETCH_STREAMS)]
        for height in range(2, shape.tile_rows + 1):
            with code.when((stop - start).equals(height)):
                rows = [row_at(start, n) for n in range(height)]
                _tile(shape, rows, [panel], sums + start * shape.width, ahead=ahead, pace=pace)


def _tile(
    shape: PanelShape,
    rows: list[Pointer],
    panels: list[Pointer],
    result: Pointer,
    *,
    ahead: list[Pointer],
    pace: Index,
) -> None:
    """Multiplies `rows` by `panels`, and writes the sums to `result` as [row, panel, width].

    For each cache line that it reads, it prefetches at one of `ahead`, and advances that one by `pace`.
    """
    code, lanes, inputs = result.code, shape.target.lanes, shape.inputs
    sums = [[Variable(code.zeros(lanes)) for _ in range(2 * len(panels))] for _ in rows]

    def multiply(k: Value, count: int) -> None:
        columns, places = [row + k for row in rows], [panel + k * shape.stride for panel in panels]
        for n in range(count):
            vectors = [vector for place in places for vector in _widen(place + n * shape.stride, lanes)]
            for column, totals in zip(columns, sums, strict=True):
                factor = code.value(column[n], vectors[0].type)
                for total, vector in zip(totals, vectors, strict=True):
                    total.add_product(factor, vector)

    # One pass of the loop reads `turns` cache lines for each of `ahead`.
    elements = max(shape.stride, shape.line * len(ahead) // len(panels))
    unroll, turns = elements // shape.stride, elements * len(panels) // (shape.line * len(ahead))
    whole, fetched = inputs - inputs % unroll, Variable(code.value(0, INDEX))
    with code.loop(whole, step=unroll) as k:
        for _ in range(turns):
            for place in ahead:
                place.prefetch(fetched.value)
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
