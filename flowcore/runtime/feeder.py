"""Uploads on a stream of their own, so that a batch travels while the step before it computes."""

from collections import deque
from typing import Any

from numpy.typing import NDArray

from flowcore import backends
from flowcore.devices import Device
from flowcore.dtypes import DType, Shape
from flowcore.runtime.array import GpuArray

AHEAD = 2
MAX_SHAPES = 8


class Feeder:
    """Memory from the pool may still be in use by queued kernels, and a copy has to wait for those. So each
    array is allocated a few uploads ahead of time: by its turn, the kernels that were queued then have finished.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.driver = device, backends.cuda_driver(device.index)
        with self.driver:
            self._stream = self.driver.new_stream()
        self._reserved: dict[tuple[Shape, DType], deque[tuple[GpuArray, Any]]] = {}
        """Arrays, each with the event after which it is free. The shape used longest ago is first."""

    def upload(self, values: NDArray[Any]) -> GpuArray:
        driver, key = self.driver, (values.shape, values.dtype)
        with driver:
            # A shape seen for the first time may never come again, and gets no reserve.
            depth, queue = AHEAD * (key in self._reserved), self._reserved.pop(key, deque())
            while len(queue) <= depth:
                queue.append((GpuArray.empty(*key, self.device), driver.stream.record()))
            self._reserved[key] = queue
            if len(self._reserved) > MAX_SHAPES:
                del self._reserved[next(iter(self._reserved))]
            array, free = queue.popleft()
            self._stream.wait_event(free)
            try:
                driver.upload(array.address, values, self._stream)
            finally:
                driver.stream.wait_event(self._stream.record())
        return array
