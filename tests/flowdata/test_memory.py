"""Samplers and streams that remember earlier epochs resume identically, or are refused."""

import itertools
import json
import queue
import random
import time
from itertools import islice

import numpy as np
import pytest

from flowdata import DataLoader, IterableDataset, TensorDataset, get_worker_info
from tests.flowdata.fixtures import Calls, firsts
from tests.flowdata.test_resume import check_every_step


class Remembers:
    """Iterates as `order(self)` says. It has something of every kind to remember with."""

    def __init__(self, order):
        self.order, self.passes, self.log = order, 0, []
        self.numbers, self.array, self.helper = list(range(7)), np.arange(7), Helper()
        self.python, self.numpy, self.legacy = random.Random(1), np.random.default_rng(2), np.random.RandomState(3)

    def __iter__(self):
        return iter(self.order(self))


class Helper:
    def __init__(self):
        self.groups = {"all": list(range(7))}


class Stream(Remembers, IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return islice(zip(self.order(self)), info and info.id, None, info and info.num_workers)


def shuffles_a_list(self):
    random.shuffle(self.numbers)
    return self.numbers


def shuffles_an_array_with_its_own_generator(self):
    self.numpy.shuffle(self.array)
    return self.array


def shuffles_in_a_helper(self):
    random.shuffle(self.helper.groups["all"])
    return self.helper.groups["all"]


def counts_passes_at_the_end(self):
    yield from [0, *np.roll(range(1, 7), self.passes)]
    self.passes += 1


def draws_as_it_goes(self):
    return (self.python.randrange(4) + self.legacy.randint(4) for _ in range(7))


def makes_a_generator_late(self):
    self.late = getattr(self, "late", None) or random.Random(4)
    return self.late.sample(range(7), 7)


def keeps_its_latest_order(self):
    self.latest = random.sample(range(7), 7)
    return self.latest


def grows_a_list(self):
    for number in range(7):
        self.log.append(number)
        yield len(self.log) % 5


def continues_an_iterator(self):
    self.cycle = getattr(self, "cycle", None) or itertools.cycle(range(5))
    return islice(self.cycle, 7)


ORDERS = [
    shuffles_a_list,
    shuffles_an_array_with_its_own_generator,
    shuffles_in_a_helper,
    counts_passes_at_the_end,
    draws_as_it_goes,
    makes_a_generator_late,
    keeps_its_latest_order,
]


def sampled(order, **options):
    return DataLoader(TensorDataset(np.arange(7)), 3, sampler=Remembers(order), **options)


def resumed(loader, new):
    new.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return new


@pytest.mark.parametrize("order", [*ORDERS, grows_a_list, continues_an_iterator])
def test_a_sampler_resumes_at_every_step(order):
    check_every_step(lambda: sampled(order, num_workers=2), lambda: sampled(order))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_stream_resumes_at_every_step(order, options):
    def make():
        return DataLoader(Stream(order), 3, **options)

    check_every_step(make, make)


@pytest.mark.parametrize("make", [sampled, lambda order: DataLoader(Stream(order), 3)])
@pytest.mark.parametrize("order", ORDERS)
def test_resuming_again_and_again_past_broken_off_epochs(make, order):
    whole = make(order)
    interrupted = resumed(whole, make(order))
    for steps in 2, 9, 2, 2, 9, 9:
        got = firsts(islice(interrupted, 1))
        interrupted = resumed(interrupted, make(order))
        assert got + firsts(islice(interrupted, steps - 1)) == firsts(islice(whole, steps))


def test_a_sampler_is_run_again_only_if_it_remembers_and_no_sample_is_loaded(capsys):
    def calls(order):
        def make():
            dataset = Calls(7, lambda index: print("load") or (index,))
            return DataLoader(dataset, 7, sampler=Remembers(lambda self: print("pass") or order(self)))

        loader = make()
        for _ in range(5):
            list(loader)
        capsys.readouterr()
        list(resumed(loader, make()))
        events = capsys.readouterr().out
        return events.count("pass"), events.count("load")

    assert calls(lambda self: self.python.sample(self.numbers, 7)) == (1, 7)
    assert calls(shuffles_a_list) == (6, 7)


def test_what_the_training_loop_sets_is_left_to_it():
    def train(loader, epochs):
        for epoch in epochs:
            loader.sampler.numbers = [epoch] * 7
            yield firsts(islice(loader, 9 if epoch % 2 else 1))

    loader, new = (sampled(lambda self: self.numbers) for _ in range(2))
    list(train(loader, range(4)))
    assert list(train(resumed(loader, new), [4, 5])) == list(train(loader, [4, 5]))


def test_a_stream_keeps_the_epoch_that_the_training_loop_gives_it():
    loader, new = (DataLoader(Stream(lambda self: [self.passes] * 7), 3) for _ in range(2))
    next(iter(loader))
    loader.dataset.passes = 1
    list(loader)
    resumed(loader, new).dataset.passes = 2
    assert firsts(new) == [2] * 7


def test_a_sampler_that_has_made_the_first_of_the_passes_makes_the_rest():
    loader, new = (sampled(shuffles_a_list, seed=0) for _ in range(2))
    next(iter(loader)), next(iter(new)), list(loader)
    assert firsts(resumed(loader, new)) == firsts(loader)


@pytest.mark.parametrize("order", [shuffles_a_list, continues_an_iterator])
@pytest.mark.parametrize("epochs", [0, 1])
def test_a_sampler_cannot_be_wound_back(order, epochs):
    loader = sampled(order, seed=0)
    for _ in range(epochs):
        list(loader)
    state = loader.state_dict()
    list(loader)
    loader.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"remembers earlier epochs in sampler1\.(numbers|cycle)"):
            list(loader)


