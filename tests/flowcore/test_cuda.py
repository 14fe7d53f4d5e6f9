"""The CUDA back end on the emulated GPU: replay, failures, and the choice of libraries."""

import copy
import functools
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn
from flowcore.backends import store
from flowcore.backends.cuda import alarm, backend, branches, cublas, driver, install, products, trials
from flowvision.models import LeNet
from tests.conftest import REAL_GPU
from tests.flowcore.support import Function, Train, assert_close, eager_step, fashion_batches, optimizer_of, plans_of

emulated = pytest.mark.skipif(REAL_GPU, reason="looks inside the emulator")
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((4, 3), np.float32), np.array([0, 1, 1, 0])
BAD = np.array([0, 7, 1, 0])


def cuda(array):
    return flow.tensor(array, device="cuda")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def twins(model):
    return Train(copy.deepcopy(model).cuda()), Train(model)


def sources(graph):
    return "".join(code.source for code in plans_of(graph)[0].codes)


@pytest.fixture
def libraries(gpu, monkeypatch, tmp_path):
    """Every product is offered to a library, whatever its size, and none has been tried yet."""
    monkeypatch.setattr(products, "LEAST_PRODUCTS", 0)
    monkeypatch.setattr(products, "LEAST_CHANNELS", 0)
    monkeypatch.setattr(trials, "REPEATS", 1)
    monkeypatch.setenv("FLOW_CACHE", str(tmp_path))
    monkeypatch.setattr(backend, "judge_of", functools.cache(trials.Judge))
    return gpu


# Training


@pytest.mark.parametrize("reverse", [False, True])
def test_the_lenet_step_matches_the_cpu(gpu, reverse, monkeypatch):
    monkeypatch.setattr(gpu, "reverse", reverse)
    on_gpu, on_cpu = twins(LeNet())
    batches = fashion_batches(40, 8)
    losses = [on_gpu(*batch) for batch in batches]
    assert {loss.device.type for loss in losses} == {"cuda"}
    assert_close(losses, [on_cpu(*batch) for batch in batches])
    assert_close(on_gpu.model.parameters(), on_cpu.model.parameters())


@emulated
def test_an_eager_step_matches_the_cpu_and_holds_no_graph_or_arena(gpu):
    steps = twins(nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)))
    used = []
    for _ in range(4):
        assert_close(*[[eager_step(step.model, optimizer_of(step), X, Y)] for step in steps])
        used.append(gpu.pool.used)
    assert_close(*[step.model.parameters() for step in steps])
    assert not gpu.counts["capture"] and used[1] == used[3]


def test_gradients_of_one_shape_share_their_check_for_overflow(gpu):
    step = Train(nn.Sequential(*[nn.Linear(6, 6, bias=False) for _ in range(4)]).cuda())
    step.config.enable_amp()
    step.set_grad_scaler(flow.amp.GradScaler(8))
    step(normal(4, 6), Y).item()
    assert [code.kernel.fold.length for code in plans_of(step)[0].codes if code.kernel.fold].count(36) == 1


# Replay


@emulated
def test_a_step_is_one_graph_and_never_waits(gpu):
    on_gpu, on_cpu = twins(nn.Sequential(nn.Linear(3, 2), nn.Dropout()))
    inputs = [(cuda(X * k), cuda(Y)) for k in range(12)]

    def train(step, batches):
        flow.manual_seed(1)
        for number, batch in enumerate(batches, 1):
            optimizer_of(step).param_groups[0]["lr"] = 0.1 / number
            yield step(*batch)

    steps = train(on_gpu, inputs)
    losses = [next(steps) for _ in range(4)]
    gpu.counts.clear()
    losses += steps
    assert (gpu.counts["replay"], gpu.counts["kernel"], gpu.counts["capture"], gpu.counts["wait"]) == (8, 0, 0, 0)
    assert_close(losses, list(train(on_cpu, [(X * k, Y) for k in range(12)])))


def test_inputs_may_be_overwritten_and_outputs_are_the_callers(gpu):
    graph, host, there = Function(lambda a, b: (a.to(b.device) * b).sum(0) + b.amax()), X.copy(), cuda(X)
    results, clutter = [], []
    for k in range(8):
        host[:] = k
        there.fill_(k + 1)
        results.append(graph(host, there))
        clutter.append(flow.full((64 * (k + 1),), 9.0, device="cuda"))
    assert [result.tolist() for result in results] == [[4 * k * (k + 1) + k + 1] * 3 for k in range(8)]
    assert all((x == 9).all() for x in clutter)


