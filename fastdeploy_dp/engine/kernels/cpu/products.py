"""The instructions that multiply, and the kernel that rounds activations for them.

A dot-product instruction adds several products to each 32-bit lane: two of bfloat16 to a float32 sum, or two
or four of integers to an int32 sum. Its operands are words, each of which holds that many consecutive inputs.
Where the target lacks the instruction, ordinary ones compute the same, more slowly.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdeploy_dp.checkpoint.tensor_file import BFLOAT16
from fastdeploy_dp.engine.kernels.cpu.dsl import ROUNDER, Code, Pointer, Type, Value, floats, fold
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget

INT8 = np.dtype(np.int8)
# Rounded rows are padded to a multiple of this. In int8, each such block has its own scale, so that one large
# activation does not cost the rest of its row their precision.
BLOCK_INPUTS = 64
_UNSIGNED = 128  # vpdpbusd takes one operand without a sign, so this is added to the weights


@dataclass(frozen=True)
class Products:
    """How weights of `dtype` are multiplied. With a `group` of 1, they are widened to float32."""

    target: CpuTarget
    dtype: np.dtype[Any]
    group: int = 1  # inputs in a word

    @property
    def sums_integers(self) -> bool:
        return self.dtype == INT8 and self.group > 1

    def padded(self, inputs: int) -> int:
        return inputs if self.group == 1 else inputs + -inputs % BLOCK_INPUTS

    def row_words(self, inputs: int) -> int:
        """After the words of each block of integers come its scale, and the value that its sums begin at."""
        padded = self.padded(inputs)
        return padded // self.group + 2 * self.sums_integers * padded // BLOCK_INPUTS

    def load(self, weights: Pointer) -> list[Value]:
        """One word's weights for a panel's outputs, as two vectors."""
        lanes = self.target.lanes
        if self.dtype == BFLOAT16 and self.group == 1:
            words = weights.load(0, lanes)
            return [bits.bits_as("float") for bits in (words << 16, words & -(1 << 16))]
        size = lanes * self.group if self.dtype == INT8 else lanes
        pair = [weights.load(offset, size) for offset in (0, size)]
        if self.sums_integers:
            pair = [each.cast("sext", "i16") if self.group == 2 else each + -_UNSIGNED for each in pair]
            return [each.bits_as("float") for each in pair]
        if self.dtype in (INT8, np.float16):
            return [each.cast("sitofp" if self.dtype == INT8 else "fpext", "float") for each in pair]
        return [each.bits_as("float") for each in pair]

    def add(self, total: Value, word: Value, weights: Value) -> Value:
        """Adds to each lane of `total` the products of `word` and that lane's word of `weights`."""
        if self.group == 1:
            return total.plus_product(word, weights)
        register, lanes = self.target.lanes, total.type.lanes
        word = total.code.value(word, weights.type)
        for first in range(0, lanes, register):
            part = [min(first + n, lanes - 1) for n in range(register)]
            sums = self._dot(*(each.shuffle(part) for each in (total, word, weights)))
            spread = sums.shuffle([n % register for n in range(lanes)])
            total = total.shuffle([n + lanes * (n in part) for n in range(lanes)], spread)
        return total

    def _dot(self, total: Value, word: Value, weights: Value) -> Value:
        code, has, is_wide = total.code, self.target.has, self.target.lanes == 16
        has_vectors = self.target.lanes >= 8
        if self.dtype == BFLOAT16 and has_vectors and has("avx512bf16"):
            name = f"x86.avx512bf16.dpbf16ps.{32 * self.target.lanes}"
            return code.intrinsic(name, total.type, total, weights.bits_as("bfloat"), word.bits_as("bfloat"))
        left, right = weights.bits_as("i32"), word.bits_as("i32")
        if self.dtype == BFLOAT16:  # the instruction adds the second input's product first
            for factors in ((left & -(1 << 16), right & -(1 << 16)), (left << 16, right << 16)):
                total = total.plus_product(*(each.bits_as("float") for each in factors))
            return total
        if self.group == 4 and has_vectors and (has("avx512vnni") or (has("avxvnni") and not is_wide)):
            name = f"x86.avx512.vpdpbusd.{32 * self.target.lanes}"
            return code.intrinsic(name, total.type, total, left, right)
        if self.group == 2 and has_vectors and has("avx512bw" if is_wide else "avx2"):
            name = "x86.avx512.pmaddw.d.512" if is_wide else "x86.avx2.pmadd.wd"
            return total + code.intrinsic(name, total.type, weights.bits_as("i16"), word.bits_as("i16"))
        bits = 32 // self.group
        for shift in range(0, 32, bits):
            weight, value = ((each << shift) >> (32 - bits) for each in (left, right))
            total += (weight & 0xFF if self.group == 4 else weight) * value
        return total


def store_bfloat16(target: CpuTarget, row: Pointer, offset: Value, x: Value) -> None:
    """Rounds to the nearest, and a tie to the even one.

    `offset` counts values, so `row` may be where `x` was read from.
    """
    if target.has("avx512bf16") and x.type.lanes == 16:
        row.of("bfloat")[offset] = x.cast("fptrunc", "bfloat")
    else:
        bits = x.bits_as("i32")
        row.of("i16")[offset] = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).cast("trunc", "i16")


def round_code(products: Products, inputs: int) -> Code:
    """Turns each of a row's `per_row` runs of `inputs` floats into words."""
    code = Code()
    x, y, rows, per_row = code.pointer(), code.pointer(), code.integer(), code.integer()
    task, words = code.task(rows * per_row), products.row_words(inputs)
    for offset, width in code.strips(inputs, BLOCK_INPUTS):
        values = x.load(task * inputs + offset, width)
        values = values.shuffle([min(n, width) for n in range(BLOCK_INPUTS)], code.zeros(width))
        if not products.sums_integers:
            store_bfloat16(products.target, y + task * words, offset, values)
            continue
        # Compared as integers, NaN is the largest, so the scale passes it on.
        largest = fold(values.bits_as("i32") & 0x7FFFFFFF, Value.at_least).at_least(1 << 28).bits_as("float")
        rounded = code.value(ROUNDER, values.type).plus_product(values, code.value(127, floats(0)) / largest)
        integers = rounded.bits_as("i32") - code.value(ROUNDER, values.type).bits_as("i32")
        block = y + task * words + offset // BLOCK_INPUTS * products.row_words(BLOCK_INPUTS)
        element, end = f"i{32 // products.group}", BLOCK_INPUTS // products.group
        block.of(element)[0], block[end] = integers.cast("trunc", element), largest / 127
        excess = fold(integers, Value.__add__) * _UNSIGNED if products.group == 4 else 0
        block.of("i32")[end + 1] = code.value(0, Type("i32")) - excess
    return code
