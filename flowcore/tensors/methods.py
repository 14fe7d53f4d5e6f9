"""The names under which the functions of the neighbouring modules are methods of a tensor."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, NoReturn

from flowcore import dtypes
from flowcore.ops import pointwise
from flowcore.tensors import arithmetic, indexing, joining, ranking, reductions, shapes
from flowcore.tensors.arithmetic import binary, in_place, method_of, reflected, unary

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_ALONG_A_DIMENSION = """
    all amax amin any argmax argmin argsort cumsum log_softmax logsumexp max mean min norm prod softmax sort squeeze std
    sum unsqueeze var
"""


def _converter(name: str) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.to(getattr(dtypes, name))


def _swapped(method: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda input, other: method(*arithmetic.promoted(input, other, input))


def _drawn(name: str, scale: Callable[..., tuple[float, float]]) -> Callable[..., Tensor]:
    """A method that fills a tensor by the random function `name`. `scale` gives (offset, factor)."""

    def fill(input: Tensor, *arguments: float, generator: Any = None, **options: float) -> Tensor:
        from flowcore.tensors import random  # It needs the finished class.

        offset, factor = scale(*arguments, **options)
        return input.copy_(getattr(random, name)(input, generator=generator) * factor + offset)

    return fill


def numpy_spelled[R](function: Callable[..., R]) -> Callable[..., R]:
    """`function`, also taking `axis` and `keepdims` for `dim` and `keepdim`, as PyTorch's do."""

    @wraps(function)
    def spelled(*arguments: Any, **options: Any) -> R:
        return function(*arguments, **{_SPELLINGS.get(name, name): value for name, value in options.items()})

    return spelled


