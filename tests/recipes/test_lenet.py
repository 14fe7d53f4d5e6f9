import re

import pytest

from flowcore import nn, optim
from flowvision.datasets import FashionMNIST
from flowvision.models import LeNet
from recipes import lenet
from recipes.harness import Pass
from tests.flowcore.support import fashion_batches

EPOCH = r"epoch (\d+), loss (\d+\.\d{4}), train acc (\d\.\d{3}), test acc (\d\.\d{3}), time \d+\.\d sec"


def epochs(lines):
    return [tuple(map(float, re.fullmatch(EPOCH, line).groups())) for line in lines]


def test_the_sample_trains_with_no_dataset(capsys):
    lenet.main(["--sample", "--device", "cpu"])
    device, notice, *lines = capsys.readouterr().out.splitlines()
    assert device == "training on cpu"
    assert "sample" in notice
    assert epochs(lines)[-1][3] > 0.75


def test_a_full_run_downloads_and_repeats_with_its_seed(mirror, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FLOW_DATA", str(tmp_path))

    def run(seed):
        lenet.main(["--epochs", "2", "--device", "cpu", "--seed", seed, "--batch-size", "64"])
        return epochs(capsys.readouterr().out.splitlines()[1:])

    first = run("1")
    assert [line[0] for line in first] == [1, 2]
    assert first == run("1") != run("2")
    assert len(mirror.requests) == 4


def test_a_failed_download_stops_and_offers_the_sample(mirror, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FLOW_DATA", str(tmp_path))
    FashionMNIST.mirrors[:] = [f"{mirror.url}/missing/"]
    with pytest.raises(SystemExit, match=r"(?s)/missing/train-images.*FLOW_MIRROR.*FashionMNIST.raw.*--sample"):
        lenet.main(["--device", "cpu"])
    assert capsys.readouterr().out == "training on cpu\n"


@pytest.mark.parametrize("option", ["--epochs=0", "--lr=nan", "--batch-size=x", "--device=gpu", "--workers=-1"])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        lenet.main([option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


def test_scores_are_exact_over_a_short_last_batch():
    model = LeNet()
    ((images, labels),) = fashion_batches(70, 70)
    logits = model(images)
    expected = nn.functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).sum().item() / 70
    for graph in (Pass(model), Pass(model, optim.SGD(model.parameters(), lr=0))):
        for _ in range(2):
            assert graph.over(fashion_batches(70, 64)) == pytest.approx(expected, rel=1e-6)
