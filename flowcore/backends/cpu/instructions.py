"""Each scalar instruction as an LLVM instruction on a vector."""

import struct

from flowcore.backends.cpu.assembler import Assembler
from flowcore.compiler.lower import Registry
from flowcore.dtypes import COMPUTED, DType, Number, kind
from flowcore.symbolic.scalar import Scalar

LIBM = ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "pow")

# By the kind of the last argument: float, signed, unsigned or bool. "@" marks an intrinsic.
_OPCODES = {
    "add": {"f": "fadd", "i": "add", "u": "add", "b": "or"},
    "sub": {"f": "fsub", "i": "sub", "u": "sub"},
    "mul": {"f": "fmul", "i": "mul", "u": "mul", "b": "and"},
    "div": {"f": "fdiv", "i": "sdiv", "u": "udiv"},
    "neg": {"f": "fneg", "i": "sub", "u": "sub"},
    "lt": {"f": "fcmp olt", "i": "icmp slt", "u": "icmp ult", "b": "icmp ult"},
    "le": {"f": "fcmp ole", "i": "icmp sle", "u": "icmp ule", "b": "icmp ule"},
    "eq": {"f": "fcmp oeq", "i": "icmp eq", "u": "icmp eq", "b": "icmp eq"},
    "and": dict.fromkeys("iub", "and"),
    "or": dict.fromkeys("iub", "or"),
    "xor": dict.fromkeys("iub", "xor"),
    "shift": {"i": "ashr"},
    "fma": {"f": "@llvm.fmuladd"},
    "sqrt": {"f": "@llvm.sqrt"},
    "floor": {"f": "@llvm.floor"},
    "rint": {"f": "@llvm.rint"},
    **{name: {"f": "libm"} for name in LIBM},
    "pick": {"i": "pick"},
    "select": dict.fromkeys("fiub", "select"),
    "cast": dict.fromkeys("fiub", "cast"),
    "bitcast": dict.fromkeys("fi", "bitcast"),
}

REGISTRY = Registry(
    "cpu", {name: tuple(dtype for dtype in COMPUTED if dtype.kind in kinds) for name, kinds in _OPCODES.items()}
)


def memory_type(dtype: DType) -> str:
    """A half is only its bits."""
    is_native = dtype.kind == "f" and dtype in COMPUTED
    return {4: "float", 8: "double"}[dtype.itemsize] if is_native else f"i{8 * dtype.itemsize}"


def register_type(dtype: DType) -> str:
    return "i1" if dtype.kind == "b" else memory_type(dtype)


def vector_type(dtype: DType, width: int) -> str:
    return f"<{width} x {register_type(dtype)}>"


def literal(value: Number, dtype: DType) -> str:
    """The vector that holds `value` in every lane."""
    # LLVM spells a float by the bits of the double that equals it.
    text = f"0x{struct.pack('>d', value).hex()}" if dtype.kind == "f" else str(int(value))
    return f"splat ({register_type(dtype)} {text})"


def shuffle(asm: Assembler, vector: str, type_: str, lanes: range | list[int], second: str = "poison") -> str:
    mask = ", ".join(f"i32 {lane}" for lane in lanes)
    return asm.value(f"shufflevector {type_} {vector}, {type_} {second}, <{len(lanes)} x i32> <{mask}>")


def compute(asm: Assembler, scalar: Scalar, arguments: list[str], width: int) -> str:
    """Emit `scalar`'s instruction on the registers `arguments`."""
    source = scalar.arguments[-1].dtype
    opcode = _OPCODES[scalar.instruction][kind(source)]
    result = vector_type(scalar.dtype, width)
    types = [vector_type(argument.dtype, width) for argument in scalar.arguments]
    typed = ", ".join(f"{type_} {argument}" for type_, argument in zip(types, arguments, strict=True))
    if opcode == "libm":
        return _call_for_each_lane(asm, scalar, arguments, width)
    if opcode.startswith("@"):
        function = f"{result} {opcode}.v{width}f{8 * source.itemsize}"
        asm.declarations[f"declare {function}({', '.join(types)})"] = None
        return asm.value(f"call {function}({typed})")
    if opcode in ("cast", "bitcast"):
        opcode = _conversion(source, scalar.dtype) if opcode == "cast" else opcode
        register = asm.value(f"{opcode} {typed} to {result}")
        # A float that does not fit would give poison, which clamping an index does not make safe.
        return asm.value(f"freeze {result} {register}") if opcode in ("fptosi", "fptoui") else register
    if opcode == "select":
        return asm.value(f"select {typed}")
    if scalar.instruction == "neg" and source.kind != "f":
        arguments = ["zeroinitializer", *arguments]
    return asm.value(f"{opcode} {types[0]} {', '.join(arguments)}")


def multiply_pairs(asm: Assembler, a: str, b: str, so_far: str) -> str:
    """Add two products of bfloat16 to each of 16 lanes. `a` and `b` have a pair in each word."""
    function = "<16 x float> @llvm.x86.avx512bf16.dpbf16ps.512"
    asm.declarations[f"declare {function}(<16 x float>, <32 x bfloat>, <32 x bfloat>)"] = None
    a, b = (asm.value(f"bitcast <16 x i32> {words} to <32 x bfloat>") for words in (a, b))
    return asm.value(f"call {function}(<16 x float> {so_far}, <32 x bfloat> {a}, <32 x bfloat> {b})")


def _call_for_each_lane(asm: Assembler, scalar: Scalar, arguments: list[str], width: int) -> str:
    type_, vector, result = memory_type(scalar.dtype), vector_type(scalar.dtype, width), "poison"
    function = f"{type_} @{scalar.instruction}{'f' * (type_ == 'float')}"
    asm.declarations[f"declare {function}({', '.join([type_] * len(arguments))}) nounwind memory(none)"] = None
    for lane in range(width):
        values = [f"{type_} {asm.value(f'extractelement {vector} {x}, i32 {lane}')}" for x in arguments]
        value = asm.value(f"call {function}({', '.join(values)})")
        result = asm.value(f"insertelement {vector} {result}, {type_} {value}, i32 {lane}")
    return result


def _conversion(source: DType, to: DType) -> str:
    if source.kind == "f":
        return {"i": "fptosi", "u": "fptoui"}.get(to.kind, "fpext" if to.itemsize == 8 else "fptrunc")
    if to.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if source.kind == "b" or source.itemsize < to.itemsize:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if source.itemsize > to.itemsize else "bitcast"
