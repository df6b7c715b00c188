"""This API server's part of the shared ledger."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.ipc.counters import HISTOGRAM_WIDTH, NO_RANK, SECONDS_BUCKETS, Column


class Row:
    """The counts of one rank."""

    def __init__(self, cells: NDArray[np.float64]) -> None:
        self._cells: memoryview[float] = cells.data  # type: ignore[assignment]  # quicker than numpy per item

    def add(self, column: Column, amount: float = 1) -> None:
        self._cells[column] += amount

    def observe(self, histogram: Column, seconds: float, times: int = 1) -> None:
        self._cells[histogram + bisect_left(SECONDS_BUCKETS, seconds)] += times
        self._cells[histogram + HISTOGRAM_WIDTH - 1] += seconds * times


class Tally:
    def __init__(self, ledger: NDArray[np.float64], server: int) -> None:
        self.ledger = ledger
        self._own = ledger[server]
        self._own[:, [Column.OPEN, Column.SUSPECTS, Column.PREFILL]] = (
            0  # a predecessor's requests died with it
        )
        self.server = self.row(NO_RANK)

    def row(self, rank: int) -> Row:
        return Row(self._own[rank])

    def loads(self, ranks: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The open sequences and uncomputed prompt tokens of the first `ranks` ranks.

        Counted at dispatch: load reports lag, so a burst would land on the rank that last looked idle.
        """
        rows = self.ledger[:, :ranks]
        return rows[..., Column.OPEN].sum(axis=0), rows[..., Column.PREFILL].sum(axis=0)

    def reserve(self, column: Column, amount: int, limit: int) -> bool:
        """Adds first and looks second, so that two servers at once cannot both take the last place."""
        self.server.add(column, amount)
        if self.ledger[:, NO_RANK, column].sum() <= limit:
            return True
        self.server.add(column, -amount)
        return False
