"""What the back end assumes of a real GPU and its libraries, or could use. Each probe asserts, and prints one line."""

import ctypes
import mmap
import time
from collections.abc import Iterator
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any

import numpy as np

import flowcore as flow
from benchmarks import gpu_jobs
from benchmarks.networks import Workload
from flowcore import backends, nn
from flowcore.__main__ import both_passes
from flowcore.backends.cuda import cublas, trials
from flowcore.backends.cuda.cudnn import Cudnn
from flowcore.backends.cuda.problem import Problem, Routine

LT_SIGNATURES: dict[str, list[Any]] = {
    "cublasLtCreate": [c_void_p],
    "cublasLtMatmulDescCreate": [c_void_p, c_int, c_int],
    "cublasLtMatmulDescSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "cublasLtMatrixLayoutCreate": [c_void_p, c_int, c_uint64, c_uint64, c_int64],
    "cublasLtMatmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}
LT_CONSTANTS = {"MATMUL_DESC_TRANSA": 3, "MATMUL_DESC_EPILOGUE": 7, "MATMUL_DESC_BIAS_POINTER": 8, "EPILOGUE_BIAS": 4}
BATCH, INPUTS, OUTPUTS = 72, 136, 120


def call_lt(name: str, *arguments: Any) -> None:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    function = getattr(ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path), name)
    function.argtypes = LT_SIGNATURES[name]
    assert not (status := function(*arguments)), f"{name} failed with cublasStatus_t {status}"


def describe_linear(dtype: str, tf32: bool, bias: int) -> list[c_void_p]:
    """The descriptors of `x @ w.T + bias`, of w, of x and of the result. This needs no GPU."""
    product, *layouts = made = [c_void_p() for _ in range(4)]
    compute = cublas.COMPUTE_32F_FAST_TF32 if tf32 else cublas.COMPUTE_32F
    call_lt("cublasLtMatmulDescCreate", byref(product), compute, cublas.DATA_TYPES["float32"])
    attributes = {"TRANSA": c_int(1), "EPILOGUE": c_int(LT_CONSTANTS["EPILOGUE_BIAS"]), "BIAS_POINTER": c_void_p(bias)}
    for name, value in attributes.items():
        number = LT_CONSTANTS[f"MATMUL_DESC_{name}"]
        call_lt("cublasLtMatmulDescSetAttribute", product, number, byref(value), ctypes.sizeof(value))
    for layout, (rows, columns) in zip(layouts, [(INPUTS, OUTPUTS), (INPUTS, BATCH), (OUTPUTS, BATCH)], strict=True):
        call_lt("cublasLtMatrixLayoutCreate", byref(layout), cublas.DATA_TYPES[dtype], rows, columns, rows)
    return made


def cublaslt_with_bias() -> None:
    """flowcore does not use cuBLASLt. This shows whether it could, inside a CUDA graph."""
    errors = {precision: _linear_error(precision) for precision in ("float32", "tf32", "float16", "bfloat16")}
    print("errors of replays:", ", ".join(f"{precision} {error:.0e}" for precision, error in errors.items()))
    assert all(error <= trials.TOLERANCES[precision] for precision, error in errors.items())


def _linear_error(precision: str) -> float:
    driver, handle, dtype = backends.cuda_driver(0), c_void_p(), getattr(flow, precision.replace("tf32", "float32"))
    shapes = (OUTPUTS, INPUTS), (BATCH, INPUTS), (OUTPUTS,), (BATCH, OUTPUTS)
    *operands, result = tensors = [flow.zeros(shape, dtype=dtype, device="cuda") for shape in shapes]
    w, x, bias, y = (tensor._value.address for tensor in tensors)
    product, w_layout, x_layout, y_layout = describe_linear(dtype.name, precision == "tf32", bias)
    _owner, workspace = driver.allocate(cublas.WORKSPACE_BYTES)

    def linear(stream: Any) -> None:
        given = byref(c_float(1)), w, w_layout, x, x_layout, byref(c_float(0)), y, y_layout, y, y_layout
        # With no algorithm, the library asks its own heuristic.
        call_lt("cublasLtMatmul", handle, product, *given, None, workspace, cublas.WORKSPACE_BYTES, stream.ptr)

    with driver:
        call_lt("cublasLtCreate", byref(handle))
        linear(driver.stream)
        graph, errors = driver.capture([linear]), []
        for _ in range(2):
            weights, inputs, offsets = (t.copy_(flow.randn(t.shape)).cpu().double().numpy() for t in operands)
            graph.launch(driver.stream)
            expected = inputs @ weights.T + offsets
            errors.append(np.abs(result.cpu().double().numpy() - expected).max() / np.abs(expected).max())
    return float(np.max(errors))


