"""The way that PyTorch's tutorials choose a device: `flow.accelerator`. The only accelerator is CUDA."""

from flowcore import cuda
from flowcore.devices import Device


def is_available() -> bool:
    return cuda.is_available()


def current_accelerator(check_available: bool = False) -> Device | None:
    """None where no GPU works, whatever `check_available` says."""
    return Device("cuda") if cuda.is_available() else None
