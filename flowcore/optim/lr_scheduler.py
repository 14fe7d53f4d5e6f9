"""A schedule edits an optimizer's `param_groups` on the host, so no plan is compiled again for it.

As in PyTorch, most scale the rate that they find there. They can therefore be combined, and respect an edit.
"""

import bisect
import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

from flowcore.optim.optimizer import Optimizer
from flowcore.runtime import trace


class LRScheduler:
    """A subclass overrides `get_lr`. Its other attributes are its state."""

    _driver: str | None = None
    """The name of the graph that steps this schedule on each call."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        groups = _groups(optimizer)
        if last_epoch != -1 and not all("initial_lr" in group for group in groups):
            raise KeyError("resuming at last_epoch needs each group's initial_lr: load the optimizer's state first")
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs = [group.setdefault("initial_lr", float(group["lr"])) for group in groups]
        self._step_count = 0
        self._advance()

    def get_lr(self) -> list[float]:
        """Each group's rate for step number `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must override get_lr")

    def get_last_lr(self) -> list[float]:
        return list(self._last_lr)

    def step(self) -> None:
        self._check_step()
        self._advance()

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, strings, lists and dicts. The rates themselves are part of the optimizer's state."""
        return copy.deepcopy({name: value for name, value in vars(self).items() if name not in _NOT_STATE})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if missing := [name for name in self.state_dict() if name not in state_dict]:
            raise ValueError(f"the state is not that of {type(self).__name__}: it lacks {', '.join(missing)}")
        vars(self).update(copy.deepcopy({name: value for name, value in state_dict.items() if name not in _NOT_STATE}))

    def _check_step(self) -> None:
        if trace.state.trace is not None:
            raise RuntimeError("build must not step a schedule: give it to add_optimizer, or step it between calls")
        if self._driver is not None:
            raise RuntimeError(
                f"{self._driver} steps this {type(self).__name__} on each call, so step() would count twice. "
                "To step it yourself, once an epoch for instance, do not give it to add_optimizer"
            )

    def _advance(self) -> None:
        self.last_epoch += 1
        self._step_count += 1
        self._set_rates(self.get_lr())

    def _restart(self) -> None:
        """Go to step 0, whatever other schedules have done to the rates."""
        self._set_rates(self.base_lrs)
        self.last_epoch = -1
        self._advance()

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _scaled(self, ratio: float) -> list[float]:
        return [rate * ratio for rate in self._rates()]

    def _set_rates(self, rates: Sequence[float]) -> None:
        groups = self.optimizer.param_groups
        if len(rates) != len(groups):
            raise RuntimeError(
                f"{type(self).__name__} has rates for {len(rates)} groups, and the optimizer has {len(groups)}. "
                "Make the schedule after add_param_group"
            )
        self._last_lr: list[float] = [float(rate) for rate in rates]
        for group, rate in zip(groups, self._last_lr, strict=True):
            group["lr"] = rate


_LRScheduler = LRScheduler
_NOT_STATE = ("optimizer", "_driver", "lr_lambdas", "_schedulers")


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. The functions are not part of the state."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas: list[Callable[[int], float]] = _per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class StepLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        _require(step_size > 0, f"StepLR: step_size must be above 0, got {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma if self.last_epoch and not self.last_epoch % self.step_size else 1)


class MultiStepLR(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma ** Counter(self.milestones)[self.last_epoch])


class ExponentialLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma if self.last_epoch and self._step_count > 1 else 1)


