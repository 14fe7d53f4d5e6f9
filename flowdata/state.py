"""A loader's state is a few counters: everything random is derived again from the seed."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowdata.datasets import Subset, all_parts, is_a, is_stream
from flowdata.order import chain_of
from flowdata.readers import Cursor
from flowdata.samplers import SubsetRandomSampler

VERSION = 1


@dataclass
class Progress:
    """What one epoch has delivered."""

    epoch: int = 0
    batches: int = 0
    """All batches with a lower number have been delivered."""
    ahead: list[int] = field(default_factory=list)
    """Later ones that have been too, which happens only with `in_order=False`."""
    cursors: list[Cursor] = field(default_factory=list)
    """For a stream, one per shard."""

    def deliver(self, number: int) -> None:
        if number == self.batches:
            self.batches += 1
        else:
            self.ahead.append(number)
        while self.batches in self.ahead:
            self.ahead.remove(self.batches)
            self.batches += 1


def describe(dataset: Any, sampler: Any, batch_size: int | None, drop_last: bool) -> dict[str, Any]:
    """Return what two loaders must share for one's progress to mean the same in the other."""
    parts, samplers = all_parts(dataset), chain_of(sampler)
    checksum = 0
    for each in parts + samplers:
        if is_a(each, Subset, SubsetRandomSampler):
            keys = np.asarray(each.indices)
            text = keys.astype("<i8").tobytes() if keys.dtype.kind in "iu" else repr(keys.tolist()).encode()
            checksum = zlib.crc32(text, checksum)
    names = [name for part in parts for name in _settings(part, "split", "train")]
    return {
        "dataset size": len(dataset) if hasattr(dataset, "__len__") and not is_stream(dataset) else None,
        "split": " ".join([*dict.fromkeys(names), f"{checksum:08x}"]),
        "batch size": batch_size,
        "drop_last": bool(drop_last),
        # Not the rank: one rank's checkpoint serves them all.
        "sampler": [" ".join([type(each).__name__, *_settings(each, *_SAMPLER_SETTINGS)]) for each in samplers],
    }


_SAMPLER_SETTINGS = "batch_size", "drop_last", "num_replicas", "pad", "replacement", "seed", "shuffle"


def check_state(state: Any, description: dict[str, Any]) -> None:
    """Refuse a state that another format or another kind of loader wrote."""
    version = state.get("version") if isinstance(state, dict) else None
    if version != VERSION:
        raise ValueError(
            f"DataLoader.load_state_dict: expected a loader's state_dict() of version {VERSION}, "
            f"got a {type(state).__name__} of version {version}"
        )
    for name, ours in description.items():
        if (theirs := state["loader"][name]) != ours:
            raise ValueError(
                f"DataLoader.load_state_dict: the state was saved with {name} {theirs!r}, but this loader "
                f"has {ours!r}. Build the loader as it was then; a random_split needs the same seed."
            )


def _settings(owner: Any, *names: str) -> list[str]:
    values = {name: getattr(owner, name, None) for name in names}
    return [f"{name}={value}" for name, value in values.items() if isinstance(value, (int, str, np.integer))]