def test_parameters_may_move_or_be_shared(gpu):
    def train(step):
        other, old = Train(step.model, lr=0.01), []
        for number in range(24):
            if number in (5, 9, 10, 11):
                old.append(step.model.weight.data)
                step.model.weight.data = old[-1] * 0.5
            yield from (step(X, Y), other(-X, Y))
        yield from (*old, *step.model.parameters())

    assert_close(*[list(train(step)) for step in twins(nn.Linear(3, 2))])


def test_a_view_may_start_anywhere(gpu):
    values = normal(40_003 * 4)
    whole, graph = cuda(values), Function(lambda x, y: y.mul_(2) + x)
    for start in (0, 1, 2, 3, 1, 1, 1):
        target = cuda(values)
        result = graph(whole[start : start + 160_000], target[3 - start : 160_003 - start])
        expected = values.copy()
        expected[3 - start : 160_003 - start] *= 2
        assert_close([result, target], [expected[3 - start : 160_003 - start] + values[start:][:160_000], expected])
    assert "Pack<float, 4> in0" in sources(graph)


@pytest.mark.parametrize("overlap", [0, 3, backend.OVERLAP])
def test_kernels_that_share_no_memory_run_side_by_side(libraries, overlap, monkeypatch):
    monkeypatch.setattr(backend, "OVERLAP", overlap)
    steps = twins(nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)))
    assert_close(*[[*[step(X, Y) for _ in range(5)], *step.model.parameters()] for step in steps])
    assert len({turn.branch for turn in branches.spread(plans_of(steps[0])[0])}) >= 4


@emulated
def test_the_launches_in_flight_are_bounded(gpu):
    x = cuda(X)
    for _ in range(3 * driver.MAX_IN_FLIGHT):
        x = x + x
    assert driver.MAX_IN_FLIGHT <= len(gpu.defaults[0].pending) <= 2 * driver.MAX_IN_FLIGHT  # Each has an event.


@emulated
def test_a_capture_that_fails_costs_only_speed(libraries, monkeypatch):
    graph, x = Function(lambda x: (x @ x.T).relu()), cuda(X)
    expected = graph(x)
    monkeypatch.setitem(libraries.faults, "cuBLAS", "uncapturable")
    with pytest.warns(UserWarning, match="kernel by kernel, since its capture failed"):
        assert_close([graph(x), graph(x)], [expected] * 2)


def test_a_plan_can_be_profiled(libraries):
    step = Train(nn.Linear(3, 2).cuda())
    step(X, Y)
    kernels = step.profile().kernels
    assert len(kernels) == len(plans_of(step)[0].codes) and min(kernel.seconds for kernel in kernels) > 0
    assert sum(kernel.flops for kernel in kernels) == 2 * (2 * 4 * 3 * 2)


# Failures


@pytest.mark.parametrize("read", [lambda loss: loss.item(), lambda loss: flow.cuda.synchronize()])
def test_a_bad_label_surfaces_at_the_next_read_and_stops_all_writes(read, gpu, capsys):
    step, reference = twins(nn.Linear(3, 2))
    other = Train(step.model)
    for _ in range(4):
        step(X, Y), reference(X, Y)
    for graph, labels in [(other, None), (step, BAD), (step, Y), (other, BAD + 9), (step, BAD + 1), (other, Y)]:
        loss = None if labels is None else graph(X, labels)
    with pytest.raises(IndexError, match="label 7 is not one of the 2 classes"):
        read(loss)
    assert capsys.readouterr().out.startswith(f"[ERROR](GRAPH:{step.name}:Train) run got error: <class 'IndexError'>")
    assert_close([step(X, Y), *step.model.parameters()], [reference(X, Y), *reference.model.parameters()])
    other(X, BAD + 2), step(X, Y)
    with pytest.raises(IndexError, match="label 9"):
        read(loss)


def test_an_eager_optimizer_skips_the_step_of_a_bad_label(gpu, capsys):
    step, reference = twins(nn.Linear(3, 2))
    loss = eager_step(step.model, optimizer_of(step), X, BAD)
    with pytest.raises(IndexError, match="label 7"):
        loss.item()
    assert_close(step.model.parameters(), reference.model.parameters(), 0)
    assert not capsys.readouterr().out


def test_eager_indexing_does_not_wait_for_its_check(gpu):
    picked = flow.arange(4.0).cuda()[flow.tensor([1, 9]).cuda()]
    with pytest.raises(IndexError, match="index 9 is out of range"):
        picked.tolist()


