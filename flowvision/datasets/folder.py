"""Datasets of files that are sorted into one folder for each class."""

import contextlib
import numbers
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowdata import Dataset
from flowvision import transforms
from flowvision.datasets.base import Transform, checked, labelled, transformed
from flowvision.datasets.batches import BatchMaker
from flowvision.datasets.cache import DecodedCache
from flowvision.datasets.decode import Pixels, decode, default_loader
from flowvision.datasets.files import resolve_root
from flowvision.datasets.listing import class_folders, composed, is_hidden, labelled_files
from flowvision.datasets.samples import Samples

Root = str | os.PathLike[str]

IMG_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_SMALLEST_CACHE = 1024


def find_classes(directory: Root) -> tuple[list[str], dict[str, int]]:
    """Return the sorted names of the class folders, and each one's number."""
    if not (classes := sorted(class_folders(os.path.expanduser(directory)))):
        raise FileNotFoundError(f"found no class folder in {directory}: expected files such as {directory}/cat/1.jpg")
    return classes, {name: number for number, name in enumerate(classes)}


def make_dataset(
    directory: Root,
    class_to_idx: Mapping[str, int] | None = None,
    extensions: str | Iterable[str] | None = None,
    is_valid_file: Callable[[str], bool] | None = None,
    allow_empty: bool = False,
) -> Samples:
    """List (path, label) for each file of the classes that has one of `extensions`, or passes `is_valid_file`."""
    if (extensions is None) == (is_valid_file is None):
        raise ValueError("make_dataset: expected either extensions or is_valid_file, got both or neither")
    if class_to_idx is None:
        class_to_idx = find_classes(directory)[1]
    if not class_to_idx:
        raise ValueError("make_dataset: expected at least one class in class_to_idx, got none")
    endings = tuple(map(str.lower, [extensions] if isinstance(extensions, str) else extensions or ()))
    is_valid = is_valid_file or (lambda path: path.lower().endswith(endings))
    counts: Counter[str] = Counter()

    def counted() -> Iterable[tuple[str, int]]:
        for path, name in labelled_files(os.path.expanduser(directory), class_to_idx, is_valid):
            counts[name] += 1
            yield path, class_to_idx[name]

    samples = Samples(counted())
    if not allow_empty and (empty := sorted(class_to_idx.keys() - counts.keys())):
        wanted = f"ending in {', '.join(endings)}" if endings else "that passes is_valid_file"
        raise FileNotFoundError(
            f"found no file {wanted} for the classes {', '.join(empty)} in {directory}. Remove their folders, or "
            "pass allow_empty=True."
        )
    return samples


class DatasetFolder(Dataset[tuple[Any, Any]]):
    """Files laid out as root/class/.../file. A sample is (`loader(path)`, class number).

    `samples` lists (path, label), and `targets` the labels. Both may be edited or replaced. Labels come from
    `targets` while `samples` is untouched, and from `samples` after that. `class_to_idx` gives the folder another
    dataset's numbering, and then some of the classes may be absent.
    """

    _listed: Samples | None = None

    def __init__(
        self,
        root: Root,
        loader: Callable[[str], Any],
        extensions: tuple[str, ...] | None = None,
        transform: Transform = None,
        target_transform: Transform = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        class_to_idx: Mapping[str, int] | None = None,
    ) -> None:
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.loader, self.extensions = loader, extensions
        self.transform, self.target_transform = checked(self, transform), target_transform
        self.classes, self._class_to_idx = self.find_classes(self.root)
        if class_to_idx is not None:
            if unknown := _unknown(self.classes, class_to_idx):
                raise ValueError(
                    f"{type(self).__name__}: {root} has the class folders {', '.join(unknown)}, which are not in "
                    "class_to_idx. Add them to it, or move them away."
                )
            self.classes, self._class_to_idx = _in_order(class_to_idx), dict(class_to_idx)
        found = self.make_dataset(
            self.root,
            class_to_idx=self._class_to_idx,
            extensions=extensions,
            is_valid_file=is_valid_file,
            allow_empty=allow_empty or class_to_idx is not None,
        )
        if not found and not allow_empty and class_to_idx is not None:
            raise FileNotFoundError(f"found no valid file in {root}. Pass allow_empty=True if that is as it should be.")
        self._listed = found if isinstance(found, Samples) and not found.edited else Samples(found)
        self.samples: Any = self._listed
        self.targets: Any = _labels_of(self.samples)

    def find_classes(self, directory: Root) -> tuple[list[str], dict[str, int]]:
        """Override this to use only some classes, or to number them another way."""
        return find_classes(directory)

    make_dataset = staticmethod(make_dataset)

    @property
    def class_to_idx(self) -> dict[str, int]:
        """Each class's number. Assigning to it renumbers the samples, unless they have been edited."""
        return self._class_to_idx

    @class_to_idx.setter
    def class_to_idx(self, new: dict[str, int]) -> None:
        if self._is_as_listed() and np.array_equal(self.targets, _labels_of(self.samples)):
            self._renumber(new)
        self._class_to_idx = new

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, label = self._entry(index)
        return transformed(self, self._load(path), label)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} files of {len(self.classes)} classes in {self.root})"

    def _is_as_listed(self) -> bool:
        return self._listed is not None and self.samples is self._listed and not self._listed.edited

    def _entry(self, index: int) -> tuple[Any, Any]:
        if not -(count := len(self.samples)) <= index < count:
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {count} samples")
        path, label = self.samples[index]
        if self._is_as_listed() and len(self.targets) == count:
            label = self.targets[index]
            if getattr(label, "ndim", None) == 0:  # Making `targets` an array or a tensor changes no sample.
                label = label.item()
        return path, label

    def _load(self, path: Any) -> Any:
        return self.loader(path)

    def _renumber(self, new: Mapping[str, int]) -> None:
        old, by_name = self._class_to_idx, {composed(name): number for name, number in new.items()}
        moves = {(number, by_name[composed(name)]) for name, number in old.items() if composed(name) in by_name}
        if _unknown(old, new) or len(table := dict(moves)) < len(moves):
            if any(before != after for before, after in moves):
                warnings.warn(
                    f"{type(self).__name__}: the new class_to_idx leaves out or splits some classes, so the samples "
                    "keep their labels. Assign `samples` too.",
                    stacklevel=3,
                )
            return
        self.classes = _in_order(new)
        if any(before != after for before, after in moves):
            renumbered = Samples((path, table.get(label, label)) for path, label in self.samples)
            # New objects, as a shallow copy of the dataset shares the old ones.
            vars(self).update({name: renumbered for name, value in vars(self).items() if value is self.samples})
            self.targets = _labels_of(renumbered)


