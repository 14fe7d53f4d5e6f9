"""What only a real GPU can show, in parts that each end with one table: `make gpu PART=...`.

checks  the self-test of `python -m flowcore`, transforms on the GPU, and compute-sanitizer if that is on the path
suite   the tests that use a GPU
small   the MLP and LeNet beside PyTorch: a step, and an epoch
resnet  ResNet-50's step at batches of 1 to 16
cifar   the fast CIFAR-10 recipe: its step, and its accuracy if `FLOW_DATA` holds the dataset
"""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import gpu_jobs, networks
from benchmarks.measure import Contender, race
from benchmarks.networks import Workload

Row = tuple[str, str, str]
"""What was run, what came of it, and a verdict, which is in capitals if it is bad."""

SANITIZED = (
    "from flowcore.__main__ import both_passes, flow, training; gpu = flow.device('cuda'); training(gpu)[0].item(); "
    "both_passes(lambda x: x.softmax(1), [(300, 1000)], 'float16', gpu)[0].cpu()"
)


def run(name: str, command: list[str], seconds: int, wanted: str = r".+", **environment: str) -> Row:
    """Run a program. The row has the last match of `wanted` in what it printed."""
    start = time.perf_counter()
    try:
        done = subprocess.run(command, env=os.environ | environment, timeout=seconds, text=True, stdout=subprocess.PIPE)
    except subprocess.TimeoutExpired:
        return name, f"stopped after {seconds} s", "FAILED"
    print(done.stdout, flush=True)
    last = ["", *re.findall(wanted, done.stdout)][-1]
    return name, f"{last} ({time.perf_counter() - start:.0f} s)".strip(), "FAILED" if done.returncode else "ok"


def compare(name: str, ours: Contender, peers: Mapping[str, tuple[Contender, float]], steps: int = 1) -> Iterator[Row]:
    """Each peer comes with the ratio to reach. A job is so many `steps`."""
    try:
        results = race({"flowcore": ours, **{peer: contender for peer, (contender, _) in peers.items()}})
    except (EOFError, ConnectionError):
        yield name, "a contender's process ended: its error is above", "FAILED"
        return
    own = results["flowcore"].seconds
    for peer, (_, target) in peers.items():
        theirs = results[peer].seconds
        times = f"{own / steps * 1e3:.3f} ms against {theirs / steps * 1e3:.3f} ms: {theirs / own:.2f}x"
        yield f"{name}, {peer}", times, f"{'met' if theirs >= own * target else 'MISSED'} {target:g}x"


def checks() -> Iterator[Row]:
    yield run("python -m flowcore", [sys.executable, "-m", "flowcore"], 200, r"(?m)^cuda:0: .*")
    augment = [sys.executable, "-c", "from benchmarks.gpu_jobs import check_transforms; check_transforms('cuda')"]
    yield run("a dataset augmented on the GPU", augment, 60)
    for tool in ("memcheck", "racecheck"):
        if sanitizer := shutil.which("compute-sanitizer"):
            command = [sanitizer, "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", SANITIZED]
            yield run(tool, command, 100)
        else:
            yield tool, "compute-sanitizer is not on the path", "not run"


def suite() -> Iterator[Row]:
    # The other files may need packages that are not installed.
    signature = re.compile(r"def test\w+\([^)]*\b(gpu|device)\b")
    paths = [str(path) for path in Path("tests").glob("[fr]*/test_*.py") if signature.search(path.read_text())]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "benchmarks.gpu"]
    yield run("the suite", [*pytest, *sorted(paths)], 250, FLOW_TEST_GPU="1")
    yield run("kernels and models", [*pytest, "tests/emulator/prove_kernels.py"], 220, FLOW_TEST_GPU="1")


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
    """`torch.compile` takes minutes for each batch size, so it has only the largest."""
    for batch in (1, 2, 4, 8, 16):
        workload = Workload(partial(networks.model, "resnet50"), (batch, 3, 224, 224))
        torch = partial(gpu_jobs.torch_steps, workload, half=True)
        peers: dict[str, tuple[Contender, float]] = {"torch eager": (torch, 2)}
        if batch == 16:
            peers["torch.compile"] = partial(torch, compiled=True), 1
        yield from compare(f"batch {batch}", partial(gpu_jobs.graph_steps, workload, half=True), peers, gpu_jobs.STEPS)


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
    for name, arguments in {"flowcore": ["-m", "recipes.cifar_fast"], "torch": ["-c", twin]}.items():
        yield run(f"accuracy, {name}", [sys.executable, *arguments], 150, r"test acc [\d.]+")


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
    return int(any(verdict == "FAILED" for *_, verdict in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
