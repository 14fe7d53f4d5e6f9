"""Every row of the op table: eager, compiled for each vector width, and by finite differences."""

import math
import platform

import numpy as np
import pytest

import flowcore as flow
from flowcore import backends
from flowcore.backends.cpu import backend, launch
from flowcore.backends.cpu.target import host
from flowcore.runtime import array
from tests.flowcore.cases import CASES, cotangent, outputs_of, values_and_gradients
from tests.flowcore.support import Function, assert_close, interpret
from tests.guarded import guarded_copy, guarded_memory

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

# LLVM splits vectors that are too wide, so every schedule runs on any processor.
BASELINE = {"cpu": "x86-64", "features": "+sse2"} if platform.machine() == "x86_64" else {}
TARGETS = {
    "16 bytes": host()._replace(vector_bytes=16, registers=16, **BASELINE),
    "32 bytes": host()._replace(vector_bytes=32, registers=16),
    "64 bytes": host()._replace(vector_bytes=64, registers=32),
}


def both_passes(case):
    return lambda *inputs: values_and_gradients(flow, case, inputs)


@each_case
def test_eager_matches_numpy(case):
    assert_close(both_passes(case)(*map(flow.tensor, case.arrays())), interpret(both_passes(case), case.arrays()))


@each_case
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_cpu_kernels_match_numpy_and_stay_in_bounds(case, target, monkeypatch):
    monkeypatch.setattr(backends, "cpu_backend", lambda: backend.CpuBackend(target))
    monkeypatch.setattr(launch, "host_memory", guarded_memory)
    monkeypatch.setattr(array, "host_memory", guarded_memory)
    monkeypatch.setattr(launch._shared, "arena", guarded_memory(0))
    graph, expected = Function(both_passes(case)), interpret(both_passes(case), case.arrays())
    for at_start in (False, True):
        assert_close(graph(*[guarded_copy(x, at_start) for x in case.arrays()]), expected)


@pytest.mark.parametrize("name", ["reshape_permute", "slices", "in_place", "empty", "pool", "cross_entropy"])
def test_eager_cuda_matches_numpy(name, gpu):
    case = CASES[name]
    results = both_passes(case)(*[flow.tensor(x, device="cuda") for x in case.arrays()])
    assert {result.device.type for result in results} == {"cuda"}
    assert_close(results, interpret(both_passes(case), case.arrays()))


DIFFERENTIABLE = {n: c for n, c in CASES.items() if c.smooth and all(x.dtype.kind == "f" for x in c.arrays()[:1])}
del DIFFERENTIABLE["any_all"]


@pytest.mark.parametrize("case", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_gradients_match_finite_differences(case):
    arrays = case.arrays(np.float64)
    floats = [number for number, x in enumerate(arrays) if x.dtype.kind == "f"]
    gradients = Function(both_passes(case))(*arrays)[-len(floats) :]

    def objective(number, shift):
        moved = [np.asarray(x + shift) if n == number else x for n, x in enumerate(arrays)]
        outputs = interpret(lambda *inputs: outputs_of(flow, case, inputs), moved)
        return sum((y * cotangent(y)).sum() for y in outputs if y.dtype.kind == "f")

    for number, gradient in zip(floats, gradients, strict=True):
        direction = np.random.default_rng(2).standard_normal(gradient.shape)
        slope = (objective(number, 1e-6 * direction) - objective(number, -1e-6 * direction)) / 2e-6
        assert (gradient.numpy() * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("exp", -104, 88.7),
        ("log", 0, 2),
        ("log", 0, 1e-38),
        ("log", 1, 3e38),
        ("tanh", -11, 11),
        ("tanh", 0, 1e-3),
        ("erf", -5, 5),
        ("erf", 0, 1e-3),
    ],
)
def test_polynomials_are_within_three_ulps(name, low, high):
    x = np.random.default_rng(0).uniform(low, high, 200_000).astype(np.float32)
    exact = np.vectorize(getattr(math, name))(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_max_ulp(Function(getattr(flow, name))(x).numpy(), exact, 3)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_kernels_convert_halves_exactly(half, device):
    half = getattr(flow, half)
    every = np.arange(2**16).astype(np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        midway = (wide[:-1] / 2 + wide[1:] / 2).view(np.int32)
        floats = np.concatenate([wide, *[(midway + nudge).view(np.float32) for nudge in (-1, 0, 1)], wide * 1.0001])
        narrow = floats.astype(half).astype(np.float32)
    results = Function(lambda a, b: (a.float(), b.to(half)))(*[flow.tensor(x, device=device) for x in (every, floats)])
    np.testing.assert_array_equal(results[0].numpy(), wide)
    np.testing.assert_array_equal(results[1].numpy().astype(np.float32), narrow)


@pytest.mark.parametrize(("half", "tolerance"), [("float16", 4e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("name", ["arithmetic", "sums", "long_sums", "matmul", "index_rows", "scatter", "cat_stack"])
def test_halves_stay_close_to_float32(name, half, tolerance, device):
    case, half = CASES[name], getattr(flow, half)
    expected = interpret(both_passes(case), [x.astype("f4") if x.dtype == half else x for x in case.arrays(half)])
    for run in (Function(both_passes(case)), both_passes(case)):
        results = run(*[flow.tensor(x, device=device) for x in case.arrays(half)])
        assert {result.dtype for result in results} == {half}
        assert_close([result.float() for result in results], expected, tolerance)


def test_a_long_sum_does_not_drift():
    tenths = np.full(5_000_000, 0.1, np.float32)
    assert Function(flow.sum)(tenths).item() == pytest.approx(500_000, rel=1e-4)
    for total in (flow.sum(tenths.reshape(-1, 2), 0), Function(lambda x: x.sum(0))(tenths.reshape(-1, 2))):
        assert total.tolist() == pytest.approx([250_000] * 2, rel=1e-3)
