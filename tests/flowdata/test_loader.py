import pickle
import threading
import time

import numpy as np
import pytest

from flowdata import DataLoader, Subset, TensorDataset, get_worker_info
from tests.flowdata.fixtures import Calls, Counting, firsts


def test_to_meets_each_array_and_batch_transform_the_whole():
    samples = [{"x": (np.ones(2), 3), "name": "cat"}]
    [batch] = DataLoader(samples, to=np.ndarray.tolist, batch_transform=lambda batch: [batch])
    assert batch == [{"x": [[[1, 1]], [3]], "name": ["cat"]}]


def test_without_a_batch_size_samples_come_as_they_are():
    assert list(DataLoader([(1, "a"), (2, "b")], None)) == [(1, "a"), (2, "b")]
    assert list(DataLoader(range(2), None, collate_fn=str, num_workers=1)) == ["0", "1"]


def test_datasets_get_python_ints():
    assert list(DataLoader(Calls(2, type), 2, shuffle=True, collate_fn=set)) == [{int}]


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_worker_info_and_worker_init_fn(method):
    started = {}

    def describe(index):
        info = get_worker_info()
        return info.id, info.num_workers, len(info.dataset), started[info.id]

    def init(worker):
        started[worker] = get_worker_info().seed

    one, two = DataLoader(Calls(2, describe), None, num_workers=2, worker_init_fn=init, worker_method=method)
    assert (one[:3], two[:3]) == ((0, 2, 2), (1, 2, 2))
    assert one[3] != two[3]
    assert get_worker_info() is None


def test_threads_end_with_the_iterator():
    before = set(threading.enumerate())
    batches = iter(DataLoader(range(50), num_workers=3, worker_method="thread"))
    workers = set(threading.enumerate()) - before
    del batches
    for worker in workers:
        worker.join(10)
    assert [worker.is_alive() for worker in workers] == [False] * 3


def test_prefetching_is_bounded():
    drawn = []
    sampler = (drawn.append(index) or index for index in range(100))
    batches = iter(DataLoader(range(100), sampler=sampler, num_workers=2, prefetch_factor=3))
    assert len(drawn) == 6
    next(batches)
    assert len(drawn) == 7


def test_out_of_order_batches_overtake_and_still_resume():
    release = threading.Event()
    dataset = Calls(6, lambda index: (index or release.wait(60) - 1,))
    loader = DataLoader(dataset, num_workers=2, worker_method="thread", in_order=False)
    batches = iter(loader)
    assert firsts([next(batches), next(batches)]) == [1, 3]
    release.set()
    resumed = DataLoader(dataset)
    resumed.load_state_dict(loader.state_dict())
    assert firsts(resumed) == sorted(firsts(batches)) == [0, 2, 4, 5]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_two_iterators_are_two_epochs(options):
    loader = DataLoader(TensorDataset(np.arange(20)), 4, shuffle=True, seed=0, **options)
    one, two = map(firsts, zip(*zip(loader, loader, strict=True), strict=True))
    assert sorted(one) == sorted(two) == list(range(20))
    assert one != two


def test_a_loader_with_live_workers_can_be_pickled():
    loader = DataLoader(range(9), 9, shuffle=True, num_workers=1, persistent_workers=True)
    list(loader)
    assert np.array_equal(list(pickle.loads(pickle.dumps(loader))), list(loader))


class Clock:
    """Stands in for `perf_counter`, so that the stats do not depend on how busy the machine is."""

    now = 1.0

    def spend(self, seconds, value=None):
        self.now += seconds
        return value


@pytest.mark.parametrize("slow", ["read", "transform", "collate", "transfer", "training"])
def test_stats_name_the_slow_stage(slow, monkeypatch):
    clock = Clock()
    for module in ("loader", "readers", "stats"):
        monkeypatch.setattr(f"flowdata.{module}.perf_counter", lambda: clock.now)
    cost = dict.fromkeys(["read", "transform", "collate", "transfer", "training"], 1) | {slow: 100}
    dataset = Calls(5, lambda index: dataset.transform(clock.spend(cost["read"], index)))
    dataset.transform = lambda value: clock.spend(cost["transform"], value)
    loader = DataLoader(
        Subset(dataset, range(5)),
        collate_fn=lambda samples: clock.spend(cost["collate"], np.array(samples)),
        to=lambda array: clock.spend(cost["transfer"], array),
    )
    for _ in loader:
        clock.spend(cost["training"])
    stats = loader.stats()
    assert (stats.batches, stats.elapsed, stats.waited) == (5, 520, 520 - 5 * cost["training"])
    assert stats.starved == (slow != "training")
    if slow != "training":
        assert (stats.slowest, getattr(stats, slow)) == (slow, pytest.approx(500))
        assert f"{slow} cost most" in str(stats)


def test_stats_include_the_workers_time():
    loader = DataLoader(Calls(4, lambda index: time.sleep(0.01) or index), num_workers=2)
    list(loader)
    assert loader.stats().read >= 0.04


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size to be an integer of 1 or more, got 0"),
        ({"num_workers": -1}, "num_workers"),
        ({"num_workers": 1, "prefetch_factor": 0}, "prefetch_factor"),
        ({"num_workers": 1, "timeout": -1}, "timeout"),
        ({"num_workers": 1, "multiprocessing_context": "spoon"}, "spoon"),
        ({"persistent_workers": True}, "num_workers > 0"),
        ({"shuffle": True, "sampler": [0]}, "got both"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "batch_sampler"),
        ({"batch_size": None, "drop_last": True}, "drop_last"),
        ({"seed": -1}, "seed"),
        ({"seed": 1, "generator": np.random.default_rng()}, "got both"),
        ({"to": "cuda"}, "function"),
        ({"worker_method": "fibre"}, "fibre"),
        ({"skip_errors": "yes"}, "skip_errors"),
        ({"dataset": Counting}, "got its class"),
        ({"dataset": 3}, "got a int"),
        ({"dataset": Counting(3), "shuffle": True}, "its own order"),
        ({"dataset": Counting(3), "skip_errors": True}, "map-style"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        iter(DataLoader(**{"dataset": range(3), **options}))


def test_the_batch_size_cannot_be_changed_in_vain():
    with pytest.raises(ValueError, match="new loader"):
        DataLoader(range(3)).batch_size = 2


def test_a_subclass_may_swap_the_batch_sampler_as_it_does_in_torch():
    loader = DataLoader(range(4), 2)
    object.__setattr__(loader, "batch_sampler", [[3], [2], [1]])
    assert (len(loader), [batch.tolist() for batch in loader]) == (3, [[3], [2], [1]])


def test_a_loader_can_be_rebuilt_from_its_attributes():
    loader = DataLoader(range(4))
    assert len(DataLoader(loader.dataset, num_workers=loader.num_workers, prefetch_factor=loader.prefetch_factor)) == 4
