"""Each recipe, on small data, and `predict` on what it saves."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

import flowcore as flow
from flowdata import DataLoader
from flowvision import datasets, models
from recipes import cifar, cifar_fast, finetune, harness, mlp, predict
from tests.recipes import tiny

pytestmark = pytest.mark.usefixtures("no_pictures")


def run(recipe, *options, **settings):
    recipe.main(list(map(str, options)), **settings)


def write_images(root, **counts):
    """Each class has a colour of its own."""
    for number, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True)
        for n in range(count):
            Image.new("RGB", (40 + n, 36), tuple(np.roll([250, 10 * n, 0], number))).save(root / name / f"{n}.png")


@pytest.mark.parametrize(("recipe", "name", "classes"), [(mlp, "kmnist", 10), (cifar, "cifar100", 100)])
def test_a_recipe_trains_on_another_dataset_goes_on_and_predicts(recipe, name, classes, mirror, tmp_path, capsys):
    command = "--dataset", name, "--out", tmp_path / "run", "--resume"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOW_DATA", str(tmp_path))
        patch.setattr(datasets.CIFAR100, "_train_size", datasets.CIFAR10._train_size)
        patch.setattr(datasets.CIFAR100, "_test_size", datasets.CIFAR10._test_size)
        run(recipe, *command, "--epochs=1")
        run(recipe, *command, "--epochs=2")
    assert capsys.readouterr().out.count("\nepoch ") == 2
    write_images(tmp_path, photos=1)
    run(predict, tmp_path / "run", tmp_path / "photos", "--csv", "--top=1000")
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert len(rows) == classes
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(1, abs=1e-3)


def test_predict_gives_the_model_s_answers_and_keeps_names_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.main("--out=run", "--epochs=1")
    with pytest.raises(SystemExit, match=r"holds a 'tiny'.*constructors="):
        run(predict, "run", "any.png")
    dataset, names = tiny.images(2), ["@cmd.png", "tab\t.png"]
    for name, pixels in zip(names, dataset.data, strict=True):
        Image.fromarray(pixels).save(name)
    (tmp_path / "broken.png").write_text("no image")
    own = {"tiny": tiny.make_model}
    expected = predict.load_model("run", own)[0](np.stack([dataset[0][0], dataset[1][0]])).softmax(1).detach().numpy()

    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"(?s)broken.png.*1 of 3 files could not be read"):
        run(predict, "run", "broken.png", *names, "--csv", constructors=own)
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    found = {(row["file"], row["class"]): float(row["probability"]) for row in rows}
    cells = [(file, name) for file in ["'@cmd.png", r"tab\t.png"] for name in ["'=1+1", "$a_{$", "plain"]]
    assert found == pytest.approx(dict(zip(cells, expected.ravel(), strict=True)), abs=1e-5)

    run(predict, "run/last.safetensors", names[0], "--top=1", constructors=own)
    assert capsys.readouterr().out.split() == [names[0], f"{expected[0].max():.1%}", tiny.CLASSES[expected[0].argmax()]]


def test_predict_refuses_other_files_and_a_card_that_would_fetch_weights(tmp_path):
    flow.save({"weight": flow.zeros(1)}, tmp_path / "plain")
    with pytest.raises(SystemExit, match="not the checkpoint of a run"):
        run(predict, tmp_path / "plain", "any.png")
    card = {"model": "mlp", "classes": ["a"], "preprocessing": {"size": 28}, "arguments": {"weights": "other.pth"}}
    with pytest.raises(ValueError, match="expected whole numbers"):
        harness.Card.from_json(card)


@pytest.mark.parametrize("freeze", [False, True])
def test_finetune_trains_the_head_or_all(freeze, tmp_path, monkeypatch, capsys):
    class Small(flow.nn.Module):
        def __init__(self, num_classes=7):
            super().__init__()
            self.bn, self.fc = flow.nn.BatchNorm2d(3), flow.nn.Linear(3, num_classes)

        def forward(self, images):
            return self.fc(self.bn(images).mean((2, 3)))

    monkeypatch.setattr(models, "resnet18", models.weights.builder(Small))
    flow.save(start := Small().state_dict(), tmp_path / "start")
    write_images(tmp_path / "images", red=5, green=6)
    options = "--weights", tmp_path / "start", "--image-size=32", "--lr=0.1", "--out", tmp_path / "run"
    run(finetune, tmp_path / "images", *options, *["--freeze"] * freeze)
    assert "2 classes: green, red\n9 training and 2 validation images" in capsys.readouterr().out
    monkeypatch.chdir(tmp_path)
    run(finetune, "images", *options, *["--freeze"] * freeze, "--resume")  # The same folder, spelt otherwise.
    assert "with 10 of 10 epochs done" in capsys.readouterr().out
    write_images(tmp_path / "others", red=5, green=6)
    with pytest.raises(SystemExit, match=r"folder was .*images and is others"):
        run(finetune, "others", *options, *["--freeze"] * freeze, "--resume")
    metrics, weights = tiny.saved(tmp_path / "run")
    assert metrics[-1]["test_accuracy"] == 1
    assert {np.array_equal(weights[name], start[name]) for name in start if name.startswith("bn.")} == {freeze}
    card = harness.load_checkpoint(tmp_path / "run")["card"]
    assert json.loads(json.dumps(card)) == card
    assert (card["model"], card["preprocessing"]["size"]) == ("resnet18", 32)


@pytest.mark.parametrize(
    ("counts", "classes", "sizes"),
    [
        ({"car": 10, "train": 5, "test": 1}, ["car", "test", "train"], [13, 3]),
        ({"train/a": 5, "train/b": 5}, ["a", "b"], [8, 2]),
        ({"train/a": 5, "train/b": 5, "test": 3}, ["a", "b"], [8, 2]),
        ({"Train/a": 2, "Train/b": 2, "Val/b": 3, "test/a": 1}, ["a", "b"], [4, 3]),
        ({"Training/a": 2, "Training/b": 2, "Testing/a": 1}, ["a", "b"], [4, 1]),
    ],
)
def test_finetune_finds_or_makes_a_validation_split(counts, classes, sizes, tmp_path):
    write_images(tmp_path, **counts)
    found, *splits = finetune.read_folder(tmp_path, 0.2, 0)
    assert (found, list(map(len, splits))) == (classes, sizes)
    samples = [split.dataset.samples[index] for split in splits for index in split.indices]
    assert len(set(samples)) == sum(sizes)
    assert all(path.split("/")[-2] == classes[label] for path, label in samples)


def test_the_split_is_stratified():
    labels = np.random.default_rng(0).permutation(np.repeat(range(4), [100, 10, 2, 1]))
    assert np.bincount(labels[finetune.stratified(labels, 0.2, 0)], minlength=4).tolist() == [20, 2, 1, 0]


@pytest.mark.parametrize(
    ("counts", "reason"),
    [
        ({}, "no class folder"),
        ({"a": 2}, "two or more"),
        ({"a": 1, "b": 1}, "none for validation"),
        ({"train/a": 1, "train/b": 1, "val/B": 1}, "val has classes that .*train lacks: B"),
    ],
)
def test_finetune_names_what_is_wrong_with_a_folder(counts, reason, tmp_path):
    write_images(tmp_path, **counts)
    with pytest.raises(SystemExit, match=reason):
        run(finetune, tmp_path, "--weights=none")


def test_finetune_lists_all_broken_files_before_it_starts_a_run(tmp_path):
    write_images(tmp_path / "images", a=3, b=3)
    cut = tmp_path / "images/a/0.png"
    cut.write_bytes(cut.read_bytes()[:60])
    (tmp_path / "images/b/1.png").write_text("no image")
    with pytest.raises(SystemExit, match=r"a/0.png.*\n.*b/1.png.*\n2 of 6 files cannot be read") as ending:
        run(finetune, tmp_path / "images", "--weights=none", "--out", tmp_path / "run")
    assert "DataLoader" not in ending.value.code
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("options", "reason"), [(". --out runs/a", "could count as images"), ("x", "is not a folder")])
def test_finetune_refuses_paths_that_cannot_work(options, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        run(finetune, *options.split(), "--weights=none")
    assert reason in capsys.readouterr().err


def test_finetune_refuses_a_batch_of_one_pixel(tmp_path):
    write_images(tmp_path, a=2, b=2)
    with pytest.raises(SystemExit, match="a batch norm needs two images"):
        run(finetune, tmp_path, "--weights=none", "--image-size=32", "--batch-size=1")


def test_cifar_fast_shifts_at_random_and_mirrors_in_turn(device):
    class Pixels:
        data, targets = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8), range(12)

    plain = cifar_fast.PREPROCESSING.to_tensor()(Pixels.data)
    padded = np.pad(plain, [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect")
    dataset, views = cifar_fast.DeviceImages(Pixels, None, device, augment=True), []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        ((images, labels),) = DataLoader(dataset, 12, seed=epoch)
        assert (images.device, labels.tolist()) == (device, [*range(12)])
        for image, source in zip(images.numpy(), padded, strict=True):
            crops = {
                (y, x, s): source[:, y : y + 32, x : x + 32][..., ::s] for y, x in np.ndindex(5, 5) for s in (1, -1)
            }
            views.append(next(key for key, crop in crops.items() if np.allclose(crop, image, atol=1e-5)))
    rows, columns, mirrors = np.array(views).T
    assert set(rows) == set(columns) == {0, 1, 2, 3, 4}
    assert set(mirrors[:12]) == {1, -1}
    assert (mirrors[:12] == -mirrors[12:]).all()
