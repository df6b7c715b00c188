"""Packs matrices in panels and multiplies rows by them: the linear kernel, and the inner loop of experts.py.

A packed matrix is [panel, word, 2 * lanes outputs, the word's inputs]; products.py says what a word is. A
panel is read front to back, and each word's weights fill two vector registers. In int8, a panel ends with the
scales of its outputs. If bfloat16 is to be widened, outputs j and j + lanes share 32 bits, so that a shift
gives one register and a mask the other.

A tile is as many rows and panels as have their sums in registers at once. Each output is a single sum in
input order, so it does not depend on how the rows are tiled.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.architectures import Activation
from fastdeploy_dp.checkpoint.tensor_file import BFLOAT16, TensorLayout, to_float32
from fastdeploy_dp.engine.kernels.cpu.dsl import (
    BYTES,
    INDEX,
    Code,
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    gated,
)
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget
from fastdeploy_dp.engine.kernels.cpu.products import BLOCK_INPUTS, INT8, Products
from fastdeploy_dp.engine.weights import Matrix, to_int8

SCALE_ROWS = 4  # an int8 panel's float32 scales take as much space as this many inputs
# A single row is multiplied by this many panels at once. One panel gives only two independent sums, too
# few to hide their latency, and a core gets more memory bandwidth when it reads from several places.
PANELS_TOGETHER = 4
_CACHE_LINE = 64
# Rows are multiplied in blocks of this size, so that a block stays in the L2 cache for all panels.
_ROW_BLOCK_BYTES = 384 << 10
_MAX_BLOCK_TILES = 32  # a block's sums are on the stack
_LINES_AHEAD = 8
_ELEMENTS = {BFLOAT16: "i32", INT8: "i8", np.dtype(np.float16): "half", np.dtype(np.float32): "float"}

RowAt = Callable[[Value, int], Pointer]  # given (start, n), the address of row start + n


@dataclass(frozen=True)
class PanelPacking:
    """It decides what the kernels compute in. A matrix that is not `quantizable` is computed in float32."""

    target: CpuTarget
    int8: bool = False
    int8_products: bool = False  # whether the activations are rounded to int8 too
    bfloat16: bool = False  # products of bfloat16: in attention, and for matrices that are not in int8

    @staticmethod
    def choose(target: CpuTarget, dtype: str, int8: bool, checkpoint: np.dtype[Any]) -> "PanelPacking":
        suits_bfloat16 = dtype == "auto" and checkpoint == BFLOAT16 and target.has_fast_bfloat16
        int8_products = int8 and dtype != "float32" and target.int8_group > 1
        return PanelPacking(target, int8, int8_products, dtype == "bfloat16" or suits_bfloat16)

    @property
    def name(self) -> str:
        kind = f"-int8x{self._int8_group}" if self.int8 else "-bfloat16" * self.bfloat16
        return f"panels{2 * self.target.lanes}{kind}" + "-widened" * (not self.target.widens_float16)

    @property
    def _int8_group(self) -> int:
        return self.target.int8_group if self.int8_products else 1

    def products(self, matrix: Matrix) -> Products:
        if matrix.quantizable and self.int8:
            return Products(self.target, INT8, self._int8_group)
        if matrix.quantizable and self.bfloat16:
            return Products(self.target, BFLOAT16, 2)
        widened = matrix.dtype == np.float16 and not self.target.widens_float16
        return Products(self.target, np.dtype(np.float32) if widened else matrix.dtype)

    def layout(self, matrix: Matrix) -> TensorLayout:
        shape = PanelShape(products := self.products(matrix), matrix.shape[1])
        panels = -(-matrix.shape[0] // shape.width)
        return products.dtype, (panels, shape.panel_size // shape.stride, shape.width, products.group)

    def pack(self, matrix: Matrix) -> NDArray[Any]:
        (dtype, (panels, _, width, group)), (outputs, inputs) = self.layout(matrix), matrix.shape
        rows = matrix.read(matrix.dtype if dtype == INT8 else dtype)
        padding = panels * width - outputs, self.products(matrix).padded(inputs) - inputs
        if any(padding):
            rows = np.pad(rows, [(0, count) for count in padding])
        if dtype == BFLOAT16 and group == 1:
            halves = rows.reshape(panels, 2, width // 2, inputs)
            words = halves[:, 1].astype(np.uint32) << 16 | halves[:, 0]
            return np.ascontiguousarray(words.transpose(0, 2, 1)).view(BFLOAT16)[..., None]
        word, scales = f"u{dtype.itemsize * group}", []
        if dtype == INT8:
            rows, factors = to_int8(rows)
            scales = [factors.reshape(-1).view(word).reshape(panels, -1, width)]
        columns = rows.view(word).reshape(panels, width, -1).transpose(0, 2, 1)
        return np.ascontiguousarray(np.concatenate([columns, *scales], axis=1))[..., None].view(dtype)


def products_of(target: CpuTarget, packed: NDArray[Any]) -> Products:
    return Products(target, packed.dtype, packed.shape[3])


def unpack_rows(packed: NDArray[Any], rows: NDArray[np.int64], inputs: int) -> NDArray[np.float32]:
    """Recovers rows of the original matrix, so that tied embeddings need no second copy of it."""
    _, _, width, group = packed.shape
    panel, column = np.divmod(rows, width)
    if packed.dtype == BFLOAT16 and group == 1:
        half, lane = np.divmod(column, width // 2)
        column = 2 * lane + half
    values = to_float32(packed[panel, :, column].reshape(len(rows), -1)[:, :inputs])
    if packed.dtype == INT8:
        scales = packed[panel, -SCALE_ROWS // group :].reshape(len(rows), -1).view(np.float32)
        values *= np.take_along_axis(scales, column[:, None], 1)
    return values


@dataclass(frozen=True)
class PanelShape:
    products: Products
    inputs: int

    @property
    def element(self) -> str:
        return _ELEMENTS[self.products.dtype]

    @property
    def width(self) -> int:
        return 2 * self.products.target.lanes

    @property
    def words(self) -> int:
        return self.products.padded(self.inputs) // self.products.group

    @property
    def row_words(self) -> int:
        return self.products.row_words(self.inputs)

    @property
    def stride(self) -> int:
        """Elements from one word's weights to the next."""
        return self.width * self.products.group * self.products.dtype.itemsize // BYTES[self.element]

    @property
    def panel_size(self) -> int:
        return self.words * self.stride + SCALE_ROWS * self.width * (self.products.dtype == INT8)

    @property
    def line(self) -> int:
        """Elements in a cache line."""
        return _CACHE_LINE // BYTES[self.element]

    @property
    def tile_rows(self) -> int:
        """vpmaddwd's products need registers of their own before they are added."""
        adds_separately = self.products.sums_integers and self.products.group == 2
        return self.products.target.accumulators // (3 if adds_separately else 2)

    @property
    def block_rows(self) -> int:
        """Each block of rows reads all the weights again. It takes at least four tiles to hide that cost."""
        tiles = _ROW_BLOCK_BYTES // (4 * self.row_words * self.tile_rows)
        return self.tile_rows * min(max(4, tiles), _MAX_BLOCK_TILES)

    def store(
        self,
        sums: Pointer,
        panel: Pointer,
        result: Pointer,
        first: Value,
        outputs: Index,
        glu: Activation | None,
        bias: Pointer | None = None,
    ) -> None:
        """Finishes one row's sums for the panel whose first output is `first`. `result` is that row."""
        code, per_result = sums.code, 2 if glu else 1

        def finish(offset: Index, lanes: int) -> None:
            value = sums.load(offset, lanes)
            if self.products.dtype == INT8:
                value *= (panel + self.words * self.stride).of("float").load(offset, lanes)
            if bias:
                value += bias.load(first + offset, lanes)
            result[(first + offset) // per_result] = gated(value, glu) if glu else value

        remaining = code.value(outputs, INDEX) - first  # the last panel may end in padding
        with code.when(remaining > self.width - 1):
            finish(0, self.width)
        with code.when(remaining < self.width), code.loop(remaining, step=per_result) as offset:
            finish(offset, per_result)


def multiply_row(shape: PanelShape, row: Pointer, panels: list[Pointer]) -> Iterator[tuple[Value, Pointer]]:
    """Yields each panel's number in the list, and its sums."""
    code, prefetched = row.code, [] if shape.products.target.prefetches_well else panels
    sums = code.scratch(len(panels) * shape.width)
    ahead = [panel + _LINES_AHEAD * shape.line for panel in prefetched]
    _tile(shape, [row], panels, sums, ahead=ahead, pace=shape.line)
    with code.loop(len(panels)) as n:
        yield n, sums + n * shape.width


def multiply_rows(
    shape: PanelShape, row_at: RowAt, count: Value, panel: Pointer, upcoming: Pointer
) -> Iterator[tuple[Value, Pointer]]:
    """Multiplies two or more rows by `panel`, and prefetches `upcoming`. Yields each row's number and sums.

    It yields after each tile, so that the caller's stores overlap with the next tile's arithmetic.
    """
    code = count.code
    sums = code.scratch(shape.tile_rows * shape.width)
    tiles = (count + (shape.tile_rows - 1)) // shape.tile_rows
    # Each tile prefetches its share of the next panel, so loading overlaps with all of the arithmetic.
    # Most processors fetch two halves side by side faster than the whole.
    streams = 1 if shape.products.target.prefetches_well else 2
    pace, part = (tiles + (shape.line - 1)) // tiles, shape.panel_size // streams
    with code.loop(tiles) as tile:
        # Make the tiles equally high. A short last tile would have too few sums to hide their latency.
        start, stop = count * tile // tiles, count * (tile + 1) // tiles
        ahead = [upcoming + tile * part // tiles + n * part for n in range(streams)]
        for height in range(2, shape.tile_rows + 1):
            with code.when((stop - start).equals(height)):
                rows = [row_at(start, n) for n in range(height)]
                _tile(shape, rows, [panel], sums, ahead=ahead, pace=pace)
        with code.loop(stop - start) as row:
            yield start + row, sums + row * shape.width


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
    code, products, lanes = result.code, shape.products, shape.width // 2
    # One pass of the inner loop reads `turns` cache lines for each of `ahead`.
    elements = max(shape.stride, shape.line * len(ahead) // len(panels))
    unroll = elements // shape.stride
    turns = elements * len(panels) // (shape.line * len(ahead)) if ahead else 0
    fetched, per_row = Variable(code.value(0, INDEX)), 2 * len(panels)

    def add_up(rows: list[Pointer], panels: list[Pointer], words: int, initial: list[Value]) -> list[Value]:
        sums = [[Variable(value) for _ in range(per_row)] for value in initial]

        def multiply(k: Value, count: int) -> None:
            columns, places = [row + k for row in rows], [panel + k * shape.stride for panel in panels]
            for n in range(count):
                vectors = [vector for place in places for vector in products.load(place + n * shape.stride)]
                for column, totals in zip(columns, sums, strict=True):
                    word = code.value(column[n], vectors[0].type)
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = products.add(total.value, word, vector)

        whole = words - words % unroll
        with code.loop(whole, step=unroll) as k:
            for _ in range(turns):
                for place in ahead:
                    place.prefetch(fetched.value)
                fetched.value += pace
            multiply(k, unroll)
        if whole < words:
            with code.loop(words, start=whole) as k:
                multiply(k, 1)
        return [total.value for totals in sums for total in totals]

    if not products.sums_integers:
        for n, total in enumerate(add_up(rows, panels, shape.words, [code.zeros(lanes)] * len(rows))):
            result[n * lanes] = total
        return
    # The registers hold one block's integer sums, which are then scaled and added to the result.
    words = BLOCK_INPUTS // products.group
    for n in range(len(rows) * per_row):
        result[n * lanes] = code.zeros(lanes)
    with code.loop(shape.words // words) as block:
        parts = [row + block * products.row_words(BLOCK_INPUTS) for row in rows]
        places = [panel + block * (words * shape.stride) for panel in panels]
        initial = [code.value(part.of("i32")[words + 1], Type("i32", lanes)) for part in parts]
        for n, total in enumerate(add_up(parts, places, words, initial)):
            scale = parts[n // per_row][words]
            result[n * lanes] = result.load(n * lanes, lanes).plus_product(
                total.cast("sitofp", "float"), scale
            )


def linear_code(shape: PanelShape, biased: bool, glu: Activation | None = None) -> Code:
    """A task is one block of rows times one panel, or a single row times several panels."""
    code, row_words = Code(), shape.row_words
    x, y, rows = code.pointer(), code.pointer(), code.integer()
    weights, outputs, bias = code.pointer(shape.element), code.integer(), code.pointer()
    width, size, block = shape.width, shape.panel_size, shape.block_rows

    def finish(row: Index, index: Value, total: Pointer) -> None:
        result = y + outputs // (2 if glu else 1) * row
        panel = weights + index * size
        shape.store(total, panel, result, index * width, outputs, glu, bias if biased else None)

    panels = (outputs + (width - 1)) // width
    blocks = (rows + (block - 1)) // block
    groups = (panels + (PANELS_TOGETHER - 1)) // PANELS_TOGETHER
    task = code.task(groups.where(rows.equals(1), blocks * panels))

    with code.when(rows.equals(1)):
        index = task * PANELS_TOGETHER
        group = [weights + (index + n).at_most(panels - 1) * size for n in range(PANELS_TOGETHER)]
        for n, sums in multiply_row(shape, x, group):
            finish(0, index + n, sums)

    with code.when(rows > 1):
        index, number = task % panels, task // panels
        first = rows * number // blocks
        count, panel = rows * (number + 1) // blocks - first, weights + index * size
        for row, sums in multiply_rows(
            shape,
            lambda start, n: x + (first + start) * row_words + n * row_words,
            count,
            panel,
            panel + size,
        ):
            finish(first + row, index, sums)
    return code
