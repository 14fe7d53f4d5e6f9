"""The lines in which a graph names its parts, as OneFlow's does: the debug log, errors and the repr."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from flowcore.nn.module import Module, Parameter
from flowcore.runtime import trace
from flowcore.tensors.tensor import Tensor


def entry(kind: str, name: str, value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"({kind}:{name}:{type(value)})"
    shown = repr(value) if value.is_lazy else f"tensor(..., size={value.shape}, dtype={value.dtype})"
    return f"({kind}:{name}:{shown})"


def passing(owner: str, path: str, value: Any) -> str:
    """The line for an input or output, by a path such as `input_0`."""
    line = entry(path.partition("_")[0].upper(), f"_{owner}-{path}", value)
    return line if isinstance(value, Tensor) else f"[WARNING]{line}"


def tree(path: str, module: Module) -> Iterator[str]:
    yield _module_line(path, module)
    for name, tensor in (*module.named_parameters(path, False), *module.named_buffers(path, False)):
        yield "  " + entry("PARAMETER" if isinstance(tensor, Parameter) else "BUFFER", name, tensor)
    for name, child in module.named_children():
        yield from (f"  {line}" for line in tree(f"{path}.{name}", child))


@contextmanager
def logging_calls(modules: Mapping[str, Module]) -> Iterator[None]:
    """Print what goes into and comes out of each module that this thread calls."""
    paths = {id(m): path for name, root in reversed([*modules.items()]) for path, m in root.named_modules(name)}

    def observe(module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        path = paths.get(id(module), type(module).__name__)
        print(_module_line(path, module))
        for key, value in (*enumerate(args), *kwargs.items()):
            print(passing(path, f"input_{key}", value))
        result = module._call(*args, **kwargs)
        for key, value in enumerate(result if isinstance(result, tuple) else [result]):
            print(passing(path, f"output_{key}", value))
        return result

    trace.state.observer = observe
    try:
        yield
    finally:
        trace.state.observer = None


def _module_line(path: str, module: Module) -> str:
    return f"(MODULE:{path}:{type(module).__name__}({module.extra_repr()}))"
