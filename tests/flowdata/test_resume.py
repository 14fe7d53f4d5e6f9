import json
import re
from itertools import islice

import numpy as np
import pytest

from flowdata import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)
from tests.flowdata.fixtures import Calls, Counting, Noisy, firsts, frozen, run_python
from tests.flowdata.test_seeding import Shuffles
from tests.flowdata.test_streams import ShufflesThenShards


class Rewinds(Counting):
    """Its state returns to the start when it ends, and counts the passes."""

    offset = passes = reads = 0

    def __iter__(self):
        for number in self.numbers()[self.offset :]:
            self.offset += 1
            self.reads += 1
            yield (number + 100 * self.passes,)
        self.offset, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"offset": self.offset, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class StaysAtTheEnd(Counting):
    """Its state stays at the end until the next pass begins."""

    start = offset = 0

    def __iter__(self):
        self.offset, self.start = self.start, 0
        for number in self.numbers()[self.offset :]:
            self.offset += 1
            yield (number,)

    def state_dict(self):
        return {"start": self.offset}

    def load_state_dict(self, state):
        vars(self).update(state)


def check_every_step(make_original, make_resumed):
    """Save before, within and after two epochs. Each state must give the rest of three."""
    loader, epochs, stops = make_original(), [], []
    for epoch in range(3):
        epochs.append([])
        stops.append((epoch, 0, json.dumps(loader.state_dict())))
        for batch in loader:
            epochs[-1] += frozen([batch])
            stops.append((epoch, len(epochs[-1]), json.dumps(loader.state_dict())))
    assert all(epochs)
    for epoch, step, state in stops:
        if epoch < 2:
            resumed = make_resumed()
            resumed.load_state_dict(json.loads(state))
            assert resumed.epoch == epoch
            assert [frozen(resumed) for _ in range(epoch, 3)] == [epochs[epoch][step:], *epochs[epoch + 1 :]]


class Wraps:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


