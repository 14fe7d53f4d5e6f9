"""The kernel cache and the thread pool."""

import copy
import gc
import os
import re
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowcore as flow
from flowcore import backends
from flowcore.backends import store
from flowcore.backends.cpu import backend, launch, objects
from flowcore.backends.cpu.target import host
from flowcore.runtime import array, executable
from flowvision.models import LeNet
from tests.flowcore.case import Case
from tests.flowcore.cases import values_and_gradients
from tests.flowcore.layer_cases import conv
from tests.flowcore.support import Function, Train, assert_close, fashion_batches, plans_of
from tests.guarded import guarded_copy, guarded_memory


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs a graph that nothing keeps loaded, and says how many kernels LLVM had to compile for it."""
    Function(flow.relu)(flow.ones(1))  # Loads the thread pool's own code.
    calls, original = [], objects.compile_one
    monkeypatch.setattr(objects, "compile_one", lambda *arguments: calls.append(1) or original(*arguments))
    monkeypatch.setenv("FLOW_CACHE", str(tmp_path / "kernels é"))

    def run():
        calls.clear()
        gc.collect()
        assert Function(lambda x: x * 1234)(flow.ones(2)).tolist() == [1234, 1234]
        return len(calls)

    return run


def test_kernels_come_from_the_disk_the_second_time(compiles):
    assert [compiles(), compiles()] == [1, 0]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"!" + data[100:]]
)
def test_a_damaged_cache_costs_one_recompile(compiles, damage):
    compiles()
    (path,) = store.cache_folder().glob("*.o")
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_a_known_program_skips_the_compiler_unless_its_plan_is_damaged_or_the_compiler_has_changed(
    compiles, monkeypatch
):
    plans, original = [], executable.compile_plan
    monkeypatch.setattr(executable, "compile_plan", lambda *arguments: plans.append(1) or original(*arguments))
    assert [compiles(), compiles(), len(plans)] == [1, 0, 1]
    (path,) = store.cache_folder().glob("*.plan")
    path.write_bytes(path.read_bytes()[:-1])
    assert [compiles(), compiles(), len(plans)] == [0, 0, 2]
    monkeypatch.setattr(backend, "_compiler_version", lambda: "newer")
    assert [compiles(), len(plans)] == [0, 3]


def test_a_cache_that_cannot_be_written_costs_only_compiles(compiles):
    store.cache_folder().write_text("a file is in the way")
    assert [compiles(), compiles()] == [1, 1]


@pytest.mark.parametrize("helper", ["works", "is missing", "fails", "hangs"])
def test_helper_processes_compile_the_same_code_and_are_never_needed(helper, monkeypatch, tmp_path):
    sources = [f"define i64 @f() {{ ret i64 {number} }}" for number in range(5)]
    compile, target, asked, answered = objects.compile_one, host(), objects._ask, threading.Event()
    expected = {source: compile(source, target.cpu, target.features) for source in sources}
    monkeypatch.setattr(objects, "SHARE", 1)
    if helper == "works":
        monkeypatch.setattr(objects, "_ask", lambda *arguments: (asked(*arguments), answered.set())[0])
        monkeypatch.setattr(objects, "compile_one", lambda *arguments: answered.wait(30) and compile(*arguments))
    else:
        monkeypatch.setattr(sys, "executable", str(program := tmp_path / "python"))
        if helper != "is missing":
            program.write_text("#!/bin/sh\necho nonsense" if helper == "fails" else "#!/bin/sh\nexec sleep 600")
            program.chmod(0o700)
    assert objects.compile_all(sources, target.cpu, target.features, 3) == expected


def test_results_do_not_depend_on_the_thread_count(request):
    request.addfinalizer(lambda count=flow.get_num_threads(): flow.set_num_threads(count))  # noqa: B008
    model, batches, results = LeNet(), fashion_batches(256, 128), set()
    for count in (1, 2, 5):
        flow.set_num_threads(count)
        step = Train(copy.deepcopy(model))
        for batch in batches * 5:
            step(*batch)
        results.add(b"".join(parameter.numpy().tobytes() for parameter in step.model.parameters()))
    assert len(results) == 1
    codes = plans_of(step)[0].codes
    assert any(code.tasks > 5 and "fmuladd.v" in code.source and "fmuladd.v1f" not in code.source for code in codes)


def test_graphs_run_from_several_threads():
    graph = Function(lambda x: (x @ x).sum(0))

    def run(number):
        return graph(np.full((200, 200), number, np.float32)).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(12))) == [[200 * 200 * n * n] * 200 for n in range(12)]


def test_a_thread_that_outlives_the_main_one_can_still_compile_and_decode(tmp_path):
    script = """
        import threading, flowcore as flow
        from flowcore.backends.cpu import objects
        from flowvision.datasets.threads import Threads
        objects.SHARE = 1

        def work():
            threading.main_thread().join()
            print((flow.ones(9, 9) @ flow.ones(9, 9)).sum().item(), Threads().map(abs, [-1, -2]))

        threading.Thread(target=work).start()
    """
    command, variables = [sys.executable, "-c", textwrap.dedent(script)], os.environ | {"FLOW_CACHE": str(tmp_path)}
    assert subprocess.check_output(command, timeout=60, env=variables, text=True) == "729.0 [1, 2]\n"


def test_workers_sleep_when_idle_survive_a_fork_and_let_the_process_exit():
    script = """
        import os, sys, time, flowcore as flow
        flow.set_num_threads(3)
        x = flow.ones(300, 300)
        assert (x @ x)[0, 0] == 300
        assert "ml_dtypes" not in sys.modules  # It takes longer to import than a warm start does.
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.1
        x @ x
        if not os.fork():
            os._exit(int((x @ x)[7, 7] != 300))
        assert os.wait()[1] == 0
        x @ x
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)], timeout=60).returncode == 0