def test_blocking_launches_raise_in_the_call(gpu, monkeypatch, capsys):
    monkeypatch.setattr(alarm, "blocking", True)
    with pytest.raises(IndexError, match="label 7"):
        Train(nn.Linear(3, 2).cuda())(X, BAD)
    assert capsys.readouterr().out.count("run got error") == 1


def test_running_out_of_memory_says_what_to_do(gpu):
    with pytest.raises(install.OutOfMemoryError, match=r"cuda:0 is out of memory: 4,194,304 MiB .* smaller batch"):
        flow.ones(1, device="cuda").expand(2**20, 2**20).clone()
    assert cuda(X).sum().item() == pytest.approx(X.sum())


@pytest.mark.parametrize(
    ("version", "extra", "advice"),
    [(12040, "cuda12", r'pip install "\.\[cuda12\]"'), (13010, "cuda13", r"\[cuda13\]"), (11080, None, "older than")],
)
def test_a_driver_without_cupy_says_how_to_get_it(version, extra, advice, monkeypatch, request):
    monkeypatch.setattr(install, "driver_version", lambda: version)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(flow.backends, "cuda_driver", driver.Driver)
    flow.cuda.is_available.cache_clear()
    request.addfinalizer(flow.cuda.is_available.cache_clear)
    assert install.matching_extra() == extra
    with pytest.warns(UserWarning, match=advice):
        assert flow.default_device() is flow.device("cpu")


# Libraries

PRODUCTS = {
    "cuBLAS": (lambda x, w: (x @ w + 1).relu(), [normal(9, 12), normal(12, 10)]),
    "cuDNN": (lambda x, w: nn.functional.conv2d(x, w, padding=1).relu(), [normal(2, 3, 5, 4), normal(8, 3, 3, 3)]),
}
each_library = pytest.mark.parametrize("name", PRODUCTS)


def multiply(name, tolerance=2e-5):
    """Check a product against the CPU's, and return its graph."""
    function, arrays = PRODUCTS[name]
    graph, inputs = Function(function), list(map(cuda, arrays))
    assert_close([graph(*inputs) for _ in range(3)], [function(*map(flow.tensor, arrays))] * 3, tolerance)
    return graph


@emulated
def test_samples_that_share_a_matrix_are_one_product_with_no_copy(libraries, monkeypatch):
    problems, routines = [], cublas.Cublas.routines
    monkeypatch.setattr(cublas.Cublas, "routines", lambda self, x: problems.append(x) or routines(self, x))
    arrays = [normal(2, 3, 4, 12), normal(10, 12)]
    graph = Function(nn.functional.linear)
    assert_close([graph(*map(cuda, arrays))], [arrays[0] @ arrays[1].T], 2e-5)
    (code,) = plans_of(graph)[0].codes
    assert "Runs as cuBLAS" in code.source and problems[0].layouts[0].shape == (1, 24, 12)


@emulated
@each_library
def test_the_faster_of_library_and_generated_kernel_is_used(name, libraries, monkeypatch, tmp_path):
    assert f"// Runs as {name}" in sources(multiply(name))
    backend.judge_of.cache_clear()
    monkeypatch.setenv("FLOW_CACHE", str(tmp_path / "other"))
    monkeypatch.setitem(libraries.seconds, name, 1.0)
    assert "Runs as" not in (text := sources(multiply(name))) and "1000000.0 us" in text


@emulated
@each_library
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("wrong", "is off by"), ("idle", "is off by nan"), ("refuses", "Error: "), ("uncapturable", "Error: ")],
)
def test_a_library_that_fails_loses_and_the_reason_shows(name, fault, reason, libraries, monkeypatch, capsys):
    monkeypatch.setitem(libraries.faults, name, fault)
    text = sources(multiply(name))
    assert "Runs as" not in text and " is not used: " in text and reason in text
    assert not list(store.cache_folder().glob("*.timings"))


@emulated
@each_library
def test_a_missing_library_warns_once(name, libraries, monkeypatch):
    monkeypatch.setitem(libraries.faults, name, "absent")
    with pytest.warns(UserWarning, match=rf'{name} cannot be used.*pip install "\.\[cuda13\]"'):
        multiply(name)
    assert f"{name} is not used" in sources(multiply(name))


