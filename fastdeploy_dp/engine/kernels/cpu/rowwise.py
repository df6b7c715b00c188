"""RMS norm, SwiGLU and addition. A task is one row, so rounding never depends on the batch's shape."""

from fastdeploy_dp.engine.kernels.cpu.dsl import Code, Value, Variable, floats
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget
from fastdeploy_dp.engine.kernels.cpu.vector_math import fold, silu


def rms_norm_code(target: CpuTarget, width: int, groups: int, size: int, eps: float) -> Code:
    """Normalises each of a row's first `groups` groups of `size` features, and copies the rest."""
    code = Code()
    x, y, rows, gains = code.pointer(), code.pointer(), code.integer(), code.pointer()
    whole = size - size % target.lanes
    row = code.task(rows)
    with code.loop(groups * size, step=size) as start:
        source, result, gain = x + row * width + start, y + row * width + start, gains + start
        squares = Variable(code.zeros(target.lanes))
        with code.loop(whole, step=target.lanes) as offset:
            vector = source.load(offset, target.lanes)
            squares.add_product(vector, vector)
        total = fold(squares.value, Value.__add__)
        for index in range(whole, size):
            total = total.plus_product(source[index], source[index])
        scale = code.value(1, floats(0)) / (total / size + eps).sqrt()
        for offset, lanes in code.strips(size, target.lanes):
            result[offset] = source.load(offset, lanes) * scale * gain.load(offset, lanes)
    for offset, lanes in code.strips(width - groups * size, target.lanes):
        place = row * width + groups * size + offset
        y[place] = x.load(place, lanes)
    return code


def swiglu_code(target: CpuTarget, width: int) -> Code:
    code = Code()
    x, y, rows = code.pointer(), code.pointer(), code.integer()
    row = code.task(rows)
    source, result = x + row * (2 * width), y + row * width
    for offset, lanes in code.strips(width, target.lanes):
        gate, up = source.load(offset, lanes), source.load(offset + width, lanes)
        result[offset] = silu(gate) * up
    return code


def add_code(target: CpuTarget, width: int, scale: float) -> Code:
    code = Code()
    x, y, rows, other = code.pointer(), code.pointer(), code.integer(), code.pointer()
    start = code.task(rows) * width
    for offset, lanes in code.strips(width, target.lanes):
        y[start + offset] = x.load(start + offset, lanes) + other.load(start + offset, lanes) * scale
    return code
