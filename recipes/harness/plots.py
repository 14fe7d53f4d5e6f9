"""Pictures of a finished run: how it learnt, which classes it confuses, and where it is most sure and wrong."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from flowdata import DataLoader
from recipes.harness.card import Card
from recipes.harness.folder import CONFUSION, CURVES, MISTAKES
from recipes.harness.ranks import say
from recipes.harness.text import printable

_MISTAKES, _COLUMNS = 24, 6
_MOST_NAMED, _MOST_COUNTED = 100, 20
"""With more classes, the confusion matrix has no room for their names, or for the counts."""
_LONGEST_NAME = 20


class Mistake(NamedTuple):
    loss: float
    image: NDArray[Any]
    label: int
    guess: int
    probability: float


def draw(
    history: Sequence[Mapping[str, float]], evaluate: Callable[..., Any], test: Any, batch_size: int, card: Card | None
) -> dict[str, bytes]:
    """Return PNG files by name. `evaluate` gives the logits of images and labels."""
    counts, worst = review(evaluate, DataLoader(test, batch_size, seed=0))
    names = [_shortened(printable(str(name))) for name in (card.classes if card else range(len(counts)))]
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    if lacking := [name for name in names if not all(font.get_char_index(ord(char)) for char in name)]:
        say(f"the pictures' font may lack letters of {lacking[0]}: set font.family in your matplotlibrc")
    # A class may be called "$5 to $10", which is not mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "figure.constrained_layout.use": True}):
        figures = {CURVES: curves(history), CONFUSION: confusion(counts, names), MISTAKES: mistakes(worst, names, card)}
        return {name: _png(figure) for name, figure in figures.items()}


def review(evaluate: Callable[..., Any], batches: Any) -> tuple[NDArray[np.int64], list[Mistake]]:
    """Return the count of each label (row) and guess (column), and the mistakes with the highest loss."""
    pairs, worst = [], list[Mistake]()
    for images, given in batches:
        logs, labels = evaluate(images, given).float().log_softmax(1).numpy(), np.asarray(given)
        guesses = logs.argmax(1)
        pairs.append((labels, guesses))
        for row in np.flatnonzero(guesses != labels):
            loss, guess = -logs[row, labels[row]], guesses[row]
            if len(worst) < _MISTAKES or loss > worst[-1].loss:
                mistake = Mistake(loss, np.asarray(images[row]).copy(), labels[row], guess, np.exp(logs[row, guess]))
                worst = sorted([*worst, mistake], key=lambda each: -each.loss)[:_MISTAKES]
    counts = np.zeros((logs.shape[1],) * 2, np.int64)
    np.add.at(counts, tuple(np.concatenate(pairs, axis=1)), 1)
    return counts, worst


def curves(history: Sequence[Mapping[str, float]]) -> Figure:
    figure = Figure((8, 3.2))
    panels = {"loss": ("loss", "test_loss"), "accuracy": ("train_accuracy", "test_accuracy")}
    for axes, (title, keys) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for label, key in zip(("train", "test"), keys, strict=True):
            axes.plot([epoch["epoch"] for epoch in history], [epoch[key] for epoch in history], ".-", label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def confusion(counts: NDArray[np.int64], names: Sequence[str]) -> Figure:
    side = min(3.5 + 0.35 * len(names), 18)
    figure = Figure((side, side))
    axes, shares = figure.subplots(), counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true", title=f"{counts.trace()} of {counts.sum()} right")
    if len(names) <= _MOST_NAMED:
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.set_yticks(range(len(names)), names)
    if len(names) <= _MOST_COUNTED:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=9)
    return figure


def mistakes(worst: Sequence[Mistake], names: Sequence[str], card: Card | None) -> Figure:
    rows = max(1, -(-len(worst) // _COLUMNS))
    figure = Figure((1.5 * _COLUMNS, 1.75 * rows + 0.4))
    figure.suptitle("the worst mistakes: true class, then prediction" if worst else "no mistakes")
    for number, mistake in enumerate(worst, 1):
        axes = figure.add_subplot(rows, _COLUMNS, number)
        axes.imshow(_viewable(mistake.image, card), cmap="gray", vmin=0, vmax=1)
        axes.set_title(f"{names[mistake.label]}\n{names[mistake.guess]} {mistake.probability:.0%}", fontsize=8)
        axes.set_axis_off()
    return figure


def _viewable(image: NDArray[Any], card: Card | None) -> NDArray[Any]:
    """From the model's input to rows of grey or RGB pixels from 0 to 1."""
    pixels = np.array(image, np.float32, ndmin=3).reshape(-1, *np.atleast_2d(image).shape[-2:]).transpose(1, 2, 0)
    if card:
        pixels = pixels * card.preprocessing.std + card.preprocessing.mean
    else:
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    return (pixels if pixels.shape[2] == 3 else pixels.mean(2)).clip(0, 1)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # There is one for each letter.
        figure.savefig(file, format="png", dpi=100)
    return file.getvalue()