class Methods:
    add = __add__ = __radd__ = arithmetic.add
    sub = __sub__ = arithmetic.sub
    mul = __mul__ = __rmul__ = binary(pointwise.mul)
    div = __truediv__ = arithmetic.div
    floor_divide = __floordiv__ = arithmetic.floor_divide
    remainder = __mod__ = arithmetic.remainder
    pow = __pow__ = arithmetic.power
    matmul = mm = bmm = mv = dot = __matmul__ = arithmetic.matmul
    neg = __neg__ = unary(pointwise.neg)
    abs = __abs__ = arithmetic.absolute
    __rsub__, __rtruediv__ = reflected(pointwise.sub), reflected(pointwise.div, floating=True)
    __rfloordiv__, __rmod__ = _swapped(arithmetic.floor_divide), _swapped(arithmetic.remainder)
    sign, clamp, clip, lerp = arithmetic.sign, arithmetic.clamp, arithmetic.clamp, arithmetic.lerp
    floor, ceil, trunc, round = arithmetic.floor, arithmetic.ceil, arithmetic.trunc, arithmetic.nearest
    where, masked_fill, rsqrt = arithmetic.where, arithmetic.masked_fill, arithmetic.rsqrt

    def __rpow__(self: Any, other: Any) -> Tensor:
        return arithmetic.general_power(self, other, self)

    def __rmatmul__(self: Any, other: Any) -> Tensor:
        return arithmetic.matmul(self._operand(other), self)

    def __pos__(self: Any) -> Any:
        return self

    def __contains__(self: Any, element: Any) -> builtins.bool:
        return bool(arithmetic.eq(self, element).any())

    @classmethod
    def __torch_function__(cls, function: Any, *call: Any, **options: Any) -> NoReturn:
        """torch calls this when it is handed one of ours, and would else say "must be Tensor, not Tensor"."""
        raise TypeError(
            f"PyTorch's {function.__name__} got a flowcore tensor. Take every layer, loss and function from flowcore, "
            "or convert with torch.from_dlpack(tensor)"
        )

    def square(self: Any) -> Tensor:
        return arithmetic.power(self, 2)

    def reciprocal(self: Any) -> Tensor:
        return arithmetic.compute(pointwise.div, self, 1, self, floating=True)

    def log2(self) -> Tensor:
        return self.log() / math.log(2)

    def log10(self) -> Tensor:
        return self.log() / math.log(10)

    add_ = __iadd__ = in_place(arithmetic.add, keeps_old=False)
    sub_ = __isub__ = in_place(arithmetic.sub, keeps_old=False)
    mul_ = __imul__ = in_place(mul)
    div_ = __itruediv__ = in_place(arithmetic.div)
    relu_ = in_place(unary(pointwise.relu), keeps_old=False)
    pow_ = __ipow__ = in_place(pow)
    floor_divide_ = __ifloordiv__ = in_place(floor_divide)
    remainder_ = __imod__ = in_place(remainder)
    abs_, round_, floor_ = in_place(abs), in_place(round), in_place(floor)
    addcmul, addcdiv = arithmetic.addcmul, arithmetic.addcdiv
    addcmul_, addcdiv_ = in_place(addcmul), in_place(addcdiv)
    clamp_, lerp_, masked_fill_ = in_place(clamp), in_place(lerp), in_place(masked_fill)
    scatter_, scatter_add_ = in_place(indexing.scatter), in_place(indexing.scatter_add)
    uniform_ = _drawn("rand_like", lambda a=0.0, b=1.0: (a, b - a))
    normal_ = _drawn("randn_like", lambda mean=0.0, std=1.0: (mean, std))

    eq = __eq__ = arithmetic.eq  # type: ignore[assignment]
    ne = __ne__ = arithmetic.ne  # type: ignore[assignment]
    lt = __lt__ = arithmetic.lt
    le = __le__ = arithmetic.le
    gt = __gt__ = arithmetic.gt
    ge = __ge__ = arithmetic.ge
    __hash__ = object.__hash__
    isnan, isinf, isfinite = arithmetic.isnan, arithmetic.isinf, arithmetic.isfinite
    isclose, allclose, equal = arithmetic.isclose, arithmetic.allclose, arithmetic.equal
    __and__ = __rand__ = binary(pointwise.bitwise_and)
    __or__ = __ror__ = binary(pointwise.bitwise_or)
    __xor__ = __rxor__ = binary(pointwise.bitwise_xor)
    __iand__, __ior__, __ixor__ = in_place(__and__), in_place(__or__), in_place(__xor__)
    __invert__ = arithmetic.invert

    def logical_not(self: Any) -> Tensor:
        return arithmetic.eq(self, 0)

    def logical_and(self: Any, other: Any) -> Tensor:
        return arithmetic.ne(self, 0) & arithmetic.ne(self._operand(other), 0)

    def logical_or(self: Any, other: Any) -> Tensor:
        return arithmetic.ne(self, 0) | arithmetic.ne(self._operand(other), 0)

    size, dim, numel, nelement = shapes.size, shapes.dim, shapes.numel, shapes.numel
    reshape, view, flatten, unflatten = shapes.reshape, shapes.view, shapes.flatten, shapes.unflatten
    squeeze, unsqueeze, expand, unfold = shapes.squeeze, shapes.unsqueeze, shapes.expand, shapes.unfold
    view_as, reshape_as, expand_as = map(shapes.shaped_as, (view, reshape, expand))
    permute, transpose, movedim, t = shapes.permute, shapes.transpose, shapes.movedim, shapes.t
    T, mT = property(shapes.t), property(shapes.matrix_transpose)
    narrow, split, chunk, unbind = shapes.narrow, shapes.split, shapes.chunk, shapes.unbind
    flip, roll, tril, triu = joining.flip, joining.roll, joining.tril, joining.triu
    repeat, repeat_interleave = joining.repeat, joining.repeat_interleave

    __getitem__, __setitem__, masked_select = indexing.get_item, indexing.set_item, indexing.masked_select
    gather, index_select, nonzero = indexing.gather, indexing.index_select, indexing.nonzero
    scatter, scatter_add = indexing.scatter, indexing.scatter_add

    sum, prod, mean, cumsum = reductions.total, reductions.prod, reductions.mean, reductions.cumsum
    var, std, norm, logsumexp = reductions.var, reductions.std, reductions.norm, reductions.logsumexp
    amax, amin, any, all = reductions.amax, reductions.amin, reductions.any_true, reductions.all_true
    sum_to_size, softmax, log_softmax = reductions.sum_to_size, reductions.softmax, reductions.log_softmax
    max, min, argmax, argmin = ranking.largest, ranking.smallest, ranking.argmax, ranking.argmin
    topk, sort, argsort = ranking.topk, ranking.sort, ranking.argsort

    float, double, half, bfloat16 = map(_converter, ("float32", "float64", "float16", "bfloat16"))
    int, long, byte, bool = map(_converter, ("int32", "int64", "uint8", "bool_"))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Tensor]:
            """The pointwise primitives, which are added below."""


for _name in _ALONG_A_DIMENSION.split():
    setattr(Methods, _name, numpy_spelled(getattr(Methods, _name)))

for _name, _method in pointwise.METHODS.items():
    if _name not in vars(Methods):
        setattr(Methods, _name, method_of(*_method))
    if f"{_name}_" not in vars(Methods):
        setattr(Methods, f"{_name}_", in_place(method_of(*_method)))
