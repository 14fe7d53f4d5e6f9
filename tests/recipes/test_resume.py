"""Nothing is lost: however a run ends, resuming it gives the weights of one that never stopped."""

import errno
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import flowcore as flow
from recipes import harness
from recipes.harness import loop
from tests import ranks
from tests.recipes import tiny

pytestmark = pytest.mark.usefixtures("no_pictures")
EVERY_STEP = "--save-every=1e-9"


@pytest.fixture
def usual_hangup():
    """The tests themselves may be under `nohup`."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def steps_saved(folder):
    return harness.load_checkpoint(folder / "last.safetensors")["place"]["steps"]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def interrupt(folder, monkeypatch, fault="SIGINT:7"):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setenv("FAULT", fault)
        tiny.main("--out", folder)
    return ending.value.code


def test_a_kill_before_any_file_is_replaced_loses_nothing(tmp_path, monkeypatch, uninterrupted):
    run, moments, replace = tmp_path / "run", [], Path.replace

    def copy_then_replace(draft, target):
        if draft.parent == run:
            moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
        return replace(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_replace)
        tiny.assert_identical(tiny.main("--out", run, EVERY_STEP), uninterrupted)
    best = harness.load_checkpoint(run)["place"]["steps"]
    # The start; within the first epoch; around its best, last and metrics; and the very end.
    for folder in [moments[n] for n in (0, 4, 7, 8, 9, -1)]:
        tiny.assert_identical(tiny.main("--out", folder, "--resume"), uninterrupted)
        assert files(folder).keys() == files(run).keys()
        assert [json.loads(line)["epoch"] for line in (folder / "metrics.jsonl").read_text().splitlines()] == [1, 2, 3]
        assert harness.load_checkpoint(folder)["place"]["steps"] == best


def test_sigkill_then_resume_with_an_empty_cache_other_threads_and_workers(tmp_path, uninterrupted):
    command = "-m", "tests.recipes.tiny", "--out", tmp_path / "my rün", EVERY_STEP
    assert ranks.run(*command, FAULT="SIGKILL:8").returncode == -signal.SIGKILL
    job = ranks.run(*command, "--resume", "--workers=1", FLOW_CACHE=str(tmp_path / "empty"), OMP_NUM_THREADS="1")
    assert "resuming after 7 steps" in job.stdout, job.stderr
    tiny.assert_identical(tiny.saved(tmp_path / "my rün"), uninterrupted)


@pytest.mark.parametrize(("name", "step"), [("SIGINT", 7), ("SIGTERM", 10)])
def test_a_signal_saves_first(name, step, tmp_path, monkeypatch, capsys, uninterrupted):
    handler = signal.getsignal(signal.Signals[name])
    assert interrupt(tmp_path, monkeypatch, f"{name}:{step}") == 128 + signal.Signals[name]
    assert f"stopped by {name} after {step} steps" in capsys.readouterr().out
    assert (steps_saved(tmp_path), signal.getsignal(signal.Signals[name])) == (step, handler)
    tiny.assert_identical(tiny.main("--out", tmp_path, "--resume"), uninterrupted)


def test_a_signal_during_evaluation_saves_the_epoch(tmp_path, uninterrupted):
    test = tiny.images(17)
    test.target_transform = lambda label: signal.raise_signal(signal.SIGTERM) or label
    with pytest.raises(SystemExit):
        tiny.main("--out", tmp_path, test=test)
    assert steps_saved(tmp_path) == 5
    tiny.assert_identical(tiny.main("--out", tmp_path, "--resume"), uninterrupted)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_to_the_workers_too_saves_first(name, tmp_path, usual_hangup):
    command = [*ranks.python(), "-m", "tests.recipes.tiny", "--out", tmp_path, "--workers=1"]
    env = {**os.environ, "FAULT": f"{name}:6", "WHOLE_GROUP": "1"}
    job = subprocess.run(command, cwd=ranks.ROOT, env=env, start_new_session=True)
    assert (job.returncode, steps_saved(tmp_path)) == (128 + signal.Signals[name], 6)


def test_under_nohup_a_run_goes_on(monkeypatch, usual_hangup, uninterrupted):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setenv("FAULT", "SIGHUP:3")
    tiny.assert_identical(tiny.main("--seed=0"), uninterrupted)


def test_ctrl_c_while_a_recipe_imports_gives_no_traceback(tmp_path):
    for fault, is_quiet in ("KeyboardInterrupt", True), ("ValueError", False):
        (tmp_path / "numpy.py").write_text(f"raise {fault}")
        job = ranks.run("-Bm", "recipes.lenet", "--sample", PYTHONPATH=str(tmp_path))
        assert (job.returncode, job.stderr == "") == (-signal.SIGINT if is_quiet else 1, is_quiet)


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch, uninterrupted):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"No space left.*last.safetensors is whole"):
        tiny.main("--out", tmp_path, after_step=lambda step: step == 7 and patch.setattr(os, "fsync", full))
    assert steps_saved(tmp_path) == 5
    assert not list(tmp_path.glob("*.tmp"))
    tiny.assert_identical(tiny.main("--out", tmp_path, "--resume"), uninterrupted)


def test_a_nan_loss_stops_before_it_is_saved(tmp_path):
    train, poison = tiny.images(33), [0.0]
    train.transform = lambda image, to_tensor=train.transform: to_tensor(image) + np.float32(poison[-1])
    with pytest.raises(SystemExit, match=r"diverged: the loss is NaN.*lower --lr"):
        tiny.main("--out", tmp_path, EVERY_STEP, train=train, after_step=lambda n: n == 6 and poison.append(np.nan))
    assert steps_saved(tmp_path) == 6
    assert all(np.isfinite(values).all() for values in tiny.saved(tmp_path)[1].values())


def test_weights_that_overflow_under_a_finite_loss_are_not_saved(tmp_path):
    with pytest.raises(
        SystemExit, match=r"diverged: the model's 1.weight is NaN or infinite after 1 steps. Start.*--overwrite"
    ):
        tiny.main("--out", tmp_path, EVERY_STEP, "--lr=1e300")
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_run_is_replaced_only_when_asked(tmp_path, monkeypatch):
    interrupt(tmp_path, monkeypatch)
    (tmp_path / "notes.txt").write_text("mine")
    before = files(tmp_path)
    for options, reason in [
        ([], "already holds a run.*--resume.*--overwrite"),
        (["--resume", "--lr=0.5", "--epochs=9"], "epochs was 3 and is 9; lr was 0.02 and is 0.5"),
    ]:
        with pytest.raises(SystemExit, match=reason):
            tiny.main("--out", tmp_path, *options)
    with pytest.raises(SystemExit, match=r"data has changed.*dataset size 33"):
        tiny.main("--out", tmp_path, "--resume", train=tiny.images(40))
    with FileLock(tmp_path / ".lock"), pytest.raises(SystemExit, match="another process is training"):
        tiny.main("--out", tmp_path, "--overwrite")
    assert files(tmp_path) == before
    tiny.main("--out", tmp_path, "--overwrite", "--epochs=1")
    assert (steps_saved(tmp_path), (tmp_path / "notes.txt").read_text()) == (5, "mine")


def test_a_folder_gives_its_last_checkpoint_until_it_has_a_best(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="expected the folder that a run had as --out"):
        harness.load_checkpoint(tmp_path)
    interrupt(tmp_path, monkeypatch, "SIGINT:2")
    assert harness.load_checkpoint(tmp_path)["place"]["steps"] == 2
    with pytest.raises(SystemExit, match="is a file: expected the run's folder"):
        tiny.main("--out", tmp_path / "last.safetensors", "--resume")


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path):
    last = tmp_path / "last.safetensors"
    flow.save({"format": "flowcore training checkpoint", "version": 2}, last)
    with pytest.raises(SystemExit, match=r"version 2.*upgrade"):
        tiny.main("--out", tmp_path, "--resume")
    last.write_bytes(last.read_bytes()[:20])
    with pytest.raises(SystemExit, match=r"cannot resume.*damaged"):
        tiny.main("--out", tmp_path, "--resume")


def test_totals_are_read_only_at_reports(monkeypatch):
    reads, item = [], flow.Tensor.item
    monkeypatch.setattr(loop, "REPORT_SECONDS", 1e9)
    monkeypatch.setattr(flow.Tensor, "item", lambda tensor: reads.append(tensor) or item(tensor))
    counts = []
    tiny.main("--epochs=1", after_step=lambda step: counts.append(len(reads)))
    assert counts == [0] * 5
    assert reads
