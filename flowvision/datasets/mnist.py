"""Fashion-MNIST, held in memory so that a whole batch is one gather."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from flowdata import Dataset
from flowvision.datasets.files import DatasetError, Remote, resolve_root
from flowvision.datasets.idx import read_idx
from flowvision.transforms.base import takes_batches

Transform = Callable[[Any], Any] | None


class FashionMNIST(Dataset[tuple[Any, Any]]):
    """70,000 grey 28x28 photographs of clothing, by Zalando Research. A sample is (PIL image, class number).

    `data` (N, 28, 28) and `targets` are NumPy arrays, and may be replaced or edited.
    """

    mirrors: ClassVar[list[str]] = [
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ]
    resources: ClassVar[list[Remote]] = [
        Remote("train-images-idx3-ubyte", 47040016, "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"),
        Remote("train-labels-idx1-ubyte", 60008, "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"),
        Remote("t10k-images-idx3-ubyte", 7840016, "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"),
        Remote("t10k-labels-idx1-ubyte", 10008, "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"),
    ]
    classes: ClassVar[list[str]] = [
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

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
    ) -> None:
        self.root, self.train = resolve_root(root), train
        self.transform, self.target_transform = transform, target_transform
        needed = self.resources[:2] if train else self.resources[2:]
        if download and not all(map(self._find, needed)):
            self.download()
        self.data, self.targets = self._read(*needed)

    @property
    def raw_folder(self) -> Path:
        return self.root / "FashionMNIST" / "raw"

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def download(self) -> None:
        """Fetch the files, of both splits, that are not here."""
        from flowvision.datasets.download import download  # requests is slow to import.

        missing = [file for file in self.resources if not self._find(file)]
        download("FashionMNIST", missing, self.mirrors, self.raw_folder)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        from PIL import Image

        image, target = Image.fromarray(np.asarray(self.data[index])), int(self.targets[index])
        return (
            image if self.transform is None else self.transform(image),
            target if self.target_transform is None else self.target_transform(target),
        )

    def __getbatch__(self, indices: NDArray[np.int64]) -> Any:
        edited = not (isinstance(self.data, np.ndarray) and self.data.ndim == 3 and self.data.dtype == np.uint8)
        if edited or not isinstance(self.targets, np.ndarray) or self.target_transform is not None:
            return NotImplemented
        if self.transform is None or not takes_batches(self.transform):
            return NotImplemented
        return [self.transform(self.data.take(indices, 0)[..., None]), self.targets[indices].astype(np.int64)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} {'training' if self.train else 'test'} images in {self.raw_folder})"

    def _find(self, file: Remote) -> Path | None:
        return next(filter(Path.exists, [self.raw_folder / file.name, self.raw_folder / f"{file.name}.gz"]), None)

    def _read(self, images_file: Remote, labels_file: Remote) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        images_path, labels_path = self._find(images_file), self._find(labels_file)
        if not (images_path and labels_path):
            missing = labels_file if images_path else images_file
            raise DatasetError(f"{missing.name}[.gz] is not in {self.raw_folder}: pass download=True, or another root")
        images, labels = read_idx(images_path, 3), read_idx(labels_path, 1)
        if images.shape != (len(labels), 28, 28) or labels.max(initial=0) >= len(self.classes):
            raise DatasetError(
                f"{images_path} and {labels_path.name} do not belong together: expected a 28x28 image for each label "
                f"from 0 to 9, got images {images.shape} and {len(labels)} labels up to {labels.max(initial=0)}"
            )
        return images, labels.astype(np.int64)


class FashionMNISTSample(FashionMNIST):
    """The first 6,000 training and 1,000 test images of Fashion-MNIST, which come with the package."""

    def __init__(self, train: bool = True, transform: Transform = None, target_transform: Transform = None) -> None:
        super().__init__(Path(__file__).parent, train, transform, target_transform)

    @property
    def raw_folder(self) -> Path:
        return self.root / "sample"
