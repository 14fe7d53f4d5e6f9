from itertools import islice

import numpy as np
import pytest

from flowdata import ChainDataset, DataLoader, IterableDataset, get_worker_info
from tests.flowdata.fixtures import Counting, firsts, frozen


@pytest.mark.parametrize("shards", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 3},
        {"num_workers": 2, "in_order": False},
        {"num_workers": 2, "worker_method": "thread"},
    ],
)
def test_each_item_comes_once(shards, options):
    assert sorted(firsts(DataLoader(Counting(23, shards), 4, **options))) == list(range(23))


def test_shards_take_turns():
    loader = DataLoader(Counting(7, shards=True), 2, num_workers=2)
    assert [batch[0].tolist() for batch in loader] == [[0, 2], [1, 3], [4, 6], [5]]


def test_a_plain_stream_is_the_same_with_workers():
    assert frozen(DataLoader(Counting(9), 2, seed=0, num_workers=2)) == frozen(DataLoader(Counting(9), 2, seed=0))


def test_only_one_worker_touches_a_plain_stream(tmp_path):
    class Logs(IterableDataset):
        def __iter__(self):
            with open(tmp_path / "log", "a") as log:
                log.write("opened\n")
            yield from range(5)

    assert len(list(DataLoader(Logs(), num_workers=3))) == 5
    assert (tmp_path / "log").read_text() == "opened\n"


def test_sharding_in_worker_init_fn():
    def shard(worker):
        info = get_worker_info()
        info.dataset.numbers = lambda: range(worker, 10, info.num_workers)

    assert sorted(firsts(DataLoader(Counting(10), 2, num_workers=3, worker_init_fn=shard))) == list(range(10))


def test_a_stream_that_asks_only_once_stays_sharded():
    class Remembers(Counting):
        share = None

        def numbers(self):
            self.share = self.share or super().numbers()
            return self.share

    loader = DataLoader(ChainDataset([Remembers(6, shards=True)]), num_workers=2, persistent_workers=True)
    assert sorted(firsts(loader)) == sorted(firsts(loader)) == list(range(6))


@pytest.mark.parametrize("first_shards", [False, True])
def test_a_chain_of_plain_and_sharded_streams(first_shards):
    chain = Counting(6, first_shards) + Counting(6, not first_shards)
    assert sorted(firsts(DataLoader(chain, 2, num_workers=2))) == sorted([*range(6)] * 2)


def test_a_stream_may_shard_a_chain_of_plain_ones():
    class Shares(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return islice(Counting(5) + Counting(4), info.id, None, info.num_workers)

    assert sorted(firsts(DataLoader(Shares(), 2, num_workers=2))) == sorted([*range(5), *range(4)])


def test_a_shard_may_be_empty():
    assert firsts(DataLoader(Counting(1, shards=True), 2, num_workers=3)) == [0]


def test_length_drop_last_and_no_batching():
    class Five(IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            return iter(range(5))

    for options, expected in [({}, 3), ({"drop_last": True}, 2)]:
        loader = DataLoader(Five(), 2, **options)
        assert len(loader) == len(list(loader)) == expected
    assert list(DataLoader(Five(), None, num_workers=1)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_error_names_the_item_and_ends_the_epoch(num_workers):
    class Breaks(IterableDataset):
        def __iter__(self):
            yield from range(3)
            raise KeyError("gone")

    batches = iter(DataLoader(Breaks(), 2, num_workers=num_workers))
    next(batches)
    with pytest.raises(KeyError, match="item 3 of Breaks"):
        next(batches)
    with pytest.raises(RuntimeError, match="ended with an error"):
        next(batches)


class OwnIterator(IterableDataset):
    def __iter__(self):
        self.left = 5
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left


def test_a_stream_or_sampler_may_be_its_own_iterator():
    assert [batch.tolist() for batch in DataLoader(OwnIterator(), 2)] == [[4, 3], [2, 1], [0]]
    assert [batch.tolist() for batch in DataLoader(range(5), 2, sampler=OwnIterator())] == [
        [4, 3],
        [2, 1],
        [0],
    ]


class ShufflesThenShards(Counting):
    def numbers(self):
        info = get_worker_info()
        return np.random.default_rng(info.seed - info.id).permutation(self.size)[info.id :: info.num_workers]


def test_workers_share_a_base_seed_that_changes_with_the_epoch():
    loader = DataLoader(ShufflesThenShards(20), 2, num_workers=2, seed=0)
    first, second = firsts(loader), firsts(loader)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
