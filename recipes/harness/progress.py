"""Shows how an epoch is going: a bar on a terminal, and elsewhere a plain line now and then."""

import sys
from time import perf_counter

from tqdm import tqdm

from recipes.harness.ranks import is_first

LINE_SECONDS = 30.0


class Progress:
    """Counts images. Rates are taken from the first report on, since the time before it may have gone to compiling."""

    def __init__(self, title: str, total: int, done: int) -> None:
        self._title, self._total, self._last_line = title, total, perf_counter()
        self._first: tuple[float, int, float] | None = None
        self._bar = None
        if is_first() and sys.stderr.isatty():
            layout = "{desc} {percentage:3.0f}%|{bar}|{postfix}"
            self._bar = tqdm(desc=title, total=total, initial=done, leave=False, bar_format=layout, dynamic_ncols=True)

    def show(self, done: int, loss: float, waited: float) -> None:
        """`waited` is the seconds that this epoch has spent in the loader."""
        now = perf_counter()
        if self._first is None:
            self._first = now, done, waited
            return
        began, done_before, waited_before = self._first
        rate, wait_share = (done - done_before) / (now - began), (waited - waited_before) / (now - began)
        left = tqdm.format_interval((self._total - done) / rate)
        figures = f"loss {loss:.4f}, {rate:,.0f} images/s, {left} left, {wait_share:.0%} waiting for data"
        if self._bar is not None:
            self._bar.n = done
            self._bar.set_postfix_str(figures)
        elif is_first() and now - self._last_line >= LINE_SECONDS:
            print(f"{self._title} at {done / self._total:.0%}, {figures}", file=sys.stderr, flush=True)
            self._last_line = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
