"""One trace of a graph, compiled, with the conditions under which it may run again."""

from collections.abc import Mapping
from typing import Any

from flowcore import trees
from flowcore.ir import Node
from flowcore.nn.graph.tracer import Tracer
from flowcore.nn.graph.watch import Watch
from flowcore.runtime.array import Array
from flowcore.runtime.exchange import Exchange
from flowcore.runtime.executable import Executable
from flowcore.tensors.tensor import Tensor


class Recording:
    """The trace's arguments are the inputs, then the eager tensors that it captured."""

    def __init__(self, tracer: Tracer) -> None:
        trace, outputs = tracer.trace, tracer.outputs
        self._exchange = None if tracer.cut is None else Exchange(tracer.cut)
        self._final = Executable(trace, [output for output in outputs if output is not None])
        self.executable = self._exchange.executable if self._exchange else self._final
        """The one that runs `build`."""
        self.input_paths, self.input_lines, self.output_lines = (
            tracer.input_paths,
            tracer.input_lines,
            tracer.output_lines,
        )
        self._present = [output is not None for output in outputs]
        self._structure, self._watches = tracer.structure, tracer.watches
        self._nodes = [node for _, node in trace.captures.values()]
        self._tensors: list[Any] = list(trace.captures)
        self._arrays = [array for array, _ in trace.captures.values()]
        first_use: dict[Any, int] = {}
        self._aliases = [first_use.setdefault(node, n) for n, node in enumerate(self._nodes)]
        self._distinct = [first_use[node] for node in trace.arguments if node in first_use]

    def is_current(self) -> bool:
        if not all(map(Watch.holds, self._watches)):
            return False
        arrays = [tensor._value for tensor in self._tensors]
        if arrays != self._arrays:
            # Other memory of the same kind, as after `weight.data = ...`, needs no new plan.
            for old, new, alias in zip(self._arrays, arrays, self._aliases, strict=True):
                if new.spec != old.spec or new.address != arrays[alias].address:
                    return False
            self._arrays = arrays
        return True

    def changed_names(self) -> list[str]:
        return list(dict.fromkeys(name.lstrip("_") for watch in self._watches for name in watch.changed_names()))

    def argument_names(self, variables: Mapping[Tensor, str]) -> dict[Node, str]:
        held = {node: variables[x] for node, x in zip(self._nodes, self._tensors, strict=True) if x in variables}
        return dict(zip(self.executable.plan.program.arguments, self.input_paths, strict=False)) | held

    def run(self, inputs: list[Array]) -> Any:
        arguments = inputs + [self._arrays[n] for n in self._distinct]
        results = iter(self._final.run(self._exchange.run(arguments) if self._exchange else arguments))
        leaves = [Tensor._wrap(next(results)) if present else None for present in self._present]
        return trees.unflatten(self._structure, leaves)