@pytest.mark.parametrize(
    ("images", "filters", "taps", "padding", "points"),
    [
        ((3, 64, 14, 13), 72, 3, 1, 36),
        ((1, 67, 23, 30), 61, 3, 0, 36),
        ((70, 96, 2, 2), 96, 3, 1, 16),
        ((40, 96, 5, 8), 96, 3, 1, 36),
        ((3, 77, 14, 13), 80, 5, 2, 36),
        ((2, 80, 15, 24), 93, 5, 1, 36),
    ],
)
def test_winograd_serves_all_three_passes_and_rounds_little(images, filters, taps, padding, points, monkeypatch):
    monkeypatch.setattr(launch, "host_memory", guarded_memory)
    monkeypatch.setattr(array, "host_memory", guarded_memory)
    monkeypatch.setattr(launch._shared, "arena", guarded_memory(0))
    case = conv(images, (filters, images[1], taps, taps), padding=padding)
    graph = Function(lambda *inputs: values_and_gradients(flow, case, inputs))
    exact = [x.float() for x in graph(*case.arrays(np.float64))]
    for at_start in (False, True):
        assert_close(graph(*[guarded_copy(x, at_start) for x in case.arrays()]), exact, 5e-6)
    kernels = [code.kernel for code in plans_of(graph)[0].codes]
    assert [kernel.axes[0].size for kernel in kernels if kernel.is_contraction] == [points] * 3


@pytest.mark.parametrize("portable", [False, True], ids=["as this processor does", "in pairs on any processor"])
@pytest.mark.parametrize(
    ("case", "paired"),
    [
        (Case(lambda m, F, x, w: F.linear(x, w), [(38, 70), (50, 70)]), 3),
        (Case(lambda m, F, x, w: F.linear(x, w), [(37, 71), (50, 71)]), 1),
        (conv((4, 64, 7, 5), (96, 64, 1, 1)), 3),
        (conv((2, 34, 9, 8), (36, 34, 5, 3), padding=2, stride=2), 3),
        (conv((3, 64, 14, 13), (72, 64, 3, 3), padding=1), 0),
    ],
)
def test_bfloat16_products_are_exact_but_for_the_last_rounding(case, paired, portable, monkeypatch):
    cpu = backends.cpu_backend()
    if portable:
        monkeypatch.setattr(cpu, "target", cpu.target._replace(vector_bytes=32, multiplies_pairs=True))
    graph = Function(lambda *inputs: values_and_gradients(flow, case, inputs))
    halves = [flow.tensor(x).to(flow.bfloat16) for x in case.arrays()]
    assert_close([x.float() for x in graph(*halves)], [x.float() for x in graph(*[x.double() for x in halves])], 2**-7)
    factors = [code.kernel.factors for code in plans_of(graph)[1].codes]
    count = sum(each[0].buffer.dtype == flow.int32 for each in factors if each)
    assert count == paired * cpu.target.multiplies_pairs


def test_a_block_that_is_cut_short_is_read_whole_beside_padding():
    def lanes_read_singly(batch):
        graph = Function(lambda x, w: flow.nn.functional.conv2d(x, w, padding=2).amax())
        graph(flow.ones(batch, 6, 9, 9), flow.ones(5, 6, 5, 5))
        (code,) = [code for code in plans_of(graph)[0].codes if code.kernel.is_contraction]
        return len(re.findall(r"insertelement .* float .*, i32 1\b", code.source))

    assert lanes_read_singly(63) == lanes_read_singly(64) == 0
