import pickle
import random

import numpy as np
import pytest

import flowcore as flow
from flowdata import DataLoader, DistributedSampler, RandomSampler, TensorDataset
from flowdata.seeding import Generators
from tests.flowdata.fixtures import Calls, Noisy, firsts, frozen, run_python


class Shuffles:
    """A sampler that knows nothing of flowdata, and draws as it goes."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        left = list(range(self.size))
        while left:
            yield left.pop((random.randrange(99) + np.random.randint(99)) % len(left))


def two_epochs(seed=5, **options):
    loader = DataLoader(Noisy(22), 4, shuffle=True, seed=seed, **options)
    return [frozen(loader), frozen(loader)]


@pytest.mark.parametrize(
    ("method", "num_workers", "persistent"),
    [("fork", 1, False), ("fork", 3, False), ("fork", 2, True), ("forkserver", 2, False), ("spawn", 2, True)],
)
def test_one_seed_gives_the_same_bytes_for_any_workers(method, num_workers, persistent):
    options = {
        "multiprocessing_context": method,
        "num_workers": num_workers,
        "persistent_workers": persistent,
    }
    assert two_epochs(**options) == two_epochs()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_no_draw_repeats_across_epochs_seeds_or_a_repeated_index(options):
    draws = []
    for seed in (0, 1):
        loader = DataLoader(Noisy(1), 2, sampler=[0] * 6, seed=seed, **options)
        draws += [batch[1] for _ in range(2) for batch in loader]
    assert np.unique(draws).size == np.size(draws)


def test_ranks_with_one_seed_draw_differently():
    dataset = Noisy(8)
    loaders = [DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 2, rank), seed=0) for rank in (0, 1)]
    assert np.intersect1d(*(next(iter(loader))[1] for loader in loaders)).size == 0


def test_threads_give_the_same_order():
    def order(**options):
        return firsts(DataLoader(Noisy(22), 4, shuffle=True, seed=5, **options))

    assert order(num_workers=3, worker_method="thread") == order()


def test_the_main_process_streams_are_undisturbed():
    def draws(load):
        random.seed(1)
        np.random.seed(1)
        dataset = Noisy(8)
        held = dataset.held["numpy"][0] = np.random.default_rng(1)
        loader = DataLoader(dataset, 2, sampler=Shuffles(8), seed=0, batch_transform=lambda _: random.random())
        # Normal draws come in pairs, so every other step leaves one cached.
        return [(random.gauss(), np.random.randn(), held.random()) for _ in (loader if load else range(4))]

    assert draws(load=True) == draws(load=False)


def test_a_dataset_that_seeds_numpy_itself_gets_the_usual_numbers():
    dataset = Calls(3, lambda index: (np.random.seed(index), np.random.rand())[1:])
    assert firsts(DataLoader(dataset, 3)) == [np.random.RandomState(index).rand() for index in range(3)]


def test_a_foreign_sampler_runs_under_the_epochs_seed():
    def orders(seed, **options):
        loader = DataLoader(Noisy(20), 3, sampler=Shuffles(20), seed=seed, **options)
        return firsts(loader), firsts(loader)

    first, second = orders(1)
    assert (first, second) == orders(1, num_workers=2)
    assert first != second
    assert first != orders(2)[0]


def test_a_samplers_own_generator_decides_its_order():
    def order(sampler_seed, loader_seed):
        sampler = RandomSampler(range(20), generator=np.random.default_rng(sampler_seed))
        return frozen(DataLoader(range(20), 5, sampler=sampler, seed=loader_seed))

    assert order(1, 1) == order(1, 2) != order(2, 1)


def test_batch_transform_is_seeded():
    def draws(seed):
        dataset = TensorDataset(np.zeros(3))
        return list(DataLoader(dataset, seed=seed, batch_transform=lambda _: np.random.rand()))

    assert draws(0) == draws(0) != draws(1)
    assert len(set(draws(0))) == 3


def test_without_torch_the_seed_comes_from_numpy():
    output = run_python("""
        import sys, numpy as np
        from flowdata import DataLoader, RandomSampler, random_split
        for seed in (0, 0, 1):
            np.random.seed(seed)
            print(*DataLoader(range(12), 12, True), end=" ")
            print(*RandomSampler(range(12)), *random_split(range(12), [6, 6])[0].indices)
        assert not {"torch", "jax", "flowcore", "flowvision", "cloudpickle"} & set(sys.modules)
    """)
    first, again, other = output.splitlines()
    assert first == again != other


def test_a_notebooks_globals_draw_the_same_under_spawn():
    output = run_python("""
        import numpy as np
        from random import random, uniform
        from numpy.random import rand
        from flowdata import DataLoader
        from tests.flowdata import fixtures

        rng = np.random.default_rng()
        class Samples(list):
            def __init__(self):
                super().__init__(range(100))
                self.held = np.random.default_rng()
            def __getitem__(self, index):
                held = rng, self.held, fixtures.SHARED_RNG
                return random(), uniform(0, 1), rand(), [each.random() for each in held]

        for options in ({}, {"num_workers": 1, "multiprocessing_context": "spawn"}):
            print(list(DataLoader(Samples(), None, sampler=[0, 1], seed=0, **options)))
    """)
    inline, spawned = output.splitlines()
    assert inline == spawned


def test_flowcores_draws_belong_to_the_batch():
    import flowcore as flow

    dataset, before = Calls(4, lambda _: (flow.rand(1).item(),)), flow.get_rng_state()
    loaders = [DataLoader(dataset, num_workers=count, seed=0) for count in (0, 2)]
    inline, forked = ([*firsts(loader), *firsts(loader)] for loader in loaders)
    assert inline == forked
    assert len(set(inline)) == 8
    assert flow.get_rng_state() == before


def test_a_bookmark_takes_back_every_draw():
    held = np.random.default_rng(0)

    def draw():
        return [random.gauss(), held.random(), *np.random.randn(701), flow.rand(1).item()]

    draw()
    rewind = Generators({"held": held}).bookmark()
    first = draw()
    rewind()
    assert draw() == first != draw()


def test_seeding_leaves_both_twisters_whole_and_unrelated():
    def states():
        _, words, position, has_spare, _ = np.random.get_state()
        assert (random.getstate()[1][-1], position, has_spare, random.getstate()[2]) == (624, 624, 0, None)
        np.random.standard_normal(), random.gauss()
        return [*random.getstate()[1][:-1], *words]

    generators = pickle.loads(pickle.dumps(Generators({})))
    drawn = np.array([generators.borrow(seed, states) for seed in (0, 1, 2**32, 0)])
    assert (drawn[0] == drawn[3]).all()
    assert np.unique(drawn[:3]).size == drawn[:3].size
    assert abs(np.bitwise_count(drawn).mean() - 16) < 0.2


def test_neighbouring_seeds_give_independent_bits():
    def first_words():
        return [random.getrandbits(32), random.getrandbits(32), *np.random.randint(2**32, size=2, dtype=np.int64)]

    generators, count = Generators({}), 4096
    words = np.array([generators.borrow(seed, first_words) for seed in range(count + 1)], np.uint32)
    signs = np.unpackbits(words.view(np.uint8), 1) * 2.0 - 1
    pairs = np.hstack([signs[1:], signs[:-1], np.ones((count, 1))])
    assert abs(pairs.T @ pairs - count * np.eye(257)).max() < 5.5 * count**0.5
