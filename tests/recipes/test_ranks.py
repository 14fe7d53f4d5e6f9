"""The harness under mpiexec, with real ranks."""

import random
import re

import numpy as np
import pytest

import flowcore as flow
from flowcore import backends, devices, distributed
from flowdata import DataLoader
from flowvision import transforms
from recipes import harness
from recipes.harness.batches import _Share
from tests import ranks
from tests.conftest import REAL_GPU
from tests.flowcore.support import assert_close
from tests.recipes import tiny

TINY = "-m", "tests.recipes.tiny", "--save-every=1e-9"


def test_two_ranks_match_one_process_and_only_the_first_speaks(tmp_path):
    """The last training batch and the last test batch have one image, so rank 0 has none."""
    job = ranks.run(*TINY, "--smooth", "--out", tmp_path, ranks=2)
    assert job.returncode == 0, job.stderr
    assert job.stdout.startswith("training on cpu with 2 ranks\nepoch 1,")
    assert (job.stdout.count("training on"), job.stdout.count("epoch")) == (1, 3)
    (metrics, weights), (expected_metrics, expected_weights) = tiny.saved(tmp_path), tiny.main("--smooth")
    assert_close(weights.values(), expected_weights.values())
    assert metrics == [pytest.approx(epoch, rel=1e-5) for epoch in expected_metrics]


def test_a_rank_that_is_killed_or_signalled_ends_the_job_and_it_resumes(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert ranks.run(*TINY, "--out", whole, ranks=2).returncode == 0
    assert ranks.run(*TINY, "--out", broken, ranks=2, FAULT="SIGKILL:4").returncode
    job = ranks.run(*TINY, "--out", broken, "--resume", ranks=2, FAULT="SIGTERM:8")
    assert job.returncode
    assert "resuming after 3 steps" in job.stdout
    assert "stopped by SIGTERM after 8 steps" in job.stdout
    assert ranks.run(*TINY, "--out", broken, "--resume", ranks=2).returncode == 0
    tiny.assert_identical(tiny.saved(broken), tiny.saved(whole))


@pytest.mark.parametrize("by_sample", [False, True])
def test_the_ranks_rows_are_one_process_s_batches(by_sample):
    dataset = tiny.images(20, transforms.RandomCrop(28, 3), *[lambda image: image] * by_sample)
    whole, *parts = (
        DataLoader(each, 8, shuffle=True, seed=0) for each in [dataset, *[_Share(dataset, n, 3) for n in range(3)]]
    )
    for (images, _), *shares in zip(whole, *parts, strict=True):
        np.testing.assert_array_equal(np.concatenate([share[0] for share in shares]), images)


def test_ranks_do_not_repeat_each_other_s_global_draws():
    class Noise:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return np.array([np.random.rand(), random.random()])

    assert len(np.unique([list(DataLoader(_Share(Noise(), rank, 2), 4, seed=0)) for rank in range(2)])) == 8


@pytest.mark.skipif(REAL_GPU, reason="needs the emulator's two GPUs")
def test_each_rank_of_a_machine_takes_its_own_gpu(gpu, monkeypatch):
    monkeypatch.setattr(distributed, "get_local_rank", lambda: 1)
    monkeypatch.setattr(devices.current, "index", 0)
    chosen = [harness.start(harness.parser(), argv).device for argv in ([], ["--device=cuda"], ["--device=cuda:0"])]
    assert list(map(str, chosen)) == ["cuda:1", "cuda:1", "cuda:0"]
    assert harness.start(harness.parser(), []).device is flow.device("cuda") is flow.device("cuda:1")


@pytest.mark.skipif(REAL_GPU, reason="needs the emulator's two GPUs")
@pytest.mark.parametrize("argv", [[], ["--device=cuda"]])
def test_a_rank_opens_no_gpu_but_its_own(argv, gpu, monkeypatch):
    opened, driver = set(), backends.cuda_driver
    monkeypatch.setattr(backends, "cuda_driver", lambda index: opened.add(index) or driver(index))
    monkeypatch.setattr(devices.current, "index", 0)
    monkeypatch.setattr(distributed, "broadcast_object", lambda mine: True)
    for name in "get_rank", "get_local_rank":
        monkeypatch.setattr(distributed, name, lambda: 1)
    harness.start(harness.parser(), argv)
    assert (flow.default_device().index, opened) == (1, {1})


def test_more_ranks_than_gpus_are_refused(gpu, monkeypatch, capsys):
    monkeypatch.setattr(distributed, "get_local_rank", flow.cuda.device_count)
    for argv in [], ["--device=cuda"]:
        with pytest.raises(SystemExit):
            harness.start(harness.parser(), argv)
        assert re.search(r"the last GPU here is cuda:.*\nEach rank needs a GPU of its own", capsys.readouterr().err)


@pytest.mark.parametrize("option", ["--help", "--epohcs=1"])
def test_only_the_first_rank_explains_the_options(option, monkeypatch, capsys):
    for rank in range(2):
        monkeypatch.setattr(distributed, "get_rank", lambda rank=rank: rank)
        with pytest.raises(SystemExit):
            tiny.main(option)
    assert "".join(capsys.readouterr()).count("usage:") == 1


ALONE = """
from flowcore import distributed
from recipes import harness
harness.start(harness.parser(), ["--epohcs=1"] * distributed.get_rank())
"""


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ([*TINY, "--epohcs=1"], "unrecognized arguments"),
        (["-c", ALONE], "unrecognized arguments"),
        (["-m", "recipes.finetune", "recipes/harness", "--weights=none"], "recipes/harness"),
    ],
)
def test_an_error_is_named_once_whichever_ranks_have_it(command, reason):
    job = ranks.run(*command, ranks=2)
    assert job.returncode
    assert (sum(reason in line for line in job.stderr.splitlines()), job.stderr.count("Traceback")) == (1, 0), (
        job.stderr
    )
