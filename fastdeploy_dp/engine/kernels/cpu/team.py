"""Runs a list of kernel calls on a rank's threads, without returning to Python between them.

Each thread starts on its own share of a call's tasks, which keeps its reads sequential, and then steals
the tasks that are left in other shares. The next call starts when all tasks are done, not when all threads
have arrived. So a thread that is descheduled between two tasks delays nobody.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.engine.kernels.cpu.dsl import INDEX, Code, Pointer, Value, Variable
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget, Kernel
from fastdeploy_dp.engine.kernels.openmp import load_openmp

CALL_WORDS = 12  # a kernel's address, then room for its arguments
# A call's last word. It is 1 if the call has as many tasks as the one before, and its task n needs only that
# call's task n. One thread then runs both, which saves a wait and keeps the data in its core's cache.
JOINS = CALL_WORDS - 1
_LINE_WORDS = 8  # each counter has a cache line to itself
# A waiting thread spins for some tens of microseconds, longer than a decoding task takes. After that it
# sleeps, because the thread that it waits for may need its core.
_SPINS = 2000
_USLEEP = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value or 0


def team_code(target: CpuTarget) -> Code:
    """The loop that every thread runs.

    The first counter hands out thread numbers. After it, each call has one counter of finished tasks, and
    one counter per share of the tasks that have been taken from that share.
    """
    code = Code()
    calls, count, counters = code.pointer("i64"), code.integer(), code.pointer("i64")
    threads, usleep = code.integer(), code.pointer()
    thread = counters.fetch_add(1)
    following = Variable(code.value(0, INDEX))
    with code.repeat() as more_calls_if:
        index = following.value
        more_calls_if(index < count)
        finished = counters + (index * (threads + 1) + 1) * _LINE_WORDS
        with code.repeat() as go_on_if:
            following.value += 1
            joins = calls[following.value.at_most(count - 1) * CALL_WORDS + JOINS]
            go_on_if((following.value < count) & (joins > 0))

        def run(number: Value, task: Value) -> Value:
            call = calls + number * CALL_WORDS
            return code.compute(INDEX, f"call i64 {call[0].pointer().name}(ptr {(call + 1).name}, {task})")

        total = run(index, code.value(-1, INDEX))
        with code.loop(thread + threads, start=thread) as turn:
            share = turn % threads
            first, stop = total * share // threads, total * (share + 1) // threads
            taken, done = finished + (share + 1) * _LINE_WORDS, Variable(code.value(0, INDEX))
            with code.when(first + taken.load_acquire() < stop):  # a load is cheaper than an atomic add
                with code.repeat() as go_on_if:
                    task = first + taken.fetch_add(1)
                    go_on_if(task < stop)
                    with code.loop(following.value, start=index) as number:
                        run(number, task)
                    done.value += 1
                finished.fetch_add(done.value)
        _wait(target, finished, total, usleep)
    return code


def _wait(target: CpuTarget, counter: Pointer, total: Value, usleep: Pointer) -> None:
    code = counter.code
    spins = Variable(code.value(0, INDEX))
    with code.repeat() as go_on_if:
        go_on_if(counter.load_acquire() < total)
        spins.value += 1
        if target.triple.startswith("x86"):
            code.declare("void @llvm.x86.sse2.pause()")
            code.emit("call void @llvm.x86.sse2.pause()")
        elif target.triple.startswith("aarch64"):  # `yield` does not pause on most ARM cores
            code.declare("void @llvm.aarch64.isb(i32)")
            code.emit("call void @llvm.aarch64.isb(i32 15)")
        with code.when(spins.value > _SPINS):
            code.emit(f"call i32 {usleep.name}(i32 20)")


@cache
def _parallel() -> Callable[..., None]:
    """GOMP_parallel(function, argument, threads, flags), which runs `function` on each thread."""
    function = load_openmp().GOMP_parallel
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    function.restype = None
    return function


class ThreadTeam:
    def __init__(self, target: CpuTarget, threads: int, cache_folder: Path) -> None:
        self._kernel = Kernel(team_code, target, target=target, cache_folder=cache_folder)
        self._threads = threads

    def run(self, calls: NDArray[np.int64]) -> None:
        """`calls` is [call, CALL_WORDS]. The caller keeps alive whatever their arguments point to."""
        counters = np.zeros((1 + len(calls) * (self._threads + 1), _LINE_WORDS), np.int64)
        arguments = (ctypes.c_int64 * 5)(
            calls.ctypes.data, len(calls), counters.ctypes.data, self._threads, _USLEEP
        )
        _parallel()(self._kernel.address, arguments, self._threads, 0)
