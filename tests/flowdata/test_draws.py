"""A sample's own draws are the same on every path that can read it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowcore as flow
from flowdata import ConcatDataset, DataLoader, Dataset, IterableDataset, StackDataset, Subset, draws
from flowdata.seeding import Place
from tests.flowdata.fixtures import Calls, frozen, one_by_one


def two_views(count):
    return np.hstack([draws.current(count).uniform(2), draws.current(count).uniform(1)])


class Drawing(Dataset):
    def __init__(self, size, whole=True):
        self.size, self.whole, self.transform = size, whole, two_views

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.transform(1)[0]

    def __getbatch__(self, indices):
        batch = self.transform(len(indices))
        return batch if self.whole else NotImplemented


class DrawingStream(IterableDataset):
    def __iter__(self):
        return (two_views(1)[0] for _ in range(23))


def fresh(count):
    return draws.draws_at(Place(1, 2, 3), count, "sample", lambda: 4)


def rows(dataset, batch_size=8, **options):
    return np.concatenate(list(DataLoader(dataset, batch_size, seed=0, **options)))


@pytest.mark.parametrize(
    "build",
    [
        lambda part: part,
        lambda part: Subset(part, [3, 3, 9, 1] * 5).with_transform(lambda count: two_views(count) * 2),
        lambda part: ConcatDataset([Subset(part, range(7)), ConcatDataset([part, Drawing(5)])]),
        lambda part: ConcatDataset([part, Drawing(9, whole=False)]),
        lambda part: StackDataset(part, part),
    ],
)
def test_whole_batches_and_single_samples_draw_alike(build):
    dataset = build(Drawing(20))
    whole, single = (DataLoader(dataset, 8, True, seed=0, collate_fn=collate) for collate in (None, one_by_one))
    assert frozen(whole) == frozen(single)


@pytest.mark.parametrize("dataset", [Drawing(23), Drawing(23, whole=False), DrawingStream()])
@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}])
def test_draws_do_not_depend_on_workers_batch_size_or_resuming(dataset, options):
    expected = rows(dataset)
    assert np.unique(expected).size == 23 * 3
    np.testing.assert_array_equal(rows(dataset, 5, **options), expected)
    loader, resumed = DataLoader(dataset, 8, seed=0), DataLoader(dataset, 8, **options)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    np.testing.assert_array_equal(np.concatenate(list(resumed)), expected[8:])
    assert not np.isin(np.concatenate(list(resumed)), expected).any()


@pytest.mark.parametrize("key", [int, str, lambda i: (i, "left"), lambda i: Path(f"{i}.jpg"), lambda i: [i, 0]])
def test_ranks_draw_differently_whatever_their_keys(key):
    dataset = Calls(4, lambda _: np.append(two_views(1), np.random.rand()))
    first, second = (rows(dataset, sampler=[key(rank), key(rank + 2)]) for rank in (0, 1))
    assert not np.isin(first, second).any()
    np.testing.assert_array_equal(rows(dataset, sampler=[key(0), key(2)], num_workers=1), first)


def test_collation_and_batch_transform_have_draws_of_their_own():
    def extend(batch):
        return np.hstack([batch, two_views(len(batch))])

    options = {"collate_fn": lambda samples: extend(np.stack(samples)), "batch_transform": extend}
    expected = rows(Drawing(20), **options)
    assert np.unique(expected).size == 20 * 9
    np.testing.assert_array_equal(rows(Drawing(20), num_workers=2, worker_method="thread", **options), expected)


def test_another_count_than_the_scopes_gives_new_streams_that_repeat():
    clips = Calls(6, lambda _: two_views(4))
    assert np.unique(rows(clips)).size == 6 * 4 * 3
    np.testing.assert_array_equal(rows(clips, 2, num_workers=2, worker_method="thread"), rows(clips))


def test_outside_a_loader_the_global_seed_decides_and_is_used_only_by_a_draw():
    first, second = two_views(5), two_views(5)
    flow.manual_seed(0)
    draws.current(5).select([1, 2])
    np.testing.assert_array_equal(two_views(5), first)
    assert not np.isin(first, second).any()


@given(st.lists(st.tuples(st.lists(st.integers(0, 5), unique=True), st.integers(0, 3)), max_size=6))
def test_a_selection_shares_its_counters(steps):
    expected, streams, used = fresh(6).uniform(20), fresh(6), np.zeros(6, int)
    for chosen, columns in steps:
        chosen = np.array(chosen, int)
        got = streams.select(slice(None, None, -1)).select(5 - chosen).uniform(columns)
        assert got.tolist() == [expected[row, used[row] : used[row] + columns].tolist() for row in chosen]
        used[chosen] += columns
    np.testing.assert_array_equal(streams.uniform(1)[:, 0], expected[range(6), used])


def test_threads_can_share_out_a_batch():
    def read(row):
        with streams.select([row]).active():
            return two_views(1)[0]

    streams = fresh(64)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(read, range(64))), fresh(64).uniform(3))


def test_draws_are_uniform_and_uncorrelated():
    values = rows(Drawing(20000), 500)
    assert values.min() >= 0 and values.max() < 1
    assert np.histogram(values, 10, (0, 1))[0] == pytest.approx(6000, abs=300)
    assert np.corrcoef(np.hstack([values[1:], values[:-1]]).T) == pytest.approx(np.eye(6), abs=0.03)


@pytest.mark.parametrize("columns", [0, 1, 24, 25])
def test_one_sample_draws_what_its_row_of_a_batch_does(columns):
    whole, parts = (draws.draws_at(Place(2**52, 1, 7), 3, "sample", lambda: -5) for _ in range(2))
    alone = draws.draws_at(Place(2**52, 1, 9), 1, "sample", lambda: -5)
    for _ in range(3):
        expected = whole.uniform(columns)[2:]
        np.testing.assert_array_equal(parts.select(slice(2, 3)).uniform(columns), expected, strict=True)
        np.testing.assert_array_equal(alone.uniform(columns), expected, strict=True)


def test_a_seed_keeps_its_order_and_its_draws_in_every_release():
    """A stored state holds only the seed, so a change here needs a new version of it."""

    class Marked:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return index * 100 + int(draws.current(1).uniform(1)[0, 0] * 100)

    loader = DataLoader(Marked(), 8, shuffle=True, seed=3)
    assert next(iter(loader)).tolist() == [356, 632, 174, 594, 769, 40, 465, 253]
    assert next(iter(loader)).tolist() == [411, 185, 232, 567, 668, 341, 759, 89]
