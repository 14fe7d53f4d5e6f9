"""`python -m flowcore` lists the devices and libraries that it finds, and tests each against the CPU."""

import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import llvmlite
import numpy as np

import flowcore as flow
from flowcore import backends, dtypes, nn, optim
from flowcore.backends.cuda import install, switches
from flowcore.backends.cuda.trials import LIBRARIES, TOLERANCES, judge_of
from flowcore.devices import CPU, Device
from flowcore.dtypes import Shape
from flowcore.tensors.tensor import Tensor

Test = Callable[[Device], list[Any]]
"""Computes some tensors or arrays on a device."""


class Row(NamedTuple):
    name: str
    passed: bool
    remarks: list[str]

    def __str__(self) -> str:
        return "\n".join(
            [f"  {'ok' if self.passed else 'FAILED':<8}{self.name}", *[" " * 12 + x for x in self.remarks]]
        )


def both_passes(function: Callable[..., Tensor], shapes: list[Shape], precision: str, device: Device) -> list[Any]:
    dtype, random = getattr(dtypes, precision.replace("tf32", "float32")), np.random.default_rng(0)
    inputs = [flow.tensor(random.uniform(-1, 1, shape), flow.float32).to(device, dtype) for shape in shapes]

    class Passes(nn.Graph):
        def build(self, *inputs: Tensor) -> list[Any]:
            output = function(*[x.requires_grad_() for x in inputs])
            output.backward(flow.arange(output.numel(), device=device).view(output.shape) % 7 - 3)
            return [output, *[x.grad for x in inputs]]

    graph = Passes()
    return [result for _ in range(3) for result in graph(*inputs)]  # The later calls are replays.


def training(device: Device) -> list[Any]:
    """Batches come through an uploader, and other arrays are made and overwritten between the steps."""
    flow.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.GELU(), nn.AvgPool2d(4), nn.Flatten(), nn.Dropout()
    model = nn.Sequential(*layers, nn.Linear(32 * 3 * 3, 10)).to(device)

    class Step(nn.Graph):
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            self.add_optimizer(optim.SGD(model.parameters(), lr=0.01, momentum=0.9))

        def build(self, images: Tensor, labels: Tensor) -> Tensor:
            loss = nn.functional.cross_entropy(self.model(images), labels)
            loss.backward()
            return loss

    step, upload, random, results = Step(), flow.cuda.Uploader(device), np.random.default_rng(0), []
    for number in range(6):
        results.append(step(upload(random.random((8, 3, 14, 14), np.float32)), upload(random.integers(10, size=8))))
        results.append(flow.full((1000 << number,), number + 1.0, device=device))
    return [*results, *[parameter for parameter in model.parameters() if parameter.ndim > 1]]


def gpu_tests() -> Iterator[tuple[str, str, Test]]:
    """Each test's name, precision and function. The products are large enough to be offered to a library."""
    convolutions: dict[str, tuple[list[Shape], int]] = {
        "32 channels": ([(2, 32, 9, 7), (40, 32, 3, 3)], 1),
        "3 channels, stride 2": ([(3, 3, 21, 19), (32, 3, 7, 7)], 2),
        "1 channel": ([(3, 1, 25, 28), (32, 1, 5, 5)], 1),
    }
    yield "softmax", "float32", partial(both_passes, lambda x: x.softmax(1), [(300, 1000)], "float32")
    for precision in ("float32", "tf32", "float16", "bfloat16"):
        shapes: list[Shape] = [(72, 136), (136, 120)]
        yield "matrix product", precision, partial(both_passes, Tensor.matmul, shapes, precision)
        for name, (shapes, stride) in convolutions.items():
            convolve = partial(nn.functional.conv2d, stride=stride, padding=1)
            yield f"convolution of {name}", precision, partial(both_passes, convolve, shapes, precision)
    yield "training step, with replay and uploads", "float32", training


def compare(name: str, found: Callable[[], list[Any]], expected: Callable[[], list[Any]], tolerance: float) -> Row:
    def values(tensor: Any) -> Any:
        return np.asarray(tensor).astype(np.float64)

    try:
        pairs = zip(map(values, found()), map(values, expected()), strict=True)
        error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
    except Exception as failure:
        return Row(name, False, f"{type(failure).__name__}: {failure}".splitlines())
    return Row(f"{name} (error {error:.0e})", bool(error <= tolerance), [])


def check_cpu() -> Row:
    a, b = np.random.default_rng(0).random((2, 40, 40), np.float32)
    return compare("matrix product", lambda: [flow.tensor(a) @ flow.tensor(b)], lambda: [a @ b], 1e-5)


def check_gpu(device: Device) -> Iterator[Row]:
    judge = judge_of(backends.cuda_driver(device.index))
    for name in LIBRARIES:
        with warnings.catch_warnings(action="ignore"):
            library = judge.library(name)
        yield Row(name, False, [library]) if isinstance(library, str) else Row(f"{name} {library.version}", True, [])
    before = switches.cudnn.benchmark, switches.cudnn.allow_tf32, switches.matmul.allow_tf32
    try:
        for name, precision, test in gpu_tests():
            # Untimed, a library is used wherever it works. The last test takes the usual way.
            switches.cudnn.benchmark, known = test is training, len(judge.verdicts)
            flow.cuda.set_tf32(precision == "tf32")
            row = compare(f"{name}, {precision}", partial(test, device), partial(test, CPU), 3 * TOLERANCES[precision])
            for problem, verdict in list(judge.verdicts.items())[known:]:
                if verdict.failures:
                    row.remarks.extend(f"{problem.op}: {line}" for line in verdict.describe())
            yield row
    finally:
        switches.cudnn.benchmark, switches.cudnn.allow_tf32, switches.matmul.allow_tf32 = before


def main() -> int:
    """Returns 1 if a test fails, or if there is an NVIDIA driver and CUDA cannot be used."""
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, llvmlite {llvmlite.__version__}")
    print(f"cpu: {backends.cpu_backend().target.cpu}, {flow.get_num_threads()} threads")
    print(row := check_cpu())
    passed, version = row.passed, install.driver_version()
    if not version:
        print("cuda: this machine has no NVIDIA driver")
        return int(not passed)
    try:
        drivers = [backends.cuda_driver(index) for index in range(backends.cuda_driver(0).count)]
    except RuntimeError as error:
        print(error)
        return 1
    print(f"cuda: driver {version // 1000}.{version % 1000 // 10}, {drivers[0].versions()}")
    for driver in drivers:
        (major, minor), gibibytes = driver.capability, driver.memory()[3] / 2**30
        print(f"cuda:{driver.index}: {driver.name}, capability {major}.{minor}, {gibibytes:.0f} GiB")
        # GPUs of one kind would only repeat each other's results.
        if driver.name not in [other.name for other in drivers[: driver.index]]:
            for row in check_gpu(Device("cuda", driver.index)):
                print(row, flush=True)
                passed &= row.passed
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
