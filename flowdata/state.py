"""A loader's state is a few counters: everything random is derived again from the seed."""

import contextlib
import copy
import sys
import zlib
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from flowdata.arrays import checksum
from flowdata.datasets import Subset, all_parts, as_numbers, is_a, is_stream
from flowdata.order import chain_of
from flowdata.readers import Cursor
from flowdata.samplers import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

VERSION = 2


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
    opening: int | None = None
    """A checksum of the first batch, if the sampler is the user's own."""

    def check_opening(self, indices: list[Any]) -> None:
        """A sampler that starts a resumed epoch differently would repeat some samples and lose others."""
        opening = checksum(indices)
        if self.batches and self.opening not in (None, opening):
            raise ValueError(
                f"DataLoader: cannot resume, as the sampler gives epoch {self.epoch} another order than when the "
                "state was saved. Build and seed it as it was then, and let it keep what it remembers in its own "
                "attributes. To start this epoch again instead, set state['progress']['batches'] to 0."
            )
        self.opening = opening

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
    splits = [each.indices for each in parts + samplers if is_a(each, Subset, SubsetRandomSampler)]
    split = 0
    for keys in splits + [each for each in samplers if isinstance(each, (list, tuple, np.ndarray))]:
        numbers = as_numbers(keys)
        text = repr(list(keys)).encode() if numbers is None else numbers.astype("<i8").tobytes()
        split = zlib.crc32(text, split)
    names = [name for part in parts for name in _settings(part, "split", "train")]
    return {
        "dataset size": len(dataset) if hasattr(dataset, "__len__") and not is_stream(dataset) else None,
        "split": " ".join([*dict.fromkeys(names), f"{split:08x}"]),
        "batch size": batch_size,
        "drop_last": bool(drop_last),
        "sampler": [_describe_sampler(each) for each in samplers],
    }


def _describe_sampler(sampler: Any) -> str:
    # Not the rank, nor the length of its share: one rank's checkpoint serves them all.
    names = ["batch_size", "drop_last", "num_replicas", "pad", "replacement", "seed", "shuffle"]
    if is_a(sampler, RandomSampler, WeightedRandomSampler):
        names.append("num_samples")
    return " ".join([type(sampler).__name__, *_settings(sampler, *names)])


def _check_count(value: Any, path: str) -> None:
    if not (isinstance(value, int) and 0 <= value <= sys.maxsize):
        raise _damaged(path, "a count of 0 or more", value)


def _check_steps(value: Any, path: str) -> None:
    _check_count(0 if value is None else value, path)


def _check_snapshot(snapshot: Any, path: str) -> None:
    _check_form(snapshot, dict, path)
    for name, record in snapshot.items():
        if not (isinstance(record, list) and len(record) > 1):
            raise _damaged(f"{path}[{name!r}]", "a kind and its content", record)


# A dict has exactly these keys, a list has any number of these items, an int is 0 or more, and a function checks.
_CURSOR: dict[str, Any] = {"batches": int, "items": int, "own": object, "done": bool, "opening": int | None}
_CURSOR |= {"changed": [str], "memory": _check_snapshot}
_PASS = {"epoch": int, "steps": _check_steps, "sampler_epochs": [int | None], "changed": dict}
_PROGRESS = {"epoch": int, "batches": _check_count, "ahead": [int], "cursors": [_CURSOR], "opening": int | None}
_FORM = {"version": int, "seed": int, "sampler_seeds": [int], "sampler_epochs": [int | None], "progress": _PROGRESS}
_FORM |= {"sampler_passes": [_PASS]}


def read_state(state: Any, description: dict[str, Any]) -> dict[str, Any]:
    """Return a copy in the current format. Refuse a state that is damaged, or that another kind of loader wrote."""
    version = state.get("version") if isinstance(state, dict) else None
    if version not in (1, VERSION):
        raise ValueError(
            f"DataLoader.load_state_dict: expected a loader's state_dict() of version 1 or {VERSION}, "
            f"got a {type(state).__name__} of version {version}"
        )
    state = copy.deepcopy(state)
    if version == 1:  # It knows nothing of what samplers and streams remember.
        state["sampler_passes"] = []
        with contextlib.suppress(LookupError, TypeError):  # The check below says what is damaged.
            for cursor in state["progress"]["cursors"]:
                cursor |= {"changed": [], "memory": {}}
    _check_form(state, {**_FORM, "loader": dict.fromkeys(description, object)}, "state")
    for name, ours in description.items():
        if (theirs := state["loader"][name]) != ours:
            raise ValueError(
                f"DataLoader.load_state_dict: the state was saved with {name} {theirs!r}, but this loader "
                f"has {ours!r}. Build the loader as it was then; a random_split needs the same seed."
            )
    for holder in state, *state["sampler_passes"]:
        if len(holder["sampler_epochs"]) != len(description["sampler"]):
            raise _damaged("state['sampler_epochs']", "one item for each sampler", holder["sampler_epochs"])
    return dict(state)


def _check_form(value: Any, form: Any, path: str) -> None:
    if isinstance(form, dict):
        if not isinstance(value, dict) or value.keys() != form.keys():
            raise _damaged(path, f"the keys {list(form)}", list(value) if isinstance(value, dict) else value)
        for key in form:
            _check_form(value[key], form[key], f"{path}[{key!r}]")
    elif isinstance(form, list):
        _check_form(value, list, path)
        for i, item in enumerate(value):
            _check_form(item, form[0], f"{path}[{i}]")
    elif isinstance(form, FunctionType):
        form(value, path)
    elif not isinstance(value, form) or (form is int and value < 0):
        raise _damaged(path, "an int of 0 or more" if form is int else getattr(form, "__name__", form), value)


def _damaged(path: str, expected: object, got: object) -> ValueError:
    return ValueError(
        f"DataLoader.load_state_dict: {path} is damaged: expected {expected}, got {got!r}. "
        "Pass what state_dict() returned, unchanged."
    )


def _settings(owner: Any, *names: str) -> list[str]:
    values = {name: getattr(owner, name, None) for name in names}
    return [f"{name}={value}" for name, value in values.items() if isinstance(value, (int, str, np.integer))]
