"""What only a real GPU can show, in parts that each end with one table within eight minutes: `make gpu PART=...`.

checks  the self-test, probes of the libraries, compute-sanitizer if it is on the path, and cold compile times
suite   the tests that take a GPU, and the engine's other tests with their plans run on it
small   the MLP and LeNet beside PyTorch: a step, and an epoch
resnet  ResNet-50's step at batches of 1 to 16
cifar   the fast CIFAR-10 recipe: its step, and its accuracy if `FLOW_DATA` holds the dataset
"""

import json
import os
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import gpu_jobs, networks
from benchmarks.gpu_budget import SECONDS, Row, Stopped, run, timed
from benchmarks.measure import Contender
from benchmarks.networks import Workload

SANITIZED = (
    "from flowcore.__main__ import both_passes, flow, training; gpu = flow.device('cuda'); training(gpu)[0].item(); "
    "both_passes(lambda x: x.softmax(1), [(300, 1000)], 'float16', gpu)[0].cpu()"
)
# Each probe's row, module, function and seconds.
PROBES = [
    ("a dataset augmented on the GPU", "gpu_jobs", "check_transforms", 40),
    ("cuBLASLt with a bias, under capture", "gpu_probes", "cublaslt_with_bias", 30),
    ("registered shared memory", "gpu_probes", "registered_shared_memory", 20),
    ("deterministic and true float32 convolutions", "gpu_probes", "exact_convolutions", 40),
    ("cuDNN's plans for ResNet-50", "gpu_probes", "convolution_plans", 90),
]
RELAYED = [
    "flowvision/test_models",
    *[f"recipes/test_{name}" for name in ("recipes", "harness")],
    *[f"flowcore/test_{name}" for name in ("ops", "compiler", "graph_training", "graph", "layers", "optim")],
    *[f"flowcore/test_{name}" for name in ("modules", "tensor", "indexing", "random", "checkpoints", "eager_loop")],
]
"""The tests that hold on any device, the longest first."""


def compare(
    name: str, ours: Contender, peers: Mapping[str, tuple[Contender | Stopped, float]], steps: int = 1
) -> Iterator[Row]:
    """Each peer comes with the ratio to reach. A job is so many `steps`."""
    if isinstance(own := timed(ours, 90), Stopped):
        yield f"{name}, flowcore", *own
        return
    for peer, (contender, target) in peers.items():
        theirs = contender if isinstance(contender, Stopped) else timed(contender, 60)
        times = f"{own.median / steps * 1e3:.3f} ms against"
        if isinstance(theirs, Stopped):
            yield f"{name}, {peer}", f"{times} nothing: {theirs.why}", theirs.verdict
            continue
        ratio = theirs.median / own.median
        verdict = f"{'met' if ratio >= target else 'MISSED'} {target:g}x"
        yield f"{name}, {peer}", f"{times} {theirs.median / steps * 1e3:.3f} ms: {ratio:.2f}x", verdict


@contextmanager
def empty_caches() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        names = "FLOW_CACHE", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        yield {name: str(Path(folder, name)) for name in names}


def checks() -> Iterator[Row]:
    yield run("python -m flowcore", [sys.executable, "-m", "flowcore"], 120, r"(?m)^cuda:0: .*")
    with empty_caches() as caches:
        for name, module, function, seconds in PROBES:
            program = f"from benchmarks.{module} import {function}; {function}()"
            yield run(name, [sys.executable, "-c", program], seconds, **caches)
    for tool in ("memcheck", "racecheck"):
        if sanitizer := shutil.which("compute-sanitizer"):
            yield run(tool, [sanitizer, "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", SANITIZED], 60)
        else:
            yield tool, "compute-sanitizer is not on the path", "not run"
    torch = partial(gpu_jobs.torch_steps, gpu_jobs.RESNET50[16], half=True)
    contenders = {
        "flowcore": partial(gpu_jobs.graph_steps, gpu_jobs.RESNET50[16], half=True),
        "torch eager": torch,
        "torch under a CUDA graph": partial(torch, captured=True),
        "torch.compile": partial(torch, compiled=True),
    }
    for who, contender in contenders.items():
        with empty_caches() as caches:
            name, timing = f"ResNet-50 at batch 16, {who}", timed(contender, 200, **caches)
        if isinstance(timing, Stopped):
            yield name, *timing
        else:
            yield (
                name,
                f"{timing.first:.0f} s to start cold, {timing.median / gpu_jobs.STEPS * 1e3:.3f} ms a step",
                "ok",
            )


