"""The threads of a rank."""

import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from fastdeploy_dp.engine.kernels.cpu.dsl import Code
from fastdeploy_dp.engine.kernels.cpu.jit import Kernel, host_target
from fastdeploy_dp.engine.kernels.cpu.team import CALL_WORDS, JOINS, ThreadTeam
from harness.engine import request, run, start_engine


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_task_runs_once_and_only_after_the_whole_call_before(tmp_path, threads):
    code = Code()
    before, before_count, cells, count = (
        code.pointer("i64"),
        code.integer(),
        code.pointer("i64"),
        code.integer(),
    )
    task = code.task(count)
    with code.loop(before_count) as index:
        cells[task] = cells[task] + before[index]
    kernel = Kernel(lambda: code, target=host_target(), cache_folder=tmp_path)

    counts = np.random.default_rng(0).integers(1, 200, 3000) | 1  # odd, so the products never wrap to 0
    cells = np.zeros((len(counts), 200), np.uint64)
    cells[0] = 1
    calls = np.zeros((len(counts) - 1, CALL_WORDS), np.int64)
    for n, call in enumerate(calls):
        call[:5] = kernel.address, cells[n].ctypes.data, counts[n], cells[n + 1].ctypes.data, counts[n + 1]
    ThreadTeam(host_target(), threads, tmp_path).run(calls)

    products = np.cumprod(counts[:-1].astype(np.uint64))
    assert np.array_equal(cells[1:], products[:, None] * (np.arange(200) < counts[1:, None]))


def test_joined_calls_run_in_order_also_if_a_run_begins_or_ends_among_them(tmp_path):
    code = Code()
    cells, digit = code.pointer("i64"), code.integer()
    task = code.task(code.value(500, digit.type))
    cells[task] = cells[task] * 10 + digit
    kernel = Kernel(lambda: code, target=host_target(), cache_folder=tmp_path)
    numbers, calls = np.zeros(500, np.int64), np.zeros((7, CALL_WORDS), np.int64)
    calls[:, :3] = [(kernel.address, numbers.ctypes.data, digit) for digit in range(1, 8)]
    calls[:, JOINS] = 0, 1, 1, 0, 1, 1, 1
    team = ThreadTeam(host_target(), 3, tmp_path)
    team.run(calls[:5])
    team.run(calls[5:])
    assert (numbers == 1234567).all()


def test_the_threads_of_an_idle_engine_sleep(model_folder, cache_dir):
    def states():
        stats = (Path(f"/proc/self/task/{thread}/stat").read_text() for thread in helpers)
        return [stat.rpartition(")")[2].split()[0] for stat in stats]

    def serve():
        run(engine, request(b"hello"))
        served.set()
        checked.wait(60)

    engine = start_engine(model_folder("llama"), cache_dir=cache_dir, threads=3)
    served, checked, earlier = threading.Event(), threading.Event(), set(os.listdir("/proc/self/task"))
    threading.Thread(target=serve).start()  # a new thread gets a new team
    try:
        assert served.wait(60)
        helpers, deadline = set(os.listdir("/proc/self/task")) - earlier, time.monotonic() + 30
        while states() != ["S"] * 3:
            assert time.monotonic() < deadline, states()
            time.sleep(0.01)
    finally:
        checked.set()