def registered_shared_memory() -> None:
    """flowcore stages uploads through pinned memory. This shows whether it could copy from a worker's memory."""
    from cupy.cuda import runtime

    driver, size = backends.cuda_driver(0), 1 << 22
    source = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_SHARED), np.uint8)
    target = flow.zeros(size, dtype=flow.uint8, device="cuda")
    addresses = target._value.address, source.ctypes.data
    with driver:
        runtime.hostRegister(addresses[1], size, 0)
        graph = driver.capture([lambda s: runtime.memcpyAsync(*addresses, size, runtime.memcpyHostToDevice, s.ptr)])
        for seed in range(2):
            source[:] = np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)
            graph.launch(driver.stream)
            np.testing.assert_array_equal(target.cpu().numpy(), source)
        runtime.hostUnregister(addresses[1])
    print("a captured copy reads its new contents on each replay")


def exact_convolutions(images: tuple[int, ...] = (16, 64, 28, 28)) -> None:
    """With their notes deselected, cuDNN's three passes are float32 throughout, and repeat bit for bit."""
    flow.cuda.set_tf32(False)
    flow.cuda.set_deterministic(True)
    judge, shapes = trials.judge_of(backends.cuda_driver(0)), [images, (images[1], images[1], 3, 3)]
    passes, known = partial(both_passes, partial(nn.functional.conv2d, padding=1), shapes), set(judge.verdicts)
    for precision in ("bfloat16", "float32"):
        found = [tensor.cpu().float().numpy() for tensor in passes(precision, flow.device("cuda"))]
        assert all(map(np.array_equal, found, found[3:])), f"{precision} results vary from call to call"
    verdicts = [verdict for problem, verdict in judge.verdicts.items() if problem not in known]
    assert len(verdicts) == 6 and all(v.routine and not v.failures for v in verdicts), verdicts
    pairs = zip(found, map(np.asarray, passes("float64", flow.device("cpu"))), strict=True)
    error = np.max([np.abs(ours - exact).max() / np.abs(exact).max() for ours, exact in pairs])
    print(f"three calls give the same bits, and float32 is off by {error:.0e}")
    assert error < 5e-5  # TF32 is off by about 3e-4.


def convolution_plans(workload: Workload = gpu_jobs.RESNET50[16]) -> None:
    """How long cuDNN takes to plan a network's convolutions, and what timing its plans gains."""
    first_plans, later_plans = [], []

    class Clocked(Cudnn):
        def routines(self, problem: Problem) -> Iterator[Routine]:
            start, spent = time.perf_counter(), first_plans
            for routine in super().routines(problem):
                spent.append(time.perf_counter() - start)
                yield routine
                start, spent = time.perf_counter(), later_plans

    trials.LIBRARIES["cuDNN"] = Clocked
    gpu_jobs.graph_steps(workload, half=True)()
    verdicts = [v for problem, v in trials.judge_of(backends.cuda_driver(0)).verdicts.items() if problem.conv]
    timings = [[s for name, s in v.seconds.items() if name != trials.GENERATED] for v in verdicts if v.routine]
    first, tuned = sum(seconds[0] for seconds in timings), sum(map(min, timings))
    print(
        f"{len(timings)} of {len(verdicts)} distinct passes: first plans take {sum(first_plans):.2f} s to build and "
        f"{first * 1e3:.2f} ms to run; tuned ones {sum(first_plans + later_plans):.2f} s and {tuned * 1e3:.2f} ms"
    )
    assert len(timings) == len(verdicts) > 0, [verdict.failures for verdict in verdicts]
