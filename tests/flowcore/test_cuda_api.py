"""`flow.cuda`, its uploader, and `python -m flowcore`."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowcore as flow
from flowcore import __main__ as report
from flowcore import nn
from flowcore.backends.cuda.driver import Driver
from flowcore.runtime import feeder
from flowdata import DataLoader, TensorDataset
from tests.flowcore.support import Function, assert_close
from tests.flowcore.test_cuda import emulated, libraries, normal, twins  # noqa: F401


def test_a_script_runs_without_a_gpu(capsys):
    assert not flow.cuda.is_available() and flow.cuda.device_count() == 0
    assert not flow.backends.mps.is_available()
    flow.cuda.empty_cache()
    draws = [(flow.cuda.manual_seed_all(3), flow.rand(2).tolist()) for _ in range(2)]
    assert draws[0] == draws[1]
    array = np.ones(3)
    assert np.shares_memory(flow.cuda.Uploader(flow.default_device())(array).numpy(), array)
    with pytest.raises(ValueError, match="expected a GPU"):
        flow.cuda.get_device_name("cpu")
    assert report.main() == 0
    assert "ok      matrix product" in (text := capsys.readouterr().out) and "no NVIDIA driver" in text


@emulated
def test_a_thread_chooses_its_gpu(gpu):
    def choose():
        flow.cuda.set_device(1)
        with pytest.raises(RuntimeError, match="the last GPU here is cuda:1"):
            flow.cuda.set_device("cuda:5")
        return flow.cuda.current_device(), (flow.ones(2).cuda() * 2).device, flow.cuda.Uploader().device

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(choose).result() == (1, flow.device("cuda:1"), flow.device("cuda:1"))
    assert (flow.cuda.current_device(), flow.cuda.device_count(), flow.cuda.get_device_name()) == (0, 2, "Emulated GPU")


@emulated
def test_the_random_counter_stays_on_the_gpu_and_follows_the_host(gpu, monkeypatch):
    def draws(device):
        one, two = (Function(lambda n=n: sum(flow.rand(5, device=device) for _ in range(n))) for n in (1, 2))
        labelled, bad = (
            Function(lambda y: flow.rand(2, device=device)[y]),
            flow.tensor([7], device=device),
        )
        for disturb in (lambda: flow.manual_seed(3), lambda: flow.rand(2), lambda: flow.manual_seed(3), lambda: 0):
            disturb()
            yield from (graph() for graph in (one, two) * 3)
        with pytest.raises(IndexError):
            labelled(bad).tolist()
        yield one()

    found, uploads, upload = draws("cuda"), [], Driver.upload
    monkeypatch.setattr(Driver, "upload", lambda *given: (uploads.append(given), upload(*given)))
    results = list(itertools.islice(found, 24))
    assert sum(array.shape == () for _, _, array in uploads) == 3
    assert_close([*results, *found], list(draws("cpu")), 0)


def test_memory_figures_follow_tensors(gpu):
    flow.cuda.empty_cache()
    flow.cuda.reset_peak_memory_stats()
    used, tensor = flow.cuda.memory_allocated(), flow.as_tensor(np.ones(2**23, np.uint8), device="cuda")
    assert flow.cuda.memory_allocated() - used == pytest.approx(2**23, rel=0.1)
    del tensor
    assert flow.cuda.memory_allocated() <= used <= flow.cuda.max_memory_allocated() - 2**22
    assert flow.cuda.memory_reserved() > flow.cuda.memory_allocated() + 2**22
    free, total = flow.cuda.mem_get_info()
    assert 0 < free <= total


@pytest.mark.parametrize("hasty", [False, True])
def test_uploads_neither_overtake_nor_trail_the_steps(hasty, gpu, monkeypatch):
    """The emulator's copies run either as early or as late as their events allow."""
    monkeypatch.setattr(gpu, "hasty", hasty, raising=False)
    upload, graph, host = flow.cuda.Uploader(), Function(lambda x: x.sum()), np.zeros(100, np.float32)
    totals = []
    for number in range(12):
        host[:] = number
        totals.append(graph(upload(host)))
    assert [total.item() for total in totals] == [100 * number for number in range(12)]


@emulated
def test_an_upload_does_not_wait_for_the_step_before_it(gpu, monkeypatch):
    upload, graph = flow.cuda.Uploader(), Function(lambda x: x.sum())
    for _ in range(4):
        graph(upload(normal(100)))
    before = gpu.defaults[0].end[1]
    graph(upload(normal(100)))
    monkeypatch.setattr(gpu, "hasty", True)
    upload(normal(100))
    assert gpu.defaults[0].done <= before


def test_an_uploader_keeps_a_bounded_reserve(gpu):
    upload = flow.cuda.Uploader()
    for size in np.arange(60) // 2:
        assert upload(np.arange(size)[::-1]).tolist() == list(range(size))[::-1]
    assert len(upload._feeder._reserved) == feeder.MAX_SHAPES
    assert pickle.loads(pickle.dumps(upload))(flow.ones(())).device is upload.device


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_start_after_cuda_and_feed_a_graph(gpu):
    on_gpu, on_cpu = twins(nn.Linear(3, 2))
    dataset = TensorDataset(normal(22, 3), np.arange(22) % 2)
    losses = [on_gpu(*batch) for batch in DataLoader(dataset, 4, num_workers=2, to=flow.cuda.Uploader())]
    assert_close(losses, [on_cpu(*batch) for batch in DataLoader(dataset, 4)])


def test_a_dataset_on_the_gpu_is_gathered_there(gpu, monkeypatch):
    arrays = normal(22, 3, 2), np.arange(22)
    dataset, downloads = TensorDataset(*[flow.tensor(array, device="cuda") for array in arrays]), []
    with monkeypatch.context() as patch:
        patch.setattr(Driver, "download", lambda *arguments: downloads.append(arguments))
        found = [tensor for batch in DataLoader(dataset, 8, shuffle=True, seed=1) for tensor in batch]
    assert not downloads and {tensor.device.type for tensor in found} == {"cuda"}
    expected = DataLoader(TensorDataset(*arrays), 8, shuffle=True, seed=1)
    assert_close(found, [array for batch in expected for array in batch])


def test_joined_and_plain_datasets_on_the_gpu_give_batches_there(gpu):
    rows = flow.tensor(normal(6, 3), device="cuda")
    for dataset in (TensorDataset(rows[:2]) + TensorDataset(rows[2:]), [(row,) for row in rows]):
        ((batch,),) = DataLoader(dataset, 6)
        assert batch.is_cuda
        assert batch.tolist() == rows.tolist()


@emulated
def test_the_self_test_says_why_a_library_is_not_used(libraries, monkeypatch, capsys):  # noqa: F811
    product = next(test for test in report.gpu_tests() if test[0] == "matrix product")
    monkeypatch.setattr(report, "gpu_tests", lambda: [product, ("broken", "float32", lambda device: 1 / 0)])
    monkeypatch.setattr(report, "judge_of", flow.backends.cuda.backend.judge_of)
    monkeypatch.setattr(libraries, "faults", {"cuBLAS": "wrong", "cuDNN": "absent"})
    assert report.main() == 1
    text = capsys.readouterr().out
    for line in ["cuda:1: Emulated GPU", "FAILED  cuDNN", "ok      matrix product", "inner: cuBLAS is not used: Arith"]:
        assert line in text
    assert "FAILED  broken" in text and flow.backends.cudnn.benchmark
