"""Records the model's kernel calls once, and replays them in native code at each step.

The model's Python code runs only at the start, on placeholders. For a small model, the interpreter would
otherwise take a quarter of a decoding step.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.engine.kernels.cpu.jit import Kernel
from fastdeploy_dp.engine.kernels.cpu.team import CALL_WORDS, JOINS, ThreadTeam

# Progress is reported after about this many multiplications (0.1 s on one core), between operations.
_PRODUCTS_PER_REPORT = 1 << 32
_LINE_FLOATS = 16  # in a cache line


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for a tensor of [rows, width] while a program is recorded."""

    width: int
    recording: "list[KernelCall | PythonCall]"

    def record(
        self, kernel: Kernel, width: int, *arguments: "Argument", weights: int = 0, by_row: bool = False
    ) -> "Placeholder":
        """Records `kernel(self, result, row count, *arguments)`, and returns the result's placeholder."""
        result = Placeholder(width, self.recording)
        self.recording.append(KernelCall(kernel, (self, result, "rows", *arguments), weights, by_row))
        return result


Argument = int | Placeholder | str  # a string names a value that changes at each step


@dataclass(frozen=True)
class KernelCall:
    kernel: Kernel
    arguments: tuple[Argument, ...]
    weights: int = 0  # how many weights each row is multiplied by, as a measure of the call's cost
    by_row: bool = False  # whether its task n touches only row n of each placeholder


@dataclass(frozen=True)
class PythonCall:
    """The program leaves native code here, and calls `function` with an array for each argument."""

    function: Callable[..., None]
    arguments: tuple[Placeholder, ...]
    weights: int = 0
    by_row: bool = False


class Buffer:
    """A float32 array of [rows, width] that starts on a cache line, so no vector load straddles two lines.

    It is reused from step to step for as long as the number of rows stays the same.
    """

    def __init__(self, width: int) -> None:
        self.array: NDArray[np.float32] = np.empty((0, width), np.float32)
        self.address = 0

    def resize(self, rows: int) -> None:
        if rows != len(self.array):
            width = self.array.shape[1]
            memory = np.empty(rows * width + _LINE_FLOATS, np.float32)
            first = -(memory.ctypes.data // memory.itemsize) % _LINE_FLOATS
            self.array = memory[first : first + rows * width].reshape(rows, width)
            self.address = self.array.ctypes.data

    def copy_of(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        self.resize(len(values))
        self.array[:] = values
        return self.array


class Program:
    """Applies `operations` in order to an array of [rows, width].

    `step_values` gives the values of named arguments, and is read again at each run.
    """

    def __init__(
        self,
        operations: Sequence[Callable[[Placeholder], Placeholder]],
        width: int,
        team: ThreadTeam,
        step_values: Mapping[str, int],
        on_progress: Callable[[], None],
    ) -> None:
        self._team, self._step_values, self._on_progress = team, step_values, on_progress
        calls: list[KernelCall | PythonCall] = []
        source = result = Placeholder(width, calls)
        self._starts = []  # the index in `calls` where each operation begins
        for operation in operations:
            self._starts.append(len(calls))
            result = operation(result)
        self._weights_per_operation = max(1, sum(call.weights for call in calls) // len(operations))

        self._source = source
        buffers, widths = _share_buffers(calls, external={source, result})
        # The intermediate buffers lie in one scratch array. Each starts `offset * rows` floats into it.
        *self._offsets, total = accumulate((w + -w % _LINE_FLOATS for w in widths), initial=0)
        self._buffers = buffers
        self._result, self._scratch = Buffer(result.width), Buffer(max(total, 1))
        self._names = list({a for call in calls for a in call.arguments if isinstance(a, str)} - {"rows"})
        # The table has a row per call: the kernel's address, then its arguments. Constants are written now.
        # Each run lists the variable values in this order, and copies them into the remaining cells.
        order: list[Argument] = [source, result, "rows", *self._names]
        index_of = {argument: place for place, argument in enumerate(order)}
        index_of.update((rows, len(order) + buffer) for rows, buffer in buffers.items())
        self._table = np.zeros((len(calls), CALL_WORDS), np.int64)
        self._table[1:, JOINS] = [earlier.by_row and later.by_row for earlier, later in pairwise(calls)]
        variable_cells = []
        self._python_calls: dict[int, PythonCall] = {}  # by their rows in the table, which stay empty
        for row, call in enumerate(calls):
            if isinstance(call, PythonCall):
                self._python_calls[row] = call
                continue
            for column, argument in enumerate((call.kernel.address, *call.arguments)):
                if isinstance(argument, int):
                    self._table[row, column] = argument
                else:
                    variable_cells.append((row * CALL_WORDS + column, index_of[argument]))
        self._variable_cells, self._value_indices = np.array(variable_cells).T.copy()

    def __call__(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        rows = x.shape[0]
        self._result.resize(rows)
        self._scratch.resize(rows)
        values = [x.ctypes.data, self._result.address, rows, *map(self._step_values.get, self._names)]
        values += (self._scratch.address + 4 * rows * offset for offset in self._offsets)
        self._table.put(self._variable_cells, np.array(values)[self._value_indices])
        per_report = max(1, _PRODUCTS_PER_REPORT // (rows * self._weights_per_operation))
        for start, stop in pairwise(
            sorted({*self._starts[::per_report], *self._python_calls, len(self._table)})
        ):
            if call := self._python_calls.get(start):
                call.function(*(self._array(argument, x) for argument in call.arguments))
            self._team.run(self._table[start + bool(call) : stop])
            self._on_progress()
        return self._result.array

    def _array(self, tensor: Placeholder, x: NDArray[np.float32]) -> NDArray[np.float32]:
        """The values behind a placeholder, during a run on `x`."""
        if tensor not in self._buffers:
            return x if tensor is self._source else self._result.array
        start = len(x) * self._offsets[self._buffers[tensor]]
        return self._scratch.array.reshape(-1)[start : start + len(x) * tensor.width].reshape(len(x), -1)


def _share_buffers(
    calls: list[KernelCall | PythonCall], external: set[Placeholder]
) -> tuple[dict[Placeholder, int], list[int]]:
    """Assigns buffers to placeholders. Returns each placeholder's buffer number, and each buffer's width.

    A buffer is reused once its contents are no longer needed, since it is then still in the CPU's cache.
    """
    last_use = {a: call for call in calls for a in call.arguments if isinstance(a, Placeholder)}
    buffers: dict[Placeholder, int] = {}
    widths: list[int] = []
    free: list[int] = []
    for call in calls:
        used = dict.fromkeys(a for a in call.arguments if isinstance(a, Placeholder) and a not in external)
        for rows in (rows for rows in used if rows not in buffers):
            if fitting := [buffer for buffer in free if widths[buffer] == rows.width]:
                buffers[rows] = fitting[-1]
                free.remove(fitting[-1])
            else:
                buffers[rows] = len(widths)
                widths.append(rows.width)
        free += (buffers[rows] for rows in used if last_use[rows] is call)
    return buffers, widths
