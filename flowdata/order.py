"""An epoch's order is a function of a few small numbers, so resuming only has to replay the sampler."""

from collections.abc import Iterator
from itertools import islice
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from flowdata.datasets import all_parts, is_a
from flowdata.samplers import ArraySampler, BatchSampler, RandomSampler, Sampler, count_batches
from flowdata.seeding import Generators, held_generators, inside_loader, mix, reseed

if TYPE_CHECKING:
    from flowdata.state import Progress

_STOCK_MODULES = "flowdata.samplers", "torch.utils.data.sampler", "torch.utils.data.distributed"
_LONGEST_LISTED = 1 << 24

Planned = tuple[int, int, Any]
"""A batch's number in the epoch, the position of its first sample, and its indices."""


def chain_of(sampler: Any) -> list[Any]:
    """Return a sampler and those that it wraps, outermost first."""
    found = [] if sampler is None else [sampler]
    for outer in found:
        named = [value for value in getattr(outer, "__dict__", {}).values() if is_a(value, Sampler)]
        for inner in getattr(outer, "sampler", None), *named:
            if inner is not None and id(inner) not in map(id, found):
                found.append(inner)
    return found


def epochs_of(sampler: Any) -> list[int | None]:
    """Return each sampler's own epoch number. Some have none, or none until `set_epoch` is called."""
    epochs = [getattr(each, "epoch", None) for each in chain_of(sampler)]
    return [int(epoch) if isinstance(epoch, Integral) else None for epoch in epochs]


def set_epochs(sampler: Any, epochs: list[int | None]) -> None:
    for each, epoch in zip(chain_of(sampler), epochs, strict=True):
        if epoch is not None and hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
        elif epoch is not None:
            each.epoch = epoch


def is_ranked(sampler: Any) -> bool:
    return any(hasattr(each, "rank") for each in chain_of(sampler))


def is_stock(sampler: Any) -> bool:
    """Say whether a batch sampler is wholly ours or torch's. Then it remembers nothing, and can be listed at once."""
    return is_a(sampler, BatchSampler) and all(map(_can_be_listed, chain_of(sampler)))


def generators_of(sampler: Any, dataset: Any) -> list[Any]:
    return list(held_generators({"sampler": sampler}, ignore=all_parts(dataset)).values())


def plan_epoch(
    sampler: Any, batched: bool, held: list[tuple[Any, int]], seed: int, progress: "Progress"
) -> Iterator[Planned]:
    """Start a pass over `sampler` and return its batches that `progress` has not yet counted.

    `held` pairs each generator that the sampler holds with a seed once drawn from it. They do not follow the
    loader's seed, because ranks with different loader seeds may rely on them to agree on one order.
    """
    generators = Generators({str(i): generator for i, (generator, _) in enumerate(held)})
    inner_state, epoch, start = None, progress.epoch, progress.batches

    def seeded(function: Any) -> Any:
        """Run a piece of the sampler on its own continuing streams."""
        nonlocal inner_state
        outer_state, token = generators.save(), inside_loader.set(True)
        try:
            if inner_state:
                generators.restore(inner_state)
            else:
                generators.seed_for_order(mix(seed, epoch, "order"))
                for generator, own_seed in held:
                    reseed(generator, mix(own_seed, epoch))
            return function()
        finally:
            inner_state = generators.save()
            inside_loader.reset(token)
            generators.restore(outer_state)

    if batched and is_stock(sampler):
        inner, size = sampler.sampler, sampler.batch_size
        order = seeded(lambda: _joined([*inner.blocks()]) if isinstance(inner, ArraySampler) else [*inner])
        numbers = range(start, count_batches(len(order), size, sampler.drop_last))
        return ((number, number * size, order[number * size : (number + 1) * size]) for number in numbers)

    # Any other sampler may be endless, or may follow the training, so it is asked only as batches are needed.
    def planned(steps: Iterator[tuple[int, Any]]) -> Iterator[Planned]:
        position = 0
        for number, step in steps:
            indices = list(step) if batched else [step]
            # One rank's state serves all, so a sampler of shares is taken on trust.
            if not number and not is_ranked(sampler):
                progress.check_opening(indices)
            yield number, position, indices
            position += len(indices)

    batches = islice(planned(seeded(lambda: enumerate(sampler))), start, None)
    return iter(lambda: seeded(lambda: next(batches, None)), None)


def _joined(blocks: list[np.ndarray]) -> np.ndarray:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _can_be_listed(sampler: Any) -> bool:
    """Say whether a sampler iterates as we or torch wrote it, and is not too long to hold."""
    module = getattr(getattr(type(sampler), "__iter__", None), "__module__", None)
    stock = module in _STOCK_MODULES or type(sampler) in (list, tuple, range, np.ndarray)
    if not stock or is_a(sampler, BatchSampler):
        return stock
    if type(sampler).__module__ == Sampler.__module__:  # Ours hold a pass anyway, but `num_samples` may ask for many.
        return not isinstance(sampler, RandomSampler) or len(sampler) <= max(_LONGEST_LISTED, len(sampler.data_source))
    return len(sampler) <= _LONGEST_LISTED
