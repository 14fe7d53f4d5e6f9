"""An ImageFolder in a loader: threads, workers, errors and memory."""

import os
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flowdata import DataLoader, Dataset, Subset, random_split
from flowvision import transforms
from flowvision.datasets import ImageFolder, batches, default_loader, folder, threads
from flowvision.datasets.decode import decode
from flowvision.transforms import Compose, Normalize, ToTensor
from tests.flowvision.pictures import fill, pets, pixels, save

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class OneByOne(ImageFolder):
    def __getitem__(self, index):
        return super().__getitem__(index)


def augment(*more):
    crop = transforms.RandomResizedCrop(8)
    return Compose([crop, *more, transforms.RandomHorizontalFlip(), ToTensor(), Normalize(0.5, 0.25)])


def epoch(dataset, **options):
    loader = DataLoader(dataset, 5, shuffle=True, seed=0, **options)
    return [(part.dtype, part.shape, part.tobytes()) for batch in loader for part in batch]


@pytest.fixture(autouse=True)
def _three_cores(monkeypatch):
    """Even the tests' tiny images are shared among threads."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 0)


@pytest.fixture
def root(tmp_path):
    for i in range(12):
        save(tmp_path / f"{i % 3}/{i:02}.{'jpg' if i % 2 else 'png'}", pixels(i, 20 + i, 40 - i))
    return tmp_path


@pytest.mark.parametrize("more", [(), (lambda image: image.rotate(np.random.randint(90)),)], ids=["ours", "foreign"])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}], ids=["inline", "workers"])
@pytest.mark.parametrize("cache", [False, True])
def test_batches_are_those_of_reading_one_by_one(root, more, options, cache):
    dataset, expected = ImageFolder(root, augment(*more), cache=cache), epoch(OneByOne(root, augment(*more)))
    assert epoch(dataset, **options) == epoch(dataset, **options) == expected


@pytest.mark.parametrize("side", [8, 80])
def test_small_images_of_one_size_give_the_same_batches(tmp_path, side):
    transform = Compose(
        [transforms.RandomCrop(10, 2), transforms.Resize(side), transforms.ColorJitter(0.4), ToTensor()]
    )
    assert epoch(ImageFolder(pets(tmp_path), transform)) == epoch(OneByOne(tmp_path, transform))


def test_a_random_target_transform_is_seeded(root):
    def noisy(label):
        return label + np.random.rand(2)

    assert epoch(ImageFolder(root, augment(), noisy)) == epoch(OneByOne(root, augment(), noisy))


def test_a_wrapper_that_passes_attributes_on_is_not_bypassed(root):
    class Negated:
        def __init__(self):
            self.inner = ImageFolder(root, augment())

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __getitem__(self, index):
            return -self.inner[index][1]

    assert next(iter(DataLoader(Negated(), 2, sampler=[4, 11]))).tolist() == [-1, -2]


def test_splits_sums_and_spawned_workers(root):
    def build(kind, **options):
        part = random_split(kind(root, **options), [7, 5], seed=0)[0].with_transform(augment())
        return part + kind(root, augment(), **options)

    expected, dataset = epoch(build(OneByOne)), build(ImageFolder, cache=True)
    assert epoch(dataset) == expected
    assert epoch(dataset, num_workers=2, worker_method="thread") == expected
    assert epoch(dataset, num_workers=1, multiprocessing_context="spawn") == expected


def test_our_transforms_take_the_whole_batch_path(root):
    images, labels = ImageFolder(root, augment()).__getbatch__(np.array([0, 11]))
    assert (images.shape, labels.tolist()) == ((2, 3, 8, 8), [0, 2])


@pytest.mark.parametrize("more", [(), (lambda image: image,)], ids=["ours", "foreign"])
def test_every_core_decodes_and_a_fork_finds_no_thread(root, monkeypatch, more):
    together, threads = threading.Barrier(3), set()

    def meet(path, rows_read=None):
        if (thread := threading.current_thread()) not in threads:
            threads.add(thread)
            together.wait(20)
        return decode(path)

    monkeypatch.setattr(folder, "decode", meet)
    monkeypatch.setattr(batches, "_stack_if_small", lambda *arguments: None)
    next(iter(DataLoader(ImageFolder(root, augment(*more)), 12)))
    assert len(threads) == 3
    helpers = threads - {threading.current_thread()}
    assert all(thread.is_alive() for thread in helpers)
    next(iter(DataLoader(range(1), num_workers=1, multiprocessing_context="fork")))
    assert not any(thread.is_alive() for thread in helpers)


@pytest.mark.parametrize("role", ["transform", "target_transform", "loader"])
def test_user_code_runs_in_the_calling_thread(root, role):
    callers = []

    def note(value):
        callers.append(threading.current_thread())
        return default_loader(value) if role == "loader" else value

    options = {"transform": augment(note)} if role == "transform" else {"transform": augment(), role: note}
    epoch(ImageFolder(root, **options))
    assert callers == [threading.current_thread()] * 12


def test_workers_divide_the_cores():
    class Cores(Dataset):
        def __getitem__(self, index):
            with pytest.MonkeyPatch.context() as patch:  # Here, since only a forked worker would inherit it.
                patch.setattr(os, "sched_getaffinity", lambda pid: set(range(4)))
                return threads.free_cores()

    for workers, method, expected in (0, "multiprocessing", 4), (2, "multiprocessing", 2), (5, "thread", 1):
        assert list(DataLoader(Cores(), None, sampler=[0], num_workers=workers, worker_method=method)) == [expected]


@pytest.mark.parametrize("method", ["map", "ahead"])
def test_quick_items_stay_in_the_calling_thread(monkeypatch, method):
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 60)
    spread = getattr(threads.Threads(), method)
    assert list(spread(str, range(50))) == list(map(str, range(50)))
    monkeypatch.delattr(threads, "ThreadPoolExecutor")
    assert list(spread(str, range(50))) == list(map(str, range(50)))


def test_decoding_runs_only_a_little_ahead():
    started = []
    for used, _ in enumerate(threads.Threads().ahead(started.append, range(100)), 1):
        assert len(started) <= used + 6
    assert len(started) == 100


@pytest.mark.parametrize("more", [(), (lambda image: image,)], ids=["ours", "foreign"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_file_is_named_or_skipped(root, more, workers):
    dataset = ImageFolder(root, augment(*more))
    path = Path(dataset.samples[7][0])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OSError, match=re.escape(str(path))) as caught:
        epoch(dataset, num_workers=workers)
    assert "index 7 of ImageFolder" in " ".join(caught.value.__notes__)
    loader = DataLoader(dataset, 5, num_workers=workers, skip_errors=OSError)
    assert [len(labels) for _, labels in loader] == [5, 4, 2]
    assert [(index, str(path) in error) for index, error in loader.skipped] == [(7, True)]
    assert epoch(dataset, skip_errors=True) == epoch(OneByOne(root, augment(*more)), skip_errors=True)


def test_images_of_unlike_sizes_get_the_collation_error(root):
    with pytest.raises(RuntimeError, match="Resize or pad"):
        epoch(ImageFolder(root, ToTensor()))


def test_a_custom_collate_fn_gets_the_images(tmp_path):
    samples = next(iter(DataLoader(Subset(ImageFolder(pets(tmp_path)), [4, 1]), 2, collate_fn=list)))
    assert [label for _, label in samples] == [1, 0]
    assert_array_equal(samples[0][0], pixels(4))


@linux
def test_a_large_index_does_not_grow_in_a_worker(tmp_path):
    count = 200_000  # A list of as many tuples grows by 30 MB.

    class Many(ImageFolder):
        @staticmethod
        def make_dataset(directory, **options):
            return [(f"{directory}/{i // 200}/photograph-{i:08}.jpg", i // 200) for i in range(count)]

    def private_kilobytes():
        return int(re.search(r"Private_Dirty: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])

    class Growth(Dataset):
        def __getitem__(self, index):
            before = private_kilobytes()
            assert sum(dataset[i][1] for i in range(0, count, 7)) > count
            return private_kilobytes() - before

    dataset = Many(fill(tmp_path, "cat/a.png"), loader=len)
    [grown] = DataLoader(Growth(), None, sampler=[0], num_workers=1, multiprocessing_context="fork")
    assert grown < 2000


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/folders.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    pets(tmp_path / "pets/train")
    fill(tmp_path / "pets/valid", "eel/a.jpg")
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names := {})
    assert (names["images"].shape, names["valid"].targets) == ((12, 3, 224, 224), [2])
