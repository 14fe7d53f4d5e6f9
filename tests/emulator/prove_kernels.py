"""Every kernel of the op table, of random products and folds, and of each model's step: run here, and built by NVRTC.

`make test-cuda-emulated` names this file. With FLOW_TEST_GPU set it runs on a real GPU instead.
"""

import copy
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cupy.cuda import nvrtc

import flowcore as flow
from benchmarks import gpu_jobs, gpu_probes
from benchmarks.networks import Workload
from flowcore import __main__ as report
from flowcore import dtypes, nn
from flowcore.backends.cuda import backend, driver, products, trials
from flowvision import models
from recipes import cifar_fast
from tests.conftest import REAL_GPU
from tests.emulator.kernels import as_one_unit
from tests.flowcore.case import Case
from tests.flowcore.cases import CASES, values_and_gradients
from tests.flowcore.layer_cases import conv
from tests.flowcore.support import Function, Train, assert_close, interpret, plans_of

# The first emulated GPU has one multiprocessor, and the second as many as an H100.
SMALL, LARGE = ("cuda", "cuda") if REAL_GPU else ("cuda:0", "cuda:1")
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_built = set()


def build(sources, architecture):
    program = nvrtc.createProgram(as_one_unit(sources), "kernels.cu", [], [])
    try:
        added_by_cupy = ["-ftz=true", "--std=c++17", "--device-as-default-execution-space"]
        nvrtc.compileProgram(program, [f"-arch={architecture}", *added_by_cupy, *driver.OPTIONS])
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


@pytest.fixture(scope="module")
def _nvrtc_has_started():
    """Two threads must not be the first to call it."""
    build([], "sm_90")


@pytest.fixture(autouse=True)
def _kernels_compile_with_nvrtc(gpu, _nvrtc_has_started):
    gpu.launched.clear()
    yield
    assert gpu.launched
    if not REAL_GPU and (new := sorted(set(gpu.launched) - _built)):
        _built.update(new)
        with ThreadPoolExecutor() as threads:
            for binary in threads.map(build, [new] * 2, ["sm_80", "sm_90"]):
                assert binary.startswith(b"\x7fELF")


@pytest.fixture(params=["generated", "libraries"])
def route(request, monkeypatch):
    """Either no product goes to a library, or all are offered to one."""
    monkeypatch.setattr(products, "LEAST_PRODUCTS", 0 if request.param == "libraries" else 2**63)
    monkeypatch.setattr(products, "LEAST_CHANNELS", 0)
    monkeypatch.setattr(flow.backends.cudnn, "benchmark", False)
    return request.param


def check(cases, gpu, monkeypatch, device=SMALL, dtype="float32"):
    """Hold cases to NumPy, in both thread orders and under replay. They share a graph, and so a compiler run."""
    arrays = [case.arrays(getattr(dtypes, dtype)) for case in cases]

    def run(*inputs):
        rest = iter(inputs)
        return [values_and_gradients(flow, case, [next(rest) for _ in case.inputs]) for case in cases]

    graph, flat = Function(run), [array for group in arrays for array in group]
    expected = interpret(lambda *inputs: [y for outputs in run(*inputs) for y in outputs], flat)
    inputs = [flow.tensor(array, device=device) for array in flat]
    for reverse in (False, True):
        monkeypatch.setattr(gpu, "reverse", reverse)
        found = [y for outputs in graph(*inputs) for y in outputs]
        for got, wanted in zip(found, expected, strict=True):
            assert got.dtype == wanted.dtype
            tolerance = TOLERANCES.get(wanted.dtype.name, 0)
            wide = dtypes.widened(wanted.dtype)
            assert_close([got.numpy().astype(wide)], [wanted.astype(wide)], max(tolerance, TOLERANCES[dtype]))
    return "".join(code.source for code in plans_of(graph)[0].codes)


NAMES = list(CASES)


@pytest.mark.parametrize("first", NAMES[::12])
def test_the_op_table(first, gpu, monkeypatch):
    check([CASES[name] for name in NAMES[NAMES.index(first) :][:12]], gpu, monkeypatch)


@pytest.mark.parametrize("name", NAMES if REAL_GPU else NAMES[:1])
def test_the_op_table_in_eager_mode(name):
    """Each op is then a plan of its own, which for the whole table would keep g++ busy for too long."""

    def run(*inputs):
        return values_and_gradients(flow, CASES[name], inputs)

    arrays = CASES[name].arrays()
    assert_close(run(*[flow.tensor(array, device=SMALL) for array in arrays]), interpret(run, arrays))


