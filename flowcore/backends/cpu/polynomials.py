"""exp, log, tanh and erf for float32 in plain arithmetic. LLVM's own would become one libm call for each lane."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from flowcore.dtypes import float32, int32
from flowcore.symbolic.scalar import Scalar, select

_FRACTION_BITS, _BIAS = 23, 127
# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH


def _exp(x: Scalar) -> Scalar:
    """2**n * exp(r), with n the integer nearest to x / ln 2 and exp(r) by its Taylor series."""
    capped = select(x.like(89) < x, 89, x)
    clamped = select(capped < -105, -105, capped)
    rounder = 1.5 * 2**_FRACTION_BITS + 2 * _BIAS
    rounded = clamped.call("fma", 1 / math.log(2), rounder)
    n = rounded - rounder
    r = n.call("fma", -_LN2_LOW, n.call("fma", -_LN2_HIGH, clamped))
    series = _horner(r, [1 / math.factorial(power) for power in range(8)])
    # Two factors, since 2**n alone may be out of range where the result is not. The low bits of `rounded` hold the
    # sum of their biased exponents.
    both = Scalar("bitcast", int32, (rounded,))
    half = both >> 1
    return series * _with_exponent(half) * _with_exponent(both - half)


def _log(x: Scalar) -> Scalar:
    """n ln 2 + log(m), with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    subnormal = x < 2.0 ** (1 - _BIAS)
    bits = Scalar("bitcast", int32, (select(subnormal, x * 2.0**_FRACTION_BITS, x),))
    exponent = (bits - int(np.float32(0.5**0.5).view(int32))) >> _FRACTION_BITS
    m = Scalar("bitcast", float32, (bits - exponent * 2**_FRACTION_BITS,))
    n = select(subnormal, exponent - _FRACTION_BITS, exponent).cast(float32)
    s = (m - 1) / (m + 1)
    series = s * _horner(s * s, [2 / odd for odd in range(1, 11, 2)])
    result = n.call("fma", _LN2_HIGH, n.call("fma", _LN2_LOW, series))
    special = select(x < 0, math.nan, select(x.eq(0), -math.inf, x))
    return select((x.like(0) < x) & (x < math.inf), result, special)


def _tanh(x: Scalar) -> Scalar:
    near_zero = x * _horner(x * x, _fit(_tanh_over_x, 0, 0.6**2, 5))
    return _odd(x, 0.6, near_zero, lambda size: x.like(1) - x.like(2) / (_exp(size + size) + 1))


def _erf(x: Scalar) -> Scalar:
    """Past 1 it is 1 less the fourth power of a polynomial, and past 4 that rounds to 1."""

    def far(size: Scalar) -> Scalar:
        root = _horner(select(x.like(4) < size, 4, size) - 1, _fit(_root_of_erfc_past_one, 0, 3, 10))
        square = root * root
        return x.like(1) - square * square

    return _odd(x, 1, x * _horner(x * x, _fit(_erf_over_x, 0, 1, 6)), far)


def _tanh_over_x(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _root_of_erfc_past_one(x: float) -> float:
    return math.sqrt(math.sqrt(math.erfc(x + 1)))


def _odd(x: Scalar, limit: float, near_zero: Scalar, far: Callable[[Scalar], Scalar]) -> Scalar:
    bits = Scalar("bitcast", int32, (x,))
    size = Scalar("bitcast", float32, (bits & (2**31 - 1),))
    signed = Scalar("bitcast", int32, (far(size),)) | (bits & -(2**31))
    return select(size < limit, near_zero, Scalar("bitcast", float32, (signed,)))


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that meets `function` at the Chebyshev points."""
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(map(float, fitted.convert(kind=np.polynomial.Polynomial).coef))


def _horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.call("fma", x, coefficient)
    return result


def _with_exponent(bits: Scalar) -> Scalar:
    """The power of two whose biased exponent is in the low bits. The high ones are shifted out."""
    return Scalar("bitcast", float32, (bits * 2**_FRACTION_BITS,))


FOR_FLOAT32: dict[str, Callable[[Scalar], Scalar]] = {"exp": _exp, "log": _log, "tanh": _tanh, "erf": _erf}
