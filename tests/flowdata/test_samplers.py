import os
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowdata import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from flowdata.order import is_stock

quick = settings(derandomize=True, deadline=None, database=None, max_examples=50)


@pytest.fixture
def environ(monkeypatch):
    for name in os.environ:
        if name.startswith(("RANK", "WORLD_SIZE", "OMPI_", "PMI_", "SLURM_")):
            monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@quick
@given(st.integers(0, 30), st.integers(1, 9), st.booleans())
def test_the_loader_batches_as_its_batch_sampler_does(size, batch_size, drop_last):
    sampler = BatchSampler(SequentialSampler(range(size)), batch_size, drop_last)
    loader = DataLoader(range(size), batch_size, drop_last=drop_last)
    assert [batch.tolist() for batch in loader] == list(sampler)
    assert len(loader) == len(list(sampler))
    assert [i for batch in sampler for i in batch] == list(range(size - size % batch_size * drop_last))


def test_random_sampler_exhausts_the_dataset_before_it_repeats():
    order = list(RandomSampler(range(20), num_samples=45, seed=0))
    assert sorted(order[:20]) == sorted(order[20:40]) == list(range(20))
    assert order[:20] != order[20:40]
    assert len(order) == 45


def test_a_long_dataset_is_still_read_by_arrays_and_listed_in_pieces(monkeypatch):
    monkeypatch.setattr("flowdata.order._LONGEST_LISTED", 10)
    monkeypatch.setattr("flowdata.samplers._PIECE", 7)
    assert is_stock(BatchSampler(RandomSampler(range(30)), 4, False))
    assert not is_stock(BatchSampler(RandomSampler(range(30), num_samples=31), 4, False))
    assert list(SequentialSampler(range(30))) == list(range(30))


def test_an_endless_random_sampler_is_lazy():
    loader = DataLoader(range(5), 100, sampler=RandomSampler(range(5), True, 10**15), seed=0)
    assert [set(batch.tolist()) for batch in islice(loader, 2)] == [set(range(5))] * 2


def test_a_seeded_sampler_repeats_and_its_passes_differ():
    one, two = (SubsetRandomSampler(range(100, 130), seed=3) for _ in range(2))
    passes = [list(one), list(one)]
    assert passes == [list(two), list(two)]
    assert passes[0] != passes[1]
    assert sorted(passes[0]) == list(range(100, 130))


def test_keys_need_not_be_numbers():
    dataset = {("a", 1): 1, ("b", 2): 2}
    assert sorted(next(iter(DataLoader(dataset, 2, sampler=SubsetRandomSampler(list(dataset)))))) == [1, 2]


def test_weighted_sampler_follows_the_weights():
    counts = np.bincount(list(WeightedRandomSampler([1, 0, 3], 8000, seed=0)))
    assert counts[1] == 0
    assert counts[2] / counts[0] == pytest.approx(3, rel=0.1)
    assert sorted(WeightedRandomSampler([1, 0, 300], 2, replacement=False, seed=0)) == [0, 2]


@quick
@given(st.integers(0, 30), st.integers(1, 7))
def test_ranks_share_out_every_epoch(size, world):
    def epochs(**options):
        samplers = [DistributedSampler(range(size), world, rank, **options) for rank in range(world)]
        for _ in range(2):
            shares = [list(sampler) for sampler in samplers]
            assert list(map(len, shares)) == list(map(len, samplers))
            yield set(map(len, shares)), sorted(index for share in shares for index in share)

    for _, indices in epochs(pad=False):
        assert indices == list(range(size))
    for lengths, indices in epochs():
        assert (lengths, set(indices)) == ({-(-size // world)}, set(range(size)))
    for lengths, indices in epochs(drop_last=True):
        assert (lengths, len(set(indices))) == ({size // world}, len(indices))


def test_distributed_sampler_reshuffles_with_or_without_set_epoch():
    def epochs(numbers):
        sampler = DistributedSampler(range(40), 2, 1)
        loader = DataLoader(range(40), 20, sampler=sampler)
        for number in numbers:
            if number is not None:
                sampler.set_epoch(number)
            yield next(iter(loader)).tolist()

    first, second = epochs([None, None])
    assert first != second
    assert list(epochs([1, 0])) == [second, first]


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ({}, (0, 1)),
        ({"RANK": 2, "WORLD_SIZE": 4}, (2, 4)),
        ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4}, (2, 4)),
        ({"PMI_RANK": 2, "PMI_SIZE": 4}, (2, 4)),
        ({"SLURM_PROCID": 2, "SLURM_NTASKS": 4, "SLURM_JOB_ID": 9, "SLURM_STEP_ID": 0}, (2, 4)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_JOB_ID": 9}, (0, 1)),
        ({"SLURM_PROCID": 1, "SLURM_NTASKS": 2, "RANK": 5, "WORLD_SIZE": 8}, (5, 8)),
    ],
)
def test_the_rank_comes_from_the_launcher(environ, variables, found):
    environ(variables)
    sampler = DistributedSampler(range(10))
    assert (sampler.rank, sampler.num_replicas) == found


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomSampler([]), "empty"),
        (lambda: RandomSampler([1], num_samples=0), "num_samples"),
        (lambda: WeightedRandomSampler([1, -1], 1), "0 or more"),
        (lambda: WeightedRandomSampler([1, 0], 2, replacement=False), "2 or more weights"),
        (lambda: DistributedSampler([1], 2, 2), "from 0 to 1"),
        (lambda: DistributedSampler([1], 2), "Pass rank="),
        (lambda: BatchSampler([1], 1.5, False), "batch_size"),
    ],
)
def test_bad_arguments(environ, make, message):
    with pytest.raises(ValueError, match=message):
        make()
