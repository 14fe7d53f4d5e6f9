"""Matrix products by cuBLAS, on a handle of our own: CuPy's binding refuses to run under capture."""

import ctypes
from collections.abc import Iterator
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from flowcore.backends.cuda.driver import Stream
from flowcore.backends.cuda.problem import Problem, Routine
from flowcore.compiler.kernel import Layout
from flowcore.dtypes import float64

WORKSPACE_BYTES = 32 << 20
"""What NVIDIA advises for Hopper. With no workspace, cuBLAS would allocate inside a capture."""

_SIZES, _MATRIX = [c_int] * 5, [c_void_p, c_int, c_int]
_BATCH = [*_MATRIX, c_longlong]
SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasGetVersion_v2": [c_void_p, c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [c_void_p, *_SIZES, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [c_void_p, *_SIZES, c_void_p, *_BATCH, *_BATCH, c_void_p, *_BATCH, *[c_int] * 3],
}
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
GEMM_DEFAULT = -1


def load() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def matrix(layout: Layout) -> tuple[bool, int] | None:
    """Whether a (batch, rows, columns) layout is row-major, and its leading dimension. None if it is no matrix."""
    (_, rows, columns), (batch_step, row_step, column_step) = layout.shape, layout.strides
    sides = (True, columns, column_step, rows, row_step), (False, rows, row_step, columns, column_step)
    for row_major, length, step, lines, line_step in sides:
        leading = line_step if lines > 1 else length
        if (step == 1 or length == 1) and length <= leading and batch_step >= 0:
            return row_major, leading
    return None


class Cublas:
    def __init__(self) -> None:
        self._library, self._handle, version = load(), c_void_p(), c_int()
        for name, types in SIGNATURES.items():
            getattr(self._library, name).argtypes = types
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self._call("cublasSetMathMode", self._handle, MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
        self._call("cublasGetVersion_v2", self._handle, ctypes.byref(version))
        self.version = str(version.value)

    def routines(self, problem: Problem) -> Iterator[Routine]:
        """cuBLAS is column-major, so it is asked for the transpose of the result: b @ a.mT."""
        left, right, result = problem.layouts
        (batch, m, k), n = left.shape, right.shape[1]
        forms = matrix(left), matrix(right)
        assert forms[0] and forms[1]
        (a_by_rows, lda), (b_by_rows, ldb) = forms[0], forms[1]
        double, kind = problem.dtype == float64, DATA_TYPES[problem.dtype.name]
        compute = COMPUTE_64F if double else COMPUTE_32F_FAST_TF32 if problem.tf32 else COMPUTE_32F
        one, zero = (ctypes.byref((ctypes.c_double if double else ctypes.c_float)(x)) for x in (1, 0))
        name = "cublasGemmEx" if batch == 1 else "cublasGemmStridedBatchedEx"
        # Only the batched call takes these.
        a_step, b_step, c_step, count = ([x] * (batch > 1) for x in (*[y.strides[0] for y in problem.layouts], batch))
        head = (self._handle, int(b_by_rows), int(not a_by_rows), n, m, k, one)

        def run(a: int, b: int, c: int, workspace: int, stream: Stream) -> None:
            # In this order, because setting the stream forgets the workspace.
            self._call("cublasSetStream_v2", self._handle, stream.ptr)
            self._call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)
            operands = (b, kind, ldb, *b_step, a, kind, lda, *a_step)
            self._call(name, *head, *operands, zero, c, kind, result.strides[1], *c_step, *count, compute, GEMM_DEFAULT)

        yield Routine("cuBLAS", WORKSPACE_BYTES, run)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with cublasStatus_t {status}")
