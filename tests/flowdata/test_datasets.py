import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowcore as flow
from flowdata import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    StackDataset,
    Subset,
    TensorDataset,
    default_collate,
    random_split,
)
from tests.flowdata.fixtures import Counting, firsts, frozen


def table(size, start=0, dtype=np.float32):
    rows = np.arange(start, start + size)
    return TensorDataset(rows, np.outer(rows, [1, 2, 3, 4]).astype(dtype)[:, ::2])


class BatchesOnly(TensorDataset):
    def __getitem__(self, index):
        raise AssertionError("read sample by sample")

    __getbatch__ = TensorDataset.__getbatch__


@st.composite
def nested_datasets(draw, depth=3):
    kind = draw(st.sampled_from(["table", "subset", "concat"] if depth else ["table"]))
    if kind == "table":
        return table(draw(st.integers(1, 6)), draw(st.integers(0, 99)), draw(st.sampled_from(["f4", "f4", "i2"])))
    inner = draw(nested_datasets(depth - 1))
    if kind == "concat":
        return inner + draw(nested_datasets(depth - 1))
    indices = draw(st.lists(st.integers(-len(inner), len(inner) - 1), min_size=1, max_size=8))
    return Subset(inner, draw(st.sampled_from([list, tuple, np.array]))(indices))


@settings(derandomize=True, deadline=None, database=None)
@given(nested_datasets(), st.booleans(), st.data())
def test_the_whole_batch_path_equals_the_per_sample_path(dataset, stacked, data):
    dataset = StackDataset(a=dataset, b=table(len(dataset))) if stacked else dataset
    indices = data.draw(st.lists(st.integers(-len(dataset), len(dataset) - 1), min_size=1, max_size=10))
    expected = default_collate([dataset[i] for i in indices])
    assert frozen(DataLoader(dataset, batch_sampler=[indices])) == frozen([expected])


def test_the_whole_batch_path_reaches_through_containers():
    joined = ConcatDataset([BatchesOnly(np.arange(5)), BatchesOnly(np.arange(5, 12))])
    loader = DataLoader(StackDataset(Subset(joined, [11, 0, 6, 4, 5])), 3)
    assert [batch[0][0].tolist() for batch in loader] == [[11, 0, 6], [4, 5]]


@pytest.mark.parametrize("base", [TensorDataset, Subset, StackDataset, ConcatDataset])
def test_an_overridden_getitem_is_honoured(base):
    class Constant(base):
        def __getitem__(self, index):
            return (-1,)

    args = {Subset: (table(4), range(4)), StackDataset: (table(4),), ConcatDataset: ([table(4)],)}
    dataset = Constant(*args.get(base, (np.arange(4),)))
    assert firsts(DataLoader(dataset, 2)) == firsts(DataLoader(Subset(dataset, range(4)), 2)) == [-1] * 4


def test_a_custom_collate_fn_gets_samples():
    assert list(DataLoader(TensorDataset(np.arange(3)), 2, collate_fn=list)) == [[(0,), (1,)], [(2,)]]


def test_a_dataset_may_decline_a_batch():
    class Declines(TensorDataset):
        def __getbatch__(self, indices):
            assert indices.dtype == np.int64
            return NotImplemented if 0 in indices else [-indices]

    assert firsts(DataLoader(Declines(np.arange(4)), 2)) == [0, 1, -2, -3]


def test_changing_a_batch_leaves_the_dataset_alone():
    dataset = table(4)
    for rows, _ in DataLoader(dataset, 2):
        rows += 100
    assert dataset.tensors[0].tolist() == [0, 1, 2, 3]


def test_getitems_is_called_once_a_batch_through_containers():
    calls = []

    class Bulk(list):
        def __getitems__(self, indices):
            calls.append(indices)
            return [10 * index for index in indices]

    assert firsts(DataLoader(StackDataset(Subset(Bulk(range(9)), [8, 2, 5])), 2)) == [80, 20, 50]
    assert calls == [[8, 2], [5]]


@pytest.mark.parametrize(("lengths", "sizes"), [([3, 0, 8], [3, 0, 8]), ([0.3, 0.3, 0.4], [4, 3, 4])])
def test_random_split_partitions(lengths, sizes):
    parts = random_split(range(11), lengths, seed=0)
    assert [len(part) for part in parts] == sizes
    assert sorted(index for part in parts for index in part.indices) == list(range(11))
    assert parts[2].indices == random_split(range(11), lengths, seed=0)[2].indices
    assert parts[2].indices != random_split(range(11), lengths, seed=1)[2].indices


def test_a_split_takes_its_own_transform():
    class Numbers:
        transform = staticmethod(lambda number: 10 * number)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.transform(index + 1), index

    train, valid = random_split(ConcatDataset([Numbers(), Numbers()]), [3, 3], seed=0)
    plain, sibling = firsts(DataLoader(train, 3)), firsts(DataLoader(valid, 3))
    assert firsts(DataLoader(train.with_transform(lambda number: -number), 3)) == [x // -10 for x in plain]
    assert (firsts(DataLoader(train, 3)), firsts(DataLoader(valid, 3))) == (plain, sibling)


def test_with_transform_wraps_a_dataset_that_takes_none():
    split = Subset(TensorDataset(np.arange(4), np.arange(4)), [3, 1]).with_transform(np.square)
    assert (split[0], split.with_transform(np.negative)[0]) == ((9, 3), (-3, 3))


def test_streams_chain():
    assert firsts(DataLoader(Counting(2) + Counting(3), 2)) == [0, 1, 0, 1, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TensorDataset(np.ones(2), np.ones(3)), r"lengths \[2, 3\]"),
        (lambda: StackDataset([1], b=[1]), "got both"),
        (lambda: ConcatDataset([]), "got none"),
        (lambda: ConcatDataset([Counting(1)]), "Use ChainDataset"),
        (lambda: ConcatDataset([[1], [2]])[2], "out of range"),
        (lambda: ChainDataset([table(1)]), "Use ConcatDataset"),
        (lambda: random_split(range(5), [2, 2]), "sum to 5"),
        (lambda: random_split(range(5), [6, -1]), "sum to 5"),
        (lambda: random_split(range(5), [2, 3], 42), "pass seed="),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        make()


class Doubles:
    """Hands everything else on to the dataset inside."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return 2 * self.inner[index]


class InBulk(list):
    transform = None

    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("inner", [InBulk(range(4)), Subset(InBulk(range(4)), range(4))])
def test_a_wrapper_is_not_bypassed_through_its_getattr(inner):
    for dataset in Doubles(inner), Subset(Doubles(inner), range(4)):
        assert next(iter(DataLoader(dataset, 4))).tolist() == [0, 2, 4, 6]
    assert Subset(Doubles(inner), [3]).with_transform(str)[0] == "6"


def test_a_mask_is_not_taken_for_indices():
    with pytest.raises(TypeError, match="flatnonzero"):
        Subset(range(3), np.arange(3) > 0)


def test_a_flowcore_generator_fixes_splits_and_orders():
    def run(seed):
        generator = flow.Generator().manual_seed(seed)
        splits = [random_split(range(40), [30, 10], generator)[0] for _ in range(2)]
        assert splits[0].indices != splits[1].indices
        loaders = [
            flow.utils.data.DataLoader(splits[0], 30, shuffle=True, generator=generator),
            flow.utils.data.DataLoader(splits[0], 30, sampler=RandomSampler(splits[0], generator=generator)),
        ]
        return [tuple(batch.tolist()) for loader in loaders * 2 for batch in loader]

    assert run(42) == run(42)
    assert len({*run(42), *run(43)}) == 8
