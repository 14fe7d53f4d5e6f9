"""The training loop. Between any two steps its whole state can be saved, and a resumed run cannot tell."""

import argparse
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from flowcore import cuda, distributed, nn, optim
from flowcore.optim.lr_scheduler import LRScheduler
from recipes.harness.batches import Batches
from recipes.harness.card import Card
from recipes.harness.folder import LAST, RunFolder
from recipes.harness.interrupts import Interrupts
from recipes.harness.progress import Progress
from recipes.harness.ranks import is_first, on_first_rank, say, stop
from recipes.harness.step import Loss, Pass, Score

REPORT_SECONDS = 0.5
"""How often the totals are read from the device."""

_MAY_CHANGE = {"device", "workers", "eager", "out", "resume", "overwrite", "save_every"}
"""The options in which a resumed run may differ."""


def fit(
    model: nn.Module,
    optimizer: optim.Optimizer,
    train: Any,
    test: Any,
    options: argparse.Namespace,
    card: Card | None = None,
    *,
    schedule: LRScheduler | None = None,
    loss: Loss = nn.functional.cross_entropy,
    drop_last: bool = False,
    after_step: Callable[[int], object] | None = None,
) -> list[dict[str, float]]:
    """Train on one dataset of (image, label), evaluate on another after each epoch, and return the epochs' metrics.

    `options` come from `start`. `schedule` is stepped after each batch, and then `after_step` is called with the number
    of steps so far. If that is a Module, checkpoints hold its state. `train.set_epoch` is called if there is one.
    """
    if len(train) < (options.batch_size if drop_last else 1) or not len(test):
        stop(f"too few images for a batch: {len(train)} to train on and {len(test)} to test. Try a lower --batch-size")
    learn, evaluate = Pass(model, optimizer, loss), Pass(model, loss=loss)
    for graph in (learn, evaluate):
        graph.config.enable_amp(options.amp)
    shared = {"batch_size": options.batch_size, "num_workers": options.workers, "seed": options.seed}
    shared["to"] = cuda.Uploader(learn.device) if learn.device.type == "cuda" else None
    batches = Batches(train, shuffle=True, drop_last=drop_last, **shared), Batches(test, **shared)
    run = _Run(learn, evaluate, *batches, options, card, schedule, after_step)
    with ExitStack() as stack:
        if run.folder:
            stack.callback(run.folder.close)
            run.open(run.folder)
        with run.interrupts:
            for epoch in range(len(run.place.history), options.epochs):
                if hasattr(train, "set_epoch"):
                    train.set_epoch(epoch)
                run.epoch(epoch)
            run.heed_interrupts()
        if run.folder:
            on_first_rank(lambda: run.draw(test))
    return run.place.history


