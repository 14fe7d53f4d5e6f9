"""What a folder lists, and what edits to the lists do."""

import copy
import json
import os
import pickle
import random
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from flowdata import DataLoader
from flowvision.datasets import DatasetFolder, ImageFolder, default_loader
from flowvision.datasets.samples import Samples
from flowvision.transforms import ToTensor
from tests.flowvision.pictures import fill, pets, pixels, save


def listed(dataset):
    return [(os.path.relpath(path, dataset.root), label) for path, label in dataset.samples]


def labels(dataset):
    """The labels that come out, which must be the same singly and in batches."""
    singly = [dataset[i][1] for i in range(len(dataset))]
    assert [label for _, batch in DataLoader(dataset, 5) for label in batch.tolist()] == singly
    return singly


@pytest.fixture
def dataset(tmp_path):
    return ImageFolder(pets(tmp_path, 2), ToTensor())


def test_the_attributes(tmp_path):
    dataset = ImageFolder(str(fill(tmp_path, "dog/b.png", "dog/a.png", "cat/z.png", "cat/more/a.png", "loose.png")))
    assert (dataset.classes, dataset.class_to_idx) == (["cat", "dog"], {"cat": 0, "dog": 1})
    assert listed(dataset) == [("cat/z.png", 0), ("cat/more/a.png", 0), ("dog/a.png", 1), ("dog/b.png", 1)]
    assert dataset.imgs is dataset.samples
    assert json.dumps(dataset.targets) == "[0, 0, 1, 1]"
    assert (dataset.root, dataset.loader) == (str(tmp_path), default_loader)
    assert repr(dataset) == f"ImageFolder(4 files of 2 classes in {tmp_path})"
    image, label = dataset[-1]
    assert isinstance(image, Image.Image) and type(label) is int
    assert_array_equal(image, pixels(0))
    assert len(list(dataset)) == 4
    with pytest.raises(IndexError, match="index 4 is out of range for 4"):
        dataset[4]


def test_what_systems_leave_behind_is_not_data(tmp_path):
    litter = [".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cat/._a.png", "cat/.thumbs/a.png", "cat/@eaDir/a.png"]
    fill(tmp_path, "cat/a.png", "$RECYCLE.BIN/a.png", *litter)
    for name in "Thumbs.db", "desktop.ini", ".DS_Store":
        (tmp_path / "cat" / name).touch()
    os.mkfifo(tmp_path / "cat/pipe.png")
    assert listed(ImageFolder(tmp_path)) == [("cat/a.png", 0)]
    assert listed(ImageFolder(tmp_path, is_valid_file=lambda path: True)) == [("cat/a.png", 0)]


def test_a_root_may_be_hidden_or_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    pets(tmp_path / ".data")
    assert len(ImageFolder("~/.data")) == len(ImageFolder(Path("~/.data"))) == 12


def test_any_case_and_any_name(tmp_path):
    names = ["cat/A.JPG", "cat/b [1].Png", "cat/d.png/猫.JPEG", os.fsdecode(b"cat/latin\xe9.png")]
    dataset = ImageFolder(fill(tmp_path, *names))
    assert {name for name, _ in listed(dataset)} == set(names)
    assert {image.size for image, _ in dataset} == {(20, 12)}


def test_a_copy_from_macos_gives_the_same_dataset(tmp_path):
    names = ["éclair/é.png", "éclair/f.png", "éclair/ü/a.png", "éclair/v/a.png", "flan/a.png"]
    composed, decomposed = (
        ImageFolder(fill(tmp_path / form, *(unicodedata.normalize(form, name) for name in names)))
        for form in ("NFC", "NFD")
    )
    assert composed.class_to_idx == decomposed.class_to_idx == {"flan": 0, "\xe9clair": 1}
    assert list(composed) == list(decomposed)
    assert ImageFolder(composed.root, class_to_idx={"e\u0301clair": 0, "flan": 1}).targets == [1, 0, 0, 0, 0]


def test_both_spellings_of_a_name_are_one_class(tmp_path):
    assert ImageFolder(fill(tmp_path, "\xe9/a.png", "e\u0301/b.png")).targets == [0, 0]


