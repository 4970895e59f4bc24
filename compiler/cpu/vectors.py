"""Arithmetic on whole SIMD registers, emitted as LLVM instructions inside Numba functions.

Numba's own vectoriser cannot hold a tile of a matrix product in registers, has no vector `exp`,
and widens `1 - z` to float64. Addresses count elements, so callers need not know the dtype.
"""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from handgrad.compiler.cpu.machine import VECTOR_BITS

Value = Any  # an llvmlite value
I32, I64 = ir.IntType(32), ir.IntType(64)


class Vectors:
    """NaN and infinity behave as IEEE 754 says. The one liberty is a fused multiply-add."""

    def __init__(self, builder: ir.IRBuilder, bits: int) -> None:
        self.builder, self.bits, self.lanes = builder, bits, VECTOR_BITS // bits
        self.scalar = ir.FloatType() if bits == 32 else ir.DoubleType()
        self.type = ir.VectorType(self.scalar, self.lanes)
        self.integers = ir.VectorType(ir.IntType(bits), self.lanes)
        self.limits = np.finfo(f"float{bits}")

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

    def fold(self, combine: Callable[[Value, Value], Value], x: Value) -> Value:
        """Combine all lanes, and give the result in each."""
        for bit in reversed(range(self.lanes.bit_length() - 1)):
            x = combine(x, self.shuffle(x, x, [lane ^ (1 << bit) for lane in range(self.lanes)]))
        return x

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

    def constant(self, number: float) -> Value:
        return self.type([self.scalar(float(number))] * self.lanes)

    def _arithmetic(self, instruction: str, x: Value, y: Value) -> Value:
        x, y = (self.constant(z) if isinstance(z, int | float) else z for z in (x, y))
        return getattr(self.builder, instruction)(x, y, flags=["contract"])

    def _function(self, name: str, *arguments: Value) -> Value:
        return self._call(name, self.type, *arguments)

    add, sub = partialmethod(_arithmetic, "fadd"), partialmethod(_arithmetic, "fsub")
    mul, div = partialmethod(_arithmetic, "fmul"), partialmethod(_arithmetic, "fdiv")
    multiply_add = partialmethod(_function, "fmuladd")
