"""A graph traces `build`, its backward pass and the optimizers' step once, and then only launches the plan."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast

from flowcore import trees
from flowcore.devices import CPU, Device
from flowcore.nn.module import Module
from flowcore.nn.recording import Recording
from flowcore.nn.watch import Watch
from flowcore.optim.optimizer import Optimizer
from flowcore.runtime.array import Array, HostArray
from flowcore.runtime.dispatch import move
from flowcore.runtime.trace import Lazy, Trace, state, tracing
from flowcore.tensors import autograd
from flowcore.tensors.creation import is_array
from flowcore.tensors.tensor import Tensor

MAX_PLANS = 32
"""A graph keeps this many plans, and drops the one that was used longest ago."""
RETRACE_WARNING = 8

_BUILD, _COMPILE, _RUN = "build forward graph", "compile and init graph runtime", "run"
_instances: dict[str, Iterator[int]] = defaultdict(itertools.count)


class Graph:
    """Subclass it: call the base constructor, assign modules, and override `build`."""

    def __init__(self) -> None:
        kind = type(self).__name__
        self.name = f"{kind}_{next(_instances[kind])}"
        self._optimizers: list[Optimizer] = []
        self._recordings: list[tuple[Any, Recording]] = []
        self._streak: tuple[Any, int] = (None, 0)
        """The inputs of the last call, and how many such calls in a row have had to trace."""
        self._verbosity = 0

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs from lazy tensors. To train, also call `backward()` on the loss."""
        raise NotImplementedError(f"{type(self).__name__} must override build")

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """After `build`, each call steps `optimizer` with the gradients that `build` computed."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"add_optimizer: expected one of flowcore.optim, got {type(optimizer).__name__}")
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)

    def debug(self, level: int = 1) -> None:
        """When compiling, print the stages; from 2 the ops, clusters and memory; from 3 kernels and code."""
        self._verbosity = level

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            raise AttributeError(f"a Graph cannot hold the tensor {name!r}: hold it in a Module")
        if isinstance(value, Optimizer):
            raise AttributeError(f"a Graph cannot hold the optimizer {name!r}: use add_optimizer")
        if isinstance(value, Module) and "_recordings" not in vars(self):
            raise AttributeError(f"call super().__init__() before assigning {type(self).__name__}.{name}")
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:
            raise RuntimeError(f"{self.name} was called inside another graph's build: call its modules instead")
        if "_recordings" not in vars(self):
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__()")
        stage = _BUILD
        try:
            leaves, structure = trees.flatten({**dict(enumerate(args)), **kwargs})
            self._check_leaves("input", leaves, structure)
            inputs = [_array(leaf) for leaf in leaves if leaf is not None]
            kinds = [
                (leaf._requires_grad, not leaf.grad_fn) if isinstance(leaf, Tensor) else type(leaf) for leaf in leaves
            ]
            settings = [optimizer._refresh() for optimizer in self._optimizers]
            key = (structure, kinds, [array.spec for array in inputs], autograd.mode.recording, settings)
            recording = self._find(key)
            if recording is None:
                traced = self._trace(leaves, structure, len(args))
                stage = _COMPILE
                recording = self._compile(key, *traced)
            else:
                self._streak = (None, 0)
            stage = _RUN
            return recording.run(inputs)
        except Exception as error:
            print(f"[ERROR]{self._tag} {stage} got error: {type(error)} {error}")
            raise

    def __repr__(self) -> str:
        modules = [f"(MODULE:{name}:{module!r})" for name, module in self._modules().items()]
        return "\n".join([self._tag, *modules]).replace("\n", "\n  ")

    def __getstate__(self) -> dict[str, Any]:
        """Plans belong to this process and to these very tensors, so a copy traces again."""
        return {**vars(self), "_recordings": [], "_streak": (None, 0)}

    @property
    def _tag(self) -> str:
        return f"(GRAPH:{self.name}:{type(self).__name__})"

    def _modules(self) -> dict[str, Module]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}

    def _trained(self) -> list[Tensor]:
        return [parameter for optimizer in self._optimizers for parameter in optimizer._parameters()]

    def _device(self, leaves: list[Any]) -> Device:
        """Where arrays go: to the first parameter or buffer, or else to the first tensor among the inputs."""
        held = [tensor for module in self._modules().values() for tensor in (*module.parameters(), *module.buffers())]
        return next((x.device for x in (*held, *self._trained(), *leaves) if isinstance(x, Tensor)), CPU)

    def _check_leaves(self, side: str, leaves: list[Any], structure: trees.Structure) -> None:
        for number, leaf in enumerate(leaves):
            if not (leaf is None or isinstance(leaf, Tensor) or (side == "input" and is_array(leaf))):
                path = trees.paths(structure, side)[number]
                print(f"[ERROR]({side.upper()}:_{self.name}-{path}:{type(leaf)})")
                raise NotImplementedError(
                    f"{path} has type {type(leaf).__name__}, and a graph passes only tensors and None, in tuples, "
                    "lists and dicts. Wrap a number in flow.tensor, or make it an attribute of the graph"
                )

    def _find(self, key: Any) -> Recording | None:
        for entry in self._recordings:
            if entry[0] == key and entry[1].is_current():
                if entry is not self._recordings[0]:
                    self._recordings = [entry, *[other for other in self._recordings if other is not entry]]
                return entry[1]
        return None

    def _trace(
        self, inputs: list[Any], structure: trees.Structure, positional: int
    ) -> tuple[Trace, list[Lazy | None], trees.Structure, list[Watch]]:
        self._log(1, f"{self._tag} start building forward graph.")
        trace, watch = Trace(self.name), Watch(self, "build")
        device = self._device(inputs)

        def lazy(leaf: Any) -> Tensor:
            value = trace.argument(_array(leaf).spec)
            if isinstance(leaf, Tensor):
                return Tensor(value).requires_grad_(leaf.requires_grad)
            return Tensor(value if device is CPU else move(value, device))

        tensors = [None if leaf is None else lazy(leaf) for leaf in inputs]
        named = trees.unflatten(structure, tensors)
        with tracing(trace):
            result = self.build(*[named.pop(number) for number in range(positional)], **named)
            leaves, structure = trees.flatten(result)
            self._check_leaves("output", leaves, structure if isinstance(result, tuple) else trees.flatten([result])[1])
            # Cloned, so that they keep the values from before the step.
            outputs = [None if leaf is None else cast(Lazy, leaf.clone()._read()) for leaf in leaves]
            self._check_build(
                trace, watch, [new for new, old in zip(tensors, inputs, strict=True) if _has_history(old)]
            )
            for optimizer in self._optimizers:
                optimizer._update_all()
        self._log(1, f"{self._tag} end building forward graph.")
        # The optimizers' state is watched from here on, since tracing is what creates it.
        held = [(o.state, *[group["params"] for group in o.param_groups]) for o in self._optimizers]
        return trace, outputs, structure, [watch, Watch(held)]

    def _check_build(self, trace: Trace, watch: Watch, computed_inputs: list[Any]) -> None:
        if watch.has_drawn():
            raise RuntimeError(
                "build drew from random or np.random, and the plan would repeat that one draw on every call. "
                "Draw outside the graph, and pass the numbers in as an array"
            )
        if any(tensor in trace.gradients for tensor in computed_inputs):
            raise RuntimeError(
                "backward() cannot reach what an input was computed from: compute the input in build, or detach() it"
            )
        if (trained := self._trained()) and trace.gradients.keys().isdisjoint(trained):
            raise RuntimeError(
                f"no parameter of {self.name}'s optimizers got a gradient: build did not call backward() on a loss, "
                "or the optimizers hold another model's parameters"
            )

    def _compile(self, key: Any, *traced: Any) -> Recording:
        self._log(1, f"{self._tag} start compiling and init graph runtime.")
        recording = Recording(*traced)
        plan = recording.executable.plan
        self._log(2, plan.program, *plan.clusters, plan.describe_memory())
        self._log(3, *[part for code in plan.codes for part in (code.kernel, code.source)])
        self._log(1, f"{self._tag} end compiling and init graph runtime.")
        # The Python side of a build that changes what it reads has to run on every call.
        if recording.is_current():
            self._recordings = [(key, recording), *self._recordings[: MAX_PLANS - 1]]
        self._streak = (key, self._streak[1] + 1 if self._streak[0] == key else 1)
        if self._streak[1] == RETRACE_WARNING:
            earlier = [known for same, known in self._recordings if same == key and known is not recording]
            names = ", ".join((earlier or [recording])[0].changed_names()) or "a list, dict or object"
            warnings.warn(
                f"{self.name} has been traced {RETRACE_WARNING} times in a row for the same inputs, because {names} "
                "keeps changing. Pass that value in as a tensor, or keep it in a buffer",
                stacklevel=3,
            )
        return recording

    def _log(self, level: int, *lines: object) -> None:
        if self._verbosity >= level:
            print(*lines, sep="\n")


def _array(leaf: Any) -> Array:
    return cast(Array, leaf._read()) if isinstance(leaf, Tensor) else HostArray.of(leaf)


def _has_history(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.grad_fn is not None
