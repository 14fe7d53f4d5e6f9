"""The command-line options that every recipe has."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import flowcore as flow
from flowcore import distributed
from recipes.harness.ranks import all_reasons, is_first, say, stop_if_any


class _Parser(argparse.ArgumentParser):
    """Only rank 0 explains the options, and names the errors of all ranks."""

    def error(self, message: str) -> NoReturn:
        reasons = all_reasons(message)
        if is_first():
            super().error(reasons)
        self.exit(2)

    def print_help(self, file: Any = None) -> None:
        if is_first():
            super().print_help(file)


def parser(
    description: str | None = None, *, epochs: int = 10, batch_size: int = 128, lr: float = 0.01
) -> argparse.ArgumentParser:
    """The keywords are the defaults. Add options of your own to the result, and give it to `start`."""
    module = getattr(sys.modules["__main__"], "__spec__", None)
    options = _Parser(module and f"python -m {module.name}", description=description)
    add = options.add_argument
    add("--device", type=device, help="cpu, cuda or cuda:N (default: CUDA where it works)")
    add("--seed", type=at_least(0), default=0, help="decides the first weights and the batches (default: 0)")
    add("--epochs", type=positive(int), default=epochs, help="passes over the training images (default: %(default)s)")
    add("--batch-size", type=positive(int), default=batch_size, help="of all ranks together (default: %(default)s)")
    add("--lr", type=positive(float), default=lr, help="the learning rate (default: %(default)s)")
    add("--workers", type=at_least(0), default=0, help="processes that load images, for each rank (default: 0)")
    add("--amp", action=argparse.BooleanOptionalAction, default=False, help="compute products in float16")
    add("--eager", action="store_true", help="run op by op, without nn.Graph")

    add = options.add_argument_group("keeping a run").add_argument
    add("--out", type=Path, metavar="DIR", help="the folder for settings, metrics, checkpoints and pictures")
    add("--resume", action="store_true", help="go on with the run in --out, or start it if there is none")
    add("--overwrite", action="store_true", help="delete the run in --out, and start again")
    add(
        "--save-every",
        type=positive(float),
        default=300,
        metavar="SECONDS",
        help="the time between checkpoints within an epoch (default: 300)",
    )
    return options


def start(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Read the options, choose the device and seed everything. An `amp` default of None means: on CUDA."""
    try:
        ranks = distributed.get_world_size()
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    options = parser.parse_args(argv)
    stop_if_any()  # Meets a rank that is alone in `parser.error`.
    if not options.device:  # Asking opens GPU 0, which takes memory there. So only the rank that will use it asks.
        has_gpu = distributed.broadcast_object(is_first() and flow.cuda.is_available())
        try:
            options.device = device("cuda" if has_gpu else "cpu")
        except argparse.ArgumentTypeError as error:
            parser.error(str(error))
        stop_if_any()
    if options.device.type == "cuda":
        flow.cuda.set_device(options.device)
    if options.amp is None:
        options.amp = options.device.type == "cuda" and not options.eager
    mistakes = {
        "--resume and --overwrite need --out, the run's folder": (options.resume or options.overwrite)
        and not options.out,
        "expected --resume or --overwrite, got both": options.resume and options.overwrite,
        "mixed precision is a feature of the graph: leave out --eager or --amp": options.eager and options.amp,
        "ranks average their gradients in the graph: leave out --eager": options.eager and ranks > 1,
    }
    for message, made in mistakes.items():
        if made:
            parser.error(message)
    flow.manual_seed(options.seed)
    say(f"training on {options.device}" + (f" with {ranks} ranks" if ranks > 1 else ""))
    return options


def device(name: str) -> flow.device:
    """An option's type: a device that works. Plain "cuda" is the GPU of this rank's number on its machine."""
    local_rank = distributed.get_local_rank()
    try:
        return flow.zeros(1, device=f"cuda:{local_rank}" if name == "cuda" else name).device
    except (ValueError, RuntimeError) as error:
        sharing = "\nEach rank needs a GPU of its own: start fewer, share one with --device cuda:0, or use --device cpu"
        raise argparse.ArgumentTypeError(f"{error}{sharing * (name == 'cuda' and local_rank > 0)}") from error


def positive(kind: type[float]) -> Callable[[str], float]:
    """An option's type: an int or a finite float above 0."""
    return _number(kind, lambda value: 0 < value < math.inf, "a number above 0")


def at_least(least: int) -> Callable[[str], float]:
    """An option's type: a whole number."""
    return _number(int, lambda value: value >= least, f"{least} or more")


def _number(kind: type[float], fits: Callable[[float], bool], expected: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not fits(kind(text)):
            raise argparse.ArgumentTypeError(f"expected {expected}, got {text}")
        return kind(text)

    number.__name__ = kind.__name__  # argparse names it in "invalid int value".
    return number