@dataclass
class _Place:
    """How far a run has come."""

    steps: int = 0
    totals: list[float] = field(default_factory=lambda: [0.0] * 3)
    """Of the epoch under way, as `Pass.collect` gives them."""
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass
class _Run:
    learn: Pass
    evaluate: Pass
    train: Batches
    test: Batches
    options: argparse.Namespace
    card: Card | None
    schedule: LRScheduler | None
    after_step: Callable[[int], object] | None

    def __post_init__(self) -> None:
        self.place, self.interrupts = _Place(), Interrupts()
        self.folder = RunFolder(self.options.out) if self.options.out else None
        self._learn, self._evaluate = (p.eagerly if self.options.eager else p for p in (self.learn, self.evaluate))
        self._reported = self._saved = perf_counter()
        card = self.card and asdict(self.card)
        self._description = json.loads(json.dumps({"settings": vars(self.options), "card": card}, default=str))
        parts = {"loader": self.train.loader, "schedule": self.schedule, "after_step": self.after_step}
        self._parts: dict[str, Any] = {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def open(self, folder: RunFolder) -> None:
        if checkpoint := on_first_rank(lambda: folder.open(self.options.resume, self.options.overwrite)):
            self._restore(checkpoint)
            done = f"{len(self.place.history)} of {self.options.epochs} epochs done"
            say(f"resuming after {self.place.steps} steps, with {done}")
        elif self.options.resume:
            say(f"{folder.path} has no checkpoint yet, so this run starts from the beginning")
        on_first_rank(lambda: folder.write_settings(self._description["settings"]))
        on_first_rank(lambda: folder.write_metrics(self.place.history))

    def epoch(self, epoch: int) -> None:
        began, place = perf_counter(), self.place
        if self.train.loader.epoch == epoch:  # Else the run was interrupted while it evaluated.
            self._train(epoch)
        trained, tested = self._training_score(), self._test()
        self._require_finite("test loss", tested.loss)
        is_best = all(tested.accuracy > earlier["test_accuracy"] for earlier in place.history)
        metrics = {"epoch": epoch + 1, "steps": place.steps, "loss": trained.loss, "train_accuracy": trained.accuracy}
        metrics |= {"test_loss": tested.loss, "test_accuracy": tested.accuracy, "seconds": perf_counter() - began}
        place.history.append(metrics)
        place.totals = _Place().totals
        if folder := self.folder:
            self._save(is_best)
            on_first_rank(lambda: folder.write_metrics(place.history))
        say(
            f"epoch {epoch + 1}, loss {trained.loss:.4f}, train acc {trained.accuracy:.3f}, "
            f"test acc {tested.accuracy:.3f}, time {metrics['seconds']:.1f} sec"
        )

    def heed_interrupts(self) -> None:
        """A signal that reaches any rank ends them all, at the same step."""
        if number := max(distributed.gather_objects(self.interrupts.received)):
            self._save()
            kept = (
                f"saved {self.folder.path / LAST}: go on with --resume" if self.folder else "without --out to save to"
            )
            say(f"stopped by {signal.Signals(number).name} after {self.place.steps} steps; {kept}")
            sys.exit(128 + number)

    def draw(self, test: Any) -> None:
        assert self.folder and is_first()
        if importlib.util.find_spec("matplotlib") is None:
            say("for pictures of this run, install matplotlib (the plot extra), and run again with --resume")
            return
        from recipes.harness import plots

        self.evaluate.set_mode()
        pictures = plots.draw(self.place.history, self._evaluate, test, self.options.batch_size, self.card)
        for name, picture in pictures.items():
            self.folder.write(name, picture)

    def _train(self, epoch: int) -> None:
        first, size = self.place.steps - epoch * len(self.train), self.options.batch_size
        total = (len(self.train) - 1) * size + self.train.size(len(self.train) - 1)
        self.learn.set_mode()
        with (
            closing(Progress(f"epoch {epoch + 1}", total, min(first * size, total))) as progress,
            closing(self.train.starting_at(first)) as batches,
        ):
            for number, images, labels in batches:
                self._learn(images, labels)
                self.place.steps += 1
                if self.schedule:
                    self.schedule.step()
                if self.after_step is not None:
                    self.after_step(self.place.steps)

                now = perf_counter()
                save_due = self.folder is not None and now - self._saved >= self.options.save_every
                due = save_due or now - self._reported >= REPORT_SECONDS or self.interrupts.received
                if any(distributed.gather_objects(due)):
                    done, self._reported = min((number + 1) * size, total), now
                    loss = self._training_score().loss
                    self.heed_interrupts()  # Before any output: after SIGHUP there may be no terminal.
                    progress.show(done, loss, self.train.loader.stats().waited)
                    if distributed.broadcast_object(save_due):
                        self._save()

    def _test(self) -> Score:
        self.evaluate.set_mode()
        with closing(self.test.starting_at(0)) as batches:
            for _, images, labels in batches:
                if len(labels):
                    self._evaluate(images, labels)
                self.heed_interrupts()
        return Score.of(self.evaluate.collect())

    def _training_score(self) -> Score:
        self.place.totals = (self.learn.collect() + self.place.totals).tolist()
        score = Score.of(self.place.totals)
        self._require_finite("loss", score.loss)
        return score

    def _require_finite(self, name: str, values: Any) -> None:
        if not np.isfinite(values).all():
            has_saved = self.folder and (self.folder.path / LAST).exists()
            kept = f" The checkpoints in {self.options.out} are from before that." if has_saved else ""
            replacing = " and --overwrite" if self.folder else ""
            stop(
                f"training has diverged: the {name} is NaN or infinite after {self.place.steps} steps.{kept} "
                f"Start again with a lower --lr{replacing}, and check that the images are finite"
            )

    def _save(self, is_best: bool = False) -> None:
        if folder := self.folder:
            on_first_rank(lambda: folder.save(self._state(), is_best))
            self._saved = perf_counter()

    def _state(self) -> dict[str, Any]:
        graph = self.learn.state_dict()
        for name, tensor in graph["model"].items():  # The loss of a step does not show what its update did.
            self._require_finite(f"model's {name}", tensor.numpy())
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        return {**self._description, "model": graph.pop("model"), "graph": graph, **parts, "place": asdict(self.place)}

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        then, now = checkpoint["settings"], self._description["settings"]
        # A schedule is laid out for the number of epochs.
        free = _MAY_CHANGE if self.schedule else {*_MAY_CHANGE, "epochs"}
        changed = sorted(name for name in {*then, *now} - free if not self._is_unchanged(name, then.get(name)))
        problems = [f"{name.replace('_', '-')} was {then.get(name)} and is {now.get(name)}" for name in changed]
        if not problems and checkpoint["card"] != self._description["card"]:
            problems = ["it has another model, other classes or other preprocessing"]
        if problems:
            stop(f"cannot resume {self.options.out}: {'; '.join(problems)}. Give the command that started the run")
        try:
            self.learn.load_state_dict({**checkpoint["graph"], "model": checkpoint["model"]})
            for name, part in self._parts.items():
                part.load_state_dict(checkpoint[name])
        except (ValueError, RuntimeError) as error:
            stop(f"cannot resume {self.options.out}, as the model or the data has changed: {error}")
        self.place = _Place(**checkpoint["place"])

    def _is_unchanged(self, option: str, then: object) -> bool:
        if isinstance(now := getattr(self.options, option, None), Path) and isinstance(then, str):
            return os.path.realpath(now) == os.path.realpath(then)  # A path has many spellings.
        return bool(self._description["settings"].get(option) == then)
