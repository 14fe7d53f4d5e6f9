"""Writes a kernel's formulas as CUDA C statements. The loops around them are the templates' business.

Bare NVRTC has no standard headers, and those for halves are slow to compile, so the text uses only built-ins.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from flowcore.backends.cuda.driver import BLOCK, ENTRY
from flowcore.compiler.kernel import Element, Kernel, Layouts
from flowcore.compiler.lower import Registry
from flowcore.dtypes import COMPUTED, DType, Number, is_half
from flowcore.symbolic.index import Axis, Guard, Index
from flowcore.symbolic.scalar import Scalar

_TYPES = {
    "bool": "bool",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "float16": "unsigned short",
    "bfloat16": "unsigned short",
    "float32": "float",
    "float64": "double",
}
# Signed overflow is undefined in C, so integers wrap around by way of {u}, an unsigned type.
_WRAPPING = {
    "add": "({u}){0} + ({u}){1}",
    "sub": "({u}){0} - ({u}){1}",
    "mul": "({u}){0} * ({u}){1}",
    "neg": "0 - ({u}){0}",
}
_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "floor", "rint")
# The text of each instruction, and the kinds of its last argument. {f} is the suffix of float functions.
_INSTRUCTIONS = {
    "add": ("{0} + {1}", "fiub"),
    "sub": ("{0} - {1}", "fiu"),
    "mul": ("{0} * {1}", "fiub"),
    "div": ("{0} / {1}", "fiu"),
    "neg": ("-({0})", "fiu"),
    "lt": ("{0} < {1}", "fiub"),
    "le": ("{0} <= {1}", "fiub"),
    "eq": ("{0} == {1}", "fiub"),
    "and": ("{0} & {1}", "iub"),
    "or": ("{0} | {1}", "iub"),
    "xor": ("{0} ^ {1}", "iub"),
    "fma": ("fma{f}({0}, {1}, {2})", "f"),
    "shift": ("{0} >> {1}", "i"),
    "pow": ("pow{f}({0}, {1})", "f"),
    **{name: (name + "{f}({0})", "f") for name in _FUNCTIONS},
    "pick": ("", "i"),
    "put": ("{1}", "fiub"),
    "select": ("{0} ? {1} : {2}", "fiub"),
    "cast": ("{0}", "fiub"),
}
REGISTRY = Registry(
    "cuda", {name: tuple(d for d in COMPUTED if d.kind in kinds) for name, (_, kinds) in _INSTRUCTIONS.items()}
)

# Each goes before the kernels that contain its key.
_HELPERS = {
    "Pack<": """\
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };""",
    "partner(": f"""\
template <class T, int N> __device__ inline Pack<T, N> partner(Pack<T, N> mine, int gap) {{
  if (gap >= 32) {{
    __shared__ Pack<T, N> posted[{BLOCK}];
    __syncthreads();
    posted[threadIdx.x] = mine;
    __syncthreads();
    return posted[threadIdx.x ^ gap];
  }}
  #pragma unroll
  for (int lane = 0; lane < N; ++lane) mine.at[lane] = __shfl_xor_sync(0xffffffffu, +mine.at[lane], gap);
  return mine;
}}""",
    "_float16(": """\
