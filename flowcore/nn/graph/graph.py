"""The graph that users subclass. It keeps a plan for each kind of call, and picks the one that still holds."""

import itertools
import os
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from flowcore import dtypes, trees
from flowcore.nn.graph import log, parallel, reports, step
from flowcore.nn.graph.amp import GradScaler
from flowcore.nn.graph.recording import Recording
from flowcore.nn.graph.state import Parts
from flowcore.nn.graph.tracer import Tracer, array_of
from flowcore.nn.module import Module
from flowcore.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from flowcore.optim.optimizer import Optimizer
from flowcore.runtime.array import Spec
from flowcore.runtime.trace import state
from flowcore.tensors import autograd
from flowcore.tensors.creation import is_array
from flowcore.tensors.tensor import Tensor

MAX_PLANS = 32
"""A graph keeps this many plans, and drops the one that was used longest ago."""
RETRACE_WARNING = 8

_BUILD, _COMPILE, _RUN = "build forward graph", "compile and init graph runtime", "run"
_instances: dict[str, Iterator[int]] = defaultdict(itertools.count)
# Calls of one graph take turns. Its lock is kept here, where a copy does not meet it and a forked child drops it.
# It is re-entrant because on Python 3.14, a Ctrl-C just as `with` takes a lock leaves it held.
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


class _Key(NamedTuple):
    """What a plan assumes about a call. The Python state that `build` reads is watched apart from this."""

    nesting: trees.Structure
    input_types: list[Any]
    inputs: list[Spec]
    grad_mode: bool
    optimizers: list[Any]
    config: tuple[Any, ...]


