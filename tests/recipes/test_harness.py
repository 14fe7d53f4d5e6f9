"""What a run shows and keeps."""

import importlib.util
import json
import re
import sys

import numpy as np
import pytest
from PIL import Image

import flowcore as flow
from flowdata import DataLoader
from recipes import harness
from recipes.harness import loop, progress
from tests.conftest import need
from tests.flowcore.support import assert_close
from tests.recipes import tiny

FIGURES = r"loss \d\.\d{4}, [\d,]+ images/s, \d\d:\d\d left, \d+% waiting for data"


def test_a_run_s_folder(tmp_path):
    need(importlib.util.find_spec("matplotlib"), "matplotlib")
    metrics, _ = tiny.main("--out", tmp_path)
    assert json.loads((tmp_path / "settings.json").read_text())["lr"] == 0.02
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert tiny.outcome(lines, {})[0] == metrics
    best = harness.load_checkpoint(tmp_path)
    assert best["place"]["steps"] == max(metrics, key=lambda epoch: epoch["test_accuracy"])["steps"]
    assert {"version", "card", "model", "graph", "schedule", "loader"} <= best.keys()
    for name in "curves", "confusion", "mistakes":  # One of the classes would be a syntax error as mathtext.
        with Image.open(tmp_path / f"{name}.png") as picture:
            assert np.asarray(picture).std() > 10


def test_the_review_counts_each_image_and_keeps_the_worst():
    need(importlib.util.find_spec("matplotlib"), "matplotlib")
    from recipes.harness import plots

    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(100, 3)).astype(np.float32), rng.integers(3, size=100)
    batches = DataLoader(list(zip(logits, labels, strict=True)), 16)
    counts, worst = plots.review(lambda images, labels: flow.tensor(images), batches)
    guesses = logits.argmax(1)
    assert counts.tolist() == [[((labels == i) & (guesses == j)).sum() for j in range(3)] for i in range(3)]
    losses = flow.nn.functional.cross_entropy(flow.tensor(logits), labels, reduction="none").numpy()
    assert [each.loss for each in worst] == pytest.approx(sorted(losses[guesses != labels])[::-1][:24], rel=1e-5)


def test_without_matplotlib_a_run_says_how_to_get_pictures(tmp_path, no_pictures, capsys):
    tiny.main("--out", tmp_path, "--epochs=1")
    assert "install matplotlib" in capsys.readouterr().out


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(loop, "REPORT_SECONDS", 0)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setattr(progress.tqdm, "monitor_interval", 0)
    tiny.main("--epochs=1")
    shown = capsys.readouterr().err
    assert ("\r" in shown) == terminal
    assert re.search(rf"epoch 1 +100%\|.*\|, {FIGURES}" if terminal else rf"epoch 1 at 100%, {FIGURES}\n", shown)


def test_eager_mode_matches_the_graph(uninterrupted):
    assert_close(tiny.main("--eager")[1].values(), uninterrupted[1].values(), 1e-3)


def test_mixed_precision_is_close_and_its_scale_is_saved(tmp_path, no_pictures, uninterrupted):
    metrics, _ = tiny.main("--amp", "--epochs=1", "--out", tmp_path)
    assert metrics[0]["loss"] != uninterrupted[0][0]["loss"] == pytest.approx(metrics[0]["loss"], rel=0.3)
    assert harness.load_checkpoint(tmp_path)["graph"]["__graph__"]["scalers"]


def test_the_device_defaults_to_cuda_where_it_works(gpu, capsys):
    gpu.launched.clear()
    metrics, _ = tiny.main("--epochs=1", "--smooth", train=tiny.images(8), test=tiny.images(8))
    assert capsys.readouterr().out.startswith("training on cuda:0\n")
    assert metrics[0]["loss"] == pytest.approx(np.log(3), abs=0.2)
    assert gpu.launched


def test_a_gpu_is_fed_by_the_uploader_and_its_run_goes_on_on_the_cpu(gpu, tmp_path, monkeypatch, no_pictures):
    fed, upload = [], flow.cuda.Uploader.__call__
    monkeypatch.setattr(flow.cuda.Uploader, "__call__", lambda self, x: fed.append(x.shape) or upload(self, x))
    data = {"train": tiny.images(16), "test": tiny.images(8)}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("FAULT", "SIGINT:3")
        tiny.main("--smooth", "--out", tmp_path, **data)
    assert fed[:8] == [(8, 1, 28, 28), (8,)] * 4
    resumed = tiny.main("--smooth", "--out", tmp_path, "--resume", "--device=cpu", **data)
    assert_close(resumed[1].values(), tiny.main("--smooth", "--device=cpu", **data)[1].values(), 1e-3)


def test_letters_that_the_font_lacks_get_one_line_and_no_warnings(capsys):
    need(importlib.util.find_spec("matplotlib"), "matplotlib")
    from recipes.harness import plots

    card = harness.Card("tiny", ["chât", "猫", "犬"], tiny.CARD.preprocessing)
    history = [dict.fromkeys(["epoch", "loss", "test_loss", "train_accuracy", "test_accuracy"], 1)]
    plots.draw(history, lambda images, labels: flow.zeros(len(labels), 3), tiny.images(2), 2, card)
    assert capsys.readouterr().out.count("may lack letters of 猫") == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [("--resume", "need --out"), ("--resume --overwrite --out x", "got both"), ("--eager --amp", "leave out --eager")],
)
def test_options_that_do_not_go_together_are_refused(options, reason, capsys):
    with pytest.raises(SystemExit):
        tiny.main(*options.split())
    assert reason in capsys.readouterr().err