#ifdef __CUDACC__
__device__ inline float from_float16(unsigned short x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
__device__ inline unsigned short to_float16(float x) {
  unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
#endif""",
    "_bfloat16(": """\
__device__ inline float from_bfloat16(unsigned short x) { return __int_as_float((unsigned)x << 16); }
__device__ inline unsigned short to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned short y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
#else
  const unsigned bits = __float_as_int(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}""",
}


class Writer:
    """Collects the lines of one kernel. Its axes are variables of the same names, which the template declares."""

    def __init__(self, kernel: Kernel, layouts: Layouts, threads: int) -> None:
        self.kernel, self.layouts = kernel, layouts
        reach = [threads, kernel.size, *[len(layouts[buffer].extent) for buffer in kernel.buffers]]
        reach += map(_magnitude, self._indices())
        self.integer = "int" if max(*reach, kernel.fold.length if kernel.fold else 0) < 2**29 else "long long"
        self.held: dict[Element, str] = {}
        """Variables that stand in for elements, which the template moves to and from memory."""
        self._lines: list[str] = []
        self._depth = 1

    def _indices(self) -> Iterator[Index]:
        """All that the kernel computes. After a chain of views, their terms can be far larger than any buffer."""
        kernel = self.kernel
        for element in kernel.elements:
            yield from (self.offset(element), *element.at)
        for detail in (*[x.detail for x in (*kernel.step, *kernel.body)], *(kernel.fold.guards if kernel.fold else ())):
            if isinstance(detail, Guard | Index):
                yield detail.value if isinstance(detail, Guard) else detail

    def source(self) -> str:
        parameters = ", ".join(
            f"{'' if buffer in self.kernel.written else 'const '}{c_type(buffer.dtype)}* __restrict__ b{number}"
            for number, buffer in enumerate(self.kernel.buffers)
        )
        header = f'extern "C" __global__ void __launch_bounds__({BLOCK}) {ENTRY}({parameters}) {{'
        body = "\n".join(self._lines)
        return "\n".join([*[text for key, text in _HELPERS.items() if key in body], header, body, "}\n"])

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def declare(self, **values: object) -> None:
        self.line(f"const {self.integer} {', '.join(f'{name} = {value}' for name, value in values.items())};")

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, axis: Axis, first: object = 0, step: int = 1, unroll: int = 0) -> Iterator[None]:
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        with self.block(f"for ({self.integer} {axis} = {first}; {axis} < {axis.size}; {axis} += {step})"):
            yield

    @contextmanager
    def only_if(self, guards: Sequence[Guard]) -> Iterator[None]:
        if guards:
            with self.block(f"if ({condition(guards)})"):
                yield
        else:
            yield

    def offset(self, element: Element) -> Index:
        return self.layouts[element.buffer].offset(element.at)

    def element(self, element: Element) -> str:
        return f"b{self.kernel.buffers.index(element.buffer)}[{self.offset(element)}]"

    def evaluate(
        self, scalars: Iterable[Scalar], total: str, checked: Sequence[Guard] = (), given: Mapping[Scalar, str] = {}
    ) -> dict[Scalar, str]:
        """Write a statement for each of `scalars`, and return their names. `checked` guards are known to hold."""
        names = dict(given)
        for scalar in scalars:
            if scalar.instruction == "constant":
                names[scalar] = literal(scalar.detail, scalar.dtype)
            elif scalar.instruction == "total":
                names[scalar] = total
            elif scalar not in names:
                text = self._expression(scalar, [names[argument] for argument in scalar.arguments], checked)
                names[scalar] = f"v{len(self._lines)}"
                self.line(f"const {c_type(scalar.dtype)} {names[scalar]} = {text};")
        return names

    def finish(self, total: str, held: Mapping[Element, str] = {}) -> None:
        """Write what follows the fold: the body, and the stores, which go to the variables in `held` if any."""
        names = self.evaluate(self.kernel.body, total)
        for element, value in self.kernel.stores:
            target = element.picking(names[value.arguments[0]]) if value.instruction == "put" else element
            self.line(f"{held.get(element) or self.element(target)} = {names[value]};")

    def _expression(self, scalar: Scalar, arguments: list[str], checked: Sequence[Guard]) -> str:
        match scalar.instruction:
            case "index":
                return str(scalar.detail)
            case "inside":
                return condition([scalar.detail])
            case "cast" if is_half(scalar.dtype):
                return f"to_{scalar.dtype}({arguments[0]})"
            case "cast" if is_half(scalar.arguments[0].dtype):
                return f"from_{scalar.arguments[0].dtype}({arguments[0]})"
            case "load" if scalar.detail in self.held:
                return self.held[scalar.detail]
            case "load" | "pick":
                element = scalar.detail.picking(*arguments) if arguments else scalar.detail
                guards = [guard for guard in element.bounds if guard not in checked]
                return f"{condition(guards)} ? {self.element(element)} : 0" if guards else self.element(element)
            case name if name in _WRAPPING and scalar.dtype.kind == "i":
                unsigned = "unsigned long long" if scalar.dtype.itemsize == 8 else "unsigned"
                return _WRAPPING[name].format(*arguments, u=unsigned)
        return _INSTRUCTIONS[scalar.instruction][0].format(*arguments, f="f" * (scalar.dtype.itemsize == 4))


def _magnitude(index: Index) -> int:
    """A bound on every partial sum in the index."""
    return max(
        abs(part.constant) + sum(abs(factor) * Index({atom: 1}).high for atom, factor in part.terms.items())
        for part in (index, *[division.of for division in index.divisions])
    )


def c_type(dtype: DType) -> str:
    return _TYPES[dtype.name]


def condition(guards: Iterable[Guard]) -> str:
    return " && ".join(f"0 <= {guard.value} && {guard.value} < {guard.size}" for guard in guards)


def literal(value: Number, dtype: DType) -> str:
    if is_half(dtype):
        return f"({c_type(dtype)}){np.array(value, dtype).view(np.uint16)}"
    if dtype.kind != "f":
        # C has no literal for the least integer, only for its negation, which does not fit.
        return f"({c_type(dtype)})" + (f"({value + 1}LL - 1)" if value < 0 else f"{int(value)}LL")
    if math.isfinite(value):
        return f"{value!r}{'f' * (dtype.itemsize == 4)}"
    bits = np.array(value, dtype).view(f"i{dtype.itemsize}")
    return f"__int_as_float({bits})" if dtype.itemsize == 4 else f"__longlong_as_double({bits}LL)"
