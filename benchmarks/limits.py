"""What this machine can do at best: read its memory, and multiply and add in its registers."""

import tempfile
import time
from pathlib import Path

import numpy as np

from fastdeploy_dp.engine.kernels.cpu.dsl import Code, Type, Variable
from fastdeploy_dp.engine.kernels.cpu.jit import Kernel, host_target
from fastdeploy_dp.engine.kernels.cpu.team import CALL_WORDS, ThreadTeam

MEMORY_BYTES = 1 << 30  # far more than a processor's caches
PIECE_FLOATS = 1 << 18
LINE_FLOATS = 16
TURNS = 100_000


def _best_seconds(code, threads, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        kernel = Kernel(lambda: code, target=host_target(), cache_folder=Path(cache))
        team = ThreadTeam(host_target(), threads, Path(cache))
    call = np.zeros((1, CALL_WORDS), np.int64)
    call[0, : 1 + len(arguments)] = kernel.address, *arguments
    times = []
    for _ in range(7):
        began = time.perf_counter()
        team.run(call)
        times.append(time.perf_counter() - began)
    return min(times)


def _reading(streams):
    code = Code()
    memory, totals, pieces = code.pointer(), code.pointer(), code.integer()
    task, length = code.task(pieces), PIECE_FLOATS // streams
    sums = [Variable(code.zeros(LINE_FLOATS)) for _ in range(streams)]
    with code.loop(length, step=LINE_FLOATS) as offset:
        for stream, total in enumerate(sums):
            place = memory + task * PIECE_FLOATS + stream * length + offset
            place.prefetch(8 * LINE_FLOATS)
            total.value += place.load(0, LINE_FLOATS)
    totals[task * LINE_FLOATS] = sum((total.value for total in sums[1:]), sums[0].value)
    return code


def bytes_per_second(threads):
    """With the best number of places that each thread reads side by side."""
    memory = np.ones(MEMORY_BYTES // 4, np.float32)
    pieces = len(memory) // PIECE_FLOATS
    totals = np.zeros(pieces * LINE_FLOATS, np.float32)
    arguments = memory.ctypes.data, totals.ctypes.data, pieces
    seconds = min(_best_seconds(_reading(streams), threads, *arguments) for streams in (1, 2, 4, 8))
    assert totals.sum(dtype=np.float64) == len(memory)
    return MEMORY_BYTES / seconds


def operations_per_second(threads, products):
    """With the instructions of these `Products`, on as many independent sums as the registers hold."""
    code, target, tasks = Code(), host_target(), 64 * threads
    zeros, totals = code.pointer(), code.pointer("i32")
    task, zero = code.task(code.integer()), zeros.load(0, target.lanes)
    kind = Type("i32" if products.sums_integers else "float", target.lanes)
    # They start apart, and each is its own factor, or LLVM would leave out most of the work.
    sums = [Variable(code.value(n + 1, kind)) for n in range(target.accumulators)]
    with code.loop(TURNS):
        for total in sums:
            total.value = products.add(total.value, total.value.bits_as("float"), zero)
    result = sum((total.value for total in sums[1:]), sums[0].value)
    totals[task * target.lanes] = result if products.sums_integers else result.cast("fptosi", "i32")
    zeros, totals = np.zeros(target.lanes, np.float32), np.zeros(tasks * target.lanes, np.int32)
    seconds = _best_seconds(code, threads, zeros.ctypes.data, totals.ctypes.data, tasks)
    assert (totals == sum(range(target.accumulators + 1))).all()
    return 2 * tasks * TURNS * target.accumulators * target.lanes * products.group / seconds
