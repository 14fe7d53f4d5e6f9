import functools
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
from hypothesis import settings

import flowcore as flow
from flowcore import backends
from flowcore.backends.cuda import alarm, cublas, cudnn, install
from flowcore.backends.cuda.driver import Driver
from flowvision import datasets
from tests.emulator import cupy, libraries
from tests.emulator.machine import Machine
from tests.mirror import CIFAR_SIZES, resources, serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_driver_version = install.driver_version
REAL_GPU = bool(os.environ.get("FLOW_TEST_GPU"))


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test reads or fills the user's own kernel cache or datasets, or reaches a real mirror or GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOW_CACHE", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("FLOW_DATA", str(tmp_path_factory.mktemp("datasets")))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("FLOW_MIRROR", raising=False)
        for dataset in vars(datasets).values():
            if isinstance(dataset, type) and "mirrors" in vars(dataset):
                patch.setattr(dataset, "mirrors", [])
        if not REAL_GPU:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(install, "driver_version", lambda: 0)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    flow.manual_seed(0)


def need(present, what):
    """Skip where a tool is missing, except in CI, which installs them all."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def _emulator(tmp_path_factory):
    """The machine, and the function that gives flowcore's own driver for each of its GPUs."""
    need(shutil.which("g++") and os.uname().sysname == "Linux", "g++ on Linux")
    cupy.machine = Machine(tmp_path_factory.mktemp("emulator"))

    @functools.cache
    def driver(index):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "cupy", cupy.module)
            return Driver(index)

    return cupy.machine, driver


@pytest.fixture
def gpu(request, monkeypatch):
    """Makes the device "cuda" an emulated one, unless FLOW_TEST_GPU is set. Either computes without TF32."""
    monkeypatch.setattr(backends.cudnn, "allow_tf32", False)
    if REAL_GPU:
        seen, launch = SimpleNamespace(reverse=False, launched=[]), Driver.launch
        monkeypatch.setattr(Driver, "launch", lambda *x: (seen.launched.append(x[1].code), launch(*x)))
        monkeypatch.setattr(install, "driver_version", _driver_version)
        flow.cuda.is_available.cache_clear()
        yield seen
        flow.cuda.is_available.cache_clear()
        return
    machine, driver = request.getfixturevalue("_emulator")
    monkeypatch.setattr(backends, "cuda_driver", driver)
    monkeypatch.setattr(cublas, "load", lambda: libraries.cublas(machine))
    monkeypatch.setattr(cudnn, "load", lambda: libraries.cudnn(machine))
    monkeypatch.setattr(install, "driver_version", lambda: 13000)
    flow.cuda.is_available.cache_clear()
    machine.counts.clear()
    yield machine
    flow.cuda.is_available.cache_clear()
    machine.drain()
    for pool in machine.pools:
        pool.release()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """On both, a bad index is raised by the call that has it."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
        launch = alarm.Reports.launch
        monkeypatch.setattr(alarm.Reports, "launch", lambda self, *x: (launch(self, *x), self.alarm.check(False)))
    return flow.device(request.param)


@pytest.fixture
def mirror(monkeypatch):
    """Each dataset's only mirror is a loopback server, which has small files in place of the real ones."""
    with serving() as server:
        for dataset in datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST, datasets.CIFAR10, datasets.CIFAR100:
            monkeypatch.setattr(dataset, "mirrors", [f"{server.url}/good/"])
            monkeypatch.setattr(dataset, "resources", resources(dataset.resources))
        monkeypatch.setattr(datasets.CIFAR10, "_train_size", CIFAR_SIZES[True])
        monkeypatch.setattr(datasets.CIFAR10, "_test_size", CIFAR_SIZES[False])
        yield server
