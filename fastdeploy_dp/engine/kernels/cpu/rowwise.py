"""Kernels that treat each row on its own. Paddle's would round differently as the batch changes shape."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastdeploy_dp.engine.kernels.cpu.dsl import Code, Value, Variable, floats
from fastdeploy_dp.engine.kernels.cpu.jit import Target
from fastdeploy_dp.engine.kernels.cpu.vector_math import exp, fold

# Fewer rows than this are done sooner than another thread wakes.
_ROWS_PER_TASK = 32


def row_tasks(rows: int) -> int:
    return -(-rows // _ROWS_PER_TASK)


@contextmanager
def each_row(code: Code) -> Iterator[Value]:
    """Takes the number of rows as the next argument."""
    rows = code.integer()
    with code.tasks() as task:
        first = task * _ROWS_PER_TASK
        with code.loop((first + _ROWS_PER_TASK).at_most(rows), start=first) as row:
            yield row


def rms_norm_code(target: Target, width: int, eps: float) -> Code:
    code = Code()
    x, gain, y = code.pointer(), code.pointer(), code.pointer()
    whole = width - width % target.lanes
    with each_row(code) as row:
        source, result = x + row * width, y + row * width
        squares = Variable(code.zeros(target.lanes))
        with code.loop(whole, step=target.lanes) as offset:
            vector = source.load(offset, target.lanes)
            squares.add_product(vector, vector)
        total = fold(squares.value, Value.__add__)
        for index in range(whole, width):
            total = total.plus_product(source[index], source[index])
        scale = code.value(1, floats(0)) / (total / width + eps).sqrt()
        for offset, lanes in code.strips(width, target.lanes):
            result[offset] = source.load(offset, lanes) * scale * gain.load(offset, lanes)
    return code


def swiglu_code(target: Target, width: int) -> Code:
    code = Code()
    x, y = code.pointer(), code.pointer()
    with each_row(code) as row:
        source, result = x + row * (2 * width), y + row * width
        for offset, lanes in code.strips(width, target.lanes):
            gate, up = source.load(offset, lanes), source.load(offset + width, lanes)
            result[offset] = gate / (exp(gate * -1) + 1) * up
    return code
