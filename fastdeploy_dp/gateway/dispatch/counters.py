"""An API server's access to the counters in shared memory: it writes its own part, and reads all parts."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.ipc.counters import HISTOGRAM_WIDTH, NO_RANK, SECONDS_BUCKETS, Column

_GENERATED, _INTER_TOKEN = int(Column.GENERATED_TOKENS), int(Column.INTER_TOKEN)  # enum arithmetic is slow
_INTER_TOKEN_SUM = _INTER_TOKEN + HISTOGRAM_WIDTH - 1


class CounterRow:
    """The counts of one rank."""

    def __init__(self, cells: NDArray[np.float64]) -> None:
        self._cells: memoryview[float] = cells.data  # type: ignore[assignment]  # quicker than numpy per item

    def add(self, column: int, amount: float = 1) -> None:
        self._cells[column] += amount

    def set(self, column: Column, value: float) -> None:
        self._cells[column] = value

    def observe(self, histogram: Column, seconds: float, times: int = 1) -> None:
        self._cells[histogram + bisect_left(SECONDS_BUCKETS, seconds)] += times
        self._cells[histogram + HISTOGRAM_WIDTH - 1] += seconds * times

    def count_token(self, seconds_since_last: float) -> None:
        cells = self._cells
        cells[_GENERATED] += 1.0
        cells[_INTER_TOKEN + bisect_left(SECONDS_BUCKETS, seconds_since_last)] += 1.0
        cells[_INTER_TOKEN_SUM] += seconds_since_last


class SharedCounters:
    def __init__(self, array: NDArray[np.float64], server: int) -> None:
        self.array, self.index = array, server
        self._own = array[server]
        self.server = self.row(NO_RANK)

    def row(self, rank: int) -> CounterRow:
        return CounterRow(self._own[rank])

    def total(self, rank: int, column: Column) -> float:
        return float(self.array[:, rank, column].sum())

    def trial(self) -> tuple[int, float] | None:
        """The rank on which any server is trying a suspect, and since when."""
        if not self.array[:, NO_RANK, Column.SUSPECTS].any():
            return None
        since = self.array[..., Column.TRIAL_SINCE].max(axis=0)
        return (int(since.argmax()), float(since.max())) if since.any() else None

    def loads(self, ranks: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The open sequences and uncomputed prompt tokens of the first `ranks` ranks.

        Counted at dispatch: load reports lag, so a burst would land on the rank that last looked idle.
        """
        rows = self.array[:, :ranks]
        return rows[..., Column.OPEN].sum(axis=0), rows[..., Column.PREFILL].sum(axis=0)

    def reserve(self, column: Column, amount: int, limit: int) -> bool:
        """Adds first and looks second, so that two servers at once cannot both take the last place."""
        self.server.add(column, amount)
        if self.array[:, NO_RANK, column].sum() <= limit:
            return True
        self.server.add(column, -amount)
        return False
