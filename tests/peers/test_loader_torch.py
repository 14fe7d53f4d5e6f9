"""flowdata beside torch.utils.data: the same results, and torch's own pieces as arguments."""

import collections
import inspect
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data as theirs

import flowdata as ours
from flowdata.arrays import map_leaves
from tests.flowdata.fixtures import Calls, Counting, firsts, frozen, run_python
from tests.flowdata.test_resume import check_every_step

# JAX, once another test has started it, and Python both warn at any fork.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

Pair = collections.namedtuple("Pair", "image label")


def exactly(batches):
    def describe(leaf):
        return (leaf.dtype, leaf.shape, leaf.tolist()) if isinstance(leaf, torch.Tensor) else leaf

    return [(type(batch), map_leaves(describe, batch)) for batch in batches]


@pytest.mark.parametrize("name", ours.__all__)
def test_torchs_arguments_come_first_with_their_defaults(name):
    mine, torchs = (inspect.signature(getattr(module, name)).parameters for module in (ours, theirs))
    assert list(mine)[: len(torchs)] == list(torchs)
    for key in torchs.keys() - {"generator"}:
        assert (mine[key].default, mine[key].kind) == (torchs[key].default, torchs[key].kind)


def test_torchs_sampler_with_a_generator_resumes_at_every_step():
    def make():
        sampler = theirs.RandomSampler(range(7), generator=torch.Generator().manual_seed(1))
        return ours.DataLoader(range(7), 3, sampler=sampler)

    check_every_step(make, make)


def test_a_stream_with_a_torch_generator_and_a_tensor_to_shuffle_resumes_at_every_step():
    class Stream(theirs.IterableDataset):
        def __init__(self):
            self.generator, self.order = torch.Generator().manual_seed(1), torch.arange(7)

        def __iter__(self):
            self.order = self.order[torch.randperm(7)]
            return (number + torch.rand(1, generator=self.generator) for number in self.order)

    check_every_step(*[lambda: ours.DataLoader(Stream(), 3)] * 2)


@pytest.mark.parametrize("first_shards", [False, True])
def test_torchs_chain_of_plain_and_sharded_streams(first_shards):
    class Stream(Counting, theirs.IterableDataset):
        pass

    chain = theirs.ChainDataset([Stream(6, first_shards), Stream(6, not first_shards)])
    assert sorted(firsts(ours.DataLoader(chain, 2, num_workers=2))) == sorted([*range(6)] * 2)


def test_large_sums_round_alike_with_and_without_workers():
    dataset, threads = Calls(8, lambda _: torch.rand(3, 300, 300).mean()), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        alone = frozen(ours.DataLoader(dataset, 4, seed=0))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    assert alone == frozen(ours.DataLoader(dataset, 4, seed=0, num_workers=1))


SAMPLES = {
    "tuple": lambda i: (torch.full((2, 3), i), i, i / 2, i > 1, f"n{i}"),
    "named": lambda i: Pair(torch.tensor(i, dtype=torch.uint8), np.float32(i)),
    "dict": lambda i: {"label": i, "x": [torch.ones(2), np.arange(3)], "name": "a"},
    "large strided": lambda i: (torch.arange(12_000.0).view(40, 100, 3).permute(2, 0, 1) + i, i),
    "large bfloat16": lambda i: torch.full((9000,), i, dtype=torch.bfloat16),
    "large mixed": lambda i: torch.full((9000,), i, dtype=torch.float32 if i % 2 else torch.int32),
}


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_batches_equal_torchs(sample, num_workers):
    dataset = Calls(5, sample)
    expected = exactly(theirs.DataLoader(dataset, 2))
    assert exactly(ours.DataLoader(dataset, 2, num_workers=num_workers)) == expected


def test_to_gives_torchs_batches_from_numpy_samples():
    dataset = Calls(5, lambda i: (np.full(3, i, np.float32), i, i / 2, "a"))
    assert exactly(ours.DataLoader(dataset, 2, to=torch.as_tensor)) == exactly(theirs.DataLoader(dataset, 2))


@pytest.mark.parametrize("library", [ours, theirs])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_containers_equal_torchs(library, dtype):
    def build(data):
        table = data.TensorDataset(torch.arange(24).view(8, 3).to(dtype), torch.arange(8))
        joined = data.ConcatDataset([table, data.Subset(table, torch.tensor([7, 1, 4]))])
        return data.StackDataset(a=data.Subset(joined, [10, 0, 9, 3, 8]), b=data.Subset(table, range(5)))

    assert exactly(ours.DataLoader(build(library), 3)) == exactly(theirs.DataLoader(build(theirs), 3))
    assert exactly(theirs.DataLoader(build(library), 3)) == exactly(theirs.DataLoader(build(theirs), 3))


def test_labels_follow_the_tensors_on_the_whole_batch_path():
    dataset = ours.TensorDataset(torch.ones(4, 2), np.arange(4))
    assert exactly(ours.DataLoader(dataset, 4)) == exactly([theirs.default_collate(list(dataset))])


def test_a_collate_error_names_both_shapes():
    with pytest.raises(RuntimeError, match=r"sample\[0\] has shape \(2,\) .* shape \(3,\)"):
        ours.default_collate([(torch.ones(2),), (torch.ones(3),)])


