"""One job of two real ranks runs each function in SCENES, and the tests look at what the ranks saved."""

import sys
from pathlib import Path

import numpy as np
import pytest

import flowcore as flow
from flowcore import distributed, nn
from tests import ranks
from tests.flowcore.support import Train, assert_close

SIZES = [8, 5, 1, 8]
"""Of the global batches. Two ranks split the second unevenly, and rank 0 gets none of the third."""


def share(array):
    rank, size = distributed.get_rank(), distributed.get_world_size()
    return array[len(array) * rank // size : len(array) * (rank + 1) // size]


def batch(size, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(size, 1, 6, 6)).astype(np.float32), rng.integers(3, size=size)


def parallel(*middle, **settings):
    flow.manual_seed(distributed.get_rank())  # The graph has to make the ranks' weights agree.
    graph = Train(nn.Sequential(nn.Conv2d(1, 2, 3), *middle, nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)), **settings)
    graph.config.enable_data_parallel()
    return graph


def state(graph):
    return {name: tensor.numpy().copy() for name, tensor in graph.model.state_dict().items()}


def uneven():
    graph = parallel(weight_decay=0.01)
    graph._optimizers[0].param_groups[0]["clip_grad_max_norm"] = 0.5
    losses = [graph(*map(share, batch(size, seed))).item() for seed, size in enumerate(SIZES)]
    return state(graph), losses


def statistics():
    graph = parallel(nn.BatchNorm2d(2), nn.Dropout(0.1))
    graph(*map(share, batch(5)))
    first = state(graph)
    graph(*map(share, batch(1)))
    return first, state(graph), flow.get_rng_state()[1]


def bad_label():
    graph = parallel(nn.BatchNorm2d(2))
    images, labels = batch(8)
    graph(share(images), share(labels))
    before = state(graph)
    with pytest.raises(IndexError) as error:
        graph(share(images), share(np.array([*labels[:-1], 7])))
    after = state(graph)
    graph(share(images), share(labels))
    return str(error.value), before, after, state(graph)


def overflow():
    graph, scaler = parallel(), flow.amp.GradScaler(16)
    graph.config.enable_amp()
    graph.set_grad_scaler(scaler)
    images, labels = batch(8)
    graph(share(images), share(labels))
    before, images[-1] = state(graph), 1e6
    graph(share(images), share(labels))
    return before, state(graph), scaler.get_scale()


def draws():
    class Noisy(Train):
        def build(self, inputs, labels):
            super().build(inputs, labels)
            return flow.rand(4)

    flow.manual_seed(0)
    graph = Noisy(nn.Linear(2, 2))
    graph.config.enable_data_parallel()
    return [graph(np.ones((1, 2), np.float32), np.array([0])).tolist() for _ in range(2)]


def basics():
    rank = distributed.get_rank()
    total = np.array([rank + 1.0])
    distributed.all_reduce(total)
    distributed.barrier()
    place = rank, distributed.get_local_rank(), distributed.get_world_size()
    return place, total.item(), distributed.gather_objects(rank), distributed.broadcast_object(rank + 5)


def threads():
    return flow.get_num_threads()


SCENES = [basics, threads, uneven, statistics, bad_label, overflow, draws]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    job = ranks.run("-W", "error", "-m", "tests.flowcore.test_distributed", folder, ranks=2)
    assert job.returncode == 0, job.stderr
    saved = [flow.load(folder / str(rank)) for rank in range(2)]
    return {scene: [each[scene.__name__] for each in saved] for scene in SCENES}


def assert_same(*states):
    for other in states[1:]:
        np.testing.assert_equal(other, states[0])


def test_a_process_alone_is_rank_0_of_1():
    assert basics() == ((0, 0, 1), 1, [0], 5)


def test_ranks_know_their_places_and_exchange_values(seen):
    assert seen[basics] == [((rank, rank, 2), 3, [0, 1], 5) for rank in range(2)]


def test_ranks_share_the_cores(seen):
    assert seen[threads] == [max(1, len(flow.backends.host.usable_cores()) // 2)] * 2


def test_two_ranks_match_one_process_on_uneven_batches(seen):
    (first, losses), (second, other_losses) = seen[uneven]
    expected, whole_losses = uneven()
    assert_same(first, second)
    assert_close(first.values(), expected.values())
    assert losses[0] != other_losses[0]
    assert (losses[0] + other_losses[0]) / 2 == pytest.approx(whole_losses[0])


def test_running_statistics_are_averaged_and_random_state_agrees(seen):
    assert_same(*seen[statistics])
    (first, second, _), (expected, *_) = seen[statistics][0], statistics()
    assert_close([first["1.running_mean"]], [expected["1.running_mean"]])
    assert all(np.isfinite(values).all() for values in second.values())
    assert second["1.num_batches_tracked"] == 2


def test_a_bad_label_on_one_rank_stops_the_step_on_all(seen):
    for message, before, after, later in seen[bad_label]:
        assert message == "label 7 is not one of the 3 classes (on rank 1)"
        assert_same(before, after)
        assert (later["0.weight"] != after["0.weight"]).any()


def test_an_overflow_on_one_rank_skips_the_step_on_all(seen):
    for before, after, scale in seen[overflow]:
        assert_same(before, after)
        assert scale == 8


def test_each_rank_draws_its_own_numbers(seen):
    first, second = seen[draws]
    assert first == draws()
    assert len(np.unique([first, second])) == 16


def test_the_two_halves_run_on_a_gpu(gpu):
    expected, on_gpu = parallel(nn.BatchNorm2d(2), nn.Dropout(0.1)), parallel(nn.BatchNorm2d(2), nn.Dropout(0.1))
    on_gpu.model.cuda()
    on_gpu.config.data_parallel = True
    for graph in (expected, on_gpu):
        flow.manual_seed(0)
        for seed in range(2):
            graph(*batch(4, seed))
        with pytest.raises(IndexError, match="label 3 "):
            graph(batch(4)[0], np.arange(4))
    np.testing.assert_allclose(*[np.concatenate([*state(g).values()], None) for g in (on_gpu, expected)], atol=1e-5)


@pytest.mark.parametrize("ending", ["raise ValueError", "sys.exit(0)"])
def test_a_rank_that_leaves_ends_the_job(ending):
    script = f"import sys\nfrom flowcore import distributed as d\nif d.get_rank(): {ending}\nd.barrier()"
    job = ranks.run("-c", script, ranks=2)
    assert job.returncode
    assert "rank 1 has ended, so rank 0 cannot go on" in job.stderr


def test_ranks_without_mpi4py_say_so():
    script = "import sys, flowcore; sys.modules['mpi4py'] = None; flowcore.distributed.get_rank()"
    job = ranks.run("-c", script, ranks=2)
    assert job.returncode
    assert "pip install mpi4py" in job.stderr


def test_all_reduce_refuses_what_it_cannot_write_to():
    with pytest.raises(TypeError, match="contiguous, writeable NumPy array"):
        distributed.all_reduce(np.zeros((2, 2)).T)
    with pytest.raises(TypeError, match="got bool"):
        distributed.all_reduce(np.zeros(2, bool))


if __name__ == "__main__":
    flow.save({scene.__name__: scene() for scene in SCENES}, Path(sys.argv[1], str(distributed.get_rank())))
