import gzip
import hashlib
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import flowcore as flow
from flowdata import ConcatDataset, DataLoader, Subset, draws
from flowdata.datasets import read_batch
from flowvision.datasets import CIFAR10, CIFAR100, KMNIST, MNIST, DatasetError, FashionMNIST, FashionMNISTSample
from flowvision.transforms import Compose, Normalize, ToTensor
from tests.flowdata.fixtures import frozen, one_by_one
from tests.mirror import FILES, archive_of, cifar_files, cifar_split

SHARED = Path(__file__).parents[3] / "shared"
IMAGES, LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def test_the_sample_is_real_and_gives_torchvisions_samples():
    train, test = FashionMNISTSample(), FashionMNISTSample(train=False)
    assert (train.data.shape, test.data.shape) == ((6000, 28, 28), (1000, 28, 28))
    assert train.targets[:6].tolist() == [9, 0, 0, 3, 0, 2]
    assert train.data.mean() / 255 == pytest.approx(0.286, abs=0.002)
    image, label = test[0]
    assert (type(image), image.mode, type(label), test.classes[label]) == (Image.Image, "L", int, "Ankle boot")


class Inverted(ToTensor):
    def __call__(self, image):
        return 1 - super().__call__(image.rotate(90))


def noisy(label):
    return label, random.random(), np.random.rand(), draws.current(1).uniform(1)[0]


def check_both_paths(dataset):
    whole, single = (DataLoader(dataset, 7, True, seed=0, collate_fn=collate) for collate in (None, one_by_one))
    assert frozen(whole) == frozen(single)


def takes_whole(dataset):
    return read_batch(dataset, [1, 0]) is not NotImplemented


@pytest.fixture(params=[KMNIST, CIFAR10])
def small(request, mirror, tmp_path):
    dataset = request.param(tmp_path, transform=ToTensor(), download=True)
    dataset.data, dataset.targets = dataset.data[:20], dataset.targets[:20]
    return dataset


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ({"transform": Compose([Compose([ToTensor()]), Normalize((0.3,), (0.35,))])}, True),
        ({"transform": Compose([lambda image: image.rotate(90), ToTensor()])}, False),
        ({"transform": Inverted()}, False),
        ({"target_transform": lambda label: np.eye(10)[label]}, True),
        ({"target_transform": lambda label: flow.tensor(label % 2)}, True),
        ({"target_transform": noisy}, True),
    ],
)
def test_the_whole_batch_path_gives_the_same_bytes_or_steps_aside(options, whole, small):
    vars(small).update(options)
    assert takes_whole(small) == whole
    for dataset in small, Subset(small, [5, 19, 5, -1]), ConcatDataset([small, small]):
        check_both_paths(dataset)


def test_the_loader_reads_whole_batches_with_a_target_transform(small, monkeypatch):
    small.target_transform = noisy
    monkeypatch.setattr(Image, "fromarray", None)
    assert frozen(DataLoader(small, 7, seed=0)) == frozen(DataLoader(small, 7, seed=0))


@pytest.mark.parametrize(
    ("convert_data", "convert_targets", "whole"),
    [
        (np.array, list, True),
        (np.asfortranarray, lambda targets: targets.astype(np.int32), True),
        (flow.tensor, flow.tensor, True),
        (list, tuple, False),
        (lambda data: list(map(Image.fromarray, data)), list, False),
    ],
)
def test_edits_to_data_and_targets_take_effect(convert_data, convert_targets, whole, small):
    loader = DataLoader(small, 20)
    ((images, labels),) = loader
    kept = labels > 2
    small.data, small.targets = convert_data(255 - small.data[kept]), convert_targets(labels[kept] - 3)
    ((new_images, new_labels),) = loader
    np.testing.assert_allclose(new_images, 1 - images[kept], atol=1e-6)
    assert new_labels.tolist() == (labels[kept] - 3).tolist()
    assert takes_whole(small) == whole
    check_both_paths(small)


def test_edits_in_place_take_effect_in_that_dataset_alone(small):
    small.data[0], small.targets[0], small.classes[0] = 255, 77, "other"
    images, labels = next(iter(DataLoader(small, 2)))
    assert (images[0].min(), labels[0]) == (1, 77)
    assert "other" not in type(small)(small.root).classes


