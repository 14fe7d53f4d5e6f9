"""A plugin for pytest that runs any test's plans on CUDA: `python -m pytest -p tests.emulator.relay FILE`.

Tensors stay on the host, where tests expect them. But each plan that the CPU would run is compiled for the GPU, and
replayed there on copies of its arguments. The GPU is the emulated one, unless FLOW_TEST_GPU is set.
"""

import ctypes
from functools import cached_property, partial

import numpy as np
import pytest

from flowcore import backends
from flowcore.backends.cpu.backend import CpuBackend
from flowcore.backends.cuda import cublas, cudnn
from flowcore.backends.cuda.backend import CudaBackend
from flowcore.compiler.plan import compile_plan
from tests.emulator import libraries


class Relay:
    def __init__(self, driver, program, for_cpu):
        backend = CudaBackend(driver, replayed=True)
        self.driver, self.for_cpu = driver, for_cpu
        self.loaded = backend.load(compile_plan(program, backend))
        self.memory = {slot: driver.allocate(span.nbytes) for slot, span in self.loaded.spans.items()}

    def __call__(self, addresses):
        here, there = {}, [0] * len(addresses)
        for slot, (start, nbytes) in self.loaded.spans.items():
            here[slot] = np.frombuffer((ctypes.c_char * nbytes).from_address(addresses[slot] + start), np.uint8)
            there[slot] = self.memory[slot][1] - start
        with self.driver:
            for slot in self.loaded.arguments:
                self.driver.upload(self.memory[slot][1], here[slot])
            self.loaded(there)
            for slot in self.loaded.written:
                self.driver.download(here[slot], self.memory[slot][1])

    @cached_property
    def profile(self):
        """A profile lists the CPU's kernels."""
        return self.for_cpu().profile


def relay(patch, driver):
    """From here on, new plans for the CPU run on the driver's GPU, in true float32 and repeatably."""
    launcher = CpuBackend.launcher
    patch.setattr(CpuBackend, "launcher", lambda *given: Relay(driver, given[1], partial(launcher, *given)))
    patch.setattr(backends.cudnn, "allow_tf32", False)
    patch.setattr(backends.cudnn, "deterministic", True)


@pytest.fixture(scope="session", autouse=True)
def _relayed(request, _isolated):
    from tests.conftest import REAL_GPU

    with pytest.MonkeyPatch.context() as patch:
        if REAL_GPU:
            driver = backends.cuda_driver(0)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")  # For the programs that tests start.
        else:
            machine, drivers = request.getfixturevalue("_emulator")
            driver = drivers(0)
            patch.setattr(cublas, "load", partial(libraries.cublas, machine))
            patch.setattr(cudnn, "load", partial(libraries.cudnn, machine))
        relay(patch, driver)
        yield


def pytest_collection_modifyitems(items):
    """Leave out the tests that choose a device themselves, or a kind of processor, or expect the CPU's name."""
    chosen = {"gpu", "device", "target"}
    items[:] = [item for item in items if chosen.isdisjoint(item.fixturenames) and "missing_kernel" not in item.name]
