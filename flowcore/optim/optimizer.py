"""An optimizer is two small methods. Its numbers are tensors, so editing them never recompiles a plan."""

import copy
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flowcore import dtypes
from flowcore.devices import Device
from flowcore.dtypes import DType, Shape
from flowcore.runtime import trace
from flowcore.tensors.autograd import clear_gradients, enable_grad, no_grad
from flowcore.tensors.creation import full, tensor
from flowcore.tensors.fusion import fused
from flowcore.tensors.tensor import Tensor

type State = dict[str, Tensor]
type Params = Iterable[Tensor] | Iterable[dict[str, Any]]


class Optimizer(ABC):
    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError("an optimizer takes an iterable of parameters, such as model.parameters() or [tensor]")
        given: list[Any] = list(params)
        if not given:
            raise ValueError(
                "the optimizer got no parameters. Layers in a plain list are not a module's: use nn.ModuleList"
            )
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, State] = {}
        self._numbers: dict[tuple[int, str, int, Device], tuple[float, Tensor]] = {}
        """By group, name, place in a tuple and device: a number, and the tensor that holds it."""
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    @abstractmethod
    def initial_state(self, parameter: Tensor, group: Mapping[str, Any]) -> dict[str, tuple[Shape, float]]:
        """The shape and first value of each tensor that `update` needs.

        One named "step" is an int64 count. The others have the dtype of `parameter`, or float32 if that is wider.
        """

    @staticmethod
    @abstractmethod
    def update(parameter: Tensor, gradient: Tensor, state: State, settings: Mapping[str, Any]) -> None:
        """Change `parameter` and `state` in place.

        In `settings` a number is a 0-d tensor, also within a tuple. A lone one that is zero, other than `lr`,
        is None: its term can go. `gradient` has the dtype of the state.
        """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        if odd := [type(parameter) for parameter in parameters if not isinstance(parameter, Tensor)]:
            raise TypeError(
                f"an optimizer of flowcore trains its tensors, got a {odd[0].__module__}.{odd[0].__name__}. "
                "Pass model.parameters() of a model that is built from flowcore.nn"
            )
        if any(parameter.grad_fn is not None for parameter in parameters):
            raise TypeError("an optimizer trains only leaf tensors, such as those of model.parameters()")
        everything = [*self._parameters(), *parameters]
        if len(set(everything)) < len(everything):
            raise ValueError("a parameter was given to the optimizer twice")
        group = {**self.defaults, **param_group, "params": parameters}
        self.check(group)
        self.param_groups.append(group)

    def check(self, group: Mapping[str, Any]) -> None:
        """Refuse a new group whose settings make no sense."""
        for name in self.defaults:
            if name in ("lr", "eps", "momentum", "weight_decay") and not _is_number(group[name]):
                raise TypeError(f"{name} must be a number, got {group[name]!r}")
            if _is_number(group[name]) and not group[name] >= 0:
                raise ValueError(f"{name} cannot be {group[name]}: expected 0 or more")

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if trace.state.trace is not None:
            raise RuntimeError("build must not call optimizer.step(): use add_optimizer, and the graph steps it")
        with enable_grad():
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
        needed = [name for name, default in self.defaults.items() if not isinstance(default, bool)]
        if missing := [name for name in needed if not all(name in group for group in groups)]:
            raise ValueError(f"the state is not that of {type(self).__name__}: it lacks {', '.join(missing)}")
        parameters = dict(zip([n for group in groups for n in group["params"]], self._parameters(), strict=True))
        state: dict[Tensor, State] = {}
        for number, saved in state_dict["state"].items():
            p = parameters[int(number)]
            state[p] = {k: tensor(v, _state_dtype(k, p), p.device) for k, v in saved.items() if v is not None}
            if any(value.shape not in (p.shape, ()) for value in state[p].values()):
                raise ValueError(f"the saved state of parameter {number} does not have its shape, {p.shape}")
        self.state.clear()
        self.state.update(state)
        for own, saved in zip(self.param_groups, groups, strict=True):
            own.update(copy.deepcopy({name: value for name, value in saved.items() if name != "params"}))

    def __repr__(self) -> str:
        lines = []
        for number, group in enumerate(self.param_groups):
            settings = "\n".join(f"{name}: {group[name]}" for name in sorted(group) if name != "params")
            lines += [f"Parameter Group {number}", textwrap.indent(settings, "    ")]
        return "\n".join([f"{type(self).__name__} (", *lines, ")"])

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _refresh(self) -> list[Any]:
        """Bring the tensors up to date with `param_groups`. Returns all else that a plan depends on."""
        for key, (old, held) in self._numbers.items():
            if key[0] < len(self.param_groups) and (new := self._number(*key[:3])) != old:
                self._numbers[key] = new, held.fill_(new)
        constants = [_constant(name, group[name]) for group in self.param_groups for name in self.defaults]
        return [self, id(self.state), *[id(group["params"]) for group in self.param_groups], *constants]

    def _update_all(self) -> None:
        for number, group in enumerate(self.param_groups):
            settings: dict[Device, dict[str, Any]] = {}
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                with trace.tracing(None):
                    state, device = self._state_of(parameter, group), parameter.device
                    if device not in settings:
                        settings[device] = {name: self._setting(number, name, device) for name in self.defaults}
                with no_grad():
                    _fused_update(type(self), parameter, gradient, state, settings[device])

    def _state_of(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        state = self.state.setdefault(parameter, {})
        for name, (shape, value) in self.initial_state(parameter, group).items():
            dtype, device = _state_dtype(name, parameter), parameter.device
            if name not in state:
                state[name] = full(shape, value, dtype=dtype, device=device)
            elif (state[name].device, state[name].dtype) != (device, dtype):
                state[name].data = state[name].to(device, dtype)
        return state

    def _setting(self, group: int, name: str, device: Device) -> Any:
        constant = _constant(name, self.param_groups[group][name])
        if constant is Tensor:
            return self._held(group, name, 0, device)
        if isinstance(constant, tuple) and Tensor in constant:
            return tuple([self._held(group, name, place, device) for place in range(len(constant))])
        return constant

    def _number(self, group: int, name: str, place: int) -> float:
        value = self.param_groups[group][name]
        return float(value[place] if isinstance(value, tuple | list) else value)

    def _held(self, group: int, name: str, place: int, device: Device) -> Tensor:
        if (key := (group, name, place, device)) not in self._numbers:
            value = self._number(group, name, place)
            self._numbers[key] = value, tensor(value, dtypes.float64, device)
        return self._numbers[key][1]


def with_decay(gradient: Tensor, parameter: Tensor, weight_decay: Tensor | None) -> Tensor:
    """The gradient with that of an L2 penalty added."""
    return gradient if weight_decay is None else gradient + weight_decay * parameter.to(gradient.dtype)


@fused
def _fused_update(kind: type[Optimizer], parameter: Tensor, gradient: Tensor, state: State, settings: Any) -> None:
    kind.update(parameter, gradient.to(_state_dtype("gradient", parameter)), state, settings)


def _state_dtype(name: str, parameter: Tensor) -> DType:
    """In half precision a count would stall at 256 or 2048, and a squared gradient would vanish."""
    return dtypes.int64 if name == "step" else dtypes.promote(parameter.dtype, dtypes.float32)


def _is_number(value: Any) -> bool:
    return not isinstance(value, bool) and hasattr(value, "__float__")


def _constant(name: str, value: Any) -> Any:
    """A setting as the plan sees it: None, a constant, or the class Tensor for each number that may change."""
    if isinstance(value, tuple | list) and all(map(_is_number, value)):
        return (Tensor,) * len(value)
    if not _is_number(value):
        return value
    return Tensor if value or name == "lr" else None
