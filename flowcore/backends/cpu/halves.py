"""Converts float16 and bfloat16 in integer arithmetic, which every processor has."""

from flowcore.dtypes import DType, float16, float32, int16, int32
from flowcore.symbolic.scalar import Scalar, select

_INFINITY, _HALF_INFINITY = 0x7F800000, 0x7C00
_DROPPED = 13
"""How many more bits of fraction float32 has than float16."""
_REBIAS = (127 - 15) << 23
_LEAST_NORMAL = 2.0**-14


def convert(x: Scalar, to: DType) -> Scalar:
    """From a half to float32, or back to the nearest half, with ties to even."""
    if to == float32:
        bits = _bitcast(x, int16).cast(int32)
        return _bitcast(_widen_float16(bits) if x.dtype == float16 else bits * 2**16, float32)
    bits = _bitcast(x, int32)
    narrow = _narrow_float16(bits) if to == float16 else select(x.is_nan(), 0x7FC0, _round_off(bits, 16))
    return _bitcast(narrow.cast(int16), to)


def _widen_float16(bits: Scalar) -> Scalar:
    size = bits & 0x7FFF
    normal = size * 2**_DROPPED + select(size < _HALF_INFINITY, _REBIAS, size.like(2 * _REBIAS))
    subnormal = _bitcast(size.cast(float32) * 2.0**-24, int32)
    return select(size < 0x400, subnormal, normal) | (bits & -(2**31))


def _narrow_float16(bits: Scalar) -> Scalar:
    size = bits & (2**31 - 1)
    magnitude = _bitcast(size, float32)
    # Adding a half leaves the float32's last place worth 2**-24, as is a subnormal float16's.
    subnormal = _bitcast(magnitude + 0.5, int32) & 0x7FF
    finite = select(magnitude < _LEAST_NORMAL, subnormal, _round_off(size - _REBIAS, _DROPPED))
    too_large = select(size <= _INFINITY, _HALF_INFINITY, size.like(_HALF_INFINITY | 0x200))
    return select(magnitude < 2.0**16, finite, too_large) | ((bits >> 16) & 0x8000)


def _round_off(bits: Scalar, count: int) -> Scalar:
    return (bits + ((bits >> count) & 1) + ((1 << count - 1) - 1)) >> count


def _bitcast(x: Scalar, dtype: DType) -> Scalar:
    return Scalar("bitcast", dtype, (x,))
