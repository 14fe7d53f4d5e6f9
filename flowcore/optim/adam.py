"""Adam divides a running mean of the gradient by its running root mean square."""

from collections.abc import Mapping
from typing import Any

from flowcore.dtypes import Shape
from flowcore.optim.optimizer import Optimizer, Params, State, with_decay
from flowcore.tensors.tensor import Tensor


class Adam(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, {"lr": lr, **settings, "maximize": maximize})

    def check(self, group: Mapping[str, Any]) -> None:
        super().check(group)
        betas = group["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas cannot be {betas!r}: expected two numbers of at least 0 and below 1")

    def initial_state(self, parameter: Tensor, group: Mapping[str, Any]) -> dict[str, tuple[Shape, float]]:
        means = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        return {"step": ((), 0), **dict.fromkeys(means, (parameter.shape, 0.0))}

    @staticmethod
    def update(parameter: Tensor, gradient: Tensor, state: State, settings: Mapping[str, Any]) -> None:
        gradient = with_decay(-gradient if settings["maximize"] else gradient, parameter, settings["weight_decay"])
        parameter.sub_(_change(gradient, state, settings))


class AdamW(Adam):
    """Weight decay shrinks the parameter directly, and stays out of the running means."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    @staticmethod
    def update(parameter: Tensor, gradient: Tensor, state: State, settings: Mapping[str, Any]) -> None:
        change = _change(-gradient if settings["maximize"] else gradient, state, settings)
        decay = settings["weight_decay"]
        parameter.sub_(with_decay(change, parameter, None if decay is None else settings["lr"] * decay))


def _change(gradient: Tensor, state: State, settings: Mapping[str, Any]) -> Tensor:
    """Bring the running means up to date, and return what to subtract from the parameter."""
    beta1, beta2 = settings["betas"]
    step = state["step"].add_(1)
    mean = state["exp_avg"].mul_(beta1).add_((1 - beta1) * gradient)
    square = state["exp_avg_sq"].mul_(beta2).add_((1 - beta2) * gradient * gradient)
    if settings["amsgrad"]:
        square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
    # The means start at zero, so their weights add up to only 1 - beta ** step.
    weight1, weight2 = (1 - (step * beta.log()).exp() for beta in (beta1, beta2))
    spread = square.sqrt() * (1 / weight2.sqrt())
    change: Tensor = settings["lr"] / weight1 * mean / (spread if settings["eps"] is None else spread + settings["eps"])
    return change
