"""Counters that cover all API servers, in shared memory.

Each server writes only its own part, so no lock is needed. A server that is restarted continues from the
values that its predecessor left. There is a spare part, for the second server while one replaces another.
"""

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
    SUSPECTS = 1
    PREFILL = 2  # prompt tokens sent to a rank that it has yet to compute
    TRIAL_SINCE = 3  # on the monotonic clock; 0 unless a suspect is being tried on the rank
    EJECTED = 4
    SLOW = 5
    UNREACHABLE = 6
    SERVES_ALL = 7  # 1 while an API server accepts connections and has read every model's files
    # Counters.
    REQUESTS = 8
    ATTEMPTS = 9
    HANDED_OVER = 10
    REJECTED = 11
    MOVED = 12
    PROMPT_TOKENS = 13
    CACHED_TOKENS = 14
    GENERATED_TOKENS = 15
    ENDED_STOP = 16
    ENDED_LENGTH = 17
    ENDED_ABORT = 18
    ENDED_ERROR = 19
    # Histograms.
    FIRST_TOKEN = 20
    INTER_TOKEN = FIRST_TOKEN + HISTOGRAM_WIDTH
    END_TO_END = INTER_TOKEN + HISTOGRAM_WIDTH
    MOVES = END_TO_END + HISTOGRAM_WIDTH  # the first of the columns, one for each of MOVE_KINDS
    QUEUE = MOVES + len(MOVE_KINDS)  # a histogram
    HAS_SERVED = QUEUE + HISTOGRAM_WIDTH  # 1 once an API server has heard that the deployment serves


GAUGES = slice(Column.REQUESTS)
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


def read_totals(run_folder: Path, ranks: int) -> NDArray[np.float64] | None:
    """The sums over all servers, by rank and column. None if the launcher has no API server."""
    try:
        parts = np.fromfile(run_folder / _NAME).reshape(-1, ranks + 1, WIDTH)
    except (FileNotFoundError, ValueError):  # the latter if another version laid it out
        return None
    return np.asarray(parts.sum(axis=0))


def open_body_counts(suffix: str, servers: int, *, create: bool) -> IPCSignal:
    """For each API server, the bytes that it holds of arriving requests and unread answers."""
    return IPCSignal("body_bytes", np.zeros(servers, np.int64), np.int64, suffix, create)


def health_of(row: NDArray[np.float64]) -> Health:
    """The worst that any API server has found."""
    return next((health for health, column in HEALTH_COLUMNS.items() if row[column]), "ok")


def token_counts(row: NDArray[np.float64]) -> dict[str, int]:
    return {
        "prompt_tokens_total": int(row[Column.PROMPT_TOKENS]),
        "cached_tokens_total": int(row[Column.CACHED_TOKENS]),
        "generation_tokens_total": int(row[Column.GENERATED_TOKENS]),
    }
