"""Runs a graph's `build` on lazy tensors, and refuses what a plan could not repeat."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, cast

from flowcore import distributed, trees
from flowcore.devices import CPU, Device
from flowcore.nn.graph import log, parallel, step
from flowcore.nn.graph.watch import Watch
from flowcore.runtime.array import Array, HostArray
from flowcore.runtime.dispatch import move
from flowcore.runtime.exchange import Cut
from flowcore.runtime.trace import Lazy, Trace, tracing
from flowcore.tensors.creation import is_array
from flowcore.tensors.tensor import Tensor

if TYPE_CHECKING:
    from flowcore.nn.graph.graph import Graph


def array_of(leaf: Any) -> Array:
    return cast(Array, leaf._read()) if isinstance(leaf, Tensor) else HostArray.of(leaf)


class Tracer:
    """`leaves` and `structure` are those of a dict of the call's arguments, by position or keyword."""

    outputs: list[Lazy | None]
    structure: trees.Structure
    """Of the outputs."""
    cut: Cut | None = None
    """Under data parallelism, what comes before the update. `trace` then holds only the rest."""

    def __init__(self, graph: Graph, leaves: list[Any], structure: trees.Structure) -> None:
        self._graph, self._input_structure = graph, structure
        self.trace, watch = Trace(graph.name, graph._tag), Watch(graph, "build")
        self.trace.autocast = graph.config.amp_dtype
        paths = trees.paths(structure, "input")
        self.input_lines = self._check_leaves(paths, leaves, True)
        self.input_paths = [path for path, leaf in zip(paths, leaves, strict=True) if leaf is not None]
        device, trained, scaler = self._device(leaves, watch), graph._trained(), graph._active_scaler()
        inputs = [None if leaf is None else self._lazy(leaf, device) for leaf in leaves]
        self.trace.stream = distributed.get_rank() if graph.config.data_parallel else 0

        with tracing(self.trace), log.logging_calls(graph._modules()) if graph._verbosity else nullcontext():
            if scaler is not None:
                step.start_scaling(self.trace, scaler, trained[0])
            outputs = step.accumulate(self.trace, self._build, inputs, graph.config.accumulation_steps)
            self.outputs = [None if leaf is None else cast(Lazy, leaf._read()) for leaf in outputs]
            self.output_lines = self._check_leaves(self._output_paths, outputs, False)
            computed = [new for new, old in zip(inputs, leaves, strict=True) if getattr(old, "grad_fn", None)]
            self._check_build(watch, computed, trained)
            if graph.config.data_parallel and trained:
                self.cut = parallel.average(self.trace, graph._modules().values(), trained, inputs, outputs)
            step.update(self.trace, graph._optimizers, scaler)
        # The optimizers' state is watched from here on, since tracing is what creates it.
        held = [(o.state, *[group["params"] for group in o.param_groups]) for o in graph._optimizers]
        self.watches = [watch, Watch(held), *([Watch(scaler, "forward")] if scaler else [])]

    def _device(self, leaves: list[Any], watch: Watch) -> Device:
        """Where arrays go: to the first parameter or buffer, else the first input tensor, else a GPU within reach."""
        reachable = [tensor for tensor in watch.tensors() if tensor.is_cuda]
        candidates = (*self._graph._variables(), *self._graph._trained(), *leaves, *reachable)
        return next((x.device for x in candidates if isinstance(x, Tensor)), CPU)

    def _lazy(self, leaf: Any, device: Device) -> Tensor:
        value = self.trace.argument(array_of(leaf).spec)
        if isinstance(leaf, Tensor):
            return Tensor(value).requires_grad_(leaf.requires_grad)
        return Tensor(value if device is CPU else move(value, device))

    def _build(self, inputs: step.Leaves) -> step.Leaves:
        named = trees.unflatten(self._input_structure, inputs)
        positional = [named.pop(key) for key in list(named) if isinstance(key, int)]
        result = self._graph.build(*positional, **named)
        leaves, self.structure = trees.flatten(result)
        self._output_paths = trees.paths(trees.flatten(result if isinstance(result, tuple) else [result])[1], "output")
        if not all(isinstance(leaf, Tensor | None) for leaf in leaves):
            self._check_leaves(self._output_paths, leaves, False)
        # Cloned, so that they keep the values from before the step.
        return [None if leaf is None else leaf.detach().clone() for leaf in leaves]

    def _check_leaves(self, paths: list[str], leaves: list[Any], takes_arrays: bool) -> list[str]:
        """Return the line that describes each leaf."""
        lines = []
        for path, leaf in zip(paths, leaves, strict=True):
            shown = Tensor(array_of(leaf)) if takes_arrays and is_array(leaf) and not isinstance(leaf, Tensor) else leaf
            lines.append(log.passing(self._graph.name, path, shown))
            if not isinstance(shown, Tensor | None):
                print(lines[-1].replace("[WARNING]", "[ERROR]", 1))
                raise self._unsupported(path, leaf)
            self._graph._log(1, lines[-1])
        return lines

    def _unsupported(self, path: str, leaf: Any) -> Exception:
        error = NotImplementedError(
            f"{path} has type {type(leaf).__name__}, and a graph passes only tensors and None, in tuples, "
            "lists and dicts. Wrap a number in flow.tensor, or make it an attribute of the graph"
        )
        if code := getattr(self._graph.build, "__code__", None):
            error.add_note(f"build is at {code.co_filename}:{code.co_firstlineno}")
        return error

    def _check_build(self, watch: Watch, computed_inputs: list[Any], trained: list[Tensor]) -> None:
        gradients = self.trace.gradients
        if watch.has_drawn():
            raise RuntimeError(
                "build drew from random, np.random or torch, and the plan would repeat that one draw on every call. "
                "Use flow.rand, or draw outside the graph and pass the numbers in as an array"
            )
        if any(tensor in gradients for tensor in computed_inputs):
            raise RuntimeError(
                "backward() cannot reach what an input was computed from: compute the input in build, or detach() it"
            )
        if trained and all(gradients.get(parameter) is None for parameter in trained):
            raise RuntimeError(
                f"no parameter of {self._graph.name}'s optimizers got a gradient: build did not call backward() on a "
                "loss, or the optimizers hold another model's parameters"
            )
