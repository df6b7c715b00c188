"""Counts that span API servers, in shared memory.

Each server writes only its own part, so no lock is needed, and a server that is restarted counts on
from where the last one stopped.
"""

from enum import IntEnum

import numpy as np

from fastdeploy_dp.ipc.signal import IPCSignal

SECONDS_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
HISTOGRAM_WIDTH = len(SECONDS_BUCKETS) + 2  # a count per bucket, one for the rest, then the sum


class Column(IntEnum):
    # Gauges, which a starting server resets.
    OPEN = 0
    SUSPECTS = 1
    PREFILL = 2  # prompt tokens sent to a rank that it has yet to compute
    # Counters.
    REQUESTS = 3
    HANDED_OVER = 4
    REJECTED = 5
    MOVED = 6
    PROMPT_TOKENS = 7
    CACHED_TOKENS = 8
    GENERATED_TOKENS = 9
    ENDED_STOP = 10
    ENDED_LENGTH = 11
    ENDED_ABORT = 12
    ENDED_ERROR = 13
    # Histograms.
    FIRST_TOKEN = 14
    INTER_TOKEN = FIRST_TOKEN + HISTOGRAM_WIDTH
    END_TO_END = INTER_TOKEN + HISTOGRAM_WIDTH


NO_RANK = -1  # the row for what belongs to a server as a whole


def open_ledger(suffix: str, servers: int, ranks: int, *, create: bool) -> IPCSignal:
    """An array indexed by server, rank and column."""
    shape = (servers, ranks + 1, Column.END_TO_END + HISTOGRAM_WIDTH)
    return IPCSignal("ledger", np.zeros(shape), np.float64, suffix, create)
