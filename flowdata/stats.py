"""Where an epoch's time went."""

import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

STAGES = ("read", "transform", "collate", "transfer")
_STARVED_ABOVE = 0.1
_PROBE_EVERY = 64


@dataclass(slots=True)
class Stats:
    """One epoch so far, in seconds. The four stages are summed over all workers."""

    batches: int = 0
    elapsed: float = 0.0
    waited: float = 0.0
    read: float = 0.0
    transform: float = 0.0
    collate: float = 0.0
    transfer: float = 0.0

    @property
    def wait_share(self) -> float:
        """The share of the epoch that the training loop spent inside the loader."""
        return self.waited / self.elapsed if self.elapsed else 0.0

    @property
    def starved(self) -> bool:
        """Whether training spent over a tenth of the epoch waiting for data."""
        return self.wait_share > _STARVED_ABOVE

    @property
    def slowest(self) -> str:
        """The stage that cost most."""
        return max(STAGES, key=lambda stage: getattr(self, stage))

    def __str__(self) -> str:
        verdict = "training waited for data" if self.starved else "the loader kept up"
        stages = ", ".join(f"{stage} {getattr(self, stage):.3f} s" for stage in STAGES)
        return (
            f"{self.batches} batches in {self.elapsed:.3f} s, {self.wait_share:.0%} waiting: {verdict}\n"
            f"{stages}; {self.slowest} cost most"
        )


class TransformProbe:
    """Estimates the share of reading that goes to the datasets' transforms, by tracing an occasional batch.

    Transforms run inside the user's `__getitem__`. A timing wrapper would be visible to that code; a trace
    function is not.
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        attributes = [item for dataset in datasets for item in getattr(dataset, "__dict__", {}).items()]
        transforms = [value for name, value in attributes if "transform" in name or "aug" in name]
        self._codes = {id(code): code for transform in transforms for code in _codes_of(transform)}
        self._reads = 0
        self._inside = self._total = self.share = 0.0

    def run(self, read: Callable[..., Any], *args: Any) -> Any:
        self._reads += 1
        # A debugger or a coverage tool keeps its own trace function.
        if not self._codes or self._reads % _PROBE_EVERY != 1 or sys.gettrace():
            return read(*args)
        entered = 0.0

        def on_call(frame: types.FrameType, event: str, arg: Any) -> Any:
            nonlocal entered
            if entered or id(frame.f_code) not in self._codes:
                return None
            frame.f_trace_lines = False
            entered = perf_counter()
            return on_return

        def on_return(frame: types.FrameType, event: str, arg: Any) -> Any:
            nonlocal entered
            if event == "return":
                self._inside += perf_counter() - entered
                entered = 0.0
            return on_return

        start = perf_counter()
        sys.settrace(on_call)
        try:
            return read(*args)
        finally:
            if sys.gettrace() is on_call:  # Else the dataset has hit a breakpoint().
                sys.settrace(None)
            self._total += perf_counter() - start
            self.share = self._inside / self._total


def _codes_of(transform: Any) -> list[types.CodeType]:
    if isinstance(transform, (list, tuple)):
        return [code for each in transform for code in _codes_of(each)]
    transform = getattr(transform, "func", transform)
    members = [transform, *(member for base in type(transform).__mro__ for member in vars(base).values())]
    return [each.__code__ for each in members if isinstance(each, (types.FunctionType, types.MethodType))]
