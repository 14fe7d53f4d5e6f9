"""Tensor methods as the functions `flow.NAME`, which also take arrays."""

from collections.abc import Callable
from typing import Any

from flowcore.tensors import arithmetic
from flowcore.tensors.creation import as_tensor
from flowcore.tensors.tensor import Tensor


def _function(name: str) -> Callable[..., Any]:
    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(as_tensor(input, device=_device(input, *args)), name)(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`input.{name}(...)`"
    return function


def _device(*operands: Any) -> Any:
    return next((operand.device for operand in operands if isinstance(operand, Tensor)), None)


def where(condition: Any, input: Any, other: Any) -> Tensor:
    return arithmetic.choose(as_tensor(condition, device=_device(condition, input, other)), input, other)


abs = _function("abs")
add = _function("add")
all = _function("all")
amax = _function("amax")
amin = _function("amin")
any = _function("any")
argmax = _function("argmax")
div = _function("div")
eq = _function("eq")
exp = _function("exp")
flatten = _function("flatten")
isnan = _function("isnan")
log = _function("log")
matmul = _function("matmul")
max = _function("max")
maximum = _function("maximum")
mean = _function("mean")
minimum = _function("minimum")
mul = _function("mul")
neg = _function("neg")
permute = _function("permute")
pow = _function("pow")
relu = _function("relu")
reshape = _function("reshape")
sqrt = _function("sqrt")
squeeze = _function("squeeze")
sub = _function("sub")
sum = _function("sum")
transpose = _function("transpose")
unsqueeze = _function("unsqueeze")