def test_links_are_followed_but_not_in_circles(tmp_path):
    fill(tmp_path, "train/cat/a.png", "elsewhere/b.png", "valid/c.png")
    links = {
        "train/dog": "../elsewhere",
        "train/all": ".",
        "train/cat/twin.png": "a.png",
        "train/cat/self": ".",
        "train/cat/up": "..",
        "train/cat/above": "../..",
        "train/cat/knot": "knot",
        "elsewhere/back": "../train",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    assert listed(ImageFolder(tmp_path / "train")) == [("cat/a.png", 0), ("cat/twin.png", 0), ("dog/b.png", 1)]


def test_a_dangling_link_is_named_when_read(tmp_path):
    (fill(tmp_path, "cat/a.png") / "cat/gone.png").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        ImageFolder(tmp_path)[1]


def test_nothing_is_written_to_the_root(tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    pets(tmp_path)
    before = state()
    assert len(labels(ImageFolder(tmp_path, ToTensor(), cache=True))) == 12
    assert state() == before


def test_missing_and_empty_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ImageFolder(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="no class folder"):
        ImageFolder(fill(tmp_path, "flat.png"))
    (fill(tmp_path, "dog/a.png") / "cat").mkdir()
    with pytest.raises(FileNotFoundError, match=r"\.jpg.* classes cat in .*allow_empty"):
        ImageFolder(tmp_path)
    assert ImageFolder(tmp_path, allow_empty=True).targets == [1]


def test_a_validation_folder_takes_the_training_numbers(tmp_path):
    train, root = ImageFolder(pets(tmp_path / "train")), fill(tmp_path / "valid", "dog/a.png", "eel/a.png")
    given, assigned = ImageFolder(root, ToTensor(), class_to_idx=train.class_to_idx), ImageFolder(root, ToTensor())
    twin = copy.copy(assigned)
    assigned.class_to_idx = train.class_to_idx
    for valid in given, assigned:
        assert labels(valid) == valid.targets == [label for _, label in valid.imgs] == [1, 2]
        assert (valid.classes, valid.class_to_idx) == (train.classes, train.class_to_idx)
    assert labels(twin) == [0, 1]


def test_a_class_that_training_lacks_is_not_dropped_in_silence(dataset):
    with pytest.raises(ValueError, match="class folders eel, which are not in class_to_idx"):
        ImageFolder(dataset.root, class_to_idx={"cat": 0, "dog": 1})
    with pytest.warns(UserWarning, match="keep their labels"):
        dataset.class_to_idx = {"cat": 1, "dog": 0}
    assert labels(dataset) == [0, 0, 1, 1, 2, 2]


def test_a_validation_folder_with_no_images_is_refused(tmp_path):
    (tmp_path / "cat").mkdir()
    with pytest.raises(FileNotFoundError, match="no valid file"):
        ImageFolder(tmp_path, class_to_idx={"cat": 0})


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("d.samples = d.samples[3:]", [1, 2, 2]),
        ("d.samples = d.samples[::-1]; d.targets = d.targets[::-1]", [2, 2, 1, 1, 0, 0]),
        ("d.targets = d.targets[::-1]; d.samples = d.samples[::-1]", [2, 2, 1, 1, 0, 0]),
        ("d.imgs.reverse(); d.targets = np.array(d.targets)", [2, 2, 1, 1, 0, 0]),
        ("del d.samples[0]; del d.targets[0]", [0, 1, 1, 2, 2]),
        ("d.samples[0] = (Path(d.samples[0][0]), np.int64(7))", [7, 0, 1, 1, 2, 2]),
        ("d.samples += d.samples[:1]", [0, 0, 1, 1, 2, 2, 0]),
        ("d.samples = [(path, label / 2) for path, label in d.samples]", [0, 0, 0.5, 0.5, 1, 1]),
        ("d.targets[1] = 9", [0, 9, 1, 1, 2, 2]),
        ("d.targets = np.array(d.targets); d.targets[d.targets == 2] = 0", [0, 0, 1, 1, 0, 0]),
        ("d.target_transform = lambda label: -label", [0, 0, -1, -1, -2, -2]),
        ("d.class_to_idx = {'cat': 1, 'dog': 1, 'eel': 0}", [1, 1, 1, 1, 0, 0]),
        ("d.class_to_idx = {'Cat': 0, 'Dog': 1, 'Eel': 2}", [0, 0, 1, 1, 2, 2]),
        (
            "d.samples = [(p, 2 - n) for p, n in d.samples]; d.class_to_idx = {'cat': 2, 'dog': 1, 'eel': 0}",
            [2, 2, 1, 1, 0, 0],
        ),
        (
            "d.class_to_idx = {'cat': 2, 'dog': 1, 'eel': 0}\n"
            "d.samples = [(p, d.class_to_idx[d.classes[n]]) for p, n in d.samples]",
            [2, 2, 1, 1, 0, 0],
        ),
    ],
)
def test_edits_take_effect(dataset, script, expected):
    exec(script, {"d": dataset, "np": np, "Path": Path})
    assert labels(dataset) == labels(copy.deepcopy(dataset)) == expected


