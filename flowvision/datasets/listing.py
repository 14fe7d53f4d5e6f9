"""Which folders under a root are classes and which files are data, in torchvision's order.

Names are compared and sorted in their composed form (NFC). macOS writes accents decomposed, and a copy made
there must get the same labels as any other.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath

# What operating systems, archivers and file servers leave behind, apart from names that start with a dot.
_LITTER = frozenset(
    {
        "$recycle.bin",
        "@eadir",
        "__macosx",
        "__pycache__",
        "desktop.ini",
        "lost+found",
        "system volume information",
        "thumbs.db",
    }
)


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def class_folders(root: str) -> dict[str, list[str]]:
    """Return each class's folders. There are two if its name is spelt both composed and decomposed."""
    found = defaultdict(list)
    for name in sorted(_entries(root, (os.path.realpath(root),))[0]):
        found[composed(name)].append(os.path.join(root, name))
    return dict(found)


def labelled_files(
    root: str, classes: Iterable[str], is_valid_file: Callable[[str], bool]
) -> Iterator[tuple[str, str]]:
    """Yield the path and class of every valid file in the classes' folders, at any depth."""
    folders, above = class_folders(root), (os.path.realpath(root),)
    for name in sorted(classes, key=composed):
        # A subclass may name any folder as a class, such as "birds/owl".
        tops = filter(os.path.isdir, folders.get(composed(name), [os.path.join(root, name)]))
        listings = [listing for top in tops for listing in _walk(top, above)]
        for folder, files in sorted(listings, key=lambda listing: composed(listing[0])):
            prefix = os.path.join(folder, "")
            for file in sorted(sorted(files), key=composed):
                if is_valid_file(path := prefix + file):
                    yield path, name


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    trail = (*above, os.path.realpath(folder))
    folders, files = _entries(folder, trail)
    yield folder, files
    for name in folders:
        yield from _walk(os.path.join(folder, name), trail)


def _entries(folder: str, trail: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the names of a folder's subfolders and files. `trail` has the real paths of those that led here."""
    folders, files = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_symlink() and not os.path.exists(entry):
                files.append(entry.name)  # Data that has gone missing should raise when read, not vanish.
            elif entry.is_file():
                files.append(entry.name)
            elif entry.is_dir() and not (entry.is_symlink() and _leads_back(entry.path, trail)):
                folders.append(entry.name)
    return folders, files


def _leads_back(link: str, trail: tuple[str, ...]) -> bool:
    target = os.path.realpath(link)
    return any(PurePath(folder).is_relative_to(target) for folder in trail)
