"""The CUDA back end with no GPU: on the emulated driver, through NVRTC, and against CuPy's names."""

import copy
import importlib.util
import inspect
import sys

import pytest

import flowcore as flow
from flowcore.backends.cuda import install
from flowcore.backends.cuda.driver import Driver
from flowvision.models import LeNet
from recipes.harness import Pass
from tests.conftest import need
from tests.emulator.driver import EmulatedDriver
from tests.flowcore.cases import CASES, values_and_gradients
from tests.flowcore.support import Function, Train, assert_close, eager_step, fashion_batches, optimizer_of


@pytest.fixture(scope="module")
def cupy():
    need(importlib.util.find_spec("cupy"), "CuPy")
    import cupy

    return cupy


@pytest.fixture
def compile_for_sm_90(cupy):
    from cupy_backends.cuda.libs import nvrtc

    def compile_(source):
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        try:
            # With the options that CuPy adds.
            nvrtc.compileProgram(program, ["-arch=sm_90", "-ftz=true", "--std=c++17"])
            return nvrtc.getCUBIN(program)
        except nvrtc.NVRTCError:
            pytest.fail(f"{nvrtc.getProgramLog(program)}\n{source}")
        finally:
            nvrtc.destroyProgram(program)

    return compile_


@pytest.mark.parametrize("reverse", [False, True])
def test_the_lenet_step_matches_the_cpu(gpu, reverse, monkeypatch):
    monkeypatch.setattr(gpu, "reverse", reverse)
    model = LeNet()
    on_gpu, on_cpu = Train(copy.deepcopy(model).to("cuda")), Train(model)
    for batch in fashion_batches(37, 16):
        loss = on_gpu(*batch)
        assert loss.device.type == "cuda"
        assert_close([loss], [on_cpu(*batch)])
    assert_close(on_gpu.model.parameters(), model.parameters())


def test_an_eager_step_matches_the_cpu(gpu):
    on_cpu = Train(LeNet())
    on_gpu = Train(copy.deepcopy(on_cpu.model).cuda())
    for batch in fashion_batches(8, 4):
        assert_close(*[[eager_step(step.model, optimizer_of(step), *batch)] for step in (on_gpu, on_cpu)])
    assert_close(on_gpu.model.parameters(), on_cpu.model.parameters())


def test_every_kernel_of_the_recipe_compiles_with_nvrtc(gpu, compile_for_sm_90, monkeypatch):
    sources = {}
    monkeypatch.setattr(gpu, "launch", lambda kernel, *arguments: sources.setdefault(kernel.source))
    # With no kernel run, the flag for bad labels has to be cleared by hand.
    monkeypatch.setattr(gpu, "download", lambda array, address: array.fill(0))
    model = LeNet().cuda()
    for graph in (Pass(model, flow.optim.SGD(model.parameters(), momentum=0.9)), Pass(model)):
        for batch in fashion_batches(256 + 96, 256):
            graph(*batch)
    assert len(sources) > 60
    assert all(compile_for_sm_90(source).startswith(b"\x7fELF") for source in sources)


def test_every_instruction_and_dtype_compiles_with_nvrtc(gpu, compile_for_sm_90):
    gpu.launched.clear()
    for name in ["special_values", "integers", "narrow_integers", "casts", "any_all", "argmax", "exp_log_sqrt"]:
        inputs = [flow.tensor(x, device="cuda") for x in CASES[name].arrays("float64")]
        Function(lambda *inputs, case=CASES[name]: values_and_gradients(flow, case, inputs))(*inputs)
    assert len(gpu.launched) > 7
    assert all(compile_for_sm_90(source).startswith(b"\x7fELF") for source in set(gpu.launched))


def test_mixed_devices_are_refused_or_moved(gpu):
    here, there = flow.ones(2), flow.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="cpu and cuda:0"):
        here + there
    total, back = Function(lambda a, b: (a.to(b.device) + b, (b * 3).cpu()))(here, there)
    assert (total.device.type, total.tolist(), back.device.type, back.tolist()) == ("cuda", [2, 2], "cpu", [3, 3])
    assert flow.default_device() is there.device


def test_the_emulator_has_the_drivers_methods():
    def methods(kind):
        public = {name: method for name, method in vars(kind).items() if not name.startswith("_")}
        return {name: list(inspect.signature(method).parameters) for name, method in public.items()}

    assert methods(EmulatedDriver) == methods(Driver)


def test_the_driver_calls_names_that_cupy_has(cupy):
    """Each call gets as far as CUDA itself. That is before CuPy looks at a launch's arguments."""
    with pytest.raises(RuntimeError, match="no NVIDIA driver") as caught:
        Driver(0)
    assert isinstance(caught.value.__cause__, cupy.cuda.runtime.CUDARuntimeError)

    class Entered:
        def __enter__(self):
            pass

        def __exit__(self, *error):
            pass

        synchronize = staticmethod(cupy.cuda.Stream.null.synchronize)

    driver, array = Driver.__new__(Driver), flow.ones(2).numpy()
    driver._cupy, driver._stream, driver._device = cupy, Entered(), Entered
    for call in (
        lambda: driver.allocate(8),
        lambda: driver.upload(256, array),
        lambda: driver.download(array, 256),
        lambda: driver.compile("", "kernel"),
        lambda: driver.launch(cupy.RawKernel("", "kernel"), 1, 32, [256]),
        driver.synchronize,
    ):
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            call()


@pytest.mark.parametrize(
    ("version", "extra", "advice"),
    [(12040, "cuda12", r'pip install "\.\[cuda12\]"'), (13010, "cuda13", r"\[cuda13\]"), (11080, None, "older than")],
)
def test_a_driver_without_cupy_says_how_to_get_it(version, extra, advice, monkeypatch, request):
    monkeypatch.setattr(install, "driver_version", lambda: version)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(flow.backends, "cuda_driver", Driver)
    flow.cuda.is_available.cache_clear()
    request.addfinalizer(flow.cuda.is_available.cache_clear)
    assert install.matching_extra() == extra
    with pytest.warns(UserWarning, match=advice):
        assert flow.default_device() is flow.device("cpu")
