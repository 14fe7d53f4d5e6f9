"""The functions `flow.NAME`, most of which are tensor methods that also take arrays."""

from collections.abc import Callable, Iterable
from typing import Any

from flowcore.ops import pointwise
from flowcore.tensors import arithmetic, joining
from flowcore.tensors.creation import as_tensor
from flowcore.tensors.methods import numpy_spelled
from flowcore.tensors.tensor import Tensor

_METHODS = """
    abs add addcdiv addcmul all allclose amax amin any argmax argmin argsort bmm ceil chunk clamp clip clone cumsum div
    dot eq equal flatten flip floor floor_divide gather ge gt index_select is_floating_point isclose isfinite isinf
    isnan le lerp log10 log2 log_softmax logical_and logical_not logical_or logsumexp lt masked_fill masked_select
    matmul max mean min mm movedim mv narrow ne nonzero norm numel permute prod reciprocal remainder repeat_interleave
    reshape roll round rsqrt scatter scatter_add sign softmax sort split square squeeze std sub sum t topk transpose
    tril triu trunc unbind unflatten unsqueeze var
"""


def _function(name: str) -> Callable[..., Any]:
    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(as_tensor(input, device=_device(input, *args)), name)(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "flowcore", f"`input.{name}(...)`"
    return function


OF_METHODS = {name: _function(name) for name in (*_METHODS.split(), *pointwise.METHODS)}


def _device(*operands: Any) -> Any:
    return next((operand.device for operand in operands if isinstance(operand, Tensor)), None)


def _several(name: str, arrays: Iterable[Any]) -> list[Tensor]:
    if isinstance(arrays, Tensor) or not (given := list(arrays)):
        raise ValueError(f"{name}: expected a list or tuple of one or more tensors")
    device = _device(*given)
    return [x if isinstance(x, Tensor) else as_tensor(x, device=device) for x in given]


@numpy_spelled
def cat(tensors: Iterable[Any], dim: int = 0) -> Tensor:
    return joining.cat(_several("cat", tensors), dim)


@numpy_spelled
def stack(tensors: Iterable[Any], dim: int = 0) -> Tensor:
    return joining.stack(_several("stack", tensors), dim)


def where(condition: Any, input: Any = None, other: Any = None) -> Any:
    """With no `input` and `other`, the indices at which `condition` holds."""
    condition = as_tensor(condition, device=_device(condition, input, other))
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return arithmetic.choose(condition, input, other)


def pow(input: Any, exponent: Any) -> Any:
    return (
        input**exponent if isinstance(input, Tensor) or isinstance(exponent, Tensor) else as_tensor(input) ** exponent
    )


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)
