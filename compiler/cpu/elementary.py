"""A graph's element-wise operations on vectors, each within a few roundings of the truth."""

from functools import cache, partial, partialmethod
from math import erf, erfc, factorial, inf, log, log1p, nan, sqrt
from typing import Any

import numpy as np

from handgrad.compiler.cpu.vectors import Value, Vectors


class Arithmetic(Vectors):
    """It has a method for each operation."""

    def _comparison(self, sign: str, x: Value, y: Value) -> Value:
        holds = self.builder.fcmp_ordered(sign, x, y)
        return self.builder.select(holds, self.constant(1), self.constant(0))

    less, at_most = partialmethod(_comparison, "<"), partialmethod(_comparison, "<=")
    abs, sqrt = partialmethod(Vectors._function, "fabs"), partialmethod(Vectors._function, "sqrt")
    floor = partialmethod(Vectors._function, "floor")
    # These three call the C library for each lane. Few cells use them.
    sin, cos = partialmethod(Vectors._function, "sin"), partialmethod(Vectors._function, "cos")
    pow = partialmethod(Vectors._function, "pow")

    def copy(self, x: Value) -> Value:
        return x

    detach = copy

    def neg(self, x: Value) -> Value:
        return self.builder.fneg(x)

    def maximum(self, x: Value, y: Value) -> Value:
        """NaN if either is NaN."""
        larger = self.builder.select(self.builder.fcmp_ordered(">", x, y), x, y)
        return self.builder.select(self.builder.fcmp_unordered("uno", x, x), x, larger)

    def where(self, condition: Value, x: Value, y: Value) -> Value:
        return self.builder.select(
            self.builder.fcmp_unordered("!=", condition, self.constant(0)), x, y
        )

    def sigmoid(self, x: Value) -> Value:
        """1 / (1 + e^−x), which keeps a nearly closed gate's relative precision."""
        overflow = self.limits.maxexp * log(2)  # here 2^n is infinite, and the gate exactly 0
        power, r = self._split_exp(self._clamp(self.neg(x), -50, overflow))
        exp_r = self._polynomial(r, [1, 1, *_exp_series(self.bits)])
        return self.div(1, self.multiply_add(power, exp_r, self.constant(1)))

    def tanh(self, x: Value) -> Value:
        """m / (m + 2) with m = e^2|x| − 1, which keeps a tiny x's relative precision."""
        size = self.abs(x)
        power, r = self._split_exp(self._clamp(self.add(size, size), None, 50))
        m = self.multiply_add(power, self._expm1(r), self.sub(power, 1))
        return self._function("copysign", self.div(m, self.add(m, 2)), x)

    def exp(self, x: Value) -> Value:
        """The square of e^(x/2), so that it overflows and underflows where it should."""
        limit = 0.6 * self.limits.maxexp * log(2)
        power, r = self._split_exp(self._clamp(self.mul(x, 0.5), -limit, limit))
        half = self.multiply_add(power, self._expm1(r), power)
        return self.mul(half, half)

    def log(self, x: Value) -> Value:
        """n ln 2 + log(m), where x = 2^n m and m is near 1."""
        builder, digits = self.builder, int(self.limits.nmant)
        is_denormal = self.less(x, self.constant(float(self.limits.tiny)))
        bits = builder.bitcast(self.where(is_denormal, self.mul(x, 2.0**digits), x), self.integers)
        least_m = builder.bitcast(self.constant(sqrt(0.5)), self.integers)
        shift = self.integers([digits] * self.lanes)
        exponent = builder.ashr(builder.sub(bits, least_m), shift)
        m = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), self.type)
        n = self.sub(builder.sitofp(exponent, self.type), self.mul(is_denormal, digits))
        result = self._log_near_one(self.sub(m, 1))
        for part in reversed(LN_2):
            result = self.multiply_add(n, self.constant(part), result)
        at_zero = self.where(
            self.less(x, self.constant(0)), self.constant(nan), self.constant(-inf)
        )
        result = self.where(self.at_most(x, self.constant(0)), at_zero, result)
        return self.where(self.less(x, self.constant(inf)), result, x)

    def _log_near_one(self, x: Value) -> Value:
        """log(1 + x) = 2 (s + s³/3 + s⁵/5 + ...), with s = x / (2 + x)."""
        s = self.div(x, self.add(x, 2))
        terms = 5 if self.bits == 32 else 11
        return self.mul(
            s, self._polynomial(self.mul(s, s), [2 / (2 * k + 1) for k in range(terms)])
        )

    def log1p(self, x: Value) -> Value:
        """log(u) for the rounded u = 1 + x, plus the first-order term for what was rounded off."""
        u = self.add(x, 1)
        correction = self.div(self.sub(x, self.sub(u, 1)), u)
        is_finite = self.less(self.abs(correction), self.constant(inf))
        return self.add(self.log(u), self.where(is_finite, correction, self.constant(0)))

    def softplus(self, x: Value) -> Value:
        """max(x, 0) + log(1 + e^−|x|), which cannot overflow."""
        return self.add(self._clamp(x, 0, inf), self.log1p(self.exp(self.neg(self.abs(x)))))

    def erf(self, x: Value) -> Value:
        """tanh(x P(x²)). The polynomial P is smooth, so a short one reaches full precision."""
        limit, degree = (4.0, 12) if self.bits == 32 else (6.0, 40)
        x = self._clamp(x, -limit, limit)
        t = self.sub(self.mul(self.mul(x, x), 2 / limit**2), 1)
        coefficients = np.polynomial.chebyshev.chebinterpolate(partial(_erf_factor, limit), degree)
        following, current = self.constant(0), self.constant(0)  # Clenshaw's recurrence
        for coefficient in coefficients[:0:-1]:
            term = self.multiply_add(self.add(t, t), current, self.sub(coefficient, following))
            following, current = current, term
        factor = self.multiply_add(t, current, self.sub(coefficients[0], following))
        return self.tanh(self.mul(x, factor))

    def _polynomial(self, x: Value, coefficients: list[float]) -> Value:
        result = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.multiply_add(result, x, self.constant(coefficient))
        return result

    def _clamp(self, x: Value, low: float | None, high: float) -> Value:
        """NaN fails both comparisons, so it passes through."""
        for sign, bound in (("<", low), (">", high)):
            if bound is not None:
                limit = self.constant(bound)
                x = self.builder.select(self.builder.fcmp_ordered(sign, x, limit), limit, x)
        return x

    def _split_exp(self, x: Value) -> tuple[Value, Value]:
        """(2^n, r) such that e^x = 2^n e^r, with n the whole number nearest x / ln 2."""
        # Adding this number rounds to a whole one, and leaves 2^n's exponent in the lowest bits.
        shifter = 1.5 * 2.0**self.limits.nmant + self.limits.maxexp - 1
        shifted = self.multiply_add(x, self.constant(1 / log(2)), self.constant(shifter))
        n = self.sub(shifted, shifter)
        bits = self.builder.bitcast(shifted, self.integers)
        power = self.builder.shl(bits, self.integers([int(self.limits.nmant)] * self.lanes))
        r = x
        for part in LN_2:
            r = self.multiply_add(n, self.constant(-part), r)
        return self.builder.bitcast(power, self.type), r

    def _expm1(self, r: Value) -> Value:
        """e^r − 1, for |r| up to half of ln 2."""
        return self.multiply_add(self._polynomial(r, _exp_series(self.bits)), self.mul(r, r), r)


# ln 2 in two parts. The first is so short that n times it is exact.
LN_2 = (355 / 512, -2.1219444005469058e-4)


@cache
def _exp_series(bits: int) -> list[float]:
    """The coefficients of (e^r − 1 − r) / r². Chebyshev's series needs fewer than Taylor's."""
    taylor = np.polynomial.Polynomial([1 / factorial(k) for k in range(2, 20)])
    series = taylor.convert(kind=np.polynomial.Chebyshev, domain=[-log(2) / 2, log(2) / 2])
    shortened = series.cutdeg(4 if bits == 32 else 10)
    return list(map(float, shortened.convert(kind=np.polynomial.Polynomial).coef))


def _erf_factor(limit: float, t: Any) -> Any:
    """atanh(erf(x)) / x, where t from −1 to 1 stands for x² from 0 to limit²."""
    xs = limit * np.sqrt((t + 1) / 2)
    return np.array([log1p(2 * erf(x) / erfc(x)) / (2 * x) for x in xs])
