"""RMS norm, addition, and choosing a row's experts and summing their outputs.

A task is one row, so rounding never depends on the batch's shape.
"""

import math

from fastdeploy_dp.checkpoint.architectures import ExpertSpec
from fastdeploy_dp.engine.kernels.cpu.dsl import INDEX, Code, Value, Variable, exp, floats, fold
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget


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


def add_code(target: CpuTarget, width: int, scale: float) -> Code:
    code = Code()
    x, y, rows, other = code.pointer(), code.pointer(), code.integer(), code.pointer()
    start = code.task(rows) * width
    for offset, lanes in code.strips(width, target.lanes):
        y[start + offset] = x.load(start + offset, lanes) + other.load(start + offset, lanes) * scale
    return code


def route_code(target: CpuTarget, experts: ExpertSpec) -> Code:
    """A tie goes to the lower number. Even if the logits are NaN, the numbers are those of experts."""
    code, count, per_token = Code(), experts.count, experts.per_token
    logits, chosen, rows = code.pointer(), code.pointer("i32"), code.integer()
    weights, bias = code.pointer(), code.pointer()
    row = code.task(rows)
    logits, chosen, weights = logits + row * count, chosen + row * per_token, weights + row * per_token
    probabilities, scores = code.scratch(count), code.scratch(count)

    largest, total = Variable(logits[0]), Variable(code.zeros(0))
    with code.loop(count) as expert:
        largest.value = largest.value.at_least(logits[expert])
    for offset, lanes in code.strips(count, target.lanes):
        probabilities[offset] = exp(logits.load(offset, lanes) - largest.value)
    with code.loop(count) as expert:
        total.value += probabilities[expert]
    for offset, lanes in code.strips(count, target.lanes):
        probabilities[offset] = probability = probabilities.load(offset, lanes) / total.value
        scores[offset] = probability + bias.load(offset, lanes)

    taken, weight_sum = code.value(-math.inf, floats(0)), Variable(code.zeros(0))
    with code.loop(per_token) as place:
        best, best_score = Variable(code.value(0, INDEX)), Variable(taken)
        with code.loop(count) as expert:
            best.value = expert.where(scores[expert] > best_score.value, best.value)
            best_score.value = best_score.value.at_least(scores[expert])
        scores[best.value] = taken
        chosen[place], weights[place] = best.value.cast("trunc", "i32"), probabilities[best.value]
        weight_sum.value += weights[place]
    if experts.renormalize:
        with code.loop(per_token) as place:
            weights[place] = weights[place] / weight_sum.value.at_least(experts.min_weight_sum)
    return code


def combine_code(target: CpuTarget, width: int, per_token: int) -> Code:
    """Sums in the router's order, so the result does not depend on where or when each expert ran."""
    code = Code()
    outputs, y, rows, weights = code.pointer(), code.pointer(), code.integer(), code.pointer()
    row = code.task(rows)
    outputs, weights = outputs + row * (per_token * width), weights + row * per_token
    for offset, lanes in code.strips(width, target.lanes):
        total = code.zeros(lanes)
        for place in range(per_token):
            total = total.plus_product(weights[place], outputs.load(offset + place * width, lanes))
        y[row * width + offset] = total
    return code
