"""Vector exp, SiLU and reduction for the kernels. They round the same way wherever they are used."""

import math
from collections.abc import Callable

from fastdeploy_dp.engine.kernels.cpu.dsl import Value

# Adding this leaves the nearest integer in the low bits of a float32.
_ROUNDER = 1.5 * 2**23
# ln(2) in two parts. The first has so few bits that its product with a small integer is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Results below exp(-64) become 0: they add nothing to a sum, and would lead to slow subnormal products.
_SMALLEST = -64.0
LARGEST_EXPONENT = 88.0


def exp(x: Value) -> Value:
    """Computes 2**n * exp(rest), with a Taylor series for |rest| <= ln(2) / 2. exp(0) is exactly 1.

    `x` must not be above LARGEST_EXPONENT.
    """
    code = x.code
    rounded = code.value(_ROUNDER, x.type).plus_product(x, math.log2(math.e))
    n = rounded - _ROUNDER
    rest = x.plus_product(n, -_LN2_HIGH).plus_product(n, -_LN2_LOW)
    series = code.value(1 / math.factorial(6), x.type)
    for power in reversed(range(6)):
        series = code.value(1 / math.factorial(power), x.type).plus_product(series, rest)
    two_to_n = ((rounded.cast("bitcast", "i32") + 127) << 23).cast("bitcast", "float")
    return code.value(0, x.type).where(x < _SMALLEST, series * two_to_n)


def silu(x: Value) -> Value:
    return x / (exp((x * -1).at_most(LARGEST_EXPONENT)) + 1)


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduces a vector to a scalar, always in the same order. Its lanes must be a power of two."""
    while vector.type.lanes > 1:
        vector = combine(*vector.halves())
    return vector.lane(0)
