"""What the generated code may assume about the processor."""

from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    multiplies_pairs: bool = False
    """Whether two products of bfloat16 take as long as one of float32."""


@cache
def host() -> Target:
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        vector_bytes, registers = 64, 32
    elif features.get("avx"):
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 16 if features.get("sse2") else 32
    cpu = llvm.get_host_cpu_name()
    multiplies_pairs = cpu.startswith("znver") and bool(features.get("avx512bf16"))  # It is not timed on Intel's.
    return Target(cpu, features.flatten(), vector_bytes, registers, multiplies_pairs)
