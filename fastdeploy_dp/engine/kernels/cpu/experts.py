"""The three kernels that compute experts' outputs, for pairs of a row and an expert.

`sort_code` sorts the pairs into groups that share an expert, so each expert's weights are read once.
`projection_code` for "gate_up" computes silu(gate x) * up x for each pair in sorted order. For "down", it
multiplies that by the down projection, and stores each result in its pair's original place.

All three take the same arguments (`_Arguments`). `ExpertLayer` calls them, as part of a program or at once,
and rounds their inputs if the products need that.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.kernels.cpu.dsl import INDEX, Code, Index, Pointer, Value, Variable
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget, Kernel
from fastdeploy_dp.engine.kernels.cpu.products import Products, round_code
from fastdeploy_dp.engine.kernels.cpu.program import Argument, KernelCall, Placeholder
from fastdeploy_dp.engine.kernels.cpu.team import CALL_WORDS, ThreadTeam
from fastdeploy_dp.engine.kernels.cpu.tiles import (
    PANELS_TOGETHER,
    PanelShape,
    multiply_row,
    multiply_rows,
    products_of,
)
from fastdeploy_dp.engine.weights import EXPERT_PARTS, expert_matrix

_GROUP_WORDS = 3  # its expert, its first place in sorted order, and its number of pairs
SORTED_WORDS = 2 + _GROUP_WORDS  # for each pair: its original place, its row, and room for a group


@dataclass(frozen=True)
class ExpertShape:
    products: Products
    count: int
    hidden: int
    width: int

    @property
    def group_pairs(self) -> int:
        """An expert with more pairs than this gets several groups."""
        return PanelShape(self.products, max(self.hidden, self.width)).block_rows


class _Arguments:
    def __init__(self, code: Code) -> None:
        self.source, self.result = code.pointer(), code.pointer()
        rows, self.per_row = code.integer(), code.integer()
        self.pairs = rows * self.per_row
        self.places = code.pointer("i64")  # this and the next two are what `sort_code` writes
        self.rows, self._groups = self.places + self.pairs, self.places + self.pairs * 2
        # A thread that lags behind may count a call's tasks after the buffers above have been reused. So
        # the number of groups has a word of its own, which no other layer writes.
        self.group_count = code.pointer("i64")
        self._addresses = code.pointer("i64")  # of the packed matrices, as [expert, EXPERT_PARTS]

    def group(self, index: Value) -> Pointer:
        return self._groups + index * _GROUP_WORDS

    def matrix(self, expert: Value, part: str, shape: PanelShape) -> Pointer:
        return self._addresses[expert * len(EXPERT_PARTS) + EXPERT_PARTS.index(part)].pointer(shape.element)


def sort_code(shape: ExpertShape) -> Code:
    """A counting sort, in one task. The source is each pair's expert, as int32.

    In place of a result it takes each pair's row, as int64. If that is null, pair n has row n // `per_row`.
    """
    code = Code()
    arguments = _Arguments(code)
    code.task(code.value(1, INDEX))
    experts, rows, zero = arguments.source.of("i32"), arguments.result.of("i64"), code.value(0, INDEX)
    counts = code.scratch(2 * shape.count).of("i64")
    with code.loop(shape.count) as expert:
        counts[expert] = zero
    with code.loop(arguments.pairs) as pair:
        counts[experts[pair].cast("zext", "i64")] += 1

    next_places, placed, groups = counts, Variable(zero), Variable(zero)
    with code.loop(shape.count) as expert:
        count = counts[expert]
        parts = (count + (shape.group_pairs - 1)) // shape.group_pairs
        with code.loop(parts) as part:
            start, stop, group = (
                count * part // parts,
                count * (part + 1) // parts,
                arguments.group(groups.value),
            )
            group[0], group[1], group[2] = expert, placed.value + start, stop - start
            groups.value += 1
        next_places[expert] = placed.value
        placed.value += count
    arguments.group_count[0] = groups.value

    with code.loop(arguments.pairs) as pair:
        expert = experts[pair].cast("zext", "i64")
        place = next_places[expert]
        next_places[expert] = place + 1
        arguments.places[place], arguments.rows[place] = pair, pair // arguments.per_row
        with code.when(rows.address() > 0):
            arguments.rows[place] = rows[pair]
    return code


def projection_code(shape: ExpertShape, part: str) -> Code:
    """`part` is one of EXPERT_PARTS. A task is one group of pairs times PANELS_TOGETHER panels."""
    code, is_down = Code(), part == "down"
    arguments = _Arguments(code)
    inputs, outputs = (shape.width, shape.hidden) if is_down else (shape.hidden, 2 * shape.width)
    panel_shape = PanelShape(shape.products, inputs)
    words, last_panel = panel_shape.row_words, (outputs - 1) // panel_shape.width
    per_group = last_panel // PANELS_TOGETHER + 1
    total = arguments.group_count[0] * per_group
    task = code.task(total)

    def panel(task: Value, n: Index) -> Pointer:
        matrix = arguments.matrix(arguments.group(task // per_group)[0], part, panel_shape)
        return matrix + (task % per_group * PANELS_TOGETHER + n).at_most(last_panel) * panel_shape.panel_size

    _, start, count = (arguments.group(task // per_group)[field] for field in range(_GROUP_WORDS))
    panels = [panel(task, n) for n in range(PANELS_TOGETHER)]
    addresses = code.integers([each.address() for each in (*panels, panel((task + 1).at_most(total - 1), 0))])

    def row_at(first: Value, n: int) -> Pointer:
        if is_down:
            return arguments.source + (start + first) * words + n * words
        return arguments.source + arguments.rows[start + first + n] * words

    def finish(pair: Index, n: Value, sums: Pointer) -> None:
        place, first = start + pair, (task % per_group * PANELS_TOGETHER + n) * panel_shape.width
        result = arguments.result + (
            arguments.places[place] * shape.hidden if is_down else place * shape.width
        )
        weights = addresses[n].pointer(panel_shape.element)
        panel_shape.store(sums, weights, result, first, outputs, None if is_down else "silu")

    with code.when(count.equals(1)):
        for n, sums in multiply_row(panel_shape, row_at(code.value(0, INDEX), 0), panels):
            finish(0, n, sums)
    with code.when(count > 1), code.loop(PANELS_TOGETHER) as n:
        weights, upcoming = (addresses[index].pointer(panel_shape.element) for index in (n, n + 1))
        for pair, sums in multiply_rows(panel_shape, row_at, count, weights, upcoming):
            finish(pair, n, sums)
    return code


class ExpertLayer:
    """`held` must not be empty. `compile_kernel(generate, *arguments)` returns a kernel."""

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
        products = products_of(target, matrices[0])
        self._shape = shape = ExpertShape(products, spec.experts.count, spec.hidden_size, spec.experts.width)
        rounded_widths = (shape.hidden, shape.width) if products.group > 1 else ()
        self._round = {width: compile_kernel(round_code, products, width) for width in rounded_widths}
        self._sort = compile_kernel(sort_code, shape)
        self._gate_up, self._down = (compile_kernel(projection_code, shape, part) for part in EXPERT_PARTS)
        self._group_count = np.zeros(1, np.int64)
        self._constants = self._group_count.ctypes.data, self._addresses.ctypes.data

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

        def rounded(rows: Placeholder, width: int) -> Placeholder:
            runs, words = rows.width // width, shape.products.row_words(width)
            return rows.record(self._round[width], runs * words, runs) if self._round else rows

        x.recording.append(KernelCall(self._sort, (chosen, 0, *common)))
        x.recording.append(KernelCall(self._gate_up, (rounded(x, shape.hidden), inner, *common), 2 * weights))
        x.recording.append(KernelCall(self._down, (rounded(inner, shape.width), outputs, *common), weights))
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
        common = pairs, 1, order.ctypes.data, *self._constants
        calls: list[tuple[int, ...]] = [(self._sort.address, experts.ctypes.data, rows.ctypes.data, *common)]
        sources = [x, inner]  # the list keeps them alive
        for n, (kernel, result) in enumerate(((self._gate_up, inner), (self._down, outputs))):
            if self._round:
                (count, width), unrounded = sources[n].shape, sources[n].ctypes.data
                sources[n] = np.empty((count, shape.products.row_words(width)), np.float32)
                calls.append((self._round[width].address, unrounded, sources[n].ctypes.data, count, 1))
            calls.append((kernel.address, sources[n].ctypes.data, result.ctypes.data, *common))
        table = np.array([call + (0,) * (CALL_WORDS - len(call)) for call in calls], np.int64)
        team.run(table)
        return outputs