def random_conv(random):
    def some(*choices):
        return int(random.choice(choices))

    groups, kernel, dilation = some(1, 1, 1, 2, 4), (some(1, 2, 3), some(1, 3)), some(1, 1, 2)
    images = (some(1, 2, 5), groups * some(1, 3, 8, 18), some(5, 8, 13), some(5, 6, 12))
    weights = (groups * some(1, 4, 9, 40), images[1] // groups, *kernel)
    return conv(
        images, weights, stride=(some(1, 2), some(1, 2, 3)), padding=some(0, 1, 2), dilation=dilation, groups=groups
    )


def random_matmul(random):
    m, n, k = (int(random.choice([1, 7, 16, 33, 70, 600 * (dim == 2) + 2])) for dim in range(3))
    left, right = [((), ()), ((3,), ()), ((2, 1), (3,)), ((2,), (2,))][random.integers(4)]
    views = [
        lambda x: x,
        lambda x: x.mT.contiguous().mT,
        lambda x: x.flip(-1),
        lambda x: flow.cat([x, x], -1)[..., 1::2],
    ]
    f, g = (views[number] for number in random.integers(4, size=2))
    return Case(lambda _, F, a, b: (f(a) @ g(b.mT).mT + 1).tanh() * 0.5, [(*left, m, k), (*right, k, n)])


def random_fold(random):
    shape = tuple(int(random.choice([1, 3, 8, 20, 64])) for _ in range(3))
    order, dims = random.permutation(3).tolist(), random.permutation(3)[: random.integers(1, 4)].tolist()
    return Case(lambda _, F, x: ((x.permute(order) * 2).sum(dims), x.detach().amax(dims)), [(*shape[:2], shape[2] * 8)])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_random_products(dtype, route, gpu, monkeypatch):
    random = np.random.default_rng(list(TOLERANCES).index(dtype))
    cases = [draw(random) for draw in (random_conv, random_matmul) for _ in range(4)]
    text = check(cases, gpu, monkeypatch, LARGE if dtype == "float32" else SMALL, dtype)
    if route == "generated":
        assert "__shared__ __align__" in text
    else:
        assert "Runs as cuBLAS" in text and (REAL_GPU or ("Runs as cuDNN" in text and "is not used" not in text))


@pytest.mark.parametrize(("device", "dtype"), [(SMALL, "float32"), (LARGE, "float32"), (SMALL, "float16")])
def test_random_folds(device, dtype, gpu, monkeypatch):
    random = np.random.default_rng(len(device + dtype))
    check([random_fold(random) for _ in range(10)], gpu, monkeypatch, device, dtype)


def test_index_maps_whose_terms_outgrow_32_bits(gpu, monkeypatch):
    shuffle = Case(lambda _, F, x: functools.reduce(lambda x, _: x.T.reshape(6, 35), range(12), x), [(6, 35)])
    assert "const long long item" in check([shuffle], gpu, monkeypatch)


def test_matrices_are_used_in_place_and_may_be_one_buffer(gpu, monkeypatch):
    monkeypatch.setattr(products, "LEAST_PRODUCTS", 0)
    cases = [Case(lambda _, F, a: (a @ a, a.T @ a, a[:, :9] @ a[:9]), [(12, 12)]), CASES["matmul_vectors"]]
    check(cases, gpu, monkeypatch)


@pytest.mark.parametrize(("dtype", "vector"), [("float32", "float, 4"), ("bfloat16", "unsigned short, 8")])
def test_tiles_move_vectors_wherever_memory_allows(dtype, vector, gpu, monkeypatch):
    """In all three passes, with padding, ragged edges and either operand transposed. A shifted view has none."""
    monkeypatch.setattr(products, "LEAST_PRODUCTS", 2**63)

    def convolve(_, F, x, w):
        return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)

    cases = [Case(convolve, [(2, 7, 5, 40), (72, 3, 3, 40)]), Case(lambda _, F, a, b: a @ b, [(72, 40), (40, 88)])]
    kernels = check(cases, gpu, monkeypatch, dtype=dtype).split("extern")
    tiled = [text.partition("__syncthreads") for text in kernels if "rows[k]" in text]
    assert len(tiled) == 6 and all(staging.count(" in0") >= 2 for staging, _, _ in tiled)
    assert REAL_GPU or any(f"Pack<{vector}> in0" in staging and " out0;" in rest for staging, _, rest in tiled)
    shifted = Case(lambda _, F, a, b: a.detach()[:, 1:41] @ b[1:41].detach()[:, 1:41] + a[:, :1], [(72, 44), (44, 44)])
    assert " in0" not in check([shifted], gpu, monkeypatch, dtype=dtype).partition("rows[k]")[0].rpartition("extern")[2]


def small_alexnet():
    model = models.AlexNet(10)
    model.classifier = nn.Sequential(nn.Dropout(), nn.Linear(9216, 32), nn.ReLU(), nn.Linear(32, 10))
    return model


def small_resnet18():
    model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    model.layer4, model.fc = nn.Identity(), nn.Linear(256, 10)
    return model


def small_resnet50():
    model = models.ResNet(models.resnet.Bottleneck, [2, 1, 1, 1], width_per_group=16)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 10)
    return model