def test_a_subclass_keeps_its_own_samples_and_finds_either_folder(mirror, tmp_path):
    class Indexed(KMNIST):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    dataset = Indexed(tmp_path, False, ToTensor(), download=True)
    assert next(iter(DataLoader(dataset, 3)))[2].tolist() == [0, 1, 2]
    (tmp_path / "KMNIST").rename(tmp_path / "Indexed")
    assert len(Indexed(tmp_path)) == 6000


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (IMAGES, lambda data: data[:-1], "length does not match"),
        (IMAGES, lambda data: data + b"\0", "length does not match"),
        (IMAGES, lambda data: b"", "damaged"),
        (IMAGES, lambda data: b"<html>" * 9, "does not start as an IDX file"),
        (IMAGES, lambda data: data[:4] + b"\xff" * 12, "over the limit"),
        (f"{IMAGES}.gz", lambda data: gzip.compress(data)[:-99], "damaged"),
        (LABELS, lambda data: data[:-1] + b"\x0a", "do not belong together"),
        (LABELS, lambda data: data[:4] + b"\0\0\0\1\0", "do not belong together"),
    ],
)
def test_an_unfit_file_is_named(name, damage, message, tmp_path):
    (folder := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    for file in (IMAGES, LABELS):
        (folder / f"{file}.gz").write_bytes(FILES[f"{file}.gz"])
    (folder / name).write_bytes(damage(gzip.decompress(FILES[f"{name.removesuffix('.gz')}.gz"])))
    with pytest.raises(DatasetError, match=message) as caught:
        FashionMNIST(tmp_path, train=False)
    assert name in str(caught.value)


@pytest.mark.parametrize("dataset", [MNIST, CIFAR10, CIFAR100])
def test_a_missing_dataset_says_how_to_get_it(dataset, tmp_path):
    with pytest.raises(DatasetError, match="download=True"):
        dataset(tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_real_mnist_test_set_loads_alone_and_has_its_checksums(tmp_path):
    if not SHARED.exists():
        pytest.skip("needs ../shared")
    (tmp_path / "MNIST").mkdir()
    (tmp_path / "MNIST" / "raw").symlink_to(SHARED / "data" / "mnist")
    dataset = MNIST(tmp_path, train=False, download=True)
    assert (len(dataset), dataset.targets[:3].tolist(), dataset.class_to_idx["7 - seven"]) == (10000, [7, 2, 1], 7)
    for file in MNIST.resources[2:]:
        content = gzip.decompress((dataset.raw_folder / file.name).read_bytes())
        assert (len(content), hashlib.sha256(content).hexdigest()) == (file.size, file.unpacked_sha256)


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_bytes(content)


@pytest.mark.parametrize(("dataset", "classes"), [(CIFAR10, 10), (CIFAR100, 100)])
@pytest.mark.parametrize("edition", ["python", "binary"])
@pytest.mark.parametrize("packed", [False, True])
def test_cifar_loads_from_either_edition_and_writes_nothing(dataset, classes, edition, packed, mirror, tmp_path):
    archive = f"cifar-{classes}-{edition}.tar.gz"
    write(tmp_path, {archive: FILES[archive]} if packed else cifar_files(classes, edition == "binary"))
    before = sorted(tmp_path.rglob("*"))
    for train in True, False:
        loaded, (images, labels) = dataset(tmp_path, train, download=True), cifar_split(classes, train)
        np.testing.assert_array_equal(loaded.data, images, strict=True)
        assert (loaded.targets, len(loaded.classes), loaded.class_to_idx["class_9"]) == (labels, classes, 9)
        assert (loaded[1][0].mode, loaded[1][1]) == ("RGB", labels[1])
    loaded.download()
    assert (sorted(tmp_path.rglob("*")), mirror.requests) == (before, [])


PIXELS = np.arange(2 * 3072).astype(np.uint8).reshape(2, -1)
# As Python 2 wrote the real files: the keys, the dtype and the pixels are all byte strings.
PYTHON_2 = (
    b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x18\x00\x00"
    + PIXELS.tobytes()
    + b"tbU\x06labels](K\x03K\x08eu."
)


@pytest.mark.parametrize(
    "content",
    [
        PYTHON_2,
        pickle.dumps({b"data": np.asfortranarray(PIXELS), b"labels": np.array([3, 8], ">i4")}, 4),
        pickle.dumps({"data": PIXELS, "labels": list(np.array([3, 8]))}, 5),
    ],
    ids=["python 2", "protocol 4", "protocol 5"],
)
def test_a_batch_loads_however_it_was_pickled(content, tmp_path):
    write(tmp_path, cifar_files(10, binary=False) | {"cifar-10-batches-py/test_batch": content})
    dataset = CIFAR10(tmp_path, train=False)
    assert dataset.targets == [3, 8]
    np.testing.assert_array_equal(dataset.data.transpose(0, 3, 1, 2).reshape(2, -1), PIXELS)


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path, cifar_files(10, binary=False) | {"cifar-10-batches-py/batches.meta": pickle.dumps(Trap())})
    with pytest.raises(DatasetError, match=r"batches.meta is damaged: it asks to run \w+.mkdir"):
        CIFAR10(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("py/data_batch_3", lambda data: data[:-99], "(truncated|remain|exhausted)"),
        ("py/data_batch_3", lambda data: b"", "exhausted"),
        ("py/data_batch_3", lambda data: cifar_files(100, False)["cifar-100-python/test"], "it has no 'labels'"),
        ("py/data_batch_3", lambda data: pickle.dumps({"data": PIXELS, "labels": [1]}), "for each of 1 labels"),
        ("py/data_batch_3", lambda data: pickle.dumps({"data": PIXELS.astype(object)}), "arrays of integers"),
        ("bin/data_batch_3.bin", lambda data: data[:-3073], "expected 30730 bytes"),
        ("bin/data_batch_3.bin", lambda data: b"\x0a" + data[1:], "labels from 0 to 9"),
        ("bin/batches.meta.txt", lambda data: data[:20], "10 class names"),
    ],
)
def test_an_unfit_cifar_file_is_named(name, damage, message, mirror, tmp_path):
    files, name = cifar_files(10, name.startswith("bin")), f"cifar-10-batches-{name}"
    write(tmp_path, files | {name: damage(files[name])})
    with pytest.raises(DatasetError, match=f"{name} is damaged: .*{message}"):
        CIFAR10(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-2],
        lambda data: data[:9000],
        lambda data: data[:-8] + bytes(8),
        lambda data: b"<html>",
        lambda data: archive_of(cifar_files(100, binary=False)),
    ],
)
def test_an_unfit_archive_is_named(damage, tmp_path):
    write(tmp_path, {"cifar-10-python.tar.gz": damage(FILES["cifar-10-python.tar.gz"])})
    with pytest.raises(DatasetError, match=r"cifar-10-python.tar.gz is damaged"):
        CIFAR10(tmp_path)


@pytest.mark.parametrize("label", [3, 0.5, True, "cat", [1, 2]])
def test_a_list_of_targets_may_hold_anything(label, mirror, tmp_path):
    dataset = CIFAR10(tmp_path, train=False, transform=ToTensor(), download=True)
    dataset.targets = [label] * len(dataset)
    check_both_paths(dataset)
