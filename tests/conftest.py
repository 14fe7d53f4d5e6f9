import os
import shutil

import pytest
from hypothesis import settings

import flowcore as flow
from flowcore import backends
from flowcore.backends.cuda import install
from flowvision import datasets
from tests.emulator.driver import EmulatedDriver
from tests.mirror import CIFAR_SIZES, resources, serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
    need(shutil.which("g++") and os.uname().sysname == "Linux", "g++ on Linux")
    return EmulatedDriver(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def gpu(_emulator, monkeypatch):
    """Makes the device "cuda" an emulated one."""
    monkeypatch.setattr(backends, "cuda_driver", lambda index: _emulator)
    monkeypatch.setattr(install, "driver_version", lambda: 13000)
    flow.cuda.is_available.cache_clear()
    yield _emulator
    flow.cuda.is_available.cache_clear()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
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
