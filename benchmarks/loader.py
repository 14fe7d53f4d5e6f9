"""One shuffled epoch through flowdata's DataLoader and through torch's, with the same arguments.

Run `python -m benchmarks.loader`, or add words to run only the workloads whose names hold them all.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Job, race, report, start_workers_as_a_script_would

IMAGE = (3, 224, 224)  # 0.6 MB in float32.


class Rows:
    """A user's dataset: it knows nothing of whole batches. Each sample is a fresh copy of a stored row."""

    def __init__(self, size: int, shape: tuple[int, ...], tensors: bool) -> None:
        import torch

        self.size = size
        self.rows = np.random.default_rng(0).random((64, *shape), np.float32)
        self.wrap = torch.from_numpy if tensors else None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Any, int]:
        row = self.rows[index % 64].copy()
        return self.wrap(row) if self.wrap else row, index % 10


def rows(size: int, shape: tuple[int, ...], tensors: bool, library: Any) -> Rows:
    return Rows(size, shape, tensors)


def table(split: bool, library: Any) -> Any:
    import torch

    dataset = library.TensorDataset(torch.rand(60_000, 32), torch.arange(60_000))
    return library.random_split(dataset, [0.9, 0.1])[0] if split else dataset


def epoch(module: str, make_dataset: Callable[[Any], Any], **options: Any) -> Job:
    import torch

    start_workers_as_a_script_would("torch", module)
    library = importlib.import_module(module)
    dataset = make_dataset(library)
    if module == "flowdata" and isinstance(dataset[0][0], np.ndarray):
        options["to"] = torch.as_tensor  # So that both loaders deliver the same thing.
    loader = library.DataLoader(dataset, shuffle=True, **options)

    def job() -> None:
        for _inputs, _labels in loader:
            pass

    return job


def workloads() -> dict[str, tuple[Callable[[Any], Any], dict[str, Any], float]]:
    """Return each workload's dataset, loader arguments and target ratio."""
    found: dict[str, tuple[Callable[[Any], Any], dict[str, Any], float]] = {
        "TensorDataset, batch 256": (partial(table, False), {"batch_size": 256}, 20),
        "a split of a TensorDataset, batch 256": (partial(table, True), {"batch_size": 256}, 20),
    }
    for kind, tensors in (("arrays", False), ("tensors", True)):
        large, tiny = partial(rows, 2048, IMAGE, tensors), partial(rows, 50_000, (32,), tensors)
        found[f"0.6 MB {kind}, 2 workers, batch 32"] = large, {"batch_size": 32, "num_workers": 2}, 3
        for size in (32, 256):
            found[f"tiny {kind}, 2 workers, batch {size}"] = tiny, {"batch_size": size, "num_workers": 2}, 3
            found[f"tiny {kind}, no workers, batch {size}"] = tiny, {"batch_size": size}, 1
    return found


def main() -> None:
    for name, (make_dataset, options, target) in workloads().items():
        if all(word in name for word in sys.argv[1:]):
            modules = "flowdata", "torch.utils.data"
            seconds = race({module: partial(epoch, module, make_dataset, **options) for module in modules})
            report(name, seconds, "flowdata", target)


if __name__ == "__main__":
    main()
