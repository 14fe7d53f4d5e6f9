"""Adadelta scales the gradient by how large recent steps were, compared with recent gradients."""

from collections.abc import Mapping
from typing import Any

from flowcore.dtypes import Shape
from flowcore.optim.optimizer import Optimizer, Params, State, with_decay
from flowcore.tensors.tensor import Tensor


class Adadelta(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize})

    def check(self, group: Mapping[str, Any]) -> None:
        super().check(group)
        if group["rho"] > 1:
            raise ValueError(f"rho cannot be {group['rho']}: expected 0 to 1")

    def initial_state(self, parameter: Tensor, group: Mapping[str, Any]) -> dict[str, tuple[Shape, float]]:
        return {"step": ((), 0), "square_avg": (parameter.shape, 0.0), "acc_delta": (parameter.shape, 0.0)}

    @staticmethod
    def update(parameter: Tensor, gradient: Tensor, state: State, settings: Mapping[str, Any]) -> None:
        rho, eps = (0.0 if settings[name] is None else settings[name] for name in ("rho", "eps"))
        gradient = with_decay(-gradient if settings["maximize"] else gradient, parameter, settings["weight_decay"])
        state["step"].add_(1)
        square = state["square_avg"].mul_(rho).add_((1 - rho) * gradient * gradient)
        delta = gradient * (state["acc_delta"] + eps).sqrt() / (square + eps).sqrt()
        state["acc_delta"].mul_(rho).add_((1 - rho) * delta * delta)
        parameter.sub_(settings["lr"] * delta)
