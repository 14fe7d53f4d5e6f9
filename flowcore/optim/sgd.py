"""Stochastic gradient descent, with PyTorch's form of momentum."""

from collections.abc import Mapping
from typing import Any

from flowcore.dtypes import Shape
from flowcore.optim.optimizer import Optimizer, Params, State, with_decay
from flowcore.tensors.tensor import Tensor


class SGD(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("SGD: nesterov needs a momentum above 0, and no dampening")
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **settings, "maximize": maximize})

    def initial_state(self, parameter: Tensor, group: Mapping[str, Any]) -> dict[str, tuple[Shape, float]]:
        state = {"momentum_buffer": (parameter.shape, 0.0)} if group["momentum"] else {}
        if state and group["dampening"]:
            # The first gradient is not dampened.
            state["started"] = ((), float("momentum_buffer" in self.state[parameter]))
        return state

    @staticmethod
    def update(parameter: Tensor, gradient: Tensor, state: State, settings: Mapping[str, Any]) -> None:
        momentum, dampening = settings["momentum"], settings["dampening"]
        gradient = with_decay(-gradient if settings["maximize"] else gradient, parameter, settings["weight_decay"])
        if momentum is not None:
            fresh = gradient
            if dampening is not None:
                fresh = gradient * (1 - dampening * state["started"])
                state["started"].fill_(1)
            velocity = state["momentum_buffer"].mul_(momentum).add_(fresh)
            gradient = gradient + momentum * velocity if settings["nesterov"] else velocity
        parameter.sub_(settings["lr"] * gradient)
