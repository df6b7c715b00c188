"""The layout of a call's arrays in a buffer, which is either shared memory or a message.

A request is the input rows, then each pair's row number, then each pair's expert. In shared memory, the
outputs follow it.
"""

from collections.abc import Callable
from mmap import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.ipc.experts import ExpertCall

MAX_OUTPUT_BYTES = 32 << 20  # of one call

Floats = NDArray[np.float32]
Integers = NDArray[Any]
Memory = bytes | bytearray | memoryview | mmap
# Takes a layer, input rows, and each pair's row number and expert. Returns an output row for each pair.
ComputeExperts = Callable[[int, Floats, Integers, Integers], Floats]


class Request(NamedTuple):
    x: Floats
    rows: Integers
    experts: Integers


def request_bytes(call: ExpertCall, width: int) -> int:
    return 4 * (call.rows * width + 2 * call.pairs)


def output_bytes(call: ExpertCall, width: int) -> int:
    return 4 * call.pairs * width


def request_in(memory: Memory, call: ExpertCall, width: int) -> Request:
    """Views, not copies. Raises ValueError if the memory is too small."""
    x = np.frombuffer(memory, np.float32, call.rows * width).reshape(call.rows, width)
    rows, experts = np.frombuffer(memory, np.int32, 2 * call.pairs, x.nbytes).reshape(2, call.pairs)
    return Request(x, rows, experts)


def write_request(memory: Memory, call: ExpertCall, request: Request) -> None:
    for view, values in zip(request_in(memory, call, request.x.shape[1]), request, strict=True):
        view[:] = values


def outputs_in(memory: Memory, call: ExpertCall, width: int, offset: int) -> Floats:
    return np.frombuffer(memory, np.float32, call.pairs * width, offset).reshape(call.pairs, width)