class Graph:
    """Subclass it: call the base constructor, assign modules, and override `build`."""

    def __init__(self) -> None:
        kind = type(self).__name__
        self.name = f"{kind}_{next(_instances[kind])}"
        self.config = step.Config()
        self._optimizers: list[Optimizer] = []
        self._schedules: list[LRScheduler] = []
        self._scalers: list[GradScaler] = []
        self._recordings: list[tuple[_Key, Recording]] = []
        self._latest: Recording | None = None
        self._streak: tuple[_Key | None, int] = (None, 0)
        """The inputs of the last call, and how many such calls in a row have had to trace."""
        self._reason = "it has not been called"
        self._verbosity = 0
        self._ranks_agree = False

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs from lazy tensors. To train, also call `backward()` on the loss."""
        raise NotImplementedError(f"{type(self).__name__} must override build")

    def add_optimizer(self, optimizer: Optimizer, lr_sch: LRScheduler | None = None) -> None:
        """After `build`, each call steps `optimizer` with the gradients that `build` computed, and then `lr_sch`."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"add_optimizer: expected one of flowcore.optim, got {type(optimizer).__name__}")
        if isinstance(lr_sch, ReduceLROnPlateau):
            raise TypeError("a plateau schedule needs a metric: leave out lr_sch, and call its step(metric) yourself")
        if lr_sch is not None and not (isinstance(lr_sch, LRScheduler) and lr_sch.optimizer is optimizer):
            raise TypeError("add_optimizer: lr_sch must be one of flowcore.optim.lr_scheduler, for this optimizer")
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        if lr_sch is not None and lr_sch not in self._schedules:
            self._schedules.append(lr_sch)
            lr_sch._driver = self.name
            weakref.finalize(self, _release, lr_sch, self.name)

    def set_grad_scaler(self, grad_scaler: GradScaler) -> None:
        """Training in float16 gets a default `flow.amp.GradScaler` unless it is given one."""
        if not isinstance(grad_scaler, GradScaler):
            raise TypeError(f"set_grad_scaler: expected a flow.amp.GradScaler, got {type(grad_scaler).__name__}")
        self._scalers = [grad_scaler]

    def state_dict(self) -> dict[str, Any]:
        """The modules, optimizers, schedules, loss scale and random state. Its tensors share their memory."""
        if not self._variables().keys() >= set(self._trained()):
            raise RuntimeError(f"{self.name} trains a model that it does not hold: assign the model to an attribute")
        return self._parts().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """If anything does not fit, nothing is changed. Without `strict`, parts that either side lacks are left."""
        self._parts().load_state_dict(state_dict, strict)

    def debug(self, level: int = 1) -> None:
        """When compiling, print the stages; from 2 the ops, clusters and memory; from 3 kernels and code."""
        self._verbosity = level

    def explain(self) -> str:
        """Say why the newest plan had to be compiled."""
        return self._reason

    def profile(self, runs: int = 5) -> reports.Profile:
        """Time each kernel of the last call's plan. No state is changed."""
        return reports.profile(self._last_call().executable, runs)

    def to_dot(self) -> str:
        """The last call's plan in Graphviz's language."""
        recording = self._last_call()
        return reports.to_dot(recording.executable.plan, recording.argument_names(self._variables()))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            raise AttributeError(f"a Graph cannot hold the tensor {name!r}: hold it in a Module")
        if isinstance(value, Optimizer):
            raise AttributeError(f"a Graph cannot hold the optimizer {name!r}: use add_optimizer")
        if isinstance(value, Module) and "_recordings" not in vars(self):
            raise AttributeError(f"call super().__init__() before assigning {type(self).__name__}.{name}")
        if name == "config" and not isinstance(value, step.Config):
            raise AttributeError("config holds the graph's own settings: give your attribute another name")
        super().__setattr__(name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:
            raise RuntimeError(f"{self.name} was called inside another graph's build: call its modules instead")
        if "_recordings" not in vars(self):
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__()")
        stage = _BUILD
        try:
            with _locks.setdefault(self, threading.RLock()):
                if self.config.data_parallel and not self._ranks_agree:
                    parallel.adopt_first_ranks_state(self._modules().values(), self._trained())
                    self._ranks_agree = True
                leaves, structure = trees.flatten({**dict(enumerate(args)), **kwargs})
                inputs = [array_of(leaf) for leaf in leaves if is_array(leaf)]
                key = self._key(leaves, structure, [array.spec for array in inputs])
                recording = self._find(key)
                if recording is None:
                    self._log(1, f"{self._tag} start building forward graph.")
                    reason, tracer = self._why_trace(key), Tracer(self, leaves, structure)
                    self._log(1, f"{self._tag} end building forward graph.")
                    stage = _COMPILE
                    recording = self._compile(key, tracer, reason)
                stage = _RUN
                outputs = recording.run(inputs)
                for schedule in self._schedules:
                    schedule._advance()
                return outputs
        except Exception as error:
            print(f"[ERROR]{self._tag} {stage} got error: {type(error)} {error}")
            raise

    def __repr__(self) -> str:
        modules = [line for name, module in self._modules().items() for line in log.tree(name, module)]
        inputs, outputs = (self._latest.input_lines, self._latest.output_lines) if self._latest else ([], [])
        return "\n  ".join([self._tag, *[line.removeprefix("[WARNING]") for line in (*inputs, *modules, *outputs)]])

    def __getstate__(self) -> dict[str, Any]:
        """Plans belong to this process and to these very tensors, so a copy traces again."""
        return {**vars(self), "_recordings": [], "_latest": None, "_streak": (None, 0)}

    @property
    def _tag(self) -> str:
        return f"(GRAPH:{self.name}:{type(self).__name__})"

    def _modules(self) -> dict[str, Module]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}

    def _variables(self) -> dict[Tensor, str]:
        """The parameters and buffers, each with the first of its dotted paths."""
        paths: dict[Tensor, str] = {}
        for name, module in self._modules().items():
            for path, tensor in (*module.named_parameters(name), *module.named_buffers(name)):
                paths.setdefault(tensor, path)
        return paths

    def _trained(self) -> list[Tensor]:
        return [parameter for optimizer in self._optimizers for parameter in optimizer._parameters()]

    def _active_scaler(self) -> GradScaler | None:
        if self._optimizers and not self._scalers and self.config.amp_dtype is dtypes.float16:
            self._scalers = [GradScaler()]
        return self._scalers[0] if self._optimizers and self._scalers else None

    def _parts(self) -> Parts:
        scalers = list(filter(None, [self._active_scaler()]))
        return Parts(
            self._modules(), {"optimizers": self._optimizers, "schedules": self._schedules, "scalers": scalers}
        )

    def _last_call(self) -> Recording:
        if self._latest is None:
            raise RuntimeError(f"{self.name} has no plan yet: call it once first")
        return self._latest

    def _key(self, leaves: list[Any], structure: trees.Structure, specs: list[Spec]) -> _Key:
        types = [(x._requires_grad, not x.grad_fn) if isinstance(x, Tensor) else type(x) for x in leaves]
        optimizers = [(optimizer._refresh(), step.clipping(optimizer)) for optimizer in self._optimizers]
        amp, steps = str(self.config.amp_dtype or ""), self.config.accumulation_steps
        config = (amp, steps, self.config.data_parallel, self._active_scaler())
        return _Key(structure, types, specs, autograd.mode.recording, optimizers, config)

    def _find(self, key: _Key) -> Recording | None:
        for entry in self._recordings:
            if entry[0] == key and entry[1].is_current():
                if entry[1] is not self._latest or self._streak[1]:
                    self._recordings = [entry, *[other for other in self._recordings if other is not entry]]
                    self._latest, self._streak = entry[1], (None, 0)
                return entry[1]
        return None

    def _why_trace(self, key: _Key) -> str:
        if self._latest is None:
            return "it was the first call"
        stale = [recording for known, recording in self._recordings if known == key]
        if stale or not self._recordings:
            return f"{', '.join((stale or [self._latest])[0].changed_names()) or 'a list, dict or tensor'} changed"
        known = self._recordings[0][0]
        field = next(name for name in key._fields if getattr(known, name) != getattr(key, name))
        if field != "inputs":
            return f"the {field.replace('_', ' ')} changed"
        inputs = zip(self._recordings[0][1].input_paths, known.inputs, key.inputs, strict=True)
        path, old, new = next(row for row in inputs if row[1] != row[2])
        changes = zip(Spec._fields, old, new, strict=True)
        return next(f"the {name} of {path} went from {a} to {b}" for name, a, b in changes if a != b)

    def _compile(self, key: _Key, tracer: Tracer, reason: str) -> Recording:
        self._log(1, f"{self._tag} start compiling and init graph runtime.")
        recording = Recording(tracer)
        if self._verbosity >= 2:
            plan = recording.executable.plan
            self._log(2, f"compiled because {reason}", plan.program, *plan.clusters, plan.describe_memory())
            self._log(3, *[part for code in plan.codes for part in (code.kernel, code.source)])
        self._log(1, f"{self._tag} end compiling and init graph runtime.")
        # The Python side of a build that changes what it reads has to run on every call.
        if recording.is_current():
            self._recordings = [(key, recording), *self._recordings[: MAX_PLANS - 1]]
        self._latest, self._reason = recording, reason
        self._streak = (key, self._streak[1] + 1 if self._streak[0] == key else 1)
        if self._streak[1] == RETRACE_WARNING:
            warnings.warn(
                f"{self.name} has been traced {RETRACE_WARNING} times in a row for the same inputs, because {reason}. "
                "Pass that value in as a tensor, or keep it in a buffer",
                stacklevel=3,
            )
        return recording

    def _log(self, level: int, *lines: object) -> None:
        if self._verbosity >= level:
            print(*lines, sep="\n")


def _release(schedule: LRScheduler, name: str) -> None:
    if schedule._driver == name:
        schedule._driver = None
