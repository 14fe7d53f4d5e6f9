"""An epoch's order is a function of a few small numbers, so resuming only has to replay the sampler."""

from collections.abc import Iterator
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from flowdata.datasets import all_parts, is_a
from flowdata.samplers import ArraySampler, BatchSampler, count_batches
from flowdata.seeding import Generators, held_generators, inside_loader, mix, reseed

_STOCK_MODULES = "flowdata.samplers", "torch.utils.data.sampler", "torch.utils.data.distributed"
_LONGEST_LISTED = 1 << 24

Planned = tuple[int, int, Any]
"""A batch's number in the epoch, the position of its first sample, and its indices."""


def chain_of(sampler: Any) -> list[Any]:
    """Return a sampler and those that it wraps, outermost first."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None or inner is sampler else [sampler, *chain_of(inner)]


def counters_of(sampler: Any) -> list[Any]:
    """Return the samplers in the chain whose order depends on an epoch number of their own."""
    return [each for each in chain_of(sampler) if isinstance(getattr(each, "epoch", None), Integral)]


def set_counter(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    else:
        sampler.epoch = epoch


def generators_of(sampler: Any, dataset: Any) -> list[Any]:
    return list(held_generators({"sampler": sampler}, ignore=all_parts(dataset)).values())


def plan_epoch(
    sampler: Any, batched: bool, held: list[tuple[Any, int]], seed: int, epoch: int, start: int
) -> Iterator[Planned]:
    """Start a pass over `sampler` and return its batches from number `start` on.

    `held` pairs each generator that the sampler holds with a seed once drawn from it. They do not follow the
    loader's seed, because ranks with different loader seeds may rely on them to agree on one order.
    """
    generators = Generators({str(i): generator for i, (generator, _) in enumerate(held)})
    inner_state = None

    def seeded(function: Any) -> Any:
        """Run a piece of the sampler on its own continuing streams."""
        nonlocal inner_state
        outer_state, token = generators.save(), inside_loader.set(True)
        try:
            if inner_state:
                generators.restore(inner_state)
            else:
                generators.seed(mix(seed, epoch, "order"))
                for generator, own_seed in held:
                    reseed(generator, mix(own_seed, epoch))
            return function()
        finally:
            inner_state = generators.save()
            inside_loader.reset(token)
            generators.restore(outer_state)

    if batched and is_a(sampler, BatchSampler) and all(map(_can_be_listed, chain_of(sampler))):
        inner, size = sampler.sampler, sampler.batch_size
        order = seeded(lambda: np.concatenate([*inner.blocks()]) if isinstance(inner, ArraySampler) else [*inner])
        numbers = range(start, count_batches(len(order), size, sampler.drop_last))
        return ((number, number * size, order[number * size : (number + 1) * size]) for number in numbers)

    # Any other sampler may be endless, or may follow the training, so it is asked only as batches are needed.
    def planned(steps: Iterator[tuple[int, Any]]) -> Iterator[Planned]:
        position = 0
        for number, step in steps:
            indices = list(step) if batched else [step]
            yield number, position, indices
            position += len(indices)

    batches = islice(planned(seeded(lambda: enumerate(sampler))), start, None)
    return iter(lambda: seeded(lambda: next(batches, None)), None)


def _can_be_listed(sampler: Any) -> bool:
    """Say whether a sampler iterates as we or torch wrote it, and is not too long to hold."""
    module = getattr(getattr(type(sampler), "__iter__", None), "__module__", None)
    stock = module in _STOCK_MODULES or type(sampler) in (list, tuple, range, np.ndarray)
    return stock and (is_a(sampler, BatchSampler) or len(sampler) <= _LONGEST_LISTED)
