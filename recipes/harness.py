"""Trains a classifier through compiled graphs, and prints a line for each epoch."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import flowcore as flow
from flowcore import Tensor, nn, optim


class Score(NamedTuple):
    loss: float
    accuracy: float


class Pass(nn.Graph):
    """One batch through a classifier, which learns from it if there is an optimizer.

    The running totals stay on the device, and count samples, so a short last batch weighs what it should.
    """

    def __init__(self, model: nn.Module, optimizer: optim.Optimizer | None = None) -> None:
        super().__init__()
        self.model, self.learns = model, optimizer is not None
        self.totals: Any = nn.Module()
        for name in ("loss", "correct", "samples"):
            self.totals.register_buffer(name, flow.zeros((), dtype=flow.float64))
        self.totals.to(next(model.parameters()).device)
        if optimizer is not None:
            self.add_optimizer(optimizer)

    def build(self, images: Tensor, labels: Tensor) -> None:
        logits = self.model(images)
        loss = nn.functional.cross_entropy(logits, labels)
        if self.learns:
            loss.backward()
        self.totals.loss += loss.detach() * len(labels)
        self.totals.correct += (logits.argmax(1) == labels).sum()
        self.totals.samples += len(labels)

    def over(self, batches: Iterable[Any]) -> Score:
        self.model.train(self.learns)
        for total in self.totals.buffers():
            total.zero_()
        for images, labels in batches:
            self(images, labels)
        loss, correct, samples = (total.item() for total in self.totals.buffers())
        return Score(loss / samples, correct / samples)


def fit(model: nn.Module, optimizer: optim.Optimizer, train: Iterable[Any], test: Iterable[Any], epochs: int) -> None:
    learn, evaluate = Pass(model, optimizer), Pass(model)
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        trained, tested = learn.over(train), evaluate.over(test)
        print(
            f"epoch {epoch}, loss {trained.loss:.4f}, train acc {trained.accuracy:.3f}, "
            f"test acc {tested.accuracy:.3f}, time {time.perf_counter() - start:.1f} sec",
            flush=True,
        )
