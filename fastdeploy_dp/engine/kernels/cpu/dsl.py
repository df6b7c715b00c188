"""A small language for writing kernels in Python. Running the Python emits LLVM IR.

A Python `for` or `if` runs while the kernel is generated, so it unrolls or specialises the code.
`Code.loop` and `Code.when` become loops and branches in the kernel. No operation has a fast-math flag, so
LLVM keeps every sum in the order written.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

BYTES = {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "float": 4, "i32": 4, "i64": 8}
# Adding this leaves the nearest integer in the low bits of a float32.
ROUNDER = 1.5 * 2**23
# ln(2) in two parts. The first has so few bits that its product with a small integer is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Results below exp(-64) become 0: they add nothing to a sum, and would lead to slow subnormal products.
_SMALLEST = -64.0
_LARGEST = 88.0


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


INDEX = Type("i64")


def floats(lanes: int) -> Type:
    return Type("float", lanes)


@dataclass(frozen=True)
class Value:
    """A scalar or a vector. In an operation with a vector, a scalar is broadcast to every lane."""

    code: Code
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _binary(self, on_integers: str, on_floats: str, other: Operand, element: str = "") -> Value:
        lanes = max(self.type.lanes, other.type.lanes if isinstance(other, Value) else 0)
        common = Type(self.type.element, lanes)
        operation = on_floats if common.element == "float" else on_integers
        left, right = self.code.value(self, common), self.code.value(other, common)
        return self.code.compute(Type(element or common.element, lanes), f"{operation} {left}, {right.name}")

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("", "fdiv", other)

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary("udiv", "", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("urem", "", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl", "", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("ashr", "", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", "", other)

    def __lt__(self, other: Operand) -> Value:
        return self._binary("icmp slt", "fcmp olt", other, "i1")

    def __gt__(self, other: Operand) -> Value:
        return self._binary("icmp sgt", "fcmp ogt", other, "i1")

    def equals(self, other: Operand) -> Value:
        return self._binary("icmp eq", "fcmp oeq", other, "i1")

    def where(self, condition: Value, otherwise: Operand) -> Value:
        return self.code.compute(
            self.type, f"select {condition}, {self}, {self.code.value(otherwise, self.type)}"
        )

    def at_most(self, limit: Operand) -> Value:
        return self.code.value(limit, self.type).where(self > limit, self)

    def at_least(self, limit: Operand) -> Value:
        return self.code.value(limit, self.type).where(self < limit, self)

    def plus_product(self, left: Operand, right: Operand) -> Value:
        """One fused multiply-add, where the processor has it."""
        factors = (self.code.value(factor, self.type) for factor in (left, right))
        return self._intrinsic("fmuladd", *factors, self)

    def sqrt(self) -> Value:
        return self._intrinsic("sqrt", self)

    def _intrinsic(self, name: str, *arguments: Value) -> Value:
        lanes = f"v{self.type.lanes}" if self.type.lanes else ""
        return self.code.intrinsic(f"{name}.{lanes}f32", self.type, *arguments)

    def cast(self, instruction: str, element: str) -> Value:
        to = Type(element, self.type.lanes)
        return self.code.compute(to, f"{instruction} {self} to {to}")

    def bits_as(self, element: str) -> Value:
        to = Type(element, self.type.lanes * BYTES[self.type.element] // BYTES[element])
        return self.code.compute(to, f"bitcast {self} to {to}")

    def pointer(self, element: str = "float") -> Pointer:
        return Pointer(self.code, element, self.cast("inttoptr", "ptr").name)

    def lane(self, index: int) -> Value:
        return self.code.compute(Type(self.type.element), f"extractelement {self}, i32 {index}")

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The vector of these lanes. Those of `other` are numbered after this one's."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        kind = Type(self.type.element, len(lanes))
        return self.code.compute(kind, f"shufflevector {self}, {other or self}, {mask}")


Operand = Value | int | float
Index = Value | int


@dataclass(frozen=True)
class Pointer:
    """An address in the kernel. Offsets count elements, not bytes."""

    code: Code
    element: str
    name: str

    def __add__(self, offset: Index) -> Pointer:
        index = self.code.value(offset, INDEX)
        address = self.code.compute(Type("ptr"), f"getelementptr {self.element}, ptr {self.name}, {index}")
        return Pointer(self.code, self.element, address.name)

    def __getitem__(self, offset: Index) -> Value:
        return self.load(offset, 0)

    def __setitem__(self, offset: Index, value: Value) -> None:
        self.code.emit(f"store {value}, ptr {(self + offset).name}, align {BYTES[self.element]}")

    def load(self, offset: Index, lanes: int) -> Value:
        kind = Type(self.element, lanes)
        return self.code.compute(
            kind, f"load {kind}, ptr {(self + offset).name}, align {BYTES[self.element]}"
        )

    def address(self) -> Value:
        return self.code.compute(INDEX, f"ptrtoint ptr {self.name} to i64")

    def of(self, element: str) -> Pointer:
        return Pointer(self.code, element, self.name)

    def fetch_add(self, amount: Index) -> Value:
        """Adds atomically and returns the old value.

        A thread that reads the new value with `load_acquire` also sees this thread's earlier stores.
        """
        step = self.code.value(amount, INDEX)
        return self.code.compute(INDEX, f"atomicrmw add ptr {self.name}, {step} release")

    def load_acquire(self) -> Value:
        return self.code.compute(INDEX, f"load atomic i64, ptr {self.name} acquire, align 8")

    def prefetch(self, offset: Index) -> None:
        """Prefetches into the L2 cache. The address may be invalid, since a prefetch never faults."""
        self.code.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.code.emit(f"call void @llvm.prefetch.p0(ptr {(self + offset).name}, i32 0, i32 2, i32 1)")


class Variable:
    """A value that changes from one iteration of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._code, self._type = initial.code, initial.type
        self._slot = self._code.allocate(str(initial.type))
        self.value = initial

    @property
    def value(self) -> Value:
        return self._code.compute(self._type, f"load {self._type}, ptr {self._slot}")

    @value.setter
    def value(self, value: Value) -> None:
        self._code.emit(f"store {value}, ptr {self._slot}")

    def add_product(self, left: Value, right: Value) -> None:
        self.value = self.value.plus_product(left, right)


