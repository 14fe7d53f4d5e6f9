"""The GPUs of this machine, their memory and their switches: `flow.cuda`."""

from __future__ import annotations

import warnings
from functools import cache
from typing import TYPE_CHECKING, Any

from flowcore import backends, devices
from flowcore.backends.cuda import alarm, install, switches
from flowcore.backends.cuda.install import OutOfMemoryError as OutOfMemoryError
from flowcore.devices import CPU, Device
from flowcore.runtime import generator
from flowcore.runtime.array import HostArray
from flowcore.runtime.feeder import Feeder
from flowcore.tensors.creation import as_tensor
from flowcore.tensors.tensor import Tensor

if TYPE_CHECKING:
    from flowcore.backends.cuda.driver import Driver

type Gpu = Device | str | int | None
"""A GPU by name or number. None is the current one."""


@cache
def is_available() -> bool:
    """Whether the current GPU can load a kernel. If there is an NVIDIA driver and it cannot, warns why."""
    if not install.driver_version():
        return False
    try:
        _driver(None)
    except RuntimeError as error:
        warnings.warn(str(error), stacklevel=2)
        return False
    return True


def default_device() -> Device:
    """CUDA where it works, else the CPU."""
    return Device("cuda") if is_available() else CPU


def device_count() -> int:
    return _driver(None).count if is_available() else 0


def current_device() -> int:
    return _driver(None).index


def set_device(device: Gpu) -> None:
    """Choose the GPU that "cuda" means in this thread."""
    driver = _driver(device)
    driver.select()
    devices.current.index = driver.index


def get_device_name(device: Gpu = None) -> str:
    return _driver(device).name


def get_device_capability(device: Gpu = None) -> tuple[int, int]:
    return _driver(device).capability


def is_bf16_supported() -> bool:
    """Whether the current GPU has tensor cores for bfloat16. It works without them, but no faster than float32."""
    return get_device_capability() >= (8, 0)


def synchronize(device: Gpu = None) -> None:
    """Wait until the GPU has done all that was queued, and raise if a check in any of it failed."""
    if device not in (CPU, "cpu"):
        (driver := _driver(device)).synchronize()
        alarm.alarm_of(driver).check()


def manual_seed_all(seed: int) -> None:
    """Seed flowcore's one generator, which serves every device. As in PyTorch, this needs no GPU."""
    generator.default.manual_seed(seed)


manual_seed = manual_seed_all


def empty_cache() -> None:
    """Give the current GPU's unused memory back to the system."""
    if is_available():
        _driver(None).empty_cache()


def memory_allocated(device: Gpu = None) -> int:
    """The bytes held by tensors, graphs and CuPy's arrays."""
    return _driver(device).memory()[0]


def memory_reserved(device: Gpu = None) -> int:
    """Those, and the bytes that are kept for reuse."""
    return _driver(device).memory()[1]


def mem_get_info(device: Gpu = None) -> tuple[int, int]:
    """The free and the total bytes of the GPU."""
    return _driver(device).memory()[2:]


def max_memory_allocated(device: Gpu = None) -> int:
    return _driver(device).peak_bytes


def reset_peak_memory_stats(device: Gpu = None) -> None:
    _driver(device).peak_bytes = memory_allocated(device)


def set_tf32(allowed: bool) -> None:
    """Set `allow_tf32` for both matrix products and convolutions."""
    switches.matmul.allow_tf32 = switches.cudnn.allow_tf32 = allowed


def set_deterministic(mode: bool) -> None:
    """Give the same bits on every run, with one kind of GPU and one version of the libraries."""
    switches.cudnn.deterministic = mode


class Uploader:
    """For `DataLoader(to=...)`: makes each array a tensor on a GPU, while the steps before it still compute.

    On the CPU it only wraps the array, so `Uploader(flow.default_device())` works on any machine.
    """

    def __init__(self, device: Gpu = None) -> None:
        self.device = _named(device)
        self._feeder: Feeder | None = None

    def __call__(self, array: Any) -> Tensor:
        tensor = as_tensor(array)
        if self.device is CPU or not isinstance(tensor._value, HostArray) or tensor.requires_grad:
            return tensor.to(self.device)
        self._feeder = self._feeder or Feeder(self.device)
        return Tensor(self._feeder.upload(tensor._value.values))

    def __reduce__(self) -> tuple[Any, ...]:
        return Uploader, (self.device,)


def _named(device: Gpu) -> Device:
    return Device(device) if isinstance(device, Device | str) else Device("cuda", device)


def _driver(device: Gpu) -> Driver:
    if (index := _named(device).index) is None:
        raise ValueError("flow.cuda: expected a GPU, such as 0 or 'cuda:0', got the CPU")
    return backends.cuda_driver(index)
