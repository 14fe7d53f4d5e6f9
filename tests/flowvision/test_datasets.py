import gzip

import numpy as np
import pytest
from PIL import Image

from flowdata import DataLoader, Subset, default_collate
from flowvision.datasets import DatasetError, FashionMNIST, FashionMNISTSample
from flowvision.transforms import Compose, Normalize, ToTensor
from tests.mirror import FILES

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


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ({"transform": ToTensor()}, True),
        ({"transform": Compose([Compose([ToTensor()]), Normalize((0.3,), (0.35,))])}, True),
        ({"transform": Compose([lambda image: image.rotate(90), ToTensor()])}, False),
        ({"transform": Inverted()}, False),
        ({"transform": ToTensor(), "target_transform": lambda label: label % 2}, False),
    ],
)
def test_the_whole_batch_path_gives_the_same_bytes_or_steps_aside(options, whole):
    dataset, indices = FashionMNISTSample(False, **options), [5, 999, 5, 17]
    assert (dataset.__getbatch__(np.array(indices)) is not NotImplemented) == whole
    (batch,) = DataLoader(Subset(dataset, indices), 4)
    for got, wanted in zip(batch, default_collate([dataset[i] for i in indices]), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_edits_to_data_and_targets_take_effect():
    dataset = FashionMNISTSample(False, ToTensor())
    dataset.data, dataset.targets = 255 - dataset.data[:3], [7, 8, 9]
    ((images, labels),) = DataLoader(dataset, 5)
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([1, 1, 1], [7, 8, 9])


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


def test_a_missing_dataset_says_how_to_get_it(tmp_path):
    with pytest.raises(DatasetError, match="download=True"):
        FashionMNIST(tmp_path)
    assert not list(tmp_path.iterdir())
