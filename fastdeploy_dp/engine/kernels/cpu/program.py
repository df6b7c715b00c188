"""The model's Python runs once, on placeholders. Each step replays the kernel calls that it made.

For a small model, the interpreter would otherwise take a quarter of a decoding step.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.engine.kernels.cpu.jit import Kernel
from fastdeploy_dp.engine.kernels.cpu.team import CALL_WORDS, Team

# Between two reports of progress, unless one operation alone takes more: about a tenth of a core's second.
_PRODUCTS_PER_REPORT = 1 << 32
_LINE_FLOATS = 16


@dataclass(frozen=True, eq=False)
class Rows:
    """Stands for a tensor of [rows, width] while a program is recorded."""

    width: int
    recording: "list[Call]"

    def through(self, kernel: Kernel, width: int, *arguments: "Argument", weights: int = 0) -> "Rows":
        """Records a call of kernel(these rows, the result, the number of rows, *arguments)."""
        result = Rows(width, self.recording)
        self.recording.append(Call(kernel, (self, result, "rows", *arguments), weights))
        return result


Argument = int | Rows | str  # a string names a number that changes with each run


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: tuple[Argument, ...]
    weights: int = 0  # that each row is multiplied by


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
    """Applies `operations` in turn to a tensor of [rows, width]. `named` is read anew for each run."""

    def __init__(
        self,
        operations: Sequence[Callable[[Rows], Rows]],
        width: int,
        team: Team,
        named: Mapping[str, int],
        on_progress: Callable[[], None],
    ) -> None:
        self._team, self._named, self._on_progress = team, named, on_progress
        calls: list[Call] = []
        source = result = Rows(width, calls)
        self._starts = []  # of each operation, in `calls`
        for operation in operations:
            self._starts.append(len(calls))
            result = operation(result)
        self._weights_per_operation = max(1, sum(call.weights for call in calls) // len(operations))

        buffers, widths = _share_buffers(calls, outside={source, result})
        # In floats for each row, within one tensor.
        *self._offsets, total = accumulate((w + -w % _LINE_FLOATS for w in widths), initial=0)
        self._result, self._scratch = Buffer(result.width), Buffer(max(total, 1))
        self._names = list({a for call in calls for a in call.arguments if isinstance(a, str)} - {"rows"})
        # Each run lists the numbers that vary, in this order, and fills the table's gaps from that list.
        order: list[Argument] = [source, result, "rows", *self._names]
        places = {argument: place for place, argument in enumerate(order)}
        places.update((rows, len(order) + buffer) for rows, buffer in buffers.items())
        self._table = np.zeros((len(calls), CALL_WORDS), np.int64)
        gaps = []
        for row, call in enumerate(calls):
            for column, argument in enumerate((call.kernel.address, *call.arguments)):
                if isinstance(argument, int):
                    self._table[row, column] = argument
                else:
                    gaps.append((row * CALL_WORDS + column, places[argument]))
        self._gaps, self._fillings = np.array(gaps).T.copy()

    def __call__(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        rows = x.shape[0]
        self._result.resize(rows)
        self._scratch.resize(rows)
        numbers = [x.ctypes.data, self._result.address, rows, *map(self._named.get, self._names)]
        numbers += (self._scratch.address + 4 * rows * offset for offset in self._offsets)
        self._table.put(self._gaps, np.array(numbers)[self._fillings])
        together = max(1, _PRODUCTS_PER_REPORT // (rows * self._weights_per_operation))
        for start, stop in pairwise([*self._starts[::together], len(self._table)]):
            self._team.run(self._table[start:stop])
            self._on_progress()
        return self._result.array


def _share_buffers(calls: list[Call], outside: set[Rows]) -> tuple[dict[Rows, int], list[int]]:
    """Each placeholder's buffer, and each buffer's width. Reused memory is still in the processor's cache."""
    last_use = {a: call for call in calls for a in call.arguments if isinstance(a, Rows)}
    buffers: dict[Rows, int] = {}
    widths: list[int] = []
    free: list[int] = []
    for call in calls:
        used = dict.fromkeys(a for a in call.arguments if isinstance(a, Rows) and a not in outside)
        for rows in (rows for rows in used if rows not in buffers):
            if fitting := [buffer for buffer in free if widths[buffer] == rows.width]:
                buffers[rows] = fitting[-1]
                free.remove(fitting[-1])
            else:
                buffers[rows] = len(widths)
                widths.append(rows.width)
        free += (buffers[rows] for rows in used if last_use[rows] is call)
    return buffers, widths