class ImageFolder(DatasetFolder):
    """Images laid out as root/class/.../file. A sample is (upright RGB PIL image, class number).

    `cache` keeps the decoded pixels on disk: in the folder that it names, or under `FLOW_DATA` if it is True.
    `cache_max_side` shrinks each image to that longer side, and `cache_max_bytes` bounds the cache's file.
    """

    # For subclasses that build their own `samples` and never call `__init__`.
    _cache: DecodedCache | None = None
    _batches = BatchMaker()

    def __init__(
        self,
        root: Root,
        transform: Transform = None,
        target_transform: Transform = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        class_to_idx: Mapping[str, int] | None = None,
        cache: bool | Root | None = False,
        cache_max_side: int | None = None,
        cache_max_bytes: int | None = None,
    ) -> None:
        folder = _cache_folder(root, loader, cache, cache_max_side, cache_max_bytes)
        extensions = IMG_EXTENSIONS if is_valid_file is None else None
        super().__init__(
            root, loader, extensions, transform, target_transform, is_valid_file, allow_empty, class_to_idx=class_to_idx
        )
        self.imgs = self.samples
        self._batches = BatchMaker()
        if folder:
            side, size = (cap and int(cap) for cap in (cache_max_side, cache_max_bytes))  # 20e9 is a float.
            self._cache = DecodedCache(folder, os.path.expanduser(root), len(self.samples), side, size)

    def __getbatch__(self, indices: NDArray[np.int64]) -> Any:
        if self.loader is not default_loader:
            return NotImplemented
        paths, labels = zip(*map(self._entry, indices.tolist()), strict=True)
        with self._decoder() as load:
            if not transforms.takes_batches(self.transform):
                return self._batches.through_any(partial(transformed, self), load, paths, labels)
            images = self._batches.through_ours(self.transform, load, paths)
        return NotImplemented if images is NotImplemented else labelled(images, labels, self.target_transform)

    @property
    def batch_needs_seeding(self) -> bool:
        """Tells the loader that `__getbatch__` calls the user's code, which may draw from any generator."""
        return self.target_transform is not None or not transforms.takes_batches(self.transform)

    def _load(self, path: Any) -> Any:
        from PIL import Image

        if self.loader is not default_loader:
            return self.loader(path)
        with self._decoder() as load:
            return Image.fromarray(load(path))

    def _decoder(self) -> contextlib.AbstractContextManager[Callable[..., Pixels]]:
        return self._cache.opened() if self._cache else contextlib.nullcontext(decode)


def _labels_of(samples: Iterable[Any]) -> list[Any]:
    """List the labels. Equal numbers share one object, so that reading them dirties few pages in a worker."""
    shared: dict[int, int] = {}
    return [shared.setdefault(each[1], each[1]) if type(each[1]) is int else each[1] for each in samples]


def _in_order(class_to_idx: Mapping[str, int]) -> list[str]:
    return sorted(class_to_idx, key=class_to_idx.__getitem__)


def _unknown(classes: Iterable[str], class_to_idx: Mapping[str, int]) -> list[str]:
    return sorted(set(map(composed, classes)) - set(map(composed, class_to_idx)))


def _cache_folder(
    root: Root, loader: object, cache: bool | Root | None, max_side: int | None, max_bytes: int | None
) -> Path | None:
    """Check the cache's arguments, and return where it goes."""
    for name, value, least in ("cache_max_side", max_side, 1), ("cache_max_bytes", max_bytes, _SMALLEST_CACHE):
        if value is not None and not cache:
            raise ValueError(f"ImageFolder: {name} is a setting of the cache. Pass cache=True too.")
        if value is not None and not (isinstance(value, numbers.Real) and value >= least and value % 1 == 0):
            raise ValueError(f"ImageFolder: expected {name} to be a whole number of at least {least}, got {value!r}")
    if not cache:
        return None
    if loader is not default_loader:
        raise ValueError("ImageFolder: the cache holds what the built-in loader decodes. Leave out loader= or cache=.")
    folder = resolve_root(None) / ".decoded" if cache is True else Path(cache).expanduser()
    real, top = folder.resolve(), Path(root).expanduser().resolve()
    if real != top and real.is_relative_to(top) and not is_hidden(real.relative_to(top).parts[0]):
        raise ValueError(f"ImageFolder: the cache {folder} would be in a class folder of {root}. Put it elsewhere.")
    return folder
