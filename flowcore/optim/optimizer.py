"""An optimizer is two small methods. Its numbers are tensors, so editing them never recompiles a plan."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flowcore import dtypes
from flowcore.devices import Device
from flowcore.dtypes import Shape
from flowcore.runtime import trace
from flowcore.tensors.autograd import clear_gradients, no_grad
from flowcore.tensors.creation import full, tensor
from flowcore.tensors.fusion import fused
from flowcore.tensors.tensor import Tensor

State = dict[str, Tensor]


class Optimizer(ABC):
    def __init__(self, params: Iterable[Tensor] | Iterable[dict[str, Any]], defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of parameters, such as model.parameters() or [tensor]")
        given: list[Any] = list(params)
        if not given:
            raise ValueError(
                "the optimizer got no parameters. Layers in a plain list are not a module's: use Sequential"
            )
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, State] = {}
        self._numbers: dict[tuple[int, str, Device], tuple[float, Tensor]] = {}
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    @abstractmethod
    def initial_state(self, parameter: Tensor, group: Mapping[str, Any]) -> dict[str, tuple[Shape, float]]:
        """The shape and first value of each tensor that `update` needs. They take the dtype of `parameter`."""

    @staticmethod
    @abstractmethod
    def update(parameter: Tensor, gradient: Tensor, state: State, settings: Mapping[str, Any]) -> None:
        """Change `parameter` and `state` in place.

        In `settings` a number is a 0-d tensor. One that is zero, other than `lr`, is None: its term can go.
        """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        if not all(isinstance(parameter, Tensor) and parameter.grad_fn is None for parameter in parameters):
            raise TypeError("an optimizer trains only leaf tensors, such as those of model.parameters()")
        everything = [*self._parameters(), *parameters]
        if len(set(everything)) < len(everything):
            raise ValueError("a parameter was given to the optimizer twice")
        group = {**self.defaults, **param_group, "params": parameters}
        for name in self.defaults:
            if _is_number(group[name]) and not group[name] >= 0:
                raise ValueError(f"{name} cannot be {group[name]}: expected 0 or more")
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if trace.state.trace is not None:
            raise RuntimeError("build must not call optimizer.step(): use add_optimizer, and the graph steps it")
        loss = closure() if closure else None
        self._refresh()
        self._update_all()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's form: parameters are numbered, and the tensors share the optimizer's memory."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {numbers[parameter]: dict(state) for parameter, state in self.state.items() if state},
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        groups = state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in side] for side in (self.param_groups, groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the optimizer has groups of {sizes[0]} parameters, and the state has {sizes[1]}")
        parameters = dict(zip([n for group in groups for n in group["params"]], self._parameters(), strict=True))
        state: dict[Tensor, State] = {}
        for number, saved in state_dict["state"].items():
            p = parameters[int(number)]
            state[p] = {name: tensor(value, p.dtype, p.device) for name, value in saved.items() if value is not None}
            if any(value.shape not in (p.shape, ()) for value in state[p].values()):
                raise ValueError(f"the saved state of parameter {number} does not have its shape, {p.shape}")
        self.state.clear()
        self.state.update(state)
        for own, saved in zip(self.param_groups, groups, strict=True):
            own.update(copy.deepcopy({name: value for name, value in saved.items() if name != "params"}))

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _refresh(self) -> list[Any]:
        """Bring the tensors up to date with `param_groups`. Returns all else that a plan depends on."""
        for key, (old, held) in self._numbers.items():
            if key[0] < len(self.param_groups) and (new := float(self.param_groups[key[0]][key[1]])) != old:
                self._numbers[key] = new, held.fill_(new)
        constants = [_constant(name, group[name]) for group in self.param_groups for name in self.defaults]
        return [self, id(self.state), *[id(group["params"]) for group in self.param_groups], *constants]

    def _update_all(self) -> None:
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                with trace.tracing(None):
                    state = self._state_of(parameter, group)
                    settings = {name: self._setting(number, name, parameter.device) for name in self.defaults}
                with no_grad():
                    _fused_update(type(self), parameter, gradient, state, settings)

    def _state_of(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        state = self.state.setdefault(parameter, {})
        for name, (shape, value) in self.initial_state(parameter, group).items():
            if name not in state:
                state[name] = full(shape, value, dtype=parameter.dtype, device=parameter.device)
            elif (state[name].device, state[name].dtype) != (parameter.device, parameter.dtype):
                state[name].data = state[name].to(parameter)
        return state

    def _setting(self, group: int, name: str, device: Device) -> Any:
        value = self.param_groups[group][name]
        if (constant := _constant(name, value)) is not Tensor:
            return constant
        if (group, name, device) not in self._numbers:
            self._numbers[group, name, device] = float(value), tensor(float(value), dtypes.float64, device)
        return self._numbers[group, name, device][1]


@fused
def _fused_update(kind: type[Optimizer], parameter: Tensor, gradient: Tensor, state: State, settings: Any) -> None:
    kind.update(parameter, gradient, state, settings)


def _is_number(value: Any) -> bool:
    return not isinstance(value, bool) and hasattr(value, "__float__")


def _constant(name: str, value: Any) -> Any:
    """A setting as the plan sees it: None, a constant, or the class Tensor for a number that may change."""
    if not _is_number(value):
        return value
    return Tensor if value or name == "lr" else None
