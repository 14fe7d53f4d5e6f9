"""Writes a kernel as CUDA C. Each result has a thread, or a whole warp if its fold is long.

Bare NVRTC has no standard headers, so the text uses only built-in names.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from flowcore.compiler.kernel import Element, Fold, Kernel, Layouts, total
from flowcore.compiler.lower import Registry
from flowcore.compiler.plan import Code
from flowcore.dtypes import COMPUTED, DType, Number, is_half
from flowcore.symbolic.index import Axis, Guard, Index, unravel
from flowcore.symbolic.scalar import Scalar, walk

BLOCK = 256
WARP = 32
ENTRY = "kernel"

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
_TEMPLATES = {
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

_HALVES = """\
#ifndef HALVES
#define HALVES
#ifdef __CUDACC__
__device__ inline float from_float16(unsigned short x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
__device__ inline unsigned short to_float16(float x) {
  unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
#endif
__device__ inline float from_bfloat16(unsigned short x) { return __int_as_float((unsigned)x << 16); }
__device__ inline unsigned short to_bfloat16(float x) {
  const unsigned bits = __float_as_int(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#endif"""

REGISTRY = Registry(
    "cuda", {name: tuple(d for d in COMPUTED if d.kind in kinds) for name, (_, kinds) in _TEMPLATES.items()}
)


def emit(kernel: Kernel, layouts: Layouts, team: int) -> Code:
    """`team` threads, 1 or WARP, share each result. The tasks of the code are its blocks."""
    blocks = -(-kernel.size // (kernel.serial.size if kernel.serial else 1) * team // BLOCK)
    reach = [blocks * BLOCK, *[len(layouts[buffer].extent) for buffer in kernel.buffers]]
    writer = _Writer(
        kernel, layouts, "int" if max(*reach, kernel.fold.length if kernel.fold else 0) < 2**29 else "long long"
    )
    writer.write(team)
    written = {element.buffer for element, _ in kernel.stores}
    parameters = ", ".join(
        f"{'' if buffer in written else 'const '}{_TYPES[buffer.dtype.name]}* __restrict__ b{number}"
        for number, buffer in enumerate(kernel.buffers)
    )
    header = f'extern "C" __global__ void __launch_bounds__({BLOCK}) {ENTRY}({parameters}) {{'
    prelude = [_HALVES] * any(is_half(scalar.dtype) for scalar in (*kernel.step, *kernel.body))
    return Code(kernel, "\n".join([*prelude, header, *writer.lines, "}\n"]), blocks)


class _Writer:
    def __init__(self, kernel: Kernel, layouts: Layouts, integer: str) -> None:
        self.kernel, self.layouts, self.integer = kernel, layouts, integer
        self.lines: list[str] = []
        self.depth = 1

    def write(self, team: int) -> None:
        kernel, integer = self.kernel, self.integer
        self._line(f"const {integer} item = (({integer})blockIdx.x * {BLOCK} + threadIdx.x) / {team};")
        # A warp leaves whole or not at all, so its shuffles have every lane.
        axes, outside = [axis for axis in kernel.axes if axis != kernel.serial], self.depth
        self._line(f"if (item >= {math.prod(axis.size for axis in axes)}) return;")
        self._unravel("item", axes)
        if axis := kernel.serial:
            self._open(f"for ({integer} {axis} = 0; {axis} < {axis.size}; ++{axis})")
        if kernel.fold:
            self._fold(kernel.fold, team)
        names = self._evaluate(kernel.body, {})
        for element, value in kernel.stores:
            target = element.picking(names[value.arguments[0]]) if value.instruction == "put" else element
            self._line(f"{self._element(target)} = {names[value]};")
        self._close(outside)

    def _fold(self, fold: Fold, team: int) -> None:
        dtype, outside = fold.start.dtype, self.depth
        self._line(f"{_TYPES[dtype.name]} total = {_literal(fold.start.detail, dtype)};")
        if team == 1:
            for axis in fold.axes:
                self._open(f"for ({self.integer} {axis} = 0; {axis} < {axis.size}; ++{axis})")
        else:
            self._open(f"for ({self.integer} term = threadIdx.x % {team}; term < {fold.length}; term += {team})")
            self._unravel("term", fold.axes)
        if fold.guards:
            self._open(f"if ({_condition(fold.guards)})")
        self._line(f"total = {self._evaluate(self.kernel.step, {}, fold.guards)[fold.step]};")
        self._close(outside)
        if team > 1:
            self._open(f"for (int gap = {team // 2}; gap; gap /= 2)")
            self._line(f"const {_TYPES[dtype.name]} other = __shfl_down_sync(0xffffffffu, +total, gap);")
            merged = fold.merge(total(dtype), other := Scalar("given", dtype))
            self._line(f"total = {self._evaluate(walk([merged]), {other: 'other'})[merged]};")
            self._close(outside)
            self._line(f"if (threadIdx.x % {team}) return;")

    def _unravel(self, name: str, axes: Sequence[Axis]) -> None:
        sizes = [axis.size for axis in axes]
        for axis, index in zip(axes, unravel(Index.of(Axis(name, math.prod(sizes))), sizes), strict=True):
            self._line(f"const {self.integer} {axis} = {index};")

    def _evaluate(
        self, scalars: Sequence[Scalar], given: Mapping[Scalar, str], checked: Sequence[Guard] = ()
    ) -> dict[Scalar, str]:
        names = dict(given)
        for scalar in scalars:
            if scalar.instruction == "constant":
                names[scalar] = _literal(scalar.detail, scalar.dtype)
            elif scalar.instruction == "total":
                names[scalar] = "total"
            elif scalar not in names:
                text = self._expression(scalar, [names[argument] for argument in scalar.arguments], checked)
                names[scalar] = f"v{len(self.lines)}"
                self._line(f"const {_TYPES[scalar.dtype.name]} {names[scalar]} = {text};")
        return names

    def _expression(self, scalar: Scalar, arguments: list[str], checked: Sequence[Guard]) -> str:
        match scalar.instruction:
            case "index":
                return str(scalar.detail)
            case "inside":
                return _condition([scalar.detail])
            case "cast" if is_half(scalar.dtype):
                return f"to_{scalar.dtype}({arguments[0]})"
            case "cast" if is_half(scalar.arguments[0].dtype):
                return f"from_{scalar.arguments[0].dtype}({arguments[0]})"
            case "load" | "pick":
                element = scalar.detail.picking(*arguments) if arguments else scalar.detail
                guards = [guard for guard in element.bounds if guard not in checked]
                text = self._element(element)
                return f"{_condition(guards)} ? {text} : 0" if guards else text
            case name if name in _WRAPPING and scalar.dtype.kind == "i":
                unsigned = "unsigned long long" if scalar.dtype.itemsize == 8 else "unsigned"
                return _WRAPPING[name].format(*arguments, u=unsigned)
        return _TEMPLATES[scalar.instruction][0].format(*arguments, f="f" * (scalar.dtype.itemsize == 4))

    def _element(self, element: Element) -> str:
        return f"b{self.kernel.buffers.index(element.buffer)}[{self.layouts[element.buffer].offset(element.at)}]"

    def _line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def _open(self, head: str) -> None:
        self._line(f"{head} {{")
        self.depth += 1

    def _close(self, depth: int) -> None:
        while self.depth > depth:
            self.depth -= 1
            self._line("}")


def _condition(guards: Sequence[Guard]) -> str:
    return " && ".join(f"0 <= {guard.value} && {guard.value} < {guard.size}" for guard in guards)


def _literal(value: Number, dtype: DType) -> str:
    if dtype.kind != "f":
        # C has no literal for the least integer, only for its negation, which does not fit.
        return f"({_TYPES[dtype.name]})" + (f"({value + 1}LL - 1)" if value < 0 else f"{int(value)}LL")
    if math.isfinite(value):
        return f"{value!r}{'f' * (dtype.itemsize == 4)}"
    bits = np.array(value, dtype).view(f"i{dtype.itemsize}")
    return f"__int_as_float({bits})" if dtype.itemsize == 4 else f"__longlong_as_double({bits}LL)"