ORDERS = {
    "wrapped": lambda: {"batch_size": 3, "sampler": Wraps(DistributedSampler(range(10), 1, 0))},
    "shuffle": lambda: {"batch_size": 3, "shuffle": True},
    "weighted": lambda: {"batch_size": 3, "sampler": WeightedRandomSampler(range(1, 11), 8, seed=1)},
    "generator": lambda: {
        "batch_size": 3,
        "sampler": RandomSampler(range(10), generator=np.random.default_rng()),
    },
    "distributed": lambda: {
        "batch_size": 2,
        "sampler": DistributedSampler(range(10), 2, 1),
        "drop_last": True,
    },
    "foreign": lambda: {"batch_size": 3, "sampler": Shuffles(10)},
    "uneven": lambda: {"batch_sampler": [[0], [1, 2, 3], [4, 5]]},
    "unbatched": lambda: {"batch_size": None, "sampler": Shuffles(3)},
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_map_style_dataset_resumes_at_every_step(order):
    check_every_step(lambda: DataLoader(Noisy(10), num_workers=2, **order()), lambda: DataLoader(Noisy(10), **order()))


def test_a_sampler_may_have_no_epoch_until_it_is_set():
    class Rotates:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(np.roll(range(4), self.epoch))

    loader, resumed = (DataLoader(TensorDataset(np.arange(4)), sampler=Rotates()) for _ in range(2))
    loader.sampler.set_epoch(1)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert firsts(resumed) == [0, 1, 2]


def test_it_resumes_in_a_new_process_with_other_workers():
    loader = DataLoader(Noisy(20), 3, shuffle=True, num_workers=1)
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    output = run_python(
        """
        import json, sys
        from flowdata import DataLoader
        from tests.flowdata.fixtures import Noisy, frozen
        loader = DataLoader(Noisy(20), 3, shuffle=True, num_workers=3)
        loader.load_state_dict(json.loads(sys.argv[1]))
        print(frozen(loader), frozen(loader))
        """,
        json.dumps(loader.state_dict()),
    )
    assert output == f"{frozen(batches)} {frozen(loader)}\n"


def test_skipped_batches_are_not_loaded_and_the_state_is_small():
    loaded = []
    [dataset] = random_split(Calls(100_000, lambda index: loaded.append(index) or index), [1.0], seed=0)
    loader = DataLoader(dataset, 10, shuffle=True)
    list(islice(loader, 50))
    resumed = DataLoader(dataset, 10, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    loaded.clear()
    assert next(iter(resumed)).tolist() == loaded
    assert len(json.dumps(loader.state_dict())) < 500


def test_a_state_saved_after_an_error_tries_that_batch_again():
    loader = DataLoader(Calls(6, lambda index: (index + 0 // (index - 2),)), 2)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    mended = DataLoader(Calls(6, lambda index: (index,)), 2)
    mended.load_state_dict(loader.state_dict())
    assert firsts(mended) == [2, 3, 4, 5]


def split_loader(size=20, split_seed=0, batch_size=4, world=2, **options):
    half = random_split(TensorDataset(np.arange(size)), [0.5, 0.5], seed=split_seed)[0]
    return DataLoader(half, batch_size, sampler=DistributedSampler(half, world, 0), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 22}, "dataset size 10, but this loader has 11"),
        ({"split_seed": 1}, "with split"),
        ({"batch_size": 5}, "batch size 4, but this loader has 5"),
        ({"drop_last": True}, "drop_last"),
        ({"world": 3}, "num_replicas=2.*num_replicas=3"),
    ],
)
def test_another_loaders_state_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        split_loader(**change).load_state_dict(split_loader().state_dict())


@pytest.mark.parametrize(
    ("argument", "saved", "loaded"),
    [
        ("sampler", [0, 1, 2], [3, 4, 5]),
        ("batch_sampler", [[0, 1], [2]], [[0], [1], [2]]),
        ("sampler", RandomSampler(range(6), True, 5), RandomSampler(range(6), True, 50)),
    ],
)
def test_another_samplers_state_is_refused(argument, saved, loaded):
    state = DataLoader(range(6), **{argument: saved}).state_dict()
    DataLoader(range(6), **{argument: saved}).load_state_dict(state)
    with pytest.raises(ValueError, match="was saved with"):
        DataLoader(range(6), **{argument: loaded}).load_state_dict(state)


@pytest.mark.parametrize(
    ("damage", "where"),
    [
        (lambda state: state.pop("seed"), "state"),
        (lambda state: state.update(seed=1.5), "state['seed']"),
        (lambda state: state.update(loader=None), "state['loader']"),
        (lambda state: state.update(sampler_epochs=[]), "state['sampler_epochs']"),
        (lambda state: state["progress"].pop("batches"), "state['progress']"),
        (lambda state: state["progress"].update(batches=-2), "state['progress']['batches']"),
        (lambda state: state["progress"].update(ahead=None), "state['progress']['ahead']"),
        (lambda state: state["progress"].update(cursors=[{}]), "state['progress']['cursors'][0]"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, where):
    loader, state = split_loader(seed=0), split_loader(seed=1).state_dict()
    damage(state)
    with pytest.raises(ValueError, match=re.escape(f"{where} is damaged")):
        loader.load_state_dict(state)
    assert loader.state_dict() == split_loader(seed=0).state_dict()


def test_another_version_is_refused():
    with pytest.raises(ValueError, match=r"version 1 or 2, got .* version 3"):
        split_loader().load_state_dict({**split_loader().state_dict(), "version": 3})


@pytest.mark.parametrize("stream", [Counting, Rewinds, StaysAtTheEnd])
@pytest.mark.parametrize("size", [6, 7])
def test_a_stream_resumes_at_every_step_with_other_workers(stream, size):
    options = {"num_workers": 2, "persistent_workers": True}
    check_every_step(lambda: DataLoader(stream(size), 3, **options), lambda: DataLoader(stream(size), 3))


@pytest.mark.parametrize(
    ("stream", "persistent"), [(Counting, False), (Rewinds, True), (StaysAtTheEnd, True), (ShufflesThenShards, True)]
)
def test_a_sharded_stream_resumes_at_every_step(stream, persistent):
    def make():
        return DataLoader(stream(7, shards=True), 2, num_workers=2, persistent_workers=persistent)

    check_every_step(make, make)


def test_a_stream_with_a_state_is_not_replayed():
    loader, resumed = DataLoader(Rewinds(10), 2), DataLoader(Rewinds(10), 2)
    list(islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    assert (firsts(resumed), resumed.dataset.reads) == ([8, 9], 2)


@pytest.mark.parametrize(("saved", "loaded"), [(2, 3), (2, 0), (0, 2)])
def test_a_sharded_stream_needs_the_same_worker_count(saved, loaded):
    loader, resumed = (DataLoader(Counting(12, shards=True), 2, num_workers=n) for n in (saved, loaded))
    next(iter(loader))
    with pytest.raises(ValueError, match="shards itself"):
        resumed.load_state_dict(loader.state_dict())
        list(resumed)


@pytest.mark.parametrize(("dataset", "options"), [(Noisy(9), {"sampler": Shuffles(9)}), (Counting(9), {})])
def test_a_state_of_version_1_loads(dataset, options):
    loader, resumed = (DataLoader(dataset, 2, **options) for _ in range(2))
    next(batches := iter(loader))
    state = loader.state_dict() | {"version": 1}
    del state["sampler_passes"]
    for cursor in state["progress"]["cursors"]:
        del cursor["changed"], cursor["memory"]
    resumed.load_state_dict(state)
    assert frozen(resumed) == frozen(batches)


def test_a_stream_that_has_become_too_short_is_refused():
    loader = DataLoader(iter(range(9)), 2)
    list(islice(loader, 3))
    (resumed := DataLoader(iter(range(5)), 2)).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="ends after 5 items"):
        list(resumed)