class Code:
    """Builds one function, `int64 kernel(int64 *arguments, int64 task)`. `str(code)` is its IR.

    Each call of `integer` or `pointer` declares the next argument. A kernel's work is divided into
    numbered tasks, which threads may run at the same time.
    """

    def __init__(self) -> None:
        self._argument_count = 0
        self._arguments = Pointer(self, "i64", "%arguments")
        self._numbers = count()
        self._declarations: dict[str, None] = {}
        self._allocations: list[str] = []
        self._body: list[str] = []

    def __str__(self) -> str:
        return "\n".join(
            [
                *(f"declare {declaration}" for declaration in self._declarations),
                # Without these attributes LLVM splits 512-bit vectors on some processors.
                'define i64 @kernel(ptr %arguments, i64 %task) nounwind "min-legal-vector-width"="512" '
                '"prefer-vector-width"="512" {',
                *self._allocations,
                *self._body,
                "ret i64 0\n}",
            ]
        )

    def emit(self, line: str) -> None:
        self._body.append(line)

    def declare(self, signature: str) -> None:
        self._declarations[signature] = None

    def compute(self, kind: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.emit(f"{name} = {instruction}")
        return Value(self, kind, name)

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        self.declare(f"{result} @llvm.{name}({', '.join(str(argument.type) for argument in arguments)})")
        return self.compute(result, f"call {result} @llvm.{name}({', '.join(map(str, arguments))})")

    def allocate(self, kind: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._allocations.append(f"{name} = alloca {kind}, align 64")
        return name

    def value(self, operand: Operand, kind: Type) -> Value:
        if not isinstance(operand, Value):
            text = str(operand)
            if kind.element == "float":  # IR spells a float as the bits of the equal double
                text = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", operand))).hex()
            return Value(self, kind, f"splat ({kind.element} {text})" if kind.lanes else text)
        if operand.type == kind:
            return operand
        first = self.compute(kind, f"insertelement {kind} poison, {operand}, i32 0")
        return self.compute(
            kind, f"shufflevector {first}, {kind} poison, <{kind.lanes} x i32> zeroinitializer"
        )

    def ramp(self, lanes: int) -> Value:
        """The vector [0, 1, ...]."""
        return Value(self, Type("i32", lanes), f"<{', '.join(f'i32 {n}' for n in range(lanes))}>")

    def zeros(self, lanes: int) -> Value:
        return self.value(0, floats(lanes))

    def integer(self) -> Value:
        self._argument_count += 1
        return self._arguments[self._argument_count - 1]

    def pointer(self, element: str = "float") -> Pointer:
        return self.integer().pointer(element)

    def scratch(self, size: int) -> Pointer:
        """Allocates `size` floats on the stack of the thread that runs the kernel."""
        return Pointer(self, "float", self.allocate(f"[{size} x float]"))

    def integers(self, values: Sequence[Value]) -> Pointer:
        """Stores `values` on the stack, so that a loop of the kernel can index them."""
        array = self.scratch(2 * len(values)).of("i64")
        for index, value in enumerate(values):
            array[index] = value
        return array

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"when{next(self._numbers)}"
        self.emit(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.emit(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """A while loop. The body must call the yielded function once, with the condition to continue."""
        label = f"loop{next(self._numbers)}"
        self.emit(f"br label %{label}\n{label}:")
        yield lambda go_on: self.emit(f"br {go_on}, label %{label}.body, label %{label}.end\n{label}.body:")
        self.emit(f"br label %{label}\n{label}.end:")

    @contextmanager
    def loop(self, stop: Index, *, start: Index = 0, step: int = 1) -> Iterator[Value]:
        counter = Variable(self.value(start, INDEX))
        with self.repeat() as go_on_if:
            index = counter.value
            go_on_if(index < stop)
            yield index
            counter.value = index + step

    def task(self, total: Value) -> Value:
        """Returns the number of the task to run. Given task -1, the kernel just returns `total`."""
        task = Value(self, INDEX, "%task")
        self.emit(f"br {task < 0}, label %count, label %work\ncount:\nret {total}\nwork:")
        return task

    def strips(self, size: int, lanes: int) -> Iterator[tuple[Value, int]]:
        """Yields (offset, width) to cover `size` elements: a loop of full vectors, then the remainder."""
        whole = size - size % lanes
        if whole:
            with self.loop(whole, step=lanes) as offset:
                yield offset, lanes
        if size > whole:
            yield self.value(whole, INDEX), size - whole


def exp(x: Value, degree: int = 6) -> Value:
    """Computes 2**n * exp(rest), with a Taylor series for |rest| <= ln(2) / 2. exp(0) is exactly 1.

    `x` must not be above _LARGEST.
    """
    code = x.code
    rounded = code.value(ROUNDER, x.type).plus_product(x, math.log2(math.e))
    n = rounded - ROUNDER
    rest = x.plus_product(n, -_LN2_HIGH).plus_product(n, -_LN2_LOW)
    series = code.value(1 / math.factorial(degree), x.type)
    for power in reversed(range(degree)):
        series = code.value(1 / math.factorial(power), x.type).plus_product(series, rest)
    two_to_n = ((rounded.bits_as("i32") + 127) << 23).bits_as("float")
    return code.value(0, x.type).where(x < _SMALLEST, series * two_to_n)


def gated(pairs: Value, activation: str) -> Value:
    """Turns lanes of gate and up in turn into activation(gate) * up. GELU is in its tanh approximation."""
    gate, up = (pairs.shuffle(range(first, pairs.type.lanes, 2)) for first in (0, 1))
    is_silu = activation == "silu"
    exponent = (
        gate * -1 if is_silu else (gate + gate * gate * gate * 0.044715) * (-2 * math.sqrt(2 / math.pi))
    )
    return gate / (exp(exponent.at_most(_LARGEST)) + 1) * up


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduces a vector to a scalar, always in the same order. Its lanes must be a power of two."""
    while half := vector.type.lanes // 2:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.lane(0)
