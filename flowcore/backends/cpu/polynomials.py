"""exp and log for float32 in plain arithmetic. LLVM's own would become one libm call for each lane."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from flowcore.dtypes import float32, int32
from flowcore.symbolic.scalar import Scalar, select

_FRACTION_BITS, _BIAS = 23, 127
# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH


def _exp(x: Scalar) -> Scalar:
    """2**n * exp(r), with n the integer nearest to x / ln 2 and exp(r) by its Taylor series."""
    clamped = select(x.like(-105) < x, select(x < 89, x, x.like(89)), x.like(-105))
    rounder = 1.5 * 2**_FRACTION_BITS
    n = clamped.call("fma", 1 / math.log(2), rounder) - rounder
    r = n.call("fma", -_LN2_LOW, n.call("fma", -_LN2_HIGH, clamped))
    series = _horner(r, [1 / math.factorial(power) for power in range(8)])
    # Two factors, since 2**n alone may be out of range where the result is not.
    whole = n.cast(int32)
    half = whole >> 1
    return select(x.is_nan(), x, series * _power_of_two(half) * _power_of_two(whole - half))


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


def _horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.call("fma", x, coefficient)
    return result


def _power_of_two(n: Scalar) -> Scalar:
    return Scalar("bitcast", float32, ((n + _BIAS) * 2**_FRACTION_BITS,))


FOR_FLOAT32: dict[str, Callable[[Scalar], Scalar]] = {"exp": _exp, "log": _log}
