"""Datasets that are held in memory, so that a whole batch is one gather."""

import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from flowdata import Dataset, default_collate, draws
from flowdata.arrays import in_one_library, library_of, numpy_view, take
from flowvision.datasets.files import DamagedFile, DatasetError, Remote, resolve_root
from flowvision.transforms.base import Transform as Ours
from flowvision.transforms.base import takes_batches

Transform = Callable[[Any], Any] | None


class InMemoryDataset(Dataset[tuple[Any, Any]]):
    """A sample is (PIL image, class number). `data` and `targets` are read afresh each time, so edits take effect."""

    mirrors: ClassVar[list[str]]
    resources: ClassVar[list[Remote]]
    classes: list[str]
    data: Any
    targets: Any

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
        source_url: str | None = None,
    ) -> None:
        self.root, self.train, self.source_url = resolve_root(root), train, source_url
        self.transform, self.target_transform = checked(self, transform), target_transform
        try:
            self._load()
            return
        except DatasetError as error:
            if not download:
                raise
            damage = f"{error}\n" if isinstance(error, DamagedFile) else ""
        try:
            self.download()
        except DatasetError as error:
            raise DatasetError(f"{damage}{error}") from error.__cause__
        self._load()

    def download(self) -> None:
        """Fetch the files, of both splits, that are missing or damaged."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        from PIL import Image

        image = self.data[index]
        if not isinstance(image, Image.Image):
            image = Image.fromarray(np.asarray(image))
        return transformed(self, image, self._target(index))

    def __getbatch__(self, indices: NDArray[np.int64]) -> Any:
        pixels = numpy_view(self.data) if library_of(self.data) else self.data
        if not _are_images(pixels) or self.transform is None or not takes_batches(self.transform):
            return NotImplemented
        images = take(pixels, indices)
        images = self.transform(images if images.ndim == 4 else images[..., None])
        targets = self.targets
        if self.target_transform is None:
            if type(targets) is np.ndarray and targets.dtype == np.int64 and targets.ndim == 1:
                return [images, targets[indices]]
            if type(targets) is list and set(map(type, rows := [targets[i] for i in indices.tolist()])) == {int}:
                return [images, np.array(rows)]
        return labelled(images, list(map(self._target, indices.tolist())), self.target_transform)

    @property
    def batch_needs_seeding(self) -> bool:
        """Tells the loader that `__getbatch__` calls the user's code, which may draw from any generator."""
        return self.target_transform is not None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} {'training' if self.train else 'test'} images in {self.root})"

    def _load(self) -> None:
        """Set `data`, `targets` and `classes` from the files, and write nothing."""
        raise NotImplementedError

    def _target(self, index: int) -> Any:
        return self.targets[index]

    @classmethod
    def _name(cls) -> str:
        """The dataset's name on mirrors. A subclass has its parent's, unless it has files of its own."""
        return next(base.__name__ for base in cls.__mro__ if "resources" in vars(base))


def checked(dataset: object, transform: Transform) -> Transform:
    if isinstance(transform, list | tuple) or (isinstance(transform, type) and issubclass(transform, Ours)):
        raise TypeError(
            f"{type(dataset).__name__}: expected one transform, such as ToTensor() with its brackets or a "
            f"Compose([...]), got {transform!r}"
        )
    return transform


def transformed(dataset: Any, image: Any, target: Any) -> tuple[Any, Any]:
    """Return one sample, after the dataset's two transforms."""
    return (
        image if dataset.transform is None else dataset.transform(image),
        target if dataset.target_transform is None else dataset.target_transform(target),
    )


def labelled(images: Any, targets: Sequence[Any], target_transform: Transform) -> Any:
    """Return the batch of these finished images and their targets, each transformed under its sample's draws."""
    if target_transform is not None:
        with draws.current(len(targets)).active() as scope:
            targets = [target_transform(target) for scope.row, target in enumerate(targets)]
    return in_one_library([images, default_collate(tuple(targets))])


def _are_images(pixels: Any) -> bool:
    """Say whether each row becomes a grey or RGB PIL image with the same bytes."""
    return (
        isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and (pixels.ndim == 3 or pixels.shape[3:] == (3,))
    )
