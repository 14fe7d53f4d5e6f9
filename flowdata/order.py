"""An epoch's order is a function of a few small numbers, so resuming only has to replay the sampler."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from flowdata.datasets import is_a
from flowdata.samplers import ArraySampler, BatchSampler, count_batches
from flowdata.seeding import Generators, held_generators, inside_loader, mix, reseed

Planned = tuple[int, int, Any]
"""A batch's number in the epoch, the position of its first sample, and its indices."""


def chain_of(sampler: Any) -> list[Any]:
    """Return a sampler and those that it wraps, outermost first."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None or inner is sampler else [sampler, *chain_of(inner)]


def counters_of(sampler: Any) -> list[Any]:
    """Return the samplers in the chain whose order depends on an epoch number of their own."""
    return [each for each in chain_of(sampler) if hasattr(each, "set_epoch") and hasattr(each, "epoch")]


def generators_of(sampler: Any, dataset: Any) -> list[Any]:
    return list(held_generators({"sampler": sampler}, ignore=[dataset]).values())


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

    if batched and is_a(sampler, BatchSampler) and _is_stock(sampler) and _is_stock(sampler.sampler):
        inner, size = sampler.sampler, sampler.batch_size
        order = seeded(inner.next_epoch if isinstance(inner, ArraySampler) else lambda: list(inner))
        numbers = range(start, count_batches(len(order), size, sampler.drop_last))
        return ((number, number * size, order[number * size : (number + 1) * size]) for number in numbers)

    # Any other sampler may be endless, or may follow the training, so it is asked only as batches are needed.
    def planned(steps: Iterator[Any]) -> Iterator[Planned]:
        position = 0
        for number, step in enumerate(steps):
            indices = list(step) if batched else [step]
            yield number, position, indices
            position += len(indices)

    batches = islice(planned(seeded(lambda: iter(sampler))), start, None)
    return iter(lambda: seeded(lambda: next(batches, None)), None)


def _is_stock(sampler: Any) -> bool:
    """Say whether a sampler iterates as we or torch wrote it, and so ends."""
    if type(sampler) in (list, tuple, range, np.ndarray):
        return True
    module = getattr(getattr(type(sampler), "__iter__", None), "__module__", None)
    return module in ("flowdata.samplers", "torch.utils.data.sampler", "torch.utils.data.distributed")
