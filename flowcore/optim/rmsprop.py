"""RMSprop divides the gradient by its running root mean square."""

from collections.abc import Mapping
from typing import Any

from flowcore.dtypes import Shape
from flowcore.optim.optimizer import Optimizer, Params, State, with_decay
from flowcore.tensors.tensor import Tensor


class RMSprop(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        settings = {"momentum": momentum, "alpha": alpha, "eps": eps, "centered": centered}
        super().__init__(params, {"lr": lr, **settings, "weight_decay": weight_decay, "maximize": maximize})

    def initial_state(self, parameter: Tensor, group: Mapping[str, Any]) -> dict[str, tuple[Shape, float]]:
        wanted = {"square_avg": True, "momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return {"step": ((), 0), **{name: (parameter.shape, 0.0) for name in wanted if wanted[name]}}

    @staticmethod
    def update(parameter: Tensor, gradient: Tensor, state: State, settings: Mapping[str, Any]) -> None:
        alpha, eps = 0.0 if settings["alpha"] is None else settings["alpha"], settings["eps"]
        gradient = with_decay(-gradient if settings["maximize"] else gradient, parameter, settings["weight_decay"])
        state["step"].add_(1)
        square = state["square_avg"].mul_(alpha).add_((1 - alpha) * gradient * gradient)
        if settings["centered"]:
            mean = state["grad_avg"].mul_(alpha).add_((1 - alpha) * gradient)
            square = (square - mean * mean).relu()  # Rounding can take the variance of a steady gradient below 0.
        direction = gradient / (square.sqrt() if eps is None else square.sqrt() + eps)
        if settings["momentum"] is not None:
            direction = state["momentum_buffer"].mul_(settings["momentum"]).add_(direction)
        parameter.sub_(settings["lr"] * direction)