def suite() -> Iterator[Row]:
    """Compiling takes most of the time, so the files run side by side."""
    # The other files may need packages that are not installed.
    signature = re.compile(r"def test\w+\([^)]*\b(gpu|device|xp)\b")
    paths = [str(path) for path in Path("tests").glob("[fr]*/test_*.py") if signature.search(path.read_text())]
    proof = "tests/emulator/prove_kernels.py"
    jobs = {f"kernels: {words}": [proof, "-k", words] for words in ("training", "eager", "not training and not eager")}
    jobs["the tests that take a GPU"] = ["-p", "benchmarks.gpu", *sorted(paths)]
    jobs |= {name: ["-p", "tests.emulator.relay", f"tests/{name}.py"] for name in RELAYED}

    def test(name: str) -> Row:
        return run(name, [sys.executable, "-m", "pytest", "-q", *jobs[name]], SECONDS, FLOW_TEST_GPU="1")

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        yield from threads.map(test, jobs)


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """This module is also a plugin for pytest, which keeps only the tests that take a GPU."""

    def takes_a_gpu(item: Any) -> bool:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return "gpu" in item.fixturenames or parameters.get("device") == "cuda"

    items[:] = filter(takes_a_gpu, items)


def small() -> Iterator[Row]:
    for name, workload in {"MLP": networks.MLP, "LeNet": networks.LENET}.items():
        captured = {"torch under a CUDA graph": (partial(gpu_jobs.torch_steps, workload, captured=True), 1.0)}
        yield from compare(f"{name} step", partial(gpu_jobs.graph_steps, workload), captured, gpu_jobs.STEPS)
        scripts = {f"torch, {n} workers": (partial(gpu_jobs.torch_epoch, workload, n), 20.0) for n in (0, 4)}
        yield from compare(f"{name} epoch", partial(gpu_jobs.graph_epoch, workload), scripts)


def resnet() -> Iterator[Row]:
    """`torch.compile` takes minutes for each batch size, so all five first fill its cache side by side."""
    eager = {size: partial(gpu_jobs.torch_steps, workload, half=True) for size, workload in gpu_jobs.RESNET50.items()}
    compiled = {size: partial(contender, compiled=True) for size, contender in eager.items()}
    with ThreadPoolExecutor(len(compiled)) as threads:
        warmed = dict(zip(compiled, threads.map(partial(timed, seconds=170), compiled.values()), strict=True))
    for size, workload in gpu_jobs.RESNET50.items():
        rival = warmed[size] if isinstance(warmed[size], Stopped) else compiled[size]
        peers = {"torch eager": (eager[size], 2.0), "torch.compile": (rival, 1.0)}
        yield from compare(f"batch {size}", partial(gpu_jobs.graph_steps, workload, half=True), peers, gpu_jobs.STEPS)


def cifar() -> Iterator[Row]:
    from flowvision import datasets

    workload = Workload(gpu_jobs.airbench, (1024, 3, 32, 32))
    peers = {"torch eager": (partial(gpu_jobs.torch_steps, workload, half=True), 2.0)}
    yield from compare("step", partial(gpu_jobs.graph_steps, workload, half=True), peers, gpu_jobs.STEPS)
    try:
        datasets.CIFAR10()
    except datasets.DatasetError:
        yield "accuracy", "FLOW_DATA does not hold CIFAR-10", "not run"
        return
    twin = "import torch; torch.set_default_device('cuda'); from benchmarks.cifar_fast import main; main()"
    with tempfile.TemporaryDirectory() as out:
        for name, arguments in {"flowcore": ["-m", "recipes.cifar_fast", "--out", out], "torch": ["-c", twin]}.items():
            yield run(f"accuracy, {name}", [sys.executable, *arguments], 150, r"test acc [\d.]+")
        if (metrics := Path(out, "metrics.jsonl")).exists() and (lines := metrics.read_text().splitlines()):
            yield time_to_accuracy(list(map(json.loads, lines)))


def time_to_accuracy(epochs: list[dict[str, float]]) -> Row:
    """Every epoch counts as the median one, which leaves compiling out and keeps each epoch's evaluation in."""
    accuracy, seconds = epochs[-1]["test_accuracy"], len(epochs) * statistics.median(e["seconds"] for e in epochs)
    verdict = "met" if accuracy >= 0.94 and seconds <= 2 else "MISSED"
    return "time to accuracy", f"{accuracy:.2%} in {seconds:.2f} s", f"{verdict} 94% in 2 s"


PARTS: dict[str, Callable[[], Iterator[Row]]] = {part.__name__: part for part in (checks, suite, small, resnet, cifar)}


def main(arguments: list[str]) -> int:
    from flowcore.backends.cuda.install import driver_version

    if len(arguments) != 1 or arguments[0] not in PARTS:
        sys.exit(__doc__)
    if not driver_version():
        sys.exit("this machine has no NVIDIA driver. Without a GPU, run: make test-cuda-emulated")
    rows: list[Row] = []
    try:
        rows.extend(PARTS[arguments[0]]())
    finally:  # What was measured before a failure is still worth having.
        print(f"\n| {arguments[0]} | result | verdict |\n| --- | --- | --- |")
        print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return int(any(verdict in ("FAILED", "OUT OF TIME") for *_, verdict in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