@pytest.mark.parametrize("size", [1, 10, 11])
@pytest.mark.parametrize("drop_last", [False, True])
def test_distributed_shares_equal_torchs(size, drop_last):
    for rank in range(4):
        args = range(size), 4, rank, False, 0, drop_last
        assert list(ours.DistributedSampler(*args)) == list(theirs.DistributedSampler(*args))


def test_the_rank_comes_from_a_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
    try:
        assert list(ours.DistributedSampler(range(6), shuffle=False)) == [2, 5]
    finally:
        torch.distributed.destroy_process_group()


def draws_from_torch():
    held = torch.Generator()
    return Calls(10, lambda i: (i, torch.rand(2), torch.rand(2, generator=held), random.random()))


SAMPLERS = {
    "random": lambda: theirs.RandomSampler(range(10)),
    "generator": lambda: theirs.SubsetRandomSampler(range(7), torch.Generator().manual_seed(1)),
    "weighted": lambda: theirs.WeightedRandomSampler([1.0] * 10, 8),
    "distributed": lambda: theirs.DistributedSampler(range(10), 2, 1),
}


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_torchs_samplers_resume_at_every_step(sampler):
    def make():
        return ours.DataLoader(draws_from_torch(), batch_sampler=theirs.BatchSampler(sampler(), 3, False))

    check_every_step(make, make)


def test_torchs_draws_are_the_same_with_workers_and_leave_the_main_stream_alone():
    before = torch.get_rng_state()
    runs = [frozen(ours.DataLoader(draws_from_torch(), 3, True, num_workers=n, seed=0)) for n in (0, 1, 3)]
    assert runs[0] == runs[1] == runs[2]
    assert torch.equal(torch.get_rng_state(), before)


def test_torchs_seed_and_generator_decide_the_order():
    def orders(seed):
        given = ours.DataLoader(range(20), 20, True, generator=torch.Generator().manual_seed(seed))
        drawn = ours.DataLoader(range(20), 20, True)
        torch.manual_seed(seed)
        return [*frozen(given), *frozen(drawn), ours.random_split(range(20), [10, 10])[0].indices]

    assert orders(1) == orders(1)
    assert all(one != two for one, two in zip(orders(1), orders(2), strict=True))


def test_a_seed_gives_the_same_order_without_torch():
    output = run_python("import flowdata; print([int(b[0]) for b in flowdata.DataLoader(range(20), 1, True, seed=3)])")
    assert json.loads(output) == [int(batch[0]) for batch in ours.DataLoader(range(20), 1, True, seed=3)]


def test_torch_imported_inside_the_dataset_is_seeded_too():
    output = run_python("""
        from flowdata import DataLoader
        from tests.flowdata.fixtures import Calls
        for workers in (1, 0):
            dataset = Calls(2, lambda _: __import__("torch").rand(1).item())
            print(list(DataLoader(dataset, seed=0, num_workers=workers)))
    """)
    first, second = output.splitlines()
    assert first == second


@pytest.mark.parametrize(("shards", "method"), [(False, "fork"), (True, "fork"), (True, "spawn")])
def test_torchs_iterable_dataset_and_worker_info(shards, method):
    get_worker_info = theirs.get_worker_info

    class Stream(theirs.IterableDataset):
        def __iter__(self):
            info = get_worker_info() if shards else None
            return ((i, os.getpid()) for i in (range(info.id, 9, info.num_workers) if info else range(9)))

    batches = list(ours.DataLoader(Stream(), num_workers=2, multiprocessing_context=method))
    assert firsts(batches) == list(range(9))
    assert len({pid.item() for _, pid in batches}) == 1 + shards


def test_torchs_collate_stays_out_of_dev_shm():
    def collate(samples):
        return theirs.default_collate(samples).is_shared()

    assert list(ours.DataLoader(torch.ones(2, 9), 2, num_workers=1, collate_fn=collate)) == [False]


def test_under_spawn_only_shared_tensors_are_shared():
    private, shared = torch.zeros(1), torch.zeros(1).share_memory_()
    dataset = Calls(1, lambda _: private.add_(1) + shared.add_(1))
    assert next(iter(ours.DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))) == 2
    assert (private.item(), private.is_shared(), shared.item()) == (0, False, 1)


def test_kept_tensors_keep_their_slots():
    dataset = Calls(40, lambda i: torch.full((10_000,), i))
    kept = [batch[0, 5:7] for batch in ours.DataLoader(dataset, num_workers=1)]
    assert "memfd:flowdata" in Path("/proc/self/maps").read_text()
    assert torch.stack(kept).tolist() == [[i, i] for i in range(40)]


@pytest.mark.parametrize("accelerator", [False, True])
def test_pin_memory_reaches_whatever_can_be_pinned(monkeypatch, accelerator):
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: accelerator)
    [batch] = ours.DataLoader([{"a": [Pinnable(), 1]}], None, pin_memory=True)
    assert (batch["a"] == ["pinned", 1]) == accelerator


def test_worker_init_fn_finds_the_workers_seed_in_torch():
    def check(worker):
        assert torch.initial_seed() == theirs.get_worker_info().seed

    assert len(list(ours.DataLoader(range(2), num_workers=2, worker_init_fn=check))) == 2
