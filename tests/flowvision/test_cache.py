import multiprocessing
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from flowdata import DataLoader
from flowvision.datasets import ImageFolder, cache
from flowvision.datasets.decode import decode
from flowvision.transforms import ToTensor
from tests.flowvision.pictures import pets, pixels, save

SIZE = {"height": 48, "width": 64}
BYTES = 48 * 64 * 3
forks = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class Bench:
    """Twelve images, a cache folder, and a count of what had to be decoded."""

    def __init__(self, top):
        self.root, self.folder, self.decoded = pets(top / "pets", ending="bmp", **SIZE), top / "cache", []

    @property
    def file(self):
        [file] = self.folder.glob("*.pixels")
        return file

    def open(self, **options):
        return ImageFolder(self.root, ToTensor(), cache=self.folder, **options)

    def decode(self, path):
        self.decoded.append(path)
        return decode(path)

    def misses(self, dataset=None, **options):
        """Read an epoch, check it against the files, and return how many of them were decoded."""
        dataset = dataset or self.open(**options)
        self.decoded.clear()
        images = np.concatenate([images for images, _ in DataLoader(dataset, 5)])
        assert_array_equal(images, ToTensor()(np.stack([decode(path) for path, _ in dataset.samples])))
        return len(self.decoded)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setattr(cache, "decode", bench.decode)
    return bench


