"""One batch through a classifier, with running totals that stay on the device until they are asked for."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import flowcore as flow
from flowcore import Tensor, distributed, nn, optim

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and labels to the mean loss of a batch."""


class Score(NamedTuple):
    loss: float
    accuracy: float

    @classmethod
    def of(cls, totals: Iterable[float]) -> "Score":
        loss, correct, samples = map(float, totals)
        return cls(loss / max(samples, 1), correct / max(samples, 1))


class Pass(nn.Graph):
    """A call takes images and labels. With an optimizer it learns from them, and without it returns the logits.

    The totals count samples, so a short last batch weighs what it should.
    """

    def __init__(
        self, model: nn.Module, optimizer: optim.Optimizer | None = None, loss: Loss = nn.functional.cross_entropy
    ) -> None:
        super().__init__()
        self.model, self.loss, self.learns = model, loss, optimizer is not None
        self.device = next(model.parameters()).device
        self.totals: Any = nn.Module()
        for name in ("loss", "correct", "samples"):
            self.totals.register_buffer(name, flow.zeros((), dtype=flow.float64, device=self.device), persistent=False)
        if optimizer is not None:
            self.add_optimizer(optimizer)
            self.config.enable_data_parallel()

    def build(self, images: Tensor, labels: Tensor) -> Tensor | None:
        logits: Tensor = self.model(images)
        loss = self.loss(logits, labels)
        if self.learns:
            loss.backward()
        if len(labels):  # A rank may get none of a short batch.
            self.totals.loss += loss.detach() * len(labels)
            self.totals.correct += (logits.argmax(1) == labels).sum()
            self.totals.samples += len(labels)
        return None if self.learns else logits

    def eagerly(self, images: Any, labels: Any) -> Tensor | None:
        """Do what a call does, op by op."""
        self.model.zero_grad()
        with flow.set_grad_enabled(self.learns):
            logits = self.build(*(flow.as_tensor(array, device=self.device) for array in (images, labels)))
        for optimizer in self._optimizers:
            optimizer.step()
        return logits

    def set_mode(self) -> None:
        """Put the model in training or evaluation mode. A batch norm that is frozen keeps its statistics too."""
        self.model.train(self.learns)
        for norm in self.model.modules():
            is_norm = isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)
            if is_norm and {parameter.requires_grad for parameter in norm.parameters()} == {False}:
                norm.eval()

    def collect(self) -> NDArray[np.float64]:
        """Return the summed loss, right answers and samples of all ranks since the last time."""
        totals = np.array([total.item() for total in self.totals.buffers()])
        for total in self.totals.buffers():
            total.zero_()
        distributed.all_reduce(totals)
        return totals

    def over(self, batches: Iterable[Any]) -> Score:
        """Go through pairs of images and labels."""
        self.set_mode()
        self.collect()
        for images, labels in batches:
            self(images, labels)
        return Score.of(self.collect())
