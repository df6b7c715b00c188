"""Counters that cover all API servers, in shared memory.

Each server writes only its own part, so no lock is needed. A server that is restarted continues from the
values that its predecessor left. There is a spare part, for the second server while one replaces another.
"""

from bisect import bisect_left
from enum import IntEnum
from itertools import product
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.ipc.proxy import StrategyName
from fastdeploy_dp.ipc.signal import IPCSignal

SECONDS_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
HISTOGRAM_WIDTH = len(SECONDS_BUCKETS) + 2  # a count per bucket, one for the rest, then the sum
# Whether a move led to more output or a proper end, or else the client left first.
MoveOutcome = Literal["succeeded", "failed", "cancelled"]
MOVE_KINDS = list(product(get_args(StrategyName), get_args(MoveOutcome)))


class Column(IntEnum):
    # Gauges, which the launcher resets when their server has gone.
    OPEN = 0
    SUSPECTS = 1  # a server's on trial; a rank's jobs that were at a crash and have got no further
    PREFILL = 2  # prompt tokens sent to a rank that it has yet to compute
    TRIAL_SINCE = 3  # on the monotonic clock; 0 unless a suspect is being tried on the rank
    EJECTED = 4
    SLOW = 5
    UNREACHABLE = 6
    SERVES_ALL = 7  # 1 while an API server accepts connections and has read every model's files
    BODY_BYTES = 8  # that an API server holds of arriving or queued requests, and of unread answers
    KV_TOKENS = 9  # that are reserved on a rank that has announced the size of its KV cache
    QUEUED = 10  # jobs that wait in an API server
    # Counters.
    REQUESTS = 11
    ATTEMPTS = 12
    HANDED_OVER = 13
    REJECTED = 14
    MOVED = 15
    PAUSED = 16
    PROMPT_TOKENS = 17
    CACHED_TOKENS = 18
    GENERATED_TOKENS = 19
    ENDED_STOP = 20
    ENDED_LENGTH = 21
    ENDED_ABORT = 22
    ENDED_ERROR = 23
    # Histograms.
    FIRST_TOKEN = 24
    INTER_TOKEN = FIRST_TOKEN + HISTOGRAM_WIDTH
    END_TO_END = INTER_TOKEN + HISTOGRAM_WIDTH
    MOVES = END_TO_END + HISTOGRAM_WIDTH  # the first of the columns, one for each of MOVE_KINDS
    QUEUE = MOVES + len(MOVE_KINDS)  # a histogram
    HAS_SERVED = QUEUE + HISTOGRAM_WIDTH  # 1 once an API server has heard that the deployment serves
    # A rank's answers since a rolling restart began. See gateway/dispatch/comparison.py.
    TALLY_ID = HAS_SERVED + 1
    TALLY = TALLY_ID + 1  # the first of several


GAUGES = slice(Column.REQUESTS)


class ShareColumn(IntEnum):
    """For one key name's use of one model. See gateway/dispatch/shares.py."""

    # Gauges.
    WAITING = 0
    RUNNING = 1
    CLAIMED_AT = 2  # on the monotonic clock; 0 unless this share has the server's first waiting job
    CLAIM_PRIORITY = 3
    CLAIM_ARRIVED = 4
    ENDED_AT = 5  # its latest attempt
    # The rest is kept.
    ID = 6  # a hash of the model's key and the key name
    SERVICE = 7
    TOKENS = 8
    WAITS = 9  # that have ended
    WAIT_SECONDS = 10


SHARE_GAUGES = slice(ShareColumn.ID)
MAX_SHARES = 1024  # any further pairs of a model and a key name have one share together
# How a ready rank fares, in the eyes of an API server.
Health = Literal["ok", "ejected", "slow", "unreachable"]
HEALTH_COLUMNS: dict[Health, Column] = {
    "unreachable": Column.UNREACHABLE,
    "ejected": Column.EJECTED,
    "slow": Column.SLOW,
}
NO_RANK = -1  # the row for what belongs to a server as a whole
_NAME = "counters"
WIDTH = 127  # leaves room at the end, so that a version with more columns can take over in an upgrade


def move_column(strategy: StrategyName, outcome: MoveOutcome) -> int:
    return Column.MOVES + MOVE_KINDS.index((strategy, outcome))


def open_counters(suffix: str, servers: int, ranks: int, *, create: bool) -> IPCSignal:
    """An array indexed by server, rank and column."""
    return IPCSignal(_NAME, np.zeros((servers, ranks + 1, WIDTH)), np.float64, suffix, create)


def open_shares(suffix: str, servers: int, *, create: bool) -> IPCSignal:
    """An array indexed by server, share, tier and column."""
    shape = servers, MAX_SHARES, 2, len(ShareColumn)
    return IPCSignal("shares", np.zeros(shape), np.float64, suffix, create)


def read_totals(run_folder: Path, ranks: int) -> NDArray[np.float64] | None:
    """The sums over all servers, by rank and column. None if the launcher has no API server."""
    try:
        parts = np.fromfile(run_folder / _NAME).reshape(-1, ranks + 1, WIDTH)
    except (FileNotFoundError, ValueError):  # the latter if another version laid it out
        return None
    return np.asarray(parts.sum(axis=0))


def health_of(row: NDArray[np.float64]) -> Health:
    """The worst that any API server has found."""
    return next((health for health, column in HEALTH_COLUMNS.items() if row[column]), "ok")


def token_counts(row: NDArray[np.float64]) -> dict[str, int]:
    return {
        "prompt_tokens_total": int(row[Column.PROMPT_TOKENS]),
        "cached_tokens_total": int(row[Column.CACHED_TOKENS]),
        "generation_tokens_total": int(row[Column.GENERATED_TOKENS]),
    }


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
    """An API server's access: it writes its own part, and reads all parts."""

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
        return self.by_rank(Column.OPEN, ranks), self.by_rank(Column.PREFILL, ranks)

    def by_rank(self, column: Column, ranks: int) -> NDArray[np.float64]:
        """For the first `ranks` ranks."""
        return np.asarray(self.array[:, :ranks, column].sum(axis=0))

    def reserve(self, column: Column, amount: int, limit: int) -> bool:
        """Adds first and looks second, so that two servers at once cannot both take the last place."""
        self.server.add(column, amount)
        if self.array[:, NO_RANK, column].sum() <= limit:
            return True
        self.server.add(column, -amount)
        return False