class ConstantLR(LRScheduler):
    """The rate times `factor` for `total_iters` steps, and then the rate itself."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        _require(0 <= factor <= 1, f"ConstantLR: factor must be from 0 to 1, got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._scaled(self.factor if self.total_iters else 1)
        if self.last_epoch == self.total_iters:
            return self._scaled(1 / self.factor) if self.factor else self.base_lrs
        return self._rates()


class LinearLR(LRScheduler):
    """The rate times a factor that goes in a straight line to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        _require(0 < start_factor <= 1, f"LinearLR: start_factor must be above 0 and at most 1, got {start_factor}")
        _require(0 <= end_factor <= 1, f"LinearLR: end_factor must be from 0 to 1, got {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._scaled(self.start_factor if self.total_iters else self.end_factor)
        if self._step_count == 1 or self.last_epoch > self.total_iters:
            return self._rates()
        before, now = (
            _line(self.start_factor, self.end_factor, (self.last_epoch - back) / self.total_iters) for back in (1, 0)
        )
        return self._scaled(now / before)


class CosineAnnealingLR(LRScheduler):
    """Half a cosine down to `eta_min` in `T_max` steps. After that it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        _require(T_max > 0, f"CosineAnnealingLR: T_max must be above 0, got {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0 or self._step_count == 1:
            return self._rates()
        before, now = (_cosine(1, 0, (self.last_epoch - back) / self.T_max) for back in (1, 0))
        if before == 0:  # At the bottom there is no height left to scale.
            return [rate + (base - self.eta_min) * now for rate, base in zip(self._rates(), self.base_lrs, strict=True)]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and falls far below where it began, while the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        _require(total > 0, "OneCycleLR: give total_steps, or both epochs and steps_per_epoch, above 0")
        _require(0 <= pct_start <= 1, f"OneCycleLR: pct_start must be from 0 to 1, got {pct_start}")
        _require(anneal_strategy in _CURVES, f"OneCycleLR: expected 'cos' or 'linear', got {anneal_strategy!r}")
        self.total_steps, self.anneal_strategy, self.cycle_momentum = total, anneal_strategy, cycle_momentum
        # The step at which each phase ends, and the names of the rate and the momentum that it ends with.
        self.corners: list[tuple[float, str, str]] = [
            (0, "initial_lr", "max_momentum"),
            (pct_start * total - 1, "max_lr", "base_momentum"),
            *([(2 * pct_start * total - 2, "initial_lr", "max_momentum")] if three_phase else []),
            (total - 1, "min_lr", "max_momentum"),
        ]
        limits = {"max_lr": max_lr}
        if cycle_momentum:
            has_momentum = all("momentum" in group or "betas" in group for group in _groups(optimizer))
            _require(has_momentum, "OneCycleLR: the optimizer has no momentum or betas: pass cycle_momentum=False")
            limits |= {"base_momentum": base_momentum, "max_momentum": max_momentum}
        if last_epoch == -1:
            for number, group in enumerate(_groups(optimizer)):
                group.update({name: _per_group(name, value, optimizer)[number] for name, value in limits.items()})
                group["initial_lr"] = group["max_lr"] / div_factor
                group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step = self.last_epoch
        _require(step <= self.total_steps, f"OneCycleLR: this is step {step}, and total_steps is {self.total_steps}")
        phase = next((n for n, corner in enumerate(self.corners[1:-1]) if step <= corner[0]), len(self.corners) - 2)
        (start, rate, momentum), (end, next_rate, next_momentum) = self.corners[phase : phase + 2]
        curve, part = _CURVES[self.anneal_strategy], (step - start) / (end - start) if end != start else 1
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            value = curve(group[momentum], group[next_momentum], part)
            group.update({"betas": (value, group["betas"][1])} if "betas" in group else {"momentum": value})
        return [curve(group[rate], group[next_rate], part) for group in self.optimizer.param_groups]


class SequentialLR(LRScheduler):
    """One schedule after another. At each milestone the next begins from its own step 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        wanted = len(milestones) + 1
        _require(len(schedulers) == wanted, f"SequentialLR: expected {wanted} schedules, got {len(schedulers)}")
        _require(sorted(milestones) == list(milestones), f"SequentialLR: milestones must rise, got {milestones}")
        for schedule in schedulers:
            _require(schedule.optimizer is optimizer, "SequentialLR: every schedule must have the same optimizer")
            _require(not isinstance(schedule, ReduceLROnPlateau), "SequentialLR cannot pass ReduceLROnPlateau a metric")
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        super().__init__(optimizer)
        for _ in range(last_epoch + 1):
            self._advance()

    def get_lr(self) -> list[float]:
        schedule = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            schedule._restart()
        else:
            schedule._advance()
        return schedule.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [schedule.state_dict() for schedule in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for schedule, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            schedule.load_state_dict(state)


class ReduceLROnPlateau(LRScheduler):
    """Scales the rates by `factor` once a metric has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        _require(mode in ("min", "max"), f"ReduceLROnPlateau: mode must be 'min' or 'max', got {mode!r}")
        _require(threshold_mode in ("rel", "abs"), f"threshold_mode must be 'rel' or 'abs', got {threshold_mode!r}")
        _require(0 <= factor < 1, f"ReduceLROnPlateau: factor must be at least 0 and below 1, got {factor}")
        _per_group("min_lr", min_lr, optimizer)
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode, self.cooldown = threshold, threshold_mode, cooldown
        self.min_lr, self.eps = min_lr, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._rates()

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        self._check_step()
        current, rates = float(metrics), self._rates()
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(current):
            self.best, self.num_bad_epochs = current, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            lower = map(max, self._scaled(self.factor), _per_group("min_lr", self.min_lr, self.optimizer))
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lower, strict=True)]
        self._set_rates(rates)

    def _advance(self) -> None:
        raise TypeError("ReduceLROnPlateau needs a metric: call step(metric) yourself, and do not give it to a graph")

    def _improves(self, current: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return current < bar if self.mode == "min" else current > bar


def _line(start: float, end: float, part: float) -> float:
    return start + (end - start) * part


def _cosine(start: float, end: float, part: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * part)) / 2


_CURVES = {"linear": _line, "cos": _cosine}


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a schedule takes an optimizer of flowcore.optim, got {type(optimizer).__name__}")
    return optimizer.param_groups


def _per_group[T](name: str, value: T | Sequence[T], optimizer: Optimizer) -> list[T]:
    count = len(_groups(optimizer))
    values = list(value) if isinstance(value, Sequence) else [value] * count
    _require(len(values) == count, f"{name} takes one value, or one for each of {count} groups, got {len(values)}")
    return values


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)
