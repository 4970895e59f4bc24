"""Arithmetic on whole SIMD registers, emitted as LLVM instructions inside Numba functions.

Numba's own vectoriser cannot hold a tile of a matrix product in registers, has no vector `exp`,
and widens `1 - z` to float64. Addresses count elements, so callers need not know the dtype.
"""

from functools import partialmethod
from math import factorial, log
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from handgrad.compiler.cpu.machine import VECTOR_BITS

Value = Any  # an llvmlite value
I32, I64 = ir.IntType(32), ir.IntType(64)


class Vectors:
    """NaN and infinity behave as IEEE 754 says. The one liberty is a fused multiply-add."""

    def __init__(self, builder: ir.IRBuilder, bits: int, registers: int = 1) -> None:
        self.builder, self.bits, self.lanes = builder, bits, registers * VECTOR_BITS // bits
        self.scalar = ir.FloatType() if bits == 32 else ir.DoubleType()
        self.type = ir.VectorType(self.scalar, self.lanes)
        self.integers = ir.VectorType(ir.IntType(bits), self.lanes)
        self.limits = np.finfo(f"float{bits}")

    # Memory

    def pointer(self, address: Value) -> Value:
        in_bytes = self.builder.mul(address, I64(self.bits // 8))
        return self.builder.inttoptr(in_bytes, self.scalar.as_pointer())

    def offset(self, pointer: Value, *terms: tuple[Value | int, Value | int]) -> Value:
        """`pointer` plus each (index, stride)."""
        for term in terms:
            index, stride = (I64(x) if isinstance(x, int) else x for x in term)
            pointer = self.builder.gep(pointer, [self.builder.mul(index, stride)])
        return pointer

    def first(self, count: Value) -> Value:
        """The mask of the first `count` lanes: none if it is negative, all if it is large."""
        count = self._splat(self.builder.trunc(count, I32))
        return self.builder.icmp_signed("<", count.type(list(range(self.lanes))), count)

    def load(self, pointer: Value, mask: Value = None) -> Value:
        """Lanes outside `mask` are zero, and their memory is not touched."""
        pointer = self.builder.bitcast(pointer, self.type.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=1)
        return self._call(
            "masked.load", self.type, pointer, I32(1), mask, self.constant(0), to=".p0"
        )

    def store(self, value: Value, pointer: Value, mask: Value = None) -> None:
        pointer = self.builder.bitcast(pointer, self.type.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self._call("masked.store", ir.VoidType(), value, pointer, I32(1), mask, to=".p0")

    def broadcast(self, pointer: Value) -> Value:
        return self._splat(self.builder.load(pointer))

    def prefetch(self, pointer: Value) -> None:
        """Start loading into the second-level cache. A bad address does no harm."""
        pointer = self.builder.bitcast(pointer, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(function, [pointer, I32(0), I32(2), I32(1)])

    def shuffle(self, x: Value, y: Value, lanes: list[int]) -> Value:
        return self.builder.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))(lanes))

    def _splat(self, scalar: Value) -> Value:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        return self.shuffle(
            self.builder.insert_element(empty, scalar, I32(0)), empty, [0] * self.lanes
        )

    def _call(self, name: str, result: ir.Type, *arguments: Value, to: str = "") -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{self.lanes}f{self.bits}{to}"
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, kind, name), arguments
        )

    # The operations of a Program

    def constant(self, number: float) -> Value:
        return self.type([self.scalar(float(number))] * self.lanes)

    def _arithmetic(self, instruction: str, x: Value, y: Value) -> Value:
        x, y = (self.constant(z) if isinstance(z, int | float) else z for z in (x, y))
        return getattr(self.builder, instruction)(x, y, flags=["contract"])

    def _function(self, name: str, *arguments: Value) -> Value:
        return self._call(name, self.type, *arguments)

    def _comparison(self, sign: str, x: Value, y: Value) -> Value:
        holds = self.builder.fcmp_ordered(sign, x, y)
        return self.builder.select(holds, self.constant(1), self.constant(0))

    add, sub = partialmethod(_arithmetic, "fadd"), partialmethod(_arithmetic, "fsub")
    mul, div = partialmethod(_arithmetic, "fmul"), partialmethod(_arithmetic, "fdiv")
    abs, sqrt = partialmethod(_function, "fabs"), partialmethod(_function, "sqrt")
    log, multiply_add = partialmethod(_function, "log"), partialmethod(_function, "fmuladd")
    less, at_most = partialmethod(_comparison, "<"), partialmethod(_comparison, "<=")

    def where(self, condition: Value, x: Value, y: Value) -> Value:
        return self.builder.select(
            self.builder.fcmp_unordered("!=", condition, self.constant(0)), x, y
        )

    def sigmoid(self, x: Value) -> Value:
        """1 / (1 + e^−x), which keeps a nearly closed gate's relative precision."""
        overflow = self.limits.maxexp * log(2)  # here 2^n is infinite, and the gate exactly 0
        power, q = self._split_exp(self._clamp(self.builder.fneg(x), -50, overflow))
        return self.div(1, self.multiply_add(power, self.add(q, 1), self.constant(1)))

    def tanh(self, x: Value) -> Value:
        """m / (m + 2) with m = e^2|x| − 1, which keeps a tiny x's relative precision."""
        size = self.abs(x)
        power, q = self._split_exp(self._clamp(self.add(size, size), None, 50))
        m = self.multiply_add(power, q, self.sub(power, 1))
        return self._function("copysign", self.div(m, self.add(m, 2)), x)

    def exp(self, x: Value) -> Value:
        """The square of e^(x/2), so that it overflows and underflows where it should."""
        limit = 0.6 * self.limits.maxexp * log(2)
        power, q = self._split_exp(self._clamp(self.mul(x, 0.5), -limit, limit))
        half = self.multiply_add(power, q, power)
        return self.mul(half, half)

    def _clamp(self, x: Value, low: float | None, high: float) -> Value:
        """NaN fails both comparisons, so it passes through."""
        for sign, bound in (("<", low), (">", high)):
            if bound is not None:
                limit = self.constant(bound)
                x = self.builder.select(self.builder.fcmp_ordered(sign, x, limit), limit, x)
        return x

    def _split_exp(self, x: Value) -> tuple[Value, Value]:
        """(2^n, q) such that e^x = 2^n (1 + q), with n the whole number nearest x / ln 2."""
        # Adding this number rounds to a whole one, and leaves 2^n's exponent in the lowest bits.
        shifter = 1.5 * 2.0**self.limits.nmant + self.limits.maxexp - 1
        shifted = self.multiply_add(x, self.constant(1 / log(2)), self.constant(shifter))
        n = self.sub(shifted, shifter)
        bits = self.builder.bitcast(shifted, self.integers)
        power = self.builder.shl(bits, self.integers([int(self.limits.nmant)] * self.lanes))
        r = x
        for part in LN_2:
            r = self.multiply_add(n, self.constant(-part), r)
        degree = 7 if self.bits == 32 else 13  # the next Taylor term is below rounding
        series = self.constant(1 / factorial(degree))
        for k in range(degree - 1, 1, -1):
            series = self.multiply_add(series, r, self.constant(1 / factorial(k)))
        return self.builder.bitcast(power, self.type), self.multiply_add(series, self.mul(r, r), r)


# ln 2 in two parts. The first is so short that n times it is exact.
LN_2 = (355 / 512, -2.1219444005469058e-4)
