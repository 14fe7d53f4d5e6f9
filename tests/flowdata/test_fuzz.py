"""A damaged state is refused with a clear error, or is a state that the loader can follow."""

import copy
import json
import random

import pytest

from flowdata import DataLoader, IterableDataset

ODD = [None, -1, 0, 3, 2**40, 2**70, 0.5, True, "", "value", "generator", [], [None], [[]], ["value"], {}, {"a": 1}]


class Remembers:
    """A sampler that shuffles in place."""

    def __init__(self):
        self.order, self.rng = list(range(9)), random.Random(0)

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order)


class Draws(IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return (self.rng.random() for _ in range(9))


def places(tree):
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(child, (dict, list)):
            yield from places(child)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(9), 2, shuffle=True, seed=0),
        lambda: DataLoader(range(9), 2, sampler=Remembers(), seed=0),
        lambda: DataLoader(Draws(), 2, seed=0),
    ],
    ids=["shuffle", "sampler", "stream"],
)
def test_every_field_may_be_damaged(make):
    loader, unclear = make(), []
    list(loader)
    next(iter(loader))
    sound = json.dumps(loader.state_dict())
    for number, _ in enumerate(places(json.loads(sound))):
        for value in [..., *ODD]:
            state = json.loads(sound)
            owner, key = list(places(state))[number]
            if value is ...:
                del owner[key]
            else:
                owner[key] = copy.deepcopy(value)
            try:
                (resumed := make()).load_state_dict(state)
                assert len(list(resumed)) <= 5
            except Exception as error:
                if not (isinstance(error, ValueError) and str(error).startswith("DataLoader")):
                    unclear.append((key, value, error))
    assert not unclear