def in_children(*functions):
    children = [multiprocessing.get_context("fork").Process(target=function) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def test_only_the_first_epoch_decodes(bench):
    dataset = bench.open()
    assert [bench.misses(dataset), bench.misses(dataset), bench.misses()] == [12, 0, 0]
    with dataset._cache.opened() as load:
        assert not load(dataset.samples[0][0]).flags.owndata


def test_single_samples_fill_it_and_cannot_spoil_it(bench):
    dataset = ImageFolder(bench.root, cache=bench.folder)
    for image, _ in [*dataset, *dataset]:
        image.paste("red", (0, 0, 9, 9))
    assert (len(bench.decoded), bench.misses()) == (12, 0)


def test_workers_fill_it_for_each_other(bench):
    dataset = bench.open()
    assert len(list(DataLoader(dataset, 2, num_workers=2))) == 6
    assert bench.misses(dataset) == 0


def test_a_large_batch_is_stored_as_it_goes(bench, monkeypatch):
    monkeypatch.setattr(cache, "_PENDING_BYTES", BYTES)
    dataset = bench.open()
    with dataset._cache.opened() as load:
        for path, _ in dataset.samples:
            load(path)
        assert bench.misses() == 0


def test_it_is_opt_in_and_lies_under_flow_data(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOW_DATA", str(tmp_path / "data"))
    ImageFolder(bench.root)[0]
    assert not (tmp_path / "data").exists()
    assert [bench.misses(ImageFolder(bench.root, ToTensor(), cache=True)) for _ in range(2)] == [12, 0]
    assert len(list(tmp_path.glob("data/.decoded/*.pixels"))) == 1


def test_changed_added_and_removed_files(bench):
    bench.misses(dataset := bench.open())
    before = (path := bench.root / "dog/1.bmp").stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock may be coarse.
        os.utime(save(path, pixels(99, **SIZE)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [bench.misses(dataset), bench.misses(dataset)] == [1, 0]
    save(bench.root / "ant/0.bmp", pixels(98, **SIZE))
    path.unlink()
    assert [bench.misses(), bench.misses()] == [1, 0]
    with pytest.raises(FileNotFoundError, match=r"1\.bmp"):
        dataset[5]


def test_edited_samples_get_their_own_pixels(bench):
    bench.misses(dataset := bench.open())
    dataset.samples = [(Path(path), label) for path, label in dataset.samples[::-2]]
    assert bench.misses(dataset) == 0


def test_datasets_that_pick_from_one_root_share_it(bench):
    picks = [lambda path: path.endswith("0.bmp"), lambda path: not path.endswith("0.bmp")]
    assert [bench.misses(is_valid_file=pick) for pick in picks * 2] == [3, 9, 0, 0]


def test_it_grows_with_the_folder(bench):
    bench.misses()
    pets(bench.root / "cat", 40, "bmp", **SIZE)
    assert [bench.misses(), bench.misses()] == [132, 0]


def test_the_bytes_of_files_that_have_gone_are_given_back(bench):
    bench.misses()
    size = bench.file.stat().st_size
    for path in list(bench.root.rglob("*.bmp")):
        path.rename(path.with_stem(f"x{path.stem}"))
    assert [bench.misses(), bench.misses()] == [12, 0]
    assert bench.file.stat().st_size < size + BYTES


def test_the_cap_on_bytes(bench):
    bench.misses()
    cap = 5.0 * BYTES
    assert [bench.misses(cache_max_bytes=cap) for _ in range(3)] == [12, 8, 8]
    assert sum(path.stat().st_size for path in bench.folder.iterdir()) <= cap


@pytest.mark.parametrize(("side", "size"), [(32, (32, 24)), (1, (1, 1)), (64, (64, 48)), (500, (64, 48))])
def test_the_cap_on_the_side_gives_the_same_image_in_every_epoch(bench, side, size):
    dataset = ImageFolder(bench.root, cache=bench.folder, cache_max_side=side)
    expected = Image.fromarray(pixels(0, **SIZE)).resize(size, Image.Resampling.BICUBIC)
    assert dataset[0][0] == dataset[0][0] == expected
    assert len(bench.decoded) == 1
    assert bench.misses() == 12


def test_another_version_is_replaced(bench, monkeypatch):
    bench.misses()
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    assert [bench.misses(), bench.misses()] == [12, 0]


def test_it_may_be_deleted_at_any_time(bench):
    bench.misses(dataset := bench.open())
    shutil.rmtree(bench.folder)
    assert [bench.misses(dataset), bench.misses(dataset)] == [12, 0]


def test_damage_is_a_miss_and_heals(bench):
    bench.misses()
    sound = bench.file.read_bytes()

    @settings(max_examples=40)
    @given(at=st.integers(0, 3500) | st.integers(0, len(sound)), damage=st.sampled_from(["cut", "page", "slot"]))
    def check(at, damage):
        data = bytearray(sound)
        if damage == "cut":
            del data[at:]
        elif damage == "page":  # What a power cut loses.
            start = at // 4096 * 4096
            data[start : start + 4096] = bytes(len(data[start : start + 4096]))
        else:
            data[at % 3000] ^= 0x55
        (file := bench.file).unlink()
        file.write_bytes(data)
        bench.misses()
        assert bench.misses() == 0

    check()


def limit_files(size, on_reaching):
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    signal.signal(signal.SIGXFSZ, on_reaching)


@forks
@pytest.mark.parametrize("size", [10, 1000, 5000, 7 * BYTES])
def test_a_kill_in_the_middle_of_a_write(bench, size):
    def build():
        limit_files(size, signal.SIG_DFL)
        bench.misses()

    assert in_children(build) == [-signal.SIGXFSZ]
    assert [bench.misses(), bench.misses()] == [6 if size > BYTES else 12, 0]


@forks
@pytest.mark.parametrize("size", [1000, 7 * BYTES])
def test_a_write_that_fails_warns_once_and_reading_goes_on(bench, size):
    def build():
        limit_files(size, signal.SIG_IGN)
        with warnings.catch_warnings(record=True, action="always") as caught:
            dataset = bench.open()
            assert [bench.misses(dataset), bench.misses(dataset)] == [12, 6 if size > BYTES else 12]
        assert ["cannot write the cache" in str(warning.message) for warning in caught] == [True]

    assert in_children(build) == [0]


def test_it_leaves_room_on_the_disk(bench, monkeypatch):
    nearly_full = shutil.disk_usage(bench.root)._replace(total=10**12, free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    with pytest.warns(UserWarning, match="nearly full"):
        assert bench.misses() == 12
    assert bench.file.stat().st_size < BYTES


def test_a_folder_that_cannot_be_made_only_warns(bench):
    bench.folder.touch()
    with pytest.warns(UserWarning, match="cannot write the cache"):
        assert bench.misses() == 12


@forks
def test_many_processes_build_one_copy(bench):
    start = multiprocessing.get_context("fork").Barrier(6)
    assert in_children(*[lambda: (start.wait(), bench.misses())] * 6) == [0] * 6
    assert bench.misses() == 0
    assert bench.file.stat().st_size < 13 * BYTES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_max_side": 8}, "Pass cache=True too"),
        ({"cache": True, "cache_max_side": 0}, "at least 1, got 0"),
        ({"cache": True, "cache_max_bytes": "2GB"}, "whole number"),
        ({"cache": True, "cache_max_bytes": 20}, "at least 1024, got 20"),
        ({"cache": True, "loader": Image.open}, "built-in loader"),
        ({"cache": "pets/cache"}, "class folder"),
    ],
)
def test_bad_arguments(bench, monkeypatch, options, message):
    monkeypatch.chdir(bench.root.parent)
    with pytest.raises(ValueError, match=message):
        ImageFolder(bench.root, **options)
