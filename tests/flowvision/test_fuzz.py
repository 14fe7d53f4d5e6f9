"""Damaged files end in a clear error or in sound data, and never in an allocation that the damage asked for."""

import contextlib
import gzip
import pickle
import struct
import tracemalloc

import numpy as np
import pytest

from flowdata import DataLoader
from flowvision.datasets import CIFAR10, MNIST, DatasetError, ImageFolder
from flowvision.transforms import ToTensor
from tests.flowdata.fixtures import frozen
from tests.flowvision.pictures import pets
from tests.flowvision.test_datasets import IMAGES, LABELS, PIXELS, PYTHON_2, write
from tests.mirror import archive_of, cifar_files

BATCH = "cifar-10-batches-py/test_batch"


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "my données 写真").mkdir()
    return root


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def damaged(content, count):
    """Yield copies with bytes changed, added or lost, mostly near the ends, where the structure is."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        data = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at = int(rng.choice([rng.integers(16), rng.integers(200), -rng.integers(60), rng.integers(len(content))]))
            at %= len(data) + 1
            lost, added = [(1, 1), (1, 1), (4, 4), (0, 3), (5, 0), (len(data), 0)][rng.integers(6)]
            data[at : at + lost] = rng.bytes(added)
        yield bytes(data)


def check_all(dataset, root, name, contents):
    messages = []
    with little_memory():
        for content in contents:
            (root / name).write_bytes(content)
            try:
                loaded = dataset(root, train=False, transform=ToTensor())
            except DatasetError as error:
                messages.append(str(error))
            else:
                assert all(0 <= labels.min() <= labels.max() < 10 for _, labels in DataLoader(loaded, 64))
    assert messages
    assert all(str(root / name) in message and ": ." not in message for message in messages)


@pytest.mark.parametrize("ending", ["", ".gz"])
@pytest.mark.parametrize("name", [IMAGES, LABELS])
def test_idx_files(root, name, ending):
    files = {
        IMAGES: struct.pack(">4I", 0x803, 3, 28, 28) + bytes(3 * 784),
        LABELS: struct.pack(">2I", 0x801, 3) + b"\1\2\3",
    }
    sound = files.pop(name)
    (root / "MNIST").mkdir()
    write(root / "MNIST/raw", files)
    contents = [*damaged(sound, 80), sound[:4] + struct.pack(">I", 2_000_000) + sound[8:]]
    if ending:
        contents = [*map(gzip.compress, contents), *damaged(gzip.compress(sound, mtime=0), 80)]
    check_all(MNIST, root, f"MNIST/raw/{name}{ending}", contents)


@pytest.mark.parametrize("sound", [PYTHON_2, pickle.dumps({"data": PIXELS, "labels": [3, 8]}, 5)], ids=["2", "5"])
def test_pickled_batches(root, sound):
    write(root, cifar_files(10, binary=False))
    check_all(CIFAR10, root, BATCH, damaged(sound, 300))


def test_small_pickles_that_ask_for_much(root):
    labels = [1, 2]
    for _ in range(23):
        labels = [labels, labels]
    vast = struct.pack("<I", 1 << 24)
    contents = b"}r" + vast + b".", b"\x96" + vast[::-1] * 2 + b".", pickle.dumps({"data": PIXELS, "labels": labels})
    write(root, cifar_files(10, binary=False))
    check_all(CIFAR10, root, BATCH, contents)


@pytest.mark.parametrize("name", ["test_batch.bin", "batches.meta.txt"])
def test_binary_batches(root, name, mirror):
    files, name = cifar_files(10, binary=True), f"cifar-10-batches-bin/{name}"
    write(root, files)
    check_all(CIFAR10, root, name, damaged(files[name], 60))


def test_archives(root):
    files = {name: content for name, content in cifar_files(10, binary=False).items() if "data_batch" not in name}
    sound = archive_of(files)
    unpacked = (gzip.compress(content, 0) for content in damaged(gzip.decompress(sound), 60))
    check_all(CIFAR10, root, "cifar-10-python.tar.gz", [*damaged(sound, 60), *unpacked])


def test_the_table_of_a_decoded_cache(root):
    def epoch(**options):
        return frozen(DataLoader(ImageFolder(root / "pets", ToTensor(), **options), 3))

    pets(root / "pets", each=1, height=1, width=2)  # So few pixels that the seal covers them all.
    expected = epoch()
    assert epoch(cache=root / "cache é") == expected
    [file] = root.glob("cache é/*.pixels")
    with little_memory():
        for content in damaged(file.read_bytes(), 50):
            file.unlink()
            file.write_bytes(content)
            assert epoch(cache=root / "cache é") == expected