def test_a_sampler_that_starts_otherwise_is_refused():
    loader, new = sampled(shuffles_a_list), sampled(shuffles_a_list)
    list(loader)
    new.sampler.numbers.reverse()
    with pytest.raises(ValueError, match="built and seeded"):
        list(resumed(loader, new))


NUMBERS = []


def shuffles_a_global(self):
    random.shuffle(NUMBERS)
    return NUMBERS


def test_a_sampler_may_remember_in_a_global():
    def make():
        NUMBERS[:] = range(7)
        return sampled(lambda self: shuffles_a_global(self))

    loader = make()
    list(loader), list(loader)
    state = loader.state_dict()
    expected = firsts(loader), firsts(loader)
    loader = make()
    loader.load_state_dict(state)
    assert (firsts(loader), firsts(loader)) == expected


def test_a_sampler_may_remember_in_a_closure_and_keep_a_log_there():
    def make():
        passes, log = itertools.count(), []
        return sampled(lambda self: log.append(time.time_ns()) or np.roll(range(7), next(passes)))

    check_every_step(make, make)


@pytest.mark.parametrize("is_stream", [False, True])
def test_memory_in_a_librarys_object_is_caught_by_the_epochs_opening(is_stream):
    def make():
        passes = queue.SimpleQueue()

        def order(self):
            passes.put(None)
            return np.roll(range(7), passes.qsize())

        return DataLoader(Stream(order), 3) if is_stream else sampled(order)

    loader = make()
    list(loader), next(iter(loader))
    with pytest.raises(ValueError, match="than when the state was saved"):
        list(resumed(loader, make()))


def test_a_stream_that_only_its_whole_past_explains_is_refused():
    loader, new = (DataLoader(Stream(grows_a_list), 3) for _ in range(2))
    list(loader)
    with pytest.raises(ValueError, match=r"in stream0\.log.*Give it state_dict"):
        list(resumed(loader, new))


def test_a_stream_with_a_cache_is_replayed_whole():
    def caches(self):
        if self.log:
            yield from self.log
            return
        for number in range(7):
            self.log.append(number)
            yield number

    loader, new = (DataLoader(Stream(caches), 3) for _ in range(2))
    list(loader), next(iter(loader))
    assert firsts(resumed(loader, new)) == [3, 4, 5, 6]
