import json
import threading

import numpy as np
import pytest

from flowdata import DataLoader, Subset, TensorDataset
from tests.flowdata.fixtures import Calls, firsts

VENUES = [{}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}]


class OddError(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path} failed with {code}")
        self.code = code


class RewordsError(Exception):
    def __init__(self, path):
        super().__init__(f"cannot read {path}")


def failing(size, bad, error):
    def read_from_disk(index):
        if index in bad:
            raise error()
        return (index,)

    return Calls(size, read_from_disk)


@pytest.mark.parametrize("options", VENUES)
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(9))])
def test_an_error_has_its_type_index_and_traceback_and_the_epoch_can_go_on(options, wrap):
    batches = iter(DataLoader(wrap(failing(9, {4}, lambda: KeyError("lost"))), 3, **options))
    assert firsts([next(batches)]) == [0, 1, 2]
    with pytest.raises(KeyError, match=r"(?s)lost.*index 4 ") as caught:
        next(batches)
    assert "read_from_disk" in str(caught.getrepr(style="native"))
    assert firsts(batches) == [6, 7, 8]


@pytest.mark.parametrize(
    ("error", "attribute"),
    [
        (lambda: OddError("a.jpg", code=7), "code"),
        (lambda: RewordsError("a.jpg"), "args"),
        (lambda: FileNotFoundError(2, "missing", "a.jpg"), "filename"),
        (lambda: json.JSONDecodeError("bad", "{", 1), "pos"),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "reason"),
        (lambda: OddError("a.jpg", code=threading.Lock), "args"),
    ],
)
def test_awkward_exceptions_cross_from_a_worker(error, attribute):
    with pytest.raises(type(error()), match="index 0") as caught:
        list(DataLoader(failing(1, {0}, error), num_workers=1))
    assert str(caught.value) == str(error())
    assert getattr(caught.value, attribute) == getattr(error(), attribute)


def test_an_exception_that_cannot_be_pickled_keeps_its_type_and_message():
    class LocalError(Exception):
        pass

    with pytest.raises(LocalError, match=r"(?s)lock.*index 0"):
        list(DataLoader(failing(1, {0}, lambda: LocalError(threading.Lock())), num_workers=1))


@pytest.mark.parametrize("options", VENUES)
def test_stop_iteration_does_not_end_the_epoch_quietly(options):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(failing(4, {2}, StopIteration), **options))


def test_the_whole_batch_path_names_the_bad_index():
    with pytest.raises(IndexError, match="sample at index 9"):
        list(DataLoader(TensorDataset(np.arange(3)), batch_sampler=[[0, 9]]))


def test_a_bulk_readers_own_error_is_not_hidden():
    class Broken(TensorDataset):
        def __getbatch__(self, indices):
            raise OSError("no gather")

    with pytest.raises(OSError, match=r"(?s)no gather.*indices \[0, 1\]"):
        list(DataLoader(Broken(np.arange(2)), 2))


@pytest.mark.parametrize("options", VENUES)
def test_skipping_lists_the_bad_samples(options):
    loader = DataLoader(failing(8, {1, 4, 5}, lambda: OSError("torn")), 2, skip_errors=True, **options)
    for _ in range(2):
        assert [batch[0].tolist() for batch in loader] == [[0], [2, 3], [6, 7]]
        assert loader.skipped == [(1, "OSError: torn"), (4, "OSError: torn"), (5, "OSError: torn")]


def test_only_the_named_errors_are_skipped():
    assert firsts(DataLoader(failing(2, {0}, OSError), skip_errors=OSError)) == [1]
    with pytest.raises(KeyError):
        list(DataLoader(failing(2, {0}, KeyError), skip_errors=OSError))


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_an_error_in_worker_init_fn(method):
    with pytest.raises(ZeroDivisionError, match="worker_init_fn"):
        list(DataLoader(range(2), num_workers=1, worker_init_fn=lambda _: 1 / 0, worker_method=method))


def test_a_batch_that_cannot_be_pickled():
    with pytest.raises(TypeError, match="must be picklable"):
        list(DataLoader(range(2), num_workers=1, collate_fn=lambda _: threading.Lock()))
