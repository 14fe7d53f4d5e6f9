"""A sampler that remembers earlier epochs is resumed by running them again, which loads no samples.

So the passes that changed anything in it are listed. For most samplers there are none.
"""

import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypedDict

from flowdata.arrays import checksum
from flowdata.datasets import all_parts
from flowdata.memory import Memory, differences
from flowdata.order import Planned, chain_of, epochs_of, is_ranked, set_epochs
from flowdata.seeding import outside_values
from flowdata.state import Progress

Planner = Callable[[Progress], Iterator[Planned]]
"""Starts a pass over the sampler, with the generators that it holds at present."""

_OUTSIDE = "outside"  # Starts the names of globals and closure variables.


class Pass(TypedDict):
    epoch: int
    steps: int | None
    """How many batches the sampler was asked for, or None if it ran to its end."""
    sampler_epochs: list[int | None]
    changed: dict[str, int | None]
    """A checksum of each attribute that the pass changed, or None for one that cannot be looked into."""


class Passes:
    """The passes that a loader's sampler has made, and after `load_state_dict` those that it should have."""

    def __init__(self) -> None:
        self.made: list[Pass] = []
        self.owed: list[Pass] | None = None
        self._open: tuple[Pass, dict[str, int | None]] | None = None

    def follow(self, sampler: Any, dataset: Any, start: Planner, progress: Progress) -> Iterator[Planned]:
        """Start a pass, and count its steps until `close`."""
        this = Pass(epoch=progress.epoch, steps=0, sampler_epochs=epochs_of(sampler), changed={})
        self._open = this, _checksums(sampler, dataset)

        def counted(plan: Iterator[Planned]) -> Iterator[Planned]:
            for planned in plan:
                this["steps"] = planned[0] + 1
                yield planned
            this["steps"] = None

        return counted(start(progress))

    def close(self, sampler: Any, dataset: Any) -> None:
        if self._open:
            (this, before), self._open = self._open, None
            after = _checksums(sampler, dataset)
            this["changed"] = {name: now for name, now in after.items() if now is None or now != before.get(name)}
            if this["changed"]:
                self.made.append(this)

    def catch_up(self, sampler: Any, dataset: Any, planner: Callable[[], Planner], progress: Progress) -> None:
        """Bring the sampler to where the owed passes leave it."""
        assert self.owed is not None
        wanted = {name: value for each in self.owed for name, value in each["changed"].items()}
        is_past_it = self.owed[: len(self.made)] != self.made
        before, epochs = _checksums(sampler, dataset), epochs_of(sampler)
        wrong = []
        if differences(wanted, before) or None in wanted.values():
            for each in self.owed[0 if is_past_it else len(self.made) :]:
                set_epochs(sampler, each["sampler_epochs"])
                _rerun(each, planner())
            set_epochs(sampler, epochs)
            after = _checksums(sampler, dataset)
            # What running the sampler does not change is not its memory: the training loop sets it.
            wrong = [name for name in differences(wanted, after) if after.get(name) != before.get(name)]
        if is_past_it and not progress.batches:  # In the middle of an epoch, its opening is checked.
            wrong += [name for each in self.made for name in each["changed"] if wanted.get(name) is None]
        wrong = [name for name in wrong if not name.startswith(_OUTSIDE)]  # Others write there too, as to a log.
        # One rank's state serves all, so another rank's checksums prove nothing.
        if wrong and (is_past_it or not is_ranked(sampler)):
            raise ValueError(
                f"DataLoader: cannot resume, as the sampler remembers earlier epochs in {wrong[0]}, and running them "
                "again does not bring that back. Load the state into a new loader, whose sampler is built and seeded "
                "as it was then. To go on in another order, set state['sampler_passes'] to []."
            )
        self.made, self.owed = self.owed, None


def _rerun(earlier: Pass, start: Planner) -> None:
    """Skip to the pass's last step, and take it."""
    steps = sys.maxsize if earlier["steps"] is None else earlier["steps"]
    plan = start(Progress(earlier["epoch"], batches=max(steps - 1, 0)))
    if steps:
        next(plan, None)


def _checksums(sampler: Any, dataset: Any) -> dict[str, int | None]:
    owners = {f"sampler{number}": each for number, each in enumerate(chain_of(sampler))}
    owners |= {f"{_OUTSIDE} {label}": SimpleNamespace(**outside_values(each)) for label, each in owners.items()}
    return {
        name: None if record[:2] == ["digest", None] else checksum(repr(record))
        for name, record in Memory(owners, all_parts(dataset)).snapshot().items()
        if name.partition(".")[2] != "epoch"  # The state has those itself.
    }