@emulated
@each_library
def test_a_choice_is_stored_and_a_damaged_file_is_replaced(name, libraries):
    def trials_in_a_new_process():
        backend.judge_of.cache_clear()
        libraries.counts.clear()
        assert f"Runs as {name}" in sources(multiply(name))
        return libraries.counts["capture"] - 1

    assert [trials_in_a_new_process() for _ in range(2)] == [2, 0]
    (path,) = store.cache_folder().glob("*.timings")
    for damage in (lambda: path.write_text("{"), lambda: store.write(path.name, b'{"generated": 1, "gone": 0}')):
        damage()
        assert [trials_in_a_new_process() for _ in range(2)] == [2, 0]


@emulated
@pytest.mark.parametrize(("workspace", "stored"), [(0, True), (1 << 50, False)])
def test_a_choice_is_stored_though_a_rival_failed_unless_for_lack_of_memory(workspace, stored, libraries, monkeypatch):
    idle, routines = trials.Routine("idle", workspace, lambda *arguments: None), trials._distinct
    monkeypatch.setattr(trials, "_distinct", lambda *arguments: iter([idle, *routines(*arguments)]))
    assert "Runs as cuBLAS" in (text := sources(multiply("cuBLAS"))) and "idle is not used" in text
    assert any(store.cache_folder().glob("*.timings")) == stored


@emulated
@each_library
def test_tf32_follows_its_switch_without_a_new_trace(name, libraries, monkeypatch):
    graph, inputs = multiply(name), list(map(cuda, PRODUCTS[name][1]))
    exact = graph(*inputs)
    assert not libraries.counts["tf32"]
    monkeypatch.setattr(flow.backends.cudnn if name == "cuDNN" else flow.backends.cuda.matmul, "allow_tf32", True)
    assert 1e-5 < (graph(*inputs) - exact).abs().max().item() < 2e-2


@emulated
def test_deterministic_mode_neither_times_nor_takes_atomics(libraries, monkeypatch):
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", True)
    assert "Runs as cuDNN atomic" in sources(multiply("cuDNN", 1e-2))
    monkeypatch.setattr(flow.backends.cudnn, "deterministic", True)
    monkeypatch.setitem(libraries.seconds, "cuDNN", 1.0)
    assert "Runs as cuDNN tensor" in sources(multiply("cuDNN", 1e-2))
    monkeypatch.setattr(flow.backends.cudnn, "enabled", False)
    assert "cuDNN" not in sources(multiply("cuDNN"))


# Devices, threads and processes


def test_mixed_devices_are_refused_or_moved(gpu):
    here, there = flow.ones(2), flow.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="cpu and cuda:0"):
        here + there
    total, back = Function(lambda a, b: (a.to(b.device) + b, (b * 3).cpu()))(here, there)
    assert (total.device.type, total.tolist(), back.device.type, back.tolist()) == ("cuda", [2, 2], "cpu", [3, 3])
    assert flow.default_device() is there.device


@emulated
def test_threads_train_on_several_gpus_at_once(libraries):
    model = nn.Linear(3, 2)

    def train(device):
        step = Train(copy.deepcopy(model).to(device))
        losses = [step(X, Y) for _ in range(6)]
        assert {loss.device for loss in losses} == {flow.device(device)}
        return [loss.to("cuda:0") for loss in losses]

    expected = train("cpu")
    with ThreadPoolExecutor(4) as threads:
        for losses in threads.map(train, ["cuda:0", "cuda:1"] * 2):
            assert_close(losses, expected)
    with pytest.raises(RuntimeError, match="cuda:2 cannot be used: the last GPU here is cuda:1"):
        flow.ones(1, device="cuda:2")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_told_not_to_use_cuda(gpu):
    there = cuda(X)

    def child():
        for use in (there.numpy, there.relu, lambda: cuda(X)):
            with pytest.raises(RuntimeError, match="forked"):
                use()
        os._exit(int(flow.ones(3).sum().item()))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 3 and there.tolist() == X.tolist()


def test_a_large_upload_goes_in_pieces(gpu, monkeypatch):
    monkeypatch.setattr(driver, "UPLOAD_BYTES", 1000)
    values = normal(300, 101).T
    assert_close([cuda(values)], [values], 0)


@pytest.mark.parametrize("size", [5, 20_000])
def test_filling_with_a_number(size, gpu):
    filled = flow.full((3, size), 7, dtype=flow.int16, device="cuda")
    filled[1:, ::2] = -1
    expected = np.full((3, size), 7, np.int16)
    expected[1:, ::2] = -1
    assert_close([filled], [expected])
