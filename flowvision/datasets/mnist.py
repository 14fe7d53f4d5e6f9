"""MNIST and the datasets that borrow its format: 28x28 grey images in ten classes, as four IDX files."""

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from flowvision.datasets.base import InMemoryDataset, Transform
from flowvision.datasets.files import DamagedFile, DatasetError, Remote, install
from flowvision.datasets.idx import read_idx

_SIZES = {
    "train-images-idx3-ubyte": 47040016,
    "train-labels-idx1-ubyte": 60008,
    "t10k-images-idx3-ubyte": 7840016,
    "t10k-labels-idx1-ubyte": 10008,
}


def _four_files(packed: list[str], unpacked: Sequence[str | None] = (None,) * 4) -> list[Remote]:
    """Pair the checksums with the files, in the order of `_SIZES`."""
    rows = zip(_SIZES.items(), packed, unpacked, strict=True)
    return [Remote(f"{name}.gz", size, sha256, inner) for (name, size), sha256, inner in rows]


class MNIST(InMemoryDataset):
    """70,000 handwritten digits, by LeCun, Cortes and Burges. `data` (N, 28, 28) and `targets` are NumPy arrays."""

    mirrors: ClassVar[list[str]] = [
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "https://raw.githubusercontent.com/fgnt/mnist/master/",
        "http://yann.lecun.com/exdb/mnist/",
    ]
    resources = _four_files(
        packed=[
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ],
        unpacked=[
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ],
    )
    classes = [  # noqa: RUF012
        f"{digit} - {word}"
        for digit, word in enumerate(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
    ]

    # torchvision's older names, which many tutorials use.
    train_data = test_data = property(lambda self: self.data)
    train_labels = test_labels = property(lambda self: self.targets)

    @property
    def raw_folder(self) -> Path:
        own = self.root / type(self).__name__ / "raw"  # Where torchvision puts the files of a subclass.
        return own if own.exists() else self.root / self._name() / "raw"

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def download(self) -> None:
        from flowvision.datasets.download import Downloader  # requests is slow to import.

        if all(map(self._is_sound, _SIZES)):
            return
        with Downloader(self._name(), self.raw_folder, self.resources, self.mirrors, self.source_url) as downloader:
            for file in self.resources:
                if not self._is_sound(name := file.name.removesuffix(".gz")):
                    with downloader.fetched(file) as (_, packed), gzip.open(packed) as content:
                        install(content, self.raw_folder / name)

    def _target(self, index: int) -> int:
        return int(self.targets[index])

    def _load(self) -> None:
        prefix, legacy_name = ("train", "training.pt") if self.train else ("t10k", "test.pt")
        names = f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"
        legacy = self.raw_folder.with_name("processed") / legacy_name
        if legacy.exists() and not all(map(self._find, names)):
            (images, labels), source = _read_legacy(legacy), f"the images and labels of {legacy}"
        else:
            (images, labels), source = map(self._read, names), " and ".join(str(self._find(name)) for name in names)
        if images.shape != (len(labels), 28, 28) or labels.max(initial=0) >= 10:
            raise DatasetError(
                f"{source} do not belong together: expected a 28x28 image for each label from 0 to 9, got images "
                f"{images.shape} and {len(labels)} labels up to {labels.max(initial=0)}. Delete them and download again"
            )
        self.data, self.targets, self.classes = images, labels.astype(np.int64), list(self.classes)

    def _find(self, name: str) -> Path | None:
        return next(filter(Path.exists, [self.raw_folder / name, self.raw_folder / f"{name}.gz"]), None)

    def _read(self, name: str) -> NDArray[np.uint8]:
        if path := self._find(name):
            return read_idx(path, 3 if "idx3" in name else 1)
        raise DatasetError(f"{name}[.gz] is not in {self.raw_folder}: pass download=True, or another root")

    def _is_sound(self, name: str) -> bool:
        try:
            self._read(name)
        except DatasetError:
            return False
        return True


class FashionMNIST(MNIST):
    """70,000 photographs of clothing, by Zalando Research."""

    mirrors: ClassVar[list[str]] = [
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ]
    resources = _four_files(
        packed=[
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ],
        unpacked=[
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ],
    )
    classes = [  # noqa: RUF012
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ]


class KMNIST(MNIST):
    """70,000 cursive Japanese characters, by the Center for Open Data in the Humanities."""

    mirrors: ClassVar[list[str]] = ["http://codh.rois.ac.jp/kmnist/dataset/kmnist/"]
    resources = _four_files(
        packed=[
            "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4",
            "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17",
            "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5",
            "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c",
        ]
    )
    classes = ["o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"]  # noqa: RUF012


class FashionMNISTSample(FashionMNIST):
    """The first 6,000 training and 1,000 test images of Fashion-MNIST, which come with the package."""

    def __init__(self, train: bool = True, transform: Transform = None, target_transform: Transform = None) -> None:
        super().__init__(Path(__file__).parent, train, transform, target_transform)

    @property
    def raw_folder(self) -> Path:
        return self.root / "sample"


def _read_legacy(path: Path) -> tuple[Any, Any]:
    """Read the pair of tensors that old versions of torchvision kept."""
    try:
        import torch
    except ImportError as error:
        raise DatasetError(f"only torch can read {path}: install it, or pass download=True") from error
    try:
        images, labels = torch.load(path, weights_only=True)
        return images.numpy(), labels.numpy()
    except Exception as error:
        raise DamagedFile(path, error) from error