def test_a_pickled_dataset_can_still_be_edited(dataset):
    twin = pickle.loads(pickle.dumps(dataset))
    twin.targets[0] = 5
    assert twin[0][1] == 5
    twin.imgs.pop()
    assert (len(twin), len(dataset)) == (5, 6)


def test_a_replaced_loader_is_used(dataset):
    dataset.loader = lambda path: default_loader(path).convert("L")
    assert dataset[0][0].shape == next(iter(DataLoader(dataset, 3)))[0].shape[1:] == (1, 12, 20)


def test_subclasses_choose_the_classes_the_files_and_the_samples(tmp_path):
    class Few(ImageFolder):
        def find_classes(self, directory):
            return ["eel", "cat/young"], {"eel": 0, "cat/young": 1}

    class Odd(ImageFolder):
        @staticmethod
        def make_dataset(directory, class_to_idx, **options):
            return ImageFolder.make_dataset(directory, class_to_idx, **options)[1::2]

    class Named(ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), os.path.basename(self.imgs[index][0])

    save(pets(tmp_path, 1) / "cat/young/a.png", pixels(0))
    assert listed(Few(tmp_path)) == [("cat/young/a.png", 1), ("eel/0.png", 0)]
    assert labels(Odd(tmp_path, ToTensor())) == [0, 2]
    assert list(next(iter(DataLoader(Named(tmp_path, ToTensor()), 2)))[2]) == ["0.png", "a.png"]


def test_a_folder_of_other_files(tmp_path):
    for label, name in enumerate(["a/x.npy", "b/y.NPY", "b/notes.txt"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("wb") as file:
            np.save(file, [label])
    values, targets = next(iter(DataLoader(DatasetFolder(tmp_path, np.load, (".npy",), np.negative, float), 8)))
    assert (values.tolist(), targets.tolist()) == ([[0], [-1]], [0.0, 1.0])
    assert len(DatasetFolder(tmp_path, np.load, ".txt", allow_empty=True)) == 1
    assert len(DatasetFolder(tmp_path, np.load, is_valid_file=os.path.isfile)) == 3
    for options in {}, {"extensions": (".npy",), "is_valid_file": bool}:
        with pytest.raises(ValueError, match="either extensions or is_valid_file"):
            DatasetFolder(tmp_path, np.load, **options)


items = st.tuples(st.text("a/é\0\udce9", max_size=5), st.integers()) | st.tuples(st.text("b"), st.floats(0, 1))
places = st.integers(-4, 4)
slices = st.builds(slice, st.none() | places, st.none() | places, st.sampled_from([None, 2, -1]))
calls = st.one_of(
    st.tuples(st.sampled_from(["append", "remove", "count", "index", "__contains__"]), items),
    st.tuples(st.sampled_from(["insert", "__setitem__"]), places, items),
    st.tuples(st.sampled_from(["__getitem__", "__delitem__"]), places | slices),
    st.tuples(st.sampled_from(["pop", "__mul__", "__imul__"]), st.integers(-1, 2)),
    st.tuples(st.sampled_from(["extend", "__add__", "__iadd__", "__eq__"]), st.lists(items, max_size=3)),
    st.tuples(st.just("__setitem__"), slices, st.lists(items, max_size=3)),
    st.tuples(st.sampled_from(["sort", "reverse", "clear", "copy", "__repr__"])),
)


@given(st.lists(items, max_size=6), st.lists(calls, max_size=8))
def test_samples_behave_as_a_list(start, script):
    def outcome(sequence, name, *args):
        try:
            return getattr(sequence, name)(*args)
        except (IndexError, ValueError) as error:
            return type(error)

    ours, theirs = Samples(start), list(start)
    before = copy.copy(ours)
    for call in script:
        assert outcome(ours, *call) == outcome(theirs, *call)
        assert list(ours) == theirs
        assert ours.edited or theirs == start
    assert before == start


def test_samples_go_where_lists_go(dataset):
    plain = list(dataset.samples)
    assert plain[:1] + dataset.samples == plain[:1] + plain
    assert np.array(dataset.samples).shape == (6, 2)
    assert dict(dataset.samples) == dict(plain)
    random.Random(0).shuffle(dataset.samples)
    random.Random(0).shuffle(plain)
    assert plain == dataset.samples