# Each model, an input, and the half for mixed precision.
MODELS = {
    "mlp": (models.MLP, (16, 1, 28, 28), None),
    "lenet": (models.LeNet, (16, 1, 28, 28), "float16"),
    "alexnet": (small_alexnet, (1, 3, 63, 63), None),
    "resnet9": (lambda: models.ResNet9(width=16), (8, 3, 16, 16), "bfloat16"),
    "resnet18": (small_resnet18, (4, 3, 24, 24), None),
    "resnet50": (small_resnet50, (4, 3, 24, 24), None),
    "cifar_fast": (lambda: cifar_fast.Net(width=8), (4, 3, 32, 32), "float16"),
    "mobilenet_v2": (lambda: models.MobileNetV2(10, 0.5, [[1, 16, 1, 1], [6, 24, 2, 2]]), (4, 3, 24, 24), None),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_matches_the_cpu(name, gpu, monkeypatch):
    make, shape, half = MODELS[name]
    monkeypatch.setattr(flow.backends.cudnn, "benchmark", REAL_GPU)
    model, random = make(), np.random.default_rng(0)
    batch = random.standard_normal(shape, np.float32), random.integers(10, size=shape[0])
    first = copy.deepcopy(model.state_dict())

    def changes(step):
        """One step from the first state. Errors do not build up over several, as they would with ReLU's kinks."""
        flow.manual_seed(0)
        step.model.load_state_dict(first)
        loss = step(*batch).item()
        moved = [(new.cpu() - first[key]).numpy().ravel() for key, new in step.model.named_parameters()]
        return loss, np.concatenate(moved)

    steps = [Train(copy.deepcopy(model).to(device), momentum=0) for device in ("cpu", SMALL)]
    if half:
        for step in steps:
            step.config.enable_amp(True, dtype=getattr(dtypes, half))
            step.set_grad_scaler(flow.amp.GradScaler(128))
    loss, expected = changes(steps[0])
    for reverse in (False, True):
        monkeypatch.setattr(gpu, "reverse", reverse)
        found_loss, found = changes(steps[1])
        assert found_loss == pytest.approx(loss, rel=TOLERANCES[half] if half else 1e-4)
        assert np.linalg.norm(found - expected) < np.linalg.norm(expected) * (0.2 if half else 0.01)
    assert REAL_GPU or gpu.counts["replay"]


def test_activations_stay_channels_last_and_move_as_vectors(gpu):
    """Between convolutions nothing is transposed, and every large kernel that is no product has wide loads."""
    step = Train(
        nn.Sequential(*[models.resnet.BasicBlock(32, 32) for _ in range(2)], nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(
            SMALL
        )
    )
    step.config.enable_amp(True, dtype=dtypes.bfloat16)
    side = 128 if REAL_GPU else 12
    step(np.ones((2, 32, side, side), np.float32), np.arange(2)).item()
    size = 2 * 32 * side * side
    codes = [c for c in plans_of(step)[0].codes[1:] if not c.kernel.is_contraction]
    large = [
        (c, b) for c in codes for b in c.kernel.buffers if b.shape == (2, 32, side, side) and b.dtype.itemsize == 2
    ]
    assert len(large) > 30 and all(buffer in code.detail.aligned for code, buffer in large)
    assert not [code for code in codes if code.kernel.name.endswith("_copy") and code.kernel.size == size]


def test_the_self_test_passes(capsys, monkeypatch):
    some = [
        test
        for test in report.gpu_tests()
        if "convolution" not in test[0] or test[:2] == ("convolution of 1 channel", "tf32")
    ]
    monkeypatch.setattr(report, "gpu_tests", lambda: some)
    assert report.main() == 0, capsys.readouterr().out
    assert REAL_GPU or "is not used" not in capsys.readouterr().out


def test_the_benchmarks_jobs_run(monkeypatch):
    monkeypatch.setattr(gpu_jobs, "STEPS", 2)
    monkeypatch.setattr(gpu_jobs, "EPOCH_IMAGES", 512)
    workload = Workload(lambda nn: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), (256, 1, 28, 28))
    for job in (gpu_jobs.graph_steps(workload), gpu_jobs.graph_epoch(workload)):
        assert job() == pytest.approx(np.log(10), abs=0.3)
    gpu_jobs.check_transforms("cuda" if REAL_GPU else "cpu")  # The emulated CuPy has no array functions.


def test_the_probes_of_cudnn_run(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FLOW_CACHE", str(tmp_path))
    monkeypatch.setattr(gpu_jobs, "STEPS", 1)
    monkeypatch.setattr(trials, "REPEATS", 1)
    monkeypatch.setattr(trials, "LIBRARIES", dict(trials.LIBRARIES))
    monkeypatch.setattr(trials, "judge_of", functools.cache(trials.Judge))
    monkeypatch.setattr(backend, "judge_of", trials.judge_of)
    monkeypatch.setattr(flow.backends.cudnn, "deterministic", False)
    gpu_probes.convolution_plans(
        Workload(lambda nn: nn.Sequential(nn.Conv2d(32, 32, 3), nn.Flatten()), (2, 32, 12, 12))
    )
    gpu_probes.exact_convolutions((2, 32, 8, 8))
    assert re.match(r"2 of 2 distinct passes.*\nthree calls give the same bits", capsys.readouterr().out)


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "cuda.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), {"__name__": "example"})
