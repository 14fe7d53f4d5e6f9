"""Whether there is a working GPU: `flow.cuda`."""

import warnings
from functools import cache

from flowcore import backends
from flowcore.backends.cuda import alarm, install
from flowcore.devices import CPU, Device


@cache
def is_available() -> bool:
    """Whether the first GPU can load a kernel. If there is an NVIDIA driver and it cannot, warns why."""
    if not install.driver_version():
        return False
    try:
        backends.cuda_driver(0)
    except RuntimeError as error:
        warnings.warn(str(error), stacklevel=2)
        return False
    return True


def default_device() -> Device:
    """CUDA where it works, else the CPU."""
    return Device("cuda") if is_available() else CPU


def synchronize(device: Device | str = "cuda") -> None:
    """Wait until the GPU has done all that was queued."""
    index = Device(device).index
    if index is not None:
        driver = backends.cuda_driver(index)
        driver.synchronize()
        alarm.alarm_of(driver).check()
